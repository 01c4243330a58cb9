"""Attention. Unlike the kernels, it makes tensors with a row for each edge."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from scatterops._portable import core, onnx, statistics
from scatterops._portable.edges import at_ends

# Those of `so_dropout_keeps` in C, as int64, whose products wrap around in the same way.
_MULTIPLIERS = [one - 2**64 for one in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]


def _high_bits(bits: Tensor, shift: int) -> Tensor:
    """Shifts right as if the numbers were unsigned."""
    return (bits >> shift) & ((1 << (64 - shift)) - 1)


def after_dropout(by_edge: Tensor, seed: Tensor | None, rate: float) -> Tensor:
    """Applies the kernels' dropout to a tensor of [edges, heads]."""
    if seed is None:
        return by_edge
    numbers = torch.arange(by_edge.numel(), device=by_edge.device).view(by_edge.shape)
    bits = (numbers + seed) * _MULTIPLIERS[0]
    bits = (bits ^ _high_bits(bits, 30)) * _MULTIPLIERS[1]
    bits = (bits ^ _high_bits(bits, 27)) * _MULTIPLIERS[2]
    is_kept = _high_bits(bits, 32) >= math.ceil(rate * 2**32)
    return by_edge * is_kept * (1 / (1 - rate) if rate < 1 else 0)


def without_left_out(by_edge: Tensor | None, graph: Any) -> Any:
    """Zeros for the edges that are left out, whose NaNs would reach gradients; 0 for None."""
    if by_edge is None:
        return 0
    return core.widened(by_edge).masked_fill(core.along(graph.by_dst.ids < 0, 0, by_edge.dim()), 0)


def node_scores(value: Tensor, vector: Tensor) -> Tensor:
    """GAT's [nodes, heads] scores, from a vector of [1, heads, width]."""
    return (core.widened(value) * vector).sum(-1)


def attention(
    value: Tensor,
    key: Any,
    query: Tensor,
    vector: Any,
    bias: Tensor | None,
    edge_features: Tensor | None,
    seed: Tensor | None,
    options: Any,
    graph: Any,
) -> tuple[Tensor, Tensor, None]:
    score = options.score
    if score == "gat_vectors":
        score, key, query = "gat", node_scores(value, key), node_scores(value, query)
    if seed is not None and onnx.in_export_by_tracing():
        raise RuntimeError(
            f"{score}_attention: torch.onnx.export with dynamo=False cannot export "
            "dropout; pass dropout=0, or use dynamo=True"
        )
    by_src, by_dst = graph
    messages, queries = at_ends(value, by_src), at_ends(query, by_dst)
    biases, features = without_left_out(bias, graph), without_left_out(edge_features, graph)
    if score == "gat":
        scores = leaky_relu(at_ends(key, by_src) + queries + biases, options.factor)
    elif score == "gatv2":
        scores = (leaky_relu(messages + queries + features, options.factor) * vector).sum(-1)
    else:
        scores = (queries * (at_ends(key, by_src) + features)).sum(-1) * options.factor + biases
        messages = messages if edge_features is None else messages + features
    ids, targets = by_dst.ids.long(), by_dst.nodes()
    weights = statistics.by_elements(scores, core.along(ids, 0, 2), 0, targets, "softmax", 0)
    weighted = after_dropout(weights, seed, options.dropout).unsqueeze(-1) * messages
    return core.sums(weighted, core.along(ids, 0, 3), 0, targets).to(value.dtype), weights, None
