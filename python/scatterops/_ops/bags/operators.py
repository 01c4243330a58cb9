"""The operators of embedding bags, and their derivatives.

A weight is a vector, of the dtype in which the table is accumulated. The forward pass saves two
tensors: the bags' int32 `bounds`, and `counts_or_arg`. Under "max" that is the arg: the winning
entry of each element. Otherwise it counts each bag's entries that are not padding.
"""

from typing import Any

import torch
from torch import Tensor

from scatterops._capi import lib
from scatterops._ops.scatter import operators as scatter
from scatterops._ops.scatter.operators import REDUCTIONS, gather_rows, reduce_rows
from scatterops._ops.winners import at_winners, sources_of, summed_at_winners
from scatterops._portable import bags as portable_form
from scatterops._portable.core import widened
from scatterops._runtime import checks, structs
from scatterops._runtime.autograd import NO_GRADS, dense, primal
from scatterops._runtime.dispatch import GRADIENT_ONLY, operator
from scatterops._runtime.ffi import NO_FAULTS, call
from scatterops._runtime.index import CSR
from scatterops._runtime.structs import ABSENT, new_tensor
from scatterops._runtime.torch_private import Function, is_fake

pack_options = structs.packer("scatterops_bag_options")
# The packed options of each reduction, for a call that has no weight and saves nothing.
OPTIONS = {
    name: pack_options(REDUCTIONS[name], ABSENT, 0, 0, ABSENT) for name in ("sum", "mean", "max")
}
_BAGS = (
    "Tensor table, Tensor? weight, Tensor ids, Tensor? offsets, bool include_last_offset, "
    "str reduce"
)
_Gradients = tuple[Tensor | None, Tensor | None]


def options_of(reduce: str, weight: Any, bounds: Any, counts_or_arg: Any) -> tuple[Any, bytes]:
    """What to keep alive during the call, and the struct. The tensors may be None."""
    _weight, weights = (None, ABSENT) if weight is None else structs.array_along(weight)
    if bounds is None:
        return _weight, pack_options(REDUCTIONS[reduce], weights, 0, 0, ABSENT)
    # A hook for saved tensors may have changed their layout.
    bounds, counts_or_arg = bounds.contiguous(), counts_or_arg.contiguous()
    saved = (
        (0, structs.result(counts_or_arg))
        if reduce == "max"
        else (counts_or_arg.data_ptr(), ABSENT)
    )
    options = pack_options(REDUCTIONS[reduce], weights, bounds.data_ptr(), *saved)
    return (_weight, bounds, counts_or_arg), options


def count_bags(ids: Tensor, offsets: Tensor | None, has_last: bool) -> int:
    return ids.shape[0] if offsets is None else offsets.shape[0] - int(has_last)


@operator(f"embedding_bag({_BAGS}) -> Tensor", portable_form.embedding_bag)
def bag_op(
    table: Tensor,
    weight: Tensor | None,
    ids: Tensor,
    offsets: Tensor | None,
    has_last: bool,
    reduce: str,
    *,
    saved: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Tensor:
    """`saved` is the tensors that receive `bounds` and `counts_or_arg`."""
    out = new_tensor(table, (count_bags(ids, offsets, has_last), table.shape[1]), table.dtype)
    if not is_fake(table):
        (_table, rows), (_offsets, bounds) = map(structs.array_along, (table, offsets))
        _ids, _, index = structs.index(ids.flatten(), table.shape[0])
        _kept, options = options_of(reduce, weight, *saved)
        arguments = structs.result(out), rows, index, bounds, options
        call(lib.scatterops_embedding_bag, "embedding_bag", table.get_device(), *arguments)
    return out


@operator(f"embedding_bag_with_saved({_BAGS}) -> (Tensor, Tensor, Tensor)", GRADIENT_ONLY)
def saving_op(
    table: Tensor,
    weight: Tensor | None,
    ids: Tensor,
    offsets: Tensor | None,
    has_last: bool,
    reduce: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, `bounds` and `counts_or_arg`."""
    bags = count_bags(ids, offsets, has_last)
    bounds = new_tensor(table, (bags + 1,), torch.int32)
    if reduce == "max":
        counts_or_arg = new_tensor(table, (bags, table.shape[1]), torch.int64)
    else:
        counts_or_arg = new_tensor(table, (bags,), torch.int32)
    out = bag_op.kernel(
        table, weight, ids, offsets, has_last, reduce, saved=(bounds, counts_or_arg)
    )
    return out, bounds, counts_or_arg


@operator(
    "embedding_bag_backward(Tensor grad, Tensor? table, Tensor? weight, Tensor bounds, "
    "Tensor counts_or_arg, str reduce, SymInt? rows, Tensor ids) -> (Tensor, Tensor)",
    GRADIENT_ONLY,
)
def _backward_op(
    grad: Tensor,
    table: Tensor | None,
    weight: Tensor | None,
    bounds: Tensor,
    counts_or_arg: Tensor,
    reduce: str,
    rows: int | None,
    ids: Tensor,
) -> _Gradients:
    """The gradient of a table of `rows`, unless that is None, and of the weight of a sum or mean,
    if `table` is given."""
    grad_table = grad_weight = None
    if rows is not None:
        grad_table = new_tensor(grad, (rows, grad.shape[1]), grad.dtype)
    if table is not None:
        rows = table.shape[0]
        grad_weight = new_tensor(grad, (ids.shape[0],), checks.accumulator(grad.dtype))
    if not is_fake(grad):
        _check_saved(grad, bounds, counts_or_arg, reduce)
        _arrays, arrays = zip(
            *map(structs.array_along, (grad_table, grad_weight, grad, table)), strict=True
        )
        _ids, _, index = structs.index(ids, rows or 0)
        _kept, options = options_of(reduce, weight, bounds, counts_or_arg)
        function = lib.scatterops_embedding_bag_backward
        call(function, NO_FAULTS, grad.get_device(), *arrays, index, options)
    return grad_table, grad_weight


def _check_saved(grad: Tensor, bounds: Tensor, counts_or_arg: Tensor, reduce: str) -> None:
    """C cannot check `bounds` and the counts, which it gets as bare addresses."""
    bags = grad.shape[0]
    fits = reduce == "max" or (
        counts_or_arg.dtype is torch.int32 and counts_or_arg.shape == (bags,)
    )
    if not (fits and bounds.dtype is torch.int32 and bounds.shape == (bags + 1,)):
        raise ValueError("embedding_bag: a tensor that it saved for its gradient is damaged")


# ---- Derivatives ----


class _EmbeddingBag(Function):
    @staticmethod
    def forward(ctx: Any, run: Any, table: Tensor, weight: Any, ids: Tensor, *rest: Any) -> Any:
        out, bounds, counts_or_arg = run(table, weight, ids, *rest)
        ctx.rows, ctx.reduce = table.shape[0], rest[-1]
        needs_table = weight is not None and ctx.needs_input_grad[2]
        ctx.to_save = table if needs_table else None, weight, bounds, counts_or_arg, ids
        ctx.saved_for_forward = table, weight, bounds, counts_or_arg, ids
        ctx.set_materialize_grads(False)
        return out, bounds, counts_or_arg

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return NO_GRADS
        rows = ctx.rows if ctx.needs_input_grad[1] else None
        return None, *gradients(dense(grad), ctx.reduce, rows, *ctx.saved_tensors), *NO_GRADS

    @staticmethod
    def jvp(ctx: Any, _: None, of_table: Any, of_weight: Any, *__: Any) -> Any:
        table, weight, bounds, counts_or_arg, ids = ctx.saved_tensors

        def linear(table: Tensor, weight: Tensor | None) -> Tensor:
            if ctx.reduce != "max":
                return bag_op(table, weight, ids.flatten(), bounds, True, ctx.reduce)
            rows = at_winners(table, sources_of(counts_or_arg, ids.flatten()))
            return (rows if weight is None else rows * at_winners(weight, counts_or_arg)).to(
                table.dtype
            )

        total = 0 if of_table is None else linear(of_table, primal(weight))
        return total if of_weight is None else total + linear(primal(table), of_weight), None, None


def gradients(
    grad: Tensor,
    reduce: str,
    rows: int | None,
    table: Tensor | None,
    weight: Any,
    bounds: Tensor,
    counts_or_arg: Tensor,
    ids: Tensor,
) -> _Gradients:
    """As `_backward_op`, but also for the weight of a max."""
    ids = ids.flatten()
    if reduce != "max" or table is None:
        return _backward_op(grad, table, weight, bounds, counts_or_arg, reduce, rows, ids)
    terms = widened(grad) * at_winners(table, sources_of(counts_or_arg, ids))
    grad_weight = summed_at_winners(terms, counts_or_arg, weight.shape, weight.dtype)
    if rows is None:
        return None, grad_weight
    return _backward_op(grad, None, weight, bounds, counts_or_arg, reduce, rows, ids)[
        0
    ], grad_weight


saving_op.derivative(_EmbeddingBag)
bag_op.derivative(lambda _, *arguments: saving_op(*arguments)[0])


@_backward_op.derivative
def _composed_backward(
    _: Any,
    grad: Tensor,
    table: Tensor | None,
    weight: Any,
    bounds: Tensor,
    counts_or_arg: Tensor,
    reduce: str,
    rows: int | None,
    ids: Tensor,
) -> _Gradients:
    """`_backward_op` made of operators that have derivatives, for when it needs one itself. These
    make a row for each entry."""
    length, terms = ids.shape[0], widened(grad)
    bags = CSR(bounds.new_empty(length, 0), bounds)
    if reduce == "max":
        terms = scatter.backward_op(terms, counts_or_arg, 0, None, reduce, bags)
    else:
        terms = gather_rows(
            terms / counts_or_arg.clamp(1)[:, None] if reduce == "mean" else terms, 0, bags
        )
    ids = portable_form.in_bags(ids, bounds)
    grad_table = grad_weight = None
    if rows is not None:
        scaled = terms if weight is None else terms * weight[:, None]
        grad_table = reduce_rows(scaled, 0, rows, ids).to(grad.dtype)
    if table is not None:
        grad_weight = (terms * gather_rows(table, 0, ids)).sum(1)
    return grad_table, grad_weight
