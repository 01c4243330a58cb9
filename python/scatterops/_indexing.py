"""ONNX's ScatterND, GatherND, ScatterElements and GatherElements, as of opset 18."""

import math

from torch import Tensor

from scatterops import _arguments, _torch_private, _tuples
from scatterops._checking import checked

_REDUCTIONS = {"none": "assign", "add": "sum", "mul": "prod", "min": "min", "max": "max"}


def _options(
    name: str, data: Tensor, updates: Tensor, reduction: str, deterministic: bool | None
) -> tuple[str, bool | None, str]:
    _arguments.tensor(name, "updates", updates, data.device)
    if not _arguments.takes(data.dtype, updates.dtype):
        raise TypeError(
            f"{name}: updates is {updates.dtype}, but needs the dtype of data, {data.dtype}"
        )
    _arguments.choice(name, "reduction", reduction, _REDUCTIONS)
    if reduction != "none":
        _arguments.number_type(name, updates, reduction, "updates")
    return _REDUCTIONS[reduction], _arguments.exactness(name, deterministic), name


def _nd_tuples(name: str, data: Tensor, indices: Tensor, batch_dims: int) -> Tensor:
    """The indices as [*batches, tuples in each, k]."""
    _arguments.tensor(name, "indices", indices, _arguments.tensor(name, "data", data).device)
    most = data.dim() - batch_dims
    if indices.dim() == 0 or indices.shape[-1] > most:
        need = f"tuples of at most {most} coordinates along its last dimension"
        raise _arguments.wrong_shape(name, "indices", indices, need)
    *grid, columns = indices.shape
    if indices.shape[:batch_dims] != data.shape[:batch_dims]:
        need = f"the batch sizes of data, {list(data.shape[:batch_dims])}"
        raise _arguments.wrong_shape(name, "indices", indices, need)
    indices = _arguments.integers(name, "indices", indices, math.prod(grid))
    if len(grid) == batch_dims + 1:
        return indices
    return indices.reshape(*grid[:batch_dims], math.prod(grid[batch_dims:]), columns)


def _nd_updates(name: str, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    grid, row = indices.shape[:-1], data.shape[indices.shape[-1] :]
    if updates.shape != (*grid, *row):
        raise _arguments.wrong_shape(name, "updates", updates, f"{[*grid, *row]}")
    return updates if len(grid) == 1 else updates.reshape(math.prod(grid), *row)


@checked
def gather_nd(data: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    """The slices of `data` that the tuples along the last dimension of `indices` name.

    The first `batch_dims` dimensions of both are batches, within which the tuples count.
    """
    name = "gather_nd"
    dims = min(
        _arguments.tensor(name, "data", data).dim(),
        _arguments.tensor(name, "indices", indices).dim(),
    )
    batch_dims = _arguments.count(name, "batch_dims", batch_dims, max(dims - 1, 0))
    tuples = _nd_tuples(name, data, indices, batch_dims)
    rows: Tensor = _tuples.gather_nd(data, tuples, batch_dims, name)
    if tuples.dim() == indices.dim():
        return rows
    return rows.view((*indices.shape[:-1], *rows.shape[batch_dims + 1 :]))


@checked
def scatter_nd(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    reduction: str = "none",
    *,
    deterministic: bool | None = None,
) -> Tensor:
    """A copy of `data`, with `updates` at the tuples along the last dimension of `indices`.

    `reduction` is "add", "mul", "min", "max", or "none", under which the last duplicate wins.
    """
    name = "scatter_nd"
    tuples = _nd_tuples(name, data, indices, 0)
    options = _options(name, data, updates, reduction, deterministic)
    rows = _nd_updates(name, data, indices, updates)
    out: Tensor = _tuples.scatter_nd(rows, data, data.shape, tuples, 0, *options)
    return out


@checked
def scatter_nd_(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    reduction: str = "none",
    *,
    deterministic: bool | None = None,
) -> Tensor:
    """`scatter_nd` in place, which touches only what `indices` names. Returns `data`."""
    name = "scatter_nd_"
    tuples = _nd_tuples(name, data, indices, 0)
    options = _options(name, data, updates, reduction, deterministic)
    rows = _nd_updates(name, data, indices, updates)
    _arguments.unshared(name, "data", data, updates=updates, indices=indices)
    _arguments.changeable(name, "data", data)
    update = _tuples.scatter_nd_by_copy if _torch_private.in_transform() else _tuples.scatter_nd_
    update(rows, data, tuples, 0, *options)
    return data


def _element_tuples(name: str, data: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, int]:
    """The indices as tuples of one, without the last dimensions that they only repeat along."""
    _arguments.tensor(name, "indices", indices, _arguments.tensor(name, "data", data).device)
    axis = _arguments.dim(name, axis, data, "axis", "data")
    others = [dim for dim in range(data.dim()) if dim != axis]
    if indices.dim() != data.dim() or any(indices.shape[dim] > data.shape[dim] for dim in others):
        need = f"the dimensions of data, {list(data.shape)}, with no larger size except at the axis"
        raise _arguments.wrong_shape(name, "indices", indices, need)
    for dim in range(data.dim() - 1, axis, -1):
        if (
            indices.stride(dim) != 0
            or indices.shape[dim] != data.shape[dim]
            or data.shape[dim] == 0
        ):
            break
        indices = indices.select(dim, 0)
    return _arguments.integers(name, "indices", indices, indices.numel()).unsqueeze(-1), axis


@checked
def gather_elements(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """For each element of `indices`, that of `data` at its place, but at its value along `axis`."""
    name = "gather_elements"
    out: Tensor = _tuples.gather_nd(data, *_element_tuples(name, data, indices, axis), name)
    return out


@checked
def scatter_elements(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    reduction: str = "none",
    *,
    deterministic: bool | None = None,
) -> Tensor:
    """A copy of `data`, with each element of `updates` where `gather_elements` would read it.

    `reduction` is as for `scatter_nd`.
    """
    name = "scatter_elements"
    tuples = _element_tuples(name, data, indices, axis)
    options = _options(name, data, updates, reduction, deterministic)
    if updates.shape != indices.shape:
        need = f"that of indices, {list(indices.shape)}"
        raise _arguments.wrong_shape(name, "updates", updates, need)
    out: Tensor = _tuples.scatter_nd(updates, data, data.shape, *tuples, *options)
    return out
