"""Every operation in plain PyTorch: slow, differentiable, and independent of the kernels.

Float reductions are taken in float64 and rounded at the end.
"""

from .gather import gather
from .groups import Groups, group_rank
from .histogram import bincount, histogram
from .indexing import gather_elements, gather_nd, scatter_elements, scatter_nd, scatter_nd_
from .padding import from_padded, to_padded
from .pairs import TensorPairs, add_many_, copy_many_
from .scatter import scatter, scatter_, scatter_max, scatter_min
from .voxels import VoxelGrid, Voxels, points_to_voxels, ravel_index, voxel_coords, voxelize

__all__ = [
    "Groups",
    "TensorPairs",
    "VoxelGrid",
    "Voxels",
    "add_many_",
    "bincount",
    "copy_many_",
    "from_padded",
    "gather",
    "gather_elements",
    "gather_nd",
    "group_rank",
    "histogram",
    "points_to_voxels",
    "ravel_index",
    "scatter",
    "scatter_",
    "scatter_elements",
    "scatter_max",
    "scatter_min",
    "scatter_nd",
    "scatter_nd_",
    "to_padded",
    "voxel_coords",
    "voxelize",
]
