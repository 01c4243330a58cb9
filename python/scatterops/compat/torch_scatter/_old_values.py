"""How torch_scatter combines a result with the `old` values of a given `out`.

The kernels' route and the portable one share these, so TorchScript must be able to compile them.
"""

import torch
from torch import Tensor

from scatterops._portable.core import quotient


def mean(total: Tensor, counts: Tensor, form: str) -> Tensor:
    """An old value is part of the `total`, but is not counted."""
    if total.is_floating_point() or total.is_complex():
        return total / counts.clamp(min=1)
    return quotient(total, counts.clamp(min=1), form == "scatter")


def min_or_max(values: Tensor, arg: Tensor, old: Tensor, how: str) -> tuple[Tensor, Tensor]:
    """An old value wins a tie, and its arg is then -1."""
    stays = (arg < 0) | (old <= values if how == "min" else old >= values) | (old != old)
    return torch.where(stays, old, values), arg.masked_fill(stays, -1)


def std(deviation: Tensor, counts: Tensor, old: Tensor, correction: int) -> tuple[Tensor, Tensor]:
    """The squared deviations are added to `old`. Gives that sum, and the result made from it."""
    degrees_of_freedom = (counts - correction).clamp(min=1)
    squares = old + deviation * deviation * degrees_of_freedom
    flat = squares == 0  # where the root has no slope
    return squares, (squares.masked_fill(flat, 1) / degrees_of_freedom).sqrt().masked_fill(flat, 0)


def logsumexp(result: Tensor, counts: Tensor, old: Tensor | None) -> Tensor:
    """An empty group gets 0, or keeps its old value."""
    result = result.masked_fill(counts == 0, 0)
    if old is None:
        return result
    return torch.where(counts == 0, old, torch.stack([old, result]).logsumexp(0))
