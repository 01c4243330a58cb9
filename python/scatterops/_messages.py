"""The operators that pass messages along edges, and their derivatives.

`sides` is the sources' `Index` and neighbours, and then the targets'. A weight is [edges, heads],
in the dtype in which `x` is accumulated.
"""

import math
from typing import Any

import torch
from torch import Tensor

from scatterops import _gradients, _native, _operators, _torch_private
from scatterops._gradients import primal, widened
from scatterops._native import Index
from scatterops._routing import define

PARTS = tuple(
    f"{end}_{part}"
    for end in ("src", "dst")
    for part in ("ids", "offsets", "sorted_ids", "order", "neighbours")
)
_SIDES = ", ".join(f"Tensor {part}" for part in PARTS)


def _reversed(sides: Any) -> Index:
    return *sides[5:], *sides[:5]


def _fake_group_edges(src: Tensor, dst: Tensor, *sizes: int) -> Index:
    length = src.shape[0]
    lengths = [one for size in sizes for one in (length, size + 1, length, length, length)]
    return tuple([src.new_empty(one, dtype=torch.int32) for one in lengths])


def _group_edges(*arguments: Any) -> Index:
    with torch.inference_mode(False):  # or a later training step could not save them
        sides = _fake_group_edges(*arguments)
    _native.group_edges(sides, *arguments)
    return sides


group_edges = define(
    "group_edges(Tensor src, Tensor dst, SymInt sources, SymInt targets) -> "
    f"({', '.join(['Tensor'] * len(PARTS))})",
    _group_edges,
    _fake_group_edges,
)


def _fake_gather_scatter(
    x: Tensor, weight: Tensor | None, reduce: str, label: str, *sides: Tensor
) -> Tensor:
    return x.new_empty(sides[6].shape[0] - 1, *x.shape[1:])


def _gather_scatter(
    x: Tensor, weight: Tensor | None, reduce: str, label: str, *sides: Tensor
) -> Tensor:
    out = _fake_gather_scatter(x, weight, reduce, label, *sides)
    _native.gather_scatter(out, None, x, weight, reduce, label, sides[5:])
    return out


def _fake_with_arg(*arguments: Any) -> tuple[Tensor, Tensor]:
    out = _fake_gather_scatter(*arguments)
    return out, torch.empty_like(out, dtype=torch.int64)


def _with_arg(
    x: Tensor, weight: Tensor | None, reduce: str, label: str, *sides: Tensor
) -> tuple[Tensor, Tensor]:
    results = _fake_with_arg(x, weight, reduce, label, *sides)
    _native.gather_scatter(*results, x, weight, reduce, label, sides[5:])
    return results


def _fake_edge_dots(own: Tensor, x: Tensor, heads: int, *sides: Tensor) -> Tensor:
    return x.new_empty(sides[0].shape[0], heads, dtype=torch.promote_types(x.dtype, torch.float32))


def _edge_dots(own: Tensor, x: Tensor, heads: int, *sides: Tensor) -> Tensor:
    out = _fake_edge_dots(own, x, heads, *sides)
    _native.edge_dots(out, own, x, sides[5:])
    return out


class _Sum(_torch_private.Function):  # type: ignore[misc]
    """Or a mean. The gradient of `x` goes back along the edges."""

    @staticmethod
    def forward(ctx: Any, run: Any, x: Tensor, weight: Tensor | None, rest: Any) -> Any:
        """The sides never change, so they are kept without the cost of saving ten tensors."""
        ctx.reduce, ctx.sides = rest[0], rest[2:]
        if weight is not None:
            _gradients.save(ctx, None, x, weight)
        ctx.set_materialize_grads(False)
        return run(x, weight, *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return _gradients.only(ctx)
        saved: Any = ctx.saved_tensors or (None,) * 3
        _, x, weight = saved
        sides, grad = ctx.sides, _gradients.dense(grad)
        if ctx.reduce == "mean":
            counts = sides[6].diff().clamp(1)
            grad = (widened(grad) / counts.view(counts.shape[0], *[1] * (grad.dim() - 1))).to(
                grad.dtype
            )
        _, of_x, of_weight = ctx.needs_input_grad[:3]
        to_x = gather_scatter(grad, weight, "sum", "", *_reversed(sides)) if of_x else None
        return _gradients.only(
            ctx, to_x, edge_dots(grad, x, weight.shape[1], *sides) if of_weight else None
        )

    @_gradients.nestable
    def jvp(ctx: Any, _: None, of_x: Tensor | None, of_weight: Tensor | None, *__: Any) -> Any:
        (_, x, weight), sides = ctx.saved_tensors or (None,) * 3, ctx.sides
        total = 0 if of_x is None else gather_scatter(of_x, primal(weight), ctx.reduce, "", *sides)
        if of_weight is None:
            return total
        return total + gather_scatter(primal(x), of_weight, ctx.reduce, "", *sides)


class _Dots(_torch_private.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, run: Any, own: Tensor, x: Tensor, heads: int, *sides: Tensor) -> Any:
        ctx.heads = heads
        _gradients.save(ctx, None, own, x, *sides)
        return run(own, x, heads, *sides)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, own, x, *sides = ctx.saved_tensors
        to_own = gather_scatter(x, grad, "sum", "", *sides)
        return _gradients.only(ctx, to_own, gather_scatter(own, grad, "sum", "", *_reversed(sides)))

    @_gradients.nestable
    def jvp(ctx: Any, _: None, of_own: Tensor, of_x: Tensor, *__: Any) -> Any:
        _, own, x, *sides = ctx.saved_tensors
        rest = (ctx.heads, *sides)
        return edge_dots(of_own, primal(x), *rest) + edge_dots(primal(own), of_x, *rest)


def _pick(tensor: Tensor, places: Tensor) -> Tensor:
    """The elements at `places` of the flat tensor, and zeros for -1."""
    return widened(_gradients.spread(tensor.reshape(-1), (places, None, None, None), 0))


class _Choice(_torch_private.Function):  # type: ignore[misc]
    """Each element of the result is one of `x` times one of the weight."""

    @staticmethod
    def forward(ctx: Any, run: Any, x: Tensor, weight: Tensor | None, *rest: Any) -> Any:
        out, arg = run(x, weight, *rest)
        ctx.shape, ctx.dtype = x.shape, x.dtype
        _gradients.save(ctx, None, None if weight is None else x, weight, arg, rest[2])
        ctx.set_materialize_grads(False)
        return out, arg

    @staticmethod
    def places(ctx: Any, weight: Tensor | None, arg: Tensor, sources: Tensor) -> tuple[Tensor, Any]:
        """In the flat `x`, and in the flat weight if there is one."""
        width = math.prod(ctx.shape[1:])
        edges, columns = arg.reshape(arg.shape[0], width), torch.arange(width, device=arg.device)
        rows = _gradients.spread(sources, (edges.reshape(-1), None, None, None), 0).view(
            edges.shape
        )
        in_x = (rows.long() * width + columns).where(edges >= 0, -1).reshape(-1)
        if weight is None:
            return in_x, None
        heads = weight.shape[1]
        return in_x, (edges * heads + columns * heads // width).where(edges >= 0, -1).reshape(-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return _gradients.only(ctx)
        _, x, weight, *rest = ctx.saved_tensors
        in_x, in_weight = _Choice.places(ctx, weight, *rest)
        flat = widened(_gradients.dense(grad)).reshape(-1)

        def summed(terms: Tensor, places: Tensor, shape: torch.Size) -> Any:
            options = (0, math.prod(shape), "sum", False, True, 1, None, "")
            return _operators.scatter(terms, None, *options, places, None, None, None).view(shape)

        to_x = to_weight = None
        if ctx.needs_input_grad[1]:
            terms = flat if weight is None else flat * _pick(weight, in_weight)
            to_x = summed(terms, in_x, ctx.shape).to(ctx.dtype)
        if ctx.needs_input_grad[2]:
            to_weight = summed(flat * _pick(x, in_x), in_weight, weight.shape)
        return _gradients.only(ctx, to_x, to_weight)

    @_gradients.nestable
    def jvp(ctx: Any, _: None, of_x: Tensor | None, of_weight: Tensor | None, *__: Any) -> Any:
        _, x, weight, arg, sources = ctx.saved_tensors
        in_x, in_weight = _Choice.places(ctx, weight, arg, sources)
        total: Any = 0 if of_x is None else _pick(of_x, in_x)
        if weight is not None:
            total = total * _pick(primal(weight), in_weight)
        if of_weight is not None:
            total = total + _pick(primal(x), in_x) * _pick(of_weight, in_weight)
        return total.view(arg.shape).to(ctx.dtype), None


def _differentiate(
    run: Any, x: Tensor, weight: Tensor | None, reduce: str, label: str, *sides: Tensor
) -> Any:
    if reduce in _gradients.CHOICES:
        return gather_scatter_with_arg(x, weight, reduce, label, *sides)[0]
    return _Sum.apply(run, x, weight, (reduce, label, *sides))


_MESSAGES = f"Tensor x, Tensor? weight, str reduce, str label, {_SIDES}"
gather_scatter = define(
    f"gather_scatter({_MESSAGES}) -> Tensor", _gather_scatter, _fake_gather_scatter, _differentiate
)
gather_scatter_with_arg = define(
    f"gather_scatter_with_arg({_MESSAGES}) -> (Tensor, Tensor)",
    _with_arg,
    _fake_with_arg,
    _Choice.apply,
)
# For each edge and head, the dot product of `own` at its target and `x` at its source.
edge_dots = define(
    f"edge_dots(Tensor own, Tensor x, SymInt heads, {_SIDES}) -> Tensor",
    _edge_dots,
    _fake_edge_dots,
    _Dots.apply,
)
