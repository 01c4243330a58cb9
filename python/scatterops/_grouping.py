"""The operators that take only an index: schemas, kernels and fake kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from scatterops import _native
from scatterops._arguments import MAX_SIZE
from scatterops._native import Index
from scatterops._routing import INDEX, define


def _define_grouping(
    schema: str, fill: Callable[[Index, Tensor, int], None], shapes: Callable[[int, int], Any]
) -> Callable[..., Any]:
    """An operator that takes a vector and a number, and returns the first parts of an `Index`."""

    def buffers(given: Tensor, number: int) -> tuple[Tensor, ...]:
        lengths = shapes(given.shape[0], number)
        return tuple(given.new_empty(length, dtype=torch.int32) for length in lengths)

    def kernel(given: Tensor, number: int) -> tuple[Tensor, ...]:
        with torch.inference_mode(False):  # or a later training step could not save them
            parts = buffers(given, number)
        fill((*parts, None, None)[:4], given, number)
        return parts

    return define(schema, kernel, buffers)


group = _define_grouping(
    "group(Tensor ids, SymInt size) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda groups, ids, size: _native.group("Groups", groups, ids, size),
    lambda length, size: (length, size + 1, length, length),
)
group_sorted = _define_grouping(
    "group_sorted(Tensor ids, SymInt size) -> (Tensor, Tensor)",
    lambda groups, ids, size: _native.group("Groups.from_sorted", groups, ids, size),
    lambda length, size: (length, size + 1),
)
group_offsets = _define_grouping(
    "group_offsets(Tensor offsets, SymInt length) -> (Tensor, Tensor)",
    lambda groups, offsets, _: _native.group_offsets("Groups.from_offsets", groups, offsets),
    lambda count, length: ((length, 0), count),
)


def _fake_rank(size: int | None, label: str, ids: Tensor, *_: Any) -> Tensor:
    return ids.new_empty(ids.shape[0], dtype=torch.int64)


def _rank(size: int | None, label: str, *index: Any) -> Tensor:
    out = _fake_rank(size, label, *index)
    _native.group_rank(label, out, index, MAX_SIZE if size is None else size)
    return out


group_rank = define(f"group_rank(SymInt? size, str label, {INDEX}) -> Tensor", _rank, _fake_rank)
