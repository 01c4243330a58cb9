"""Rows that copy: lookup and assignment."""

from functools import partial

import torch

from benchmarks.rows import Case, Inputs, K, M, Row, memory_limit, with_backward


def lookup(
    inputs: Inputs, rows: int, width: int, dtype: torch.dtype = torch.float32, alpha: float = 1
) -> Case:
    src, index = inputs.values(rows, width, dtype), inputs.ids(rows, rows)
    spread = index[:, None].expand_as(src)
    peers = {
        "index_select": lambda: src.index_select(0, index),
        "indexing": lambda: src[index],
        "gather": lambda: src.gather(0, spread),
    }
    if alpha != 1:
        peers = {f"{name}, mul_": lambda get=get: get().mul_(alpha) for name, get in peers.items()}
    return Case(
        "gather",
        {"src": src, "index": index, "alpha": alpha},
        peers,
        2 * src.nbytes + index.nbytes,
        memory_limit(len(index), len(src), src),
    )


def assignment(inputs: Inputs, rows: int, width: int) -> Case:
    src, index = inputs.values(rows, width), inputs.ids(rows, rows, "permutation")
    out = torch.zeros_like(src)
    return Case(
        "scatter_",
        {"out": out, "src": src, "index": index, "reduce": "assign"},
        {
            "index_copy_": lambda: out.index_copy_(0, index, src),
            "index_put_": lambda: out.index_put_((index,), src),
        },
        2 * src.nbytes + index.nbytes,
        memory_limit(len(index), len(out), src),
    )


def small(inputs: Inputs) -> Case:
    """The forward pass of a table that requires a gradient."""
    src, index = inputs.values(2_708, 16).requires_grad_(), inputs.ids(10_556, 2_708)
    peers = {"index_select": partial(src.index_select, 0, index)}
    moved = 2 * len(index) * src[0].nbytes
    return Case("gather", {"src": src, "index": index}, peers, moved, src.nbytes)


wide = partial(lookup, rows=4 * M, width=128)

ROWS = [
    Row("gather", "Gather 4M rows of 128", wide, in_manual=True, on_cpu=True),
    Row(
        "gather-training",
        "Gather 4M rows of 128, forward and backward",
        partial(with_backward, build=wide),
        wall=True,
    ),
    Row("gather-narrow", "Gather 16M rows of 16", partial(lookup, rows=16 * M, width=16)),
    Row(
        "gather-bfloat16",
        "Gather 64k rows of 4,096 bfloat16",
        partial(lookup, rows=64 * K, width=4096, dtype=torch.bfloat16),
    ),
    Row(
        "gather-scalars",
        "Gather 32M scalars",
        partial(lookup, rows=32 * M, width=1),
        on_cpu=True,
    ),
    Row(
        "assign",
        "Assign 4M rows of 128 by a permutation",
        partial(assignment, rows=4 * M, width=128),
    ),
    Row("gather-scaled", "Gather 4M rows of 128, times alpha", partial(wide, alpha=0.5)),
    Row("gather-small", "Gather 10,556 rows of 16, recording the gradient", small, wall=True),
]
