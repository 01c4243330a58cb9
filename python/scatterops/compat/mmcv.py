"""The voxel layers of `mmcv.ops`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from scatterops import Groups, VoxelGrid, scatter, voxel_coords, voxelize
from scatterops._runtime import checks, grids
from scatterops.compat._devices import on_device_of

__all__ = ["DynamicScatter", "Voxelization", "dynamic_scatter", "voxelization"]


def _float32_grid(voxel_size: Sequence[float], point_range: Sequence[float]) -> VoxelGrid:
    """mmcv rounds the grid to float32, even for float64 points."""
    sizes = checks.reals("VoxelGrid", "voxel_size", voxel_size, 3)
    bounds = checks.reals("VoxelGrid", "point_range", point_range, 6)
    return VoxelGrid(grids.rounded(sizes), grids.rounded(bounds))


def voxelization(
    points: Tensor,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int = 35,
    max_voxels: int = 20000,
    deterministic: bool = True,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """The padded voxels, their z, y, x and their counts; with a limit of -1, each point's z, y, x.

    The result is the deterministic one either way.
    """
    grid = _float32_grid(voxel_size, coors_range)
    if max_points == -1 or max_voxels == -1:
        return on_device_of(points, voxel_coords)(points, grid)
    voxels = on_device_of(points, voxelize)(points, grid, max_points, max_voxels)
    return voxels.features, voxels.coords, voxels.counts


class Voxelization(nn.Module):
    """`voxelization` as a layer. `max_voxels` may be a pair, for training and for evaluation."""

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int | Sequence[int] = 20000,
        deterministic: bool = True,
    ) -> None:
        super().__init__()
        self.voxel_size, self.point_cloud_range = voxel_size, point_cloud_range
        self.max_num_points, self.deterministic = max_num_points, deterministic
        self.max_voxels = (
            tuple(max_voxels) if isinstance(max_voxels, Sequence) else (max_voxels,) * 2
        )
        if len(self.max_voxels) != 2:
            raise ValueError(
                f"Voxelization: max_voxels is {max_voxels}, but needs one number or two"
            )
        self.grid_size = torch.tensor(_float32_grid(voxel_size, point_cloud_range).shape)
        self.pcd_shape = [1, self.grid_size[1], self.grid_size[0]]

    def forward(self, input: Tensor) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        limits = self.max_num_points, self.max_voxels[0 if self.training else 1]
        return voxelization(input, self.voxel_size, self.point_cloud_range, *limits)

    def extra_repr(self) -> str:
        return _settings(self, "max_num_points", "max_voxels", "deterministic")


def dynamic_scatter(
    feats: Tensor, coors: Tensor, reduce_type: str = "max"
) -> tuple[Tensor, Tensor]:
    """The "max", "mean" or "sum" for each distinct row of `coors`, and those rows, sorted.

    A row with a negative value is left out.
    """
    checks.choice("dynamic_scatter", "reduce_type", reduce_type, ("max", "mean", "sum"))
    return on_device_of(feats, _reduce_by_voxel)(feats, coors, reduce_type)


def _reduce_by_voxel(feats: Tensor, coors: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    inside = (checks.integer_rows("dynamic_scatter", "coors", coors) >= 0).all(1)
    voxels = Groups.from_keys(coors, mask=inside)
    return scatter(feats, voxels, reduce=reduce), voxels.keys


class DynamicScatter(nn.Module):
    """`dynamic_scatter` as a layer, for z, y, x with or without the frame's number in front."""

    def __init__(
        self, voxel_size: Sequence[float], point_cloud_range: Sequence[float], average_points: bool
    ) -> None:
        super().__init__()
        self.voxel_size, self.point_cloud_range = voxel_size, point_cloud_range
        self.average_points = average_points

    def forward(self, points: Tensor, coors: Tensor) -> tuple[Tensor, Tensor]:
        return dynamic_scatter(points, coors, "mean" if self.average_points else "max")

    forward_single = forward

    def extra_repr(self) -> str:
        return _settings(self, "average_points")


def _settings(layer: nn.Module, *own: str) -> str:
    names = ("voxel_size", "point_cloud_range", *own)
    return ", ".join(f"{name}={getattr(layer, name)}" for name in names)
