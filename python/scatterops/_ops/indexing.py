"""ONNX's ScatterND, GatherND, ScatterElements and GatherElements, as of opset 18.

All four become a gather or a scatter by tuples of coordinates. The operators take `tuples` as
[*grid, k]. A tuple addresses the data at its own position in the grid, except that its k
coordinates replace the position along `axis`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scatterops._capi import lib
from scatterops._ops import public
from scatterops._ops.gather import gather_op, named_rows
from scatterops._ops.scatter import other_types
from scatterops._ops.scatter.operators import (
    FILL,
    REDUCTIONS,
    UPDATE,
    Reduction,
    pack_options,
)
from scatterops._portable import indexing as portable_form
from scatterops._portable import onnx
from scatterops._portable.indexing import as_rows, indexed_dims
from scatterops._runtime import checks, structs, torch_private
from scatterops._runtime.autograd import NO_GRADS, dense, save
from scatterops._runtime.dispatch import operator
from scatterops._runtime.ffi import NO_FAULTS, call
from scatterops._runtime.portable import is_portable
from scatterops._runtime.structs import new_tensor
from scatterops._runtime.torch_private import Function, is_fake, is_traced
from scatterops._runtime.tuples import Repetition, repetition
from scatterops._runtime.tuples import pack as pack_tuples

_REDUCTIONS = {"none": "assign", "add": "sum", "mul": "prod", "min": "min", "max": "max"}


class _Update(NamedTuple):
    axis: int
    reduce: str = "sum"  # as `scatter` names it
    deterministic: bool | None = None
    label: str = NO_FAULTS


# ---- Public functions ----


def _check_update(
    name: str, data: Tensor, updates: Tensor, axis: int, reduction: str, deterministic: object
) -> _Update:
    checks.tensor(name, "updates", updates, data.device)
    if not checks.output_accepts(data.dtype, updates.dtype):
        raise TypeError(
            f"{name}: updates is {updates.dtype}, but needs the dtype of data, {data.dtype}"
        )
    checks.choice(name, "reduction", reduction, _REDUCTIONS)
    other_types.check(name, "updates", updates, _REDUCTIONS[reduction])
    return _Update(axis, _REDUCTIONS[reduction], checks.deterministic(name, deterministic), name)


def _nd_tuples(name: str, data: Tensor, indices: Tensor, batch_dims: int) -> Tensor:
    """The indices as [*batches, tuples in each, k]."""
    checks.tensor(name, "indices", indices, checks.tensor(name, "data", data).device)
    most = data.dim() - batch_dims
    if indices.dim() == 0 or indices.shape[-1] > most:
        need = f"tuples of at most {most} coordinates along its last dimension"
        raise checks.wrong_shape(name, "indices", indices, need)
    *grid, columns = indices.shape
    if indices.shape[:batch_dims] != data.shape[:batch_dims]:
        need = f"the batch sizes of data, {list(data.shape[:batch_dims])}"
        raise checks.wrong_shape(name, "indices", indices, need)
    indices = checks.integers(name, "indices", indices, math.prod(grid))
    if len(grid) == batch_dims + 1:
        return indices
    return indices.reshape(*grid[:batch_dims], math.prod(grid[batch_dims:]), columns)


def _nd_updates(name: str, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    grid, row = indices.shape[:-1], data.shape[indices.shape[-1] :]
    if checks.differ(updates.shape, (*grid, *row)):
        raise checks.wrong_shape(name, "updates", updates, f"{[*grid, *row]}")
    return updates if len(grid) == 1 else updates.reshape(math.prod(grid), *row)


@public
def gather_nd(data: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    """The slices of `data` that the tuples along the last dimension of `indices` name.

    The first `batch_dims` dimensions of both are batches, within which the tuples count.
    """
    name = "gather_nd"
    dims = min(
        checks.tensor(name, "data", data).dim(),
        checks.tensor(name, "indices", indices).dim(),
    )
    batch_dims = checks.count(name, "batch_dims", batch_dims, max(dims - 1, 0))
    tuples = _nd_tuples(name, data, indices, batch_dims)
    rows = _gather_op(data, tuples, batch_dims, name)
    if tuples.dim() != indices.dim():
        rows = rows.view((*indices.shape[:-1], *rows.shape[batch_dims + 1 :]))
    if onnx.is_exporting():
        return onnx.as_node(rows, "GatherND", (data, indices.long()), batch_dims=batch_dims)
    return rows


@public
def scatter_nd(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    reduction: str = "none",
    *,
    deterministic: bool | None = None,
) -> Tensor:
    """A copy of `data`, with `updates` at the tuples along the last dimension of `indices`.

    `reduction` is "add", "mul", "min", "max", or "none", under which the last duplicate wins.
    """
    name = "scatter_nd"
    tuples = _nd_tuples(name, data, indices, 0)
    options = _check_update(name, data, updates, 0, reduction, deterministic)
    rows = _nd_updates(name, data, indices, updates)
    result = _scatter(rows, data, tuples, options)
    if onnx.is_exporting():
        return portable_form.scatter_node(result, "ScatterND", data, indices, updates, reduction)
    return result


@public
def scatter_nd_(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    reduction: str = "none",
    *,
    deterministic: bool | None = None,
) -> Tensor:
    """`scatter_nd` in place, which touches only what `indices` names. Returns `data`."""
    name = "scatter_nd_"
    tuples = _nd_tuples(name, data, indices, 0)
    options = _check_update(name, data, updates, 0, reduction, deterministic)
    rows = _nd_updates(name, data, indices, updates)
    checks.no_overlap(name, "data", data, updates=updates, indices=indices)
    checks.writable(name, "data", data)
    if onnx.is_exporting():
        onnx.write_to(data, scatter_nd(data, indices, updates, reduction), name)
    elif other_types.has_kernel(updates, options.reduce) and not torch_private.in_transform():
        _update_op(rows, data, tuples, options)
    else:
        _update_by_copy(rows, data, tuples, options)
    return data


def _element_tuples(name: str, data: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, int]:
    """The indices as tuples of one coordinate, and the axis. Trailing dimensions along which they
    are only expanded are dropped, so that whole rows are moved."""
    checks.tensor(name, "indices", indices, checks.tensor(name, "data", data).device)
    axis = checks.dim(name, axis, data, "axis", "data")
    others = [dim for dim in range(data.dim()) if dim != axis]
    if indices.dim() != data.dim() or any(indices.shape[dim] > data.shape[dim] for dim in others):
        need = f"the dimensions of data, {list(data.shape)}, with no larger size except at the axis"
        raise checks.wrong_shape(name, "indices", indices, need)
    # A portable program must go on to serve indices with other strides.
    for dim in () if is_traced() and is_portable() else range(data.dim() - 1, axis, -1):
        if (
            indices.stride(dim) != 0
            or indices.shape[dim] != data.shape[dim]
            or data.shape[dim] == 0
        ):
            break
        indices = indices.select(dim, 0)
    return checks.integers(name, "indices", indices, indices.numel()).unsqueeze(-1), axis


@public
def gather_elements(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """As `torch.gather`: along axis 0, `out[i, j] = data[indices[i, j], j]`."""
    name = "gather_elements"
    tuples, axis = _element_tuples(name, data, indices, axis)
    result = _gather_op(data, tuples, axis, name)
    if onnx.is_exporting():
        return onnx.as_node(result, "GatherElements", (data, indices.long()), axis=axis)
    return result


@public
def scatter_elements(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    reduction: str = "none",
    *,
    deterministic: bool | None = None,
) -> Tensor:
    """A copy of `data`, with each element of `updates` where `gather_elements` would read it.

    `reduction` is as for `scatter_nd`.
    """
    name = "scatter_elements"
    tuples, axis = _element_tuples(name, data, indices, axis)
    options = _check_update(name, data, updates, axis, reduction, deterministic)
    if checks.differ(updates.shape, indices.shape):
        need = f"that of indices, {list(indices.shape)}"
        raise checks.wrong_shape(name, "updates", updates, need)
    result = _scatter(updates, data, tuples, options)
    if onnx.is_exporting():
        return portable_form.scatter_node(
            result, "ScatterElements", data, indices, updates, reduction, axis=axis
        )
    return result


def _scatter(updates: Tensor, data: Tensor, tuples: Tensor, update: _Update) -> Tensor:
    if other_types.has_kernel(updates, update.reduce):
        return _scatter_op(updates, data, data.shape, tuples, update)
    return _scatter_by_ids(updates, data, tuples, update)


def _scatter_by_ids(updates: Tensor, data: Tensor, tuples: Tensor, update: _Update) -> Tensor:
    """By the operators of `scatter`, which have more dtypes and derivatives."""
    axis, reduce, deterministic, label = update
    rows, old = as_rows(updates, tuples.dim() - 1), as_rows(data, indexed_dims(tuples))
    reduction = Reduction(0, old.shape[0], reduce, reduce != "assign", deterministic)
    ids = tuple_ids_op(tuples, data.shape, axis, label)
    return other_types.scatter(rows, old, reduction, ids).view(data.shape)


# ---- Operators ----

_UPDATE = "Tensor tuples, int axis, str reduce, bool? deterministic, str label"


def _expansion(tuples: Tensor) -> Repetition | None:
    """How C can repeat tuples of one coordinate that have been expanded, which spares a copy."""
    return None if tuples.is_contiguous() else repetition(tuples.shape[:-1], tuples.stride()[:-1])


class _Tuples:
    """The struct of tuples into data of `shape`, and that data's shape as `rows` x `inner`."""

    def __init__(self, tuples: Tensor, shape: Sequence[int], axis: int) -> None:
        (*grid, columns), dims, sizes = tuples.shape, indexed_dims(tuples), list(shape)
        self.length = math.prod(grid)
        self.rows, self.inner = math.prod(sizes[:dims]), math.prod(sizes[dims:])
        repeated, stored = Repetition(), self.length
        if columns == 1 and stored and (found := _expansion(tuples)):
            repeated, stored = found, stored // found.repeats
            tuples = tuples.as_strided((stored, 1), (1, 1))
        self._tuples, values = structs.array(tuples, 1, stored, columns)
        self._sizes, self.struct = pack_tuples(values, sizes[:dims], grid, axis, repeated)


@operator(
    "tuple_ids(Tensor tuples, SymInt[] shape, int axis, str label) -> Tensor",
    portable_form.tuple_ids,
)
def tuple_ids_op(tuples: Tensor, shape: Sequence[int], axis: int, label: str) -> Tensor:
    """The number of the row that each tuple addresses."""
    ids = new_tensor(tuples, (math.prod(tuples.shape[:-1]),), torch.int64)
    if not is_fake(tuples):
        given = _Tuples(tuples, shape, axis)
        call(lib.scatterops_tuple_ids, label, ids.get_device(), structs.result(ids), given.struct)
    return ids


def _gathered_shape(data: Tensor, tuples: Tensor) -> tuple[int, ...]:
    return *tuples.shape[:-1], *data.shape[indexed_dims(tuples) :]


@operator(
    "gather_nd(Tensor data, Tensor tuples, int axis, str label) -> Tensor", portable_form.gather
)
def _gather_op(data: Tensor, tuples: Tensor, axis: int, label: str) -> Tensor:
    out = new_tensor(data, _gathered_shape(data, tuples), data.dtype)
    if is_fake(data):
        return out
    given = _Tuples(tuples, data.shape, axis)
    reads_little = not data.is_contiguous() and structs.reads_little(
        data.numel(), given.rows, given.length
    )
    if reads_little and structs.is_copied(data, indexed_dims(tuples)):
        ids = tuple_ids_op.kernel(tuples, data.shape, axis, label)
        rows, ids = named_rows(data, 0, indexed_dims(tuples), ids)
        return gather_op.kernel(rows, 0, 1, None, label, ids, out=out)
    _, target = structs.array(out, 1, given.length, given.inner)
    _data, source = structs.array(data, 1, given.rows, given.inner)
    call(lib.scatterops_gather_nd, label, out.get_device(), target, source, given.struct)
    return out


@operator(
    f"scatter_nd(Tensor updates, Tensor? data, SymInt[] shape, {_UPDATE}) -> Tensor",
    portable_form.scatter_into_copy,
)
def _scatter_op(
    updates: Tensor, data: Tensor | None, shape: Sequence[int], tuples: Tensor, update: _Update
) -> Tensor:
    """Updates a copy of `data`. Without `data`, it sums into zeros."""
    out = new_tensor(updates, (*shape,), (updates if data is None else data).dtype)
    if not is_fake(updates):
        _scatter_into(out, updates, data, tuples, update)
    return out


@operator(f"scatter_nd_(Tensor updates, Tensor(a!) data, {_UPDATE}) -> ()", portable_form.update)
def _update_op(updates: Tensor, data: Tensor, tuples: Tensor, update: _Update) -> None:
    if not is_fake(updates):
        structs.finish_write(data, _scatter_into(data, updates, data, tuples, update))


def _scatter_into(
    out: Tensor, updates: Tensor, data: Tensor | None, tuples: Tensor, update: _Update
) -> Tensor:
    """`data` is what `out` starts as. Returns `out`, or the copy of it that C has written to."""
    (axis, reduce, deterministic, label), old = update, structs.NULL
    given = _Tuples(tuples, out.shape, axis)
    _updates, source = structs.array(updates, 1, given.length, given.inner)
    written, target = structs.array(out, 1, given.rows, given.inner)
    if data is not None and data is not out:
        if data.is_contiguous():  # C copies it
            _data, old = structs.array(data, 1, given.rows, given.inner)
        else:
            out.copy_(data.detach())
    if deterministic is None:
        deterministic = torch_private.deterministic_algorithms_enabled()
    mode = FILL if data is None else UPDATE
    arguments = (
        target,
        old,
        source,
        given.struct,
        pack_options(REDUCTIONS[reduce], mode, deterministic, 0, 0, 0),
    )
    call(lib.scatterops_scatter_nd, label, out.get_device(), *arguments)
    return written


# ---- Derivatives. A gather and a sum are each other's gradient. Other cases turn the tuples into
# ids, and use the derivatives of `gather` and `scatter`. ----


class _Gather(Function):
    @staticmethod
    def forward(ctx: Any, run: Any, data: Tensor, tuples: Tensor, axis: int, label: str) -> Any:
        ctx.shape, ctx.axis = data.shape, axis
        save(ctx, tuples)
        return run(data, tuples, axis, label)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (tuples,) = ctx.saved_tensors
        total = _scatter_op(dense(grad), None, ctx.shape, tuples, _Update(ctx.axis))
        return None, total, *NO_GRADS

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, *__: Any) -> Any:
        (tuples,) = ctx.saved_tensors
        return _gather_op(tangent, tuples, ctx.axis, NO_FAULTS)


@_gather_op.derivative
def _differentiate_gather(run: Any, data: Tensor, tuples: Tensor, axis: int, label: str) -> Any:
    if data.dtype in structs.NUMBER_TYPES:
        return _Gather.apply(run, data, tuples, axis, label)
    ids = tuple_ids_op(tuples, data.shape, axis, label)
    rows = gather_op(as_rows(data, indexed_dims(tuples)), 0, 1, None, NO_FAULTS, ids)
    return rows.view(_gathered_shape(data, tuples))


class _Add(Function):
    @staticmethod
    def forward(ctx: Any, run: Any, *arguments: Any) -> Any:
        _, _, ctx.shape, tuples, update = arguments
        ctx.update = update._replace(label=NO_FAULTS)
        save(ctx, tuples)
        return run(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (tuples,), (_, needs_grad_updates, needs_grad_data, *_) = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
        )
        grad = dense(grad)
        grad_updates = (
            _gather_op(grad, tuples, ctx.update.axis, NO_FAULTS) if needs_grad_updates else None
        )
        return None, grad_updates, grad if needs_grad_data else None, *NO_GRADS

    @staticmethod
    def jvp(
        ctx: Any, _: None, updates_tangent: Tensor, data_tangent: Tensor | None, *__: Any
    ) -> Any:
        return _scatter_op(
            updates_tangent, data_tangent, ctx.shape, ctx.saved_tensors[0], ctx.update
        )


@_scatter_op.derivative
def _differentiate_scatter(run: Any, updates: Tensor, data: Tensor | None, *rest: Any) -> Any:
    _, tuples, update = rest
    if data is None or (update.reduce == "sum" and data.dtype == updates.dtype):
        return _Add.apply(run, updates, data, *rest)
    return _scatter_by_ids(updates, data, tuples, update)


def _update_by_copy(updates: Tensor, data: Tensor, tuples: Tensor, update: _Update) -> None:
    """`scatter_nd_` in a form that autograd and `torch.func` can follow."""
    old = data.clone() if update.reduce == "prod" else data  # its gradient needs the old values
    data.copy_(_scatter(updates, old, tuples, update))


_update_op.derivative(lambda _, *arguments: _update_by_copy(*arguments))
