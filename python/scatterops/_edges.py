"""A graph's edges, sorted once, and message passing along them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scatterops import _arguments, _groups, _messages, _torch_private
from scatterops._checking import checked
from scatterops._groups import Groups
from scatterops._library import MAX_LENGTH
from scatterops._native import Index

_FORMAT = 1  # of the pickled state
_REDUCTIONS = ("sum", "mean", "min", "max")


class Edges:
    """A snapshot of the edges from `src_index` to `dst_index`, sorted by either end.

    `size` is the number of sources and of targets, or one number for both. An edge with -1 at
    either end is left out.
    """

    __module__ = "scatterops"  # the name that pickles store
    _sides: Index

    @checked
    def __init__(self, src_index: Tensor, dst_index: Tensor, size: int | Sequence[int]) -> None:
        src = _arguments.ids("Edges", "src_index", src_index)
        dst = _arguments.ids("Edges", "dst_index", dst_index, src.device)
        if dst.shape != src.shape:
            raise _arguments.wrong_shape(
                "Edges", "dst_index", dst, f"that of src_index, {list(src.shape)}"
            )
        sizes = size if isinstance(size, (tuple, list)) else (size, size)
        if len(sizes) != 2:
            raise ValueError(f"Edges: size is {size}, but needs to be (sources, targets)")
        counts = [_arguments.count("Edges", "size", one, MAX_LENGTH) for one in sizes]
        self._sides = _messages.group_edges(src, dst, *counts)

    @classmethod
    def _of(cls, sides: Index) -> "Edges":
        edges = object.__new__(cls)
        edges._sides = sides
        return edges

    @property
    def src(self) -> Groups:
        """The edges, grouped by source."""
        return Groups._of(self._sides[:4])

    @property
    def dst(self) -> Groups:
        """The edges, grouped by target."""
        return Groups._of(self._sides[5:9])

    @property
    def size(self) -> tuple[int, int]:
        """The number of sources, and of targets."""
        return self._sides[1].shape[0] - 1, self._sides[6].shape[0] - 1

    @property
    def device(self) -> torch.device:
        device: torch.device = self._sides[0].device
        return device

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Edges":
        """The same edges on `device`."""
        return self._of(_groups.moved(self._sides, device, non_blocking))

    def __repr__(self) -> str:
        return f"Edges(length={self._sides[0].shape[0]}, size={self.size}, device='{self.device}')"

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _FORMAT, **dict(zip(_messages.PARTS, self._sides, strict=True))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._sides = _groups.restored("Edges", state, _FORMAT, _messages.PARTS, _is_whole)


def _is_whole(sides: Index) -> bool:
    """Whether the buffers go together: any of those by edge could be a part of either `Groups`."""
    by_edge = [part for at, part in enumerate(sides) if at % 5 != 1]
    return all(
        part is not None and _groups.is_whole((sides[0], sides[offsets], part, part, None))
        for part in by_edge
        for offsets in (1, 6)
    )


def _weights(name: str, weight: Tensor, x: Tensor, length: int) -> Tensor:
    """[edges, heads], in the dtype in which `x` is accumulated."""
    _arguments.tensor(name, "weight", weight, x.device)
    if not _arguments.takes(weight.dtype, x.dtype):
        raise TypeError(f"{name}: weight is {weight.dtype}, but needs the dtype of x, {x.dtype}")
    if weight.shape == (length,):
        weight = weight.unsqueeze(1)
    elif x.dim() < 2 or weight.shape != (length, x.shape[1]):
        need = f"one for each edge, [{length}], or for each edge and head, [{length}, x.size(1)]"
        raise _arguments.wrong_shape(name, "weight", weight, need)
    wide = _arguments.accumulator(x.dtype)
    return weight if weight.dtype == wide else weight.to(wide)


@checked
def gather_scatter(
    x: Tensor, edges: Edges, reduce: str = "sum", *, weight: Tensor | None = None
) -> Tensor:
    """For each target, the "sum", "mean", "min" or "max" of `weight * x[source]` over its edges.

    `weight` is [E], or [E, H] for an `x` of [N, H, ...]. Neither this nor its gradients make a
    tensor of the edges' rows.
    """
    name = "gather_scatter"
    _arguments.number_type(name, _arguments.tensor(name, "x", x), "a reduction", "x")
    if not isinstance(edges, Edges):
        raise TypeError(f"{name}: edges is {type(edges).__name__}, but needs to be an Edges")
    _arguments.same_device(name, "edges", edges.device, x.device)
    _arguments.choice(name, "reduce", reduce, _REDUCTIONS)
    if x.dim() == 0 or x.shape[0] != edges.size[0]:
        raise _arguments.wrong_shape(name, "x", x, f"a row for each of {edges.size[0]} sources")
    if weight is not None:
        weight = _weights(name, weight, x, edges._sides[0].shape[0])
    out: Tensor = _messages.gather_scatter(x, weight, reduce, name, *edges._sides)
    return out


torch.serialization.add_safe_globals([Edges])
_torch_private.register_container(Edges, ("_sides",), Edges._of)
