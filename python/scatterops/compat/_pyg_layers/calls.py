"""A layer's arguments in one form, and the record that describes how a layer is fused."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import aggr

REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MinAggregation: "min",
    aggr.MaxAggregation: "max",
}


class Call(NamedTuple):
    """The arguments of a layer's `forward`. Until `refusals` has passed them, they may be
    anything."""

    source: Any  # the features of the nodes that send
    target: Any  # and of those that receive; None if a bipartite graph has none
    is_pair: bool  # the two were given separately
    edge_index: Any  # a [2, E] tensor, an EdgeIndex, or a CSR matrix with a row for each target
    size: Any = None  # (sources, targets), if it was given
    weight: Any = None  # [E]
    features: Any = None  # [E, ...]
    return_weights: Any = None


def call_of(x: Any, edge_index: Any, **others: Any) -> Call:
    if isinstance(x, (tuple, list)) and len(x) == 2:
        return Call(x[0], x[1], True, edge_index, **others)
    return Call(x, x, False, edge_index, **others)


def is_csr(edge_index: Any) -> bool:
    return type(edge_index) is Tensor and edge_index.layout == torch.sparse_csr


def weight_of(edge_index: Any, edge_weight: Any) -> Any:
    """In a sparse product, the matrix's values take the place of `edge_weight`."""
    return edge_index.values() if is_csr(edge_index) else edge_weight


def stated_size(call: Call) -> Any:
    """The sources and targets that the call states. Either may be None."""
    if type(call.edge_index) is EdgeIndex:
        return call.edge_index.sparse_size()
    if is_csr(call.edge_index):
        return call.edge_index.shape[1], call.edge_index.shape[0]
    return (None, None) if call.size is None else call.size


def node_counts(call: Call) -> tuple[int, int]:
    sources = call.source.shape[0]
    if not call.is_pair:
        return sources, sources
    targets = stated_size(call)[1] if call.target is None else call.target.shape[0]
    return sources, sources if targets is None else targets


def reduction(layer: Any) -> str:
    return REDUCTIONS[type(layer.aggr_module)]


def _never(*_: Any) -> None:
    return None


class Adapter(NamedTuple):
    layer_class: Any
    # Takes the arguments of the layer's `forward`, `self` included, and gives their `Call`.
    read: Callable[..., Call]
    forward: Callable[[Any, Call], Any]
    # Why a call cannot be fused, beyond the reasons that hold for every layer; or None.
    refusal: Callable[[Any, Call], str | None] = _never
    # Whether PyG's own code would now replace self loops, and so read from the device.
    replaces_loops: Callable[[Any], bool | None] = _never
    # The time that an edge takes in compiled PyG, where summing one column takes 1.
    edge_cost: Callable[[Any, Call], int] = lambda _, call: call.source.shape[1]
    # As `refusal`, for the reasons that need no call.
    layer_refusal: Callable[[Any], str | None] = _never
