"""Rows that reduce."""

from collections.abc import Callable
from functools import partial

import torch

import scatterops
from benchmarks.rows import Case, Inputs, K, M, Row, memory_limit


def reproducibly(function: Callable[[], object]) -> Callable[[], object]:
    def run() -> object:
        # Not the public switch, which also sets the compiler's and would slow a small call.
        torch._C._set_deterministic_algorithms(True)
        try:
            return function()
        finally:
            torch._C._set_deterministic_algorithms(False)

    return run


def total(
    inputs: Inputs,
    length: int = 8 * M,
    size: int = 512 * K,
    width: int = 64,
    spread: str = "uniform",
    dtype: torch.dtype = torch.float32,
    planned: bool = False,
    deterministic: bool | None = None,
) -> Case:
    src, index = inputs.values(length, width, dtype), inputs.ids(length, size, spread)
    size, expanded = inputs.count(size), index[:, None].expand_as(src)
    sorting = partial(torch.ops.aten.embedding_dense_backward, src, index, size, -1, False)
    peers = {"embedding_dense_backward": sorting}
    adding = {
        "scatter_add_": lambda: src.new_zeros(size, width).scatter_add_(0, expanded, src),
        "index_add_": lambda: src.new_zeros(size, width).index_add_(0, index, src),
    }
    if width == 1:
        flat = src.flatten()
        adding["scatter_add_, 1-D"] = lambda: flat.new_zeros(size).scatter_add_(0, index, flat)
    peers |= {name: reproducibly(add) if deterministic else add for name, add in adding.items()}
    return Case(
        "scatter",
        {
            "src": src,
            "index": scatterops.Groups(index, size) if planned else index,
            "dim_size": size,
            "deterministic": deterministic,
        },
        peers,
        src.nbytes + index.nbytes + size * src[0].nbytes,
        memory_limit(len(index), size, src),
    )


def total_by_offsets(inputs: Inputs, spread: str) -> Case:
    src, size = inputs.values(8 * M, 64), inputs.count(512 * K)
    offsets = scatterops.Groups(inputs.ids(8 * M, 512 * K, spread), size).offsets
    groups = partial(scatterops.Groups.from_offsets, offsets, len(src))
    return Case(
        "scatter",
        {"src": src, "index": groups()},
        {"segment_reduce": partial(torch.segment_reduce, src, "sum", offsets=offsets, unsafe=True)},
        src.nbytes + offsets.nbytes + size * src[0].nbytes,
        memory_limit(len(src), size, src),
        ours=lambda: scatterops.scatter(src, groups()),
    )


def maximum(inputs: Inputs, length: int = 8 * M, size: int = 512 * K) -> Case:
    src, index, size = inputs.values(length, 64), inputs.ids(length, size), inputs.count(size)
    expanded = index[:, None].expand_as(src)

    def without_arg() -> torch.Tensor:
        return src.new_zeros(size, 64).scatter_reduce_(0, expanded, src, "amax", include_self=False)

    return Case(
        "scatter_max",
        {"src": src, "index": index, "dim_size": size},
        {"scatter_reduce_, no arg": without_arg},
        src.nbytes + index.nbytes + size * 64 * (4 + 8),
        memory_limit(len(index), size, src),
    )


def table_update(inputs: Inputs, spread: str) -> Case:
    table, grad = inputs.values(8 * M, 128), inputs.values(M, 128)
    index = inputs.ids(M, 8 * M, spread)
    return Case(
        "scatter_",
        {"out": table, "src": grad, "index": index, "alpha": -0.01},
        {"index_add_": lambda: table.index_add_(0, index, grad, alpha=-0.01)},
        grad.nbytes + index.nbytes + 2 * len(index.unique()) * grad[0].nbytes,
        memory_limit(len(index), 0, grad),
    )


zipf = partial(total, spread="Zipf")
half = partial(zipf, dtype=torch.bfloat16)
scalars = partial(total, length=32 * M, size=M, width=1)
small = partial(total, length=10_556, size=2_708, width=16)

ROWS = [
    Row("S1", "sum 8M to 512k x 64", total, speedup=1.9),
    Row("S1p", "S1, planned", partial(total, planned=True), floors=1.2),
    Row("S2", "S1 with Zipf ids", zipf, speedup=3.3),
    Row("S2d", "S2, deterministic", partial(zipf, deterministic=True), speedup=7),
    Row("S2p", "S2, planned", partial(zipf, planned=True), floors=1.2),
    Row("S3", "S2 in bfloat16", half, speedup=7),
    Row("S3p", "S3, planned", partial(half, planned=True), floors=1.35),
    Row("S4", "sum 8M to 32 x 64", partial(total, size=32), speedup=3),
    Row("S5", "S1's groups by offsets", partial(total_by_offsets, spread="uniform"), speedup=1),
    Row("S5z", "S2's groups by offsets", partial(total_by_offsets, spread="Zipf"), floors=1.15),
    Row(
        "S6",
        "sum 1M to 50,000 x 128",
        partial(total, length=M, size=50_000, width=128),
        speedup=1.5,
    ),
    Row(
        "S7",
        "sum 64k to 50,257 x 4096, bfloat16, Zipf",
        partial(half, length=64 * K, size=50_257, width=4096),
        speedup=2,
    ),
    Row("S8", "max with arg, S1's input", maximum, speedup=2.7),
    Row("S9", "sum 16M to 1M x 4", partial(total, length=16 * M, size=M, width=4), speedup=1.1),
    Row("S10", "sum 32M to 1M x 1", scalars, speedup=1, cpu_speedup=1),
    Row("S10d", "S10, deterministic", partial(scalars, deterministic=True), speedup=5),
    Row("S11", "S10 with Zipf ids", partial(scalars, spread="Zipf"), speedup=8),
    Row("S12", "sum 8M to 512k x 8", partial(total, width=8), speedup=1),
    Row("S12z", "S12 with Zipf ids", partial(zipf, width=8), speedup=3),
    Row("S13", "sum 8M to 512k x 16", partial(total, width=16), speedup=1),
    Row("S13z", "S13 with Zipf ids", partial(zipf, width=16), speedup=2.5),
    Row("S14", "sum 10,556 to 2,708 x 16, wall time", small, speedup=1, wall=True),
    Row("S14d", "S14, deterministic", partial(small, deterministic=True), speedup=4, wall=True),
    Row("C1", "sum 16M to 1M x 64", partial(total, length=16 * M, size=M), cpu_speedup=1.5),
    Row("C2", "max with arg, C1's input", partial(maximum, length=16 * M, size=M), cpu_speedup=1.5),
    Row("T2", "update 1M rows of a table of 8M x 128", partial(table_update, spread="uniform")),
    Row("T2z", "T2 with Zipf ids", partial(table_update, spread="Zipf")),
]
