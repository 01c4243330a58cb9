"""Histograms, by a binary search among the edges."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from scatterops._portable import core


def edge_type(x: Tensor, edges: Tensor | None) -> torch.dtype:
    """The dtype in which samples and edges are compared, as in NumPy."""
    both = (x,) if edges is None else (x, edges)
    if all(one.is_floating_point() and one.dtype != torch.float64 for one in both):
        return torch.float32
    whole = x.dtype == torch.int64 and edges is not None and not edges.is_floating_point()
    return torch.int64 if whole else torch.float64


def _range_of(x: Tensor, is_finite: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest finite sample, or 0 and 1 if there is none."""
    ids = is_finite.long() - 1
    low, high = (core.extremes(x, ids, 0, 1, reduce).double() for reduce in ("min", "max"))
    return low, high.masked_fill(core.counts(ids, 0, 1) == 0, 1)


def _even_edges(low: Tensor, high: Tensor, bins: int) -> Tensor:
    margin = (low == high).double() / 2
    low, high = low - margin, high + margin
    unit = 1 + (high - low == math.inf).double()  # halves a range whose width overflows
    steps = torch.arange(bins, device=low.device).double()
    starts = (steps * ((high / unit - low / unit) / bins) + low / unit) * unit
    return torch.cat([torch.where(starts > high, high, starts), high])


def _bins_of(x: Tensor, edges: Tensor, bins: int, closed: bool) -> Tensor:
    # How many edges are at most the sample. A traced number of bins could be any.
    passed = torch.zeros_like(x, dtype=torch.int64)
    for bit in reversed(range((bins + 1).bit_length() if type(bins) is int else 32)):
        further = passed + 2**bit
        is_past_end = further > bins + 1
        edge = edges.index_select(0, further.masked_fill(is_past_end, 1) - 1)
        passed = torch.where(~is_past_end & (edge <= x), further, passed)
    if closed:
        passed = passed - (x == edges[-1]).long()
    return passed.masked_fill(passed > bins, 0) - 1


def bin_samples(
    x: Tensor,
    edges: Tensor | None,
    bins: int,
    each: bool,
    span: Sequence[float] | None,
    closed: bool,
) -> tuple[Tensor, Tensor]:
    dtype = edge_type(x, edges)
    x = x.reshape(-1).to(dtype)
    is_finite = (x - x) == 0
    if edges is None:
        given = None if span is None else x.new_tensor([span], dtype=torch.float64).unbind(1)
        low, high = given or _range_of(x, is_finite)
        edges = _even_edges(low, high, bins)
    edges = edges.to(dtype)
    ids = _bins_of(x, edges, bins, closed).masked_fill(~is_finite, -1)
    return (ids.int() if each else bincount(ids, bins)), edges


def bincount(ids: Tensor, size: int) -> Tensor:
    return core.counts(ids.long(), 0, size)
