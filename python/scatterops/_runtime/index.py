"""An index as operators take it: a vector of ids, or those ids sorted by group."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class CSR(NamedTuple):
    """The int32 buffers of a `Groups`, as in a sparse matrix with a row for each group."""

    ids: Tensor  # [length] each entry's group; shaped [length, 0] if only the offsets are known
    offsets: Tensor  # [size + 1] where each group starts in sorted order
    sorted_ids: Tensor | None = None  # [length]; None if the entries came sorted
    order: Tensor | None = None  # [length] the entries in sorted order; likewise

    def checked(self) -> "CSR":
        return CSR(*checked_buffers(*self))


Index = Tensor | CSR

# How an `Index` appears in an operator's schema. A vector of ids has None for the other three.
INDEX = "Tensor ids, Tensor? offsets, Tensor? sorted_ids, Tensor? order"


def index_of(
    ids: Tensor, offsets: Tensor | None, sorted_ids: Tensor | None, order: Tensor | None
) -> Index:
    return ids if offsets is None else CSR(ids, offsets, sorted_ids, order)


def tensors_of(index: Index) -> tuple[Tensor | None, ...]:
    """The inverse of `index_of`."""
    return index if isinstance(index, tuple) else (index, None, None, None)


def ids_of(index: Index) -> Tensor:
    """A tensor on the index's device, with a row for each entry."""
    return index.ids if isinstance(index, tuple) else index


def checked_buffers(ids: Tensor, offsets: Tensor, *by_entry: Tensor | None) -> list[Any]:
    """Checks the buffers of a `Groups`, or of one end of an `Edges`, before C gets their addresses.
    A `tree_map` or an operator's caller may have replaced them with anything, and a hook for saved
    tensors with strided copies. Returns them contiguous."""
    present = [one for one in by_entry if one is not None]
    if not (
        all(
            one.dtype is torch.int32 and one.device == ids.device
            for one in (ids, offsets, *present)
        )
        and all(one.shape == ids.shape[:1] for one in present)
    ):
        raise ValueError("Groups: a buffer is damaged; build the Groups again")
    return [one if one is None else one.contiguous() for one in (ids, offsets, *by_entry)]
