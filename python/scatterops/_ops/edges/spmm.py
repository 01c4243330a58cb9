"""The operators of messages with a weight for each edge or head: SpMM and SDDMM.

A weight is [edges] or [edges, heads], where the heads may span several dimensions. It has the dtype
in which `x` is accumulated.
"""

import math
from typing import Any

import torch
from torch import Tensor

from scatterops._capi import lib
from scatterops._ops.edges.graph import GRAPH, Graph, edges_struct
from scatterops._ops.edges.min_max import MinMaxOfMessages
from scatterops._ops.scatter.operators import FILL, MIN_MAX, REDUCTIONS, pack_options
from scatterops._portable import edges as portable_form
from scatterops._portable.core import along, widened
from scatterops._runtime import checks, structs
from scatterops._runtime.autograd import NO_GRADS, primal, save
from scatterops._runtime.dispatch import GRADIENT_ONLY, operator
from scatterops._runtime.ffi import NO_FAULTS, call, call_with_result
from scatterops._runtime.structs import new_tensor
from scatterops._runtime.torch_private import Function, is_fake

_SPMM = f"Tensor x, Tensor? weight, str reduce, str label, {GRAPH}"
# The packed options of a sum and a mean, for the forward and the backward call.
SUM_OPTIONS = {
    name: pack_options(REDUCTIONS[name], FILL, True, 0, 0, 0) for name in ("sum", "mean")
}
_Gradients = tuple[Tensor | None, Tensor | None]


@operator(f"gather_scatter({_SPMM}) -> Tensor", portable_form.gather_scatter)
def spmm_op(
    x: Tensor, weight: Tensor | None, reduce: str, label: str, graph: Graph, *, arg: Any = None
) -> Tensor:
    """A sparse-dense matrix product. `arg` receives the winning edges of a min or max."""
    edges = graph.by_dst
    if is_fake(x):
        return x.new_empty(edges.nodes(), *x.shape[1:])
    (_weight, weights), (_, winners) = structs.array_along(weight), structs.array_along(arg)
    options = pack_options(REDUCTIONS[reduce], FILL, True, 0, structs.address_of(winners), 0)
    arguments = edges_struct(edges), weights, options
    return call_with_result(lib.scatterops_gather_scatter, label, x, 0, edges.nodes(), *arguments)


@operator(f"gather_scatter_with_arg({_SPMM}) -> (Tensor, Tensor)", GRADIENT_ONLY)
def _with_arg_op(x: Tensor, weight: Tensor | None, reduce: str, label: str, graph: Graph) -> Any:
    arg = new_tensor(x, structs.resized(x, 0, graph.by_dst.nodes()), torch.int64)
    return spmm_op.kernel(x, weight, reduce, label, graph, arg=arg), arg


@operator(
    f"edge_dots(Tensor own, Tensor x, SymInt heads, {GRAPH}) -> Tensor", portable_form.edge_dots
)
def sddmm_op(at_dst: Tensor, x: Tensor, heads: int, graph: Graph) -> Tensor:
    """For each edge and head, the dot product of `at_dst` at its target and `x` at its source."""
    out = new_tensor(x, (graph.length(), heads), checks.accumulator(x.dtype))
    if not is_fake(x):
        _kept, arrays = zip(*map(structs.array_along, (out, at_dst, x)), strict=True)
        edges = edges_struct(graph.by_dst)
        call(lib.scatterops_edge_dots, NO_FAULTS, x.get_device(), *arrays, edges)
    return out


@operator(
    "gather_scatter_backward(Tensor grad, Tensor? x, Tensor? weight, str reduce, "
    f"bool needs_grad_x, {GRAPH}) -> (Tensor, Tensor)",
    GRADIENT_ONLY,
)
def backward_op(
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
        arguments = *arrays, *map(edges_struct, graph), SUM_OPTIONS[reduce]
        call(lib.scatterops_gather_scatter_backward, NO_FAULTS, grad.get_device(), *arguments)
    return grad_x, grad_weight


# ---- Derivatives ----


class _GatherScatter(Function):
    """A sum or a mean. The graph never changes, so `ctx` keeps it without saving ten tensors."""

    @staticmethod
    def forward(ctx: Any, run: Any, x: Tensor, weight: Tensor | None, *rest: Any) -> Any:
        ctx.reduce, _, ctx.graph = rest
        # A checkpoint may be recomputed by `fast_path`, which must save the same tensors.
        ctx.to_save = x if weight is not None and ctx.needs_input_grad[2] else None, weight
        ctx.saved_for_forward = None if weight is None else x, weight
        ctx.set_materialize_grads(False)
        return run(x, weight, *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return NO_GRADS
        (x, weight), needs_grad_x = ctx.saved_tensors, ctx.needs_input_grad[1]
        return None, *backward_op(grad, x, weight, ctx.reduce, needs_grad_x, ctx.graph), *NO_GRADS

    @staticmethod
    def jvp(
        ctx: Any, _: None, x_tangent: Tensor | None, weight_tangent: Tensor | None, *__: Any
    ) -> Any:
        (x, weight), rest = ctx.saved_tensors, (ctx.reduce, NO_FAULTS, ctx.graph)
        total = 0 if x_tangent is None else spmm_op(x_tangent, primal(weight), *rest)
        return (
            total if weight_tangent is None else total + spmm_op(primal(x), weight_tangent, *rest)
        )


@backward_op.derivative
def _composed_backward(
    _: Any,
    grad: Tensor,
    x: Tensor | None,
    weight: Any,
    reduce: str,
    needs_grad_x: bool,
    graph: Graph,
) -> _Gradients:
    """`backward_op` made of operators that have derivatives, for when it needs one itself."""
    dtype, grad_x, grad_weight = grad.dtype, None, None
    if reduce == "mean":  # in float32, or a half type's quotients would round, or underflow
        grad = widened(grad) / along(graph.by_dst.offsets.diff().clamp(1), 0, grad.dim())
    if needs_grad_x:
        grad_x = spmm_op(grad, weight, "sum", NO_FAULTS, graph.reversed()).to(dtype)
    if x is not None:
        grad_weight = sddmm_op(grad, x.to(grad.dtype), math.prod(weight.shape[1:]), graph).view(
            weight.shape
        )
    return grad_x, grad_weight


@sddmm_op.derivative
class _SDDMM(Function):
    @staticmethod
    def forward(ctx: Any, run: Any, at_dst: Tensor, x: Tensor, heads: int, graph: Graph) -> Any:
        ctx.heads, ctx.graph = heads, graph
        save(ctx, at_dst, x)
        return run(at_dst, x, heads, graph)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        at_dst, x = ctx.saved_tensors
        grad_x = spmm_op(at_dst, grad, "sum", NO_FAULTS, ctx.graph.reversed())
        return None, spmm_op(x, grad, "sum", NO_FAULTS, ctx.graph), grad_x, *NO_GRADS

    @staticmethod
    def jvp(ctx: Any, _: None, at_dst_tangent: Tensor, x_tangent: Tensor, *__: Any) -> Any:
        (at_dst, x), rest = ctx.saved_tensors, (ctx.heads, ctx.graph)
        return sddmm_op(at_dst_tangent, primal(x), *rest) + sddmm_op(
            primal(at_dst), x_tangent, *rest
        )


@_with_arg_op.derivative
def _differentiate_min_max(run: Any, x: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    return MinMaxOfMessages.apply(
        lambda x, weight, _: run(x, weight, *rest), x, weight, None, rest[-1]
    )


@spmm_op.derivative
def _differentiate(run: Any, x: Tensor, weight: Tensor | None, reduce: str, *rest: Any) -> Any:
    if reduce in MIN_MAX:  # the gradient needs the arg
        return _with_arg_op(x, weight, reduce, *rest)[0]
    return _GatherScatter.apply(run, x, weight, reduce, *rest)
