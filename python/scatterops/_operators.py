"""The operators that move and reduce rows: schemas, kernels and fake kernels.

`dim` counts from the front. `factor` is an `alpha` that came as a tensor.
"""

from typing import Any

import torch
from torch import Tensor

from scatterops import _batching, _gradients, _native
from scatterops._routing import INDEX, define

_SCATTER = (
    "int dim, SymInt size, str reduce, bool with_old, bool? deterministic, Scalar alpha, "
    f"Tensor? factor, str label, {INDEX}"
)


def resized(tensor: Tensor, dim: int, size: int) -> tuple[int, ...]:
    shape = list(tensor.shape)
    shape[dim] = size
    return tuple(shape)


def _gather(
    src: Tensor, dim: int, alpha: float, factor: Tensor | None, label: str, *index: Any
) -> Tensor:
    return _native.gather(label, None, src, index, dim, alpha, factor)


def _fake_gather(src: Tensor, dim: int, *rest: Any) -> Tensor:
    return src.new_empty(resized(src, dim, rest[-4].shape[0]))


gather = define(
    f"gather(Tensor src, int dim, Scalar alpha, Tensor? factor, str label, {INDEX}) -> Tensor",
    _gather,
    _fake_gather,
    lambda *arguments: _gradients.Gather.apply(*arguments),
    _batching.gather,
)

gather_winners = define(
    f"gather_winners(Tensor src, Tensor arg, int dim, {INDEX}) -> Tensor",
    lambda src, arg, dim, *index: _native.gather_winners(src, arg, index, dim),
    lambda src, arg, *rest: _fake_gather(src, *rest),
    lambda *arguments: _gradients.GatherWinners.apply(*arguments),
    _batching.along_outer(2),
)


def _scatter(src: Tensor, old: Tensor | None, *rest: Any, arg: Tensor | None = None) -> Tensor:
    out = None if old is None else old.clone(memory_format=torch.contiguous_format)
    return _native.scatter(src, out, *rest, arg=arg)


def _fake_scatter(src: Tensor, old: Tensor | None, dim: int, size: int, *_: Any) -> Tensor:
    return (src if old is None else old).new_empty(resized(src, dim, size))


def _differentiate_scatter(run: Any, src: Tensor, old: Tensor | None, *rest: Any) -> Any:
    if rest[2] in _gradients.CHOICES:
        return scatter_with_arg(src, old, *rest)[0]
    return _gradients.Scatter.apply(run, src, old, *rest)


# With `old`, this gives what `scatter_` would make of it.
scatter = define(
    f"scatter(Tensor src, Tensor? old, {_SCATTER}) -> Tensor",
    _scatter,
    _fake_scatter,
    _differentiate_scatter,
    _batching.scatter,
)


def _scatter_with_arg(
    src: Tensor, old: Tensor | None, dim: int, size: int, *rest: Any
) -> tuple[Tensor, Tensor]:
    arg = src.new_empty(*resized(src, dim, size), dtype=torch.int64)
    if old is not None:
        arg.fill_(-1)
    return _scatter(src, old, dim, size, *rest, arg=arg), arg


def _fake_scatter_with_arg(*arguments: Any) -> tuple[Tensor, Tensor]:
    out = _fake_scatter(*arguments)
    return out, torch.empty_like(out, dtype=torch.int64)


scatter_with_arg = define(
    f"scatter_with_arg(Tensor src, Tensor? old, {_SCATTER}) -> (Tensor, Tensor)",
    _scatter_with_arg,
    _fake_scatter_with_arg,
    lambda *arguments: _gradients.Scatter.apply(*arguments),
    _batching.along_outer(2),
)


def _scatter_in_place(*arguments: Any) -> None:
    _native.scatter(*arguments)


def scatter_by_copy(src: Tensor, out: Tensor, *rest: Any) -> None:
    """`scatter_` in a form that autograd can follow."""
    old = out.clone() if rest[2] == "prod" else out  # a product's gradient needs the old values
    out.copy_(scatter(src, old, *rest))


scatter_ = define(
    f"scatter_(Tensor src, Tensor(a!) out, {_SCATTER}) -> ()",
    _scatter_in_place,
    lambda *_: None,
    lambda _, *arguments: scatter_by_copy(*arguments),
)
