"""Rows that number keys, and that pad groups to one capacity."""

from functools import partial

import torch
from torch import Tensor

import scatterops
from benchmarks.rank import rank_by_sorting
from benchmarks.rows import Case, Inputs, K, M, Row, memory_limit


def number_by_sorting(keys: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `rank_by_sorting` for keys, numbered by first appearance; and their first entries."""
    keys, order = keys.sort(stable=True)
    _, runs, counts = keys.unique_consecutive(return_inverse=True, return_counts=True)
    starts, places = counts.cumsum(0) - counts, torch.arange(len(keys), device=keys.device)
    firsts, by_first = order[starts].sort()
    numbers = torch.empty_like(by_first).scatter_(0, by_first, places[: len(firsts)])
    return order, numbers[runs], places - starts[runs], firsts


def pad_by_sorting(
    src: Tensor, order: Tensor, ids: Tensor, ranks: Tensor, size: int, capacity: int
) -> tuple[Tensor, Tensor]:
    kept = ((ranks < capacity) & (ids < size)).nonzero()[:, 0]
    ids = ids[kept]
    padded = src.new_zeros(size, capacity, src.size(1))
    padded[ids, ranks[kept]] = src[order[kept]]
    return padded, ids.new_zeros(size).index_add_(0, ids, torch.ones_like(ids))


def padding(inputs: Inputs, length: int, width: int, spread: str, inverse: bool = False) -> Case:
    """Groups of 16 entries on average, in 32 slots."""
    src, index = inputs.values(length, width), inputs.ids(length, length // 16, spread)
    size, capacity = inputs.count(length // 16), 32
    padded, _ = scatterops.to_padded(src, index, size, capacity)

    def pad() -> tuple[Tensor, Tensor]:
        return pad_by_sorting(src, *rank_by_sorting(index, size), size, capacity)

    def unpad() -> Tensor:
        order, ids, ranks = rank_by_sorting(index, size)
        kept = (ranks < capacity).nonzero()[:, 0]
        rows = torch.zeros_like(src)
        rows[order[kept]] = padded[ids[kept], ranks[kept]]
        return rows

    arguments = {"padded": padded} if inverse else {"src": src, "size": size, "capacity": capacity}
    return Case(
        "from_padded" if inverse else "to_padded",
        {**arguments, "index": index},
        {"stable sort": unpad if inverse else pad},
        index.nbytes + src.nbytes + (src if inverse else padded).nbytes,
        memory_limit(len(index), size, src) + 4 * size * capacity,
    )


def dynamic_voxels(inputs: Inputs, length: int, skewed: bool) -> Case:
    """The skew is bounded, as every voxel is padded to the fullest."""
    points, keys = inputs.values(length, 4), inputs.ids(length, length // 16)
    if skewed:  # a quarter of the points go to a sixty-fourth of the voxels
        keys[::4] &= ~63
    coords = torch.stack([keys >> 12, keys >> 6 & 63, keys & 63], 1).int()

    def by_sorting() -> tuple[Tensor, ...]:
        inside = (coords >= 0).all(1).nonzero()[:, 0]
        cells = coords[inside].long()
        keys = cells[:, 0] << 42 | cells[:, 1] << 21 | cells[:, 2]
        order, ids, ranks, firsts = number_by_sorting(keys)
        shape = len(firsts), int(ranks.max()) + 1
        return *pad_by_sorting(points, inside[order], ids, ranks, *shape), cells[firsts]

    voxels, _, counts = scatterops.points_to_voxels(points, coords)
    return Case(
        "points_to_voxels",
        {"points": points, "coords": coords},
        {"stable sort": by_sorting},
        points.nbytes + coords.nbytes + voxels.nbytes,
        64 * len(points) + 8 * len(counts) + voxels.numel() + points.nbytes // 10,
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


narrow = partial(padding, length=4 * M, width=4, spread="uniform")
wide = partial(padding, length=256 * K, width=128, spread="uniform")
dynamic = partial(dynamic_voxels, length=4 * M)
many_keys = partial(keyed, length=16 * M, size=M)

ROWS = [
    Row("P1", "to_padded 4M x 4 into 256k x 32", narrow, speedup=1),
    Row("P1z", "P1 with Zipf ids", partial(narrow, spread="Zipf"), speedup=1),
    Row("P2", "to_padded 256k x 128 into 16k x 32", wide, speedup=1),
    Row("P2z", "P2 with Zipf ids", partial(wide, spread="Zipf"), speedup=1),
    Row("P3", "from_padded, P1's shapes", partial(narrow, inverse=True), speedup=1),
    Row("P3z", "P3 with Zipf ids", partial(narrow, spread="Zipf", inverse=True), speedup=1),
    Row("P4", "points_to_voxels 4M x 4 into 256k", partial(dynamic, skewed=False), speedup=1),
    Row(
        "P4z",
        "P4 with a quarter of the points in 4k voxels",
        partial(dynamic, skewed=True),
        speedup=1,
    ),
    Row("K1", "from_keys, 16M keys of 1M, first order", partial(many_keys, order="first")),
    Row("K2", "K1 in sorted order", partial(many_keys, order="sorted")),
]
