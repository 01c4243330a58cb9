"""Keeps what was computed from an `edge_index` for as long as that lives and stays the same."""

import weakref
from collections import OrderedDict
from typing import Any, NamedTuple

from torch import Tensor
from torch_geometric import EdgeIndex

from scatterops._runtime.torch_private import current_stream, version_of
from scatterops.compat._pyg_layers.calls import is_csr

MOST_GRAPHS = 256  # or a data set that stays in memory would have all its graphs' groupings kept


class _Entry(NamedTuple):
    reference: weakref.ref[Tensor]  # whose callback removes the entry
    state: list[Any]  # on the CPU, copies of the ids; on a GPU, what a write to them changes
    results: dict[Any, Any]


_entries: OrderedDict[int, _Entry] = OrderedDict()  # by the id() of an edge_index
is_enabled = True


def clear() -> None:
    _entries.clear()


def set_enabled(enabled: bool) -> None:
    global is_enabled
    is_enabled = enabled
    clear()


def _id_tensors(edge_index: Any) -> list[Tensor]:
    if type(edge_index) is EdgeIndex:
        return [edge_index.as_tensor()]
    if is_csr(edge_index):
        return [edge_index.crow_indices(), edge_index.col_indices()]
    return [edge_index]


def _gpu_state(edge_index: Tensor, tensors: list[Tensor]) -> list[Any] | None:
    """What changes with a write to the ids, and the stream, as results serve only their own."""
    try:
        state = [current_stream(edge_index.get_device()), version_of(edge_index)]
        for ids in tensors:
            state += version_of(ids), ids.data_ptr(), ids.shape, ids.stride()
    except RuntimeError:  # it was made in inference mode, and nothing counts the writes to it
        return None
    return state


def results_for(edge_index: Tensor) -> dict[Any, Any]:
    """A dictionary in which to keep results. It is empty unless the ids are as they were when it
    was filled. Its values must not refer to `edge_index`, which they would keep alive."""
    if not is_enabled:
        return {}
    key, tensors = id(edge_index), _id_tensors(edge_index)
    entry = _entries.get(key)
    state: list[Any] | None
    if edge_index.is_cpu:  # comparing is cheap beside a layer, and sees even NumPy's writes
        if entry and all(map(Tensor.equal, tensors, entry.state)):
            return entry.results
        state = [ids.clone() for ids in tensors]
    elif (state := _gpu_state(edge_index, tensors)) is None:
        return {}
    elif entry and entry.state == state:
        return entry.results
    reference = weakref.ref(edge_index, lambda _, entries=_entries: entries.pop(key, None))  # type: ignore[misc]
    entry = _entries[key] = _Entry(reference, state, {})
    if len(_entries) > MOST_GRAPHS:
        _entries.popitem(last=False)
    return entry.results
