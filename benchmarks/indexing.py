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
    """4k x 4k indices along lines of 4k, or 1M x 16 along columns of 64k. None: a gather."""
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


def both_spreads(name: str, workload: str, build: partial[Case]) -> list[Row]:
    return [
        Row(name, workload, partial(build, spread="uniform"), speedup=1),
        Row(f"{name}z", f"{name} with Zipf indices", partial(build, spread="Zipf"), speedup=1),
    ]


ROWS = [
    Row("N1", "scatter_nd_ 16M distinct scalars into 512^3", partial(put, **CUBE), speedup=1),
    Row(
        "N2", "1M x 64 into 8 x 512 x 512 x 64", partial(put, **IMAGES), speedup=1.5, cpu_speedup=1
    ),
    Row("N3", "N1 with add", partial(put, **CUBE, reduction="add"), speedup=5),
    *both_spreads("N4", "gather_nd, N1's shapes", partial(look_up, **CUBE)),
    *both_spreads("N5", "gather_nd, N2's shapes", partial(look_up, **IMAGES)),
    *both_spreads("N6", "gather_elements 4k x 4k, axis 1", partial(elements, reduction=None)),
    *both_spreads("N7", "scatter_elements, N6's shapes", partial(elements, reduction="none")),
    *both_spreads("N8", "N7 with add", partial(elements, reduction="add")),
    Row(
        "N9",
        "scatter_elements 1M x 16 into 64k, axis 0",
        partial(elements, reduction="none", axis=0),
    ),
    Row("N10", "N9 with add", partial(elements, reduction="add", axis=0)),
]
