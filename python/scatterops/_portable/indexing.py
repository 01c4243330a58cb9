"""Gathers and scatters by tuples of coordinates. `_ops/indexing.py` describes the tuples."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from scatterops._portable import core
from scatterops._portable.gather import rows_of
from scatterops._portable.onnx import as_node, write_to
from scatterops._portable.scatter import scatter


def as_rows(tensor: Tensor, dims: int) -> Tensor:
    """With its first `dims` dimensions merged."""
    return tensor.flatten(0, dims - 1) if dims else tensor.unsqueeze(0)


def tuple_ids(tuples: Tensor, shape: Sequence[int], axis: int, label: str) -> Tensor:
    ids = tuples.new_zeros(tuples.shape[:-1]).long()
    coords = [core.positions(ids, dim) for dim in range(ids.dim())]
    coords[axis : axis + 1] = tuples.long().unbind(-1)
    for coord, size in zip(coords, shape[: len(coords)], strict=True):
        ids = ids * size + coord + (coord < 0).long() * size
    return ids.flatten()


def indexed_dims(tuples: Tensor) -> int:
    """How many of the data's dimensions the tuples address. The rest make a row."""
    return tuples.dim() - 2 + int(tuples.shape[-1])  # the number of coordinates never varies


def gather(data: Tensor, tuples: Tensor, axis: int, label: str) -> Tensor:
    dims = indexed_dims(tuples)
    rows = rows_of(as_rows(data, dims), tuple_ids(tuples, data.shape, axis, label))
    return rows.view((*tuples.shape[:-1], *data.shape[dims:]))


def scatter_into_copy(
    updates: Tensor, data: Tensor | None, shape: Sequence[int], tuples: Tensor, update: Any
) -> Tensor:
    axis, reduce, _, label = update
    old = as_rows(updates.new_zeros(shape) if data is None else data, indexed_dims(tuples))
    reduction = 0, old.shape[0], reduce, reduce != "assign", None, 1, None, label
    ids = tuple_ids(tuples, shape, axis, label)
    return scatter(as_rows(updates, tuples.dim() - 1), old, reduction, ids).view(shape)


def update(updates: Tensor, data: Tensor, tuples: Tensor, options: Any) -> None:
    write_to(data, scatter_into_copy(updates, data, data.shape, tuples, options), options.label)


def scatter_node(
    result: Tensor,
    op_type: str,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    reduction: str,
    **axis: int,
) -> Tensor:
    """`result` as a ScatterND or a ScatterElements node. A half type is reduced in float32."""
    start = data if reduction == "none" else core.widened(data)
    inputs = start, indices.long(), updates.to(start.dtype)
    return as_node(result.to(start.dtype), op_type, inputs, reduction=reduction, **axis).to(
        data.dtype
    )
