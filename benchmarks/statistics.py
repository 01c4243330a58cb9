"""Rows that take a softmax, logsumexp or standard deviation by group."""

from functools import partial

import torch
from torch import Tensor
from torch_geometric.utils import scatter, softmax

import scatterops
from benchmarks.rows import Case, Inputs, K, M, Row, compiled, memory_limit, with_backward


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
    ways = compiled(PLAIN[kind], inputs)
    return Case(
        f"scatter_{kind}",
        {"src": src, "index": index, "dim_size": size},
        {f"PyG{suffix}": partial(way, src, index, size) for suffix, way in ways.items()},
        index.nbytes + src.nbytes * (2 if kind == "softmax" else 1),
        memory_limit(len(index), size, src),
    )


def small_softmax(inputs: Inputs) -> Case:
    src, index, size = inputs.values(10_556, 16), inputs.ids(10_556, 2_708), inputs.count(2_708)
    ways = compiled(PLAIN["softmax"], inputs)
    return Case(
        "scatter_softmax",
        {"src": src, "index": scatterops.Groups(index, size)},
        {f"PyG{suffix}": partial(way, src, index, size) for suffix, way in ways.items()},
        2 * src.nbytes,
        memory_limit(len(index), size, src) + 8 * size * 16,
    )


SHAPE = "of 8M rows of 8 in 512k groups"
large_softmax = partial(statistic, kind="softmax")

ROWS = [
    Row("softmax", f"Softmax {SHAPE}", large_softmax, in_manual=True, on_cpu=True),
    Row(
        "softmax-training",
        f"Softmax {SHAPE}, forward and backward",
        partial(with_backward, build=large_softmax),
        wall=True,
    ),
    Row(
        "softmax-small", "Softmax of 10,556 rows of 16, sorted beforehand", small_softmax, wall=True
    ),
    Row("logsumexp", f"Logsumexp {SHAPE}", partial(statistic, kind="logsumexp")),
    Row(
        "logsumexp-zipf",
        f"Logsumexp {SHAPE}, Zipf ids",
        partial(statistic, kind="logsumexp", spread="Zipf"),
    ),
    Row("std", f"Standard deviation {SHAPE}", partial(statistic, kind="std")),
    Row(
        "std-zipf",
        f"Standard deviation {SHAPE}, Zipf ids",
        partial(statistic, kind="std", spread="Zipf"),
    ),
]
