"""Plans: the checks and structs of a gather or a sum, worked out once for each signature.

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
from scatterops._runtime.dispatch import PLAIN_CLASSES, is_plain
from scatterops._runtime.ffi import call
from scatterops._runtime.index import CSR, Index
from scatterops._runtime.library import MAX_LENGTH
from scatterops._runtime.structs import NUMBER_TYPES, array_at, contiguous_layout
from scatterops._runtime.torch_private import (
    Function,
    deterministic_algorithms_enabled,
    empty_strided,
    is_traced,
)

GATHER = object()  # in place of a size: the groups are the rows of `src`

# The dtype, device, dim and number of groups, and the `contiguous_layout` of `src` and the result.
Plan = tuple[torch.dtype, int, int, int, structs.Layout, structs.Layout]


class CCall(NamedTuple):
    """A C function that takes (context, out, src, index, options)."""

    function: Any
    label: str
    options: tuple[Any, Any]  # without and with `torch.use_deterministic_algorithms`


class LinearMap(NamedTuple):
    forward: CCall
    backward: CCall
    # Takes (grad, dim, size, index), where PyTorch must see the gradient or differentiate it again.
    backward_by_operators: Callable[[Tensor, int, int, Index], Tensor]


def find(src: Any, index: Any, dim: Any, size: Any) -> Plan | None:
    """The plan for these arguments, which may be anything. None if PyTorch must see the call, or if
    they need the full checks to convert or to refuse them."""
    if is_traced() or type(src) not in PLAIN_CLASSES or type(dim) is not int:
        return None
    try:
        if type(index) is CSR and type(index.offsets) is Tensor:
            length, index = index.ids.shape[:1], index.offsets
            groups = index.numel() - 1
        elif type(index) is Tensor:
            length, groups = index.shape, None
        else:
            return None
        if (
            (type(size) is int or size is None or size is GATHER)
            and index.data_ptr()
            and src.data_ptr()
        ):
            return _plan(
                src.shape,
                src.dtype,
                src.device,
                length,
                index.dtype,
                index.device,
                groups,
                dim,
                size,
            )
    except RuntimeError:  # a sparse or nested tensor, or a wrapper
        pass
    return None


@functools.lru_cache(maxsize=256)
def _plan(
    shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    index_shape: torch.Size,
    index_dtype: torch.dtype,
    index_device: torch.device,
    groups: int | None,
    dim: int,
    size: Any,
) -> Plan | None:
    """`groups` is the size of a `Groups`, or None for plain ids."""
    if not (
        dtype in NUMBER_TYPES
        and index_dtype in ID_TYPES
        and device == index_device
        and device.type in ("cuda", "cpu")
        and len(index_shape) == 1
        and -len(shape) <= dim < len(shape)
    ):
        return None
    dim, rows, length = dim % len(shape), shape[dim], index_shape[0]
    if size is GATHER:
        size, result_rows = rows, length
    elif rows == length:
        size = groups if size is None else size
        result_rows = size
    else:
        return None
    if size is None or size < 0 or groups not in (None, size) or max(size, length) > MAX_LENGTH:
        return None
    source = contiguous_layout(shape, dtype, dim, rows)
    result = contiguous_layout(shape, dtype, dim, result_rows)
    return dtype, device.index if device.type == "cuda" else -1, dim, size, source, result


def run(linear: LinearMap, plan: Plan, src: Tensor, index: Index) -> Tensor:
    if src.requires_grad and is_grad_enabled():
        return _Linear.apply(linear, plan, src, index)  # type: ignore[no-any-return]
    return _launch(linear.forward, plan, False, src, index)


def _launch(step: CCall, plan: Plan, is_backward: bool, src: Tensor, index: Index) -> Tensor:
    (function, label, options), (dtype, device, dim, size, source, result) = step, plan
    if is_backward:
        source, result = result, source
    address = src.data_ptr()
    if address % dtype.itemsize or src.is_neg() or not src.is_contiguous():
        _src, rows = structs.array_along(src, dim)
    else:
        rows = array_at(address, source[2])
    _ids, _, entries = structs.index(index, size)
    shape, strides, layout = result
    out: Tensor = empty_strided(shape, strides, dtype, device)
    chosen = options[deterministic_algorithms_enabled()]
    call(function, label, device, array_at(out.data_ptr(), layout), rows, entries, chosen)
    return out


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, linear: LinearMap, plan: Plan, src: Tensor, index: Index) -> Tensor:
        if type(index) is CSR:
            ctx.call = linear, plan, index
        else:
            ctx.call, ctx.to_save = (linear, plan, None), (index,)
        return _launch(linear.forward, plan, False, src, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor, None]:
        linear, plan, index = ctx.call
        index = index or ctx.saved_tensors[0]
        if is_traced() or is_grad_enabled() or not is_plain(grad):
            return None, None, linear.backward_by_operators(grad, *plan[2:4], index), None
        return None, None, _launch(linear.backward, plan, True, grad, index), None
