"""Groups as rows of one capacity, and back."""

import torch
from torch import Tensor

from .gather import gather
from .groups import Grouped, Groups, ids_and_size


def to_padded(
    src: Tensor,
    index: Tensor | Grouped,
    size: int | None = None,
    capacity: int | None = None,
    *,
    fill: complex = 0,
) -> tuple[Tensor, Tensor]:
    groups = Groups(*ids_and_size(index, size))
    if capacity is None:
        capacity = int(groups.counts.max()) if groups.size else 0
    kept = ((groups.rank >= 0) & (groups.rank < capacity)).nonzero()[:, 0]
    members = kept.new_full((groups.size, capacity), len(src))
    members[groups.index[kept], groups.rank[kept]] = kept
    filler = torch.full((1, *src.shape[1:]), fill, dtype=src.dtype, device=src.device)
    return gather(torch.cat([src, filler]), members), groups.counts.clamp(max=capacity)


def from_padded(padded: Tensor, index: Tensor | Grouped) -> Tensor:
    size, capacity, *rest = padded.shape
    groups = Groups(*ids_and_size(index, size))
    kept = (groups.rank >= 0) & (groups.rank < capacity)
    places = (groups.index * capacity + groups.rank).where(kept, -1)
    return gather(padded.reshape(size * capacity, *rest), places)
