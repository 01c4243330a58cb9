"""Every operation in plain PyTorch: slow, differentiable, and independent of the kernels.

Float reductions are taken in float64 and rounded at the end.
"""

from .attention import dot_attention, gat_attention, gatv2_attention
from .bags import embedding_bag
from .edges import Edges, edge_dot, gather_scatter
from .gather import gather
from .groups import Groups, group_rank
from .histogram import bincount, histogram
from .indexing import gather_elements, gather_nd, scatter_elements, scatter_nd, scatter_nd_
from .neighbors import Neighbors, farthest_points, knn_search, radius_search
from .padding import from_padded, to_padded
from .pairs import TensorPairs, add_many_, copy_many_
from .scatter import scatter, scatter_, scatter_max, scatter_min
from .statistics import scatter_log_softmax, scatter_logsumexp, scatter_softmax, scatter_std
from .voxels import VoxelGrid, Voxels, points_to_voxels, ravel_index, voxel_coords, voxelize

__all__ = [
    "Edges",
    "Groups",
    "Neighbors",
    "TensorPairs",
    "VoxelGrid",
    "Voxels",
    "add_many_",
    "bincount",
    "copy_many_",
    "dot_attention",
    "edge_dot",
    "embedding_bag",
    "farthest_points",
    "from_padded",
    "gat_attention",
    "gather",
    "gather_elements",
    "gather_nd",
    "gather_scatter",
    "gatv2_attention",
    "group_rank",
    "histogram",
    "knn_search",
    "points_to_voxels",
    "radius_search",
    "ravel_index",
    "scatter",
    "scatter_",
    "scatter_elements",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_min",
    "scatter_nd",
    "scatter_nd_",
    "scatter_softmax",
    "scatter_std",
    "to_padded",
    "voxel_coords",
    "voxelize",
]
