"""Fast, reproducible gather, scatter, histograms and voxelization for PyTorch."""

import importlib
from types import ModuleType

from scatterops import reference
from scatterops._edges import Edges, gather_scatter
from scatterops._faults import check
from scatterops._gather import gather
from scatterops._grid import VoxelGrid, ravel_index, voxel_coords
from scatterops._groups import Groups, group_rank
from scatterops._histogram import bincount, histogram
from scatterops._indexing import (
    gather_elements,
    gather_nd,
    scatter_elements,
    scatter_nd,
    scatter_nd_,
)
from scatterops._library import build_info, get_include, get_library_dir
from scatterops._padding import from_padded, to_padded
from scatterops._pairs import TensorPairs, add_many_, copy_many_
from scatterops._scatter import scatter, scatter_, scatter_max, scatter_min
from scatterops._statistics import (
    scatter_log_softmax,
    scatter_logsumexp,
    scatter_softmax,
    scatter_std,
)
from scatterops._voxels import Voxels, points_to_voxels, voxelize

__all__ = [
    "Edges",
    "Groups",
    "TensorPairs",
    "VoxelGrid",
    "Voxels",
    "add_many_",
    "bincount",
    "build_info",
    "check",
    "copy_many_",
    "from_padded",
    "gather",
    "gather_elements",
    "gather_nd",
    "gather_scatter",
    "get_include",
    "get_library_dir",
    "group_rank",
    "histogram",
    "points_to_voxels",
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


def __getattr__(name: str) -> ModuleType:
    """`compat` is imported when it is first used."""
    if name != "compat":
        raise AttributeError(f"module 'scatterops' has no attribute {name!r}")
    return importlib.import_module("scatterops.compat")
