"""Attention in float64, with a row for each edge."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from .edges import AnyEdges, result_dtype
from .gather import gather
from .groups import ids_and_size
from .scatter import scatter
from .statistics import scatter_softmax


def dropout_mask(seed: Tensor, shape: torch.Size, rate: float) -> Tensor:
    """True for the weights that are kept. The bits of weight number n are a hash of seed + n."""

    def times(bits: Tensor, multiplier: int) -> Tensor:
        return bits * (multiplier - 2**64)  # the same, modulo 2^64

    def high(bits: Tensor, count: int) -> Tensor:
        return bits.div(1 << (64 - count), rounding_mode="floor").remainder(1 << count)

    bits = times(seed + torch.arange(shape.numel(), device=seed.device), 0x9E3779B97F4A7C15)
    bits = times(bits ^ high(bits, 34), 0xBF58476D1CE4E5B9)
    bits = times(bits ^ high(bits, 37), 0x94D049BB133111EB)
    return (high(bits, 32) >= math.ceil(rate * 2**32)).view(shape)


def _by_edge(given: Tensor | None, edges: AnyEdges) -> Any:
    """In float64, with zeros for the edges that are left out."""
    if given is None:
        return 0
    is_kept = ids_and_size(edges.dst, None)[0] >= 0
    return given.double().where(is_kept.view(-1, *[1] * (given.dim() - 1)), 0)


def _attend(
    scores: Tensor,
    messages: Tensor,
    edges: AnyEdges,
    dropout: float,
    return_weights: bool,
    dtype: torch.dtype,
) -> Any:
    kept = weights = scatter_softmax(scores, edges.dst)
    if dropout > 0:
        seed = torch.randint(2**62, (), device=scores.device)
        kept = weights * dropout_mask(seed, weights.shape, dropout) / (1 - dropout or 1)
    out = scatter(kept[..., None] * messages, edges.dst).to(dtype)
    return (out, weights.to(dtype)) if return_weights else out


def gat_attention(
    value: Tensor,
    src_score: Tensor,
    dst_score: Tensor,
    edges: AnyEdges,
    *,
    bias: Tensor | None = None,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    return_weights: bool = False,
) -> Any:
    of_src, of_dst = (
        (value.double() * one).sum(-1) if one.dim() == 3 else one.double()
        for one in (src_score, dst_score)
    )
    total = gather(of_src, edges.src) + gather(of_dst, edges.dst)
    scores = leaky_relu(total + _by_edge(bias, edges), negative_slope)
    dtype = result_dtype([value], [src_score, dst_score, bias])
    return _attend(scores, gather(value.double(), edges.src), edges, dropout, return_weights, dtype)


def gatv2_attention(
    at_src: Tensor,
    at_dst: Tensor,
    vector: Tensor,
    edges: AnyEdges,
    *,
    edge_features: Tensor | None = None,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    return_weights: bool = False,
) -> Any:
    messages = gather(at_src.double(), edges.src)
    total = messages + gather(at_dst.double(), edges.dst) + _by_edge(edge_features, edges)
    scores = (vector.double() * leaky_relu(total, negative_slope)).sum(-1)
    dtype = result_dtype([at_src, at_dst, edge_features], [vector])
    return _attend(scores, messages, edges, dropout, return_weights, dtype)


def dot_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edges: AnyEdges,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    edge_features: Tensor | None = None,
    dropout: float = 0.0,
    return_weights: bool = False,
) -> Any:
    scale = max(query.size(-1), 1) ** -0.5 if scale is None else scale
    features = _by_edge(edge_features, edges)
    keys, messages = (gather(one.double(), edges.src) + features for one in (key, value))
    scores = scale * (gather(query.double(), edges.dst) * keys).sum(-1) + _by_edge(bias, edges)
    dtype = result_dtype([query, key, value, edge_features], [bias])
    return _attend(scores, messages, edges, dropout, return_weights, dtype)
