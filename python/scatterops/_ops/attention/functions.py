"""`gat_attention`, `gatv2_attention` and `dot_attention`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from scatterops._ops import public
from scatterops._ops.attention import fast_path
from scatterops._ops.attention.operators import LABELS, Options, attention_op
from scatterops._ops.edges.graph import Edges, checked_graph
from scatterops._runtime import checks
from scatterops._runtime.torch_private import is_traced

# A Tensor, or with `return_weights` two.
Result = Any

# An argument: its name, its value, and its dimensions, by the letters of `_DIMENSIONS`.
_Argument = tuple[str, Tensor | None, str]
_DIMENSIONS = {"S": "sources", "T": "targets", "E": "edges", "H": "heads", "D": "width", "1": "1"}
_UNUSED = ("", None, "")


@public
def gat_attention(
    value: Tensor,
    src_score: Tensor,
    dst_score: Tensor,
    edges: Edges,
    *,
    bias: Tensor | None = None,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    return_weights: bool = False,
) -> Result:
    """For each target, the sum of `value[source]` over its edges, weighted by the softmax of
    `leaky_relu(src_score[source] + dst_score[target] + bias)`.

    `value` is [sources, H, D], the scores are [nodes, H] and `bias` is [E, H]. The result is
    [targets, H, D]. `dropout` applies to the weights, in every call; pass 0 to evaluate.
    `return_weights` also returns the [E, H] weights, before dropout.

    If sources and targets are the same nodes, both scores may be given as vectors of [1, H, D], as
    `GATConv` has them. That is faster than passing `(value * vector).sum(-1)`, which it stands for.
    """
    name = "gat_attention"
    has_vectors = isinstance(src_score, Tensor) and src_score.ndim == 3
    arguments = (
        ("value", value, "SHD"),
        ("src_score", src_score, "1HD" if has_vectors else "SH"),
        ("dst_score", dst_score, "1HD" if has_vectors else "TH"),
        _UNUSED,
        ("bias", bias, "EH"),
        _UNUSED,
    )
    slope = checks.real(name, "negative_slope", negative_slope)
    score = "gat_vectors" if has_vectors else "gat"
    return _attend(score, arguments, edges, slope, dropout, return_weights)


@public
def gatv2_attention(
    at_src: Tensor,
    at_dst: Tensor,
    vector: Tensor,
    edges: Edges,
    *,
    edge_features: Tensor | None = None,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    return_weights: bool = False,
) -> Result:
    """For each target, the sum of `at_src[source]` over its edges, weighted by the softmax of
    `(vector * leaky_relu(at_src[source] + at_dst[target] + edge_features)).sum(-1)`.

    `at_src` and `at_dst` are [nodes, H, D], `vector` is [H, D] and `edge_features` is [E, H, D].
    The rest is as in `gat_attention`.
    """
    name = "gatv2_attention"
    arguments = (
        ("at_src", at_src, "SHD"),
        _UNUSED,
        ("at_dst", at_dst, "THD"),
        ("vector", vector, "HD"),
        _UNUSED,
        ("edge_features", edge_features, "EHD"),
    )
    slope = checks.real(name, "negative_slope", negative_slope)
    return _attend("gatv2", arguments, edges, slope, dropout, return_weights)


@public
def dot_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edges: Edges,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    edge_features: Tensor | None = None,
    dropout: float = 0.0,
    return_weights: bool = False,
) -> Result:
    """For each target, the sum of `value[source] + edge_features` over its edges, weighted by the
    softmax of `scale * (query[target] * (key[source] + edge_features)).sum(-1) + bias`.

    `query`, `key` and `value` are [nodes, H, D], `bias` is [E, H] and `edge_features` is [E, H, D].
    `scale` defaults to `D ** -0.5`. The rest is as in `gat_attention`.
    """
    arguments = (
        ("value", value, "SHD"),
        ("key", key, "SHD"),
        ("query", query, "THD"),
        _UNUSED,
        ("bias", bias, "EH"),
        ("edge_features", edge_features, "EHD"),
    )
    if isinstance(scale, Tensor):
        raise TypeError(
            "dot_attention: scale is a tensor, but needs to be a number; "
            "multiply the query by it, and pass scale=1"
        )
    factor = None if scale is None else checks.real("dot_attention", "scale", scale)
    return _attend("dot", arguments, edges, factor, dropout, return_weights)


def _attend(
    score: str,
    arguments: tuple[_Argument, ...],
    edges: Edges,
    factor: float | None,
    dropout: float,
    return_weights: bool,
) -> Result:
    """`arguments` are in the order of the operator's."""
    name, (value_name, first, _) = LABELS[score], arguments[0]
    value = checks.tensor(name, value_name, first)
    graph = checked_graph(name, edges, value.device)
    if value.ndim != 3:
        need = "[sources, heads, width]; for a single head, pass it with unsqueeze(1)"
        raise checks.wrong_shape(name, value_name, value, need)
    _, heads, width = value.shape
    sizes = {
        "S": graph.by_src.nodes(),
        "T": graph.by_dst.nodes(),
        "E": graph.length(),
        "H": heads,
        "D": width,
        "1": 1,
    }
    dtype = _checked_dtype(name, arguments, sizes, value)
    if score == "gat_vectors" and checks.differ(sizes["S"], sizes["T"]):
        raise ValueError(
            f"{name}: the scores are vectors, but edges has {sizes['S']} sources and {sizes['T']} "
            "targets; for a bipartite graph, pass scores of [nodes, heads]"
        )
    if dropout is True:
        raise TypeError(f"{name}: dropout is True, but needs to be a rate, such as 0.1")
    dropout = checks.real(name, "dropout", dropout)
    if not 0 <= dropout <= 1:
        raise ValueError(f"{name}: dropout is {dropout}, but needs to be from 0 to 1")
    return_weights = checks.flag(name, "return_weights", return_weights)

    factor = max(int(width), 1) ** -0.5 if factor is None else factor
    options = Options(score, factor, dropout, return_weights)
    tensors: list[Any] = [given for _, given, _ in arguments]
    out, weights = attend_unchecked(AttentionInputs(*tensors), heads, width, dtype, options, edges)
    return (out, checks.converted(weights, dtype)) if return_weights else out


class AttentionInputs(NamedTuple):
    """The operator's first arguments. GAT's scores of sources and targets are `key` and `query`."""

    value: Tensor
    key: Tensor | None
    query: Tensor
    vector: Tensor | None = None
    bias: Tensor | None = None
    edge_features: Tensor | None = None


def attend_unchecked(
    tensors: AttentionInputs,
    heads: int,
    width: int,
    dtype: torch.dtype,
    options: Options,
    edges: Edges,
) -> tuple[Tensor, Any]:
    """A result of `dtype`, and the weights if they are asked for. Only C checks the shapes.

    A tensor of [rows, heads, width] may be given as a matrix. If `value` is, so is the result.
    """
    value = tensors.value
    # PyTorch draws the seed, so it follows `manual_seed`, checkpointing and graph replays.
    seed = torch.randint(2**62, (), device=value.device) if options.dropout > 0 else None
    if not is_traced() and value.dtype is dtype:
        out = fast_path.run(tensors, heads, width, options, seed, edges)
        if out is not None:
            return out, None

    # The annotations are quoted, as the compiler of PyTorch 2.6 cannot trace a union.
    def by_head(rows: "Tensor | None") -> "Tensor | None":
        if rows is not None and (rows.ndim != 3 or checks.differ(rows.shape[1], heads)):
            rows = rows.view(-1, heads, width)
        return None if rows is None else checks.converted(rows, dtype)

    def in_accumulator(scores: "Tensor | None") -> "Tensor | None":
        return None if scores is None else checks.converted(scores, checks.accumulator(dtype))

    _, key, query, vector, bias, edge_features = tensors
    as_key = by_head if options.score in ("gatv2", "dot") else in_accumulator
    if vector is not None and vector.ndim != 2:
        vector = vector.view(heads, width)
    inputs: Any = by_head(value), as_key(key), as_key(query), in_accumulator(vector)
    by_edge = in_accumulator(bias), by_head(edge_features)
    out, weights, _ = attention_op(*inputs, *by_edge, seed, options, edges._graph)  # type: ignore[call-arg]
    return out if value.ndim == 3 else out.flatten(1), weights


def _checked_dtype(
    name: str, arguments: tuple[_Argument, ...], sizes: dict[str, int], value: Tensor
) -> torch.dtype:
    """Checks each tensor, and returns the dtype of the result."""
    dtype, device = value.dtype, value.device
    for argument, given, dims in arguments:
        if given is None and dims[:1] in ("", "E"):  # only the tensors by edge are optional
            continue
        given = checks.tensor(name, argument, given, device)
        checks.float_type(name, argument, given)
        wanted = tuple([sizes[dim] for dim in dims])
        if given.ndim != len(wanted) or checks.differ(given.shape, wanted):
            meaning = ", ".join([_DIMENSIONS[dim] for dim in dims])
            need = f"[{meaning}], which is {list(wanted)} by the edges and {arguments[0][0]}"
            if dims == "SH":
                need += ", or for both ends a vector of [1, heads, width]"
            raise checks.wrong_shape(name, argument, given, need)
        if given.dtype != dtype:
            promote = checks.promoted if dims in ("SHD", "THD", "EHD") else checks.weighted_dtype
            dtype = promote(dtype, given.dtype)
    return dtype
