"""Rows that pass messages, and that take a softmax or its kin by group."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric.utils import scatter, softmax

import scatterops
from benchmarks.rows import Case, Inputs, K, M, Row, memory_limit

CHECKED_ELEMENTS = 1 << 29  # the reference makes a row for each edge


def messages(inputs: Inputs, length: int, nodes: int, width: int, spread: str = "uniform") -> Case:
    x, src, dst = (
        inputs.values(nodes, width),
        inputs.ids(length, nodes),
        inputs.ids(length, nodes, spread),
    )
    edges = scatterops.Edges(src, dst, len(x))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that sparse tensors are in beta
        parts = edges.dst.offsets.int(), src[edges.dst.order].int(), x.new_ones(len(src))
        matrix = torch.sparse_csr_tensor(*parts, edges.size)

    def check() -> None:
        torch.testing.assert_close(
            scatterops.gather_scatter(x, edges), matrix @ x, atol=0.05, rtol=1e-4
        )

    return Case(
        "gather_scatter",
        {"x": x, "edges": edges},
        {"sparse.mm": partial(torch.sparse.mm, matrix, x)},
        8 * len(src) + 2 * x.nbytes,
        memory_limit(len(src), len(x), x),
        check=check if len(src) * width > CHECKED_ELEMENTS else None,
    )


def plain_logsumexp(src: Tensor, index: Tensor, size: int) -> Tensor:
    top = scatter(src, index, 0, size, "max")
    return scatter((src - top.index_select(0, index)).exp(), index, 0, size).log() + top


def plain_std(src: Tensor, index: Tensor, size: int) -> Tensor:
    counts = scatter(torch.ones_like(src[:, :1]), index, 0, size)
    centred = src - (scatter(src, index, 0, size) / counts).index_select(0, index)
    return (scatter(centred.square(), index, 0, size) / (counts - 1).clamp(min=1)).sqrt()


PLAIN = {
    "softmax": lambda src, index, size: softmax(src, index, num_nodes=size),
    "logsumexp": plain_logsumexp,
    "std": plain_std,
}


def statistic(inputs: Inputs, kind: str, spread: str = "uniform") -> Case:
    src, index, size = (
        inputs.values(8 * M, 8),
        inputs.ids(8 * M, 512 * K, spread),
        inputs.count(512 * K),
    )
    return Case(
        f"scatter_{kind}",
        {"src": src, "index": index, "dim_size": size},
        {"PyG": partial(PLAIN[kind], src, index, size)},
        index.nbytes + src.nbytes * (2 if kind == "softmax" else 1),
        memory_limit(len(index), size, src),
    )


def softmax_step(inputs: Inputs) -> Case:
    """Forward and backward."""
    case = statistic(inputs, "softmax")
    src, index, size = case.arguments.values()
    grad = torch.randn_like(src.requires_grad_())

    def step(function: Any) -> Tensor:
        return torch.autograd.grad(function(src, index, size), src, grad)[0]

    ours, peer = (
        partial(step, lambda *given: scatterops.scatter_softmax(*given[:2], 0, size)),
        partial(step, PLAIN["softmax"]),
    )
    return Case(
        case.operation,
        case.arguments,
        {"PyG": peer},
        2 * index.nbytes + 5 * src.nbytes,
        case.memory_limit + src.nbytes,
        ours,
        lambda: torch.testing.assert_close(ours(), peer()),
    )


graph = partial(messages, length=16 * M, nodes=512 * K, width=64)

ROWS = [
    Row("F1", "gather_scatter 16M edges, 512k x 64, planned", graph, speedup=1.25, cpu_speedup=1),
    Row("F2", "F1 with Zipf targets", partial(graph, spread="Zipf"), speedup=1.5),
    Row(
        "F3",
        "60M edges, 2,449,029 x 100, planned",
        partial(messages, length=60 * M, nodes=2_449_029, width=100),
        speedup=1.05,
    ),
    Row(
        "F4",
        "softmax 8M to 512k x 8",
        partial(statistic, kind="softmax"),
        speedup=10,
        cpu_speedup=1,
    ),
    Row("F4b", "F4, forward and backward", softmax_step),
    Row("F5", "logsumexp, F4's shapes", partial(statistic, kind="logsumexp"), speedup=1),
    Row("F5z", "F5 with Zipf ids", partial(statistic, kind="logsumexp", spread="Zipf"), speedup=1),
    Row("F6", "std, F4's shapes", partial(statistic, kind="std"), speedup=1),
    Row("F6z", "F6 with Zipf ids", partial(statistic, kind="std", spread="Zipf"), speedup=1),
]
