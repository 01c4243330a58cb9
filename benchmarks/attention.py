"""Rows that take attention, or messages with a tensor for each edge, forward and backward."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout, leaky_relu

import scatterops
from benchmarks.rows import Case, Inputs, K, M, Row, compiled

# ---- The plain formulas. Each takes the edges' ends, a dropout rate, and its tensors. ----


def summed(messages: Tensor, dst: Tensor, nodes: int) -> Tensor:
    return messages.new_zeros(nodes, *messages.shape[1:]).index_add_(0, dst, messages)


def attended(scores: Tensor, messages: Tensor, dst: Tensor, nodes: int, rate: float) -> Tensor:
    largest = scores.new_zeros(nodes, scores.size(1)).scatter_reduce_(
        0, dst[:, None].expand_as(scores), scores.detach(), "amax", include_self=False
    )
    powers = (scores - largest.index_select(0, dst)).exp()
    weights = dropout(powers / summed(powers, dst, nodes).index_select(0, dst), rate)
    return summed(weights[..., None] * messages, dst, nodes)


def gat(
    src: Tensor, dst: Tensor, rate: float, value: Tensor, src_score: Tensor, dst_score: Tensor
) -> Tensor:
    scores = leaky_relu(src_score.index_select(0, src) + dst_score.index_select(0, dst), 0.2)
    return attended(scores, value.index_select(0, src), dst, len(value), rate)


def gatv2(
    src: Tensor, dst: Tensor, rate: float, at_src: Tensor, at_dst: Tensor, vector: Tensor
) -> Tensor:
    messages = at_src.index_select(0, src)
    scores = (leaky_relu(messages + at_dst.index_select(0, dst), 0.2) * vector).sum(-1)
    return attended(scores, messages, dst, len(at_src), rate)


def dot(src: Tensor, dst: Tensor, rate: float, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = (query.index_select(0, dst) * key.index_select(0, src)).sum(-1) * key.size(2) ** -0.5
    return attended(scores, value.index_select(0, src), dst, len(value), rate)


def biased(src: Tensor, dst: Tensor, _: float, x: Tensor, bias: Tensor) -> Tensor:
    return summed((x.index_select(0, src) + bias).relu(), dst, len(x))


def weighted(src: Tensor, dst: Tensor, _: float, x: Tensor, weight: Tensor) -> Tensor:
    return summed(x.index_select(0, src) * weight, dst, len(x))


# ---- Rows ----


@dataclass(frozen=True)
class Layer:
    title: str
    operation: str
    formula: Callable[..., Tensor]
    tensors: dict[str, str]  # their dimensions: Nodes, Edges, Heads, width D, and all Columns
    options: dict[str, Any]


LAYERS = {
    "gat-attention": Layer(
        "gat_attention",
        "gat_attention",
        gat,
        {"value": "NHD", "src_score": "NH", "dst_score": "NH"},
        {},
    ),
    "gatv2-attention": Layer(
        "gatv2_attention",
        "gatv2_attention",
        gatv2,
        {"at_src": "NHD", "at_dst": "NHD", "vector": "HD"},
        {},
    ),
    "dot-attention": Layer(
        "dot_attention", "dot_attention", dot, dict.fromkeys(["query", "key", "value"], "NHD"), {}
    ),
    "biased-messages": Layer(
        "Sum of relu(x[src] + bias)",
        "gather_scatter",
        biased,
        {"x": "NC", "bias": "EC"},
        {"activation": "relu"},
    ),
    "weighted-messages": Layer(
        "Sum of x[src] * weight", "gather_scatter", weighted, {"x": "NC", "weight": "EC"}, {}
    ),
}


@dataclass(frozen=True)
class Workload:
    nodes: int = 128 * K
    length: int = 4 * M
    heads: int = 4
    width: int = 32
    spread: str = "uniform"
    dtype: torch.dtype = torch.float32
    dropout: float = 0.0


USUAL = Workload()
VARIANTS = {
    "": ("", USUAL),
    "-hubs": (", with hubs", replace(USUAL, spread="hubs")),
    "-bfloat16": (", bfloat16", replace(USUAL, dtype=torch.bfloat16)),
    "-dropout": (", dropout 0.1", replace(USUAL, dropout=0.1)),
    "-narrow": (", 1 x 16", replace(USUAL, heads=1, width=16)),
    "-wide": (", 8 x 100, a quarter of the graph", Workload(32 * K, M, 8, 100)),
    "-sparse": (", 3 edges a node", replace(USUAL, nodes=M, length=3 * M)),
    "-dense": (", 300 edges a node", replace(USUAL, nodes=14_000, length=4_200_000)),
}


def training(inputs: Inputs, layer: Layer, work: Workload) -> Case:
    src, dst = (inputs.ids(work.length, work.nodes, work.spread) for _ in range(2))
    nodes, columns = inputs.count(work.nodes), work.heads * work.width
    sizes = {"N": nodes, "E": len(src), "H": work.heads, "D": work.width, "C": columns}
    tensors = {
        name: torch.randn([sizes[dim] for dim in dims], dtype=work.dtype, device=inputs.device)
        for name, dims in layer.tensors.items()
    }
    if "vector" in tensors:
        tensors["vector"] /= work.width**0.5
    leaves = [tensor.requires_grad_() for tensor in tensors.values()]
    grad = torch.randn_like(leaves[0])
    arguments = {**tensors, "edges": scatterops.Edges(src, dst, nodes), **layer.options}

    def step(forward: Callable[[], Tensor], of: list[Tensor] = leaves) -> tuple[Tensor, ...]:
        out = forward()
        return out.detach(), *torch.autograd.grad(out, of, grad.to(out.dtype))

    ours = partial(getattr(scatterops, layer.operation), **arguments)
    torch.compiler.reset()  # or the compiler would see several shapes, and make them dynamic
    peers = {
        f"PyTorch{suffix}": partial(step, partial(formula, src, dst, work.dropout, *leaves))
        for suffix, formula in compiled(layer.formula, inputs).items()
    }

    def check() -> None:
        wide = [leaf.detach().float().requires_grad_() for leaf in leaves]
        wanted = step(partial(layer.formula, src, dst, 0.0, *wide), wide)
        for got, want in zip(step(ours), wanted, strict=True):
            error = (got - want).norm() / want.norm().clamp(min=1)
            assert error < max(torch.finfo(work.dtype).eps, 1e-3), f"relative error {error}"

    moved = 24 * len(src) + 3 * sum(tensor.nbytes for tensor in (*leaves, grad))
    by_node = nodes * (4 * columns + 24 * work.heads)
    limit = len(src) * max(16 * work.heads, columns // 2) + by_node
    timed = partial(ours, dropout=work.dropout) if work.dropout else ours
    return Case(layer.operation, arguments, peers, moved, limit, partial(step, timed), check)


ROWS = [
    Row(
        name + suffix,
        f"{layer.title}{note}",
        partial(training, layer=layer, work=work),
        wall=True,
        in_manual=suffix in ("", "-hubs"),
        on_cpu=suffix == "",
    )
    for name, layer in LAYERS.items()
    for suffix, (note, work) in VARIANTS.items()
    if "attention" in name or not work.dropout
]
