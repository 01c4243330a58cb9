"""Layers that aggregate along the edges as they are given."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear, normalize, pad
from torch_geometric import nn
from torch_geometric.nn.models.schnet import CFConv

from scatterops import gather_scatter
from scatterops._runtime.checks import converted, differ, promoted
from scatterops.compat._pyg_layers.calls import Adapter, Call, call_of, is_csr, reduction, weight_of
from scatterops.compat._pyg_layers.dense import in_autocast, is_plain_linear, plus_linear
from scatterops.compat._pyg_layers.graphs import ADD, grouping

# Up to about this many edges, a step waits for the host and not for the GPU. GINE has a row of
# features for each edge, and so fills the GPU sooner.
_GIN_FEW_EDGES, _GINE_FEW_EDGES = 1 << 21, 1 << 19


def _aggregated(layer: Any, call: Call, x: Tensor, weight: Tensor | None) -> Tensor:
    if weight is not None:  # `gather_scatter` would leave a half `x` half beside float32 weights
        x = converted(x, promoted(x.dtype, weight.dtype))
    return gather_scatter(x, grouping(layer, call).edges, reduction(layer), weight=weight)


def _read_unweighted(_: Any, x: Any, edge_index: Any, size: Any = None) -> Call:
    return call_of(x, edge_index, size=size, weight=weight_of(edge_index, None))


# ---- SAGEConv and GraphConv ----


def _with_root(of_neighbours: Any, aggregate: Tensor, of_root: Any, root: Tensor | None) -> Any:
    is_plain = is_plain_linear(of_neighbours)  # or a hook may hold on to its result
    out = of_neighbours(aggregate)
    if root is None:
        return out
    return plus_linear(out, of_root, root) if is_plain else out + of_root(root)


def _sage(layer: Any, call: Call) -> Any:
    x = layer.lin(call.source).relu() if layer.project and hasattr(layer, "lin") else call.source
    aggregate = _aggregated(layer, call, x, call.weight)
    if layer.root_weight:
        out = _with_root(layer.lin_l, aggregate, layer.lin_r, call.target)
    else:
        out = layer.lin_l(aggregate)
    return normalize(out, dim=-1) if layer.normalize else out


def _read_graph_conv(
    _: Any, x: Any, edge_index: Any, edge_weight: Any = None, size: Any = None
) -> Call:
    return call_of(x, edge_index, size=size, weight=weight_of(edge_index, edge_weight))


def _graph_conv(layer: Any, call: Call) -> Any:
    aggregate = _aggregated(layer, call, call.source, call.weight)
    return _with_root(layer.lin_rel, aggregate, layer.lin_root, call.target)


# ---- GINConv and GINEConv ----


def _finish_gin(layer: Any, aggregate: Tensor, root: Tensor | None) -> Any:
    return layer.nn(aggregate if root is None else torch.addcmul(aggregate, root, layer.eps + 1))


def _takes_root_as_loop(layer: Any, call: Call) -> Any:
    """Whether to add a node's own row as a self loop of weight 1 + eps. That saves four launches,
    which counts on a small graph."""
    eps, x = layer.eps, call.source
    return (
        not (call.is_pair or eps.requires_grad or is_dynamo_compiling())
        and call.weight is None
        and call.edge_index.shape[1] < _GIN_FEW_EDGES
        and reduction(layer) == "sum"
        and eps.shape == (1,)
        and eps.dtype == x.dtype
        and x.itemsize >= 4
    )


def _gin(layer: Any, call: Call) -> Any:
    if not _takes_root_as_loop(layer, call):
        return _finish_gin(layer, _aggregated(layer, call, call.source, call.weight), call.target)
    x, (edges, derived) = call.source, grouping(layer, call, ADD)
    key = "ones and loops", x.dtype
    if key not in derived:
        length = call.edge_index.shape[1]
        ones = x.new_ones(length + x.shape[0])
        derived[key] = ones, pad(ones[length:], (length, 0))
    ones, is_loop = derived[key]
    return layer.nn(gather_scatter(x, edges, weight=torch.addcmul(ones, is_loop, layer.eps)))


def _read_gine(_: Any, x: Any, edge_index: Any, edge_attr: Any = None, size: Any = None) -> Call:
    return call_of(x, edge_index, size=size, features=edge_attr)


def _gine_refusal(layer: Any, call: Call) -> str | None:
    if call.features is None or call.features.ndim != 2:
        return "edge_attr is not a matrix"
    if layer.lin is None and differ(call.features.shape[1], call.source.shape[1]):
        return "edge_attr and x differ in width"
    return None


def _moves_bias_to_nodes(layer: Any, call: Call) -> Any:
    """Whether to add the bias of the edges' linear layer to `x` instead. That costs a launch, and
    saves passes over a row for each edge. Only large graphs are fused under `torch.compile`."""
    x = call.source
    return (
        (is_dynamo_compiling() or call.edge_index.shape[1] >= _GINE_FEW_EDGES)
        and is_plain_linear(layer.lin)
        and layer.lin.bias is not None
        and (layer.lin.bias.dtype, layer.lin.bias.shape[0]) == (x.dtype, x.shape[1])
        and not in_autocast(x)
    )


def _gine(layer: Any, call: Call) -> Any:
    x, lin = call.source, layer.lin
    if _moves_bias_to_nodes(layer, call):
        x, by_edge = x + lin.bias, linear(call.features, lin.weight)
    else:
        by_edge = call.features if lin is None else lin(call.features)
    edges = grouping(layer, call).edges
    aggregate = gather_scatter(x, edges, reduction(layer), bias=by_edge, activation="relu")
    return _finish_gin(layer, aggregate, call.target)


# ---- SchNet's CFConv, whose `edge_weight` holds distances ----


def _read_cf_conv(_: Any, x: Any, edge_index: Any, edge_weight: Any, edge_attr: Any) -> Call:
    return call_of(x, edge_index, weight=edge_weight, features=edge_attr)


def _cf_conv_refusal(_: Any, call: Call) -> str | None:
    if call.is_pair or call.weight is None or call.features is None or is_csr(call.edge_index):
        return "it needs one x, a dense edge_index, edge_weight and edge_attr"
    return None


def _cf_conv(layer: Any, call: Call) -> Any:
    envelope = (torch.cos(call.weight * (math.pi / layer.cutoff)) + 1) / 2
    filters = layer.nn(call.features) * envelope.unsqueeze(1)
    return layer.lin2(_aggregated(layer, call, layer.lin1(call.source), filters))


def _cost_with_edge_rows(_: Any, call: Call) -> Any:
    return 2 * call.source.shape[1]


ADAPTERS = [
    Adapter(nn.SAGEConv, _read_unweighted, _sage),
    Adapter(nn.GraphConv, _read_graph_conv, _graph_conv),
    Adapter(nn.GINConv, _read_unweighted, _gin),
    Adapter(nn.GINEConv, _read_gine, _gine, _gine_refusal, edge_cost=_cost_with_edge_rows),
    Adapter(CFConv, _read_cf_conv, _cf_conv, _cf_conv_refusal, edge_cost=_cost_with_edge_rows),
]
