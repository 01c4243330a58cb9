"""Tensors as C structs.

A struct is passed as a list that holds the tuple of its fields, which CFFI builds on the stack.
"""

import math
from typing import Any

import torch
from torch import Tensor

from scatterops import _torch_private
from scatterops._capi import ffi, lib
from scatterops._library import raise_for

NUMBER_TYPES = {
    torch.float32: lib.SCATTEROPS_FLOAT32,
    torch.float64: lib.SCATTEROPS_FLOAT64,
    torch.float16: lib.SCATTEROPS_FLOAT16,
    torch.bfloat16: lib.SCATTEROPS_BFLOAT16,
    torch.int32: lib.SCATTEROPS_INT32,
    torch.int64: lib.SCATTEROPS_INT64,
}
REDUCTIONS = {
    name: getattr(lib, f"SCATTEROPS_{name.upper()}")
    for name in ("sum", "mean", "prod", "min", "max", "assign")
}
INDEX_BYTES = ffi.sizeof("scatterops_index")
OPTIONS_BYTES = ffi.sizeof("scatterops_scatter_options")
NULL = ffi.NULL
_OPAQUE_TYPES = {size: getattr(lib, f"SCATTEROPS_BYTES{size}") for size in (1, 2, 4, 8, 16)}

# The ids, offsets, sorted_ids and order of a scatterops_index. A plain index has only the first,
# and one that came sorted the first two. Beside bare offsets, ids has the shape [length, 0].
Index = tuple[Any, ...]

Struct = list[tuple[Any, ...]]


def is_addressable(tensor: Tensor) -> bool:
    """Whether its memory is aligned, and holds its values as they are."""
    return not (tensor.is_neg() or tensor.is_conj() or tensor.data_ptr() % tensor.itemsize)


def addressable(tensor: Tensor) -> Tensor:
    return tensor if is_addressable(tensor) else tensor.clone()


def dtype_of(tensor: Tensor) -> int:
    number: int | None = NUMBER_TYPES.get(tensor.dtype)
    return _OPAQUE_TYPES[tensor.itemsize] if number is None else number


def dense(tensor: Tensor, outer: int, rows: int, inner: int) -> Struct:
    return [(tensor.data_ptr(), dtype_of(tensor), outer, rows, inner, rows * inner, inner, 1)]


def fold(tensor: Tensor, outer: int, rows: int, inner: int) -> tuple[Tensor, Struct]:
    """The tensor as outer x rows x inner, and the view or copy that the struct points to."""
    tensor = addressable(tensor)
    if tensor.is_contiguous():
        return tensor, dense(tensor, outer, rows, inner)
    tensor = tensor.reshape(outer, rows, inner)
    return tensor, [(tensor.data_ptr(), dtype_of(tensor), outer, rows, inner, *tensor.stride())]


def matrix(tensor: Tensor) -> tuple[Tensor, Struct]:
    """Likewise, for a tensor whose rows are along dimension 0."""
    rows, *rest = tensor.shape
    return fold(tensor, 1, rows, math.prod(rest))


def fresh(tensor: Tensor) -> Struct:
    """The struct of such a tensor that has just been allocated."""
    rows, *rest = tensor.shape
    inner = math.prod(rest)
    return [(tensor.data_ptr(), dtype_of(tensor), 1, rows, inner, 0, inner, 1)]


def optional(tensor: Tensor | None) -> tuple[Tensor | None, Any]:
    """As `matrix`, with a pointer that can be a field of another struct."""
    if tensor is None:
        return None, NULL
    tensor, struct = matrix(tensor)
    return tensor, ffi.new("scatterops_array[]", struct)


def write_back(out: Tensor, folded: Tensor) -> None:
    if folded.data_ptr() != out.data_ptr():
        out.copy_(folded.view(out.shape))
    torch.autograd.graph.increment_version(out)


def index_struct(index: Index, size: int) -> tuple[Any, Struct]:
    """What the struct points to, and the struct."""
    ids, offsets, sorted_ids, order = index
    if offsets is None:
        ids = addressable(ids)
        return ids, [(INDEX_BYTES, ids.numel(), size, ids.data_ptr(), dtype_of(ids), *ids.stride())]
    length = ids.shape[0]
    address = buffer(ids, length) if ids.dim() == 1 else 0
    sorting = (address, 0) if order is None else (buffer(sorted_ids, length), buffer(order, length))
    plain = (INDEX_BYTES, length, size, address, lib.SCATTEROPS_INT32, 1)
    return index, [(*plain, *sorting, buffer(offsets, size + 1))]


def buffer(tensor: Tensor, length: int) -> int:
    """A part of a `Groups` may have been through a `tree_map`. Kernels check its contents."""
    if tensor.dtype is not torch.int32 or tensor.numel() != length or not tensor.is_contiguous():
        raise ValueError("Groups: a buffer is damaged; build the Groups again")
    return tensor.data_ptr()


def scalar(alpha: float, factor: Tensor | None) -> Any:
    """`factor`, where given, takes the place of `alpha`, and has the accumulator's dtype."""
    if factor is not None:
        if not factor.is_cpu:
            return ffi.new("scatterops_scalar *", {"data": factor.data_ptr()})
        alpha = factor.item()
    if alpha == 1:
        return NULL
    return ffi.new("scatterops_scalar *", (alpha, alpha if isinstance(alpha, int) else 0))


def overlaps(tensor: Tensor, other: Tensor | None = None) -> bool:
    """Whether `tensor` shares memory with `other`, a view of its storage, or else with itself."""
    if other is not None and not _torch_private.share_storage(tensor, other):
        return False

    def layout(of: Tensor) -> Struct:
        vectors = ffi.new("int64_t[]", tuple(of.shape)), ffi.new("int64_t[]", of.stride())
        return [(of.data_ptr(), of.itemsize, of.dim(), *vectors)]

    shared = ffi.new("int32_t *")
    second = NULL if other is None else layout(other)
    raise_for(lib.scatterops_overlap(layout(tensor), second, shared))
    return bool(shared[0])
