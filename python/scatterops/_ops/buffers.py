"""The buffers of a `Groups` or an `Edges`: making, moving and loading them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from scatterops._portable.core import ids_from_offsets
from scatterops._runtime.dispatch import needs_dispatcher
from scatterops._runtime.index import CSR
from scatterops._runtime.torch_private import empty_vectors, in_legacy_load, is_fake

Record = TypeVar("Record")
Buffers = tuple[Any, ...]  # tensors, of which some may be None


def trainable(make: Callable[[], list[Any]]) -> Buffers:
    """Makes buffers outside inference mode, or a later training step could not save them."""
    if is_dynamo_compiling() or not torch.is_inference_mode_enabled():
        return tuple(make())
    with torch.inference_mode(False):
        return tuple(make())


def checked_once(owner: Any, record: Record) -> Record:
    """Checks a record of buffers that will go straight to C, and keeps it as `owner._checked`."""
    if not needs_dispatcher(record.offsets):  # type: ignore[attr-defined]
        record = owner._checked = record.checked()  # type: ignore[attr-defined]
    return record


def new_buffers(like: Tensor, *lengths: int) -> Buffers:
    if is_fake(like) or torch.is_inference_mode_enabled():
        return trainable(lambda: [like.new_empty(one, dtype=torch.int32) for one in lengths])
    return empty_vectors(lengths, torch.int32, like.get_device())


def move_buffers(buffers: Buffers, device: torch.device | str | int, non_blocking: bool) -> Buffers:
    to = {"device": torch.device(device), "non_blocking": non_blocking}
    return trainable(lambda: [None if one is None else one.to(**to) for one in buffers])


def load_buffers(
    kind: str,
    state: dict[str, Any],
    version: int,
    names: Sequence[str],
    is_well_formed: Callable[..., bool],
    is_consistent: Callable[..., bool],
) -> Buffers:
    """The buffers in a pickled state. `is_well_formed` tests their types and shapes, and
    `is_consistent` their values."""
    if state.get("format") != version:
        raise ValueError(
            f"{kind}: the stored format is {state.get('format')!r}, but this version reads "
            f"{version}; upgrade scatterops"
        )
    buffers: list[Any] = [state.get(name) for name in names]
    is_sound = is_well_formed(*buffers)
    if is_sound and not needs_dispatcher(buffers[0]) and not in_legacy_load():
        is_sound = is_consistent(*buffers)
    if not is_sound:
        raise ValueError(f"{kind}: the stored state is damaged; build the {kind} again")
    return trainable(
        lambda: [one.clone() if one is not None and one.is_inference() else one for one in buffers]
    )


def is_well_formed_csr(ids: Any, offsets: Any, *by_entry: Any) -> bool:
    """Whether stored buffers have dtypes and shapes that fit."""
    buffers = ids, offsets, *by_entry
    return (
        all(isinstance(one, Tensor) and one.dtype == torch.int32 for one in buffers)
        and (ids.dim() == 1 or ids.shape[1:] == (0,))
        and (offsets.dim() == 1 and len(offsets) > 0)
        and all(one.shape == ids.shape for one in by_entry)
        and all(one.device == ids.device for one in buffers)
    )


def is_consistent_csr(csr: CSR) -> bool:
    """Whether buffers of the right shapes hold what grouping their ids would give."""
    ids, offsets, sorted_ids, order = csr
    length = ids.shape[0]
    if offsets[0] < 0 or offsets[-1] > length or (offsets[1:] < offsets[:-1]).any():
        return False
    if ids.dim() != 1:  # only the offsets are known
        return order is None
    if offsets[0] != 0 or not ids_from_offsets(offsets, length).int().equal(
        ids if sorted_ids is None else sorted_ids
    ):
        return False
    if order is None or sorted_ids is None:
        return True
    if ((order < 0) | (order >= length)).any() or not ids.index_select(0, order).equal(sorted_ids):
        return False
    # With the right id at each place, entries that rise within each group are a permutation.
    return bool(((order[1:] > order[:-1]) | (sorted_ids[1:] != sorted_ids[:-1])).all())
