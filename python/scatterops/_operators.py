"""The operators that move, reduce and pad rows: schemas, kernels and fake kernels.

`dim` counts from the front. `factor` is an `alpha` that came as a tensor.
"""

from typing import Any

import torch
from torch import Tensor

from scatterops import _batching, _gradients, _native
from scatterops._routing import CLOUD, INDEX, define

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


def counts(index: _native.Index, size: int, label: str) -> Tensor:
    """The int32 number of entries in each group."""
    ids, offsets = index[:2]
    if offsets is not None:
        return torch.diff(offsets)
    ones = torch.ones((), dtype=torch.int32, device=ids.device).expand(ids.shape)
    totals: Tensor = scatter(ones, None, 0, size, "sum", False, True, 1, None, label, *index)
    return totals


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


def _fake_to_padded(src: Tensor, size: int, capacity: int, *_: Any) -> tuple[Tensor, Tensor]:
    return src.new_empty(size, capacity, *src.shape[1:]), src.new_empty(size, dtype=torch.int64)


def _to_padded(
    src: Tensor, size: int, capacity: int, fill: complex, label: str, *index: Any
) -> tuple[Tensor, Tensor]:
    results = _fake_to_padded(src, size, capacity)
    _native.to_padded(label, *results, src, index, fill)
    return results


to_padded = define(
    f"to_padded(Tensor src, SymInt size, SymInt capacity, Scalar fill, str label, {INDEX}) "
    "-> (Tensor, Tensor)",
    _to_padded,
    _fake_to_padded,
    lambda *arguments: _gradients.ToPadded.apply(*arguments),
)


def _fake_from_padded(padded: Tensor, label: str, ids: Tensor, *_: Any) -> Tensor:
    return padded.new_empty(ids.shape[0], *padded.shape[2:])


def _from_padded(padded: Tensor, label: str, *index: Any) -> Tensor:
    out = _fake_from_padded(padded, label, *index)
    _native.from_padded(label, out, padded, index)
    return out


from_padded = define(
    f"from_padded(Tensor padded, str label, {INDEX}) -> Tensor",
    _from_padded,
    _fake_from_padded,
    lambda *arguments: _gradients.FromPadded.apply(*arguments),
)


def _fake_fill_voxels(
    size: int, mean: bool, inverse: Tensor, bounds: Tensor, max_points: int, *cloud: Any
) -> tuple[Tensor, ...]:
    points, _, offsets = cloud
    length, width = points.shape
    features = points.new_empty(size, width) if mean else points.new_empty(size, max_points, width)
    coords = points.new_empty(size, 3 if offsets is None else 4, dtype=torch.int32)
    return features, coords, coords.new_empty(size), inverse.new_empty(length)


def _fill_voxels(*arguments: Any) -> tuple[Tensor, ...]:
    results = _fake_fill_voxels(*arguments)
    _native.fill_voxels(results, *arguments[2:])
    return results


# Takes the results of `number_voxels`, and gives features, coords, counts and slot.
fill_voxels = define(
    "fill_voxels(SymInt size, bool mean, Tensor inverse, Tensor bounds, SymInt max_points, "
    f"{CLOUD}) -> (Tensor, Tensor, Tensor, Tensor)",
    _fill_voxels,
    _fake_fill_voxels,
    lambda *arguments: _gradients.FillVoxels.apply(*arguments),
)
