"""An index that is sorted once and reused, and ranks within groups."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from scatterops import _arguments, _grouping, _key_rows, _torch_private
from scatterops._checking import checked
from scatterops._library import MAX_LENGTH
from scatterops._native import Index

_FORMAT = 1  # of the pickled state
_PARTS = ("ids", "offsets", "sorted_ids", "order", "keys")


def _ids_and_size(name: str, index: Tensor, size: int | None) -> tuple[Tensor, int]:
    ids = _arguments.ids(name, "index", index)
    size = _arguments.size_of(name, ids) if size is None else size
    return ids, _arguments.count(name, "size", size, MAX_LENGTH)


class Groups:
    """A snapshot of an index, sorted by group, that every operation takes in place of the index.

    `index` holds ids from 0 to `size - 1`, or -1 for an entry in no group. Without `size`, the
    largest id is read back from the device.
    """

    __module__ = "scatterops"  # the name that pickles store
    _parts: Index
    _keys: Tensor | None

    @checked
    def __init__(self, index: Tensor, size: int | None = None) -> None:
        self._parts = _grouping.group(*_ids_and_size("Groups", index, size))
        self._keys = None

    @classmethod
    @checked
    def from_sorted(cls, index: Tensor, size: int | None = None) -> "Groups":
        """Takes ids that rise already, with any -1 last, and does not sort."""
        ids, offsets = _grouping.group_sorted(*_ids_and_size("Groups.from_sorted", index, size))
        return cls._of((ids, offsets, None, None))

    @classmethod
    @checked
    def from_offsets(cls, offsets: Tensor, length: int | None = None) -> "Groups":
        """Group g holds entries `offsets[g]` to `offsets[g + 1] - 1`; the rest are in no group.

        Without `length`, the last offset is read back from the device.
        """
        name = "Groups.from_offsets"
        given = _arguments.offsets(name, offsets)
        end = _arguments.read_count(given[-1]) if length is None else length
        length = _arguments.count(name, "length", end, MAX_LENGTH)
        ids, stored = _grouping.group_offsets(given, length)
        return cls._of((ids, stored, None, None))

    @classmethod
    @checked
    def from_keys(
        cls,
        keys: Tensor,
        size: int | None = None,
        *,
        order: str = "sorted",
        mask: Tensor | None = None,
    ) -> "Groups":
        """One group for each distinct row of integer `keys`, [N] or [N, K].

        Groups are numbered in "sorted" order, or in that of "first" appearance. A row is in no
        group if `mask` is False for it, or if its number is `size` or more. Without `size`, the
        number of groups is read back from the device.
        """
        name = "Groups.from_keys"
        rows = _key_rows.as_rows(name, keys)
        _arguments.choice(name, "order", order, ("sorted", "first"))
        if mask is not None:
            _key_rows.check_mask(name, mask, rows)
        if size is not None:
            size = _arguments.count(name, "size", size, MAX_LENGTH)
        parts, distinct, count = _grouping.group_keys(
            name, rows, mask, size, order == "sorted", False
        )
        return cls._of(parts, _key_rows.like(keys, distinct, count))

    @classmethod
    def _of(cls, parts: Index, keys: Tensor | None = None) -> "Groups":
        groups = object.__new__(cls)
        groups._parts, groups._keys = parts, keys
        return groups

    @property
    def size(self) -> int:
        """The number of groups."""
        return self._starts.shape[0] - 1

    @property
    def device(self) -> torch.device:
        return self._starts.device

    @property
    def index(self) -> Tensor:
        """The group of each entry, or -1."""
        ids: Tensor = self._parts[0]
        if ids.dim() == 1:
            return ids.long()
        following = torch.searchsorted(self._starts.long(), self._places(), right=True)
        return following.masked_fill(following > self.size, 0) - 1

    @property
    def offsets(self) -> Tensor:
        """Group g holds the entries `order[offsets[g]:offsets[g + 1]]`."""
        starts = self._starts.long()
        return starts - starts[0]

    @property
    def counts(self) -> Tensor:
        """The number of entries in each group."""
        return self._starts.diff().long()

    @property
    def order(self) -> Tensor:
        """The entries by group and then by position, with those in no group last."""
        order: Tensor | None = self._parts[3]
        if order is not None:
            return order.long()
        places, starts = self._places(), self._starts.long()
        return torch.where(places < starts[-1], (places + starts[0]) % starts[-1].clamp(1), places)

    @property
    def rank(self) -> Tensor:
        """For each entry, how many earlier ones are in its group, or -1."""
        return group_rank(self)

    @property
    def keys(self) -> Tensor:
        """Each group's key, in the dtype that `from_keys` was given."""
        if self._keys is None:
            raise AttributeError("Groups: only Groups.from_keys gives keys")
        return self._keys.clone()

    @property
    def _starts(self) -> Tensor:
        starts: Tensor = self._parts[1]
        return starts

    def _places(self) -> Tensor:
        return torch.arange(self._parts[0].shape[0], device=self.device)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Groups":
        """The same groups on `device`."""
        parts = moved((*self._parts, self._keys), device, non_blocking)
        return self._of(parts[:-1], parts[-1])

    def __repr__(self) -> str:
        length = self._parts[0].shape[0]
        return f"Groups(length={length}, size={self.size}, device='{self.device}')"

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _FORMAT, **dict(zip(_PARTS, (*self._parts, self._keys), strict=True))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        parts = restored("Groups", state, _FORMAT, _PARTS, is_whole)
        self._parts, self._keys = parts[:-1], parts[-1]


def moved(parts: Index, device: torch.device | str | int, non_blocking: bool) -> Index:
    target = torch.device(device)
    return _changed(parts, lambda part: part.to(target, None, non_blocking))


def restored(
    kind: str,
    state: dict[str, Any],
    version: int,
    names: Sequence[str],
    check: Callable[[Index], bool],
) -> Index:
    """The parts of a pickled state."""
    if state.get("format") != version:
        raise ValueError(
            f"{kind}: the stored format is {state.get('format')!r}, but this version reads "
            f"{version}; upgrade scatterops"
        )
    parts = tuple(state.get(name) for name in names)
    if not check(parts):
        raise ValueError(f"{kind}: the stored state is damaged; build the {kind} again")
    return _changed(parts, lambda part: part.clone() if part.is_inference() else part)


def _changed(parts: Index, change: Callable[[Tensor], Tensor]) -> Index:
    if torch.compiler.is_dynamo_compiling():
        return tuple(None if part is None else change(part) for part in parts)
    with torch.inference_mode(False):
        return tuple(None if part is None else change(part) for part in parts)


def is_whole(stored: Index) -> bool:
    """Whether the buffers, and then the keys, go together. Kernels check their contents."""
    parts, keys = stored[:-1], stored[-1]
    present = parts[:2] if parts[2] is None and parts[3] is None else parts
    if not all(isinstance(part, Tensor) and part.dtype == torch.int32 for part in present):
        return False
    ids, offsets, *sorting = present
    return (
        (ids.dim() == 1 or ids.shape[1:] == (0,))
        and (offsets.dim() == 1 and len(offsets) > 0)
        and all(part.shape == ids.shape for part in sorting)
        and all(part.device == ids.device for part in present)
        and (keys is None or (isinstance(keys, Tensor) and keys.shape[:1] == (len(offsets) - 1,)))
    )


def parts_of(operation: str, groups: Groups, src: Tensor, size: int | None, source: str) -> Index:
    """The buffers of `groups`, which must be beside `src` and have `size`, as `source` tells it."""
    _arguments.same_device(operation, "index", groups.device, src.device)
    if size is not None and size != groups.size:
        raise ValueError(f"{operation}: {source} is {size}, but index has {groups.size} groups")
    return groups._parts


def parts_and_size(
    name: str, src: Tensor, index: Tensor | Groups, dim: int, size: int | None, source: str
) -> tuple[Index, int]:
    """For an index with an entry for each slice of `src` along `dim`."""
    if size is not None:
        size = _arguments.count(name, source, size)
    if isinstance(index, Groups):
        parts, size = parts_of(name, index, src, size, source), index.size
    else:
        parts = (_arguments.ids(name, "index", index, src.device), None, None, None)
        size = _arguments.size_of(name, parts[0]) if size is None else size
    length = parts[0].shape[0]
    if length != src.shape[dim]:
        raise ValueError(
            f"{name}: index has {length} entries, but needs src.size({dim}), {src.shape[dim]}"
        )
    return parts, size


@checked
def group_rank(index: Tensor | Groups, size: int | None = None) -> Tensor:
    """For each entry, how many earlier entries have its id; -1 where the id is -1.

    Without `size`, ids may be as large as int64 allows, and nothing is read back from the device.
    A `size` bounds the ids, which makes the call faster.
    """
    name = "group_rank"
    if size is not None:
        size = _arguments.count(name, "size", size)
    if isinstance(index, Groups):
        parts, size = parts_of(name, index, index._starts, size, "size"), index.size
    else:
        parts = (_arguments.ids(name, "index", index), None, None, None)
    ranks: Tensor = _grouping.group_rank(size, name, *parts)
    return ranks


torch.serialization.add_safe_globals([Groups])
_torch_private.register_container(Groups, ("_parts", "_keys"), Groups._of)
