"""The commonest calls of `gather_scatter`, in as little Python as possible: an eager sum or mean of
a contiguous float matrix, either with at most a constant weight for each edge, or with a bias for
each feature and a ReLU. On a small graph, Python takes longer than the kernels. Anything else takes
the full checks and the operators of `spmm` or `messages`, which save the same tensors."""

from typing import Any

from torch import Tensor, is_grad_enabled, uint8

from scatterops._capi import lib
from scatterops._ops.edges import messages, spmm
from scatterops._ops.edges.graph import Edges, Graph, edges_struct
from scatterops._ops.edges.messages import RELU
from scatterops._ops.edges.spmm import SUM_OPTIONS
from scatterops._ops.scatter.operators import REDUCTIONS
from scatterops._runtime.autograd import dense
from scatterops._runtime.checks import FLOAT_TYPES, accumulator
from scatterops._runtime.dispatch import is_dense
from scatterops._runtime.ffi import NO_FAULTS, call
from scatterops._runtime.structs import ABSENT, C_TYPES, NULL, array_along, pack_array
from scatterops._runtime.torch_private import Function, empty_strided, is_traced

_WEIGHT_TYPES = {dtype: accumulator(dtype) for dtype in FLOAT_TYPES}


def _is_dense_of(tensor: Any, shape: tuple[int, ...], dtype: Any, device: Any) -> bool:
    return is_dense(tensor) and (tensor.shape, tensor.dtype, tensor.device) == (
        shape,
        dtype,
        device,
    )


def run(x: Any, edges: Any, reduce: Any, weight: Any, bias: Any, activation: Any) -> Any:
    """Its arguments may be anything. It returns None unless the call is of one of those kinds."""
    if is_traced() or type(edges) is not Edges or type(reduce) is not str or not is_dense(x):
        return None
    graph, weight_type = edges._checked, _WEIGHT_TYPES.get(x.dtype)
    if graph is None or weight_type is None or reduce not in SUM_OPTIONS or x.ndim != 2:
        return None
    (ids, offsets, *_), device = graph.by_src, x.device
    if x.shape[0] + 1 != offsets.numel() or offsets.device != device:
        return None
    if bias is not None or activation is not None:
        if weight is not None or type(activation) is not str or activation != "relu":
            return None
        if not _is_dense_of(bias, (ids.numel(), x.shape[1]), x.dtype, device):
            return None
        if (x.requires_grad or bias.requires_grad) and is_grad_enabled():
            return _SumOfRelus.apply(x, bias, reduce, graph)
        return _sum_of_relus(x, bias, None, reduce, graph)
    if weight is not None and (
        not _is_dense_of(weight, ids.shape, weight_type, device) or weight.requires_grad
    ):
        return None
    if x.requires_grad and is_grad_enabled():
        return _SumAlongEdges.apply(x, weight, reduce, graph)
    return _weighted_sum(x, weight, reduce, graph)


def _array(matrix: Tensor) -> bytes:
    """The struct of a dense tensor of [rows, width] or [rows, 1, width]."""
    shape, code = matrix.shape, C_TYPES[matrix.dtype]
    return pack_array(matrix.data_ptr(), code, 1, shape[0], shape[-1], 0, shape[-1], 1)


def _new_matrix(like: Tensor, rows: int) -> Any:
    width = like.shape[1]
    return empty_strided((rows, width), (width, 1), like.dtype, like.get_device())


def _needs_operators(grad: Tensor) -> Any:
    return is_traced() or is_grad_enabled() or not is_dense(grad)


# ---- With at most a weight for each edge ----


def _weighted_sum(x: Tensor, weight: Tensor | None, reduce: str, graph: Graph) -> Any:
    out = _new_matrix(x, graph.by_dst.nodes())
    weights = NULL if weight is None else array_along(weight)[1]
    arguments = _array(out), _array(x), edges_struct(graph.by_dst), weights, SUM_OPTIONS[reduce]
    call(lib.scatterops_gather_scatter, "gather_scatter", x.get_device(), *arguments)
    return out


class _SumAlongEdges(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, reduce: str, graph: Graph) -> Any:
        ctx.call, ctx.to_save = (reduce, graph), (weight,)
        return _weighted_sum(x, weight, reduce, graph)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, None]:
        (reduce, graph), (weight,) = ctx.call, ctx.saved_tensors
        if _needs_operators(grad):
            return spmm.backward_op(grad, None, weight, reduce, True, graph)[0], None, None, None
        by_src, by_dst = graph
        grad_x = _new_matrix(grad, by_src.nodes())
        # A hook for saved tensors may have changed the weight's layout.
        _weight, weights = (None, NULL) if weight is None else array_along(weight)
        call(
            lib.scatterops_gather_scatter_backward,
            NO_FAULTS,
            grad.get_device(),
            *(_array(grad_x), NULL, _array(grad), NULL, weights),
            *(edges_struct(by_src), edges_struct(by_dst), SUM_OPTIONS[reduce]),
        )
        return grad_x, None, None, None


# ---- With a bias and a ReLU ----


def _sum_of_relus(x: Tensor, bias: Tensor, mask: Tensor | None, reduce: str, graph: Graph) -> Any:
    out, bits = _new_matrix(x, graph.by_dst.nodes()), ABSENT if mask is None else _array(mask)
    options = messages.pack_options(REDUCTIONS[reduce], RELU, ABSENT, _array(bias), bits, ABSENT)
    arguments = _array(out), _array(x), edges_struct(graph.by_dst), options
    call(lib.scatterops_reduce_messages, "gather_scatter", x.get_device(), *arguments)
    return out


class _SumOfRelus(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, reduce: str, graph: Graph) -> Any:
        length, width = bias.shape
        size = (width + messages.MASK_COLUMNS - 1) // messages.MASK_COLUMNS
        mask = empty_strided((length, 1, size), (size, size, 1), uint8, x.get_device())
        ctx.call, ctx.to_save = (reduce, graph), (mask,)
        return _sum_of_relus(x, bias, mask, reduce, graph)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (reduce, graph), (mask,) = ctx.call, ctx.saved_tensors
        needs_x, needs_bias, _, _ = ctx.needs_input_grad
        if _needs_operators(grad) or not is_dense(mask):
            bias_shape = (graph.length(), grad.shape[1]) if needs_bias else ()
            wanted = messages.Wanted(needs_x, (), bias_shape, grad.dtype)
            options = messages.Options(reduce, False, 1, NO_FAULTS)
            grads = messages.backward_op(dense(grad), None, None, mask, wanted, options, graph)
            return grads[0], grads[2], None, None
        by_src, by_dst = graph
        grad_x = _new_matrix(grad, by_src.nodes()) if needs_x else None
        grad_bias = _new_matrix(grad, graph.length()) if needs_bias else None
        to_x, to_bias = [NULL if one is None else _array(one) for one in (grad_x, grad_bias)]
        call(
            lib.scatterops_reduce_messages_backward,
            NO_FAULTS,
            grad.get_device(),
            *(to_x, NULL, to_bias, _array(grad), NULL, edges_struct(by_src), edges_struct(by_dst)),
            messages.pack_options(REDUCTIONS[reduce], RELU, ABSENT, ABSENT, _array(mask), ABSENT),
        )
        return grad_x, grad_bias, None, None
