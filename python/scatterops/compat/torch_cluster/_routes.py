"""Sends each call to the kernels or to the portable form. A scripted call is always portable."""

import math
from typing import Any

import torch
from torch import Tensor

from scatterops._ops import neighbors
from scatterops._ops.groups import Groups
from scatterops._portable import core
from scatterops._portable import neighbors as portable_form
from scatterops._runtime import checks
from scatterops.compat._devices import needs_portable_form

# TorchScript reads only the first branch of a test for it, and needs the `else` to see that.
# mypy: disable-error-code="attr-defined, no-any-return"


def as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.unsqueeze(1).flatten(1)


def _as_points(x: Tensor) -> Tensor:
    return as_rows(x if x.is_floating_point() else x.double())


# ---- Searching ----


def search(
    name: str,
    x: Tensor,
    y: Tensor | None,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    radius: float | None,
    cap: int,
    includes_self: bool = True,
) -> Tensor:
    """[2, E] rows of `x` and of `y`, which is `x` if it is None. Within a radius the cap keeps the
    lowest rows, and without one the nearest."""
    if y is not None and (batch_x is None) != (batch_y is None):
        batch = batch_y if batch_x is None else batch_x
        if batch is not None and bool((batch > 0).any()):
            raise ValueError(f"{name}: with several clouds, give both batch_x and batch_y")
    if torch.jit.is_scripting():
        return _search_in_blocks(x, y, batch_x, batch_y, radius, cap, includes_self)
    else:
        return search_eagerly(name, x, y, batch_x, batch_y, radius, cap, includes_self)


def search_eagerly(
    name: str,
    x: Tensor,
    y: Any,
    batch_x: Any,
    batch_y: Any,
    radius: Any,
    cap: int,
    includes_self: bool,
) -> Tensor:
    """As `search`, but a batch may be a `Groups`."""
    is_nearest, cap_name = radius is None, "k" if radius is None else "max_num_neighbors"
    cap = neighbors.checked_cap(name, cap_name, cap)
    if not is_nearest:
        radius = neighbors.checked_radius(name, "r", float(radius))
    if needs_portable_form(x):
        batches = [one.index if isinstance(one, Groups) else one for one in (batch_x, batch_y)]
        return _with_loops(_search_in_blocks)(x, y, *batches, radius, cap, includes_self)
    if y is x and batch_y is batch_x:  # the kernels then take the queries in a faster order
        y = batch_y = None
    x = _as_points(checks.tensor(name, "x", x))
    y = None if y is None else _as_points(checks.tensor(name, "y", y))
    criteria = neighbors.Criteria(
        math.inf if is_nearest else radius, cap, not is_nearest, includes_self
    )
    return neighbors.search(name, x, y, batch_x, batch_y, criteria)[0]


def _with_loops(function: Any) -> Any:
    """A trace would freeze the number of turns of a loop, and a script does not."""
    return torch.jit.script(function) if torch.jit.is_tracing() else function


def _ids_or_zeros(x: Tensor, batch: Tensor | None) -> Tensor:
    return x.new_zeros([x.size(0)], dtype=torch.int64) if batch is None else batch.long()


def _search_in_blocks(
    x: Tensor,
    y: Tensor | None,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    radius: float | None,
    cap: int,
    includes_self: bool,
) -> Tensor:
    """Takes a block of queries at a time, so that the matrix of differences stays small."""
    if cap < 0 or (radius is not None and not (radius >= 0 and radius < math.inf)):
        raise ValueError("r and the number of neighbors need to be finite, and 0 or more")
    points = queries = _as_points(x.detach())
    clouds = query_clouds = portable_form.finite_clouds(points, _ids_or_zeros(x, batch_x))
    if y is not None:
        queries = _as_points(y.detach())
        query_clouds = portable_form.finite_clouds(queries, _ids_or_zeros(y, batch_y))
    skipped = core.positions(query_clouds)
    if includes_self:
        skipped = torch.full_like(skipped, -1)
    step = max(16_000_000 // max(points.numel(), 1), 1)
    parts = [clouds.new_zeros([2, 0])]
    for first in range(0, queries.size(0), step):
        end = first + step
        table = portable_form.neighbor_table(
            points,
            clouds,
            queries[first:end],
            query_clouds[first:end],
            skipped[first:end],
            math.inf if radius is None else radius,
            cap,
            radius is not None,
        )
        pairs = portable_form.pairs_in(table)
        parts.append(torch.stack([pairs[0], pairs[1] + first]))
    return torch.cat(parts, 1)


# ---- Sampling ----


def sample(
    src: Tensor,
    batch: Tensor | None,
    offsets: Tensor | None,
    size: int | None,
    ratio: Tensor,
    random_start: bool,
) -> Tensor:
    if torch.jit.is_scripting():
        return _sample_portably(src, batch, offsets, size, ratio, random_start)
    else:
        return _sample_eagerly(src, batch, offsets, size, ratio, random_start)


def _counts_and_starts(offsets: Tensor, ratio: Tensor, random_start: bool) -> tuple[Tensor, Tensor]:
    """How many points each cloud gives, and the row that it starts at, or -1 if it is empty."""
    if not bool(((ratio >= 0) & (ratio <= 1)).all()):
        raise ValueError("fps: ratio needs to be from 0 to 1")
    sizes, starts = core.differences(offsets), offsets[:-1]
    counts = (sizes * (ratio if ratio.dim() == 0 else ratio.to(sizes.device))).ceil().long()
    if random_start:
        starts = starts + torch.randint_like(sizes, 1 << 62) % sizes.clamp(min=1)
    return torch.minimum(counts, sizes), starts.masked_fill(sizes == 0, -1)


def _first_of_each(chosen: Tensor, counts: Tensor) -> Tensor:
    return chosen[(core.positions(chosen, 1) < counts.unsqueeze(1)) & (chosen >= 0)]


def _sample_portably(
    src: Tensor,
    batch: Tensor | None,
    offsets: Tensor | None,
    size: int | None,
    ratio: Tensor,
    random_start: bool,
) -> Tensor:
    if offsets is None:
        ids = _ids_or_zeros(src, batch)
        clouds = int(core.with_first(ids).max()) + 1 if size is None else size
        bounds = core.with_first(core.counts(ids, 0, clouds).cumsum(0))
    else:
        ids, bounds = core.ids_from_offsets(offsets, src.size(0)), offsets.long()
    counts, starts = _counts_and_starts(bounds, ratio, random_start)
    most = int(core.with_first(counts).max())
    chosen = portable_form.sample(_as_points(src.detach()), ids, counts.size(0), most, starts)
    return _first_of_each(chosen, counts)


def _sample_eagerly(
    src: Tensor,
    batch: Tensor | None,
    offsets: Tensor | None,
    size: int | None,
    ratio: Tensor,
    random_start: bool,
) -> Tensor:
    if needs_portable_form(src):
        return _with_loops(_sample_portably)(src, batch, offsets, size, ratio, random_start)
    points = _as_points(checks.tensor("fps", "src", src))
    if offsets is None:
        clouds = Groups.from_sorted(_ids_or_zeros(src, batch), 1 if batch is None else size)
    else:
        clouds = Groups.from_offsets(offsets.to(src.device), len(points))
    counts, starts = _counts_and_starts(clouds.offsets.long(), ratio, random_start)
    most = checks.read_count(core.with_first(counts).max())
    chosen = neighbors.farthest_points(points, most, batch=clouds, start=starts)
    return _first_of_each(chosen, counts)
