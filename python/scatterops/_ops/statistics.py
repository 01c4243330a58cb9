"""Softmax, logsumexp and the standard deviation by group."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scatterops._capi import lib
from scatterops._ops import public
from scatterops._ops.groups import Groups, index_and_size
from scatterops._ops.scatter.operators import gather_rows, reduce_rows
from scatterops._portable import statistics as portable_form
from scatterops._portable.core import widened
from scatterops._runtime import batching, checks, structs
from scatterops._runtime.autograd import (
    NO_GRADS,
    primal,
    save_with_index,
    saved_with_index,
)
from scatterops._runtime.dispatch import GRADIENT_ONLY, operator
from scatterops._runtime.ffi import NO_FAULTS, call_with_result
from scatterops._runtime.index import INDEX, Index
from scatterops._runtime.library import MAX_LENGTH
from scatterops._runtime.torch_private import Function, is_fake

_SOFTMAXES = ("softmax", "log_softmax")  # these give a row for each entry, and not for each group
_KINDS = {
    kind: getattr(lib, f"SCATTEROPS_{kind.upper()}") for kind in (*_SOFTMAXES, "logsumexp", "std")
}


class _Statistic(NamedTuple):
    dim: int
    size: int
    kind: str
    correction: float


@public
def scatter_softmax(
    src: Tensor, index: Tensor | Groups, dim: int = 0, dim_size: int | None = None
) -> Tensor:
    """The softmax of each group's entries; 0 for an entry in no group, or in one of only -inf."""
    return _by_group("softmax", src, index, dim, dim_size)


@public
def scatter_log_softmax(
    src: Tensor, index: Tensor | Groups, dim: int = 0, dim_size: int | None = None
) -> Tensor:
    """The logarithm of `scatter_softmax`."""
    return _by_group("log_softmax", src, index, dim, dim_size)


@public
def scatter_logsumexp(
    src: Tensor, index: Tensor | Groups, dim: int = 0, dim_size: int | None = None
) -> Tensor:
    """The logarithm of the sum of each group's exponentials; -inf for an empty group."""
    return _by_group("logsumexp", src, index, dim, dim_size)


@public
def scatter_std(
    src: Tensor,
    index: Tensor | Groups,
    dim: int = 0,
    dim_size: int | None = None,
    *,
    correction: float = 1,
) -> Tensor:
    """Each group's standard deviation; 0 for one with at most `correction` entries."""
    correction = checks.real("scatter_std", "correction", correction)
    return _by_group("std", src, index, dim, dim_size, correction)


def _by_group(
    kind: str,
    src: Tensor,
    index: Tensor | Groups,
    dim: int,
    dim_size: int | None,
    correction: float = 0,
) -> Tensor:
    name = f"scatter_{kind}"
    dim = checks.dim(name, dim, checks.tensor(name, "src", src))
    checks.float_type(name, "src", src)
    ids, size = index_and_size(name, src, index, dim, dim_size, "dim_size")
    size = checks.count(name, "dim_size", size, MAX_LENGTH)
    return _forward_op(src, _Statistic(dim, size, kind, correction), name, ids)


def softmax_rows(src: Tensor, size: int, index: Index) -> Tensor:
    """`scatter_softmax` along dimension 0, without checks or faults."""
    return _forward_op(src, _Statistic(0, size, "softmax", 0.0), NO_FAULTS, index)


# ---- Operators ----

_OPTIONS = f"int dim, SymInt size, str kind, float correction, str label, {INDEX}"
_pack_options = structs.packer("scatterops_statistic_options")


@operator(
    f"statistic(Tensor src, {_OPTIONS}) -> Tensor",
    portable_form.statistic,
    batching.shared_index(1),
)
def _forward_op(src: Tensor, statistic: _Statistic, label: str, index: Index) -> Tensor:
    dim, size, kind, correction = statistic
    if is_fake(src):
        return src.new_empty(src.shape if kind in _SOFTMAXES else structs.resized(src, dim, size))
    _ids, length, entries = structs.index(index, size)
    rows, options = length if kind in _SOFTMAXES else size, _pack_options(_KINDS[kind], correction)
    return call_with_result(lib.scatterops_statistic, label, src, dim, rows, entries, options)


@operator(
    f"statistic_backward(Tensor grad, Tensor saved, {_OPTIONS}) -> Tensor",
    GRADIENT_ONLY,
    batching.shared_index(2),
)
def _backward_op(
    grad: Tensor, saved: Tensor, statistic: _Statistic, label: str, index: Index
) -> Tensor:
    """`saved` is the result of either softmax, and otherwise the source."""
    dim, size, kind, correction = statistic
    if is_fake(saved):
        return saved.new_empty(saved.shape)
    if kind in _SOFTMAXES:  # C needs the same strides in both
        grad, saved = grad.contiguous(), saved.contiguous()
    (_saved, source), (_ids, length, entries) = (
        structs.array_along(saved, dim),
        structs.index(index, size),
    )
    arguments = source, entries, _pack_options(_KINDS[kind], correction)
    return call_with_result(lib.scatterops_statistic_backward, label, grad, dim, length, *arguments)


# ---- Derivatives ----


@_forward_op.derivative
class _GroupStatistic(Function):
    @staticmethod
    def forward(
        ctx: Any, run: Any, src: Tensor, statistic: _Statistic, label: str, index: Index
    ) -> Any:
        out, ctx.statistic = run(src, statistic, label, index), statistic
        save_with_index(ctx, index, out if statistic.kind in _SOFTMAXES else src)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        index, saved = saved_with_index(ctx)
        return None, _backward_op(grad, saved, ctx.statistic, NO_FAULTS, index), *NO_GRADS

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, *__: Any) -> Any:
        (index, saved), (dim, size, kind, _) = saved_with_index(ctx), ctx.statistic
        saved, rest = primal(saved), (ctx.statistic, NO_FAULTS, index)
        if kind == "softmax":  # its Jacobian is symmetric
            return _backward_op(tangent, saved, *rest)
        saved = widened(saved)  # or a half type's slopes would round, or underflow
        if kind == "log_softmax":
            shift = _group_sums(saved.exp() * tangent, ctx.statistic, index)
            return (
                (tangent - shift).where(_has_mass(saved, ctx.statistic, index), 0).to(tangent.dtype)
            )
        slopes = _backward_op(saved.new_ones(structs.resized(saved, dim, size)), saved, *rest)
        return reduce_rows(slopes * tangent, dim, size, index).to(tangent.dtype)


def _group_sums(rows: Tensor, statistic: _Statistic, index: Index, reduce: str = "sum") -> Tensor:
    """For each entry, the sum of its group."""
    sums = reduce_rows(rows, statistic.dim, statistic.size, index, reduce)
    return gather_rows(sums, statistic.dim, index)


def _has_mass(logs: Tensor, statistic: _Statistic, index: Index) -> Tensor:
    """For each entry, whether its group has one above -inf."""
    return _group_sums((logs != -math.inf).int(), statistic, index) > 0


@_backward_op.derivative
def _composed_backward(
    _: Any, grad: Tensor, saved: Tensor, statistic: _Statistic, label: str, index: Index
) -> Tensor:
    """`_backward_op` made of operators that have derivatives, for when it needs one itself."""
    (dim, size, kind, correction), dtype = statistic, saved.dtype
    grad, saved = widened(grad), widened(saved)
    if kind == "softmax":
        result = saved * (grad - _group_sums(grad * saved, statistic, index))
    elif kind == "log_softmax":
        result = grad - saved.exp() * _group_sums(grad, statistic, index)
        result = result.where(_has_mass(saved, statistic, index), 0)
    elif kind == "logsumexp":
        softmax = _forward_op(saved, statistic._replace(kind="softmax"), label, index)
        result = gather_rows(grad, dim, index) * softmax
    else:
        deviation = _forward_op(saved, statistic, label, index)
        counts = reduce_rows(torch.ones_like(saved, dtype=torch.int32), dim, size, index)
        flat = deviation == 0
        slope = (grad / ((counts - correction) * deviation).masked_fill(flat, 1)).masked_fill(
            flat, 0
        )
        centred = saved.double() - _group_sums(saved.double(), statistic, index, "mean")
        result = gather_rows(slope, dim, index) * centred.where(gather_rows(~flat, dim, index), 0)
    return result.to(dtype)
