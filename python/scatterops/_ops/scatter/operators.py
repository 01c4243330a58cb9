"""The operators of reductions by group, and their derivatives."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from scatterops._capi import lib
from scatterops._portable import scatter as portable_form
from scatterops._portable.core import differences, widened
from scatterops._portable.onnx import write_to
from scatterops._runtime import batching, checks, structs, torch_private
from scatterops._runtime.autograd import (
    NO_GRADS,
    dense,
    primal,
    save_with_index,
    saved_with_index,
)
from scatterops._runtime.dispatch import GRADIENT_ONLY, composite_operator, has_derivative, operator
from scatterops._runtime.ffi import NO_FAULTS, call, call_with_result
from scatterops._runtime.index import CSR, INDEX, Index, ids_of, index_of
from scatterops._runtime.structs import address_of, new_tensor, resized
from scatterops._runtime.torch_private import Function, is_fake

REDUCTIONS = {
    name: getattr(lib, f"SCATTEROPS_{name.upper()}")
    for name in ("sum", "mean", "prod", "min", "max", "assign")
}
MIN_MAX = ("min", "max")
FILL, REPLACE, UPDATE = lib.SCATTEROPS_FILL, lib.SCATTEROPS_REPLACE, lib.SCATTEROPS_UPDATE
pack_options = structs.packer("scatterops_scatter_options")


class Reduction(NamedTuple):
    dim: int
    size: int  # the number of groups
    reduce: str = "sum"
    with_old: bool = False  # whether a row's old value is reduced with its entries
    deterministic: bool | None = None
    alpha: float = 1
    factor: Tensor | None = None  # replaces alpha
    label: str = NO_FAULTS


# ---- For other families, whose derivatives are made of these ----


def reduce_rows(src: Tensor, dim: int, size: int, index: Index, reduce: str = "sum") -> Tensor:
    """A reproducible `scatter`, without checks or faults."""
    return scatter_op(src, None, Reduction(dim, size, reduce, deterministic=True), index)


def gather_rows(src: Tensor, dim: int, index: Index) -> Tensor:
    """`gather` without checks or faults, as the gradient of a sum."""
    return backward_op(src, None, dim, None, "sum", index)


def filled(src: Tensor, reduction: Reduction, fill: complex) -> Tensor:
    """The `old` of a scatter whose empty groups get `fill`."""
    return src.new_full((), fill).expand(resized(src, reduction.dim, reduction.size))


def count_entries(index: Index, size: int, label: str) -> Tensor:
    """The int32 number of entries in each group."""
    if isinstance(index, CSR):
        return differences(index.offsets)
    ones = torch.ones((), dtype=torch.int32, device=index.device).expand(index.shape)
    return scatter_op(ones, None, Reduction(0, size, deterministic=True, label=label), index)


# ---- Operators ----

_REDUCTION = (
    "int dim, SymInt size, str reduce, bool with_old, bool? deterministic, Scalar alpha, "
    "Tensor? factor, str label"
)


@operator(
    f"scatter(Tensor src, Tensor? old, {_REDUCTION}, {INDEX}) -> Tensor",
    portable_form.scatter,
    batching.scattering,
)
def scatter_op(
    src: Tensor,
    old: Tensor | None,
    reduction: Reduction,
    index: Index,
    *,
    in_place: bool = False,
    arg: Tensor | None = None,
    counts: Tensor | None = None,
) -> Tensor:
    """Reduces into a new tensor, or into a copy of `old`, or `in_place` into `old` itself. `arg`
    receives the winners of a min or max, and `counts` the divisors of a mean."""
    dim, size, reduce, with_old, deterministic, alpha, factor, label = reduction
    if is_fake(src):
        return (src if old is None else old).new_empty(resized(src, dim, size))
    _ids, _, entries = structs.index(index, size)
    if deterministic is None:
        deterministic = type(index) is CSR or torch_private.deterministic_algorithms_enabled()
    alpha_at = arg_at = 0
    if alpha != 1 or factor is not None:
        alpha_at = address_of(_alpha := structs.scalar(alpha, factor))
    if arg is not None:
        arg_at = address_of(_arg := structs.result(arg, dim))
    counts_at = 0 if counts is None else counts.data_ptr()
    mode = FILL if old is None else UPDATE if with_old else REPLACE
    options = pack_options(REDUCTIONS[reduce], mode, deterministic, alpha_at, arg_at, counts_at)
    if old is None:
        return call_with_result(lib.scatterops_scatter, label, src, dim, size, entries, options)

    out = old if in_place else old.clone(memory_format=torch.contiguous_format)
    outer, rows, inner = structs.split_shape(src.shape, dim)
    _src, source = structs.array(src, outer, rows, inner)
    written, target = structs.array(out, outer, size, inner)
    has_copy = _src is not src or written is not out  # in which C cannot find an overlap
    if in_place and (has_copy or torch_private.share_storage(out, ids_of(index))):
        checks.no_overlap(label, "out", out, src=src, index=index)
    call(lib.scatterops_scatter, label, src.get_device(), target, source, entries, options)
    return structs.finish_write(out, written) if in_place else out


@operator(
    f"scatter_with_arg(Tensor src, Tensor? old, {_REDUCTION}, {INDEX}) -> (Tensor, Tensor)",
    portable_form.scatter_with_arg,
    batching.shared_index(2),
)
def with_arg_op(
    src: Tensor, old: Tensor | None, reduction: Reduction, index: Index
) -> tuple[Tensor, Tensor]:
    arg = new_tensor(src, resized(src, reduction.dim, reduction.size), torch.int64)
    if old is not None:
        arg.fill_(-1)  # C writes only the rows that the index names
    return scatter_op.kernel(src, old, reduction, index, arg=arg), arg


@operator(
    f"scatter_(Tensor src, Tensor(a!) out, {_REDUCTION}, {INDEX}) -> ()", portable_form.update
)
def update_op(src: Tensor, out: Tensor, reduction: Reduction, index: Index) -> None:
    scatter_op.kernel(src, out, reduction, index, in_place=True)


@operator(
    f"scatter_backward(Tensor grad, Tensor? arg, int dim, Tensor? counts, str reduce, {INDEX}) "
    "-> Tensor",
    GRADIENT_ONLY,
    batching.gathering(2),
)
def backward_op(
    grad: Tensor, arg: Tensor | None, dim: int, counts: Tensor | None, reduce: str, index: Index
) -> Tensor:
    """The gradient of `src`, for any reduction but a product. A min or max needs its `arg`. A mean
    by plain ids counts them again unless it is given their `counts`."""
    if is_fake(grad):
        return grad.new_empty(resized(grad, dim, ids_of(index).shape[0]))
    _ids, length, entries = structs.index(index, grad.shape[dim])
    arg_at = counts_at = 0
    if arg is not None:
        _arg, winners = structs.array_along(arg, dim)
        arg_at = address_of(winners)
    if counts is not None:
        if counts.dtype is not torch.int32 or counts.numel() != grad.shape[dim]:
            raise checks.wrong_shape("scatter_backward", "counts", counts, "an int32 for each row")
        counts_at = (_counts := counts.contiguous()).data_ptr()
    options = pack_options(REDUCTIONS[reduce], FILL, False, 0, arg_at, counts_at)
    function = lib.scatterops_scatter_backward
    return call_with_result(function, NO_FAULTS, grad, dim, length, entries, options)


# Programs that were exported with release 0.1 name this form of `scatter_backward`.
composite_operator(
    f"gather_winners(Tensor src, Tensor arg, int dim, {INDEX}) -> Tensor",
    lambda src, arg, dim, *index: backward_op(src, arg, dim, None, "max", index_of(*index)),
)

# ---- Derivatives ----


@with_arg_op.derivative
def _apply_node(run: Any, src: Tensor, old: Any, reduction: Reduction, index: Index) -> Any:
    _, _, reduce, with_old, _, alpha, factor, _ = reduction
    only_fills = old is None or not (with_old or has_derivative(old) or old.dtype != src.dtype)
    is_simple = only_fills and factor is None and alpha == 1 and reduce != "prod"
    return (_Scatter if is_simple else _ComposedScatter).apply(run, src, old, reduction, index)


@scatter_op.derivative
def _differentiate(run: Any, src: Tensor, old: Any, reduction: Reduction, index: Index) -> Any:
    if reduction.reduce in MIN_MAX:  # the gradient needs the arg
        return with_arg_op(src, old, reduction, index)[0]
    return _apply_node(run, src, old, reduction, index)


def update_by_copy(
    scatter: Any, src: Tensor, out: Tensor, reduction: Reduction, index: Index
) -> None:
    """`scatter_` by a `scatter` into a copy, which autograd and `torch.func` can follow."""
    checks.no_overlap(reduction.label, "out", out, src=src, index=index)
    old = out.clone() if reduction.reduce == "prod" else out  # its gradient needs the old values
    write_to(out, scatter(src, old, reduction, index), reduction.label)


update_op.derivative(lambda _, *arguments: update_by_copy(scatter_op, *arguments))


class _Scatter(Function):
    """Its gradient is one C call. Under min and max, the result comes with its arg. `old`, if any,
    is a constant that only fills the empty groups."""

    @staticmethod
    def forward(
        ctx: Any, run: Any, src: Tensor, old: Any, reduction: Reduction, index: Index
    ) -> Any:
        ctx.reduction, ctx.counts, reduce, arg = reduction, None, reduction.reduce, None
        if reduce == "mean" and run is scatter_op.kernel and type(index) is not CSR:
            # In eager mode, keep the counts. An operator has no output for them, and counts again.
            # They are not a saved tensor, as checkpointing needs the same ones on either route.
            ctx.counts = new_tensor(src, (reduction.size,), torch.int32)
            result = run(src, old, reduction, index, counts=ctx.counts)
        else:
            result = run(src, old, reduction, index)
        if reduce in MIN_MAX:
            arg = result[1]
            ctx.set_materialize_grads(False)  # or each backward pass would make zeros for arg
        save_with_index(ctx, index, arg)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None = None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return NO_GRADS
        (index, arg), reduction, counts = saved_with_index(ctx), ctx.reduction, ctx.counts
        grad_src = backward_op(grad, arg, reduction.dim, counts, reduction.reduce, index)
        return None, grad_src, None, None, None

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, *__: Any) -> Any:
        index, arg = saved_with_index(ctx)
        total = _reduce_linearly(tangent, arg, ctx.reduction._replace(label=NO_FAULTS), index)
        return total if arg is None else (total, None)


class _ComposedScatter(Function):
    """For a product, and for a scatter with old values or a scale factor. See `_Composed`."""

    @staticmethod
    def forward(
        ctx: Any, run: Any, src: Tensor, old: Any, reduction: Reduction, index: Index
    ) -> Any:
        result, reduce, factor = run(src, old, reduction, index), reduction.reduce, reduction.factor
        ctx.reduction, ctx.dtypes = reduction, (src.dtype, (src if old is None else old).dtype)
        ctx.set_materialize_grads(False)
        # The caller may go on to change its factor, as with a learning rate.
        factor = None if factor is None else factor.clone()
        inputs = (src, old) if reduce == "prod" else (None, None)
        save_with_index(ctx, index, result[1] if reduce in MIN_MAX else None, factor, *inputs)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None = None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return NO_GRADS
        composed, (_, needs_grad_src, needs_grad_old, *_) = (
            _Composed(ctx, grad.dim()),
            ctx.needs_input_grad,
        )
        grad_src = composed.grad_of_src(dense(grad)) if needs_grad_src else None
        return (
            None,
            grad_src,
            composed.through_old(dense(grad)) if needs_grad_old else None,
            None,
            None,
        )

    @staticmethod
    def jvp(ctx: Any, _: None, src_tangent: Any, old_tangent: Any, *__: Any) -> Any:
        composed = _Composed(ctx, (src_tangent if old_tangent is None else old_tangent).dim())
        composed.src, composed.old = primal(composed.src), primal(composed.old)
        total: Any = 0 if src_tangent is None else composed.tangent_from_src(src_tangent)
        total = total if old_tangent is None else total + composed.through_old(old_tangent)
        total = total.to(ctx.dtypes[1])
        return total if composed.arg is None else (total, None)


@backward_op.derivative
class _ScatterGradient(Function):
    """`scatter_backward` is linear, and its own gradient is the scatter again."""

    @staticmethod
    def forward(ctx: Any, run: Any, grad: Tensor, *rest: Any) -> Any:
        arg, dim, counts, reduce, index = rest
        ctx.reduction = Reduction(dim, grad.shape[dim], reduce)
        save_with_index(ctx, index, arg, counts)
        return run(grad, *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        index, arg, _ = saved_with_index(ctx)
        return None, _reduce_linearly(dense(grad), arg, ctx.reduction, index), *NO_GRADS

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, *__: Any) -> Any:
        index, arg, counts = saved_with_index(ctx)
        return backward_op(tangent, arg, ctx.reduction.dim, counts, ctx.reduction.reduce, index)


def _reduce_linearly(
    rows: Tensor, arg: Tensor | None, reduction: Reduction, index: Index
) -> Tensor:
    """Reduces `rows`, except that a min or max takes the elements that `arg` names."""
    if arg is None:
        return scatter_op(rows, None, reduction, index)
    zeros = rows.new_zeros(resized(rows, reduction.dim, 1))  # for an arg of -1
    return torch.cat([zeros, rows], reduction.dim).gather(reduction.dim, arg + 1)


class _Composed:
    """The derivatives that are composed of several operations: those of a product, and of a
    scatter with old values or a scale factor."""

    def __init__(self, ctx: Any, dims: int) -> None:
        self.index, self.arg, factor, self.src, self.old = saved_with_index(ctx)
        self.dim, self.size, self.reduce, self.with_old, self.deterministic, alpha, *_ = (
            ctx.reduction
        )
        self.alpha = factor if factor is not None else None if alpha == 1 else alpha
        self.src_dtype, self.dims = ctx.dtypes[0], dims

    def through_old(self, grad: Tensor) -> Tensor:
        """An old value affects only its own element, so this serves gradients and tangents."""
        if not self.with_old:
            return torch.where(self.counts() > 0, grad.new_zeros(()), grad)
        if self.reduce in MIN_MAX:
            return grad.masked_fill(self.arg >= 0, 0)
        if self.reduce == "mean":
            return self.averaged(grad).to(grad.dtype)
        if self.reduce == "prod":
            return (grad * self.scatter(self.factors(), "prod")).to(grad.dtype)
        return grad

    def grad_of_src(self, grad: Tensor) -> Tensor:
        if self.reduce == "prod":
            grad = self.gather(grad.double() * self.old if self.with_old else grad.double())
            return self.scaled(grad * self.products_of_others()).to(self.src_dtype)
        grad, reduce = (
            (self.averaged(grad), "sum") if self.reduce == "mean" else (grad, self.reduce)
        )
        grad = self.scaled(grad).to(self.src_dtype)
        return backward_op(grad, self.arg, self.dim, None, reduce, self.index)

    def tangent_from_src(self, tangent: Tensor) -> Tensor:
        tangent = self.scaled(widened(tangent))
        if self.reduce == "prod":
            total = self.scatter(tangent * self.products_of_others(), "sum")
            return total * self.old if self.with_old else total
        if self.reduce == "mean":
            return self.averaged(self.scatter(tangent, "sum"))
        return self.scatter(tangent, self.reduce)

    def gather(self, by_group: Tensor) -> Tensor:
        return gather_rows(by_group, self.dim, self.index)

    def scatter(self, by_entry: Tensor, reduce: str) -> Tensor:
        reduction = Reduction(self.dim, self.size, reduce, deterministic=self.deterministic)
        return _reduce_linearly(by_entry, self.arg, reduction, self.index)

    def along_dim(self, vector: Tensor) -> Tensor:
        return vector.view(vector.shape[0], *[1] * (self.dims - self.dim - 1))

    def scaled(self, tensor: Tensor) -> Tensor:
        return tensor if self.alpha is None else widened(tensor) * self.alpha

    def counts(self) -> Tensor:
        return self.along_dim(count_entries(self.index, self.size, NO_FAULTS))

    def averaged(self, by_group: Tensor) -> Tensor:
        counts = self.counts()
        return widened(by_group) / (counts + 1 if self.with_old else counts.clamp(1))

    def factors(self) -> Tensor:
        """In float64, so that a group's product does not underflow before one factor is divided
        out of it again."""
        return self.scaled(self.src.double())

    def products_of_others(self) -> Tensor:
        """For each entry, the product of the rest of its group. Never divides by a zero."""
        ones = torch.ones((), dtype=torch.bool, device=self.src.device).expand(self.size)
        factors = self.factors().where(self.along_dim(gather_rows(ones, 0, self.index)), 1)

        def sum_of_others(values: Tensor) -> Tensor:
            return self.gather(self.scatter(values, "sum")) - values

        is_zero = factors == 0
        nonzero = factors.masked_fill(is_zero, 1)
        other_zeros = sum_of_others(is_zero.int())
        # A single other zero stays in the product as itself, for the second derivative's sake.
        lone_zero = sum_of_others(factors.where(is_zero, 0)).where(other_zeros == 1, 0)
        zeros = lone_zero.where(other_zeros > 0, 1)
        return self.gather(self.scatter(nonzero, "prod")) / nonzero * zeros
