"""Gathers and scatters by tuples.

`tuples` is [*grid, k], and each takes the place of its own coordinate along `axis` of the grid.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scatterops._capi import ffi, lib
from scatterops._native.calls import call
from scatterops._native.rows import FILL, UPDATE
from scatterops._native.structs import (
    NULL,
    OPTIONS_BYTES,
    REDUCTIONS,
    Struct,
    dense,
    fold,
    fresh,
    write_back,
)

_TUPLES_BYTES = ffi.sizeof("scatterops_tuples")


def named_dims(tuples: Tensor) -> int:
    """How many of the data's dimensions the tuples pick along. The rest make a row."""
    return tuples.dim() - 2 + tuples.shape[-1]


def _tuples(tuples: Tensor, shape: Sequence[int], axis: int) -> tuple[Any, Struct, int, int, int]:
    """Also gives the number of tuples, and the rows of the data and their width."""
    (*grid, columns), dims = tuples.shape, named_dims(tuples)
    length = math.prod(grid)
    tuples, (values,) = fold(tuples, 1, length, columns)
    sizes = ffi.new("int64_t[]", [*shape[:dims], *grid])
    struct = [(_TUPLES_BYTES, values, len(grid), axis, sizes, sizes + dims)]
    return (tuples, sizes), struct, length, math.prod(shape[:dims]), math.prod(shape[dims:])


def tuple_ids(ids: Tensor, tuples: Tensor, shape: Sequence[int], axis: int, label: str) -> None:
    _kept, given, *_ = _tuples(tuples, shape, axis)
    call(lib.scatterops_tuple_ids, label, ids, fresh(ids), given)


def gather_nd(out: Tensor, data: Tensor, tuples: Tensor, axis: int, label: str) -> None:
    _kept, given, length, rows, inner = _tuples(tuples, tuple(data.shape), axis)
    _data, source = fold(data, 1, rows, inner)
    call(lib.scatterops_gather_nd, label, out, dense(out, 1, length, inner), source, given)


def scatter_nd(
    out: Tensor,
    updates: Tensor,
    data: Tensor | None,
    tuples: Tensor,
    axis: int,
    reduce: str,
    deterministic: bool | None,
    label: str,
) -> None:
    """`data` is what `out` starts as: None for zeros, or `out` itself."""
    _kept, given, length, rows, inner = _tuples(tuples, tuple(out.shape), axis)
    (_updates, source), (result, target) = (
        fold(updates, 1, length, inner),
        fold(out, 1, rows, inner),
    )
    old = NULL
    if data is not None and data is not out:
        if data.is_contiguous():
            _data, old = fold(data, 1, rows, inner)
        else:
            out.copy_(data.detach())
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    options = [(OPTIONS_BYTES, REDUCTIONS[reduce], FILL if data is None else UPDATE, deterministic)]
    call(lib.scatterops_scatter_nd, label, out, target, old, source, given, options)
    if data is out:
        write_back(out, result)
