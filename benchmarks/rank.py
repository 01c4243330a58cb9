"""Rows that rank entries within their groups."""

from functools import partial

import torch
from torch import Tensor

from benchmarks.rows import Case, Inputs, M, Row, memory_limit


def rank_by_sorting(index: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The order that sorts an index, and the id and rank at each sorted place."""
    ids, order = index.sort(stable=True)
    starts = torch.searchsorted(ids, torch.arange(size, device=ids.device))
    return order, ids, torch.arange(len(ids), device=ids.device) - starts[ids]


def ranks(inputs: Inputs, length: int, size: int, sized: bool = True) -> Case:
    index, size = inputs.ids(length, size), inputs.count(size)

    def by_sorting() -> Tensor:
        order, _, sorted_ranks = rank_by_sorting(index, size)
        return torch.empty_like(order).scatter_(0, order, sorted_ranks)

    return Case(
        "group_rank",
        {"index": index, "size": size if sized else None},
        {"stable sort": by_sorting},
        2 * index.nbytes,
        memory_limit(len(index), size if sized else 0, index[:0]),
    )


many = partial(ranks, length=16 * M, size=M)

ROWS = [
    Row("R1", "rank 16M ids of 1M", many, speedup=2.2, cpu_speedup=1),
    Row("R1u", "R1 without size", partial(many, sized=False)),
    Row("R2", "rank 16M ids of 64", partial(many, size=64), speedup=10),
    Row("R3", "rank 200,000 ids of 8,000", partial(ranks, length=200_000, size=8_000), speedup=2),
]
