"""A voxel grid as C takes it. A grid is nine numbers: the voxel size, and then the point range."""

import math
import struct
from collections.abc import Sequence

from scatterops._capi import ffi, lib
from scatterops._runtime.library import raise_for
from scatterops._runtime.torch_private import constant_in_graphs

pack_grid = struct.Struct("9d").pack  # a scatterops_grid64


def rounded(values: Sequence[float]) -> tuple[float, ...]:
    """The values as float32 holds them."""
    return _rounded(*map(_specialized, values))


def grid_shape(grid: Sequence[float], in_float64: bool = True) -> tuple[int, int, int]:
    """Checks the grid, and gives its cells along x, y and z for points of that precision."""
    return _shape(*map(_specialized, grid)) if in_float64 else _shape(*rounded(grid))


def _specialized(number: float) -> float:
    """The number itself. `torch.compile` has no symbolic form of this function, so it makes its
    graph for this value alone, which is then a constant."""
    return math.copysign(number, number)


@constant_in_graphs
def _rounded(*values: float) -> tuple[float, ...]:
    return tuple(ffi.new("float[]", values))


@constant_in_graphs
def _shape(*grid: float) -> tuple[int, int, int]:
    shape = ffi.new("int32_t[3]")
    raise_for(lib.scatterops_grid64_shape(pack_grid(*grid), shape))
    return shape[0], shape[1], shape[2]
