"""Histograms."""

from collections.abc import Sequence

import torch
from torch import Tensor

from scatterops._capi import ffi, lib
from scatterops._native.calls import call
from scatterops._native.structs import NUMBER_TYPES, Struct, addressable

SAMPLE_TYPES = {
    **NUMBER_TYPES,
    torch.int8: lib.SCATTEROPS_INT8,
    torch.uint8: lib.SCATTEROPS_UINT8,
    torch.int16: lib.SCATTEROPS_INT16,
}

_BINS_BYTES = ffi.sizeof("scatterops_bins")


def _samples(x: Tensor, in_order: bool) -> tuple[Tensor, Struct]:
    """Where order does not matter, that of memory spares a transposed tensor its copy."""
    x = addressable(x)
    stride = 1
    if not x.is_contiguous():
        if not in_order:
            x = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))
        x = x.reshape(-1)
        stride = x.stride(0)
    return x, [(x.data_ptr(), SAMPLE_TYPES[x.dtype], 1, x.numel(), 1, 0, stride, 1)]


def bin_samples(
    out: Tensor, x: Tensor, edges: Tensor, given: bool, span: Sequence[float] | None, closed: bool
) -> None:
    """An int64 `out` gets the counts, and an int32 one each sample's bin."""
    each = out.dtype == torch.int32
    _x, samples = _samples(x, each)
    edges = addressable(edges).contiguous()
    even = lib.SCATTEROPS_FOUND_RANGE if span is None else lib.SCATTEROPS_GIVEN_RANGE
    spacing = lib.SCATTEROPS_GIVEN_EDGES if given else even
    array = (edges.numel() - 1, edges.data_ptr(), NUMBER_TYPES[edges.dtype])
    bins = [(_BINS_BYTES, *array, spacing, closed, *(span or ()))]
    function = lib.scatterops_find_bins if each else lib.scatterops_histogram
    call(function, "histogram", x, ffi.cast("void *", out.data_ptr()), samples, bins)


def bincount(counts: Tensor, ids: Tensor) -> None:
    _ids, samples = _samples(ids, True)
    to = ffi.cast("int64_t *", counts.data_ptr())
    call(lib.scatterops_bincount, "bincount", ids, to, counts.numel(), samples)
