"""An eager sum by an index of several dimensions, as one C call each way.

C reads the index as tuples of one coordinate, and repeats them where it is broadcast. So a source
of [B, C, N] with an index of [B, 1, N] is neither transposed nor given an expanded index, as it is
by `_layout`, which serves every other call.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from scatterops._capi import lib
from scatterops._debug import check
from scatterops._ops.scatter.operators import FILL, REDUCTIONS, pack_options
from scatterops._runtime import structs, tuples
from scatterops._runtime.checks import FLOAT_TYPES, ID_TYPES, size_of
from scatterops._runtime.dispatch import is_dense, is_plain
from scatterops._runtime.ffi import NO_FAULTS, call
from scatterops._runtime.library import MAX_LENGTH
from scatterops._runtime.structs import NULL, array_at
from scatterops._runtime.torch_private import (
    Function,
    deterministic_algorithms_enabled,
    empty_strided,
    is_traced,
)

_OPTIONS = [pack_options(REDUCTIONS["sum"], FILL, flag, 0, 0, 0) for flag in (False, True)]
# Takes (grad, index, shape of src, dim), where PyTorch must see the gradient.
Gather = Callable[[Tensor, Tensor, tuple[int, ...], int], Tensor]


class _Rows(NamedTuple):
    """The source or the result, as a contiguous tensor and as C's rows."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    rows: int
    inner: int
    array: bytes  # the part of its struct that follows the address


class _Plan(NamedTuple):
    src: _Rows
    out: _Rows
    dtype: torch.dtype
    dim: int
    index_shape: tuple[int, ...]
    index_strides: tuple[int, ...]
    index_dtype: torch.dtype
    ids: tuples.Reusable


def run(src: Any, index: Any, dim: Any, size: Any, gather: Gather) -> Any:
    """Its arguments may be anything. It returns None unless it serves the call."""
    if is_traced() or check.ENABLED or type(dim) is not int:
        return None
    if not (size is None or type(size) is int):
        return None
    if not (is_dense(src) and is_plain(index)) or index.is_nested or index.device != src.device:
        return None
    if src.dtype not in FLOAT_TYPES or index.dtype not in ID_TYPES or index.dim() < 2:
        return None
    if not structs.is_addressable(index):
        return None
    size = size_of("scatter", index) if size is None else size
    plan = _plan(src.shape, src.dtype, index.shape, index.stride(), index.dtype, dim, size)
    if plan is None:
        return None
    if src.requires_grad and is_grad_enabled():
        return _SumByElements.apply(plan, gather, src, index)
    return _sum(plan, src, index)


@functools.lru_cache(maxsize=256)
def _plan(
    shape: torch.Size,
    dtype: torch.dtype,
    index_shape: torch.Size,
    index_strides: tuple[int, ...],
    index_dtype: torch.dtype,
    dim: int,
    size: int,
) -> _Plan | None:
    dims = len(shape)
    if len(index_shape) > dims:
        return None
    if not -dims <= dim < dims or size <= 0 or not 0 < shape.numel() <= MAX_LENGTH:
        return None
    dim %= dims
    steps = []  # of the index, once it is expanded; torch_scatter aligns it from the left
    for at, wanted in enumerate(shape):
        given = index_shape[at] if at < len(index_shape) else 1
        if given not in (1, wanted):
            return None
        steps.append(0 if given == 1 else index_strides[at])
    while len(steps) > dim + 1 and steps[-1] == 0:  # there, whole rows are moved
        steps.pop()
    grid, out_shape = shape[: len(steps)], (*shape[:dim], size, *shape[dim + 1 :])
    repetition = tuples.repetition(grid, steps)
    if repetition is None or math.prod(out_shape) > MAX_LENGTH:
        return None
    struct = tuples.Reusable(index_dtype, out_shape[: len(steps)], grid, dim, repetition)
    inner = math.prod(shape[len(steps) :])
    src, out = (_rows(one, dtype, inner) for one in (tuple(shape), out_shape))
    return _Plan(src, out, dtype, dim, index_shape, index_strides, index_dtype, struct)


def _rows(shape: tuple[int, ...], dtype: torch.dtype, inner: int) -> _Rows:
    rows = math.prod(shape) // inner
    _, _, array = structs.contiguous_layout((rows, inner), dtype, 0, rows)
    return _Rows(shape, structs.contiguous_strides(*shape[1:]), rows, inner, array)


def _sum(plan: _Plan, src: Tensor, index: Tensor) -> Tensor:
    device, rows = src.get_device(), plan.out
    out: Tensor = empty_strided(rows.shape, rows.strides, plan.dtype, device)
    target, source = array_at(out.data_ptr(), rows.array), array_at(src.data_ptr(), plan.src.array)
    ids, options = plan.ids.at(index.data_ptr()), _OPTIONS[deterministic_algorithms_enabled()]
    call(lib.scatterops_scatter_nd, "scatter", device, target, NULL, source, ids, options)
    return out


class _SumByElements(Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, gather: Gather, src: Tensor, index: Tensor) -> Any:
        out = _sum(plan, src, index)
        # A copy, as the caller may change the index before the backward pass.
        stored = index if index.is_contiguous() else index.as_strided((plan.ids.stored,), (1,))
        ctx.call, ctx.to_save = (plan, gather), (stored.clone(),)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor, None]:
        (plan, gather), (stored,) = ctx.call, ctx.saved_tensors
        # A hook for saved tensors may have converted the index.
        is_same = stored.dtype == plan.index_dtype and stored.numel() == plan.ids.stored
        if (
            is_traced()
            or is_grad_enabled()
            or not (is_same and is_dense(stored) and is_plain(grad))
        ):
            index = stored.contiguous().as_strided(plan.index_shape, plan.index_strides)
            return None, None, gather(grad, index, plan.src.shape, plan.dim), None
        device, rows = grad.get_device(), plan.src
        result = empty_strided(rows.shape, rows.strides, plan.dtype, device)
        target, ids = array_at(result.data_ptr(), rows.array), plan.ids.at(stored.data_ptr())
        _grad, source = structs.array(grad, 1, plan.out.rows, plan.out.inner)
        call(lib.scatterops_gather_nd, NO_FAULTS, device, target, source, ids)
        return None, None, result, None
