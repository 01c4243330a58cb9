"""Histograms, and their operators. Weights are summed by the core, which gives their gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scatterops import _arguments, _native, _operators
from scatterops._checking import checked
from scatterops._groups import Groups, parts_of
from scatterops._library import MAX_LENGTH
from scatterops._routing import define


def _edge_type(x: Tensor, edges: Tensor | None) -> torch.dtype:
    """One that holds both samples and edges, or else float64, as in NumPy."""
    both = (x,) if edges is None else (x, edges)
    if all(one.is_floating_point() and one.dtype != torch.float64 for one in both):
        return torch.float32
    whole = x.dtype == torch.int64 and edges is not None and not edges.is_floating_point()
    return torch.int64 if whole else torch.float64


def _fake_bin_samples(
    x: Tensor, edges: Tensor | None, bins: int, each: bool, *_: Any
) -> tuple[Tensor, Tensor]:
    out = (
        x.new_empty(x.numel(), dtype=torch.int32) if each else x.new_empty(bins, dtype=torch.int64)
    )
    return out, x.new_empty(bins + 1 if edges is None else 0, dtype=_edge_type(x, None))


def _bin_samples(
    x: Tensor, edges: Tensor | None, bins: int, each: bool, *rest: Any
) -> tuple[Tensor, Tensor]:
    if edges is not None:
        edges = edges.to(_edge_type(x, edges))
        _check_rising(edges)
    out, even = _fake_bin_samples(x, edges, bins, each)
    _native.bin_samples(out, x, even if edges is None else edges, edges is not None, *rest)
    return out, even


def _check_rising(edges: Tensor) -> None:
    """A capture cannot wait for the answer. There, the kernel records a fault."""
    if edges.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    values = edges.cpu()
    rises = values[:-1] <= values[1:]
    if not rises.all():
        at = int((~rises).nonzero()[0])
        raise ValueError(
            f"histogram: bins goes from {values[at]} to {values[at + 1]} at position {at}, "
            "but needs edges that do not fall"
        )


# Gives the counts, or with `each` every sample's bin; and the even edges, if none are given.
bin_samples = define(
    "bin_samples(Tensor x, Tensor? edges, SymInt bins, bool each, float[]? range, bool closed) "
    "-> (Tensor, Tensor)",
    _bin_samples,
    _fake_bin_samples,
)


def _fake_count_ids(ids: Tensor, size: int) -> Tensor:
    return ids.new_empty(size, dtype=torch.int64)


def _count_ids(ids: Tensor, size: int) -> Tensor:
    counts = _fake_count_ids(ids, size)
    _native.bincount(counts, ids)
    return counts


count_ids = define("bincount(Tensor ids, SymInt size) -> Tensor", _count_ids, _fake_count_ids)


def _samples(name: str, value: object, device: torch.device | None = None) -> Tensor:
    given = _arguments.tensor("histogram", name, value, device)
    if given.dtype not in _native.SAMPLE_TYPES:
        types = ", ".join(map(str, _native.SAMPLE_TYPES))
        raise TypeError(f"histogram: {name} is {given.dtype}, but needs one of {types}")
    return given.detach() if given.is_floating_point() else given


def _check_weight(name: str, weight: Tensor, shape: Sequence[int], device: torch.device) -> None:
    if _arguments.tensor(name, "weight", weight, device).shape != shape:
        raise _arguments.wrong_shape(name, "weight", weight, f"one for each sample, {list(shape)}")
    _arguments.number_type(name, weight, "a sum", "weight")
    _arguments.check_length(name, "weight", weight.numel())


def _weigh(
    name: str, weight: Tensor, index: _native.Index, size: int, exact: bool | None
) -> Tensor:
    sums: Tensor = _operators.scatter(
        weight, None, 0, size, "sum", False, exact, 1, None, name, *index
    )
    return sums


@checked
def histogram(
    x: Tensor,
    bins: int | Tensor = 10,
    range: Sequence[float] | None = None,
    *,
    weight: Tensor | None = None,
    density: bool = False,
    closed: bool = True,
    deterministic: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """The counts of the finite elements of `x` in each bin, and the edges, both as NumPy's.

    `bins` is a tensor of edges, or a number of even bins over `range`, or else over the samples.
    The last bin includes its upper edge if it is `closed`.
    """
    name = "histogram"
    x, given = _samples("x", x), None
    if isinstance(bins, Tensor):
        given = _samples("bins", bins, x.device)
        if given.dim() != 1 or given.shape[0] < 2:
            raise _arguments.wrong_shape(name, "bins", given, "a vector of two edges or more")
        if range is not None:
            raise ValueError(f"{name}: bins is a tensor of edges, so range needs to be None")
        bins = given.shape[0] - 1
    bins = _arguments.count(name, "bins", bins, MAX_LENGTH, 1)
    span = None if range is None else _arguments.reals(name, "range", range, 2)
    density, closed = (
        _arguments.flag(name, "density", density),
        _arguments.flag(name, "closed", closed),
    )
    exact = _arguments.exactness(name, deterministic)
    if weight is not None:
        _check_weight(name, weight, x.shape, x.device)

    counts, even = bin_samples(x, given, bins, weight is not None, span, closed)
    edges = even if given is None else given
    if weight is not None:
        if density and weight.itemsize == 2:
            weight = weight.float()  # or the sums would be rounded, and might overflow
        counts = _weigh(name, weight.reshape(-1), (counts, None, None, None), bins, exact)
    if density:
        widths = (edges if edges.dtype in (torch.float32, torch.int64) else edges.double()).diff()
        counts = counts.double() / widths / counts.sum(dtype=torch.float64)
    return counts, edges


@checked
def bincount(
    index: Tensor | Groups,
    size: int | None = None,
    *,
    weight: Tensor | None = None,
    deterministic: bool | None = None,
) -> Tensor:
    """How many entries have each id, or the sum of their weights; an id of -1 is skipped.

    Without `size` or a `Groups`, the largest id is read back from the device.
    """
    name = "bincount"
    exact = _arguments.exactness(name, deterministic)
    if size is not None:
        size = _arguments.count(name, "size", size, MAX_LENGTH)
    if isinstance(index, Groups):
        parts, size = parts_of(name, index, index._starts, size, "size"), index.size
        if weight is None:
            return index.counts
    else:
        ids = _arguments.tensor(name, "index", index)
        countable = (
            ids.dim() == 1 and ids.dtype in _native.SAMPLE_TYPES and not ids.is_floating_point()
        )
        if weight is not None or not countable:
            ids = _arguments.ids(name, "index", ids)
        if size is None:
            size = _arguments.count(name, "size", _arguments.size_of(name, ids), MAX_LENGTH)
        if weight is None:
            counts: Tensor = count_ids(ids, size)
            return counts
        parts = (ids, None, None, None)
    _check_weight(name, weight, parts[0].shape[:1], parts[0].device)
    return _weigh(name, weight, parts, size, exact)
