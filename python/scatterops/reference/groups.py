"""Indices and their grouping."""

from typing import Protocol

import torch
from torch import Tensor


class Grouped(Protocol):
    """This module's `Groups`, or the library's."""

    @property
    def size(self) -> int: ...

    @property
    def index(self) -> Tensor: ...


def ids_and_size(index: Tensor | Grouped, size: int | None) -> tuple[Tensor, int]:
    if not isinstance(index, Tensor):
        if size not in (None, index.size):
            raise ValueError(f"the size is {size}, but index has {index.size} groups")
        return index.index, index.size
    ids = index.long()
    if size is None:
        size = max(int(ids.max()) + 1, 0) if ids.numel() else 0
    bad = (ids < -1) | (ids >= size)
    if bad.any():
        raise IndexError(f"index holds {int(ids[bad][0])}, out of range for size {size}")
    return ids, size


class Groups:
    def __init__(self, index: Tensor, size: int | None = None) -> None:
        ids, self.size = ids_and_size(index, size)
        self.index = ids.clone()
        keys = ids.where(ids >= 0, self.size)
        self.order = keys.argsort(stable=True)
        self.counts = keys.bincount(minlength=self.size + 1)[:-1]
        self.offsets = torch.cat([self.counts.new_zeros(1), self.counts.cumsum(0)])
        self.rank = (self.order.argsort() - self.offsets[keys]).where(ids >= 0, -1)

    @classmethod
    def from_sorted(cls, index: Tensor, size: int | None = None) -> "Groups":
        groups = cls(index, size)
        if (groups.order.diff() < 0).any():
            raise IndexError("index is not sorted, with any -1 last")
        return groups

    @classmethod
    def from_offsets(cls, offsets: Tensor, length: int | None = None) -> "Groups":
        offsets = offsets.long()
        first, last = int(offsets[0]), int(offsets[-1])
        length = last if length is None else length
        if first < 0 or last > length or (offsets.diff() < 0).any():
            raise IndexError(f"offsets do not rise within 0 to {length}")
        index = offsets.new_full((length,), -1)
        index[first:last] = torch.repeat_interleave(offsets.diff())
        return cls(index, len(offsets) - 1)


def group_rank(index: Tensor | Grouped, size: int | None = None) -> Tensor:
    unbounded = size is None and isinstance(index, Tensor)
    ids, _ = ids_and_size(index, 2**63 - 1 if unbounded else size)
    distinct, compact = ids.unique(return_inverse=True)
    return Groups(compact.where(ids >= 0, -1), len(distinct)).rank
