"""Grouping, ranks and keys."""

from collections.abc import Sequence

from torch import Tensor

from scatterops._capi import ffi, lib
from scatterops._native.calls import call
from scatterops._native.structs import (
    Index,
    fresh,
    index_struct,
    matrix,
    optional,
)

_KEY_OPTIONS_BYTES = ffi.sizeof("scatterops_key_options")
_SHORT = 1 << 19  # up to so many entries, asking C for the size of the workspace is a cost


def group_guess(length: int, size: int, longest: int = _SHORT) -> int:
    """Bytes that let a short call number so many keys, or put so many entries in groups."""
    return 21 * length + 12 * size + 8192 if length <= longest else 0


def group(label: str, groups: Index, ids: Tensor, size: int) -> None:
    sorts = groups[3] is not None
    function = lib.scatterops_group if sorts else lib.scatterops_group_sorted
    _ids, plain = index_struct((ids, None, None, None), size)
    guess = group_guess(ids.numel(), 0) if sorts else 0
    call(function, label, ids, index_struct(groups, size)[1], plain, guess=guess)


def group_offsets(label: str, groups: Index, offsets: Tensor) -> None:
    _offsets, given = matrix(offsets)
    call(
        lib.scatterops_group_offsets,
        label,
        offsets,
        index_struct(groups, offsets.numel() - 1)[1],
        given,
    )


def group_rank(label: str, out: Tensor, index: Index, size: int) -> None:
    _ids, entries = index_struct(index, size)
    call(lib.scatterops_group_rank, label, out, fresh(out), entries)


def number_keys(
    label: str, results: Sequence[Tensor], keys: Tensor, mask: Tensor | None, *flags: bool
) -> None:
    """`results` are ids, distinct and count; `flags` are sorted and skips_negative."""
    ids, distinct, count = results
    (_keys, given), (_mask, masking) = matrix(keys), optional(mask)
    outputs = fresh(ids), fresh(distinct), ffi.cast("int64_t *", count.data_ptr())
    options = [(_KEY_OPTIONS_BYTES, *flags, masking)]
    guess = group_guess(keys.shape[0], 0)
    call(lib.scatterops_number_keys, label, keys, *outputs, given, options, guess=guess)


def ravel_index(out: Tensor, coords: Tensor, shape: Sequence[int]) -> None:
    _coords, given = matrix(coords)
    call(lib.scatterops_ravel_index, "ravel_index", out, fresh(out), given, list(shape))
