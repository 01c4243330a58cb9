"""The struct of tuples of coordinates, which may be broadcast over a part of their grid."""

import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from scatterops._capi import ffi
from scatterops._runtime import structs

_pack = structs.packer("scatterops_tuples")
_pack_address = struct.Struct("P").pack


class Repetition(NamedTuple):
    """Each `run` consecutive stored tuples stand for `repeats` copies of themselves."""

    repeats: int = 1
    run: int = 0


def repetition(grid: Sequence[int], strides: Sequence[int]) -> Repetition | None:
    """For tuples with these strides, counted in tuples. None unless the stored ones are contiguous,
    and are expanded along at most one stretch of neighbouring dimensions."""
    dims = [(size, stride) for size, stride in zip(grid, strides, strict=True) if size != 1]
    found, stored = Repetition(), 1
    for is_expanded, stretch in itertools.groupby(reversed(dims), lambda dim: dim[1] == 0):
        if is_expanded:
            if found.run:
                return None
            found = Repetition(math.prod(size for size, _ in stretch), stored)
            continue
        for size, stride in stretch:
            if stride != stored:
                return None
            stored *= size
    return found


def pack(
    values: bytes,
    sizes: Sequence[int],
    grid: Sequence[int],
    axis: int,
    repeated: Repetition,
    as_ids: bool = False,
) -> tuple[Any, bytes]:
    """What to keep alive during the call, and the struct. `values` is the stored tuples' array."""
    vectors = ffi.new("int64_t[]", [*sizes, *grid])
    address = int(ffi.cast("uintptr_t", vectors))
    grid_at = address + ffi.sizeof("int64_t") * len(sizes)
    return vectors, _pack(values, len(grid), axis, address, grid_at, *repeated, as_ids)


class Reusable:
    """The struct of contiguous ids, as tuples of one coordinate, for any address of those ids."""

    def __init__(
        self,
        dtype: torch.dtype,
        sizes: Sequence[int],
        grid: Sequence[int],
        axis: int,
        repeated: Repetition,
    ) -> None:
        self.stored = stored = math.prod(grid) // repeated.repeats
        values = structs.pack_array(0, structs.C_TYPES[dtype], 1, stored, 1, stored, 1, 1)
        self._vectors, packed = pack(values, sizes, grid, axis, repeated, as_ids=True)
        start = ffi.offsetof("scatterops_tuples", "values", "data")
        self._before, self._after = packed[:start], packed[start + ffi.sizeof("void *") :]

    def at(self, address: int) -> bytes:
        return self._before + _pack_address(address) + self._after
