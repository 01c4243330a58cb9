"""Grouping, ranks and keys."""

import torch
from torch import Tensor

from scatterops._portable import core
from scatterops._runtime.index import Index


def ids_of(index: Index) -> Tensor:
    """The int64 id of each entry."""
    if isinstance(index, Tensor):
        return index.long()
    if index.ids.dim() == 1:
        return index.ids.long()
    return core.ids_from_offsets(index.offsets, index.ids.shape[0])


def running_total(counts: Tensor) -> Tensor:
    """The offsets of groups of these sizes."""
    return core.with_first(counts.long()).cumsum(0)


def _buffer(tensor: Tensor) -> Tensor:
    return tensor.int().clone(memory_format=torch.contiguous_format)


def _order(ids: Tensor, size: int) -> Tensor:
    """Sorts stably, with -1 last, by making the keys distinct."""
    keys = torch.where(ids < 0, ids + 1 + size, ids)
    return (keys * ids.shape[0] + core.positions(ids)).sort()[1]


def group(ids: Tensor, size: int) -> tuple[Tensor, ...]:
    order = _order(ids.long(), size)
    return *group_sorted(ids, size), _buffer(ids.index_select(0, order)), _buffer(order)


def group_sorted(ids: Tensor, size: int) -> tuple[Tensor, Tensor]:
    return _buffer(ids), _buffer(running_total(core.counts(ids.long(), 0, size)))


def group_offsets(offsets: Tensor, length: int) -> tuple[Tensor, Tensor]:
    return offsets.new_zeros((length, 0), dtype=torch.int32), _buffer(offsets)


def group_counts(counts: Tensor, length: int) -> tuple[Tensor, Tensor]:
    return group_offsets(running_total(counts), length)


def ranks(ids: Tensor, size: int) -> Tensor:
    """For each entry, how many earlier ones have its id, or -1."""
    places = torch.zeros_like(ids).scatter(0, _order(ids, size), core.positions(ids))
    starts = core.take_rows(running_total(core.counts(ids, 0, size)), ids)
    return (places - starts).masked_fill(ids < 0, -1)


def _compressed(values: Tensor) -> Tensor:
    """Numbers from 0 to the length, which compare as the values do."""
    in_order, order = values.long().sort()
    previous = core.with_first(in_order).narrow(0, 0, values.shape[0])
    return torch.zeros_like(order).scatter(0, order, (in_order != previous).long().cumsum(0))


def group_rank(size: int | None, label: str, index: Index) -> Tensor:
    ids = ids_of(index)
    return ranks(_compressed(ids).masked_fill(ids < 0, -1), ids.shape[0] + 1)


def number_rows(keys: Tensor, is_skipped: Tensor, by_value: bool) -> Tensor:
    """Numbers the distinct rows from 0, by value or by first appearance, and skipped rows -1."""
    bound = keys.shape[0] + 1
    ids = torch.zeros_like(is_skipped, dtype=torch.int64)
    for at, column in enumerate(keys.unbind(1)):
        ids = _compressed(column if at == 0 else ids * bound + _compressed(column))
    ids = ids.masked_fill(is_skipped, -1)
    if by_value:
        return core.take_rows(core.counts(ids, 0, bound).clamp(max=1).cumsum(0), ids) - 1
    entries = core.positions(ids)
    firsts = core.take_rows(core.extremes(entries, ids, 0, bound, "min"), ids, missing=-1)
    return core.take_rows((firsts == entries).long().cumsum(0), firsts) - 1


def number_keys(
    keys: Tensor, mask: Tensor | None, size: int, by_value: bool, skips_negative: bool, label: str
) -> tuple[Tensor, Tensor, Tensor]:
    is_skipped = keys.new_zeros((keys.shape[0],), dtype=torch.bool) if mask is None else ~mask
    for column in keys.unbind(1) if skips_negative else ():
        is_skipped = is_skipped | (column < 0)
    ids = number_rows(keys, is_skipped, by_value)
    ids = ids.masked_fill(ids >= size, -1)
    distinct = core.take_rows(keys, core.last_positions(ids, 0, size), missing=-1)
    return ids.int(), distinct, core.with_first(ids + 1).max().unsqueeze(0)
