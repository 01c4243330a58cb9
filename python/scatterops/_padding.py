"""Groups as rows of one capacity, and back."""

import torch
from torch import Tensor

from scatterops import _arguments, _operators
from scatterops._checking import checked
from scatterops._groups import Groups, parts_and_size, parts_of
from scatterops._library import MAX_LENGTH
from scatterops._native import Index


def fullest(name: str, index: Index, size: int) -> int:
    """The most entries in a group. On CUDA, this waits for the device."""
    counts = _operators.counts(index, size, name)
    return _arguments.read_count(torch.nn.functional.pad(counts, (0, 1)).max())


@checked
def to_padded(
    src: Tensor,
    index: Tensor | Groups,
    size: int | None = None,
    capacity: int | None = None,
    *,
    fill: complex = 0,
) -> tuple[Tensor, Tensor]:
    """The first `capacity` rows of each group, as [size, capacity, ...], and how many there are.

    The other slots hold `fill`. Without `capacity`, that of the fullest group is read back from
    the device, as is the largest id without `size` or a `Groups`.
    """
    name = "to_padded"
    if _arguments.tensor(name, "src", src).dim() == 0:
        raise _arguments.wrong_shape(name, "src", src, "a row for each entry")
    fill = _arguments.fill(name, fill, src)
    if capacity is not None:
        capacity = _arguments.count(name, "capacity", capacity, MAX_LENGTH)
    parts, size = parts_and_size(name, src, index, 0, size, "size")
    size = _arguments.count(name, "size", size, MAX_LENGTH)
    capacity = fullest(name, parts, size) if capacity is None else capacity
    padded, counts = _operators.to_padded(src, size, capacity, fill, name, *parts)
    return padded, counts


@checked
def from_padded(padded: Tensor, index: Tensor | Groups) -> Tensor:
    """The inverse of `to_padded`. An entry in no group, or past the capacity, gets zeros."""
    name = "from_padded"
    if _arguments.tensor(name, "padded", padded).dim() < 2:
        raise _arguments.wrong_shape(name, "padded", padded, "[size, capacity, ...]")
    if isinstance(index, Groups):
        parts = parts_of(name, index, padded, padded.shape[0], "padded.size(0)")
    else:
        parts = (_arguments.ids(name, "index", index, padded.device), None, None, None)
    rows: Tensor = _operators.from_padded(padded, name, *parts)
    return rows
