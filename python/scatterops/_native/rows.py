"""Gather, scatter and padding."""

import math
from typing import Any

import torch
from torch import Tensor

from scatterops._capi import ffi, lib
from scatterops._library import MAX_LENGTH
from scatterops._native.calls import call
from scatterops._native.structs import (
    INDEX_BYTES,
    NULL,
    NUMBER_TYPES,
    OPTIONS_BYTES,
    REDUCTIONS,
    Index,
    dense,
    fold,
    fresh,
    index_struct,
    matrix,
    scalar,
    write_back,
)

FILL: int = lib.SCATTEROPS_FILL
REPLACE: int = lib.SCATTEROPS_REPLACE
UPDATE: int = lib.SCATTEROPS_UPDATE

_SHORT = 1 << 16  # up to so many entries, asking C for the size of the workspace is a cost
_SHORT_RUNS = 1 << 21  # likewise for those of a Groups
_ID_TYPES = {dtype: NUMBER_TYPES[dtype] for dtype in (torch.int32, torch.int64)}

# For `common_call`: by reduction, and then by whether it is deterministic.
FILL_OPTIONS = {
    name: [
        ffi.new("scatterops_scatter_options *", (OPTIONS_BYTES, reduce, FILL, deterministic))
        for deterministic in (False, True)
    ]
    for name, reduce in REDUCTIONS.items()
}


def _around(shape: list[int], dim: int) -> tuple[int, int]:
    return math.prod(shape[:dim]) if dim else 1, math.prod(shape[dim + 1 :])


def runs_guess(src: Tensor, length: int) -> int:
    """Bytes that let a short call reduce so many rows like those of `src`, by a `Groups`."""
    if not src.is_cuda or length > _SHORT_RUNS:
        return 0
    return min(src.nbytes // max(src.shape[0], 1) // 32 + 1, 16) * length + 4096


def common_call(
    src: Any, ids: Any, size: int, options: Any, groups: Index | None = None
) -> Tensor | None:
    """A scatter with `options`, or else a gather, along dimension 0 of ordinary dense tensors.

    Gives None for any other arguments, valid or not. The general way gives the same result, but
    its checks and layers take longer than a small kernel does. `groups` is the rest of the index.
    """
    if type(src) is not Tensor or type(ids) is not Tensor:
        return None
    try:
        (length,), (rows, *rest) = ids.shape, src.shape
        src_at, ids_at = src.data_ptr(), ids.data_ptr()
        dtype, id_type = NUMBER_TYPES[src.dtype], _ID_TYPES[ids.dtype]
    except (KeyError, RuntimeError, ValueError):
        return None
    if (
        not (src_at and ids_at and src.is_contiguous() and ids.is_contiguous())
        or not ((src.is_cuda or src.is_cpu) and src.device == ids.device)
        or (src.requires_grad and torch.is_grad_enabled())
        or src_at % src.itemsize
        or ids_at % ids.itemsize
        or src.is_neg()
        or ids.is_neg()
        or length > MAX_LENGTH
    ):
        return None
    if options is None:
        function, label, size, out_rows = lib.scatterops_gather, "gather", rows, length
    elif rows == length:
        function, label, out_rows = lib.scatterops_scatter, "scatter", size
    else:
        return None
    out, inner = src.new_empty(out_rows, *rest), math.prod(rest)
    target = [(out.data_ptr(), dtype, 1, out_rows, inner, 0, inner, 1)]
    source = [(src_at, dtype, 1, rows, inner, 0, inner, 1)]
    if groups is None:
        entries = [(INDEX_BYTES, length, size, ids_at, id_type, 1)]
        sorts = options and options.deterministic and length <= _SHORT
        guess = 16 * length + src.nbytes // 10 + 4096 if sorts else 0
    else:
        entries, guess = index_struct(groups, size)[1], runs_guess(src, length)
    call(function, label, src, target, source, entries, options or NULL, guess=guess)
    return out


def gather(
    label: str,
    out: Tensor | None,
    src: Tensor,
    index: Index,
    dim: int,
    alpha: float,
    factor: Tensor | None,
) -> Tensor:
    """Into `out`, or else a new tensor."""
    shape = list(src.shape)
    size, (outer, inner) = shape[dim], _around(shape, dim)
    length = shape[dim] = index[0].shape[0]
    _src, source = fold(src, outer, size, inner)
    _ids, entries = index_struct(index, size)
    if out is None:
        result = src.new_empty(*shape)
        target = dense(result, outer, length, inner)
    else:
        result, target = fold(out, outer, length, inner)
    call(lib.scatterops_gather, label, src, target, source, entries, scalar(alpha, factor))
    if out is not None:
        write_back(out, result)
    return result


def gather_winners(src: Tensor, arg: Tensor, index: Index, dim: int) -> Tensor:
    shape = list(src.shape)
    size, (outer, inner) = shape[dim], _around(shape, dim)
    length = shape[dim] = index[0].shape[0]
    _src, source = fold(src, outer, size, inner)
    _arg, args = fold(arg, outer, size, inner)
    _ids, entries = index_struct(index, size)
    out = src.new_empty(*shape)
    target = dense(out, outer, length, inner)
    call(lib.scatterops_gather_winners, "", src, target, source, entries, args)
    return out


def scatter(
    src: Tensor,
    out: Tensor | None,
    dim: int,
    size: int,
    reduce: str,
    with_old: bool,
    deterministic: bool | None,
    alpha: float,
    factor: Tensor | None,
    label: str,
    *index: Any,
    arg: Tensor | None = None,
) -> Tensor:
    """Into `out`, or else a new tensor. `arg` is contiguous."""
    shape = list(src.shape)
    outer, inner = _around(shape, dim)
    _src, source = fold(src, outer, shape[dim], inner)
    _ids, entries = index_struct(index, size)
    if out is None:
        shape[dim] = size
        result, mode = src.new_empty(*shape), FILL
        target = dense(result, outer, size, inner)
    else:
        result, target = fold(out, outer, size, inner)
        mode = UPDATE if with_old else REPLACE
    if deterministic is None:
        deterministic = index[1] is not None or torch.are_deterministic_algorithms_enabled()
    args = NULL if arg is None else ffi.new("scatterops_array[]", dense(arg, outer, size, inner))
    options = [
        (OPTIONS_BYTES, REDUCTIONS[reduce], mode, deterministic, scalar(alpha, factor), args)
    ]
    guess = 0 if index[1] is None or dim else runs_guess(src, src.shape[0])
    call(lib.scatterops_scatter, label, src, target, source, entries, options, guess=guess)
    if out is not None:
        write_back(out, result)
    return result


def to_padded(
    label: str, padded: Tensor, counts: Tensor, src: Tensor, index: Index, fill: complex
) -> None:
    size, capacity, *rest = padded.shape
    (_src, source), (_ids, entries) = matrix(src), index_struct(index, size)
    outputs = dense(padded, size, capacity, math.prod(rest)), fresh(counts)
    zero = type(fill) is int and fill == 0
    value = None if zero else torch.full((), fill, dtype=src.dtype, device="cpu")
    element = NULL if value is None else ffi.cast("void *", value.data_ptr())
    call(lib.scatterops_to_padded, label, src, *outputs, source, entries, element)


def from_padded(label: str, out: Tensor, padded: Tensor, index: Index) -> None:
    size, capacity, *rest = padded.shape
    _padded, source = fold(padded, size, capacity, math.prod(rest))
    _ids, entries = index_struct(index, size)
    call(lib.scatterops_from_padded, label, out, fresh(out), source, entries)
