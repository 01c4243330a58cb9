"""Rows that reduce."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

import scatterops
from benchmarks.rows import Case, Inputs, K, M, Row, csr_matrix, memory_limit, with_backward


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
        adding["scatter_add_, 1-D"] = lambda: src.new_zeros(size).scatter_add_(
            0, index, src.view(-1)
        )
    peers |= {name: reproducibly(add) if deterministic else add for name, add in adding.items()}
    groups = scatterops.Groups(index, size) if planned else None
    if groups is not None:  # the peers may sort beforehand too
        bags = partial(embedding_bag, groups.order, src, groups.offsets[:-1], mode="sum")
        peers["embedding_bag"] = bags
        if src.is_cuda or dtype == torch.float32:
            entries = torch.arange(len(src), device=inputs.device)
            peers["sparse.mm"] = partial(torch.sparse.mm, csr_matrix(groups, entries, src), src)
    return Case(
        "scatter",
        {
            "src": src,
            "index": groups or index,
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

    def without_arg() -> Tensor:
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


def message_rounds(inputs: Inputs) -> Case:
    """Small calls in a row, as a network makes them on a small graph."""
    table, size = inputs.values(1280, 16).requires_grad_(), inputs.count(1280)
    sources, targets = inputs.ids(20 * K, 1280), inputs.ids(20 * K, 1280)
    grad, expanded = torch.randn_like(table), targets[:, None].expand(-1, 16)

    def step(one_round: Callable[[Tensor], Tensor]) -> Tensor:
        x = table
        for _ in range(6):
            x = one_round(x)
        return torch.autograd.grad(x, table, grad)[0]

    def by(ops: ModuleType, x: Tensor) -> Tensor:
        return ops.scatter(ops.gather(x, sources).tanh(), targets, 0, size)

    def plain(x: Tensor) -> Tensor:
        return x.new_zeros(size, 16).scatter_add_(0, expanded, x.index_select(0, sources).tanh())

    def check() -> None:
        # One round, as six would magnify rounding.
        results = [
            torch.autograd.grad(one(table), table, grad) for one in (partial(by, scatterops), plain)
        ]
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)

    peers, moved = {"index_select, scatter_add_": partial(step, plain)}, 48 * expanded.numel() * 4
    ours = partial(step, partial(by, scatterops))
    return Case("scatter", {}, peers, moved, moved, ours, check)


def along_last_dimension(inputs: Inputs) -> Case:
    src, size = torch.randn(8, 32, inputs.count(4 * K), device=inputs.device), inputs.count(256)
    index = inputs.ids(4 * K, 256)
    expanded = index.expand_as(src)
    peers = {
        "scatter_add_": lambda: src.new_zeros(8, 32, size).scatter_add_(2, expanded, src),
        "index_add_": lambda: src.new_zeros(8, 32, size).index_add_(2, index, src),
    }
    arguments = {"src": src, "index": index, "dim": -1, "dim_size": size}
    return Case("scatter", arguments, peers, src.nbytes, memory_limit(len(index), size, src))


@contextmanager
def default_device(device: torch.device) -> Iterator[None]:
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


def with_default_device(inputs: Inputs) -> Case:
    return replace(small(inputs), setting=partial(default_device, inputs.device))


def trained(name: str, workload: str, build: Callable[[Inputs], Case], **options: bool) -> Row:
    build = partial(with_backward, build=build)
    return Row(f"{name}-training", f"{workload}, forward and backward", build, wall=True, **options)


zipf = partial(total, spread="Zipf")
half = partial(zipf, dtype=torch.bfloat16)
scalars = partial(total, length=32 * M, size=M, width=1)
small = partial(total, length=10_556, size=2_708, width=16)
WIDE, SCALARS, SMALL = (
    "Sum 8M rows of 64 into 512k",
    "Sum 32M scalars into 1M",
    "Sum 10,556 rows of 16 into 2,708",
)

ROWS = [
    Row("sum", WIDE, total, in_manual=True),
    trained("sum", WIDE, total, in_manual=True),
    Row("sum-groups", f"{WIDE}, sorted beforehand", partial(total, planned=True), in_manual=True),
    Row("sum-zipf", f"{WIDE}, Zipf ids", zipf),
    trained("sum-zipf", f"{WIDE}, Zipf ids", zipf),
    Row(
        "sum-zipf-reproducible",
        f"{WIDE}, Zipf ids, reproducibly",
        partial(zipf, deterministic=True),
        in_manual=True,
    ),
    Row("sum-zipf-groups", f"{WIDE}, Zipf ids, sorted beforehand", partial(zipf, planned=True)),
    Row("sum-bfloat16", f"{WIDE}, Zipf ids, bfloat16", half),
    Row(
        "sum-bfloat16-groups",
        f"{WIDE}, Zipf ids, bfloat16, sorted beforehand",
        partial(half, planned=True),
    ),
    Row("sum-few-groups", "Sum 8M rows of 64 into 32", partial(total, size=32)),
    Row("sum-offsets", f"{WIDE}, by offsets", partial(total_by_offsets, spread="uniform")),
    Row(
        "sum-offsets-zipf",
        f"{WIDE}, by offsets of Zipf sizes",
        partial(total_by_offsets, spread="Zipf"),
    ),
    Row(
        "sum-128",
        "Sum 1M rows of 128 into 50,000",
        partial(total, length=M, size=50_000, width=128),
    ),
    Row(
        "sum-4096",
        "Sum 64k rows of 4,096 bfloat16 into 50,257, Zipf ids",
        partial(half, length=64 * K, size=50_257, width=4096),
    ),
    Row("max", "Max with its arg of 8M rows of 64 into 512k", maximum, in_manual=True),
    trained("max", "Max of 8M rows of 64 into 512k", maximum),
    Row("sum-4", "Sum 16M rows of 4 into 1M", partial(total, length=16 * M, size=M, width=4)),
    Row("sum-scalars", SCALARS, scalars, in_manual=True, on_cpu=True),
    Row(
        "sum-scalars-reproducible",
        f"{SCALARS}, reproducibly",
        partial(scalars, deterministic=True),
        in_manual=True,
    ),
    Row(
        "sum-scalars-zipf-reproducible",
        f"{SCALARS}, Zipf ids, reproducibly",
        partial(scalars, spread="Zipf", deterministic=True),
    ),
    Row(
        "sum-scalars-zipf", f"{SCALARS}, Zipf ids", partial(scalars, spread="Zipf"), in_manual=True
    ),
    trained("sum-scalars-zipf", f"{SCALARS}, Zipf ids", partial(scalars, spread="Zipf")),
    Row("sum-8", "Sum 8M rows of 8 into 512k", partial(total, width=8)),
    Row("sum-8-zipf", "Sum 8M rows of 8 into 512k, Zipf ids", partial(zipf, width=8)),
    Row("sum-16", "Sum 8M rows of 16 into 512k", partial(total, width=16)),
    Row("sum-16-zipf", "Sum 8M rows of 16 into 512k, Zipf ids", partial(zipf, width=16)),
    Row("sum-small", SMALL, small, wall=True),
    trained("sum-small", SMALL, small, in_manual=True),
    Row(
        "sum-small-reproducible",
        f"{SMALL}, reproducibly",
        partial(small, deterministic=True),
        wall=True,
    ),
    Row("sum-small-groups", f"{SMALL}, sorted beforehand", partial(small, planned=True), wall=True),
    Row(
        "sum-small-default-device",
        f"{SMALL}, after set_default_device",
        with_default_device,
        wall=True,
    ),
    trained(
        "sum-last-dimension", "Sum along the last dimension of [8, 32, 4k]", along_last_dimension
    ),
    Row(
        "message-rounds",
        "Six rounds of gather, tanh and sum of 20k rows of 16, forward and backward",
        message_rounds,
        wall=True,
    ),
    Row(
        "sum-large",
        "Sum 16M rows of 64 into 1M",
        partial(total, length=16 * M, size=M),
        on_cpu=True,
    ),
    Row(
        "max-large",
        "Max with its arg of 16M rows of 64 into 1M",
        partial(maximum, length=16 * M, size=M),
        on_cpu=True,
    ),
    Row("update", "Update 1M rows of a table of 8M x 128", partial(table_update, spread="uniform")),
    Row(
        "update-zipf",
        "Update 1M rows of a table of 8M x 128, Zipf ids",
        partial(table_update, spread="Zipf"),
    ),
]
