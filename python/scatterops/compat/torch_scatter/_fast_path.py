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

from scatterops._capi import ffi, lib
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


class _Side(NamedTuple):
    """The source or the result, as a contiguous tensor and as C's rows."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    rows: int
    inner: int


class _Plan(NamedTuple):
    src: _Side
    out: _Side
    dim: int
    index_layout: tuple[Any, ...]  # its shape, strides and dtype
    # The struct of the tuples, before and after the index's address, and what it points to.
    head: bytes
    tail: bytes
    sizes: Any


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
    stored, inner = math.prod(grid) // repetition.repeats, math.prod(shape[len(steps) :])
    values = structs.pack_array(0, structs.C_TYPES[index_dtype], 1, stored, 1, stored, 1, 1)
    sizes, struct = tuples.pack(values, out_shape[: len(steps)], grid, dim, repetition, as_ids=True)
    address_at = ffi.offsetof("scatterops_tuples", "values", "data")
    head, tail = struct[:address_at], struct[address_at + ffi.sizeof("void *") :]
    src, out = (
        _Side(one, structs.contiguous_strides(*one[1:]), math.prod(one) // inner, inner)
        for one in (tuple(shape), out_shape)
    )
    return _Plan(src, out, dim, (index_shape, index_strides, index_dtype), head, tail, sizes)


def _arguments(plan: _Plan, given: Tensor, index: Tensor, of: _Side, to: _Side) -> tuple[Any, ...]:
    """A new result, what to keep alive, and the structs of the result, `given` and the tuples."""
    result = empty_strided(to.shape, to.strides, given.dtype, given.get_device())
    target = structs.array(result, 1, to.rows, to.inner)[1]
    kept, source = structs.array(given, 1, of.rows, of.inner)
    return (
        result,
        kept,
        target,
        source,
        plan.head + structs.pack_address(index.data_ptr()) + plan.tail,
    )


def _sum(plan: _Plan, src: Tensor, index: Tensor) -> Any:
    out, _src, target, source, ids = _arguments(plan, src, index, plan.src, plan.out)
    options = _OPTIONS[deterministic_algorithms_enabled()]
    call(lib.scatterops_scatter_nd, "scatter", src.get_device(), target, NULL, source, ids, options)
    return out


class _SumByElements(Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, gather: Gather, src: Tensor, index: Tensor) -> Any:
        ctx.call, ctx.to_save = (plan, gather), (index,)
        return _sum(plan, src, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor, None]:
        (plan, gather), (index,) = ctx.call, ctx.saved_tensors
        # A hook for saved tensors may have converted the index.
        is_same = (index.shape, index.stride(), index.dtype) == plan.index_layout
        if is_traced() or is_grad_enabled() or not (is_same and is_plain(grad)):
            return None, None, gather(grad, index, plan.src.shape, plan.dim), None
        result, _grad, target, source, ids = _arguments(plan, grad, index, plan.out, plan.src)
        call(lib.scatterops_gather_nd, NO_FAULTS, grad.get_device(), target, source, ids)
        return None, None, result, None
