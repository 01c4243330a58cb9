"""Histograms, by a search among the edges."""

import math
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from .groups import Grouped, ids_and_size
from .scatter import scatter


def _even_edges(x: Tensor, bins: int, span: Sequence[float] | None) -> Tensor:
    if span is None:
        finite = x[x.isfinite()]
        span = (finite.min().item(), finite.max().item()) if len(finite) else (0, 1)
    low, high = map(float, span)
    if low == high:
        low, high = low - 0.5, high + 0.5
    unit = 2 if math.isinf(high - low) else 1
    steps = torch.arange(bins + 1, dtype=torch.float64, device=x.device)
    edges = ((steps * ((high / unit - low / unit) / bins) + low / unit) * unit).clamp(max=high)
    edges[-1] = high
    return edges.float() if x.is_floating_point() and x.dtype != torch.float64 else edges


def bins_of(x: Tensor, edges: Tensor, closed: bool) -> Tensor:
    """Each sample's bin, or -1."""
    wide = torch.float64 if x.is_floating_point() or edges.is_floating_point() else torch.int64
    x, edges = x.detach().flatten().to(wide).contiguous(), edges.detach().to(wide).contiguous()
    ids = torch.searchsorted(edges, x, right=True) - 1
    ids = ids.masked_fill(ids == len(edges) - 1, -1)
    if closed:
        ids = ids.masked_fill(x == edges[-1], len(edges) - 2)
    return ids.masked_fill(~x.isfinite(), -1)


def histogram(
    x: Tensor,
    bins: int | Tensor | Sequence[float] = 10,
    range: Sequence[float] | None = None,
    *,
    weight: Tensor | None = None,
    density: bool = False,
    closed: bool = True,
    deterministic: bool | None = None,
) -> tuple[Tensor, Tensor]:
    if not isinstance(bins, (numbers.Integral, int, Tensor)):
        is_real = any(isinstance(edge, float) for edge in bins)
        bins = torch.tensor(bins, dtype=torch.float64 if is_real else None, device=x.device)
    edges = bins.detach() if isinstance(bins, Tensor) else _even_edges(x.detach(), bins, range)
    if weight is not None:
        weight = weight.flatten().double() if density else weight.flatten()
    counts = bincount(bins_of(x, edges, closed), len(edges) - 1, weight=weight)
    if density:
        widths = (
            edges.diff() if edges.dtype in (torch.float32, torch.int64) else edges.double().diff()
        )
        counts = counts.double() / widths.double() / counts.sum()
    return counts, edges


def bincount(
    index: Tensor | Grouped,
    size: int | None = None,
    *,
    weight: Tensor | None = None,
    deterministic: bool | None = None,
) -> Tensor:
    ids, size = ids_and_size(index, size)
    if weight is None:
        return (ids + 1).bincount(minlength=size + 1)[1:]
    return scatter(weight, ids, 0, size)
