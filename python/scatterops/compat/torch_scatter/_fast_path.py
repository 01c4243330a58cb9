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
from scatterops._runtime.structs import NULL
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


class _Plan(NamedTuple):
    src: _Rows
    out: _Rows
    dim: int
    index_shape: tuple[int, ...]
    index_strides: tuple[int, ...]
    index_dtype: torch.dtype
    ids: tuples.Reusable


def run(src: Any, index: Any, dim: Any, size: Any, gather: Gather) -> Any:
    """Its arguments may be anything. It returns None unless it serves the call."""
    if (
        is_traced()
        or check.ENABLED
        or type(dim) is not int
        or not (size is None or type(size) is int)
    ):
        return None
    if not (is_dense(src) and is_plain(index)) or index.is_nested or index.device != src.device:
        return None
    if src.dtype not in FLOAT_TYPES or index.dtype not in ID_TYPES or index.dim() < 2:
        return None
    if not structs.is_addressable(index):
        return None
    size = size_of("scatter", index) if size is None else size
    plan = _plan(src.shape, index.shape, index.stride(), index.dtype, dim, size)
    if plan is None:
        return None
    if src.requires_grad and is_grad_enabled():
        return _SumByElements.apply(plan, gather, src, index)
    return _sum(plan, src, index)


@functools.lru_cache(maxsize=256)
def _plan(
    shape: torch.Size,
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
    src, out = (
        _Rows(one, structs.contiguous_strides(*one[1:]), math.prod(one) // inner, inner)
        for one in (tuple(shape), out_shape)
    )
    return _Plan(src, out, dim, index_shape, index_strides, index_dtype, struct)


def _new_result(like: Tensor, rows: _Rows) -> tuple[Tensor, bytes]:
    result = empty_strided(rows.shape, rows.strides, like.dtype, like.get_device())
    return structs.array(result, 1, rows.rows, rows.inner)


def _sum(plan: _Plan, src: Tensor, index: Tensor) -> Tensor:
    (out, target), ids = _new_result(src, plan.out), plan.ids.at(index.data_ptr())
    _src, source = structs.array(src, 1, plan.src.rows, plan.src.inner)
    options = _OPTIONS[deterministic_algorithms_enabled()]
    call(lib.scatterops_scatter_nd, "scatter", src.get_device(), target, NULL, source, ids, options)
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
        is_same = (stored.dtype, stored.numel()) == (
            plan.index_dtype,
            plan.ids.stored,
        ) and is_dense(stored)
        if is_traced() or is_grad_enabled() or not (is_same and is_plain(grad)):
            index = stored.contiguous().as_strided(plan.index_shape, plan.index_strides)
            return None, None, gather(grad, index, plan.src.shape, plan.dim), None
        (result, target), ids = _new_result(grad, plan.src), plan.ids.at(stored.data_ptr())
        _grad, source = structs.array(grad, 1, plan.out.rows, plan.out.inner)
        call(lib.scatterops_gather_nd, NO_FAULTS, grad.get_device(), target, source, ids)
        return None, None, result, None
