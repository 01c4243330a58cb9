"""Rows for ONNX's gathers and scatters."""

import math
from functools import partial

import torch
from torch import Tensor

from benchmarks.rows import Case, Inputs, K, M, Row, memory_limit


def canvas(
    inputs: Inputs, shape: tuple[int, ...], length: int, spread: str
) -> tuple[Tensor, Tensor]:
    """Data, and tuples along its first three dimensions."""
    data = torch.randn(shape[0], inputs.count(shape[1]), *shape[2:], device=inputs.device)
    cells, length = math.prod(data.shape[:3]), inputs.count(length)
    places = Inputs(inputs.device).ids(length, cells, spread)[:length]
    return data, torch.stack(torch.unravel_index(places, data.shape[:3]), 1)


def put(inputs: Inputs, shape: tuple[int, ...], length: int, reduction: str = "none") -> Case:
    data, indices = canvas(inputs, shape, length, "permutation")
    updates, adds = torch.randn(len(indices), *shape[3:], device=inputs.device), reduction == "add"
    return Case(
        "scatter_nd_",
        {"data": data, "indices": indices, "updates": updates, "reduction": reduction},
        {"index_put_": partial(data.index_put_, indices.unbind(1), updates, adds)},
        indices.nbytes + (2 + adds) * updates.nbytes,
        memory_limit(len(indices), 0, updates),
    )


def look_up(inputs: Inputs, shape: tuple[int, ...], length: int, spread: str) -> Case:
    data, indices = canvas(inputs, shape, length, spread)
    index = partial(data.__getitem__, indices.unbind(1))
    return Case(
        "gather_nd",
        {"data": data, "indices": indices},
        {"indexing": index},
        indices.nbytes + 2 * index().nbytes,
        memory_limit(len(indices), 0, data[:0]),
    )


def elements(inputs: Inputs, reduction: str | None, spread: str = "uniform", axis: int = 1) -> Case:
    """4k x 4k indices along rows of 4k, or 1M x 16 along columns of 64k. None: a gather."""
    updates = inputs.values(4 * K, 4 * K) if axis else inputs.values(M, 16)
    data = torch.randn_like(updates) if axis else inputs.values(64 * K, 16)
    indices = (
        Inputs(inputs.device).ids(updates.numel(), data.size(axis), spread).view(updates.shape)
    )
    arguments = {"data": data, "indices": indices, "axis": axis}
    moved, limit = indices.nbytes + updates.nbytes, memory_limit(indices.numel(), 0, updates)
    if reduction is None:
        peers = {"gather": partial(data.gather, axis, indices)}
        return Case("gather_elements", arguments, peers, moved + data.nbytes, limit)
    peer = {"none": "scatter", "add": "scatter_add"}[reduction]
    return Case(
        "scatter_elements",
        {**arguments, "updates": updates, "reduction": reduction},
        {peer: partial(getattr(data, peer), axis, indices, updates)},
        moved + 2 * data.nbytes,
        limit,
    )


CUBE, IMAGES = (
    {"shape": (512, 512, 512), "length": 16 * M},
    {"shape": (8, 512, 512, 64), "length": M},
)


SCALARS, ROWS_OF_64 = "16M scalars of 512 x 512 x 512", "1M rows of 64 of 8 x 512 x 512"
SQUARE, COLUMNS = "4k x 4k along axis 1", "1M x 16 into 64k x 16 along axis 0"


def both_spreads(name: str, workload: str, build: partial[Case]) -> list[Row]:
    return [
        Row(name, workload, partial(build, spread="uniform")),
        Row(f"{name}-zipf", f"{workload}, Zipf indices", partial(build, spread="Zipf")),
    ]


ROWS = [
    Row("scatter-nd-scalars", f"scatter_nd_ to {SCALARS}", partial(put, **CUBE)),
    Row(
        "scatter-nd",
        f"scatter_nd_ to {ROWS_OF_64}",
        partial(put, **IMAGES),
        in_manual=True,
        on_cpu=True,
    ),
    Row(
        "scatter-nd-add", f"scatter_nd_ adding to {SCALARS}", partial(put, **CUBE, reduction="add")
    ),
    *both_spreads("gather-nd-scalars", f"gather_nd from {SCALARS}", partial(look_up, **CUBE)),
    *both_spreads("gather-nd", f"gather_nd from {ROWS_OF_64}", partial(look_up, **IMAGES)),
    *both_spreads(
        "gather-elements", f"gather_elements of {SQUARE}", partial(elements, reduction=None)
    ),
    *both_spreads(
        "scatter-elements", f"scatter_elements of {SQUARE}", partial(elements, reduction="none")
    ),
    *both_spreads(
        "scatter-elements-add",
        f"scatter_elements adding {SQUARE}",
        partial(elements, reduction="add"),
    ),
    Row(
        "scatter-elements-long",
        f"scatter_elements of {COLUMNS}",
        partial(elements, reduction="none", axis=0),
        in_manual=True,
    ),
    Row(
        "scatter-elements-long-add",
        f"scatter_elements adding {COLUMNS}",
        partial(elements, reduction="add", axis=0),
    ),
]
