"""Points to voxels."""

from typing import NamedTuple

import torch
from torch import Tensor

from scatterops import _arguments, _grouping, _native, _operators, _routing, _torch_private
from scatterops._checking import checked
from scatterops._grid import Points, VoxelGrid, cloud_of
from scatterops._library import MAX_LENGTH
from scatterops._padding import fullest


class Voxels(NamedTuple):
    """What `voxelize` makes of N points in B frames: M voxels."""

    features: Tensor  # [M, max_points, C] padded with zeros, or [M, C] for the mean
    coords: Tensor  # int32 [M, 3] z, y, x; for a batch, [M, 4] with the frame first
    counts: Tensor  # int32 [M] kept points
    inverse: Tensor  # int64 [N] each point's voxel, or -1 where that is not kept
    slot: Tensor  # int64 [N] its place in the voxel, or -1 where the point is not kept
    offsets: Tensor  # int64 [B + 1] the bounds of each frame's voxels


@checked
def voxelize(
    points: Points,
    grid: VoxelGrid,
    max_points: int,
    max_voxels: int,
    *,
    offsets: Tensor | None = None,
    reduce: str | None = None,
    static: bool = False,
) -> Voxels:
    """The first `max_voxels` voxels of each frame, each with its first `max_points` points.

    `points` is one frame, a list of them, or their rows with `offsets`. `reduce="mean"` averages
    each voxel's kept points. `static=True` gives `max_voxels` rows for each frame, with the unused
    ones last, and does not read the number of voxels back from the device.
    """
    name = "voxelize"
    cloud = cloud_of(name, points, grid, offsets)
    max_points = _arguments.count(name, "max_points", max_points, MAX_LENGTH, 1)
    max_voxels = _arguments.count(name, "max_voxels", max_voxels, MAX_LENGTH)
    if reduce is not None and reduce != "mean":
        raise ValueError(f"{name}: reduce is {reduce!r}, but needs to be None or 'mean'")
    if _arguments.flag(name, "static", static):
        frames = 1 if cloud[2] is None else cloud[2].shape[0] - 1
        size = _arguments.count(name, "frames x max_voxels", frames * max_voxels, MAX_LENGTH)
    elif _routing.is_unobserved(cloud[0], cloud[2]):
        return Voxels(*_native.common_voxelize(max_points, max_voxels, reduce is not None, *cloud))
    inverse, bounds = _grouping.number_voxels(max_voxels, *cloud)
    if not static:
        size = _arguments.read_count(bounds[-1])
    features, coords, counts, slot = _operators.fill_voxels(
        size, reduce is not None, inverse, bounds, max_points, *cloud
    )
    return Voxels(features, coords, counts, inverse, slot, bounds)


@checked
def points_to_voxels(points: Tensor, coords: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """All the points of each distinct row of `coords` that has no negative value.

    Gives the voxels, padded with zeros to the fullest, their coords and their int32 counts, in
    order of first appearance. Both sizes are read back from the device.
    """
    name = "points_to_voxels"
    length = _arguments.points(name, points).shape[0]
    keys = _arguments.integer_rows(name, "coords", coords, points.device)
    if keys.shape[0] != length:
        raise _arguments.wrong_shape(name, "coords", keys, f"a row for each of {length} points")
    parts, distinct, _ = _grouping.group_keys(name, keys, None, None, False, True)
    size = distinct.shape[0]
    voxels, counts = _operators.to_padded(points, size, fullest(name, parts, size), 0, name, *parts)
    return voxels, distinct.to(coords.dtype), counts.int()


Voxels.__module__ = "scatterops"  # the name that pickles store
torch.serialization.add_safe_globals([Voxels])
_torch_private.register_named_tuple(Voxels)
