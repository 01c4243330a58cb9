"""Softmax, logsumexp and the standard deviation by group. `index` is as in `core`."""

import math

from torch import Tensor

from scatterops._portable import core
from scatterops._portable.groups import ids_of
from scatterops._runtime.index import Index


def statistic(
    src: Tensor, options: tuple[int, int, str, float], label: str, index: Index
) -> Tensor:
    dim, size, kind, correction = options
    ids = core.along(ids_of(index), dim, src.dim())
    return by_elements(src, ids, dim, size, kind, correction)


def by_elements(
    src: Tensor, index: Tensor, dim: int, size: int, kind: str, correction: float
) -> Tensor:
    x = core.widened(src).masked_fill(index < 0, 0)
    if kind == "std":
        result = _std(x, index, dim, size, correction)
    elif kind == "logsumexp":
        result = _logsumexp(x, index, dim, size)
    else:
        result = _softmax(x, index, dim, size, kind == "log_softmax")
    return result.to(src.dtype).contiguous()


def _log(totals: Tensor) -> Tensor:
    """The logarithm, with no gradient at 0."""
    is_zero = totals == 0
    return totals.masked_fill(is_zero, 1).log().masked_fill(is_zero, -math.inf)


def _logsumexp(x: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    shift = core.extremes(x, index, dim, size, "max")
    shift = shift.masked_fill(shift.abs() == math.inf, 0)
    return shift + _log(core.sums((x - core.take(shift, index, dim)).exp(), index, dim, size))


def _softmax(x: Tensor, index: Tensor, dim: int, size: int, as_log: bool) -> Tensor:
    shift = core.extremes(x, index, dim, size, "max")
    shifted = x - core.take(shift.masked_fill(shift == -math.inf, 0), index, dim)
    powers = shifted.exp()
    totals = core.take(core.sums(powers, index, dim, size), index, dim)
    has_no_mass = totals == 0  # in no group, or in one of only -inf
    totals = totals.masked_fill(has_no_mass, 1)
    if as_log:
        return (shifted - totals.log()).masked_fill(has_no_mass, -math.inf)
    return (powers / totals).masked_fill(has_no_mass, 0)


def _std(x: Tensor, index: Tensor, dim: int, size: int, correction: float) -> Tensor:
    # Subtracting one entry first keeps the digits beside a large mean, and makes equal entries 0.
    x = x - core.take(core.extremes(x, index, dim, size, "max"), index, dim)
    spread = -core.extremes(x, index, dim, size, "min")
    scale = spread.masked_fill(spread == 0, 1)  # so that no square overflows
    x = x / core.take(scale, index, dim).masked_fill(index < 0, 1)
    centred = x - core.take(core.reduce(x, index, dim, size, "mean"), index, dim)
    squares = core.sums(centred * centred, index, dim, size)
    freedom = core.counts(index, dim, size).to(x.dtype) - correction
    is_flat = (squares == 0) | (freedom <= 0)
    variance = squares.masked_fill(is_flat, 1) / freedom.masked_fill(freedom <= 0, 1)
    return (variance.sqrt() * scale).masked_fill(is_flat, 0)
