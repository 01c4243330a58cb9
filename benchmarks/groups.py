"""Rows that build a `Groups`, and that rank entries within their groups."""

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


def keyed(inputs: Inputs, length: int, size: int, order: str) -> Case:
    keys = inputs.ids(length, size) * 0x2545F4914F6CDD1D
    return Case(
        "Groups.from_keys",
        {"keys": keys, "order": order},
        {"unique": partial(keys.unique, return_inverse=True, return_counts=True)},
        keys.nbytes + 12 * len(keys),
        64 * len(keys),
    )


def small_groups(inputs: Inputs) -> Case:
    index, size = inputs.ids(10_556, 2_708), inputs.count(2_708)
    bounds = torch.arange(size + 1, device=inputs.device)
    peers = {"stable sort": lambda: torch.searchsorted(index.sort(stable=True).values, bounds)}
    limit = memory_limit(len(index), size, index[:0])
    return Case("Groups", {"index": index, "size": size}, peers, 20 * len(index), limit)


many_keys = partial(keyed, length=16 * M, size=M)
many = partial(ranks, length=16 * M, size=M)

ROWS = [
    Row("rank", "Rank 16M ids within 1M groups", many, in_manual=True, on_cpu=True),
    Row(
        "rank-no-size",
        "Rank 16M ids within 1M groups, without their number",
        partial(many, sized=False),
    ),
    Row("rank-few-groups", "Rank 16M ids within 64 groups", partial(many, size=64)),
    Row(
        "rank-short",
        "Rank 200,000 ids within 8,000 groups",
        partial(ranks, length=200_000, size=8_000),
    ),
    Row(
        "keys",
        "Group 16M keys of 1M values, in order of appearance",
        partial(many_keys, order="first"),
    ),
    Row(
        "keys-sorted",
        "Group 16M keys of 1M values, in sorted order",
        partial(many_keys, order="sorted"),
        in_manual=True,
    ),
    Row("groups-small", "Build a Groups of 10,556 ids", small_groups, wall=True),
]
