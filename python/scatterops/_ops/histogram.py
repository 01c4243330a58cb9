"""`histogram` and `bincount`. Weights are summed by `scatter`, which also gives their gradient."""

from collections.abc import Sequence, Sized
from typing import Any

import torch
from torch import Tensor

from scatterops._capi import lib
from scatterops._ops import public
from scatterops._ops.groups import Groups, csr_of
from scatterops._ops.scatter.operators import Reduction, scatter_op
from scatterops._portable import histogram as portable_form
from scatterops._portable.core import differences
from scatterops._runtime import checks, structs
from scatterops._runtime.dispatch import operator
from scatterops._runtime.ffi import call
from scatterops._runtime.index import Index, ids_of
from scatterops._runtime.library import MAX_LENGTH
from scatterops._runtime.structs import new_tensor, pointer_to
from scatterops._runtime.torch_private import is_fake

_SAMPLE_TYPES = structs.NUMBER_TYPES | {
    torch.int8: lib.SCATTEROPS_INT8,
    torch.uint8: lib.SCATTEROPS_UINT8,
    torch.int16: lib.SCATTEROPS_INT16,
}


@public
def histogram(
    x: Tensor,
    bins: int | Tensor | Sequence[float] = 10,
    range: Sequence[float] | None = None,
    *,
    weight: Tensor | None = None,
    density: bool = False,
    closed: bool = True,
    deterministic: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """The counts of the finite elements of `x` in each bin, and the edges, both as NumPy's.

    `bins` holds the edges, or is a number of even bins over `range`, or else over the samples.
    The last bin includes its upper edge if `closed` is set.
    """
    name = "histogram"
    x, given = _check_samples("x", x), None
    if not isinstance(bins, (int, str, Tensor)) and isinstance(bins, Sized):
        bins = _as_edges(bins, x.device)
    # Under `torch.jit.trace`, a number that was taken from a shape is a 0-d tensor.
    if isinstance(bins, Tensor) and not (bins.dim() == 0 and torch.jit.is_tracing()):  # type: ignore[attr-defined]
        given = _check_samples("bins", bins, x.device)
        if given.dim() != 1 or given.shape[0] < 2:
            raise checks.wrong_shape(name, "bins", given, "a vector of two edges or more")
        if range is not None:
            raise ValueError(f"{name}: bins is a tensor of edges, so range needs to be None")
        bins = given.shape[0] - 1
    bins = checks.count(name, "bins", bins, MAX_LENGTH, 1)
    span = None if range is None else checks.reals(name, "range", range, 2)
    density, closed = checks.flag(name, "density", density), checks.flag(name, "closed", closed)
    deterministic = checks.deterministic(name, deterministic)
    if weight is not None:
        _check_weight(name, weight, x.shape, x.device)

    counts, even = _bin_samples_op(x, given, bins, weight is not None, span, closed)
    edges = even if given is None else given
    if weight is not None:
        if density and weight.itemsize == 2:
            weight = weight.float()  # or the sums would be rounded, and might overflow
        reduction = Reduction(0, bins, deterministic=deterministic, label=name)
        counts = scatter_op(weight.flatten(), None, reduction, counts)
    if density:
        widths = differences(
            edges if edges.dtype in (torch.float32, torch.int64) else edges.double()
        )
        counts = counts.double() / widths / counts.sum(0, keepdim=True, dtype=torch.float64)
    return counts, edges


@public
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
    deterministic = checks.deterministic(name, deterministic)
    if size is not None:
        size = checks.count(name, "size", size, MAX_LENGTH)
    ids: Index
    if isinstance(index, Groups):
        ids, size = csr_of(name, index, index.device, size, "size"), index.size
        if weight is None:
            return index.counts
    else:
        ids = checks.tensor(name, "index", index)
        countable = ids.dim() == 1 and ids.dtype in _SAMPLE_TYPES and not ids.is_floating_point()
        if weight is not None or not countable:
            ids = checks.ids(name, "index", ids)
        if size is None:
            size = checks.count(name, "size", checks.size_of(name, ids), MAX_LENGTH)
        if weight is None:
            return _bincount_op(ids, size)
    _check_weight(name, weight, ids_of(ids).shape[:1], ids_of(ids).device)
    return scatter_op(
        weight, None, Reduction(0, size, deterministic=deterministic, label=name), ids
    )


def _as_edges(values: Any, device: torch.device) -> Tensor:
    """A list or an array as a tensor, in the dtype that NumPy would give it."""
    if hasattr(values, "dtype"):
        return torch.tensor(values.copy(), device=device)  # PyTorch refuses negative strides
    if all(isinstance(value, int) for value in values):
        return torch.tensor(values, dtype=torch.int64, device=device)
    edges = checks.reals("histogram", "bins", values, len(values))
    return torch.tensor(edges, dtype=torch.float64, device=device)


def _check_samples(name: str, value: object, device: torch.device | None = None) -> Tensor:
    given = checks.tensor("histogram", name, value, device)
    if given.dtype not in _SAMPLE_TYPES:
        types = ", ".join(map(str, _SAMPLE_TYPES))
        raise TypeError(f"histogram: {name} is {given.dtype}, but needs one of {types}")
    return given.detach() if given.is_floating_point() else given


def _check_weight(name: str, weight: Tensor, shape: Sequence[int], device: torch.device) -> None:
    if checks.differ(checks.tensor(name, "weight", weight, device).shape, shape):
        raise checks.wrong_shape(name, "weight", weight, f"one for each sample, {list(shape)}")
    checks.number_type(name, weight, "a sum", "weight")
    checks.length(name, "weight", weight.numel())


# ---- Operators ----

_pack_bins = structs.packer("scatterops_bins")


def _samples_struct(x: Tensor, in_order: bool) -> tuple[Tensor, bytes]:
    """If their order does not matter, a transposed tensor's samples are read without a copy."""
    x, stride = structs.addressable(x), 1
    if not x.is_contiguous():
        if not in_order:
            x = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))
        x = x.reshape(-1)
        stride = x.stride(0)
    return x, structs.pack_array(
        x.data_ptr(), _SAMPLE_TYPES[x.dtype], 1, x.numel(), 1, 0, stride, 1
    )


@operator(
    "bin_samples(Tensor x, Tensor? edges, SymInt bins, bool each, float[]? range, bool closed) "
    "-> (Tensor, Tensor)",
    portable_form.bin_samples,
)
def _bin_samples_op(
    x: Tensor, edges: Tensor | None, bins: int, each: bool, span: Any, closed: bool
) -> tuple[Tensor, Tensor]:
    """Gives the counts, or with `each` every sample's bin; and even edges, if none are given."""
    out = new_tensor(x, (x.numel(),), torch.int32) if each else new_tensor(x, (bins,), torch.int64)
    even = new_tensor(x, (bins + 1 if edges is None else 0,), portable_form.edge_type(x, None))
    if is_fake(x):
        return out, even
    if edges is None:
        edges, spacing = even, lib.SCATTEROPS_GIVEN_RANGE if span else lib.SCATTEROPS_FOUND_RANGE
    else:
        edges, spacing = edges.to(portable_form.edge_type(x, edges)), lib.SCATTEROPS_GIVEN_EDGES
        edges = structs.addressable(edges).contiguous()
        _check_sorted(edges)
    _x, samples = _samples_struct(x, each)
    array = edges.numel() - 1, edges.data_ptr(), structs.NUMBER_TYPES[edges.dtype]
    options = _pack_bins(*array, spacing, closed, *(span or (0, 0)))
    function = lib.scatterops_find_bins if each else lib.scatterops_histogram
    call(function, "histogram", x.get_device(), pointer_to(out), samples, options)
    return out, even


def _check_sorted(edges: Tensor) -> None:
    """A graph capture cannot wait for the answer, so there the kernel records a fault instead."""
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


@operator("bincount(Tensor ids, SymInt size) -> Tensor", portable_form.bincount)
def _bincount_op(ids: Tensor, size: int) -> Tensor:
    counts = new_tensor(ids, (size,), torch.int64)
    if not is_fake(ids):
        (_ids, samples), device = _samples_struct(ids, True), ids.get_device()
        call(lib.scatterops_bincount, "bincount", device, pointer_to(counts), size, samples)
    return counts
