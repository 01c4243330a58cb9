"""Voxels. `cloud` is the points, the grid's values, and the frames' offsets or None."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scatterops import _torch_private
from scatterops._capi import ffi, lib
from scatterops._library import raise_for
from scatterops._native.calls import call
from scatterops._native.groups import group_guess
from scatterops._native.structs import (
    Struct,
    fold,
    fresh,
    optional,
)

_CLOUD_BYTES = ffi.sizeof("scatterops_cloud")
_VOXELS_BYTES = ffi.sizeof("scatterops_voxels")


@functools.lru_cache(maxsize=256)
def _grid(*values: float) -> Any:
    return ffi.new("scatterops_grid *", (values[:3], values[3:6], values[6:]))


def _cloud(points: Tensor, grid: Sequence[float], offsets: Tensor | None) -> tuple[Any, Struct]:
    """`grid` is the voxel size and then the range."""
    (points, (array,)), frames = fold(points, 1, *points.shape), optional(offsets)
    return (points, frames), [(_CLOUD_BYTES, array, _grid(*grid)[0], frames[1])]


@_torch_private.constant_in_graphs
def grid_shape(*values: float) -> tuple[int, int, int]:
    shape = ffi.new("int32_t[3]")
    raise_for(lib.scatterops_grid_shape(_grid(*values), shape))
    return shape[0], shape[1], shape[2]


def voxel_coords(coords: Tensor, *cloud: Any) -> None:
    _points, given = _cloud(*cloud)
    call(lib.scatterops_voxel_coords, "voxel_coords", coords, fresh(coords), given)


def number_voxels(inverse: Tensor, bounds: Tensor, max_voxels: int, *cloud: Any) -> None:
    _points, given = _cloud(*cloud)
    voxels = [(_VOXELS_BYTES, max_voxels, inverse.data_ptr(), bounds.data_ptr())]
    guess = group_guess(inverse.numel(), 0)
    call(lib.scatterops_number_voxels, "voxelize", inverse, voxels, given, guess=guess)


def fill_voxels(
    results: Sequence[Tensor], inverse: Tensor, bounds: Tensor, max_points: int, *cloud: Any
) -> None:
    """`results` are features, coords, counts and slot."""
    _points, given = _cloud(*cloud)
    inverse, bounds = inverse.contiguous(), bounds.contiguous()
    size, mean = results[2].numel(), results[0].dim() == 2
    numbers = (_VOXELS_BYTES, 0, inverse.data_ptr(), bounds.data_ptr())
    voxels = [(*numbers, max_points, size, mean, *map(Tensor.data_ptr, results))]
    guess = group_guess(inverse.numel(), size)
    call(lib.scatterops_fill_voxels, "voxelize", inverse, voxels, given, guess=guess)


def common_voxelize(
    max_points: int, max_voxels: int, mean: bool, *cloud: Any
) -> tuple[Tensor, ...]:
    """`number_voxels` and then `fill_voxels`, which give the parts of `Voxels`.

    As `common_call` does, this spares the general way's layers. Its two calls share a workspace.
    """
    points, _, offsets = cloud
    (length, width), frames = points.shape, 1 if offsets is None else offsets.numel() - 1
    _points, (fields,) = _cloud(*cloud)
    given = ffi.new("scatterops_cloud *", fields)
    inverse = points.new_empty(length, dtype=torch.int64)
    bounds = inverse.new_empty(frames + 1)
    numbers = (_VOXELS_BYTES, max_voxels, inverse.data_ptr(), bounds.data_ptr())
    # At any length: the device would idle while the second call asked for more.
    guess = group_guess(length, min(length, frames * max_voxels), length)
    lent = call(lib.scatterops_number_voxels, "voxelize", points, [numbers], given, guess=guess)
    slot, last = inverse.new_empty(length), bounds[frames]  # while the device works
    size = int(last.item())
    features = points.new_empty(size, width) if mean else points.new_empty(size, max_points, width)
    coords = points.new_empty(size, 3 if offsets is None else 4, dtype=torch.int32)
    results = features, coords, coords.new_empty(size), slot
    voxels = [(*numbers, max_points, size, mean, *map(Tensor.data_ptr, results))]
    call(lib.scatterops_fill_voxels, "voxelize", points, voxels, given, lent=lent)
    return *results[:3], inverse, slot, bounds
