"""Every operation in plain PyTorch: slow, differentiable, and independent of the kernels.

Float reductions are taken in float64 and rounded at the end.
"""

from .gather import gather
from .groups import Groups, group_rank
from .padding import from_padded, to_padded
from .scatter import scatter, scatter_, scatter_max, scatter_min
from .voxels import VoxelGrid, Voxels, points_to_voxels, ravel_index, voxel_coords, voxelize

__all__ = [
    "Groups",
    "VoxelGrid",
    "Voxels",
    "from_padded",
    "gather",
    "group_rank",
    "points_to_voxels",
    "ravel_index",
    "scatter",
    "scatter_",
    "scatter_max",
    "scatter_min",
    "to_padded",
    "voxel_coords",
    "voxelize",
]
