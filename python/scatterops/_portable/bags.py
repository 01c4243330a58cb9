"""Embedding bags."""

import torch
from torch import Tensor

from scatterops._portable import core
from scatterops._runtime.checks import is_concrete


def in_bags(ids: Tensor, bounds: Tensor) -> Tensor:
    """The ids, with -1 for those that are outside the bounds of the bags."""
    places = core.positions(ids)
    return ids.masked_fill((places < bounds[0]) | (places >= bounds[-1]), -1)


def embedding_bag(
    table: Tensor,
    weight: Tensor | None,
    ids: Tensor,
    offsets: Tensor | None,
    has_last: bool,
    reduce: str,
) -> Tensor:
    entries = ids.flatten().long()
    if offsets is None:
        count, bags = ids.shape[0], core.positions(ids).expand_as(ids).flatten()
    else:
        offsets = offsets.long()
        if not has_last:
            offsets = torch.cat([offsets, offsets.new_zeros(1) + entries.shape[0]])
        count, bags = offsets.shape[0] - 1, core.ids_from_offsets(offsets, entries.shape[0])
    is_skipped = (entries < 0) | (bags < 0)
    # Skipped entries read row 0. A row of zeros for them would take a copy of the table.
    if is_concrete(table.shape[0]) and table.shape[0] == 0:
        table = core.with_first(table)
    source = core.widened(table) if table.requires_grad else table  # its gradient is a sum
    rows = core.widened(source.index_select(0, entries.masked_fill(is_skipped, 0)))
    rows = rows.masked_fill(is_skipped[:, None], 0)
    if weight is not None:
        rows = rows * weight.masked_fill(is_skipped, 0)[:, None]
    bags = bags.masked_fill(is_skipped, -1)
    return core.reduce(rows, bags[:, None], 0, count, reduce).to(table.dtype).contiguous()
