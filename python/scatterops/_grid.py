"""A grid of cells: the cell of a point, and the place of a cell on a dense canvas."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from scatterops import _arguments, _grouping, _native, _torch_private
from scatterops._checking import checked

Points = Tensor | Sequence[Tensor]

# The points, the grid's values, and the frames' offsets or None.
Cloud = tuple[Tensor, tuple[float, ...], Tensor | None]


class VoxelGrid:
    """Cells of `voxel_size`, (x, y, z), over `point_range`, (x, y, z from, and then x, y, z to)."""

    __module__ = "scatterops"  # the name that pickles store

    def __init__(self, voxel_size: Iterable[float], point_range: Iterable[float]) -> None:
        sizes = _arguments.reals("VoxelGrid", "voxel_size", voxel_size, 3)
        self._values = sizes + _arguments.reals("VoxelGrid", "point_range", point_range, 6)
        self._shape = _native.grid_shape(*self._values)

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


def _joined(name: str, frames: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    if not frames:
        raise ValueError(f"{name}: points is an empty list, but needs at least one frame")
    first, ends = frames[0], [0]
    for at, frame in enumerate(frames):
        _arguments.points(name, frame, f"points[{at}]")
        _arguments.same_device(name, f"points[{at}]", frame.device, first.device)
        if frame.dtype != first.dtype:
            raise TypeError(f"{name}: points[{at}] is {frame.dtype}, but needs to be {first.dtype}")
        if frame.shape[1] != first.shape[1]:
            raise _arguments.wrong_shape(name, f"points[{at}]", frame, f"{first.shape[1]} columns")
        ends.append(ends[-1] + frame.shape[0])
    _arguments.check_length(name, "points", ends[-1])
    if _torch_private.is_watched() or (first.is_cuda and torch.cuda.is_current_stream_capturing()):
        # A CUDA graph cannot hold a copy from the host.
        offsets = torch.stack([first.new_full((), end, dtype=torch.int64) for end in ends])
    else:
        offsets = torch.tensor(ends, device="cpu").to(first.device, non_blocking=True)
    return torch.cat(list(frames)), offsets


def cloud_of(name: str, points: Points, grid: VoxelGrid, offsets: Tensor | None) -> Cloud:
    if not isinstance(grid, VoxelGrid):
        raise TypeError(f"{name}: grid is {type(grid).__name__}, but needs to be a VoxelGrid")
    if isinstance(points, (list, tuple)):
        if offsets is not None:
            raise ValueError(f"{name}: points is a list of frames, so offsets needs to be None")
        points, offsets = _joined(name, points)
    else:
        points = _arguments.points(name, points)
        offsets = None if offsets is None else _arguments.offsets(name, offsets, points.device)
    return points, grid._values, offsets


@checked
def voxel_coords(points: Points, grid: VoxelGrid, *, offsets: Tensor | None = None) -> Tensor:
    """Each point's cell as int32 z, y, x, or all -1 outside the grid.

    For a list of frames, or with their `offsets`, the frame's number comes first.
    """
    coords: Tensor = _grouping.voxel_coords(*cloud_of("voxel_coords", points, grid, offsets))
    return coords


@checked
def ravel_index(coords: Tensor, shape: Sequence[int]) -> Tensor:
    """The int64 place of each row of `coords` in a row-major array; -1 if it has a negative."""
    name = "ravel_index"
    coords = _arguments.integer_rows(name, "coords", coords)
    if not isinstance(shape, (list, tuple)):
        raise TypeError(f"{name}: shape is {shape!r}, but needs to be a tuple of sizes")
    sizes = [_arguments.count(name, "a size in shape", size) for size in shape]
    if coords.shape[1] != len(sizes):
        raise _arguments.wrong_shape(name, "coords", coords, f"{len(sizes)} columns, as shape has")
    places: Tensor = _grouping.ravel_index(coords, sizes)
    return places


torch.serialization.add_safe_globals([VoxelGrid])
