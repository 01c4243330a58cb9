"""The derivatives of a min or max of messages."""

import math
from typing import Any

import torch
from torch import Tensor

from scatterops._ops.edges.graph import Graph
from scatterops._ops.scatter.operators import gather_rows, reduce_rows
from scatterops._portable.core import widened
from scatterops._runtime.autograd import NO_GRADS, dense, primal, save
from scatterops._runtime.torch_private import Function


def _positions(rows: Tensor, shape: torch.Size) -> Tensor:
    """`rows` names a row, or -1, for each element of the result. This gives the position of that
    element in a flattened tensor of `shape`, which broadcasts from the left."""
    width, ones = math.prod(shape[1:]), [1] * (rows.dim() - len(shape))
    columns = torch.arange(width, device=rows.device).view([*shape[1:], *ones])
    return (rows.long() * width + columns).where(rows >= 0, -1).reshape(-1)


def _take(tensor: Tensor, rows: Tensor) -> Tensor:
    """The elements at `_positions`, and zeros for -1."""
    taken = gather_rows(tensor.reshape(-1), 0, _positions(rows, tensor.shape))
    return widened(taken).view(rows.shape)


def _summed_into(terms: Tensor, rows: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """The gradient of `_take`."""
    sums = reduce_rows(terms.reshape(-1), 0, math.prod(shape), _positions(rows, shape))
    return sums.view(shape).to(dtype)


class MinMaxOfMessages(Function):
    """Each element of the result is weight * x + bias, for one element of each. `run` gives the
    result and its arg: the edges that won."""

    @staticmethod
    def forward(
        ctx: Any, run: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, graph: Graph
    ) -> Any:
        out, arg = run(x, weight, bias)
        ctx.sources = graph.by_src.ids
        ctx.types = [None if one is None else (one.shape, one.dtype) for one in (x, weight, bias)]
        save(ctx, None if weight is None else x, weight, arg)
        ctx.set_materialize_grads(False)
        return out, arg

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return NO_GRADS
        (x, weight, edges), needs, grad = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
            widened(dense(grad)),
        )
        sources = _sources_of(edges, ctx.sources)
        grad_x = grad_weight = grad_bias = None
        if needs[1]:
            terms = grad if weight is None else grad * _take(weight, edges)
            grad_x = _summed_into(terms, sources, *ctx.types[0])
        if needs[2]:
            grad_weight = _summed_into(grad * _take(x, sources), edges, *ctx.types[1])
        if needs[3]:
            grad_bias = _summed_into(grad, edges, *ctx.types[2])
        return None, grad_x, grad_weight, grad_bias, None

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        (x, weight, edges), (of_x, of_weight, of_bias, _) = ctx.saved_tensors, tangents
        sources = _sources_of(edges, ctx.sources)
        total: Any = 0 if of_x is None else _take(of_x, sources)
        if weight is not None:
            total = total * _take(primal(weight), edges)
        if of_weight is not None:
            total = total + _take(primal(x), sources) * _take(of_weight, edges)
        if of_bias is not None:
            total = total + _take(of_bias, edges)
        return total.to(ctx.types[0][1]), None


def _sources_of(edges: Tensor, sources: Tensor) -> Tensor:
    return gather_rows(sources, 0, edges.reshape(-1)).view(edges.shape).where(edges >= 0, -1)
