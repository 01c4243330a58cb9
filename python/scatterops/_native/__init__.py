"""Checked tensors in, C calls out. The only package that hands C the address of a tensor.

`label` is the operation's name in messages. A backward pass gives "", and then no fault is recorded
or raised: its forward pass has reported the same index.

A local name that starts with an underscore keeps memory alive until the call has been made.
"""

from scatterops._native.edges import edge_dots, gather_scatter, group_edges
from scatterops._native.groups import group, group_offsets, group_rank, number_keys, ravel_index
from scatterops._native.histogram import SAMPLE_TYPES, bin_samples, bincount
from scatterops._native.indexing import gather_nd, named_dims, scatter_nd, tuple_ids
from scatterops._native.pairs import Plan
from scatterops._native.rows import (
    FILL_OPTIONS,
    common_call,
    from_padded,
    gather,
    gather_winners,
    scatter,
    to_padded,
)
from scatterops._native.statistics import SOFTMAXES, statistic
from scatterops._native.structs import NUMBER_TYPES, REDUCTIONS, Index, overlaps
from scatterops._native.voxels import (
    common_voxelize,
    fill_voxels,
    grid_shape,
    number_voxels,
    voxel_coords,
)

__all__ = [
    "FILL_OPTIONS",
    "NUMBER_TYPES",
    "REDUCTIONS",
    "SAMPLE_TYPES",
    "SOFTMAXES",
    "Index",
    "Plan",
    "bin_samples",
    "bincount",
    "common_call",
    "common_voxelize",
    "edge_dots",
    "fill_voxels",
    "from_padded",
    "gather",
    "gather_nd",
    "gather_scatter",
    "gather_winners",
    "grid_shape",
    "group",
    "group_edges",
    "group_offsets",
    "group_rank",
    "named_dims",
    "number_keys",
    "number_voxels",
    "overlaps",
    "ravel_index",
    "scatter",
    "scatter_nd",
    "statistic",
    "to_padded",
    "tuple_ids",
    "voxel_coords",
]
