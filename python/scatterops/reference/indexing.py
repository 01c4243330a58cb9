"""ONNX's gathers and scatters."""

import math

import torch
from torch import Tensor

from .gather import gather
from .scatter import scatter_

REDUCTIONS = {"none": "assign", "add": "sum", "mul": "prod", "min": "min", "max": "max"}


def _ids(data: Tensor, coords: list[Tensor], grid: torch.Size) -> Tensor:
    """The row that each set of coordinates names, of those along the first dimensions."""
    ids = torch.zeros(grid, dtype=torch.int64, device=data.device)
    for coord, size in zip(coords, data.shape, strict=False):
        coord = coord.long()
        if ((coord < -size) | (coord >= size)).any():
            raise IndexError(f"indices holds a value that is out of range for size {size}")
        ids = ids * size + coord.where(coord >= 0, coord + size)
    return ids


def _places(grid: torch.Size, dim: int, device: torch.device) -> Tensor:
    return torch.arange(grid[dim], device=device).view(-1, *[1] * (len(grid) - dim - 1))


def _rows(tensor: Tensor, dims: int) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:dims]), *tensor.shape[dims:])


def as_rows(
    data: Tensor, indices: Tensor, axis: int | None, batch_dims: int = 0
) -> tuple[Tensor, Tensor]:
    """The data as rows, and the ids of those named: by elements along `axis`, or else by tuples."""
    if axis is None:
        grid = indices.shape[:-1]
        coords = [
            *(_places(grid, dim, data.device) for dim in range(batch_dims)),
            *indices.unbind(-1),
        ]
    else:
        grid = indices.shape
        coords = [_places(grid, dim, data.device) for dim in range(data.dim())]
        coords[axis] = indices
    return _rows(data, len(coords)), _ids(data, coords, grid)


def as_scatter(
    data: Tensor, indices: Tensor, updates: Tensor, axis: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The `out`, `src` and `index` of a `scatter_` that does the same to a copy."""
    rows, ids = as_rows(data, indices, axis)
    return rows.clone(), _rows(updates, ids.dim()), ids.flatten()


def gather_nd(data: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    return gather(*as_rows(data, indices, None, batch_dims))


def gather_elements(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return gather(*as_rows(data, indices, axis))


def scatter_nd(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    reduction: str = "none",
    *,
    deterministic: bool | None = None,
) -> Tensor:
    rows = scatter_(*as_scatter(data, indices, updates, None), 0, REDUCTIONS[reduction])
    return rows.reshape(data.shape).contiguous()


def scatter_nd_(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    reduction: str = "none",
    *,
    deterministic: bool | None = None,
) -> Tensor:
    return data.copy_(scatter_nd(data, indices, updates, reduction))


def scatter_elements(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    reduction: str = "none",
    *,
    deterministic: bool | None = None,
) -> Tensor:
    rows = scatter_(*as_scatter(data, indices, updates, axis), 0, REDUCTIONS[reduction])
    return rows.reshape(data.shape).contiguous()
