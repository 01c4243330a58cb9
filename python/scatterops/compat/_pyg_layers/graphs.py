"""The `Edges` of a call, with any self loops, and without a read from the device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch_geometric import EdgeIndex

from scatterops import Edges, Groups
from scatterops._ops.edges.graph import reversed_edges
from scatterops._runtime.torch_private import version_of
from scatterops.compat._pyg_layers import cache
from scatterops.compat._pyg_layers.calls import Call, is_csr, node_counts

# What is done about self loops. New ones, one for each node, follow the given edges. An edge that
# they replace keeps its row in tensors by edge, and is left out by an end of -1.
AS_GIVEN, ADD, REPLACE = "as given", "add", "replace"

# With fewer edges, skipping a sort saves less than the extra launches cost.
MANY_EDGES = 1 << 19


class Grouping(NamedTuple):
    edges: Edges
    derived: dict[Any, Any]  # keeps what depends on these edges alone


def grouping(layer: Any, call: Call, loops: str = AS_GIVEN) -> Grouping:
    size, is_reversed = node_counts(call), layer.flow != "source_to_target"
    if is_dynamo_compiling():  # the compiler merges the layers' equal groupings
        return Grouping(_group(call.edge_index, size, is_reversed, loops), {})
    known, key = cache.results_for(call.edge_index), (size, is_reversed, loops)
    if key not in known:
        known[key] = Grouping(_group(call.edge_index, size, is_reversed, loops), {})
    return known[key]  # type: ignore[no-any-return]


def rows_of(edge_index: Any) -> tuple[Tensor, ...]:
    """The two rows of ids. Under PyG's usual flow, they are the sources and the targets."""
    if is_csr(edge_index):
        columns = edge_index.col_indices()
        return columns, Groups.from_offsets(edge_index.crow_indices(), len(columns)).index
    return (edge_index.as_tensor() if type(edge_index) is EdgeIndex else edge_index).unbind()  # type: ignore[no-any-return]


def _sorted_row(edge_index: Any) -> int | None:
    """Which of the two rows is known to be sorted."""
    if is_csr(edge_index):
        return 1
    if type(edge_index) is not EdgeIndex or is_dynamo_compiling() or not edge_index.is_sorted:
        return None
    # An EdgeIndex keeps its `sort_order` even after a write.
    tensors = edge_index, edge_index.as_tensor()
    if any(one.is_inference() or version_of(one) > 0 for one in tensors):
        return None
    return 0 if edge_index.is_sorted_by_row else 1


def _group(edge_index: Any, size: tuple[int, int], is_reversed: bool, loops: str) -> Edges:
    src, dst = rows_of(edge_index)
    if is_reversed:
        src, dst = dst, src
    if loops != AS_GIVEN:
        nodes = torch.arange(min(size), dtype=src.dtype, device=src.device)
        kept = src.masked_fill(src == dst, -1) if loops == REPLACE else src
        return Edges(torch.cat([kept, nodes]), torch.cat([dst, nodes]), size)
    sorted_row = _sorted_row(edge_index)
    if sorted_row is None or len(src) < MANY_EDGES:
        return Edges(src, dst, size)
    source_row = 1 if is_reversed else 0
    if sorted_row == source_row:
        return reversed_edges(Edges.from_sorted(dst, src, size[::-1]))
    return Edges.from_sorted(src, dst, size)
