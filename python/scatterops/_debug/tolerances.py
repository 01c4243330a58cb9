"""How far rounding can move a result from the reference's."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from scatterops import reference
from scatterops.reference.edges import messages
from scatterops.reference.histogram import bins_of
from scatterops.reference.indexing import REDUCTIONS, as_scatter

_STATISTICS = ("scatter_softmax", "scatter_log_softmax", "scatter_logsumexp", "scatter_std")
_STATISTIC_ROUNDINGS = 256  # a softmax that is not 0 has an exponent above -128


def bound(name: str, given: dict[str, Any], result: Any) -> Tensor | None:
    """For each element of the result's first part, or None where that is exact.

    `given` holds the operation's arguments, with any target as it was before the call.
    """
    options = {"deterministic": given.get("deterministic")}
    if name in ("scatter", "scatter_"):
        return _if_rounded(name, given, result.dtype)
    if name in ("scatter_nd", "scatter_nd_", "scatter_elements"):
        axis = given.get("axis", 0) if name == "scatter_elements" else None
        out, src, index = as_scatter(given["data"], given["indices"], given["updates"], axis)
        rows = {
            "out": out,
            "src": src,
            "index": index,
            "reduce": REDUCTIONS[given.get("reduction", "none")],
        }
        by_row = _if_rounded("scatter_", rows | options, out.dtype)
        return None if by_row is None else by_row.reshape(result.shape)
    if name == "voxelize" and given.get("reduce"):
        points = (
            given["points"]
            if isinstance(given["points"], Tensor)
            else torch.cat([*given["points"]])
        )
        index = result.inverse.where(result.slot >= 0, -1)
        means = {"src": points, "index": index, "dim_size": len(result.counts), "reduce": "mean"}
        return _of_scatter("scatter", means, points.dtype)
    if name == "bincount" and given.get("weight") is not None:
        sums = {"src": given["weight"], "index": given["index"], "dim_size": len(result)}
        return _if_rounded("scatter", sums | options, result.dtype)
    if name == "gather_scatter":
        rows = {"src": messages(given["x"], given["edges"], given.get("weight"))}
        rows |= {"index": given["edges"].dst, "reduce": given.get("reduce", "sum")}
        return _if_rounded("scatter", rows, result.dtype)
    if name in _STATISTICS:
        return _of_statistic(name, given["src"], result)
    return _of_histogram(given, *result) if name == "histogram" else None


def _of_statistic(name: str, src: Tensor, result: Tensor) -> Tensor:
    """A relative bound, and beside it one for results that are near zero."""
    size, stored = result.double().abs().nan_to_num(0, 0), torch.finfo(result.dtype)
    accumulator = torch.finfo(torch.promote_types(result.dtype, torch.float32))
    if name == "scatter_std" and src.dtype == torch.float64 and src.numel():
        size = size + src.nan_to_num(0, 0, 0).abs().max()  # its mean is rounded
    floor = 1 if "log" in name else accumulator.tiny / accumulator.eps
    return _STATISTIC_ROUNDINGS * accumulator.eps * (size + floor) + stored.eps * stored.tiny


def _of_histogram(given: dict[str, Any], counts: Tensor, edges: Tensor) -> Tensor | None:
    weight, tolerance = given.get("weight"), None
    if weight is not None:
        ids = bins_of(given["x"], edges, given.get("closed", True))
        sums = {"src": weight.flatten(), "index": ids, "dim_size": len(counts)}
        tolerance = _if_rounded(
            "scatter", sums | {"deterministic": given.get("deterministic")}, weight.dtype
        )
    if not given.get("density"):
        return tolerance
    quotients = 4 * torch.finfo(torch.float64).eps * counts.abs()
    if tolerance is None or weight is None:
        return quotients
    total = weight.flatten()[ids >= 0].double().sum().abs()
    by_sums: Tensor = (tolerance / edges.double().diff() + tolerance.sum() * counts.abs()) / total
    return quotients + by_sums


def _if_rounded(name: str, given: dict[str, Any], dtype: torch.dtype) -> Tensor | None:
    rounds = given.get("reduce", "sum") in ("sum", "mean", "prod")
    return _of_scatter(name, given, dtype) if rounds and given["src"].is_floating_point() else None


def _sums_in_blocks(given: dict[str, Any]) -> bool:
    """Whether a sum is sure to be more exact than one running total."""
    if not isinstance(given["index"], Tensor):
        return True
    src = given["src"]
    return bool(given.get("deterministic")) if src.is_cuda else src.dtype != torch.float64


def _of_scatter(name: str, given: dict[str, Any], dtype: torch.dtype) -> Tensor:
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
