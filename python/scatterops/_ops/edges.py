"""`Edges`, a graph that is sorted once, and message passing along it: `gather_scatter`.

The operators take a weight as [edges, heads], or as [edges] for one head, in the dtype in which `x`
is accumulated.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from scatterops._capi import lib
from scatterops._ops import public
from scatterops._ops.buffers import (
    checked_once,
    is_consistent_csr,
    is_well_formed_csr,
    load_buffers,
    move_buffers,
    new_buffers,
)
from scatterops._ops.groups import Groups
from scatterops._ops.scatter.operators import (
    FILL,
    MIN_MAX,
    REDUCTIONS,
    gather_rows,
    pack_options,
    reduce_rows,
)
from scatterops._portable import edges as portable_form
from scatterops._portable.core import along, widened
from scatterops._runtime import checks, structs, torch_private
from scatterops._runtime.autograd import NO_GRADS, dense, primal, save
from scatterops._runtime.dispatch import GRADIENT_ONLY, operator
from scatterops._runtime.ffi import NO_FAULTS, call, call_with_result
from scatterops._runtime.index import CSR, checked_buffers
from scatterops._runtime.library import MAX_LENGTH
from scatterops._runtime.structs import new_tensor
from scatterops._runtime.torch_private import Function, is_fake

_FORMAT = 1  # of the pickled state
_REDUCTIONS = ("sum", "mean", "min", "max")


class Adjacency(NamedTuple):
    """A graph's edges, grouped by one end: a `CSR`, with the other end as its column indices."""

    ids: Tensor
    offsets: Tensor
    sorted_ids: Tensor
    order: Tensor
    neighbours: Tensor  # the other end of each edge, in sorted order

    def nodes(self) -> int:  # PyTorch 2.6 cannot compile a property of a named tuple
        return self.offsets.shape[0] - 1


class Graph(NamedTuple):
    by_src: Adjacency
    by_dst: Adjacency

    @property
    def offsets(self) -> Tensor:
        """`dispatch` looks at this tensor to decide how a call is routed."""
        return self.by_dst.offsets

    def checked(self) -> "Graph":
        *by_src, _ = checked_buffers(*self.by_src, self.by_dst.ids)
        return Graph(Adjacency(*by_src), Adjacency(*checked_buffers(*self.by_dst)))

    def reversed(self) -> "Graph":
        return Graph(self.by_dst, self.by_src)


def _graph_of(buffers: Sequence[Tensor]) -> Graph:
    return Graph(Adjacency(*buffers[:5]), Adjacency(*buffers[5:]))


_BUFFER_NAMES = [f"{end}_{field}" for end in ("src", "dst") for field in Adjacency._fields]
_GRAPH = ", ".join(f"Tensor {name}" for name in _BUFFER_NAMES)


class Edges:
    """A snapshot of the edges from `src_index` to `dst_index`, sorted by either end.

    `size` is the number of sources and of targets, or one number for both. An edge with -1 at
    either end is left out.
    """

    __module__ = "scatterops"  # the name that pickles store
    # The tensors of `_graph`. Exported programs store this attribute's name, and need it flat.
    _sides: tuple[Tensor, ...]
    _checked: Graph | None = None

    @public
    def __init__(self, src_index: Tensor, dst_index: Tensor, size: int | Sequence[int]) -> None:
        name = "Edges"
        src = checks.ids(name, "src_index", src_index)
        dst = checks.ids(name, "dst_index", dst_index, src.device)
        if checks.differ(dst.shape, src.shape):
            raise checks.wrong_shape(
                name, "dst_index", dst, f"that of src_index, {list(src.shape)}"
            )
        sizes = size if isinstance(size, (tuple, list)) else (size, size)
        if len(sizes) != 2:
            raise ValueError(f"{name}: size is {size}, but needs to be (sources, targets)")
        sources, targets = [checks.count(name, "size", one, MAX_LENGTH) for one in sizes]
        self._sides = _group_edges_op(src, dst, sources, targets)

    @classmethod
    def _of(cls, buffers: tuple[Tensor, ...]) -> "Edges":
        edges = object.__new__(cls)
        edges._sides = buffers
        return edges

    @property
    def _graph(self) -> Graph:
        if is_dynamo_compiling() or self._checked is None:
            return checked_once(self, _graph_of(self._sides))
        return self._checked

    @property
    def src(self) -> Groups:
        """The edges, grouped by source."""
        return self._groups(self._graph.by_src)

    @property
    def dst(self) -> Groups:
        """The edges, grouped by target."""
        return self._groups(self._graph.by_dst)

    def _groups(self, edges: Adjacency) -> Groups:
        by_end = Groups._of((edges.ids, edges.offsets, edges.sorted_ids, edges.order))
        if not is_dynamo_compiling() and self._checked is not None:
            by_end._checked = CSR(*by_end._parts)
        return by_end

    @property
    def size(self) -> tuple[int, int]:
        """The number of sources, and of targets."""
        by_src, by_dst = self._graph
        return by_src.nodes(), by_dst.nodes()

    @property
    def device(self) -> torch.device:
        return self._graph.by_dst.offsets.device

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Edges":
        """The same edges on `device`."""
        return self._of(move_buffers(self._sides, device, non_blocking))

    def __repr__(self) -> str:
        length = self._graph.by_dst.ids.shape[0]
        return f"Edges(length={length}, size={self.size}, device='{self.device}')"

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _FORMAT, **dict(zip(_BUFFER_NAMES, self._sides, strict=True))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._sides = load_buffers(
            "Edges", state, _FORMAT, _BUFFER_NAMES, _is_well_formed, _is_consistent
        )
        self._checked = None


def _is_well_formed(*buffers: Any) -> bool:
    by_src, by_dst = _graph_of(buffers)
    return is_well_formed_csr(*by_src) and is_well_formed_csr(*by_dst, by_src.ids)


def _is_consistent(*buffers: Any) -> bool:
    graph = _graph_of(buffers)
    return (graph.by_src.ids < 0).equal(graph.by_dst.ids < 0) and all(
        is_consistent_csr(CSR(*own[:4]))
        and other.ids.index_select(0, own.order).equal(own.neighbours)
        for own, other in (graph, graph.reversed())
    )


@public
def gather_scatter(
    x: Tensor, edges: Edges, reduce: str = "sum", *, weight: Tensor | None = None
) -> Tensor:
    """For each target, the "sum", "mean", "min" or "max" of `weight * x[source]` over its edges.

    `weight` is [E], or [E, H] for an `x` of [N, H, ...]. Neither this nor its gradients make a
    tensor with a row for each edge.
    """
    name = "gather_scatter"
    checks.number_type(name, checks.tensor(name, "x", x), "a reduction", "x")
    if not isinstance(edges, Edges):
        raise TypeError(
            f"{name}: edges is {type(edges).__name__}, but needs to be an Edges; for an edge_index "
            "among n nodes, pass Edges(*edge_index, n)"
        )
    graph = edges._graph
    if graph.by_dst.offsets.device != x.device:
        raise checks.wrong_device(name, "edges", edges.device, x.device)
    checks.choice(name, "reduce", reduce, _REDUCTIONS)
    sources = graph.by_src.nodes()
    if x.ndim == 0 or checks.differ(x.shape[0], sources):
        raise checks.wrong_shape(name, "x", x, f"a row for each of {sources} sources")
    if weight is not None:
        weight = _check_weight(name, weight, x, graph.by_src.ids.shape[0])
    return _spmm_op(x, weight, reduce, name, graph)


def _check_weight(name: str, weight: Tensor, x: Tensor, length: int) -> Tensor:
    checks.tensor(name, "weight", weight, x.device)
    if not checks.output_accepts(weight.dtype, x.dtype):
        raise TypeError(f"{name}: weight is {weight.dtype}, but needs the dtype of x, {x.dtype}")
    if checks.differ(weight.shape, (length, *x.shape[1:2]) if weight.dim() == 2 else (length,)):
        need = f"one for each edge, [{length}], or for each edge and head, [{length}, x.size(1)]"
        raise checks.wrong_shape(name, "weight", weight, need)
    accumulator = checks.accumulator(x.dtype)
    return weight if weight.dtype == accumulator else weight.to(accumulator)


def _heads(weight: Tensor) -> int:
    return math.prod(weight.shape[1:])


# ---- Operators ----

_SPMM = f"Tensor x, Tensor? weight, str reduce, str label, {_GRAPH}"
_Gradients = tuple[Tensor | None, Tensor | None]
_pack_edges = structs.packer("scatterops_edges")


def _edges_struct(edges: Adjacency) -> bytes:
    return _pack_edges(edges.neighbours.data_ptr(), structs.grouped_index(edges)[1])


@operator(
    "group_edges(Tensor src, Tensor dst, SymInt sources, SymInt targets) -> "
    f"({', '.join(['Tensor'] * len(_BUFFER_NAMES))})",
    portable_form.group_edges,
)
def _group_edges_op(src: Tensor, dst: Tensor, sources: int, targets: int) -> tuple[Tensor, ...]:
    edges = src.shape[0]
    lengths = [(edges, nodes + 1, edges, edges, edges) for nodes in (sources, targets)]
    buffers = new_buffers(src, *lengths[0], *lengths[1])
    if not is_fake(src):
        _src, _, starts = structs.index(src, sources)
        _dst, _, ends = structs.index(dst, targets)
        by_src, by_dst = map(_edges_struct, _graph_of(buffers))
        call(lib.scatterops_group_edges, "Edges", src.get_device(), by_src, by_dst, starts, ends)
    return buffers


@operator(f"gather_scatter({_SPMM}) -> Tensor", portable_form.gather_scatter)
def _spmm_op(
    x: Tensor, weight: Tensor | None, reduce: str, label: str, graph: Graph, *, arg: Any = None
) -> Tensor:
    """A sparse-dense matrix product. `arg` receives the winning edges of a min or max."""
    edges = graph.by_dst
    if is_fake(x):
        return x.new_empty(edges.nodes(), *x.shape[1:])
    (_weight, weights), (_, winners) = structs.array_along(weight), structs.array_along(arg)
    options = pack_options(REDUCTIONS[reduce], FILL, True, 0, structs.address_of(winners), 0)
    arguments = _edges_struct(edges), weights, options
    return call_with_result(lib.scatterops_gather_scatter, label, x, 0, edges.nodes(), *arguments)


@operator(f"gather_scatter_with_arg({_SPMM}) -> (Tensor, Tensor)", GRADIENT_ONLY)
def _with_arg_op(x: Tensor, weight: Tensor | None, reduce: str, label: str, graph: Graph) -> Any:
    arg = new_tensor(x, structs.resized(x, 0, graph.by_dst.nodes()), torch.int64)
    return _spmm_op.kernel(x, weight, reduce, label, graph, arg=arg), arg


@operator(f"edge_dots(Tensor own, Tensor x, SymInt heads, {_GRAPH}) -> Tensor", GRADIENT_ONLY)
def _sddmm_op(at_dst: Tensor, x: Tensor, heads: int, graph: Graph) -> Tensor:
    """For each edge and head, the dot product of `at_dst` at its target and `x` at its source."""
    out = new_tensor(x, (graph.by_dst.ids.shape[0], heads), checks.accumulator(x.dtype))
    if not is_fake(x):
        _kept, arrays = zip(*map(structs.array_along, (out, at_dst, x)), strict=True)
        edges = _edges_struct(graph.by_dst)
        call(lib.scatterops_edge_dots, NO_FAULTS, x.get_device(), *arrays, edges)
    return out


@operator(
    "gather_scatter_backward(Tensor grad, Tensor? x, Tensor? weight, str reduce, "
    f"bool needs_grad_x, {_GRAPH}) -> (Tensor, Tensor)",
    GRADIENT_ONLY,
)
def _backward_op(
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    reduce: str,
    needs_grad_x: bool,
    graph: Graph,
) -> _Gradients:
    """The gradients of a sum or mean. That of the weight is computed only if `x` is given."""
    grad_x = grad_weight = None
    if needs_grad_x:
        grad_x = new_tensor(grad, structs.resized(grad, 0, graph.by_src.nodes()), grad.dtype)
    if x is not None and weight is not None:
        grad_weight = new_tensor(weight, (*weight.shape,), weight.dtype)
    if not is_fake(grad):
        _kept, arrays = zip(
            *map(structs.array_along, (grad_x, grad_weight, grad, x, weight)), strict=True
        )
        arguments = *arrays, *map(_edges_struct, graph), REDUCTIONS[reduce]
        call(lib.scatterops_gather_scatter_backward, NO_FAULTS, grad.get_device(), *arguments)
    return grad_x, grad_weight


# ---- Derivatives ----


class _GatherScatter(Function):
    """A sum or a mean. The graph never changes, so `ctx` keeps it without saving ten tensors."""

    @staticmethod
    def forward(ctx: Any, run: Any, x: Tensor, weight: Tensor | None, *rest: Any) -> Any:
        ctx.reduce, _, ctx.graph = rest
        save(ctx, None if weight is None else x, weight)
        ctx.set_materialize_grads(False)
        return run(x, weight, *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return NO_GRADS
        (x, weight), (_, needs_grad_x, needs_grad_weight, *_) = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
        )
        x = x if needs_grad_weight else None
        return None, *_backward_op(grad, x, weight, ctx.reduce, needs_grad_x, ctx.graph), *NO_GRADS

    @staticmethod
    def jvp(
        ctx: Any, _: None, x_tangent: Tensor | None, weight_tangent: Tensor | None, *__: Any
    ) -> Any:
        (x, weight), rest = ctx.saved_tensors, (ctx.reduce, NO_FAULTS, ctx.graph)
        total = 0 if x_tangent is None else _spmm_op(x_tangent, primal(weight), *rest)
        return (
            total if weight_tangent is None else total + _spmm_op(primal(x), weight_tangent, *rest)
        )


@_backward_op.derivative
def _composed_backward(
    _: Any,
    grad: Tensor,
    x: Tensor | None,
    weight: Any,
    reduce: str,
    needs_grad_x: bool,
    graph: Graph,
) -> _Gradients:
    """`_backward_op` made of operators that have derivatives, for when it needs one itself."""
    dtype, grad_x, grad_weight = grad.dtype, None, None
    if reduce == "mean":  # in float32, or a half type's quotients would round, or underflow
        grad = widened(grad) / along(graph.by_dst.offsets.diff().clamp(1), 0, grad.dim())
    if needs_grad_x:
        grad_x = _spmm_op(grad, weight, "sum", NO_FAULTS, graph.reversed()).to(dtype)
    if x is not None:
        grad_weight = _sddmm_op(grad, x.to(grad.dtype), _heads(weight), graph).view(weight.shape)
    return grad_x, grad_weight


@_sddmm_op.derivative
class _SDDMM(Function):
    @staticmethod
    def forward(ctx: Any, run: Any, at_dst: Tensor, x: Tensor, heads: int, graph: Graph) -> Any:
        ctx.heads, ctx.graph = heads, graph
        save(ctx, at_dst, x)
        return run(at_dst, x, heads, graph)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        at_dst, x = ctx.saved_tensors
        grad_x = _spmm_op(at_dst, grad, "sum", NO_FAULTS, ctx.graph.reversed())
        return None, _spmm_op(x, grad, "sum", NO_FAULTS, ctx.graph), grad_x, *NO_GRADS

    @staticmethod
    def jvp(ctx: Any, _: None, at_dst_tangent: Tensor, x_tangent: Tensor, *__: Any) -> Any:
        (at_dst, x), rest = ctx.saved_tensors, (ctx.heads, ctx.graph)
        return _sddmm_op(at_dst_tangent, primal(x), *rest) + _sddmm_op(
            primal(at_dst), x_tangent, *rest
        )


def _take(tensor: Tensor, positions: Tensor) -> Tensor:
    """The elements at `positions` of the flattened tensor, and zeros for -1."""
    return widened(gather_rows(tensor.reshape(-1), 0, positions))


@_with_arg_op.derivative
class _GatherScatterMinMax(Function):
    """Each element of the result is one element of `x` times one of the weight."""

    @staticmethod
    def forward(ctx: Any, run: Any, x: Tensor, weight: Tensor | None, *rest: Any) -> Any:
        out, arg = run(x, weight, *rest)
        _, _, ctx.graph = rest
        ctx.shape, ctx.dtype = x.shape, x.dtype
        save(ctx, None if weight is None else x, weight, arg)
        ctx.set_materialize_grads(False)
        return out, arg

    @staticmethod
    def winners(ctx: Any, weight: Tensor | None, arg: Tensor) -> tuple[Tensor, Any]:
        """Where those elements are in the flattened `x`, and in the flattened weight if any."""
        sources, width = ctx.graph.by_src.ids, math.prod(ctx.shape[1:])
        edges, columns = arg.reshape(arg.shape[0], width), torch.arange(width, device=arg.device)
        rows = gather_rows(sources, 0, edges.reshape(-1)).view(edges.shape)
        in_x = (rows.long() * width + columns).where(edges >= 0, -1).reshape(-1)
        if weight is None:
            return in_x, None
        heads = _heads(weight)
        return in_x, (edges * heads + columns * heads // width).where(edges >= 0, -1).reshape(-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return NO_GRADS
        x, weight, arg = ctx.saved_tensors
        in_x, in_weight = _GatherScatterMinMax.winners(ctx, weight, arg)
        flat, (_, needs_grad_x, needs_grad_weight, *_) = (
            widened(dense(grad)).reshape(-1),
            ctx.needs_input_grad,
        )

        def summed(terms: Tensor, positions: Tensor, shape: torch.Size) -> Tensor:
            return reduce_rows(terms, 0, math.prod(shape), positions).view(shape)

        grad_x = grad_weight = None
        if needs_grad_x:
            terms = flat if weight is None else flat * _take(weight, in_weight)
            grad_x = summed(terms, in_x, ctx.shape).to(ctx.dtype)
        if needs_grad_weight:
            grad_weight = summed(flat * _take(x, in_x), in_weight, weight.shape)
        return None, grad_x, grad_weight, *NO_GRADS

    @staticmethod
    def jvp(
        ctx: Any, _: None, x_tangent: Tensor | None, weight_tangent: Tensor | None, *__: Any
    ) -> Any:
        x, weight, arg = ctx.saved_tensors
        in_x, in_weight = _GatherScatterMinMax.winners(ctx, weight, arg)
        total: Any = 0 if x_tangent is None else _take(x_tangent, in_x)
        if weight is not None:
            total = total * _take(primal(weight), in_weight)
        if weight_tangent is not None:
            total = total + _take(primal(x), in_x) * _take(weight_tangent, in_weight)
        return total.view(arg.shape).to(ctx.dtype), None


@_spmm_op.derivative
def _differentiate(run: Any, x: Tensor, weight: Tensor | None, reduce: str, *rest: Any) -> Any:
    if reduce in MIN_MAX:  # the gradient needs the arg
        return _with_arg_op(x, weight, reduce, *rest)[0]
    return _GatherScatter.apply(run, x, weight, reduce, *rest)


torch.serialization.add_safe_globals([Edges])
torch_private.register_container(Edges, ("_sides",), Edges._of)
