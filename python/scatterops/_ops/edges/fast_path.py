"""The commonest `gather_scatter` in as little Python as possible: an eager sum or mean of a
contiguous float matrix, with at most a constant weight for each edge. On a small graph, Python
takes longer than the kernels. Anything else takes the full checks and the operators of `spmm`."""

from typing import Any

from torch import Tensor, is_grad_enabled

from scatterops._capi import lib
from scatterops._ops.edges.graph import Edges, Graph, edges_struct
from scatterops._ops.edges.spmm import backward_op
from scatterops._ops.scatter.operators import FILL, REDUCTIONS, pack_options
from scatterops._runtime.checks import FLOAT_TYPES, accumulator
from scatterops._runtime.dispatch import LARGEST_OFFSET, PLAIN_CLASSES
from scatterops._runtime.ffi import NO_FAULTS, call
from scatterops._runtime.structs import C_TYPES, NULL, array_along, pack_array
from scatterops._runtime.torch_private import Function, empty_strided, is_traced

_OPTIONS = {name: pack_options(REDUCTIONS[name], FILL, True, 0, 0, 0) for name in ("sum", "mean")}
_WEIGHT_TYPES = {dtype: accumulator(dtype) for dtype in FLOAT_TYPES}


def _is_dense(tensor: Any) -> bool:
    """Whether it is a plain tensor whose elements follow each other from an aligned address."""
    try:
        return (
            type(tensor) in PLAIN_CLASSES
            and (address := tensor.data_ptr()) > LARGEST_OFFSET
            and not (address % 8 or tensor.is_neg() or tensor.is_nested)
            and tensor.is_contiguous()
        )
    except RuntimeError:  # a sparse tensor, or a wrapper
        return False


def run(x: Any, edges: Any, reduce: Any, weight: Any) -> Tensor | None:
    """Its arguments may be anything. It returns None unless the call is of that commonest kind."""
    if is_traced() or type(edges) is not Edges or type(reduce) is not str or not _is_dense(x):
        return None
    graph, weight_type = edges._checked, _WEIGHT_TYPES.get(x.dtype)
    if graph is None or weight_type is None or reduce not in _OPTIONS or x.ndim != 2:
        return None
    offsets, device = graph.by_src.offsets, x.device
    if x.shape[0] + 1 != offsets.numel() or offsets.device != device:
        return None
    if weight is not None and not (
        _is_dense(weight)
        and not weight.requires_grad
        and (weight.shape, weight.dtype, weight.device) == (graph[0].ids.shape, weight_type, device)
    ):
        return None
    if x.requires_grad and is_grad_enabled():
        return _SumAlongEdges.apply(x, weight, reduce, graph)  # type: ignore[no-any-return]
    return _forward(x, weight, reduce, graph)


def _result_and_arrays(given: Tensor, offsets: Tensor) -> tuple[Tensor, bytes, bytes]:
    """A new matrix with a row for each group of `offsets`, its struct, and that of `given`."""
    (rows, width), dtype, nodes = given.shape, given.dtype, offsets.numel() - 1
    out, code = empty_strided((nodes, width), (width, 1), dtype, given.get_device()), C_TYPES[dtype]
    return (
        out,
        pack_array(out.data_ptr(), code, 1, nodes, width, 0, width, 1),
        pack_array(given.data_ptr(), code, 1, rows, width, 0, width, 1),
    )


def _forward(x: Tensor, weight: Tensor | None, reduce: str, graph: Graph) -> Tensor:
    out, result, rows = _result_and_arrays(x, graph.by_dst.offsets)
    weights = NULL if weight is None else array_along(weight)[1]
    arguments = result, rows, edges_struct(graph.by_dst), weights, _OPTIONS[reduce]
    call(lib.scatterops_gather_scatter, "gather_scatter", x.get_device(), *arguments)
    return out


class _SumAlongEdges(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, reduce: str, graph: Graph) -> Tensor:
        ctx.call, ctx.to_save = (reduce, graph), (weight,)
        return _forward(x, weight, reduce, graph)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, None]:
        (reduce, graph), (weight,) = ctx.call, ctx.saved_tensors
        if is_traced() or is_grad_enabled() or not _is_dense(grad):
            return backward_op(grad, None, weight, reduce, True, graph)[0], None, None, None
        by_src, by_dst = graph
        grad_x, result, rows = _result_and_arrays(grad, by_src.offsets)
        # A hook for saved tensors may have changed the weight's layout.
        _weight, weights = (None, NULL) if weight is None else array_along(weight)
        call(
            lib.scatterops_gather_scatter_backward,
            NO_FAULTS,
            grad.get_device(),
            *(result, NULL, rows, NULL, weights),
            *(edges_struct(by_src), edges_struct(by_dst), REDUCTIONS[reduce]),
        )
        return grad_x, None, None, None
