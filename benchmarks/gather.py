"""Rows that copy: lookup and assignment."""

from functools import partial

import torch

from benchmarks.rows import Case, Inputs, K, M, Row, memory_limit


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


ROWS = [
    Row("G1", "gather 4M x 128", partial(lookup, rows=4 * M, width=128), floors=1.1, cpu_speedup=1),
    Row("G2", "gather 16M x 16", partial(lookup, rows=16 * M, width=16), floors=1.35),
    Row(
        "G3",
        "gather 64k x 4096, bfloat16",
        partial(lookup, rows=64 * K, width=4096, dtype=torch.bfloat16),
        speedup=1,
    ),
    Row("G4", "gather 32M x 1", partial(lookup, rows=32 * M, width=1), speedup=1, cpu_speedup=1),
    Row(
        "G5",
        "assign 4M x 128 by a permutation",
        partial(assignment, rows=4 * M, width=128),
        speedup=1.1,
    ),
    Row("T1", "gather 4M x 128 with alpha", partial(lookup, rows=4 * M, width=128, alpha=0.5)),
]
