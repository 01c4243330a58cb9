"""Fast, reproducible gather, scatter, embedding tables, voxels and neighbors for PyTorch."""

import importlib
import sys
from types import ModuleType

from scatterops import reference
from scatterops._ops.attention.functions import dot_attention, gat_attention, gatv2_attention
from scatterops._ops.bags.functions import embedding_bag
from scatterops._ops.edges.functions import edge_dot, gather_scatter
from scatterops._ops.edges.graph import Edges
from scatterops._ops.gather import gather
from scatterops._ops.groups import Groups, group_rank
from scatterops._ops.histogram import bincount, histogram
from scatterops._ops.indexing import (
    gather_elements,
    gather_nd,
    scatter_elements,
    scatter_nd,
    scatter_nd_,
)
from scatterops._ops.neighbors import Neighbors, farthest_points, knn_search, radius_search
from scatterops._ops.padding import from_padded, to_padded
from scatterops._ops.pairs import TensorPairs, add_many_, copy_many_
from scatterops._ops.scatter.functions import scatter, scatter_, scatter_max, scatter_min
from scatterops._ops.statistics import (
    scatter_log_softmax,
    scatter_logsumexp,
    scatter_softmax,
    scatter_std,
)
from scatterops._ops.voxels import (
    VoxelGrid,
    Voxels,
    points_to_voxels,
    ravel_index,
    voxel_coords,
    voxelize,
)
from scatterops._runtime.faults import check
from scatterops._runtime.library import build_info, get_include, get_library_dir
from scatterops._runtime.portable import portable

__version__ = "0.2.0"
__all__ = [
    "Edges",
    "Groups",
    "Neighbors",
    "TensorPairs",
    "VoxelGrid",
    "Voxels",
    "add_many_",
    "bincount",
    "build_info",
    "check",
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
    "get_include",
    "get_library_dir",
    "group_rank",
    "histogram",
    "knn_search",
    "points_to_voxels",
    "portable",
    "radius_search",
    "ravel_index",
    "reference",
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

# A model that holds one of our functions pickles it by its module, which must therefore be public.
for _function in (add_many_, build_info, check, copy_many_, get_include, get_library_dir):
    _function.__module__ = __name__  # `_ops.public` does this for the others

# The pickles of release 0.1 name these modules.
for _name in (
    *("edges", "faults", "gather", "grid", "groups", "histogram", "indexing"),
    *("library", "padding", "pairs", "scatter", "statistics", "voxels"),
):
    sys.modules[f"{__name__}._{_name}"] = sys.modules[__name__]


def __getattr__(name: str) -> ModuleType:
    """These modules are imported when they are first used."""
    if name not in ("compat", "distributed", "nn", "optim"):
        raise AttributeError(f"module 'scatterops' has no attribute {name!r}")
    return importlib.import_module(f"scatterops.{name}")
