"""Attention layers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout, linear
from torch_geometric import EdgeIndex, nn
from torch_geometric.utils import loop

from scatterops import Edges, gather_scatter, scatter
from scatterops._ops.attention.functions import AttentionInputs, attend_unchecked
from scatterops._ops.attention.operators import Options
from scatterops._runtime.checks import converted, promoted
from scatterops.compat._pyg_layers.calls import (
    Adapter,
    Call,
    call_of,
    is_csr,
    node_counts,
    reduction,
)
from scatterops.compat._pyg_layers.dense import in_autocast, is_plain_linear, joint_linear, plus
from scatterops.compat._pyg_layers.graphs import AS_GIVEN, REPLACE, grouping, rows_of

# The `fill_value`s that are reductions of a node's other edges, and our names for them.
_FILL_REDUCTIONS = {"add": "sum", "mul": "prod"} | {
    name: name for name in ("sum", "mean", "min", "max")
}
# Before PyG 2.8, GAT and GATv2 tested only whether `return_attention_weights` is a bool.
_FALSE_RETURNS_WEIGHTS = "bool" in nn.GATConv.forward.__code__.co_names


# ---- What the layers share ----


def _layer_refusal(layer: Any) -> str | None:
    if reduction(layer) != "sum":
        return "attention is fused only with a sum"
    if not 0 <= layer.dropout <= 1:
        return "its dropout is not a probability"
    return None


def _refusal(call: Call) -> str | None:
    if not (call.return_weights is None or isinstance(call.return_weights, bool)):
        return "return_attention_weights is not a bool"
    if call.return_weights is not None and is_csr(call.edge_index):
        return "it is asked for attention weights as a sparse matrix"
    if call.features is not None and call.features.ndim > 2:
        return "edge_attr has more than two dimensions"
    return None


def _by_heads(layer: Any, rows: Tensor) -> Tensor:
    return rows.view(-1, layer.heads, layer.out_channels)


def _result_dtype(value: Tensor, vector: Tensor | None = None) -> torch.dtype:
    """That of PyG's attention weights. Autocast on CUDA takes sums and exponentials in float32."""
    dtype = value.dtype if vector is None else promoted(value.dtype, vector.dtype)
    return promoted(dtype, torch.float32) if value.is_cuda and in_autocast(value) else dtype


def _attend(
    layer: Any,
    score: str,
    inputs: AttentionInputs,
    edges: Edges,
    dtype: torch.dtype,
    returns_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """The result with its heads merged, and the weights if they are asked for. The inputs by head
    are matrices, as the layer's products give them."""
    rate, is_transformer = float(layer.dropout) if layer.training else 0.0, score == "dot"
    factor = layer.out_channels**-0.5 if is_transformer else float(layer.negative_slope)
    options = Options(score, factor, 0.0 if returns_weights else rate, returns_weights)
    out, weights = attend_unchecked(
        inputs, layer.heads, layer.out_channels, inputs.value.dtype, options, edges
    )
    weights = converted(weights, dtype) if returns_weights else None
    # As in PyG, the result then comes from the returned tensor, whose gradient a user may ask for.
    if weights is not None and (rate > 0 or weights.requires_grad):
        dropped = dropout(weights, rate)
        out = gather_scatter(_by_heads(layer, inputs.value), edges, weight=dropped)
        if not is_transformer:  # only the transformer returns its weights before dropout
            weights = dropped
        elif inputs.edge_features is not None:
            features = _by_heads(layer, inputs.edge_features)
            out = out + scatter(features * dropped.unsqueeze(2), edges.dst)
    out = converted(out.flatten(1), dtype)
    return out if layer.concat or layer.heads == 1 else _by_heads(layer, out).mean(1), weights


# ---- What GATConv and GATv2Conv share ----


def _returns_weights(call: Call) -> bool:
    return call.return_weights is True or (call.return_weights is False and _FALSE_RETURNS_WEIGHTS)


def _loops_refusal(layer: Any, call: Call) -> str | None:
    if layer.add_self_loops:
        fill = layer.fill_value
        if call.features is not None and isinstance(fill, str) and fill not in _FILL_REDUCTIONS:
            return f"fill_value={fill!r} is not fused"
        if call.target is None and (type(call.edge_index) is EdgeIndex or is_csr(call.edge_index)):
            return "self loops among targets without features are fused only for a plain edge_index"
    return _refusal(call)


def _loop_features(layer: Any, call: Call) -> Any:
    nodes, fill = min(node_counts(call)), layer.fill_value
    if not isinstance(fill, str):
        return loop.compute_loop_attr(call.edge_index, call.features, nodes, False, fill)
    first, second = rows_of(call.edge_index)  # PyG reduces by the second, under either flow
    ids = second.masked_fill((first == second) | (first == -1), -1)
    return scatter(call.features, ids, 0, nodes, _FILL_REDUCTIONS[fill])


def _with_loops(layer: Any, call: Call) -> tuple[Edges, Any, Any]:
    """The edges, a matrix of their features or None, and the `edge_index` of returned weights."""
    features = None if layer.lin_edge is None else call.features
    edge_index, loops = call.edge_index, REPLACE if layer.add_self_loops else AS_GIVEN
    shows_edges = _returns_weights(call) or not (
        features is None or is_plain_linear(layer.lin_edge)
    )
    if loops == REPLACE and shows_edges:
        # The caller or a hook sees a row for each edge, so replaced loops must really be removed.
        edge_index, features = loop.add_self_loops(
            *loop.remove_self_loops(edge_index, features),
            None if features is None else _loop_features(layer, call),
            min(node_counts(call)),
        )
        call, loops = Call(call.source, call.target, call.is_pair, edge_index, call.size), AS_GIVEN
    elif loops == REPLACE and features is not None:
        features = torch.cat([features, _loop_features(layer, call)])
    if features is not None and features.ndim == 1:
        features = features.unsqueeze(1)
    return grouping(layer, call, loops).edges, features, edge_index


def _residual(layer: Any, call: Call) -> Any:
    return None if layer.res is None or call.target is None else layer.res(call.target)


def _finish(layer: Any, out: Tensor, residual: Any, edge_index: Any, weights: Any) -> Any:
    out = plus(plus(out, residual), layer.bias)
    return out if weights is None else (out, (edge_index, weights))


# ---- GATConv ----


def _read_gat(
    _: Any,
    x: Any,
    edge_index: Any,
    edge_attr: Any = None,
    size: Any = None,
    return_attention_weights: Any = None,
) -> Call:
    return call_of(
        x, edge_index, size=size, features=edge_attr, return_weights=return_attention_weights
    )


def _scores(rows: Tensor, vector: Tensor) -> Tensor:
    """The dot products of `rows` [N, H * D] and `vector` [1, H, D] in each head: [N, H]."""
    if in_autocast(rows):  # a product of matrices would round them to a half type
        return (rows.view(-1, *vector.shape[1:]) * vector).sum(2)
    block_diagonal = torch.diag_embed(vector.transpose(1, 2), dim1=1, dim2=2)
    rows = rows.flatten(1)
    return linear(rows, block_diagonal.view(-1, rows.shape[1]))


def _edge_scores(layer: Any, features: Tensor) -> Tensor:
    if not is_plain_linear(layer.lin_edge) or layer.lin_edge.bias is not None:
        return _scores(layer.lin_edge(features), layer.att_edge)
    # Scoring the weight's columns first saves a tensor of [E, H * D].
    return features @ _scores(layer.lin_edge.weight.t().contiguous(), layer.att_edge)


def _gat(layer: Any, call: Call) -> Any:
    residual, shared, att_src = _residual(layer, call), layer.lin, layer.att_src
    value = (layer.lin_src if shared is None else shared)(call.source)
    if shared is not None and not call.is_pair:
        score, src_score, dst_score = "gat_vectors", att_src, layer.att_dst
    else:
        score, src_score = "gat", _scores(value, att_src)
        if call.target is None:
            dst_score = src_score.new_zeros(node_counts(call)[1], layer.heads)
        else:
            at_dst = (layer.lin_dst if shared is None else shared)(call.target)
            dst_score = _scores(at_dst, layer.att_dst)
    edges, features, edge_index = _with_loops(layer, call)
    bias = None if features is None else _edge_scores(layer, features)
    inputs = AttentionInputs(value, src_score, dst_score, bias=bias)
    dtype = _result_dtype(value, att_src)
    out, weights = _attend(layer, score, inputs, edges, dtype, _returns_weights(call))
    return _finish(layer, out, residual, edge_index, weights)


# ---- GATv2Conv ----


def _read(
    _: Any, x: Any, edge_index: Any, edge_attr: Any = None, return_attention_weights: Any = None
) -> Call:
    return call_of(x, edge_index, features=edge_attr, return_weights=return_attention_weights)


def _gatv2_refusal(layer: Any, call: Call) -> str | None:
    if call.target is None or (call.features is not None and layer.lin_edge is None):
        return "it needs the targets' features, and an edge_dim for any edge_attr"
    return _loops_refusal(layer, call)


def _gatv2(layer: Any, call: Call) -> Any:
    residual, vector = _residual(layer, call), layer.att
    at_ends: Any = None
    if not call.is_pair and layer.share_weights:
        at_ends = [layer.lin_l(call.source)] * 2
    elif not call.is_pair:
        at_ends = joint_linear([layer.lin_l, layer.lin_r], call.source)
    at_src, at_dst = at_ends or (layer.lin_l(call.source), layer.lin_r(call.target))
    edges, features, edge_index = _with_loops(layer, call)
    features = None if features is None else layer.lin_edge(features)
    inputs = AttentionInputs(at_src, None, at_dst, vector, edge_features=features)
    dtype = _result_dtype(at_src, vector)
    out, weights = _attend(layer, "gatv2", inputs, edges, dtype, _returns_weights(call))
    return _finish(layer, out, residual, edge_index, weights)


# ---- TransformerConv ----


def _transformer_refusal(layer: Any, call: Call) -> str | None:
    if call.target is None or (call.features is None) != (layer.lin_edge is None):
        return "it needs the targets' features, and edge_attr exactly if it has an edge_dim"
    if call.features is not None and call.features.ndim != 2:
        return "edge_attr is not a matrix"
    return _refusal(call)


def _transformer(layer: Any, call: Call) -> Any:
    modules = [layer.lin_query, layer.lin_key, layer.lin_value]
    modules += [layer.lin_skip] if layer.root_weight else []
    projected = None if call.is_pair else joint_linear(modules, call.source)
    if projected is None:
        projected = modules[0](call.target), modules[1](call.source), modules[2](call.source)
    query, key, value = projected[:3]
    features = None if call.features is None else layer.lin_edge(call.features)
    returns_weights = call.return_weights is not None  # even False, in this layer
    inputs = AttentionInputs(value, key, query, edge_features=features)
    edges = grouping(layer, call).edges
    out, weights = _attend(layer, "dot", inputs, edges, _result_dtype(value), returns_weights)
    if layer.root_weight:
        skip = projected[3] if len(projected) > 3 else layer.lin_skip(call.target)
        if layer.lin_beta is None:
            out = out + skip
        else:
            gate = layer.lin_beta(torch.cat([out, skip, out - skip], 1)).sigmoid()
            out = gate * skip + (1 - gate) * out
    return out if weights is None else (out, (call.edge_index, weights))


def _adapter(layer_class: type, read: Any, forward: Any, refusal: Any, column_cost: int) -> Adapter:
    return Adapter(
        layer_class,
        read,
        forward,
        refusal,
        layer_refusal=_layer_refusal,
        replaces_loops=lambda layer: layer_class is not nn.TransformerConv and layer.add_self_loops,
        edge_cost=lambda layer, _: column_cost * layer.heads * layer.out_channels,
    )


ADAPTERS = [
    _adapter(nn.GATConv, _read_gat, _gat, _loops_refusal, column_cost=1),
    _adapter(nn.GATv2Conv, _read, _gatv2, _gatv2_refusal, column_cost=4),
    _adapter(nn.TransformerConv, _read, _transformer, _transformer_refusal, column_cost=2),
]
