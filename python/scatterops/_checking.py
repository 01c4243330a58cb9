"""SCATTEROPS_CHECK=1: compares every call with the reference, and raises index faults at once."""

import functools
import inspect
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from scatterops import _faults, _routing, _torch_private, reference

P = ParamSpec("P")
R = TypeVar("R")

ENABLED = os.environ.get("SCATTEROPS_CHECK", "0") not in ("", "0")

_PARTS = {
    "to_padded": ("padded", "counts"),
    "points_to_voxels": ("voxels", "coords", "counts"),
    "voxelize": reference.Voxels._fields,
}


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Marks a public operation, which `scatterops.reference` has under the same name."""
    if not ENABLED:
        return function

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if _torch_private.is_watched() or not _has_values(*args, *kwargs.values()):
            return function(*args, **kwargs)
        return run(function, *args, **kwargs)

    return wrapper


def _has_values(*arguments: object) -> bool:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return False
    values = [one for given in arguments for one in _items(given)]
    return all(_routing.is_plain(value) for value in values if isinstance(value, Tensor))


def _items(value: object) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else (value,)


def run(function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    given = dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    if isinstance(given.get("out"), Tensor):
        given["out"] = given["out"].detach().clone()
    result = function(*args, **kwargs)
    _faults.check()
    name = function.__qualname__.removesuffix(".__init__")
    with torch.no_grad():
        given.pop("cls", None)
        compare(name, given.pop("self", result), given)
    return result


def _compare_groups(name: str, got: Any, given: dict[str, Any]) -> None:
    want = getattr(reference.Groups, name.removeprefix("Groups."), reference.Groups)(**given)
    for part in ("index", "order", "offsets", *["keys"] * ("keys" in given)):
        _require(f"{name}: {part}", getattr(got, part), getattr(want, part), None)


def compare(name: str, result: Any, given: dict[str, Any]) -> None:
    """Raises unless `result` is what the reference makes of the arguments `given`.

    A given `out` holds the values from before the call, and is overwritten.
    """
    if name.startswith("Groups"):
        return _compare_groups(name, result, given)
    reduce = given.get("reduce", "sum") if name in ("scatter", "scatter_") else None
    slack = None
    if reduce in ("sum", "mean", "prod") and given["src"].is_floating_point():
        slack = _rounding_bound(name, given, result.dtype)
    wanted = getattr(reference, name)(**given)
    if name == "voxelize" and given.get("reduce"):
        slack = _voxel_rounding_bound(torch.cat([*_items(given["points"])]), wanted)
    parts = _PARTS.get(name, ("values", "arg") if isinstance(result, tuple) else ("the result",))
    for part, got, want in zip(parts, _items(result), _items(wanted), strict=True):
        _require(f"{name}: {part}", got, want, slack if part == parts[0] else None)


def _voxel_rounding_bound(points: Tensor, voxels: reference.Voxels) -> Tensor:
    index = voxels.inverse.where(voxels.slot >= 0, -1)
    given = {"src": points, "index": index, "dim_size": len(voxels.counts), "reduce": "mean"}
    return _rounding_bound("scatter", given, points.dtype)


def _sums_in_blocks(given: dict[str, Any]) -> bool:
    """Whether a sum is sure to be more exact than one running total."""
    if not isinstance(given["index"], Tensor):
        return True
    src = given["src"]
    return bool(given.get("deterministic")) if src.is_cuda else src.dtype != torch.float64


def _rounding_bound(name: str, given: dict[str, Any], dtype: torch.dtype) -> Tensor:
    """How far rounding can move each element; infinite where the accumulator may overflow."""

    def reduce_sizes(change: Callable[[Tensor], Tensor], **overrides: Any) -> Tensor:
        sizes = {"src": change((given["src"].double() * given.get("alpha", 1)).abs())}
        if "out" in given:
            sizes["out"] = change(given["out"].double().abs())
            overrides["alpha"] = 1
        result: Tensor = getattr(reference, name)(**{**given, **sizes, **overrides})
        return result

    stored = torch.finfo(dtype)
    accumulator = torch.finfo(torch.promote_types(dtype, torch.float32))
    magnitude = reduce_sizes(torch.clone)
    roundings = reduce_sizes(torch.ones_like, reduce="sum")
    if given.get("reduce") == "prod":
        in_range = reduce_sizes(lambda sizes: sizes.clamp(min=1)) <= accumulator.max
        smallest = reduce_sizes(lambda sizes: sizes.masked_fill(sizes == 0, 1).clamp(max=1))
        in_range &= smallest >= accumulator.tiny
    else:
        if _sums_in_blocks(given):
            roundings = roundings.minimum(512 + 2 * roundings.sqrt())
        in_range = reduce_sizes(torch.clone, reduce="sum") <= accumulator.max
    bound = (roundings + 2) * accumulator.eps * magnitude + stored.eps * stored.tiny
    if not _sums_in_blocks(given):
        bound += 2 * roundings * accumulator.tiny  # atomics flush subnormal numbers
    return bound.masked_fill(~in_range, math.inf)


def _require(what: str, got: Tensor, want: Tensor, slack: Tensor | None) -> None:
    if got.shape != want.shape or got.dtype != want.dtype:
        raise RuntimeError(
            f"{what} is {got.dtype} {list(got.shape)}, "
            f"but the reference gives {want.dtype} {list(want.shape)}"
        )
    right = (got == want) | ((got != got) & (want != want))
    if slack is not None:
        last_place = torch.finfo(want.dtype).eps * want.double().abs().nan_to_num(posinf=0)
        right |= ((got.double() - want.double()).abs() <= slack + last_place) | slack.isinf()
    if not right.all():
        at = tuple((~right).nonzero()[0].tolist())
        raise RuntimeError(
            f"{what} differs from the reference in {int((~right).sum())} of {right.numel()} "
            f"elements; at {list(at)} it is {got[at].item()}, not {want[at].item()}"
        )
