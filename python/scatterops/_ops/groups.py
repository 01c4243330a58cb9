"""`Groups`, an index that is sorted once and reused, and `group_rank`."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from scatterops._capi import lib
from scatterops._ops import public
from scatterops._ops.buffers import (
    Buffers,
    checked_once,
    is_consistent_csr,
    is_well_formed_csr,
    load_buffers,
    move_buffers,
    new_buffers,
    trainable,
)
from scatterops._portable import groups as portable_form
from scatterops._portable.core import differences
from scatterops._runtime import checks, structs, torch_private
from scatterops._runtime.dispatch import needs_dispatcher, operator
from scatterops._runtime.ffi import NO_FAULTS, call, call_with_result
from scatterops._runtime.index import CSR, INDEX, Index, ids_of
from scatterops._runtime.library import MAX_LENGTH
from scatterops._runtime.structs import new_tensor
from scatterops._runtime.torch_private import is_fake

_FORMAT = 1  # of the pickled state
SIGN_BIT = -(2**63)


class Groups:
    """A snapshot of an index, sorted by group, that every operation takes in place of the index.

    `index` holds ids from 0 to `size - 1`, or -1 for an entry in no group. Without `size`, the
    largest id is read back from the device.
    """

    __module__ = "scatterops"  # the name that pickles store
    # The fields of `_csr`. Exported programs store this attribute's name, and need a plain tuple.
    _parts: Buffers
    _keys: Tensor | None
    _checked: CSR | None = None

    @public
    def __init__(self, index: Tensor, size: int | None = None) -> None:
        self._parts, self._keys = _group_op(*_ids_and_size("Groups", index, size)), None

    @classmethod
    @public
    def from_sorted(cls, index: Tensor, size: int | None = None) -> "Groups":
        """Takes ids that are sorted already, with any -1 last, and does not sort again."""
        return cls._of(CSR(*_group_sorted_op(*_ids_and_size("Groups.from_sorted", index, size))))

    @classmethod
    @public
    def from_offsets(cls, offsets: Tensor, length: int | None = None) -> "Groups":
        """Group g holds entries `offsets[g]` to `offsets[g + 1] - 1`; the rest are in no group.

        Without `length`, the last offset is read back from the device.
        """
        name = "Groups.from_offsets"
        given = checks.offsets(name, offsets)
        end = checks.read_count(given[-1]) if length is None else length
        return cls._of(
            CSR(*_group_offsets_op(given, checks.count(name, "length", end, MAX_LENGTH)))
        )

    @classmethod
    @public
    def from_counts(cls, counts: Tensor, length: int | None = None) -> "Groups":
        """Group g holds the next `counts[g]` entries; any that remain are in no group.

        Without `length`, the sum of the counts is read back from the device.
        """
        name = "Groups.from_counts"
        given = checks.ids(name, "counts", counts)
        end = checks.read_count(given.sum()) if length is None else length
        return cls._of(CSR(*_group_counts_op(given, checks.count(name, "length", end, MAX_LENGTH))))

    @classmethod
    @public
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
        rows = _key_rows(name, keys)
        checks.choice(name, "order", order, ("sorted", "first"))
        if mask is not None:
            if checks.tensor(name, "mask", mask, rows.device).dtype != torch.bool:
                raise TypeError(f"{name}: mask is {mask.dtype}, but needs to be torch.bool")
            if checks.differ(mask.shape, rows.shape[:1]):
                raise checks.wrong_shape(name, "mask", mask, f"[{rows.shape[0]}]")
        if size is not None:
            size = checks.count(name, "size", size, MAX_LENGTH)
        csr, distinct, count = group_keys(name, rows, size, mask=mask, by_value=order == "sorted")
        return cls._of(csr, _keys_like(keys, distinct, count))

    @classmethod
    def _of(cls, parts: Buffers, keys: Tensor | None = None) -> "Groups":
        groups = object.__new__(cls)
        groups._parts, groups._keys = (*parts,), keys
        return groups

    @property
    def _csr(self) -> CSR:
        if is_dynamo_compiling() or self._checked is None:
            return checked_once(self, CSR(*self._parts))
        return self._checked

    @property
    def size(self) -> int:
        """The number of groups."""
        return self._csr.offsets.shape[0] - 1

    @property
    def device(self) -> torch.device:
        return self._csr.offsets.device

    @property
    def index(self) -> Tensor:
        """The group of each entry, or -1."""
        return portable_form.ids_of(self._csr)

    @property
    def offsets(self) -> Tensor:
        """Group g holds the entries `order[offsets[g]:offsets[g + 1]]`."""
        starts = self._csr.offsets.long()
        return starts - starts[0]

    @property
    def counts(self) -> Tensor:
        """The number of entries in each group."""
        return differences(self._csr.offsets).long()

    @property
    def order(self) -> Tensor:
        """The entries by group and then by position, with those in no group last."""
        csr = self._csr
        if csr.order is not None:
            return csr.order.long()
        places, starts = torch.arange(csr.ids.shape[0], device=self.device), csr.offsets.long()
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

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Groups":
        """The same groups on `device`."""
        *parts, keys = move_buffers((*self._parts, self._keys), device, non_blocking)
        return self._of((*parts,), keys)

    def __repr__(self) -> str:
        return f"Groups(length={self._csr.ids.shape[0]}, size={self.size}, device='{self.device}')"

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _FORMAT, **self._csr._asdict(), "keys": self._keys}

    def __setstate__(self, state: dict[str, Any]) -> None:
        names = (*CSR._fields, "keys")
        *parts, self._keys = load_buffers(
            "Groups", state, _FORMAT, names, _is_well_formed, _is_consistent
        )
        self._parts, self._checked = (*parts,), None


@public
def group_rank(index: Tensor | Groups, size: int | None = None) -> Tensor:
    """For each entry, how many earlier entries have its id; -1 where the id is -1.

    Without `size`, ids may be as large as int64 allows, and nothing is read back from the device.
    A `size` bounds the ids, which makes the call faster.
    """
    name = "group_rank"
    if size is not None:
        size = checks.count(name, "size", size)
    if isinstance(index, Groups):
        return _rank_op(index.size, name, csr_of(name, index, index.device, size, "size"))
    return _rank_op(size, name, checks.ids(name, "index", index))


# ---- Checks of an index, for every family ----


def csr_of(
    operation: str, groups: Groups, device: torch.device, size: int | None, size_name: str
) -> CSR:
    """Checks that `groups` is on `device`, and has `size` groups if that is given. `size_name` says
    where that size came from."""
    csr = groups._csr
    offsets = csr.offsets
    if offsets.device != device:
        raise checks.wrong_device(operation, "index", offsets.device, device)
    if size is not None and checks.differ(size, offsets.shape[0] - 1):
        raise ValueError(f"{operation}: {size_name} is {size}, but index has {groups.size} groups")
    return csr


def index_and_size(
    operation: str, src: Tensor, index: Tensor | Groups, dim: int, size: int | None, size_name: str
) -> tuple[Index, int]:
    """Checks an index with an entry for each slice of `src` along `dim`, and finds its size."""
    if size is not None:
        size = checks.count(operation, size_name, size)
    checked: Index
    if isinstance(index, Groups):
        checked = csr_of(operation, index, src.device, size, size_name)
        length, size = checked.ids.shape[0], checked.offsets.shape[0] - 1
    else:
        checked = checks.ids(operation, "index", index, src.device)
        length = checked.numel()
        size = checks.size_of(operation, checked) if size is None else size
    if checks.differ(length, src.shape[dim]):
        raise ValueError(
            f"{operation}: index has {length} entries, but needs src.size({dim}), {src.shape[dim]}"
        )
    return checked, size


def _ids_and_size(name: str, index: Tensor, size: int | None) -> tuple[Tensor, int]:
    ids = checks.ids(name, "index", index)
    size = checks.size_of(name, ids) if size is None else size
    return ids, checks.count(name, "size", size, MAX_LENGTH)


# ---- Checks of a pickled state ----


def _is_well_formed(ids: Any, offsets: Any, sorted_ids: Any, order: Any, keys: Any) -> bool:
    sorting = () if sorted_ids is None and order is None else (sorted_ids, order)
    return is_well_formed_csr(ids, offsets, *sorting) and (
        keys is None or (isinstance(keys, Tensor) and keys.shape[:1] == (len(offsets) - 1,))
    )


def _is_consistent(*buffers: Any) -> bool:
    return is_consistent_csr(CSR(*buffers[:4]))


# ---- Grouping and ranks. The first four give the fields of a `CSR` that are not None. ----


@operator("group(Tensor ids, SymInt size) -> (Tensor, Tensor, Tensor, Tensor)", portable_form.group)
def _group_op(ids: Tensor, size: int) -> Buffers:
    length = ids.shape[0]
    buffers = new_buffers(ids, length, size + 1, length, length)
    return _fill_csr(buffers, lib.scatterops_group, "Groups", ids, size)


@operator("group_sorted(Tensor ids, SymInt size) -> (Tensor, Tensor)", portable_form.group_sorted)
def _group_sorted_op(ids: Tensor, size: int) -> Buffers:
    buffers = new_buffers(ids, ids.shape[0], size + 1)
    return _fill_csr(buffers, lib.scatterops_group_sorted, "Groups.from_sorted", ids, size)


def _fill_csr(buffers: Buffers, function: Any, label: str, ids: Tensor, size: int) -> Buffers:
    if not is_fake(ids):
        (_, groups), (_ids, _, plain) = (
            structs.grouped_index(CSR(*buffers)),
            structs.index(ids, size),
        )
        call(function, label, ids.get_device(), groups, plain)
    return buffers


@operator(
    "group_offsets(Tensor offsets, SymInt length) -> (Tensor, Tensor)", portable_form.group_offsets
)
def _group_offsets_op(offsets: Tensor, length: int) -> Buffers:
    return _copy_offsets("Groups.from_offsets", offsets, length)


@operator(
    "group_counts(Tensor counts, SymInt length) -> (Tensor, Tensor)", portable_form.group_counts
)
def _group_counts_op(counts: Tensor, length: int) -> Buffers:
    label = "Groups.from_counts, whose offsets are the running total of counts"
    return _copy_offsets(label, portable_form.running_total(counts), length)


def _copy_offsets(label: str, offsets: Tensor, length: int) -> Buffers:
    shapes = (length, 0), offsets.shape
    buffers = trainable(lambda: [offsets.new_empty(one, dtype=torch.int32) for one in shapes])
    if not is_fake(offsets):
        _, groups = structs.grouped_index(CSR(*buffers))
        (_offsets, given), device = structs.array_along(offsets), offsets.get_device()
        call(lib.scatterops_group_offsets, label, device, groups, given)
    return buffers


@operator(f"group_rank(SymInt? size, str label, {INDEX}) -> Tensor", portable_form.group_rank)
def _rank_op(size: int | None, label: str, index: Index) -> Tensor:
    out = new_tensor(ids_of(index), (ids_of(index).shape[0],), torch.int64)
    if not is_fake(out):
        _ids, _, entries = structs.index(index, checks.MAX_SIZE if size is None else size)
        call(lib.scatterops_group_rank, label, out.get_device(), structs.result(out), entries)
    return out


# ---- Keys ----

_pack_key_options = structs.packer("scatterops_key_options")


def group_keys(
    label: str,
    keys: Tensor,
    size: int | None,
    *,
    mask: Tensor | None = None,
    by_value: bool = False,
    skips_negative: bool = False,
) -> tuple[CSR, Tensor, Tensor]:
    """The groups of equal rows, the distinct rows, and their count. Without `size`, that count is
    read back from the device."""
    capacity = keys.shape[0] if size is None else size
    # C's sort of the distinct keys costs as much as if all were distinct, as it does not wait for
    # their count. Where that count is read anyway, sorting afterwards is faster.
    sorts_later = by_value and size is None and keys.shape[1] == 1 and not needs_dispatcher(keys)
    ids, distinct, count = _number_keys_op(
        keys, mask, capacity, by_value and not sorts_later, skips_negative, label
    )
    if size is None:
        size = checks.read_count(count)
        distinct = distinct.narrow(0, 0, size).clone()
    if sorts_later:
        values, order = distinct.view(size).sort()
        has_skipped = mask is not None or skips_negative
        distinct, ids = values.view(size, 1), _renumbered(ids, order, has_skipped)
    return CSR(*_group_op(ids, size)), distinct, count


def _renumbered(ids: Tensor, order: Tensor, has_skipped: bool) -> Tensor:
    """Replaces each id by its position in `order`."""
    size = len(order)
    positions = torch.arange(size, dtype=ids.dtype, device=ids.device)
    numbers = torch.empty_like(positions).scatter_(0, order, positions)
    _, length, entries = structs.index(ids, size)
    new = call_with_result(
        lib.scatterops_gather, NO_FAULTS, numbers, 0, length, entries, structs.NULL
    )
    return new.masked_fill_(ids < 0, -1) if has_skipped else new


def _key_rows(name: str, keys: Tensor) -> Tensor:
    """Keys of any integer type as a matrix of int32 or int64, whose rows sort as the keys do."""
    if checks.tensor(name, "keys", keys).dim() not in (1, 2):
        raise checks.wrong_shape(name, "keys", keys, "one or two dimensions")
    if keys.dtype == torch.uint64:
        keys = keys.view(torch.int64) ^ SIGN_BIT
    return checks.integer_rows(name, "keys", keys if keys.dim() == 2 else keys[:, None])


def _keys_like(keys: Tensor, rows: Tensor, count: Tensor) -> Tensor:
    """The inverse of `_key_rows`, for the first `count` rows. The rest keep all bits set."""
    if keys.dtype == torch.uint64:
        used = torch.arange(rows.shape[0], device=rows.device) < count
        rows = (rows ^ used[:, None] * SIGN_BIT).view(keys.dtype)
    elif keys.dtype != rows.dtype:
        rows = rows.to(keys.dtype)
    return rows if keys.dim() == 2 else rows[:, 0]


@operator(
    "number_keys(Tensor keys, Tensor? mask, SymInt size, bool sorted, bool skips_negative, "
    "str label) -> (Tensor, Tensor, Tensor)",
    portable_form.number_keys,
)
def _number_keys_op(
    keys: Tensor, mask: Tensor | None, size: int, by_value: bool, skips_negative: bool, label: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives each row's id, `size` distinct rows, and how many of those there are."""
    ids, count = (
        new_tensor(keys, (keys.shape[0],), torch.int32),
        new_tensor(keys, (1,), torch.int64),
    )
    distinct = new_tensor(keys, (size, keys.shape[1]), keys.dtype)
    if not is_fake(keys):
        (_keys, given), (_mask, masking) = structs.array_along(keys), structs.array_along(mask)
        outputs = structs.result(ids), structs.result(distinct), structs.pointer_to(count)
        options = _pack_key_options(by_value, skips_negative, structs.address_of(masking))
        call(lib.scatterops_number_keys, label, keys.get_device(), *outputs, given, options)
    return ids, distinct, count


torch.serialization.add_safe_globals([Groups])
torch_private.register_container(Groups, ("_parts", "_keys"), Groups._of)
