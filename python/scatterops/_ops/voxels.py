"""Point clouds: the cell of each point, voxelization, and the place of a cell on a dense canvas."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scatterops._capi import lib
from scatterops._ops import public
from scatterops._ops.groups import group_keys
from scatterops._ops.padding import largest_count, to_padded_op
from scatterops._ops.scatter.operators import gather_rows, reduce_rows
from scatterops._portable import voxels as portable_form
from scatterops._portable.core import widened
from scatterops._runtime import checks, structs, torch_private
from scatterops._runtime.autograd import NO_GRADS, dense, save
from scatterops._runtime.dispatch import operator
from scatterops._runtime.ffi import NO_FAULTS, call
from scatterops._runtime.grids import grid_shape, pack_grid
from scatterops._runtime.library import MAX_LENGTH
from scatterops._runtime.structs import new_tensor
from scatterops._runtime.torch_private import Function, is_fake

Points = Tensor | Sequence[Tensor]


class VoxelGrid:
    """Cells of `voxel_size`, (x, y, z), over `point_range`, (low x, y, z, high x, y, z)."""

    __module__ = "scatterops"  # the name that pickles store

    def __init__(self, voxel_size: Iterable[float], point_range: Iterable[float]) -> None:
        sizes = checks.reals("VoxelGrid", "voxel_size", voxel_size, 3)
        self._values = sizes + checks.reals("VoxelGrid", "point_range", point_range, 6)
        self._shape = grid_shape(self._values)

    @property
    def voxel_size(self) -> tuple[float, ...]:
        return self._values[:3]

    @property
    def point_range(self) -> tuple[float, ...]:
        return self._values[3:]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The number of cells along x, y and z."""
        return self._shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VoxelGrid) and self._values == other._values

    def __hash__(self) -> int:
        return hash(self._values)

    def __repr__(self) -> str:
        return f"VoxelGrid(voxel_size={self.voxel_size}, point_range={self.point_range})"

    def __reduce__(self) -> tuple[Any, ...]:
        return VoxelGrid, (self.voxel_size, self.point_range)


class Voxels(NamedTuple):
    """What `voxelize` makes of N points in B frames: M voxels."""

    features: Tensor  # [M, max_points, C] padded with zeros, or [M, C] for the mean
    coords: Tensor  # int32 [M, 3] z, y, x; for a batch, [M, 4] with the frame first
    counts: Tensor  # int32 [M] kept points
    inverse: Tensor  # int64 [N] each point's voxel, or -1 where that is not kept
    slot: Tensor  # int64 [N] its place in the voxel, or -1 where the point is not kept
    offsets: Tensor  # int64 [B + 1] the bounds of each frame's voxels


# ---- Public functions ----


@public
def voxel_coords(points: Points, grid: VoxelGrid, *, offsets: Tensor | None = None) -> Tensor:
    """Each point's cell as int32 z, y, x, or all -1 outside the grid.

    For a list of frames, or with their `offsets`, the frame's number comes first.
    """
    points, offsets = _check_cloud("voxel_coords", points, grid, offsets)
    return _voxel_coords_op(points, grid._values, offsets)


@public
def ravel_index(coords: Tensor, shape: Sequence[int]) -> Tensor:
    """The int64 place of each row of `coords` in a row-major array; -1 if any is negative."""
    name = "ravel_index"
    coords = checks.integer_rows(name, "coords", coords)
    if not isinstance(shape, (list, tuple)):
        raise TypeError(f"{name}: shape is {shape!r}, but needs to be a tuple of sizes")
    sizes = [checks.count(name, "a size in shape", size) for size in shape]
    if coords.shape[1] != len(sizes):
        raise checks.wrong_shape(name, "coords", coords, f"{len(sizes)} columns, as shape has")
    return _ravel_index_op(coords, sizes)


@public
def voxelize(
    points: Points,
    grid: VoxelGrid,
    max_points: int,
    max_voxels: int,
    *,
    offsets: Tensor | None = None,
    reduce: str | None = None,
    static: bool = False,
) -> Voxels:
    """The first `max_voxels` voxels of each frame, each with its first `max_points` points.

    `points` is one frame, a list of them, or their rows with `offsets`. `reduce="mean"` averages
    each voxel's kept points. `static=True` gives `max_voxels` rows for each frame, with the unused
    ones last, and does not read the number of voxels back from the device.
    """
    name = "voxelize"
    points, offsets = _check_cloud(name, points, grid, offsets)
    max_points = checks.count(name, "max_points", max_points, MAX_LENGTH, 1)
    max_voxels = checks.count(name, "max_voxels", max_voxels, MAX_LENGTH)
    if reduce is not None and reduce != "mean":
        raise ValueError(f"{name}: reduce is {reduce!r}, but needs to be None or 'mean'")
    if checks.flag(name, "static", static):
        frames = 1 if offsets is None else offsets.shape[0] - 1
        size = checks.count(name, "frames x max_voxels", frames * max_voxels, MAX_LENGTH)
    inverse, bounds = _number_voxels_op(max_voxels, points, grid._values, offsets)
    if not static:
        size = checks.read_count(bounds[-1])
    features, coords, counts, slot = _fill_voxels_op(
        size, reduce is not None, inverse, bounds, max_points, points, grid._values, offsets
    )
    return Voxels(features, coords, counts, inverse, slot, bounds)


@public
def points_to_voxels(points: Tensor, coords: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """All the points of each distinct row of `coords` that has no negative value.

    Gives the voxels, padded with zeros to the largest, their coords and their int32 counts, in
    order of first appearance. Both sizes are read back from the device.
    """
    name = "points_to_voxels"
    if checks.tensor(name, "points", points).dim() == 0:
        raise checks.wrong_shape(name, "points", points, "a row for each point")
    length = points.shape[0]
    keys = checks.integer_rows(name, "coords", coords, points.device)
    if checks.differ(keys.shape[0], length):
        raise checks.wrong_shape(name, "coords", keys, f"a row for each of {length} points")
    csr, distinct, _ = group_keys(name, keys, None, skips_negative=True)
    size = distinct.shape[0]
    voxels, counts = to_padded_op(points, size, largest_count(name, csr, size), 0, name, csr)
    return voxels, distinct.to(coords.dtype), counts.int()


def _check_cloud(
    name: str, points: Points, grid: VoxelGrid, offsets: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Gives all the points as one tensor, and for a batch the offsets of its frames."""
    if not isinstance(grid, VoxelGrid):
        raise TypeError(f"{name}: grid is {type(grid).__name__}, but needs to be a VoxelGrid")
    if isinstance(points, (list, tuple)):
        if offsets is not None:
            raise ValueError(f"{name}: points is a list of frames, so offsets needs to be None")
        return _concatenate_frames(name, points)
    points = checks.points(name, points)
    return points, None if offsets is None else checks.offsets(name, offsets, points.device)


def _concatenate_frames(name: str, frames: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    if not frames:
        raise ValueError(f"{name}: points is an empty list, but needs at least one frame")
    first, ends = frames[0], [0]
    for at, frame in enumerate(frames):
        checks.points(name, frame, f"points[{at}]")
        checks.tensor(name, f"points[{at}]", frame, first.device)
        if frame.dtype != first.dtype:
            raise TypeError(f"{name}: points[{at}] is {frame.dtype}, but needs to be {first.dtype}")
        if frame.shape[1] != first.shape[1]:
            raise checks.wrong_shape(name, f"points[{at}]", frame, f"{first.shape[1]} columns")
        ends.append(ends[-1] + frame.shape[0])
    checks.length(name, "points", ends[-1])
    if torch_private.is_traced() or (first.is_cuda and torch.cuda.is_current_stream_capturing()):
        # A CUDA graph cannot hold a copy from the host.
        zero = torch.zeros((), dtype=torch.int64, device=first.device)
        offsets = torch.stack([zero + end for end in ends])
    else:
        offsets = torch.tensor(ends, device="cpu").to(first.device, non_blocking=True)
    return torch.cat(list(frames)), offsets


# ---- Operators. `grid` is the voxel size followed by the point range. ----

_CLOUD = "Tensor points, float[] grid, Tensor? offsets"
_pack_cloud = structs.packer("scatterops_cloud")
_pack_voxels = structs.packer("scatterops_voxels")


@functools.lru_cache(maxsize=256)
def _grid_struct(*values: float) -> tuple[bytes, int]:
    """The struct, and its address."""
    packed = pack_grid(*values)
    return packed, structs.address_of(packed)


def _cloud_struct(
    points: Tensor, grid: Sequence[float], offsets: Tensor | None
) -> tuple[Any, bytes]:
    (_points, array), (_offsets, frames) = structs.array_along(points), structs.array_along(offsets)
    _grid, grid_at = _grid_struct(*grid)
    float32_grid = b""  # C reads the float64 grid in its place
    cloud = _pack_cloud(array, float32_grid, structs.address_of(frames), grid_at)
    return (_points, _offsets, _grid, frames), cloud


@operator(f"voxel_coords({_CLOUD}) -> Tensor", portable_form.voxel_coords)
def _voxel_coords_op(points: Tensor, grid: Sequence[float], offsets: Tensor | None) -> Tensor:
    coords = new_tensor(points, (points.shape[0], 3 if offsets is None else 4), torch.int32)
    if not is_fake(points):
        (_kept, cloud), target = _cloud_struct(points, grid, offsets), structs.result(coords)
        call(lib.scatterops_voxel_coords, "voxel_coords", points.get_device(), target, cloud)
    return coords


@operator("ravel_index(Tensor coords, SymInt[] shape) -> Tensor", portable_form.ravel_index)
def _ravel_index_op(coords: Tensor, shape: list[int]) -> Tensor:
    out = new_tensor(coords, (coords.shape[0],), torch.int64)
    if not is_fake(coords):
        (_coords, given), target = structs.array_along(coords), structs.result(out)
        call(lib.scatterops_ravel_index, "ravel_index", out.get_device(), target, given, shape)
    return out


@operator(
    f"number_voxels(SymInt max_voxels, {_CLOUD}) -> (Tensor, Tensor)", portable_form.number_voxels
)
def _number_voxels_op(
    max_voxels: int, points: Tensor, grid: Sequence[float], offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Gives each point's voxel, and the bounds of each frame's voxels."""
    inverse = new_tensor(points, (points.shape[0],), torch.int64)
    bounds = new_tensor(points, (2 if offsets is None else offsets.shape[0],), torch.int64)
    if not is_fake(points):
        _kept, cloud = _cloud_struct(points, grid, offsets)
        voxels = _pack_voxels(max_voxels, inverse.data_ptr(), bounds.data_ptr(), *[0] * 7)
        call(lib.scatterops_number_voxels, "voxelize", points.get_device(), voxels, cloud)
    return inverse, bounds


@operator(
    "fill_voxels(SymInt size, bool mean, Tensor inverse, Tensor bounds, SymInt max_points, "
    f"{_CLOUD}) -> (Tensor, Tensor, Tensor, Tensor)",
    portable_form.fill_voxels,
)
def _fill_voxels_op(
    size: int,
    mean: bool,
    inverse: Tensor,
    bounds: Tensor,
    max_points: int,
    points: Tensor,
    grid: Sequence[float],
    offsets: Tensor | None,
) -> tuple[Tensor, ...]:
    """Takes the results of `number_voxels`, and gives features, coords, counts and slot."""
    length, width = points.shape
    results = (
        new_tensor(points, (size, width) if mean else (size, max_points, width), points.dtype),
        new_tensor(points, (size, 3 if offsets is None else 4), torch.int32),
        new_tensor(points, (size,), torch.int32),
        new_tensor(points, (length,), torch.int64),
    )
    if not is_fake(points):
        _kept, cloud = _cloud_struct(points, grid, offsets)
        inverse, bounds = inverse.contiguous(), bounds.contiguous()
        numbers = 0, inverse.data_ptr(), bounds.data_ptr()
        voxels = _pack_voxels(*numbers, max_points, size, mean, *map(Tensor.data_ptr, results))
        call(lib.scatterops_fill_voxels, "voxelize", points.get_device(), voxels, cloud)
    return results


@_fill_voxels_op.derivative
class _FillVoxels(Function):
    """Each point's voxel and slot count as constants. Its whole row, with x, y and z, is copied."""

    @staticmethod
    def forward(ctx: Any, run: Any, *arguments: Any) -> Any:
        ctx.size, ctx.mean, inverse, _, ctx.max_points, *_ = arguments
        results = _, _, counts, slot = run(*arguments)
        save(ctx, inverse, counts, slot)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return NO_GRADS
        (inverse, counts, slot), grad = ctx.saved_tensors, dense(grad)
        if ctx.mean:
            rows, ids = (widened(grad) / counts.clamp(1)[:, None]).to(grad.dtype), inverse
        else:
            rows = grad.reshape(ctx.size * ctx.max_points, grad.shape[2])
            ids = slot + inverse * ctx.max_points
        return *NO_GRADS[:6], gather_rows(rows, 0, ids.masked_fill(slot < 0, -1)), *NO_GRADS

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        (inverse, _, slot), (*_, of_points, _, _) = ctx.saved_tensors, tangents
        ids = inverse.masked_fill(slot < 0, -1)
        if ctx.mean:
            features = reduce_rows(of_points, 0, ctx.size, ids, "mean")
        else:
            features, _ = to_padded_op(of_points, ctx.size, ctx.max_points, 0, NO_FAULTS, ids)
        return features, None, None, None


Voxels.__module__ = "scatterops"  # the name that pickles store
torch.serialization.add_safe_globals([VoxelGrid, Voxels])
torch_private.register_named_tuple(Voxels)
