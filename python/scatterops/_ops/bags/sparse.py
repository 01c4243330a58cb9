"""Sparse gradients of tables, for `embedding_bag` and `gather`.

The forward pass starts to sort the ids, before its lookup. By the time of the backward pass the
number of distinct rows has reached the host, so it can allocate them without stalling the GPU.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from scatterops._ops.bags import operators
from scatterops._ops.bags.distinct import DistinctIds
from scatterops._ops.scatter.operators import Reduction, scatter_op
from scatterops._runtime import checks, torch_private
from scatterops._runtime.autograd import NO_GRADS, dense
from scatterops._runtime.dispatch import is_plain
from scatterops._runtime.ffi import NO_FAULTS
from scatterops._runtime.portable import is_portable
from scatterops._runtime.torch_private import Function, is_traced, never_compiled

_NOTHING_SAVED: Any = None, None, None


def records_gradient(table: Tensor, *others: Tensor | None) -> bool:
    """Whether autograd follows the table, and can give it a sparse gradient. `torch.func`, forward
    mode, subclasses, and exported or traced programs cannot, and get a dense one."""
    if not (table.requires_grad and is_grad_enabled()):
        return False
    if is_dynamo_compiling():
        return not torch_private.needs_plain_pytorch()
    if is_traced() and (torch_private.rewrites_calls() or is_portable()):
        return False
    return all([one is None or is_plain(one) for one in (table, *others)])


def apply(function: Any, *arguments: Any) -> Any:
    """Applies a `Function` whose gradient is sparse. A compiled graph cannot hold one, and ends."""
    if is_dynamo_compiling():
        return _apply_between_graphs(function, *arguments)
    return function.apply(*arguments)


_apply_between_graphs = never_compiled(lambda function, *rest: function.apply(*rest))


class SparseGradState(NamedTuple):
    """What a backward pass needs of the ids and the table."""

    distinct: DistinctIds
    shape: torch.Size
    leaf: Tensor | None  # the table, if the gradient will be stored in it

    def gradient(self, count: int, values: Any) -> Any:
        indices = self.distinct.indices(count)
        if self.leaf is not None:
            torch_private.keep_coalesced(self.leaf, indices)
        return torch_private.coalesced_tensor(indices, values, self.shape)


def start_sort(
    name: str, table: Tensor, ids: Tensor, offsets: Any = None, bags: int = 0
) -> SparseGradState:
    """On the CPU this raises for a bad id. On CUDA it leaves the report to the lookup."""
    shape, label = table.shape, name if table.is_cpu else NO_FAULTS
    distinct = DistinctIds(label, ids, shape[0], offsets, bags)
    return SparseGradState(distinct, shape, table if table.is_leaf else None)


def _needs_operators(grad: Tensor) -> Any:
    """Whether PyTorch must see the backward pass, or will differentiate it again."""
    return is_traced() or is_grad_enabled() or not is_plain(grad)


class BagCall(NamedTuple):
    """What the backward pass of `SparseEmbeddingBag` needs."""

    state: SparseGradState
    reduce: str
    bounds: Tensor
    counts_or_arg: Tensor
    options: bytes | None = None  # the last three as a packed struct, if there is no weight


class SparseEmbeddingBag(Function):
    """Takes the arguments of `operators.bag_op`."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, weight: Any, ids: Tensor, *rest: Any) -> Any:
        offsets, has_last, reduce = rest
        bags = operators.count_bags(ids, offsets, has_last)
        state = start_sort("embedding_bag", table, ids.flatten(), offsets, bags)
        out, bounds, counts_or_arg = operators.saving_op(table, weight, ids, *rest)
        ctx.call = BagCall(state, reduce, bounds, counts_or_arg)
        if weight is not None:
            ctx.to_save = (table, weight, ids) if weight.requires_grad else (None, weight, None)
        return out

    @staticmethod
    @never_compiled  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        state, reduce, bounds, counts_or_arg, options = ctx.call
        table, weight, ids = ctx.saved_tensors or _NOTHING_SAVED
        count, grad_weight = state.distinct.count(), None
        if table is not None:
            saved = table, weight, bounds, counts_or_arg, ids
            _, grad_weight = operators.gradients(dense(grad), reduce, None, *saved)
        if _needs_operators(grad):
            saved = None, weight, bounds, counts_or_arg, state.distinct.inverse()
            values, _ = operators.gradients(dense(grad), reduce, count, *saved)
        else:
            if options is None:
                _kept, options = operators.options_of(reduce, weight, bounds, counts_or_arg)
            values = state.distinct.sums(grad, count, grad.dtype, options)
        return state.gradient(count, values), grad_weight, *NO_GRADS


class SparseGather(Function):
    """Takes `gather_op`, its index as a vector of ids, and its arguments."""

    @staticmethod
    def forward(ctx: Any, run: Any, ids: Tensor, src: Tensor, *rest: Any) -> Any:
        _, alpha, factor, *_ = rest
        # The caller may go on to change its factor, as with a learning rate.
        if factor is not None or alpha != 1:
            dtype = checks.accumulator(src.dtype)
            factor = (
                src.new_full((), alpha, dtype=dtype)
                if factor is None
                else factor.to(src.device, copy=True)
            )
        ctx.call = start_sort("gather", src, ids), factor
        return run(src, *rest)

    @staticmethod
    @never_compiled  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        state, factor = ctx.call
        distinct, shape, _ = state
        count, length = distinct.count(), grad.shape[0]
        if _needs_operators(grad):
            summing = Reduction(0, count, deterministic=True, factor=factor)
            values = scatter_op(dense(grad), None, summing, distinct.inverse())
        else:
            weight = None if factor is None else factor.expand(length)
            _kept, options = operators.options_of("sum", weight, None, None)
            rows = grad.reshape(length, shape[1:].numel())
            values = distinct.sums(rows, count, grad.dtype, options).view(count, *shape[1:])
        return None, None, state.gradient(count, values), *NO_GRADS
