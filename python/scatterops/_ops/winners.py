"""What the derivatives of a fused min or max are made of. Each element of its result comes from
one row of an input, its winner, or from none, which is -1."""

import math

import torch
from torch import Tensor

from scatterops._ops.scatter.operators import gather_rows, reduce_rows
from scatterops._portable.core import widened


def _positions(rows: Tensor, shape: torch.Size) -> Tensor:
    """`rows` names a row, or -1, for each element of the result. This gives the position of that
    element in a flattened tensor of `shape`, which broadcasts from the left."""
    width, ones = math.prod(shape[1:]), [1] * (rows.dim() - len(shape))
    columns = torch.arange(width, device=rows.device).view([*shape[1:], *ones])
    return (rows.long() * width + columns).where(rows >= 0, -1).reshape(-1)


def at_winners(tensor: Tensor, rows: Tensor) -> Tensor:
    """The elements at `_positions`, and zeros for -1."""
    taken = gather_rows(tensor.reshape(-1), 0, _positions(rows, tensor.shape))
    return widened(taken).view(rows.shape)


def summed_at_winners(terms: Tensor, rows: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """The gradient of `at_winners`."""
    sums = reduce_rows(terms.reshape(-1), 0, math.prod(shape), _positions(rows, shape))
    return sums.view(shape).to(dtype)


def sources_of(entries: Tensor, sources: Tensor) -> Tensor:
    """From winning entries, such as edges, to the rows that they read."""
    return gather_rows(sources, 0, entries.reshape(-1)).view(entries.shape).where(entries >= 0, -1)
