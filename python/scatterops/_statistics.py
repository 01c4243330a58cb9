"""Softmax, logsumexp and the standard deviation by group, with their operators and derivatives."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from scatterops import _arguments, _batching, _gradients, _native, _operators, _torch_private
from scatterops._checking import checked
from scatterops._gradients import primal, spread, widened
from scatterops._groups import Groups, parts_and_size
from scatterops._library import MAX_LENGTH
from scatterops._native import SOFTMAXES, Index
from scatterops._routing import INDEX, define


def _fake_statistic(src: Tensor, dim: int, size: int, kind: str, *_: Any) -> Tensor:
    return src.new_empty(
        _operators.resized(src, dim, src.shape[dim] if kind in SOFTMAXES else size)
    )


def _statistic(*arguments: Any) -> Tensor:
    out = _fake_statistic(*arguments)
    _native.statistic(out, None, *arguments)
    return out


def _fake_backward(grad: Tensor, saved: Tensor, *_: Any) -> Tensor:
    return saved.new_empty(saved.shape)


def _backward(*arguments: Any) -> Tensor:
    out = _fake_backward(*arguments)
    _native.statistic(out, *arguments)
    return out


def _reduced(by_entry: Tensor, dim: int, size: int, index: Index, reduce: str = "sum") -> Tensor:
    out: Tensor = _operators.scatter(
        by_entry, None, dim, size, reduce, False, True, 1, None, "", *index
    )
    return out


def _backward_in_parts(
    _: Any,
    grad: Tensor,
    saved: Tensor,
    dim: int,
    size: int,
    kind: str,
    correction: float,
    *rest: Any,
) -> Tensor:
    """The backward pass by operators that have derivatives, where it needs one itself."""
    index, dtype, grad, saved = rest[1:], saved.dtype, widened(grad), widened(saved)

    def total(by_entry: Tensor, reduce: str = "sum") -> Tensor:
        return spread(_reduced(by_entry, dim, size, index, reduce), index, dim)

    if kind == "softmax":
        result = saved * (grad - total(grad * saved))
    elif kind == "log_softmax":
        result = (grad - saved.exp() * total(grad)).where(total((saved != -math.inf).int()) > 0, 0)
    elif kind == "logsumexp":
        result = spread(grad, index, dim) * statistic(saved, dim, size, "softmax", 0, *rest)
    else:
        deviation = statistic(saved, dim, size, kind, correction, *rest)
        freedom = _reduced(torch.ones_like(saved, dtype=torch.int32), dim, size, index) - correction
        flat = deviation == 0
        slope = spread(
            (grad / (freedom * deviation).masked_fill(flat, 1)).masked_fill(flat, 0), index, dim
        )
        centred = saved.double() - total(saved.double(), "mean")
        result = slope * centred.where(spread(~flat, index, dim), 0)
    return result.to(dtype)


class _Statistic(_torch_private.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, run: Any, src: Tensor, *rest: Any) -> Any:
        out, ctx.options = run(src, *rest), (*rest[:4], "")
        _gradients.save(ctx, None, out if rest[2] in SOFTMAXES else src, *rest[-4:])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, saved, *index = ctx.saved_tensors
        return _gradients.only(ctx, backward(_gradients.dense(grad), saved, *ctx.options, *index))

    @_gradients.nestable
    def jvp(ctx: Any, _: None, tangent: Tensor, *__: Any) -> Any:
        saved, index, (dim, size, kind) = (
            primal(ctx.saved_tensors[1]),
            ctx.saved_tensors[2:],
            ctx.options[:3],
        )
        if kind == "softmax":  # its Jacobian is symmetric
            return backward(tangent, saved, *ctx.options, *index)
        if kind == "log_softmax":
            shift = spread(_reduced(saved.exp() * tangent, dim, size, index), index, dim)
            live = spread(_reduced((saved != -math.inf).int(), dim, size, index), index, dim)
            return (tangent - shift).where(live > 0, 0)
        slopes = backward(
            saved.new_ones(_operators.resized(saved, dim, size)), saved, *ctx.options, *index
        )
        return _reduced(slopes * tangent, dim, size, index)


_OPTIONS = f"int dim, SymInt size, str kind, float correction, str label, {INDEX}"
statistic = define(
    f"statistic(Tensor src, {_OPTIONS}) -> Tensor",
    _statistic,
    _fake_statistic,
    _Statistic.apply,
    _batching.along_outer(1),
)
# `saved` is the result of either softmax, and otherwise its source.
backward = define(
    f"statistic_backward(Tensor grad, Tensor saved, {_OPTIONS}) -> Tensor",
    _backward,
    _fake_backward,
    _backward_in_parts,
    _batching.along_outer(2),
)


def _by_group(
    kind: str,
    src: Tensor,
    index: Tensor | Groups,
    dim: int,
    dim_size: int | None,
    correction: float = 0,
) -> Tensor:
    name = f"scatter_{kind}"
    dim = _arguments.dim(name, dim, _arguments.tensor(name, "src", src))
    if not (src.is_floating_point() and src.dtype in _native.NUMBER_TYPES):
        raise TypeError(f"{name}: src is {src.dtype}, but needs a float type of 16 bits or more")
    parts, size = parts_and_size(name, src, index, dim, dim_size, "dim_size")
    size = _arguments.count(name, "dim_size", size, MAX_LENGTH)
    out: Tensor = statistic(src, dim, size, kind, correction, name, *parts)
    return out


@checked
def scatter_softmax(
    src: Tensor, index: Tensor | Groups, dim: int = 0, dim_size: int | None = None
) -> Tensor:
    """The softmax of each group's entries; 0 for an entry in no group, or in one of only -inf."""
    return _by_group("softmax", src, index, dim, dim_size)


@checked
def scatter_log_softmax(
    src: Tensor, index: Tensor | Groups, dim: int = 0, dim_size: int | None = None
) -> Tensor:
    """The logarithm of `scatter_softmax`."""
    return _by_group("log_softmax", src, index, dim, dim_size)


@checked
def scatter_logsumexp(
    src: Tensor, index: Tensor | Groups, dim: int = 0, dim_size: int | None = None
) -> Tensor:
    """The logarithm of the sum of each group's exponentials; -inf for an empty group."""
    return _by_group("logsumexp", src, index, dim, dim_size)


@checked
def scatter_std(
    src: Tensor,
    index: Tensor | Groups,
    dim: int = 0,
    dim_size: int | None = None,
    *,
    correction: float = 1,
) -> Tensor:
    """Each group's standard deviation; 0 for one with at most `correction` entries."""
    if not isinstance(correction, (int, float, numbers.Real)):
        raise TypeError(f"scatter_std: correction is {correction!r}, but needs to be a number")
    return _by_group("std", src, index, dim, dim_size, float(correction))
