"""Points to cells and to voxels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from scatterops._portable import core, groups, padding
from scatterops._runtime.grids import grid_shape


def _cells(points: Tensor, grid: Sequence[float], offsets: Tensor | None) -> Tensor:
    """Each point's int64 frame, z, y and x, or all -1."""
    xyz = core.widened(points.detach()[:, :3])
    size, low = xyz.new_tensor(grid[:3]), xyz.new_tensor(grid[3:6])
    floored = ((xyz - low) / size).floor()
    is_near = (floored >= 0) & (floored < 2.0**31)  # false for NaN, which no integer holds
    x, y, z = floored.masked_fill(~is_near, -1).long().unbind(1)
    frames = torch.zeros_like(x) if offsets is None else core.ids_from_offsets(offsets, x.shape[0])
    is_outside = frames < 0
    for cell, cells in zip((x, y, z), grid_shape(grid, xyz.dtype == torch.float64), strict=True):
        is_outside = is_outside | (cell < 0) | (cell >= cells)
    return torch.stack([frames, z, y, x], 1).masked_fill(is_outside.unsqueeze(1), -1)


def voxel_coords(points: Tensor, grid: Sequence[float], offsets: Tensor | None) -> Tensor:
    cells = _cells(points, grid, offsets).int()
    return cells[:, 1:].contiguous() if offsets is None else cells


def ravel_index(coords: Tensor, shape: Sequence[int]) -> Tensor:
    places = coords.new_zeros((coords.shape[0],), dtype=torch.int64)
    for column, size in zip(coords.long().unbind(1), shape, strict=True):
        places = (places * size + column).masked_fill((places < 0) | (column < 0), -1)
    return places


def number_voxels(
    max_voxels: int, points: Tensor, grid: Sequence[float], offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    cells, frame_count = (
        _cells(points, grid, offsets),
        1 if offsets is None else offsets.shape[0] - 1,
    )
    nx, ny, nz = grid_shape(grid, points.dtype == torch.float64)
    keys, frames = ravel_index(cells, (1, nz, ny, nx)), cells[:, 0]
    numbers = groups.number_rows(keys.unsqueeze(1), keys < 0, by_value=False)
    # Frames come in order, so the voxels of each have consecutive numbers.
    firsts = core.extremes(numbers, frames, 0, frame_count, "min")
    within_frame = numbers - core.take_rows(firsts, frames)
    within_frame = within_frame.masked_fill(within_frame >= max_voxels, -1)
    bounds = groups.running_total(core.extremes(within_frame + 1, frames, 0, frame_count, "max"))
    return (core.take_rows(bounds, frames) + within_frame).masked_fill(within_frame < 0, -1), bounds


def fill_voxels(
    size: int,
    mean: bool,
    inverse: Tensor,
    bounds: Tensor,
    max_points: int,
    points: Tensor,
    grid: Sequence[float],
    offsets: Tensor | None,
) -> tuple[Tensor, ...]:
    ranks = groups.ranks(inverse, size)
    slot = ranks.masked_fill(ranks >= max_points, -1)
    kept = inverse.masked_fill(slot < 0, -1)
    if mean:
        features = core.reduce(points, kept.unsqueeze(1), 0, size, "mean").to(points.dtype)
    else:
        features = padding.pad(points, kept, slot, size, max_points, 0)
    cells = voxel_coords(points, grid, offsets)
    coords = core.take_rows(cells, core.last_positions(kept, 0, size), missing=-1)
    return features, coords, core.counts(kept, 0, size).int(), slot
