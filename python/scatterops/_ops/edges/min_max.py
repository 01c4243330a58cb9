"""The derivatives of a min or max of messages."""

from typing import Any

from torch import Tensor

from scatterops._ops.edges.graph import Graph
from scatterops._ops.winners import at_winners, sources_of, summed_at_winners
from scatterops._portable.core import widened
from scatterops._runtime.autograd import NO_GRADS, dense, primal, save
from scatterops._runtime.torch_private import Function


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
        sources = sources_of(edges, ctx.sources)
        grad_x = grad_weight = grad_bias = None
        if needs[1]:
            terms = grad if weight is None else grad * at_winners(weight, edges)
            grad_x = summed_at_winners(terms, sources, *ctx.types[0])
        if needs[2]:
            grad_weight = summed_at_winners(grad * at_winners(x, sources), edges, *ctx.types[1])
        if needs[3]:
            grad_bias = summed_at_winners(grad, edges, *ctx.types[2])
        return None, grad_x, grad_weight, grad_bias, None

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        (x, weight, edges), (of_x, of_weight, of_bias, _) = ctx.saved_tensors, tangents
        sources = sources_of(edges, ctx.sources)
        total: Any = 0 if of_x is None else at_winners(of_x, sources)
        if weight is not None:
            total = total * at_winners(primal(weight), edges)
        if of_weight is not None:
            total = total + at_winners(primal(x), sources) * at_winners(of_weight, edges)
        if of_bias is not None:
            total = total + at_winners(of_bias, edges)
        return total.to(ctx.types[0][1]), None
