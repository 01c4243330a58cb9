"""The voxel generator of `spconv.pytorch.utils`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from scatterops import VoxelGrid, gather, voxelize
from scatterops._runtime import checks, grids
from scatterops.compat._devices import on_device_of

__all__ = ["PointToVoxel", "gather_features_by_pc_voxel_id"]


class PointToVoxel:
    """Hard voxelization in three dimensions. The attributes of the grid are in z, y, x order."""

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        self._grid = grid = VoxelGrid(vsize_xyz, coors_range_xyz)
        self.ndim, self.device = 3, torch.device(device)
        self.num_point_features = num_point_features
        self.max_num_voxels = max_num_voxels
        self.max_num_points_per_voxel = max_num_points_per_voxel
        self.vsize = list(grid.voxel_size[::-1])
        self.coors_range = [*grid.point_range[2::-1], *grid.point_range[:2:-1]]
        nx, ny, nz = grids.grid_shape(grid.voxel_size + grid.point_range, in_float64=False)
        self.grid_size, self.grid_stride = [nz, ny, nx], [ny * nx, nx, 1]

    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The float32 voxels, their z, y, x and their counts.

        Unused slots hold zeros, or with `empty_mean` the mean of their voxel's points.
        """
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The same three results, and then each point's voxel, or -1."""
        return on_device_of(pc, self._voxelize)(pc, empty_mean)

    def _voxelize(self, pc: Tensor, empty_mean: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        name, columns = "PointToVoxel", self.num_point_features
        if checks.points(name, pc, "pc").shape[1] != columns:
            raise checks.wrong_shape(name, "pc", pc, f"num_point_features columns, {columns}")
        if pc.device.type != self.device.type:
            raise checks.wrong_device(name, "pc", pc.device, self.device)
        limits = self.max_num_points_per_voxel, self.max_num_voxels
        features, coords, counts, inverse, _, _ = voxelize(pc.detach().float(), self._grid, *limits)
        if empty_mean:
            kept = counts[:, None, None]
            used = torch.arange(limits[0], device=pc.device)[:, None] < kept
            features = features.where(used, features.sum(1, keepdim=True) / kept)
        return features, coords, counts, inverse


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    """For each point, the row of its voxel, or `invalid_value` where it has none."""
    ids = pc_voxel_id.to(seg_res_features.device)
    rows = on_device_of(ids, gather)(seg_res_features, ids)
    if invalid_value == 0:
        return rows
    return rows.masked_fill((ids < 0).view(-1, *[1] * (rows.dim() - 1)), invalid_value)
