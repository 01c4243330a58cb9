"""The operators that index by tuples, as `_native.indexing` describes them, and their derivatives.

A gather and a sum are each other's gradient. Other derivatives are the core's, by the tuples' ids.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scatterops import _gradients, _native, _operators, _torch_private
from scatterops._routing import define


def _fake_tuple_ids(tuples: Tensor, *_: Any) -> Tensor:
    return tuples.new_empty(math.prod(tuples.shape[:-1]), dtype=torch.int64)


def _tuple_ids(*arguments: Any) -> Tensor:
    ids = _fake_tuple_ids(*arguments)
    _native.tuple_ids(ids, *arguments)
    return ids


tuple_ids = define(
    "tuple_ids(Tensor tuples, SymInt[] shape, int axis, str label) -> Tensor",
    _tuple_ids,
    _fake_tuple_ids,
)


def _as_rows(tensor: Tensor, dims: int) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:dims]), *tensor.shape[dims:])


def _gathered_shape(data: Tensor, tuples: Tensor) -> tuple[int, ...]:
    return *tuples.shape[:-1], *data.shape[_native.named_dims(tuples) :]


def _fake_gather_nd(data: Tensor, tuples: Tensor, *_: Any) -> Tensor:
    return data.new_empty(_gathered_shape(data, tuples))


def _gather_nd(*arguments: Any) -> Tensor:
    out = _fake_gather_nd(*arguments)
    _native.gather_nd(out, *arguments)
    return out


class _Gather(_torch_private.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, run: Any, data: Tensor, tuples: Tensor, axis: int, label: str) -> Any:
        ctx.shape, ctx.axis = data.shape, axis
        _gradients.save(ctx, None, tuples)
        return run(data, tuples, axis, label)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rest = (ctx.shape, ctx.saved_tensors[1], ctx.axis, "sum", None, "")
        return _gradients.only(ctx, scatter_nd(_gradients.dense(grad), None, *rest))

    @_gradients.nestable
    def jvp(ctx: Any, _: None, tangent: Tensor, *__: Any) -> Any:
        return gather_nd(tangent, ctx.saved_tensors[1], ctx.axis, "")


def _differentiate_gather(run: Any, data: Tensor, tuples: Tensor, axis: int, label: str) -> Any:
    if data.dtype in _native.NUMBER_TYPES:
        return _Gather.apply(run, data, tuples, axis, label)
    index = (tuple_ids(tuples, data.shape, axis, label), None, None, None)
    rows = _operators.gather(_as_rows(data, _native.named_dims(tuples)), 0, 1, None, "", *index)
    return rows.view(_gathered_shape(data, tuples))


gather_nd = define(
    "gather_nd(Tensor data, Tensor tuples, int axis, str label) -> Tensor",
    _gather_nd,
    _fake_gather_nd,
    _differentiate_gather,
)


def _fake_scatter_nd(updates: Tensor, data: Tensor | None, shape: Sequence[int], *_: Any) -> Tensor:
    return (updates if data is None else data).new_empty(shape)


def _scatter_nd(updates: Tensor, data: Tensor | None, shape: Sequence[int], *rest: Any) -> Tensor:
    out = _fake_scatter_nd(updates, data, shape)
    _native.scatter_nd(out, updates, data, *rest)
    return out


class _Add(_torch_private.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, run: Any, *arguments: Any) -> Any:
        ctx.shape, tuples, *ctx.options, _ = arguments[2:]
        _gradients.save(ctx, None, tuples)
        return run(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, (_, of_updates, of_data) = _gradients.dense(grad), ctx.needs_input_grad[:3]
        rows = gather_nd(grad, ctx.saved_tensors[1], ctx.options[0], "") if of_updates else None
        return _gradients.only(ctx, rows, grad if of_data else None)

    @_gradients.nestable
    def jvp(ctx: Any, _: None, of_updates: Tensor, of_data: Tensor | None, *__: Any) -> Any:
        return scatter_nd(of_updates, of_data, ctx.shape, ctx.saved_tensors[1], *ctx.options, "")


def _differentiate_scatter(run: Any, updates: Tensor, data: Tensor | None, *rest: Any) -> Any:
    shape, tuples, axis, reduce, deterministic, label = rest
    if data is None or (reduce == "sum" and data.dtype == updates.dtype):
        return _Add.apply(run, updates, data, *rest)
    rows, old = _as_rows(updates, tuples.dim() - 1), _as_rows(data, _native.named_dims(tuples))
    options = (0, old.shape[0], reduce, reduce != "assign", deterministic, 1, None, "")
    index = (tuple_ids(tuples, shape, axis, label), None, None, None)
    return _operators.scatter(rows, old, *options, *index).view(shape)


_SCATTER = "Tensor tuples, int axis, str reduce, bool? deterministic, str label"

# Without `data`, this sums into zeros.
scatter_nd = define(
    f"scatter_nd(Tensor updates, Tensor? data, SymInt[] shape, {_SCATTER}) -> Tensor",
    _scatter_nd,
    _fake_scatter_nd,
    _differentiate_scatter,
)


def scatter_nd_by_copy(updates: Tensor, data: Tensor, *rest: Any) -> None:
    """`scatter_nd_` in a form that autograd can follow."""
    old = data.clone() if rest[2] == "prod" else data  # a product's gradient needs the old values
    data.copy_(scatter_nd(updates, old, data.shape, *rest))


scatter_nd_ = define(
    f"scatter_nd_(Tensor updates, Tensor(a!) data, {_SCATTER}) -> ()",
    lambda updates, data, *rest: _native.scatter_nd(data, updates, data, *rest),
    lambda *_: None,
    lambda _, *arguments: scatter_nd_by_copy(*arguments),
)
