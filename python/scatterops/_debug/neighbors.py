"""Brings two results of `radius_search` into a form in which they can be compared."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from scatterops import reference
from scatterops.reference.groups import ids_and_size


def _by_rising_point(found: Any, points: int) -> Tensor:
    """The order of a query's pairs is free. The padding stays last."""
    order = (found.dst * points + found.src).where(found.dst >= 0, 2**62).argsort()
    return torch.stack([found.src[order], found.dst])


def _distances(found: Any, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Of each pair, nearest first; and each one's query."""
    is_pair = found.dst >= 0
    src, dst, shifts = (one[is_pair] for one in found)
    points, cells = given["points"].double(), given["cell"].double().reshape(-1, 3, 3)
    queries = points if given.get("queries") is None else given["queries"].double()
    if len(cells) > 1:
        cells = cells[ids_and_size(given["batch"], None)[0][src]]
    offsets = (shifts[:, :, None] * cells).where(shifts[:, :, None] != 0, 0).sum(1)
    distances, order = (points[src] + offsets - queries[dst]).norm(dim=1).sort()
    return distances, dst[order]


def comparable(got: Any, given: dict[str, Any]) -> Iterator[tuple[str, Tensor, Tensor, Any]]:
    """Gives what is compared, that of the result and of the reference, and a tolerance or None."""
    points, radius = given["points"], float(given["radius"])
    want = reference.radius_search(**given)
    if given.get("cell") is None and given.get("max_neighbors") is not None:
        yield "the pairs", torch.stack(got[:2]), torch.stack(want[:2]), None
    elif given.get("cell") is None:
        yield "the pairs", *[_by_rising_point(one, len(points)) for one in (got, want)], None  # type: ignore[misc]
    else:
        # Wrapping rounds the points. So each query's distances are compared, in a row that is
        # padded with the radius: a pair within rounding of that may be missing on either side.
        sides = [_distances(one, given) for one in (got, want)]
        size = len(points if given.get("queries") is None else given["queries"])
        width = max(int(dst.bincount(minlength=1).max()) for _, dst in sides)
        rows = [reference.to_padded(*side, size, width, fill=radius)[0] for side in sides]
        lengths = torch.cat([points.flatten().double(), given["cell"].flatten().double()])
        scale = radius + lengths.nan_to_num(0, 0, 0).abs().max()
        eps = torch.finfo(torch.promote_types(points.dtype, torch.float32)).eps
        yield "the table of distances", rows[0], rows[1], 16 * eps * scale
