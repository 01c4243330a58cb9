"""Tensors as the structs of scatterops.h.

A struct is passed to C as packed bytes, which takes a fifth of the time that CFFI needs to build
one. It holds only addresses, so a function that may copy a tensor returns the copy beside the
struct. Callers keep that in a local whose name starts with an underscore until C has returned.
"""

import functools
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from scatterops._capi import ffi, lib
from scatterops._runtime import torch_private
from scatterops._runtime.dispatch import PLAIN_CLASSES, is_plain
from scatterops._runtime.index import CSR
from scatterops._runtime.library import raise_for
from scatterops._runtime.torch_private import empty_strided

NULL = ffi.NULL
NUMBER_TYPES = {
    torch.float32: lib.SCATTEROPS_FLOAT32,
    torch.float64: lib.SCATTEROPS_FLOAT64,
    torch.float16: lib.SCATTEROPS_FLOAT16,
    torch.bfloat16: lib.SCATTEROPS_BFLOAT16,
    torch.int32: lib.SCATTEROPS_INT32,
    torch.int64: lib.SCATTEROPS_INT64,
}
# The scatterops_dtype of every dtype. Those that are not numbers can only be copied.
C_TYPES = {
    dtype: getattr(lib, f"SCATTEROPS_BYTES{dtype.itemsize}")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
} | NUMBER_TYPES
_ELEMENTS = {dtype: (code, dtype.itemsize, dtype.is_complex) for dtype, code in C_TYPES.items()}
_POINTER_BYTES = ffi.sizeof("void *")
_INT32 = NUMBER_TYPES[torch.int32]


def _format_of(field: Any) -> str:
    """The `struct` module's code for a C type."""
    if field.kind == "struct":
        return f"0{'q' if ffi.alignof(field) == 8 else 'i'}{ffi.sizeof(field)}s"  # aligned
    codes = {"int32_t": "i", "int64_t": "q", "size_t": "N", "double": "d", "float[3]": "3f"}
    is_address = field.kind in ("pointer", "function") or field.cname == "uintptr_t"
    return "P" if is_address else codes[field.cname]


def packer(name: str) -> Callable[..., bytes]:
    """A function that packs a struct from all its fields in order, except for any `struct_size`.

    A pointer is given as an integer, and a nested struct as its packed bytes.
    """
    fields = dict(ffi.typeof(name).fields)
    layout = "".join(_format_of(field.type) for field in fields.values())
    padding = ffi.sizeof(name) - struct.calcsize(layout)
    pack = struct.Struct(f"{layout}{padding}x").pack
    return functools.partial(pack, ffi.sizeof(name)) if "struct_size" in fields else pack


pack_array = packer("scatterops_array")
pack_index = packer("scatterops_index")
_pack_scalar = packer("scatterops_scalar")
ABSENT = bytes(ffi.sizeof("scatterops_array"))  # an optional array within another struct


def address_of(packed: Any) -> int:
    """For a field that points to another struct, which the caller keeps. 0 for `NULL`."""
    return 0 if packed is NULL else int(ffi.cast("uintptr_t", ffi.from_buffer(packed)))


def pointer_to(tensor: Tensor) -> Any:
    """For a parameter that takes a bare pointer."""
    return ffi.cast("void *", tensor.data_ptr())


# ---- New tensors ----


def resized(tensor: Tensor, dim: int, size: int) -> tuple[int, ...]:
    """The tensor's shape, with `size` along `dim`."""
    shape = list(tensor.shape)
    shape[dim] = size
    return tuple(shape)


@functools.lru_cache(maxsize=256)
def contiguous_strides(*later_sizes: int) -> tuple[int, ...]:
    """Takes all sizes but the first, which they do not depend on, and which mini-batches vary."""
    sizes = [size or 1 for size in later_sizes]
    return tuple(math.prod(sizes[dim:]) for dim in range(len(sizes) + 1))


def new_tensor(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`like.new_empty(shape, dtype=dtype)`, but faster."""
    if type(like) not in PLAIN_CLASSES or like.is_meta or not shape:
        return like.new_empty(shape, dtype=dtype)
    tensor: Tensor = empty_strided(shape, contiguous_strides(*shape[1:]), dtype, like.get_device())
    return tensor


# ---- Arrays: tensors seen as outer x rows x inner ----


def is_addressable(tensor: Tensor) -> bool:
    """Whether its memory is aligned, and is not a lazily negated or conjugated view."""
    return not (tensor.is_neg() or tensor.is_conj() or tensor.data_ptr() % tensor.itemsize)


def addressable(tensor: Tensor) -> Tensor:
    return tensor if is_addressable(tensor) else tensor.clone()


def array(tensor: Tensor, outer: int, rows: int, inner: int) -> tuple[Tensor, bytes]:
    """The tensor is copied if it is not addressable, or cannot be viewed in that shape."""
    address, (code, itemsize, is_complex) = tensor.data_ptr(), _ELEMENTS[tensor.dtype]
    if address % itemsize or tensor.is_neg() or (is_complex and tensor.is_conj()):
        return array(tensor.clone(), outer, rows, inner)
    if tensor.is_contiguous():
        return tensor, pack_array(address, code, outer, rows, inner, rows * inner, inner, 1)
    if tensor.shape == (rows, inner):
        return tensor, pack_array(address, code, outer, rows, inner, 0, *tensor.stride())
    tensor = tensor.reshape(outer, rows, inner)
    return tensor, pack_array(tensor.data_ptr(), code, outer, rows, inner, *tensor.stride())


def is_copied(tensor: Tensor, *starts: int) -> bool:
    """Whether `array` would copy the tensor, if its rows and its inner part start at these
    dimensions."""
    if not is_addressable(tensor):
        return True
    for first, end in itertools.pairwise((0, *starts, tensor.dim())):
        steps = [
            (tensor.shape[dim], tensor.stride(dim))
            for dim in range(first, end)
            if tensor.shape[dim] > 1
        ]
        if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(steps)):
            return True
    return False


def reads_little(elements: int, rows: int, length: int) -> bool:
    """Whether picking `length` of a source's rows with PyTorch's indexing costs less than copying
    it whole. Its launches cost about as much as 2^20 elements, and each id as much as 16."""
    return elements > 2**20 + length * (elements // max(rows, 1) + 16)


def array_along(tensor: Tensor | None, dim: int = 0) -> tuple[Tensor | None, Any]:
    """`array`, with the rows along `dim`. None gives `NULL`."""
    return (None, NULL) if tensor is None else array(tensor, *split_shape(tensor.shape, dim))


def arrays_by_heads(tensors: Sequence[Any], split: int = 2) -> tuple[list[Any], list[bytes]]:
    """Each tensor of [rows, heads..., width...] as heads x rows x width, where the width starts at
    dimension `split`; None gives `ABSENT`. First comes what to keep alive: the tensors, and any
    copies that are made as by `array`."""
    kept, arrays = [*tensors], []
    for tensor in tensors:
        if tensor is None:
            arrays.append(ABSENT)
            continue
        address, (code, itemsize, _) = tensor.data_ptr(), _ELEMENTS[tensor.dtype]
        if address % itemsize or tensor.is_neg():
            kept.append(tensor := tensor.clone())
            address = tensor.data_ptr()
        # The first two cases merge no dimensions, which saves a slow `reshape`.
        shape = tensor.shape
        if len(shape) == 3 and split == 2:
            (rows, heads, width), (row_stride, head_stride, stride) = shape, tensor.stride()
        elif len(shape) == 2:
            (rows, columns), (row_stride, step) = shape, tensor.stride()
            heads, width, head_stride, stride = (
                (columns, 1, step, 1) if split == 2 else (1, columns, 0, step)
            )
        else:
            rows, heads, width = shape[0], math.prod(shape[1:split]), math.prod(shape[split:])
            kept.append(tensor := tensor.reshape(rows, heads, width))
            address, (row_stride, head_stride, stride) = tensor.data_ptr(), tensor.stride()
        arrays.append(
            pack_array(address, code, heads, rows, width, head_stride, row_stride, stride)
        )
    return kept, arrays


def result(tensor: Tensor, dim: int = 0) -> Any:
    """`array_along` for a tensor that the kernel has just allocated, and that so is not copied."""
    return array_along(tensor, dim)[1]


@functools.lru_cache(maxsize=256)
def split_shape(shape: tuple[int, ...], dim: int) -> tuple[int, int, int]:
    """Outer, rows and inner: the elements before `dim`, along it, and after it."""
    sizes = tuple(shape)  # a `torch.Size` is slow to slice
    return math.prod(sizes[:dim]), sizes[dim], math.prod(sizes[dim + 1 :])


# A contiguous tensor's shape and strides, and the bytes of its array that follow the address.
Layout = tuple[tuple[int, ...], tuple[int, ...], bytes]
# The struct of an array, from its address and those bytes.
array_at = struct.Struct(f"P{ffi.sizeof('scatterops_array') - _POINTER_BYTES}s").pack


def contiguous_layout(shape: tuple[int, ...], dtype: torch.dtype, dim: int, rows: int) -> Layout:
    """The `Layout` of a contiguous tensor of this shape, but with `rows` along `dim`."""
    sizes = list(shape)
    sizes[dim] = rows
    outer, inner = math.prod(sizes[:dim]), math.prod(sizes[dim + 1 :])
    if rows * inner >= 2**63:  # PyTorch raises the same type for a tensor that it cannot allocate
        raise RuntimeError(
            f"a result of shape {sizes} is too large; for ids that are hashes or otherwise far "
            "apart, use Groups.from_keys"
        )
    whole = pack_array(0, C_TYPES[dtype], outer, rows, inner, rows * inner, inner, 1)
    return tuple(sizes), contiguous_strides(*sizes[1:]), whole[_POINTER_BYTES:]


def finish_write(out: Tensor, written: Tensor) -> Tensor:
    """After C has written to what `array` made of `out`: copies that back if it is a copy, and
    tells autograd that `out` has changed."""
    if written is not out and written.data_ptr() != out.data_ptr():
        out.copy_(written.view(out.shape))
    torch_private.increment_versions((out,))
    return out


def overlaps(tensor: Tensor, other: Tensor | None = None) -> bool:
    """Whether `tensor` shares memory with `other`, a view of its storage, or else with itself."""
    if other is not None and not torch_private.share_storage(tensor, other):
        return False
    vectors: list[Any] = []

    def layout(of: Tensor) -> Any:
        vectors.extend(ffi.new("int64_t[]", tuple(values)) for values in (of.shape, of.stride()))
        return ffi.new("scatterops_layout *", (of.data_ptr(), of.itemsize, of.dim(), *vectors[-2:]))

    shared = ffi.new("int32_t *")
    second = NULL if other is None else layout(other)
    raise_for(lib.scatterops_overlap(layout(tensor), second, shared))
    return bool(shared[0])


# ---- Indices and scalars ----


def index(given: Any, size: int) -> tuple[Any, int, bytes]:
    """For an `Index` of `size` groups, returns what to keep alive during the call, the number of
    entries, and the struct."""
    if type(given) is CSR:
        return given, *grouped_index(given)
    address, length, (code, itemsize, _) = given.data_ptr(), given.numel(), _ELEMENTS[given.dtype]
    if address % itemsize:
        return index(given.clone(), size)
    stride = 1 if given.is_contiguous() else given.stride(0)
    return given, length, pack_index(length, size, address, code, stride, 0, 0, 0)


def grouped_index(csr: Any) -> tuple[int, bytes]:
    """The number of entries and the struct, for a record that has the fields of a `CSR`."""
    ids, offsets, sorted_ids, order = csr[:4]
    length, address = ids.shape[0], ids.data_ptr()  # null if only the offsets are known
    sorting = (address, 0) if order is None else (sorted_ids.data_ptr(), order.data_ptr())
    size = offsets.numel() - 1
    return length, pack_index(length, size, address, _INT32, 1, *sorting, offsets.data_ptr())


def scalar(alpha: float, factor: Tensor | None) -> Any:
    """`factor`, if given, replaces `alpha`, and has the accumulator's dtype. 1 gives `NULL`."""
    if factor is not None:
        if factor.is_cuda and is_plain(factor):
            return _pack_scalar(0, 0, factor.data_ptr())
        alpha = factor.item()
    return NULL if alpha == 1 else _pack_scalar(alpha, alpha if isinstance(alpha, int) else 0, 0)
