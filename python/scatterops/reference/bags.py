"""Embedding bags, as a lookup and then a reduction. Gradients are dense."""

from typing import Any

import torch
from torch import Tensor

from .gather import with_zero_row
from .scatter import scatter


def bag_rows(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor | None = None,
    weight: Tensor | None = None,
    include_last_offset: bool = True,
    **_: Any,
) -> tuple[Tensor, Tensor, int]:
    """Each entry's weighted row, its bag or -1, and the number of bags."""
    places = torch.arange(ids.numel(), device=ids.device)
    if offsets is None:
        bags, bag = len(ids), places // max(ids.size(1), 1)
    else:
        bags = len(offsets) - include_last_offset
        bag = torch.searchsorted(offsets.long().contiguous(), places, right=True) - 1
    ids = ids.flatten().long().where((bag >= 0) & (bag < bags), -1)
    rows = with_zero_row(table.to(torch.promote_types(table.dtype, torch.float32)))[ids]
    if weight is not None:
        rows = rows * weight.reshape(-1, 1).to(rows.dtype)
    return rows, bag.where(ids >= 0, -1), bags


def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor | None = None,
    reduce: str = "sum",
    *,
    weight: Tensor | None = None,
    sparse_grad: bool = False,
    include_last_offset: bool = True,
) -> Tensor:
    rows, bag, bags = bag_rows(table, ids, offsets, weight, include_last_offset)
    return scatter(rows, bag, 0, bags, reduce).to(table.dtype)
