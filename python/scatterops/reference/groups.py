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
    keys: Tensor  # from `from_keys` only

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

    @classmethod
    def from_counts(cls, counts: Tensor, length: int | None = None) -> "Groups":
        return cls.from_offsets(torch.cat([counts.new_zeros(1), counts]).cumsum(0), length)

    @classmethod
    def from_keys(
        cls,
        keys: Tensor,
        size: int | None = None,
        *,
        order: str = "sorted",
        mask: Tensor | None = None,
    ) -> "Groups":
        places = torch.arange(len(keys), device=keys.device)
        places = places if mask is None else places[mask]
        values = keys.long()
        rows = (values if keys.dim() == 2 else values[:, None])[places]
        if keys.dtype == torch.uint64:
            rows = rows ^ -(2**63)
        ids = torch.zeros_like(places)
        for column in rows.unbind(1):
            ids = (ids * len(ids) + column.unique(return_inverse=True)[1]).unique(
                return_inverse=True
            )[1]
        numbered = cls(ids)
        firsts = places[numbered.order[numbered.offsets[:-1]]]
        if order == "first":
            firsts, ids = firsts.sort().values, firsts.argsort().argsort()[ids]
        size = len(firsts) if size is None else size
        index = places.new_full((len(keys),), -1)
        index[places] = ids.where(ids < size, -1)
        groups = cls(index, size)
        distinct = values.new_full((size, *keys.shape[1:]), -1)
        distinct[: len(firsts)] = values[firsts[:size]]
        groups.keys = distinct.to(keys.dtype)
        return groups


def group_rank(index: Tensor | Grouped, size: int | None = None) -> Tensor:
    if size in (None, 2**63 - 1) and isinstance(index, Tensor):
        ids = index.long()
        ids_and_size(ids.clamp(max=0), 1)  # raises for ids under -1; none is too large
    else:
        ids, _ = ids_and_size(index, size)
    distinct, compact = ids.unique(return_inverse=True)
    return Groups(compact.where(ids >= 0, -1), len(distinct)).rank
