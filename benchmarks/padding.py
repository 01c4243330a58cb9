"""Rows that pad groups to one capacity."""

from functools import partial

import torch
from torch import Tensor

import scatterops
from benchmarks.groups import rank_by_sorting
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


narrow = partial(padding, length=4 * M, width=4, spread="uniform")
wide = partial(padding, length=256 * K, width=128, spread="uniform")
dynamic = partial(dynamic_voxels, length=4 * M)

NARROW, WIDE = "4M rows of 4 into 256k groups of 32", "256k rows of 128 into 16k groups of 32"
DYNAMIC = "points_to_voxels of 4M points into 256k voxels"

ROWS = [
    Row("pad", f"Pad {NARROW}", narrow, in_manual=True),
    Row("pad-zipf", f"Pad {NARROW}, Zipf ids", partial(narrow, spread="Zipf")),
    Row("pad-wide", f"Pad {WIDE}", wide),
    Row("pad-wide-zipf", f"Pad {WIDE}, Zipf ids", partial(wide, spread="Zipf")),
    Row("unpad", f"Undo the padding of {NARROW}", partial(narrow, inverse=True)),
    Row(
        "unpad-zipf",
        f"Undo the padding of {NARROW}, Zipf ids",
        partial(narrow, spread="Zipf", inverse=True),
    ),
    Row("points-to-voxels", DYNAMIC, partial(dynamic, skewed=False)),
    Row(
        "points-to-voxels-skewed",
        f"{DYNAMIC}, a quarter of them in 4k",
        partial(dynamic, skewed=True),
    ),
]
