"""Checked tensors in, C calls out. The only module that takes the address of a tensor.

`operation` is the name in messages. A backward pass gives None, and then no fault is recorded or
raised: its forward pass has reported the same index.
"""

import functools
import math
import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scatterops import _faults, _torch_private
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
FILL: int = lib.SCATTEROPS_FILL
REPLACE: int = lib.SCATTEROPS_REPLACE
UPDATE: int = lib.SCATTEROPS_UPDATE

_INDEX_BYTES = ffi.sizeof("scatterops_index")
_CONTEXT_BYTES = ffi.sizeof("scatterops_context")
_OPTIONS_BYTES = ffi.sizeof("scatterops_scatter_options")

# None for 1; an int for integer data; a tensor is on the data's device, in its accumulator's dtype.
Alpha = int | float | Tensor | None


class Index(NamedTuple):
    """A scatterops_index: plain if it has no `offsets`."""

    length: int
    size: int
    ids: Tensor | None
    sorted_ids: Tensor | None = None
    order: Tensor | None = None
    offsets: Tensor | None = None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[2:]

    @property
    def device(self) -> torch.device:
        return next(tensor for tensor in self.tensors if tensor is not None).device


class Reduction(NamedTuple):
    """What a scatter does."""

    reduce: str
    mode: int = FILL
    alpha: Alpha = None
    deterministic: bool = True


def addressable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its memory is misaligned or does not hold its values."""
    if _torch_private.is_lazy_zero(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.is_neg() or tensor.is_conj() or tensor.data_ptr() % tensor.element_size():
        return tensor.clone()
    return tensor


def _pointer(tensor: Tensor | None) -> Any:
    return ffi.NULL if tensor is None else ffi.cast("void *", tensor.data_ptr())


class _Array:
    """A tensor as outer x rows x inner, with `span` dimensions from `dim` as the rows.

    Keeps the copy that it makes of a layout that does not fold to that.
    """

    __slots__ = ("folded", "struct", "tensor")

    def __init__(self, tensor: Tensor, dim: int, span: int = 1) -> None:
        sizes = tuple(tensor.shape)
        outer, inner = math.prod(sizes[:dim]), math.prod(sizes[dim + span :])
        rows = math.prod(sizes[dim : dim + span])
        folded = addressable(tensor)
        if folded.is_contiguous():
            strides: tuple[int, ...] = (rows * inner, inner, 1)
        else:
            folded = folded.reshape(outer, rows, inner)
            strides = folded.stride()
        dtype = NUMBER_TYPES.get(tensor.dtype)
        if dtype is None:
            dtype = getattr(lib, f"SCATTEROPS_BYTES{tensor.element_size()}")
        self.tensor, self.folded = tensor, folded
        self.struct = ffi.new(
            "scatterops_array *", (_pointer(folded), dtype, outer, rows, inner, *strides)
        )

    def write_back(self) -> None:
        if self.folded.data_ptr() != self.tensor.data_ptr():
            self.tensor.copy_(self.folded.view(self.tensor.shape))


def _index(index: Index) -> Any:
    length, size, ids, sorted_ids, order, offsets = index
    if offsets is None and ids is not None:
        fields: tuple[Any, ...] = (_pointer(ids), NUMBER_TYPES[ids.dtype], ids.stride(0))
    else:
        fields = (
            _pointer(sorted_ids if order is None else ids),
            lib.SCATTEROPS_INT32,
            1,
            _pointer(sorted_ids),
            _pointer(order),
            _pointer(offsets),
        )
    return ffi.new("scatterops_index *", (_INDEX_BYTES, length, size, *fields))


def _scalar(alpha: Alpha) -> Any:
    if alpha is None:
        return ffi.NULL
    if isinstance(alpha, Tensor):
        return ffi.new("scatterops_scalar *", {"data": _pointer(alpha)})
    return ffi.new("scatterops_scalar *", {"integer" if isinstance(alpha, int) else "real": alpha})


@functools.cache
def _label(operation: str | None) -> Any:
    """Cached for good, as a fault record points to it."""
    return ffi.NULL if operation is None else ffi.new("char[]", operation.encode())


@functools.cache
def _parallel_for() -> Any:
    """PyTorch's own thread pool, as a second one would hang forked workers. Null before 2.10."""
    handle = lib.dlopen(os.fsencode(_torch_private.EXTENSION_PATH), os.RTLD_NOLOAD | os.RTLD_NOW)
    return ffi.cast("scatterops_parallel_for", lib.dlsym(handle, b"torch_parallel_for"))


def _call(operation: str | None, name: str, device: torch.device, *arguments: Any) -> None:
    context = ffi.new("scatterops_context *", (_CONTEXT_BYTES,))
    context.label = _label(operation)
    if device.type == "cpu":
        context.device = lib.SCATTEROPS_CPU
        context.parallel_for = _parallel_for()
        context.threads = torch.get_num_threads()
    else:
        context.device = device.index
        context.stream = ffi.cast("void *", _torch_private.current_stream(device.index))
    needed = ffi.new("int64_t *")
    raise_for(getattr(lib, f"scatterops_{name}_workspace")(context, *arguments, needed))
    if operation is not None and device.type == "cuda":
        context.fault = _faults.record_for(device.index)
    if needed[0]:
        workspace = torch.empty(needed[0], dtype=torch.uint8, device=device)
        context.workspace = _pointer(workspace)
        context.workspace_bytes = needed[0]
    raise_for(getattr(lib, f"scatterops_{name}")(context, *arguments))


def overlaps(tensor: Tensor, other: Tensor | None = None) -> bool:
    """Whether `tensor` shares memory with `other`, a view of its storage, or else with itself."""
    if other is not None and not _torch_private.share_storage(tensor, other):
        return False
    kept = []

    def layout(of: Tensor) -> Any:
        vectors = ffi.new("int64_t[]", tuple(of.shape)), ffi.new("int64_t[]", of.stride())
        kept.append(vectors)
        return ffi.new("scatterops_layout *", (_pointer(of), of.element_size(), of.dim(), *vectors))

    shared = ffi.new("int32_t *")
    second = ffi.NULL if other is None else layout(other)
    raise_for(lib.scatterops_overlap(layout(tensor), second, shared))
    return bool(shared[0])


def group(operation: str, groups: Index, index: Index) -> None:
    name = "group_sorted" if groups.order is None else "group"
    _call(operation, name, groups.device, _index(groups), _index(index))


def group_offsets(operation: str, groups: Index, offsets: Tensor) -> None:
    given = _Array(offsets, 0)
    _call(operation, "group_offsets", offsets.device, _index(groups), given.struct)


def gather(
    operation: str | None, out: Tensor, src: Tensor, index: Index, dim: int, alpha: Alpha
) -> None:
    target, source = _Array(out, dim, out.dim() - src.dim() + 1), _Array(src, dim)
    _call(
        operation, "gather", src.device, target.struct, source.struct, _index(index), _scalar(alpha)
    )
    target.write_back()


def gather_winners(out: Tensor, src: Tensor, index: Index, dim: int, arg: Tensor) -> None:
    """`out` is contiguous."""
    target, source, args = _Array(out, dim), _Array(src, dim), _Array(arg, dim)
    _call(
        None, "gather_winners", src.device, target.struct, source.struct, _index(index), args.struct
    )


def scatter(
    operation: str | None,
    out: Tensor,
    src: Tensor,
    index: Index,
    dim: int,
    how: Reduction,
    arg: Tensor | None = None,
) -> None:
    """`arg` is contiguous."""
    target, source = _Array(out, dim), _Array(src, dim)
    args = ffi.NULL if arg is None else _Array(arg, dim).struct
    alpha = _scalar(how.alpha)
    options = ffi.new(
        "scatterops_scatter_options *",
        (_OPTIONS_BYTES, REDUCTIONS[how.reduce], how.mode, how.deterministic, alpha, args),
    )
    _call(operation, "scatter", src.device, target.struct, source.struct, _index(index), options)
    target.write_back()
