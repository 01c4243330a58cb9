"""SCATTEROPS_CHECK=1: compares every call with the reference, and raises index faults at once."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from scatterops import reference
from scatterops._debug import neighbors, tolerances
from scatterops._runtime import faults
from scatterops._runtime.dispatch import needs_dispatcher
from scatterops._runtime.torch_private import is_traced

P = ParamSpec("P")
R = TypeVar("R")

ENABLED = os.environ.get("SCATTEROPS_CHECK", "0") not in ("", "0")

_RESULT_NAMES = {
    **dict.fromkeys(tolerances.ATTENTION, ("the result", "weights")),
    "histogram": ("counts", "edges"),
    "to_padded": ("padded", "counts"),
    "points_to_voxels": ("voxels", "coords", "counts"),
    "knn_search": ("src", "dst"),
    "voxelize": reference.Voxels._fields,
}


def compared_with_reference(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if not _has_values(*args, *kwargs.values()):
            return function(*args, **kwargs)
        return run(function, *args, **kwargs)

    return wrapper


def _has_values(*arguments: object) -> bool:
    """Whether the results can be read: nothing is tracing or capturing the call."""
    if is_traced() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return False
    values = [one for given in arguments for one in _items(given)]
    return not needs_dispatcher(*[value for value in values if isinstance(value, Tensor)])


def _items(value: object) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else (value,)


def before_call(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments, with a copy of the one that the call will change."""
    target = "data" if name == "scatter_nd_" else "out"
    if not isinstance(given.get(target), Tensor):
        return given
    return {**given, target: given[target].detach().clone()}


def run_many(
    name: str,
    function: Callable[[], object],
    by_reference: Callable[..., object],
    dsts: Sequence[Tensor],
    srcs: Sequence[Tensor],
) -> None:
    """Runs the reference on the targets themselves, as copies would not overlap as they do."""
    if not _has_values():
        function()
        return
    dsts = [dst.detach() for dst in dsts]

    def results_of(run: Callable[[], object]) -> list[Tensor]:
        run()
        return [dst.clone() for dst in dsts]

    before = results_of(lambda: None)
    got = results_of(function)
    reference.copy_many_(dsts, before)
    wanted = results_of(functools.partial(by_reference, dsts, srcs))
    for at, (ours, want) in enumerate(zip(got, wanted, strict=True)):
        _require(f"{name}: pair {at}", ours, want, None)


def run(function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    given = dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    name = function.__qualname__.removesuffix(".__init__")
    given = before_call(name, given)
    with _undrawn(given):
        result = function(*args, **kwargs)
    faults.check()
    with torch.no_grad():
        given.pop("cls", None)
        compare(name, given.pop("self", result), given)
    return result


def _undrawn(given: dict[str, Any]) -> AbstractContextManager[None]:
    """Takes back what dropout draws, so that the reference draws the same."""
    device = getattr(given.get("edges"), "device", None)
    devices = [device] if device is not None and device.type == "cuda" else []
    return torch.random.fork_rng(devices, enabled="dropout" in given)


def _compare_groups(name: str, got: Any, given: dict[str, Any]) -> None:
    want = getattr(reference.Groups, name.removeprefix("Groups."), reference.Groups)(**given)
    _require_groups(name, got, want, "keys" in given)


def _require_groups(name: str, got: Any, want: Any, with_keys: bool) -> None:
    for part in ("index", "order", "offsets", *["keys"] * with_keys):
        _require(f"{name}: {part}", getattr(got, part), getattr(want, part), None)


def compare(name: str, result: Any, given: dict[str, Any]) -> None:
    """Raises unless `result` is what the reference makes of the arguments `given`.

    A given target holds the values from before the call, and is overwritten.
    """
    if name.startswith("Edges"):
        ends = reference.Edges(**given)
        for end in ("src", "dst"):
            _require_groups(f"Edges.{end}", getattr(result, end), getattr(ends, end), False)
        return None
    if name.startswith("Groups"):
        return _compare_groups(name, result, given)
    if name == "radius_search":
        for what, got, want, bound in neighbors.comparable(result, given):
            _require(f"{name}: {what}", got, want, bound)
        return None
    tolerance = tolerances.bound(name, given, result)
    wanted = getattr(reference, name)(**given)
    parts = _RESULT_NAMES.get(
        name, ("values", "arg") if isinstance(result, tuple) else ("the result",)
    )
    bounds = dict(zip(parts, _items(tolerance), strict=False))  # the later parts are exact
    for at, (got, want) in enumerate(zip(_items(result), _items(wanted), strict=True)):
        if want is not None:
            _require(f"{name}: {parts[at]}", got, want, bounds.get(parts[at]))


def _require(what: str, got: Tensor, want: Tensor, tolerance: Tensor | None) -> None:
    if got.shape != want.shape or got.dtype != want.dtype:
        raise RuntimeError(
            f"{what} is {got.dtype} {list(got.shape)}, "
            f"but the reference gives {want.dtype} {list(want.shape)}"
        )
    right = (got == want) | ((got != got) & (want != want))
    if tolerance is not None:
        last_place = torch.finfo(want.dtype).eps * want.double().abs().nan_to_num(posinf=0)
        right |= (
            (got.double() - want.double()).abs() <= tolerance + last_place
        ) | tolerance.isinf()
    if not right.all():
        at = tuple((~right).nonzero()[0].tolist())
        raise RuntimeError(
            f"{what} differs from the reference in {int((~right).sum())} of {right.numel()} "
            f"elements; at {list(at)} it is {got[at].item()}, not {want[at].item()}"
        )
