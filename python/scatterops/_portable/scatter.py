"""Reductions by group."""

from typing import Any

import torch
from torch import Tensor

from scatterops._portable import core
from scatterops._portable.gather import scaled
from scatterops._portable.groups import ids_of
from scatterops._portable.onnx import write_to
from scatterops._runtime.index import Index


def scatter(src: Tensor, old: Tensor | None, reduction: tuple[Any, ...], index: Index) -> Tensor:
    dim, size, reduce, with_old, _, alpha, factor, _ = reduction
    ids, rows, dims = ids_of(index), scaled(src, alpha, factor), src.dim()
    if old is not None and with_old:  # each old row becomes the first entry of its group
        ids = torch.cat([torch.arange(size, device=ids.device), ids])
        rows = torch.cat([core.accumulable(old), core.accumulable(rows)], dim)
    if reduce == "assign":
        result = core.take_rows(rows, core.last_positions(ids, 0, size), dim)
    else:
        result = core.reduce(rows, core.along(ids, dim, dims), dim, size, reduce)
    result = result.to((src if old is None else old).dtype)
    if old is not None and not with_old:
        own = torch.arange(size, device=ids.device)
        chosen = torch.where(core.counts(ids, 0, size) > 0, own + size, own)
        result = torch.cat([old, result], dim).index_select(dim, chosen)
    return result.contiguous()


def scatter_with_arg(
    src: Tensor, old: Tensor | None, reduction: tuple[Any, ...], index: Index
) -> tuple[Tensor, Tensor]:
    """For `scatter_min` and `scatter_max`, in which `old` only fills the empty groups."""
    dim, size, reduce, *_ = reduction
    arg = core.winners(src, core.along(ids_of(index), dim, src.dim()), dim, size, reduce)
    values = core.take(src, arg, dim)
    return (values if old is None else torch.where(arg < 0, old, values)), arg.contiguous()


def update(src: Tensor, out: Tensor, reduction: Any, index: Index) -> None:
    write_to(out, scatter(src, out, reduction, index), reduction.label)
