"""The operators that make or group an index: schemas, kernels and fake kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from scatterops import _native
from scatterops._arguments import MAX_SIZE, read_count
from scatterops._native import Index
from scatterops._routing import CLOUD, INDEX, define


def _define_grouping(
    schema: str, fill: Callable[[Index, Tensor, int], None], shapes: Callable[[int, int], Any]
) -> Callable[..., Any]:
    """An operator that takes a vector and a number, and returns the first parts of an `Index`."""

    def buffers(given: Tensor, number: int) -> tuple[Tensor, ...]:
        lengths = shapes(given.shape[0], number)
        return tuple([given.new_empty(length, dtype=torch.int32) for length in lengths])

    def kernel(given: Tensor, number: int) -> tuple[Tensor, ...]:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # or a later training step could not save them
                return kernel(given, number)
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


def _fake_number_keys(keys: Tensor, mask: Tensor | None, size: int, *_: Any) -> tuple[Tensor, ...]:
    ids = keys.new_empty(keys.shape[0], dtype=torch.int32)
    return ids, keys.new_empty(size, keys.shape[1]), keys.new_empty(1, dtype=torch.int64)


def _number_keys(
    keys: Tensor, mask: Tensor | None, size: int, by_value: bool, skips: bool, label: str
) -> tuple[Tensor, ...]:
    results = _fake_number_keys(keys, mask, size)
    _native.number_keys(label, results, keys, mask, by_value, skips)
    return results


# Gives each row's id, `size` distinct rows, and how many of those there are.
number_keys = define(
    "number_keys(Tensor keys, Tensor? mask, SymInt size, bool sorted, bool skips_negative, "
    "str label) -> (Tensor, Tensor, Tensor)",
    _number_keys,
    _fake_number_keys,
)


def group_keys(
    label: str, keys: Tensor, mask: Tensor | None, size: int | None, *flags: bool
) -> tuple[Index, Tensor, Tensor]:
    """The groups of equal rows, the distinct rows, and their count, which is read without `size`.

    `flags` are the last ones of `number_keys`.
    """
    most = keys.shape[0] if size is None else size
    ids, distinct, count = number_keys(keys, mask, most, *flags, label)
    if size is None:
        most = read_count(count)
        distinct = distinct.narrow_copy(0, 0, most)
    return group(ids, most), distinct, count


def _fake_ravel_index(coords: Tensor, shape: Sequence[int]) -> Tensor:
    return coords.new_empty(coords.shape[0], dtype=torch.int64)


def _ravel_index(coords: Tensor, shape: Sequence[int]) -> Tensor:
    out = _fake_ravel_index(coords, shape)
    _native.ravel_index(out, coords, shape)
    return out


ravel_index = define(
    "ravel_index(Tensor coords, SymInt[] shape) -> Tensor", _ravel_index, _fake_ravel_index
)


def _fake_voxel_coords(points: Tensor, grid: Sequence[float], offsets: Tensor | None) -> Tensor:
    return points.new_empty(points.shape[0], 3 if offsets is None else 4, dtype=torch.int32)


def _voxel_coords(*cloud: Any) -> Tensor:
    coords = _fake_voxel_coords(*cloud)
    _native.voxel_coords(coords, *cloud)
    return coords


voxel_coords = define(f"voxel_coords({CLOUD}) -> Tensor", _voxel_coords, _fake_voxel_coords)


def _fake_number_voxels(
    max_voxels: int, points: Tensor, grid: Sequence[float], offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    inverse = points.new_empty(points.shape[0], dtype=torch.int64)
    return inverse, inverse.new_empty(2 if offsets is None else offsets.shape[0])


def _number_voxels(*arguments: Any) -> tuple[Tensor, Tensor]:
    results = _fake_number_voxels(*arguments)
    _native.number_voxels(*results, *arguments)
    return results


# Gives each point's voxel, and the bounds of each frame's voxels.
number_voxels = define(
    f"number_voxels(SymInt max_voxels, {CLOUD}) -> (Tensor, Tensor)",
    _number_voxels,
    _fake_number_voxels,
)
