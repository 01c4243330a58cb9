"""How far rounding can move a result from the reference's."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from scatterops import reference
from scatterops.reference.bags import bag_rows
from scatterops.reference.edges import messages
from scatterops.reference.histogram import bins_of
from scatterops.reference.indexing import REDUCTIONS, as_scatter

_STATISTICS = ("scatter_softmax", "scatter_log_softmax", "scatter_logsumexp", "scatter_std")
_STATISTIC_ROUNDINGS = 256  # a softmax that is not 0 has an exponent above -128
ATTENTION = ("gat_attention", "gatv2_attention", "dot_attention")
_DOT_ROUNDINGS = 256
_SCORE_ROUNDINGS = 16


def bound(name: str, given: dict[str, Any], result: Any) -> Tensor | tuple[Tensor, ...] | None:
    """For each element of the result, or of its first parts. None says that it is exact.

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
        rows = {"src": messages(given["x"], given["edges"], given.get("weight"), given.get("bias"))}
        rows |= {"index": given["edges"].dst, "reduce": given.get("reduce", "sum")}
        rounded = _if_rounded("scatter", rows, result.dtype)
        if given.get("weight") is None or given.get("bias") is None:
            return rounded
        # A product may be rounded, or not, before the bias cancels it.
        products = messages(given["x"], given["edges"], given["weight"]).abs()
        eps = torch.finfo(products.dtype).eps
        return eps * reference.scatter(products.double(), given["edges"].dst) + (
            0 if rounded is None else rounded
        )
    if name == "embedding_bag":
        src, index, bags = bag_rows(**given)
        rows = {"src": src, "index": index, "dim_size": bags, "reduce": given.get("reduce", "sum")}
        return _if_rounded("scatter", rows | {"deterministic": True}, result.dtype)
    if name == "edge_dot":
        sizes = reference.edge_dot(_size(given["at_src"]), _size(given["at_dst"]), given["edges"])
        return _DOT_ROUNDINGS * _accumulator_eps(result.dtype) * sizes + _least(result.dtype)
    if name in ATTENTION:
        return _of_attention(
            name, given, (result[0] if isinstance(result, tuple) else result).dtype
        )
    if name in _STATISTICS:
        return _of_statistic(name, given["src"], result)
    return _of_histogram(given, *result) if name == "histogram" else None


def _size(tensor: Tensor) -> Tensor:
    return tensor.double().abs()


def _accumulator_eps(dtype: torch.dtype) -> float:
    return torch.finfo(torch.promote_types(dtype, torch.float32)).eps


def _least(dtype: torch.dtype) -> float:
    """What may be lost by underflow."""
    return max(
        torch.finfo(dtype).eps * torch.finfo(dtype).tiny,
        torch.finfo(torch.promote_types(dtype, torch.float32)).tiny,
    )


def _of_attention(name: str, given: dict[str, Any], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """For the result and the weights. A score's rounding error, which follows the sizes of its
    terms, is a relative error of its weight, and a little of the target's other weights."""
    edges = given["edges"]
    exact = {key: one.double() if isinstance(one, Tensor) else one for key, one in given.items()}
    _, weights = getattr(reference, name)(**exact | {"dropout": 0, "return_weights": True})

    def size(argument: str, end: Any = None) -> Any:
        if given.get(argument) is None:
            return 0
        return (
            _size(given[argument]) if end is None else reference.gather(_size(given[argument]), end)
        )

    features, slope = size("edge_features"), max(abs(given.get("negative_slope", 0)), 1)
    if name == "gat_attention":
        values = size("value", edges.src)
        of_src, of_dst = (
            (size("value") * one).sum(-1) if one.dim() == 3 else one
            for one in (size("src_score"), size("dst_score"))
        )
        at_ends = reference.gather(of_src, edges.src) + reference.gather(of_dst, edges.dst)
        scores = slope * (at_ends + size("bias"))
    elif name == "gatv2_attention":
        values = size("at_src", edges.src)
        scores = slope * (size("vector") * (values + size("at_dst", edges.dst) + features)).sum(-1)
    else:
        values, scale = size("value", edges.src) + features, abs(given.get("scale") or 1)
        products = size("query", edges.dst) * (size("key", edges.src) + features)
        scores = scale * products.sum(-1) + size("bias")
    own = (weights * scores).nan_to_num(0, 0)
    shared = weights * reference.gather(reference.scatter(own, edges.dst), edges.dst)
    by_edge = _accumulator_eps(dtype) * (
        _STATISTIC_ROUNDINGS * weights + _SCORE_ROUNDINGS * (own + shared)
    )
    by_edge = by_edge + _least(torch.promote_types(dtype, torch.float32))
    by_target = reference.scatter((by_edge[..., None] * values).nan_to_num(0, 0), edges.dst)
    return by_target / (1 - given.get("dropout", 0) or 1) + _least(dtype), by_edge + _least(dtype)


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
