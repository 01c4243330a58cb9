"""Layers that weigh each edge by the degrees at its ends, as GCN does."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import dropout
from torch_geometric import nn
from torch_geometric.nn.conv import gcn_conv

from scatterops import Edges, gather, gather_scatter, scatter
from scatterops._runtime.checks import accumulator, converted, promoted
from scatterops._runtime.portable import is_portable
from scatterops.compat._pyg_layers.calls import Adapter, Call, call_of, is_csr, reduction, weight_of
from scatterops.compat._pyg_layers.dense import in_autocast, is_plain_linear, plus
from scatterops.compat._pyg_layers.graphs import ADD, AS_GIVEN, REPLACE, grouping, rows_of


class _Matrix(NamedTuple):
    """A weighted adjacency matrix."""

    edges: Edges
    weight: Tensor | None
    dtype: torch.dtype  # that PyG's weights have; ours are float32 where those are half

    def times(self, x: Tensor, reduce: str) -> Tensor:
        if self.weight is not None:
            x = converted(x, promoted(x.dtype, self.dtype))
        return gather_scatter(x, self.edges, reduce, weight=self.weight)


def _weight_dtype(call: Call) -> Any:
    return (call.source if call.weight is None else call.weight).dtype


def _as_given(layer: Any, call: Call) -> _Matrix:
    return _Matrix(grouping(layer, call).edges, call.weight, _weight_dtype(call))


# ---- Normalization ----


def _scale_by_edge(edges: Edges, degrees: Tensor) -> Tensor:
    scale = degrees.pow(-0.5)
    scale = scale.masked_fill(scale == torch.inf, 0)
    return gather(scale, edges.src) * gather(scale, edges.dst)


def _counts(edges: Edges, dtype: torch.dtype) -> Tensor:
    if not is_portable():
        return edges.dst.counts.to(dtype)
    # The portable form of a sum needs no sort, where that of `counts` does.
    return scatter(torch.ones_like(edges.dst.index, dtype=dtype), edges.dst)


def _loop_weights(call: Call, weight: Tensor, loops: str, fill: float) -> Tensor:
    """`fill` for each node, unless its new loop replaces one, whose weight it then takes."""
    nodes = call.source.shape[0]
    if loops == ADD:
        return weight.new_full((nodes,), fill)
    src, dst = rows_of(call.edge_index)
    # Other edges, and bad ids, write to a spare slot.
    slots = src.masked_fill(src != dst, nodes).clamp(-1, nodes)
    return weight.new_full((nodes + 1,), fill).index_put((slots,), weight)[:nodes]


def _normalized(layer: Any, call: Call, adds_loops: bool, improved: bool = False) -> _Matrix:
    """As PyG's `gcn_norm`. That ignores `improved` unless the edges have weights."""
    loops = AS_GIVEN if not adds_loops else ADD if is_csr(call.edge_index) else REPLACE
    (edges, derived), dtype = grouping(layer, call, loops), _weight_dtype(call)
    if call.weight is None:
        # What inference mode computes cannot serve a later training step.
        key = dtype, not is_dynamo_compiling() and torch.is_inference_mode_enabled()
        if key not in derived:
            derived[key] = _scale_by_edge(edges, _counts(edges, accumulator(dtype)))
        return _Matrix(edges, derived[key], dtype)
    weight = converted(call.weight, accumulator(dtype))
    if adds_loops:
        weight = torch.cat([weight, _loop_weights(call, weight, loops, 2 if improved else 1)])
    return _Matrix(edges, weight * _scale_by_edge(edges, scatter(weight, edges.dst)), dtype)


def _is_cached(layer: Any) -> bool:
    return layer.normalize and layer._cached_edge_index is not None  # type: ignore[no-any-return]


def _read(_: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Call:
    return call_of(x, edge_index, weight=weight_of(edge_index, edge_weight))


def _read_caching(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Call:
    """Once a layer with `cached=True` has normalized a graph, that is the one which it uses."""
    if _is_cached(layer) and isinstance(edge_index, Tensor):
        edge_index, edge_weight = layer._cached_edge_index
    return _read(layer, x, edge_index, edge_weight)


def _without_padding(call: Call) -> tuple[Any, Any]:
    """The edges that have no end of -1, and their weights. PyG would take -1 for the last node."""
    if is_csr(call.edge_index):
        return call.edge_index, call.weight
    first, second = rows_of(call.edge_index)
    kept = (first != -1) & (second != -1)
    return call.edge_index[:, kept], None if call.weight is None else call.weight[kept]


def _caching_matrix(layer: Any, call: Call, improved: bool = False) -> _Matrix:
    if not layer.normalize or _is_cached(layer):
        return _as_given(layer, call)
    if not layer.cached:
        return _normalized(layer, call, layer.add_self_loops, improved)
    # PyG's own function fills the layer's cache, which must also serve without the patch.
    x, options = call.source, (improved, layer.add_self_loops, layer.flow)
    cached = gcn_conv.gcn_norm(*_without_padding(call), x.shape[0], *options, x.dtype)
    layer._cached_edge_index = cached
    return _as_given(layer, _read(layer, x, *cached))


def _refusal(layer: Any, call: Call) -> str | None:
    if call.is_pair:
        return "it does not take a bipartite graph"
    if is_csr(call.edge_index) and reduction(layer) != "sum":
        return "with a sparse matrix, only its sum is fused"
    return None


def _normalizes_with_loops(layer: Any) -> bool:
    return layer.normalize and layer.add_self_loops and not _is_cached(layer)  # type: ignore[no-any-return]


# ---- Layers ----


def _gcn(layer: Any, call: Call) -> Any:
    matrix, reduce = _caching_matrix(layer, call, layer.improved), reduction(layer)
    x, lin = call.source, layer.lin
    # The two products commute. In this order, the second adds the bias on its way, and the first
    # layer of a model needs no sparse product for its gradients.
    if (
        is_plain_linear(lin)
        and lin.bias is None
        and lin.in_channels <= lin.out_channels
        and reduce in ("sum", "mean")
        and matrix.dtype == x.dtype
        and not in_autocast(x)
    ):
        return torch.nn.functional.linear(matrix.times(x, reduce), lin.weight, layer.bias)
    return plus(matrix.times(lin(x), reduce), layer.bias)


def _lg_conv(layer: Any, call: Call) -> Any:
    matrix = _normalized(layer, call, False) if layer.normalize else _as_given(layer, call)
    return matrix.times(call.source, reduction(layer))


def _appnp_refusal(layer: Any, call: Call) -> str | None:
    has_weights = layer.normalize or call.weight is not None
    if layer.dropout > 0 and layer.training and (is_csr(call.edge_index) or not has_weights):
        return "its dropout is fused only for an edge_index that has weights"
    return _refusal(layer, call)


def _appnp(layer: Any, call: Call) -> Any:
    matrix, x = _caching_matrix(layer, call), call.source
    for _ in range(layer.K):
        if layer.dropout > 0 and layer.training:  # as in PyG, a dropped edge stays dropped
            matrix = _Matrix(matrix.edges, dropout(matrix.weight, layer.dropout), matrix.dtype)  # type: ignore[arg-type]
        x = matrix.times(x, reduction(layer)) * (1 - layer.alpha) + layer.alpha * call.source
    return x


def _sg_conv(layer: Any, call: Call) -> Any:
    if layer._cached_x is not None:
        return layer.lin(layer._cached_x.detach())
    matrix, x = _normalized(layer, call, layer.add_self_loops), call.source
    for _ in range(layer.K):
        x = matrix.times(x, reduction(layer))
    if layer.cached and layer.K > 0:
        layer._cached_x = x
    return layer.lin(x)


ADAPTERS = [
    Adapter(
        nn.GCNConv,
        _read_caching,
        _gcn,
        _refusal,
        _normalizes_with_loops,
        lambda layer, _: layer.out_channels,
    ),
    Adapter(nn.LGConv, _read, _lg_conv, _refusal),
    Adapter(nn.APPNP, _read_caching, _appnp, _appnp_refusal, _normalizes_with_loops),
    Adapter(nn.SGConv, _read, _sg_conv, _refusal, lambda layer: layer.add_self_loops),
]
