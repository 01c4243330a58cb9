"""Rows that count samples in bins."""

from functools import partial

import torch
from torch import Tensor

from benchmarks.rows import Case, Inputs, M, Row, memory_limit


def samples(inputs: Inputs, length: int, kind: str) -> Tensor:
    """All but the normal ones lie from -1 to 1. The constant is on an edge."""
    length = inputs.count(length)
    if kind == "sine":
        return torch.arange(length, dtype=torch.float64, device=inputs.device).sin_()
    x = torch.empty(length, device=inputs.device)
    if kind == "normal":
        return x.normal_(0, 0.25)
    if kind == "skewed":
        return x.uniform_().pow_(16)
    return x.fill_(0.5) if kind == "constant" else x.uniform_(-1, 1)


def even(inputs: Inputs, bins: int, kind: str = "uniform", length: int = 256 * M) -> Case:
    x = samples(inputs, length, kind)
    return Case(
        "histogram",
        {"x": x, "bins": bins, "range": (-1, 1)},
        {"histc": partial(x.histc, bins, -1, 1)},
        x.nbytes,
        memory_limit(len(x), bins, x),
    )


def found(inputs: Inputs) -> Case:
    x = samples(inputs, 256 * M, "normal")
    peers = {"histc": partial(x.histc, 256)}
    return Case(
        "histogram", {"x": x, "bins": 256}, peers, 2 * x.nbytes, memory_limit(len(x), 256, x)
    )


def weighted(inputs: Inputs, kind: str) -> Case:
    x, weight = samples(inputs, 64 * M, kind), samples(inputs, 64 * M, "uniform")

    def by_bincount() -> Tensor:
        return ((x + 1) * 128).int().clamp_(max=255).bincount(weight, 256)

    return Case(
        "histogram",
        {"x": x, "bins": 256, "range": (-1, 1), "weight": weight},
        {"bincount": by_bincount},
        x.nbytes + weight.nbytes,
        memory_limit(len(x), 256, weight),
    )


def uneven(inputs: Inputs, kind: str) -> Case:
    x, edges = samples(inputs, 64 * M, kind), torch.linspace(-1, 1, 257, device=inputs.device) ** 3

    def by_bucketize() -> Tensor:
        return torch.bucketize(x, edges, out_int32=True, right=True).bincount(minlength=258)[1:-1]

    arguments, peers = {"x": x, "bins": edges}, {"bucketize, bincount": by_bucketize}
    return Case("histogram", arguments, peers, x.nbytes, memory_limit(len(x), 256, x))


def tokens(inputs: Inputs) -> Case:
    size = 50_257
    ids = Inputs(inputs.device).ids(inputs.count(64 * M), size, "Zipf")
    peers = {"bincount": partial(ids.bincount, minlength=size)}
    limit = memory_limit(len(ids), size, ids[:0])
    return Case("bincount", {"index": ids, "size": size}, peers, ids.nbytes, limit)


ROWS = [
    Row(
        "histogram-float64",
        "128M float64 sines in 20 bins",
        partial(even, bins=20, kind="sine", length=128 * M),
    ),
    Row("histogram", "256M uniform samples in 256 bins", partial(even, bins=256), in_manual=True),
    Row(
        "histogram-constant",
        "256M equal samples in 256 bins",
        partial(even, bins=256, kind="constant"),
    ),
    Row(
        "histogram-normal",
        "256M normal samples in 4,096 bins",
        partial(even, bins=4096, kind="normal"),
    ),
    Row(
        "histogram-many-bins",
        "256M uniform samples in 1M bins",
        partial(even, bins=M),
        in_manual=True,
    ),
    Row(
        "histogram-many-bins-constant",
        "256M equal samples in 1M bins",
        partial(even, bins=M, kind="constant"),
    ),
    Row("bincount", "bincount of 64M Zipf ids among 50,257", tokens, on_cpu=True),
    Row(
        "histogram-weighted",
        "64M uniform samples with weights in 256 bins",
        partial(weighted, kind="uniform"),
    ),
    Row(
        "histogram-weighted-skewed",
        "64M skewed samples with weights in 256 bins",
        partial(weighted, kind="skewed"),
    ),
    Row(
        "histogram-edges",
        "64M uniform samples between 257 given edges",
        partial(uneven, kind="uniform"),
    ),
    Row(
        "histogram-edges-skewed",
        "64M skewed samples between 257 given edges",
        partial(uneven, kind="skewed"),
    ),
    Row("histogram-no-range", "256M normal samples in 256 bins, finding their range", found),
    Row(
        "histogram-large",
        "512M uniform samples in 256 bins",
        partial(even, bins=256, length=512 * M),
        on_cpu=True,
    ),
]
