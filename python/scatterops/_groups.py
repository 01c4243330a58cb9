"""An index that is sorted once and reused."""

from typing import Any

import torch
from torch import Tensor

from scatterops import _arguments, _native
from scatterops._library import MAX_LENGTH
from scatterops._native import Index
from scatterops._routing import operation

_FORMAT = 1  # of the pickled state


def _buffers(device: torch.device, *lengths: int) -> list[Tensor]:
    # Outside inference mode, or a later training step could not save them.
    with torch.inference_mode(False):
        return [torch.empty(length, dtype=torch.int32, device=device) for length in lengths]


def _plain(name: str, index: Tensor, size: int | None) -> Index:
    ids = _arguments.ids(name, "index", index)
    size = _arguments.size_of(name, ids) if size is None else size
    return Index(ids.numel(), _arguments.count(name, "size", size, MAX_LENGTH), ids)


class Groups:
    """A snapshot of an index, sorted by group, that every operation takes in place of the index.

    `index` holds ids from 0 to `size - 1`, or -1 for an entry in no group. Without `size`, the
    largest id is read back from the device.
    """

    __module__ = "scatterops"  # the name that pickles store
    __slots__ = ("_parts",)
    _parts: Index

    @operation
    def __init__(self, index: Tensor, size: int | None = None) -> None:
        plain = _plain("Groups", index, size)
        length, size = plain.length, plain.size
        self._parts = Index(length, size, *_buffers(index.device, length, length, length, size + 1))
        _native.group("Groups", self._parts, plain)

    @classmethod
    @operation
    def from_sorted(cls, index: Tensor, size: int | None = None) -> "Groups":
        """Takes ids that rise already, with any -1 last, and does not sort."""
        plain = _plain("Groups.from_sorted", index, size)
        sorted_ids, offsets = _buffers(index.device, plain.length, plain.size + 1)
        parts = Index(plain.length, plain.size, None, sorted_ids, None, offsets)
        _native.group("Groups.from_sorted", parts, plain)
        return cls._of(parts)

    @classmethod
    @operation
    def from_offsets(cls, offsets: Tensor, length: int | None = None) -> "Groups":
        """Group g holds entries `offsets[g]` to `offsets[g + 1] - 1`; the rest are in no group.

        Without `length`, the last offset is read back from the device.
        """
        name = "Groups.from_offsets"
        given = _arguments.ids(name, "offsets", offsets)
        if given.numel() == 0:
            raise ValueError(f"{name}: offsets is empty, but needs one value more than the groups")
        length = max(int(given[-1]), 0) if length is None else length
        length = _arguments.count(name, "length", length, MAX_LENGTH)
        (stored,) = _buffers(given.device, given.numel())
        parts = Index(length, given.numel() - 1, None, offsets=stored)
        _native.group_offsets(name, parts, given)
        return cls._of(parts)

    @classmethod
    def _of(cls, parts: Index) -> "Groups":
        groups = cls.__new__(cls)
        groups._parts = parts
        return groups

    @property
    def size(self) -> int:
        """The number of groups."""
        return self._parts.size

    @property
    def device(self) -> torch.device:
        return self._parts.device

    @property
    def index(self) -> Tensor:
        """The group of each entry, or -1."""
        ids = self._parts.sorted_ids if self._parts.ids is None else self._parts.ids
        if ids is not None:
            return ids.long()
        following = torch.searchsorted(self._starts(), self._places(), right=True)
        return following.masked_fill(following > self.size, 0) - 1

    @property
    def offsets(self) -> Tensor:
        """Group g holds the entries `order[offsets[g]:offsets[g + 1]]`."""
        starts = self._starts()
        return starts - starts[0]

    @property
    def counts(self) -> Tensor:
        """The number of entries in each group."""
        return self._starts().diff()

    @property
    def order(self) -> Tensor:
        """The entries by group and then by position, with those in no group last."""
        if self._parts.order is not None:
            return self._parts.order.long()
        places, starts = self._places(), self._starts()
        return torch.where(places < starts[-1], (places + starts[0]) % starts[-1].clamp(1), places)

    @property
    def rank(self) -> Tensor:
        """For each entry, how many earlier ones are in its group, or -1."""
        places, index = self._places(), self.index
        if self._parts.order is not None:
            places = torch.empty_like(places).scatter_(0, self.order, places)
        return torch.where(index < 0, -1, places - self._starts()[index])

    def _starts(self) -> Tensor:
        assert self._parts.offsets is not None
        return self._parts.offsets.long()

    def _places(self) -> Tensor:
        return torch.arange(self._parts.length, device=self.device)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Groups":
        """The same groups on `device`."""
        target = torch.device(device)
        with torch.inference_mode(False):
            moved = [
                None if part is None else part.to(target, non_blocking=non_blocking)
                for part in self._parts.tensors
            ]
        return self._of(Index(self._parts.length, self.size, *moved))

    def __repr__(self) -> str:
        return f"Groups(length={self._parts.length}, size={self.size}, device='{self.device}')"

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _FORMAT, **self._parts._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("format") != _FORMAT:
            raise ValueError(
                f"Groups: the stored format is {state.get('format')!r}, but this version reads "
                f"{_FORMAT}; upgrade scatterops"
            )
        parts = Index(*(state.get(field) for field in Index._fields))  # type: ignore[arg-type]
        if not _is_whole(parts):
            raise ValueError("Groups: the stored state is damaged; build the Groups again")
        with torch.inference_mode(False):
            tensors = [
                part.clone() if part is not None and part.is_inference() else part
                for part in parts.tensors
            ]
        self._parts = Index(parts.length, parts.size, *tensors)


def _is_whole(parts: Index) -> bool:
    """Whether the buffers are as long as kernels will take them to be. They check the contents."""
    if not (isinstance(parts.length, int) and isinstance(parts.size, int)):
        return False
    lengths = (parts.length, parts.length, parts.length, parts.size + 1)
    return isinstance(parts.offsets, Tensor) and all(
        part is None
        or (
            isinstance(part, Tensor)
            and (part.dtype, part.shape, part.device)
            == (torch.int32, (length,), parts.offsets.device)
            and part.is_contiguous()
        )
        for part, length in zip(parts.tensors, lengths, strict=True)
    )


def parts_of(operation: str, groups: Groups, src: Tensor, size: int | None, source: str) -> Index:
    """The buffers of `groups`, which must be beside `src` and have `size`, as `source` tells it."""
    _arguments.same_device(operation, "index", groups.device, src.device)
    if size is not None and size != groups.size:
        raise ValueError(f"{operation}: {source} is {size}, but index has {groups.size} groups")
    return groups._parts


torch.serialization.add_safe_globals([Groups])
