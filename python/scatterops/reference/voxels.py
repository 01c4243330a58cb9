"""Points to cells and to voxels."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .groups import Groups, group_rank
from .padding import to_padded
from .scatter import scatter


class Grid(Protocol):
    """This module's `VoxelGrid`, or the library's."""

    @property
    def voxel_size(self) -> tuple[float, ...]: ...

    @property
    def point_range(self) -> tuple[float, ...]: ...


class VoxelGrid:
    def __init__(self, voxel_size: Iterable[float], point_range: Iterable[float]) -> None:
        self.voxel_size, self.point_range = tuple(voxel_size), tuple(point_range)
        self.values = torch.tensor(self.voxel_size + self.point_range, dtype=torch.float64).view(
            3, 3
        )
        self.shape = _shape(self.values)


def _shape(values: Tensor) -> tuple[int, ...]:
    """As float32 counts the cells, unless it misplaces the bounds by over a hundredth of one."""
    (size, low, high), (size32, low32, high32) = values.double(), values.float()
    is_near = (high32.double() - low32.double() - (high - low)).abs() <= size / 100
    cells = torch.where(is_near, ((high32 - low32) / size32).double(), (high - low) / size)
    return tuple(int(count + 0.5) for count in cells.tolist())


class Voxels(NamedTuple):
    features: Tensor
    coords: Tensor
    counts: Tensor
    inverse: Tensor
    slot: Tensor
    offsets: Tensor


def _concatenated(
    points: Tensor | Sequence[Tensor], offsets: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if isinstance(points, Tensor):
        return points, offsets
    lengths = torch.tensor([0, *map(len, points)], device=points[0].device)
    return torch.cat(list(points)), lengths.cumsum(0)


def voxel_coords(
    points: Tensor | Sequence[Tensor], grid: Grid, *, offsets: Tensor | None = None
) -> Tensor:
    points, offsets = _concatenated(points, offsets)
    xyz = points[:, :3].detach().to(torch.promote_types(points.dtype, torch.float32))
    values = VoxelGrid(grid.voxel_size, grid.point_range).values.to(xyz)
    coords: Tensor = ((xyz - values[1]) / values[0]).floor().double()
    inside = ((coords >= 0) & (coords < coords.new_tensor(_shape(values)))).all(1)
    coords = coords.flip(1)
    if offsets is not None:
        frames = Groups.from_offsets(offsets, len(points)).index
        coords, inside = torch.cat([frames[:, None], coords], 1), inside & (frames >= 0)
    return coords.where(inside[:, None], -1).int()


def ravel_index(coords: Tensor, shape: Sequence[int]) -> Tensor:
    coords = coords.long()
    inside = (coords >= 0).all(1)
    if (coords[inside] >= coords.new_tensor(shape)).any():
        raise IndexError(f"coords are out of range for shape {list(shape)}")
    places = coords.new_zeros(len(coords))
    for column, size in zip(coords.unbind(1), shape, strict=True):
        places = places * size + column
    return places.where(inside, -1)


def points_to_voxels(points: Tensor, coords: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    groups = Groups.from_keys(coords, order="first", mask=(coords.long() >= 0).all(1))
    voxels, counts = to_padded(points, groups)
    return voxels, groups.keys, counts.int()


def voxelize(
    points: Tensor | Sequence[Tensor],
    grid: Grid,
    max_points: int,
    max_voxels: int,
    *,
    offsets: Tensor | None = None,
    reduce: str | None = None,
    static: bool = False,
) -> Voxels:
    points, offsets = _concatenated(points, offsets)
    cells = voxel_coords(points, grid, offsets=offsets)
    every = Groups.from_keys(cells, order="first", mask=cells[:, 0] >= 0)
    frame_count = 1 if offsets is None else len(offsets) - 1
    frames = every.keys[:, 0].long() * (offsets is not None)
    kept = group_rank(frames) < max_voxels
    numbers = torch.cat([(kept.cumsum(0) - 1).where(kept, -1), frames.new_full((1,), -1)])
    inverse = numbers[every.index]
    size = frame_count * max_voxels if static else int(kept.sum())
    coords = cells.new_full((size, cells.size(1)), -1)
    coords[numbers[:-1][kept]] = every.keys[kept]
    rank = group_rank(inverse)
    slot = rank.where(rank < max_points, -1)
    groups = Groups(inverse.where(slot >= 0, -1), size)
    if reduce is None:
        features = to_padded(points, groups, capacity=max_points)[0]
    else:
        features = scatter(points, groups, reduce=reduce)
    bounds = Groups(frames[kept], frame_count).offsets
    return Voxels(features, coords, groups.counts.int(), inverse, slot, bounds)
