"""Neighbor search by a matrix of all distances, and farthest points by a loop.

The torch_cluster drop-in scripts the functions of the first section.
"""

import math
from typing import Any

import torch
from torch import Tensor

from scatterops._portable import core

# mypy: disable-error-code="attr-defined"


def finite_clouds(points: Tensor, ids: Tensor) -> Tensor:
    """Each point's cloud, or -1 if the point is not finite."""
    return ids.masked_fill((points - points).sum(1).isnan(), -1)


def _stable_order(keys: Tensor) -> Tensor:
    """Of each row. The ONNX exporters have no stable sort, so a second sort orders the ties."""
    values, order = keys.sort(1)
    previous = torch.cat([values[:, :1], values[:, :-1]], 1)
    ranks = (values != previous).long().cumsum(1)
    return order.gather(1, (ranks * keys.size(1) + order).sort(1)[1])


def neighbor_table(
    points: Tensor,
    clouds: Tensor,
    queries: Tensor,
    query_clouds: Tensor,
    skipped: Tensor,
    radius: float,
    max_neighbors: int | None,
    keeps_lowest: bool,
) -> Tensor:
    """A row for each query, of its points and then -1. It leaves out the point `skipped`."""
    differences = core.widened(points).unsqueeze(0) - core.widened(queries).unsqueeze(1)
    squares, numbers = (differences * differences).sum(2), core.positions(clouds).unsqueeze(0)
    is_pair = (query_clouds.unsqueeze(1) == clouds) & (clouds >= 0)
    is_pair = is_pair & (numbers != skipped.unsqueeze(1))
    if radius < math.inf:
        is_pair = is_pair & (squares < radius * radius)
    table = numbers.expand_as(is_pair).masked_fill(~is_pair, -1)
    if max_neighbors is None:
        return table
    keys = torch.zeros_like(squares) if keeps_lowest else squares.nan_to_num()
    return table.gather(1, _stable_order(keys.masked_fill(~is_pair, math.inf))[:, :max_neighbors])


def pairs_in(table: Tensor) -> Tensor:
    """The points and the queries of a `neighbor_table`, as [2, E]."""
    found = (table >= 0).nonzero()
    dst = found[:, 0]
    return torch.stack([table.flatten().index_select(0, dst * table.size(1) + found[:, 1]), dst])


def sample(points: Tensor, ids: Tensor, clouds: int, count: int, start: Tensor | None) -> Tensor:
    points, numbers = core.widened(points), core.positions(ids)
    ids = finite_clouds(points, ids)
    squares = torch.zeros_like(points[:, 0]) + math.inf  # -1 once a point has been chosen
    columns = [ids.new_zeros([clouds, 1])]
    for step in range(count):
        scores = squares
        if step == 0 and start is not None:
            scores = (core.take_rows(start, ids) == numbers).to(squares.dtype)
        chosen = core.winners(scores, ids.masked_fill(squares < 0, -1), 0, clouds, "max")
        columns.append(chosen.unsqueeze(1))
        own = core.take_rows(chosen, ids, 0, -1)
        differences = points - core.take_rows(points, own)
        squares = torch.minimum(squares, (differences * differences).sum(1))
        squares = squares.masked_fill(own == numbers, -1)
    return torch.cat(columns, 1)[:, 1:].contiguous()


# ---- The operators ----


def _ids_of(points: Tensor, ids: Tensor | None, offsets: Tensor | None) -> Tensor:
    if offsets is not None:
        return core.ids_from_offsets(offsets, points.size(0))
    return points.new_zeros((points.size(0),), dtype=torch.int64) if ids is None else ids.long()


def search_neighbors(
    points: Tensor,
    ids: Tensor | None,
    offsets: Tensor | None,
    queries: Tensor | None,
    query_ids: Tensor | None,
    query_offsets: Tensor | None,
    cell: Tensor | None,
    pbc: Tensor | None,
    open_axes: int,
    criteria: Any,
    capacity: int | None,
    label: str,
) -> tuple[Tensor, Tensor]:
    if cell is not None:
        raise RuntimeError(
            f"{label}: a periodic search has no portable form, as its number of images depends on "
            "the cell; search outside the model, and pass it the pairs"
        )
    points = points.detach()
    clouds = query_clouds = finite_clouds(points, _ids_of(points, ids, offsets))
    skips_self = queries is None and not criteria.includes_self
    if queries is not None:
        query_clouds = finite_clouds(queries, _ids_of(queries, query_ids, query_offsets))
    numbers = core.positions(query_clouds)
    is_capped = not (type(criteria.max_neighbors) is int and criteria.max_neighbors < 0)
    table = neighbor_table(
        points,
        clouds,
        points if queries is None else queries.detach(),
        query_clouds,
        numbers if skips_self else torch.full_like(numbers, -1),
        criteria.radius,
        criteria.max_neighbors if is_capped else None,
        criteria.keeps_lowest,
    )
    if capacity is None:
        pairs = pairs_in(table)
    else:
        ends = torch.stack([table.flatten(), numbers.unsqueeze(1).expand_as(table).flatten()])
        places = (ends[0] >= 0).long().cumsum(0) - 1
        places = places.masked_fill((ends[0] < 0) | (places >= capacity), -1)
        pairs = core.take_rows(ends, core.last_positions(places, 0, capacity), 1, -1)
    return pairs, pairs.t()[:, :0].int()


def farthest_points(
    points: Tensor,
    ids: Tensor | None,
    offsets: Tensor | None,
    clouds: int,
    count: int,
    start: Tensor | None,
) -> Tensor:
    if not isinstance(count, int):
        raise RuntimeError("farthest_points: its portable form needs a count that is a constant")
    start = None if start is None else start.long()
    return sample(points.detach(), _ids_of(points, ids, offsets), clouds, count, start)
