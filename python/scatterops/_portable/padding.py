"""Groups as blocks of rows of one capacity, and back."""

import torch
from torch import Tensor

from scatterops._portable import core, groups
from scatterops._runtime.index import Index


def _rows(ids: Tensor, ranks: Tensor, capacity: int) -> Tensor:
    """Each entry's row in the flattened padded tensor, or -1."""
    return (ids * capacity + ranks).masked_fill((ranks < 0) | (ranks >= capacity), -1)


def pad(src: Tensor, ids: Tensor, ranks: Tensor, size: int, capacity: int, fill: complex) -> Tensor:
    entries = core.last_positions(_rows(ids, ranks, capacity), 0, size * capacity)
    # A view would do, but ONNX reads a 0 in a new shape as the old size.
    blocks, slots = (torch.arange(count, device=src.device) for count in (size, capacity))
    entries = entries[blocks.unsqueeze(1) * capacity + slots]
    return torch.cat([src.new_full((1, *src.shape[1:]), fill), src])[entries + 1]


def to_padded(
    src: Tensor, size: int, capacity: int, fill: complex, label: str, index: Index
) -> tuple[Tensor, Tensor]:
    ids = groups.ids_of(index)
    counts = core.counts(ids, 0, size)
    kept = counts - (counts - capacity).clamp(min=0)
    return pad(src, ids, groups.ranks(ids, size), size, capacity, fill), kept


def from_padded(padded: Tensor, label: str, index: Index) -> Tensor:
    ids, (size, capacity) = groups.ids_of(index), padded.shape[:2]
    return core.take_rows(padded.flatten(0, 1), _rows(ids, groups.ranks(ids, size), capacity))
