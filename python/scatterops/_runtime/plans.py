"""Plans: the checks and structs of a gather, a sum or a mean, worked out once for each signature.

These are the commonest calls in a training step, and their kernels are often quicker than Python's
checks. But the checks, and the structs except for their addresses, depend only on shapes, dtypes
and devices. A plan holds them for the forward and the backward call.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from scatterops._runtime import structs
from scatterops._runtime.checks import ID_TYPES
from scatterops._runtime.dispatch import LARGEST_OFFSET, PLAIN_CLASSES, is_plain
from scatterops._runtime.ffi import call
from scatterops._runtime.index import CSR, Index, ids_of
from scatterops._runtime.library import MAX_LENGTH
from scatterops._runtime.structs import NUMBER_TYPES, array_at, contiguous_layout, pack_index
from scatterops._runtime.torch_private import (
    Function,
    deterministic_algorithms_enabled,
    empty_strided,
    increment_versions,
    is_traced,
    share_storage,
)

GATHER = object()  # in place of a size: the groups are the rows of `src`


class _Plan(NamedTuple):
    # The arguments of `_launch` for each direction. They are plain tuples, which unpack faster.
    forward: tuple[Any, ...]
    backward: tuple[Any, ...]
    dim: int
    size: int
    ids: tuple[tuple[int, ...], torch.dtype]  # their shape and dtype
    result: tuple[tuple[int, ...], torch.dtype, torch.device]
    # Whether it gathers only a few rows of a source whose strides C may be unable to follow.
    may_copy_too_much: bool


class CCall(NamedTuple):
    """A C function that takes (context, out, src, index, options)."""

    function: Any
    label: str
    options: tuple[Any, Any]  # without and with `torch.use_deterministic_algorithms`


class Operation(NamedTuple):
    forward: CCall
    backward: CCall | None  # None if the gradient has no plan
    # Takes (grad, dim, size, index), where PyTorch must see the gradient or differentiate it again.
    backward_by_operators: Callable[[Tensor, int, int, Index], Tensor]
    # For a mean by plain ids, whose forward call leaves counts for the backward call. Takes their
    # address, and gives the options of both.
    options_with_counts: Callable[[int], tuple[Any, Any]] | None = None


def run(operation: Operation, src: Any, index: Any, dim: Any, size: Any) -> Tensor | None:
    """Makes the call by its plan. Its arguments may be anything: it returns None if PyTorch must
    see the call, or if they need the full checks to convert or to refuse them."""
    if is_traced() or type(src) not in PLAIN_CLASSES:
        return None
    needs_gradient = src.requires_grad and is_grad_enabled()
    if needs_gradient and operation.backward is None:
        return None
    plan = _find(src, index, dim, size)
    if plan is None or (plan.may_copy_too_much and not src.is_contiguous()):
        return None
    if needs_gradient:
        node = _Gather if size is GATHER else _Scatter
        return node.apply(operation, plan, src, index)  # type: ignore[no-any-return]
    return _launch(operation.forward, plan.forward, src, index)


def run_in_place(c_call: CCall, out: Any, src: Any, index: Any, dim: Any) -> Tensor | None:
    """As `run`, for a reduction into a contiguous `out` that needs no gradient."""
    if is_traced() or type(out) not in PLAIN_CLASSES or type(src) not in PLAIN_CLASSES:
        return None
    if type(dim) is not int:
        return None
    try:
        shape, address = out.shape, out.data_ptr()
        plan = _find(src, index, dim, shape[dim])
    except (RuntimeError, IndexError):  # `out` is not dense, or lacks that dimension
        return None
    if plan is None or (shape, out.dtype, out.device) != plan.result:
        return None
    if not (address > LARGEST_OFFSET or is_plain(out)):
        return None
    if address % out.itemsize or out.is_neg() or not out.is_contiguous():
        return None
    if (src.requires_grad or out.requires_grad) and is_grad_enabled():
        return None
    if share_storage(out, src) or share_storage(out, ids_of(index)):
        return None
    _launch(c_call, plan.forward, src, index, out)
    increment_versions((out,))
    return out  # type: ignore[no-any-return]


def _find(src: Tensor, index: Any, dim: Any, size: Any) -> _Plan | None:
    if type(dim) is not int or not (size is GATHER or type(size) is int or size is None):
        return None
    index_shape: tuple[int, ...]
    try:
        if type(index) is Tensor:
            ids, index_shape, groups = index, index.shape, None
        elif type(index) is CSR and type(ids := index.offsets) is Tensor:
            index_shape, groups = (index.ids.shape[0],), ids.numel() - 1
        else:
            return None
        is_surely_plain = src.data_ptr() > LARGEST_OFFSET and ids.data_ptr() > LARGEST_OFFSET
        if not (is_surely_plain or (is_plain(src) and is_plain(ids))):
            return None
        return _plan(
            src.shape, src.dtype, src.device, index_shape, ids.dtype, ids.device, groups, dim, size
        )
    except RuntimeError:  # a sparse or nested tensor, or a wrapper
        return None


@functools.lru_cache(maxsize=256)
def _plan(
    shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    index_shape: tuple[int, ...],
    index_dtype: torch.dtype,
    index_device: torch.device,
    groups: int | None,
    dim: int,
    size: Any,
) -> _Plan | None:
    """`groups` is the size of a `Groups`, or None for plain ids."""
    number = _device_number(dtype, device, index_dtype, index_device)
    if number is None or len(index_shape) != 1 or not -len(shape) <= dim < len(shape):
        return None
    rows, (length,) = shape[dim], index_shape
    if size is GATHER:
        size, result_rows = rows, length
    elif rows == length:
        size = groups if size is None else size
        result_rows = size
    else:
        return None
    if size is None or size < 0 or groups not in (None, size) or max(size, length) > MAX_LENGTH:
        return None
    dim %= len(shape)
    src_shape, src_strides, src_layout = contiguous_layout(shape, dtype, dim, rows)
    out_shape, out_strides, out_layout = contiguous_layout(shape, dtype, dim, result_rows)
    shared = dtype, dtype.itemsize, number, dim, length, size, NUMBER_TYPES[index_dtype]
    forward = *shared, src_layout, out_shape, out_strides, out_layout
    backward = *shared, out_layout, src_shape, src_strides, src_layout
    index, result = (index_shape, index_dtype), (out_shape, dtype, device)
    may_copy_too_much = len(shape) > 2 and structs.reads_little(shape.numel(), rows, length)
    return _Plan(forward, backward, dim, size, index, result, may_copy_too_much)


@functools.cache
def _device_number(
    dtype: torch.dtype, device: torch.device, index_dtype: torch.dtype, index_device: torch.device
) -> int | None:
    """As C counts devices. None unless a kernel takes these as they are."""
    if dtype in NUMBER_TYPES and index_dtype in ID_TYPES and device == index_device:
        return {"cuda": device.index, "cpu": -1}.get(device.type)
    return None


def _launch(
    c_call: CCall, known: tuple[Any, ...], src: Tensor, index: Any, out: Tensor | None = None
) -> Tensor:
    """`known` is what the plan knows of this call: everything but the addresses."""
    function, label, options = c_call
    dtype, itemsize, device, dim, length, size, id_type, src_layout, shape, strides, out_layout = (
        known
    )
    address = src.data_ptr()
    if address % itemsize or src.is_neg() or not src.is_contiguous():
        _src, source = structs.array_along(src, dim)
    else:
        source = array_at(address, src_layout)
    if type(index) is Tensor and index.is_contiguous() and not (address := index.data_ptr()) % 8:
        entries = pack_index(length, size, address, id_type, 1, 0, 0, 0)
    else:
        _ids, _, entries = structs.index(index, size)
    if out is None:
        out = empty_strided(shape, strides, dtype, device)
    chosen = options[deterministic_algorithms_enabled()]
    call(function, label, device, array_at(out.data_ptr(), out_layout), source, entries, chosen)
    return out


def _with_counts(operation: Any, counts: Tensor) -> Operation:
    forward, backward, backward_by_operators, options_with_counts = operation
    options = options_with_counts(counts.data_ptr())
    return Operation(
        CCall(forward.function, forward.label, options),
        CCall(backward.function, backward.label, options),
        backward_by_operators,
    )


class _PlannedNode(Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, plan: _Plan, src: Tensor, index: Index) -> Tensor:
        if operation.options_with_counts is not None:
            # The options hold only the address, so `ctx` keeps the tensor for the backward pass.
            ctx.counts = empty_strided((plan.size,), (1,), torch.int32, src.get_device())
            operation = _with_counts(operation, ctx.counts)
        if type(index) is CSR:
            ctx.call = operation, plan, index
        else:
            ctx.call, ctx.to_save = (operation, plan, None), (index,)
        return _launch(operation.forward, plan.forward, src, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor, None]:
        operation, plan, index = ctx.call
        is_planned = not (is_traced() or is_grad_enabled()) and is_plain(grad)
        if index is None:
            (index,) = ctx.saved_tensors  # which a hook for saved tensors may have converted
            is_planned = is_planned and (index.shape, index.dtype) == plan.ids
        if not is_planned:
            return (
                None,
                None,
                operation.backward_by_operators(grad, plan.dim, plan.size, index),
                None,
            )
        return None, None, _launch(operation.backward, plan.backward, grad, index), None


# Profilers and `grad_fn` show a node by its class's name.
class _Gather(_PlannedNode): ...


class _Scatter(_PlannedNode): ...
