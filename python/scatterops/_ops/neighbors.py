"""Neighbor search among points: `radius_search`, `knn_search` and `farthest_points`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scatterops._capi import ffi, lib
from scatterops._ops import public
from scatterops._ops.groups import Groups
from scatterops._portable import neighbors as portable_form
from scatterops._runtime import checks, structs, torch_private
from scatterops._runtime.dispatch import operator
from scatterops._runtime.ffi import call
from scatterops._runtime.library import MAX_LENGTH
from scatterops._runtime.portable import is_portable
from scatterops._runtime.structs import NULL, address_of, new_tensor
from scatterops._runtime.torch_private import is_fake

Batch = Tensor | Groups | None
Pbc = bool | Sequence[bool] | Sequence[Sequence[bool]] | Tensor
NO_CAP = -1


class Neighbors(NamedTuple):
    """E pairs of a point and a query, by rising query."""

    src: Tensor  # int64 [E] rows of the points
    dst: Tensor  # int64 [E] rows of the queries
    shifts: Tensor | None  # with a cell, int32 [E, 3]: how many of its vectors to add to the point


class Criteria(NamedTuple):
    """Which pairs a search keeps. These become fields of `scatterops_search`."""

    radius: float
    max_neighbors: int = NO_CAP
    keeps_lowest: bool = False
    includes_self: bool = False


# ---- Public functions ----


@public
def radius_search(
    points: Tensor,
    radius: float | Tensor,
    queries: Tensor | None = None,
    *,
    batch: Batch = None,
    query_batch: Batch = None,
    max_neighbors: int | None = None,
    cell: Tensor | None = None,
    pbc: Pbc = True,
    capacity: int | None = None,
) -> Neighbors:
    """The points within `radius` of each query, in its own cloud of the sorted `batch`.

    Without `queries`, each point is a query, and is not its own neighbor. `max_neighbors` keeps the
    nearest. The rows of `cell`, [3, 3] or [clouds, 3, 3], are lattice vectors, and `pbc` says which
    are periodic. With `capacity`, the result has that length, is padded with -1, and its length is
    not read back from the device.
    """
    name = "radius_search"
    _check_batches_agree(name, queries, batch, query_batch)
    cap = NO_CAP if max_neighbors is None else checked_cap(name, "max_neighbors", max_neighbors)
    criteria = Criteria(checked_radius(name, "radius", radius), cap)
    pairs, shifts = search(name, points, queries, batch, query_batch, criteria, capacity, cell, pbc)
    src, dst = pairs.unbind()
    return Neighbors(src, dst, None if cell is None else shifts)


@public
def knn_search(
    points: Tensor,
    k: int,
    queries: Tensor | None = None,
    *,
    batch: Batch = None,
    query_batch: Batch = None,
    capacity: int | None = None,
) -> Neighbors:
    """The `k` points nearest to each query, nearest first, or all of a cloud that has fewer.

    The other arguments are as for `radius_search`.
    """
    name = "knn_search"
    _check_batches_agree(name, queries, batch, query_batch)
    criteria = Criteria(math.inf, checked_cap(name, "k", k))
    src, dst = search(name, points, queries, batch, query_batch, criteria, capacity)[0].unbind()
    return Neighbors(src, dst, None)


@public
def farthest_points(
    points: Tensor, count: int, *, batch: Batch = None, start: Tensor | None = None
) -> Tensor:
    """Samples each cloud: its first point, and then each time the one farthest from all so far.

    Gives [clouds, count] rows of `points`, with -1 where a cloud has run out. `start`, [clouds],
    names other rows to begin at. Unless `batch` is a `Groups`, the number of clouds is read back
    from the device.
    """
    name = "farthest_points"
    points = _checked_points(name, "points", points)
    count = checks.count(name, "count", count, MAX_LENGTH)
    ids, offsets = _checked_batch(name, "batch", batch, points)
    clouds = batch.size if isinstance(batch, Groups) else 1
    if ids is not None and not isinstance(batch, Groups):
        clouds = checks.count(name, "the number of clouds", checks.size_of(name, ids), MAX_LENGTH)
    if start is not None:
        start = checks.ids(name, "start", start, points.device)
        if checks.differ(start.shape[0], clouds):
            raise checks.wrong_shape(name, "start", start, f"[{clouds}], a row for each cloud")
    return _farthest_op(points, ids, offsets, clouds, count, start)


def search(
    name: str,
    points: Tensor,
    queries: Tensor | None,
    batch: Batch,
    query_batch: Batch,
    criteria: Criteria,
    capacity: int | None = None,
    cell: Tensor | None = None,
    pbc: Pbc = True,
) -> tuple[Tensor, Tensor]:
    """Gives src and dst as one [2, E] tensor, and the shifts. A batch that is None puts all its
    rows in cloud 0."""
    points = _checked_points(name, "points", points)
    query_ids = query_offsets = None
    if queries is not None:
        queries = _checked_points(name, "queries", queries, points.device)
        if checks.differ(queries.shape[1], points.shape[1]):
            raise checks.wrong_shape(name, "queries", queries, f"{points.shape[1]} columns")
        dtype = checks.promoted(points.dtype, queries.dtype)
        points, queries = checks.converted(points, dtype), checks.converted(queries, dtype)
        query_ids, query_offsets = _checked_batch(name, "query_batch", query_batch, queries)
    ids, offsets = _checked_batch(name, "batch", batch, points)
    cell, flags, open_axes = _checked_cell(name, cell, pbc, points)
    if capacity is not None:
        capacity = checks.count(name, "capacity", capacity, MAX_LENGTH)
    rows = points, ids, offsets, queries, query_ids, query_offsets
    return _search_op(*rows, cell, flags, open_axes, criteria, capacity, name)


# ---- Checks ----


def checked_radius(operation: str, name: str, value: object) -> float:
    """A tensor, such as a model's buffer, is read back. A traced program would freeze it."""
    if isinstance(value, Tensor) and value.numel() == 1:
        if is_portable() or torch.compiler.is_compiling():
            raise TypeError(
                f"{operation}: {name} is a tensor, but needs to be a Python number in a compiled, "
                "exported or portable program"
            )
        value = value.item()
    radius = checks.real(operation, name, value)
    if not 0 <= radius < math.inf:
        raise ValueError(f"{operation}: {name} is {radius}, but needs to be finite, and 0 or more")
    return radius


def checked_cap(operation: str, name: str, value: object) -> int:
    """No result is longer than MAX_LENGTH, so a larger cap does the same."""
    cap = checks.count(operation, name, value)
    return MAX_LENGTH if type(cap) is int and cap > MAX_LENGTH else cap


def _check_batches_agree(name: str, queries: object, batch: Batch, query_batch: Batch) -> None:
    if queries is None and query_batch is not None:
        raise ValueError(f"{name}: query_batch is given, but queries is not")
    if queries is not None and (batch is None) != (query_batch is None):
        raise ValueError(f"{name}: with queries, give both batch and query_batch, or neither")


def _checked_points(
    operation: str, name: str, value: object, device: torch.device | None = None
) -> Tensor:
    points = checks.tensor(operation, name, value, device)
    shape = points.shape
    if len(shape) != 2 or shape[1] == 0:
        need = "[points, dimensions]; for several clouds, concatenate them and pass a batch"
        raise checks.wrong_shape(operation, name, points, need)
    checks.float_type(operation, name, points)
    checks.length(operation, name, shape[0])
    return points


def _checked_batch(
    operation: str, name: str, batch: Batch, rows: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """Gives the ids, which C checks to be sorted, or else the offsets."""
    if batch is None:
        return None, None
    offsets = None
    if isinstance(batch, Groups):
        csr = batch._csr
        ids = checks.tensor(operation, name, csr.ids, rows.device)
        offsets = csr.offsets if csr.order is None else None
    else:
        ids = checks.ids(operation, name, batch, rows.device)
    if checks.differ(ids.shape[0], rows.shape[0]):
        raise ValueError(
            f"{operation}: {name} has {ids.shape[0]} entries, but needs one for each of "
            f"{rows.shape[0]} rows"
        )
    return (ids, None) if offsets is None else (None, offsets)


def _checked_cell(
    name: str, cell: Tensor | None, pbc: Any, points: Tensor
) -> tuple[Tensor | None, Tensor | None, int]:
    """Gives [cells, 3, 3], flags of [cells, 3] if they may vary, and else the axes that are not
    periodic as bits."""
    if cell is None:
        if type(pbc) is not bool:
            raise ValueError(f"{name}: pbc is given, but cell is not")
        return None, None, 0
    checks.float_type(name, "cell", checks.tensor(name, "cell", cell, points.device))
    if cell.dim() not in (2, 3) or cell.shape[-2:] != (3, 3):
        raise checks.wrong_shape(name, "cell", cell, "[3, 3] or [clouds, 3, 3]")
    cells = cell if cell.dim() == 3 else cell.unsqueeze(0)
    if type(pbc) is bool:
        return cells, None, 0 if pbc else 0b111
    if isinstance(pbc, (list, tuple)) and [type(one) for one in pbc] == [bool] * 3:
        return cells, None, sum([(not flag) << axis for axis, flag in enumerate(pbc)])
    try:
        flags = torch.as_tensor(pbc, device=points.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name}: pbc is {pbc!r}, but needs to hold True or False") from error
    if flags.dim() > 2 or (flags.dim() > 0 and flags.shape[-1] not in (1, 3)):
        raise checks.wrong_shape(name, "pbc", flags, "one flag, three, or [clouds, 3]")
    return cells, flags.bool().expand(flags.shape[0] if flags.dim() == 2 else 1, 3), 0


# ---- Operators ----

_pack_search = structs.packer("scatterops_search")
_pack_neighbors = structs.packer("scatterops_neighbors")


def _batch_struct(
    ids: Tensor | None, offsets: Tensor | None, length: int, size: int = checks.MAX_SIZE
) -> tuple[Any, Any]:
    """What to keep alive, and the struct or `NULL`."""
    if offsets is None:
        return (None, NULL) if ids is None else structs.index(ids, size)[::2]
    if offsets.dtype != torch.int32 or offsets.numel() == 0:
        raise ValueError("Groups: a buffer is damaged; build the Groups again")
    offsets = offsets.contiguous()
    groups = offsets.numel() - 1
    code = lib.SCATTEROPS_INT32
    return offsets, structs.pack_index(length, groups, 0, code, 1, 0, 0, offsets.data_ptr())


def _new_pairs(points: Tensor, count: int, is_periodic: bool) -> tuple[Tensor, Tensor]:
    shifts = new_tensor(points, (count, 3 if is_periodic else 0), torch.int32)
    return new_tensor(points, (2, count), torch.int64), shifts


@operator(
    "search_neighbors(Tensor points, Tensor? ids, Tensor? offsets, Tensor? queries, "
    "Tensor? query_ids, Tensor? query_offsets, Tensor? cell, Tensor? pbc, int open_axes, "
    "float radius, SymInt max_neighbors, bool keeps_lowest, bool includes_self, SymInt? capacity, "
    "str label) -> (Tensor, Tensor)",
    portable_form.search_neighbors,
    breaks_graph=True,
)
def _search_op(
    points: Tensor,
    ids: Tensor | None,
    offsets: Tensor | None,
    queries: Tensor | None,
    query_ids: Tensor | None,
    query_offsets: Tensor | None,
    cell: Tensor | None,
    pbc: Tensor | None,
    open_axes: int,
    criteria: Criteria,
    capacity: int | None,
    label: str,
) -> tuple[Tensor, Tensor]:
    """Without a cell, the shifts have no columns."""
    if is_fake(points):
        count: Any = torch.library.get_ctx().new_dynamic_size() if capacity is None else capacity
        return _new_pairs(points, count, cell is not None)
    device, length = points.get_device(), (points if queries is None else queries).shape[0]
    _points, rows = structs.array_along(points)
    optional = (
        _batch_struct(ids, offsets, points.shape[0]),
        structs.array_along(queries),
        _batch_struct(query_ids, query_offsets, length),
        structs.array_along(cell, 1),
        structs.array_along(pbc),
    )
    *inputs, cell_at, pbc_at = [address_of(struct) for _, struct in optional]
    radius, cap, keeps_lowest, includes_self = criteria
    # In C, a cap of 0 means no cap. So to keep no pair, search within a radius of 0.
    if cap == 0:
        radius = 0
    elif cap == NO_CAP:
        cap = 0
    request = _pack_search(
        rows, *inputs, includes_self, radius, cap, keeps_lowest, cell_at, open_axes, pbc_at
    )

    tree_bytes = ffi.new("int64_t *")
    call(lib.scatterops_search_tree_bytes, label, device, request, tree_bytes)
    # The offsets of the queries' pairs and the tree share one allocation, which saves time.
    memory = new_tensor(points, (length + 2 + tree_bytes[0] // 8,), torch.int64)
    starts = ffi.cast("int64_t *", memory.data_ptr())
    counted = starts, starts + length + 1, request
    call(lib.scatterops_count_neighbors, label, device, *counted)

    count = memory[length].item() if capacity is None else capacity
    if count > MAX_LENGTH:
        raise ValueError(
            f"{label}: there are more pairs than the limit of {MAX_LENGTH}; ask for fewer "
            "neighbors, or search for a part of the queries at a time"
        )
    pairs, shifts = _new_pairs(points, count, cell is not None)
    src = pairs.data_ptr()
    out = _pack_neighbors(count, src, src + 8 * count, shifts.data_ptr())
    call(lib.scatterops_list_neighbors, label, device, out, *counted)
    return pairs, shifts


@operator(
    "farthest_points(Tensor points, Tensor? ids, Tensor? offsets, SymInt clouds, SymInt count, "
    "Tensor? start) -> Tensor",
    portable_form.farthest_points,
)
def _farthest_op(
    points: Tensor,
    ids: Tensor | None,
    offsets: Tensor | None,
    clouds: int,
    count: int,
    start: Tensor | None,
) -> Tensor:
    out = new_tensor(points, (clouds, count), torch.int64)
    if not is_fake(points):
        (_points, rows), (_start, first) = structs.array_along(points), structs.array_along(start)
        _batch, batch = _batch_struct(ids, offsets, points.shape[0], clouds)
        name, target = "farthest_points", structs.result(out)
        call(lib.scatterops_farthest_points, name, out.get_device(), target, rows, batch, first)
    return out


Neighbors.__module__ = "scatterops"  # the name that pickles store
torch.serialization.add_safe_globals([Neighbors])
torch_private.register_named_tuple(Neighbors)
