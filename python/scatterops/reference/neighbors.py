"""Neighbor search and farthest points, by brute force.

Squared distances are added axis by axis, in float32 unless the points are float64, as the rounding
decides ties. Those between periodic images are in float64.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .groups import Grouped, Groups, ids_and_size

Batch = Tensor | Grouped | None
_BLOCK = 1 << 22  # distances that are held at once


class Neighbors(NamedTuple):
    src: Tensor
    dst: Tensor
    shifts: Tensor | None


def _clouds(points: Tensor, batch: Batch) -> tuple[Tensor, int]:
    """Each point's cloud, or -1 if it is not finite; and the number of clouds."""
    ids, size = torch.zeros(len(points), dtype=torch.int64, device=points.device), 1
    if batch is not None:
        ids, size = ids_and_size(batch, None)
        last = ids.where(ids >= 0, size)
        if isinstance(batch, Tensor) and (last.diff() < 0).any():
            raise IndexError("the batch is not sorted, with any -1 last")
    return ids.where(points.isfinite().all(1), -1), size


def _squares(points: Tensor, queries: Tensor) -> Tensor:
    """[queries, points]"""
    dtype = torch.promote_types(torch.promote_types(points.dtype, queries.dtype), torch.float32)
    total = points.new_zeros((len(queries), len(points)), dtype=dtype)
    for ours, theirs in zip(points.to(dtype).t(), queries.to(dtype).t(), strict=True):
        total = total + (ours - theirs[:, None]).square()
    return total


def _periodic_pairs(
    points: Tensor, queries: Tensor, radius: float, cell: Tensor, pbc: Tensor
) -> tuple[Tensor, ...]:
    """The point, query, squared distance and shift of each pair in one cloud."""
    vectors = cell.double().where(pbc[:, None], 0)
    inverse = vectors.pinverse().where(pbc, 0)
    reach = (radius * inverse.norm(dim=0) + 1).ceil().where(pbc, 0).tolist()
    images = torch.cartesian_prod(*[torch.arange(-one, one + 1) for one in reach]).to(vectors)
    points, queries = points.double(), queries.double()
    parts = []
    for at, query in enumerate(queries):
        shifts = ((query - points) @ inverse).round()[:, None] + images
        squares = (points[:, None] + shifts @ vectors - query).square().sum(2)
        src, image = (squares < radius * radius).nonzero().t()
        parts.append((src, torch.full_like(src, at), squares[src, image], shifts[src, image].int()))
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def _open_pairs(points: Tensor, queries: Tensor, radius: float, most: int) -> tuple[Tensor, ...]:
    """As `_periodic_pairs`. Only those as near as each query's `most` nearest are needed."""
    parts, step = [], max(_BLOCK // len(points), 1)
    for first in range(0, len(queries), step):
        squares = _squares(points, queries[first : first + step]).double()
        is_pair = squares <= squares.kthvalue(min(most, len(points)), 1, keepdim=True).values
        if radius < math.inf:
            is_pair &= squares < radius * radius
        dst, src = is_pair.nonzero().t()
        parts.append((src, dst + first, squares[dst, src], src.new_zeros(len(src), 3).int()))
    return tuple(map(torch.cat, zip(*parts, strict=True)))


@torch.no_grad()
def radius_search(
    points: Tensor,
    radius: float | Tensor,
    queries: Tensor | None = None,
    *,
    batch: Batch = None,
    query_batch: Batch = None,
    max_neighbors: int | None = None,
    cell: Tensor | None = None,
    pbc: Any = True,
    capacity: int | None = None,
) -> Neighbors:
    """Without `max_neighbors`, each query's points come by rising number."""
    radius, skips_self = float(radius), queries is None
    queries, query_batch = (points, batch) if queries is None else (queries, query_batch)
    clouds, query_clouds = _clouds(points, batch)[0], _clouds(queries, query_batch)[0]
    flags = torch.as_tensor(pbc, device=points.device).bool()
    flags = flags.expand(3) if flags.dim() == 0 else flags
    none = clouds[:0]
    parts = [(none, none, none.double(), none.new_zeros(0, 3).int())]
    for cloud in set(clouds.tolist()) & set(query_clouds.tolist()) - {-1}:
        own, asking = (clouds == cloud).nonzero()[:, 0], (query_clouds == cloud).nonzero()[:, 0]
        if cell is None:
            most = len(own) if max_neighbors is None else max_neighbors + 1
            src, dst, *rest = _open_pairs(points[own], queries[asking], radius, most)
        else:
            cells, axes = cell.reshape(-1, 3, 3), flags.reshape(-1, 3)
            lattice = cells[cloud * (len(cells) > 1)], axes[cloud * (len(axes) > 1)]
            src, dst, *rest = _periodic_pairs(points[own], queries[asking], radius, *lattice)
        parts.append((own[src], asking[dst], *rest))  # type: ignore[arg-type]
    src, dst, squares, shifts = map(torch.cat, zip(*parts, strict=True))

    kept = ((src != dst) | shifts.any(1) | (not skips_self)).nonzero()[:, 0]
    for key in (dst,) if max_neighbors is None else (squares, dst):
        kept = kept[key[kept].argsort(stable=True)]
    if max_neighbors is not None:
        kept = kept[Groups(dst[kept], len(queries)).rank < min(max_neighbors, len(kept))]
    spare = 0 if capacity is None else capacity - len(kept)
    if spare < 0:
        raise IndexError(f"there are {len(kept)} pairs, but capacity is {capacity}")
    src, dst = (torch.cat([end[kept], end.new_full((spare,), -1)]) for end in (src, dst))
    shifts = torch.cat([shifts[kept], shifts.new_zeros(spare, 3)])
    return Neighbors(src, dst, None if cell is None else shifts)


def knn_search(
    points: Tensor,
    k: int,
    queries: Tensor | None = None,
    *,
    batch: Batch = None,
    query_batch: Batch = None,
    capacity: int | None = None,
) -> Neighbors:
    return radius_search(
        points,
        math.inf,
        queries,
        batch=batch,
        query_batch=query_batch,
        max_neighbors=k,
        capacity=capacity,
    )


@torch.no_grad()
def farthest_points(
    points: Tensor, count: int, *, batch: Batch = None, start: Tensor | None = None
) -> Tensor:
    clouds, size = _clouds(points, batch)
    out = clouds.new_full((size, count), -1)
    for cloud in range(size):
        own = (clouds == cloud).nonzero()[:, 0]
        members, squares = points[own], torch.full_like(own, math.inf, dtype=torch.float64)
        for step in range(min(count, len(own))):
            is_start = step == 0 and start is not None
            scores = (own == start[cloud]).double() if is_start else squares  # type: ignore[index]
            chosen = scores.argmax()  # the first of equals
            out[cloud, step] = own[chosen]
            squares = squares.minimum(_squares(members, members[chosen][None])[0])
            squares[chosen] = -1
    return out
