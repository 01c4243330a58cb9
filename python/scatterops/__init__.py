"""Fast, reproducible gather, scatter and voxelization for PyTorch."""

from scatterops import reference
from scatterops._faults import check
from scatterops._gather import gather
from scatterops._grid import VoxelGrid, ravel_index, voxel_coords
from scatterops._groups import Groups, group_rank
from scatterops._library import build_info
from scatterops._padding import from_padded, to_padded
from scatterops._scatter import scatter, scatter_, scatter_max, scatter_min
from scatterops._voxels import Voxels, points_to_voxels, voxelize

__all__ = [
    "Groups",
    "VoxelGrid",
    "Voxels",
    "build_info",
    "check",
    "from_padded",
    "gather",
    "group_rank",
    "points_to_voxels",
    "ravel_index",
    "reference",
    "scatter",
    "scatter_",
    "scatter_max",
    "scatter_min",
    "to_padded",
    "voxel_coords",
    "voxelize",
]
