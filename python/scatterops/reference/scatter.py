"""Reductions by group. The helpers work along dimension 0, with ids that are all in range."""

import torch
from torch import Tensor

from .gather import scaled, with_zero_row
from .groups import Grouped, ids_and_size


def _per_row(vector: Tensor, rows: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (rows.dim() - 1))


def _scatter_reduce(rows: Tensor, ids: Tensor, size: int, reduce: str, empty: int) -> Tensor:
    start = rows.new_full((size, *rows.shape[1:]), empty)
    expanded = _per_row(ids, rows).expand_as(rows)
    return start.scatter_reduce(0, expanded, rows, reduce, include_self=reduce in ("sum", "prod"))


def _winners(rows: Tensor, ids: Tensor, size: int, reduce: str) -> Tensor:
    """The first row that holds each group's NaN, or else its extreme; -1 for an empty group."""
    rows, is_nan = rows.detach(), rows.isnan()
    best = _scatter_reduce(rows.masked_fill(is_nan, 0), ids, size, f"a{reduce}", 0)
    has_nan = _scatter_reduce(is_nan.long(), ids, size, "sum", 0) > 0
    wins = torch.where(has_nan[ids], is_nan, rows == best[ids])
    places = _per_row(torch.arange(len(rows), device=rows.device), rows)
    return _scatter_reduce(torch.where(wins, places, len(rows)), ids, size, "amin", -1)


def _reduce(rows: Tensor, ids: Tensor, size: int, reduce: str) -> Tensor:
    if reduce == "assign":
        last = _scatter_reduce(torch.arange(len(rows), device=rows.device), ids, size, "amax", -1)
        return with_zero_row(rows)[last]
    if rows.is_complex():  # PyTorch has no such product on CUDA
        return _reduce_exactly(rows.to("cpu", torch.complex128), ids.cpu(), size, reduce).to(
            rows.device
        )
    return _reduce_exactly(
        rows.double() if rows.is_floating_point() else rows.long(), ids, size, reduce
    )


def _reduce_exactly(rows: Tensor, ids: Tensor, size: int, reduce: str) -> Tensor:
    if reduce in ("min", "max"):
        return with_zero_row(rows).gather(0, _winners(rows, ids, size, reduce) % (len(rows) + 1))
    if reduce == "prod":
        return _scatter_reduce(rows, ids, size, "prod", 1)
    total = _scatter_reduce(rows, ids, size, "sum", 0)
    if reduce == "sum":
        return total
    if reduce != "mean":
        raise ValueError(f"reduce is {reduce!r}, which is no reduction")
    counts = _per_row(ids.bincount(minlength=size).clamp(min=1), rows)
    return total.div(counts, rounding_mode="floor" if rows.dtype == torch.int64 else None)


def scatter(
    src: Tensor,
    index: Tensor | Grouped,
    dim: int = 0,
    dim_size: int | None = None,
    reduce: str = "sum",
    *,
    fill: complex | None = None,
    deterministic: bool | None = None,
) -> Tensor:
    ids, size = ids_and_size(index, dim_size)
    result = _reduce(scaled(src, 1).movedim(dim, 0)[ids >= 0], ids[ids >= 0], size, reduce)
    if fill is not None:
        is_empty = (ids + 1).bincount(minlength=size + 1)[1:] == 0
        result = result.masked_fill(_per_row(is_empty, result), fill)
    return result.movedim(0, dim).to(src.dtype).contiguous()


def scatter_(
    out: Tensor,
    src: Tensor,
    index: Tensor | Grouped,
    dim: int = 0,
    reduce: str = "sum",
    *,
    alpha: float | Tensor = 1,
    include_self: bool = True,
    deterministic: bool | None = None,
) -> Tensor:
    ids, _ = ids_and_size(index, out.size(dim))
    rows = scaled(src, alpha).movedim(dim, 0)[ids >= 0]
    named, compact = ids[ids >= 0].unique(return_inverse=True)
    target = out.movedim(dim, 0)
    if include_self and reduce != "assign":
        rows = torch.cat([target[named], rows])
        compact = torch.cat([torch.arange(len(named), device=out.device), compact])
    target[named] = _reduce(rows, compact, len(named), reduce).to(out.dtype)
    return out


def _min_or_max(
    reduce: str,
    src: Tensor,
    index: Tensor | Grouped,
    dim: int,
    dim_size: int | None,
    fill: float | None,
) -> tuple[Tensor, Tensor]:
    ids, size = ids_and_size(index, dim_size)
    arg = _winners(src.movedim(dim, 0), ids.where(ids >= 0, size), size + 1, reduce)[:size]
    return scatter(src, ids, dim, size, reduce, fill=fill), arg.movedim(0, dim).contiguous()


def scatter_min(
    src: Tensor,
    index: Tensor | Grouped,
    dim: int = 0,
    dim_size: int | None = None,
    *,
    fill: float | None = None,
) -> tuple[Tensor, Tensor]:
    return _min_or_max("min", src, index, dim, dim_size, fill)


def scatter_max(
    src: Tensor,
    index: Tensor | Grouped,
    dim: int = 0,
    dim_size: int | None = None,
    *,
    fill: float | None = None,
) -> tuple[Tensor, Tensor]:
    return _min_or_max("max", src, index, dim, dim_size, fill)
