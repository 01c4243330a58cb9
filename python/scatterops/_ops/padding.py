"""Groups as blocks of rows of one capacity, and back: `to_padded` and `from_padded`."""

from typing import Any

import torch
from torch import Tensor

from scatterops._capi import lib
from scatterops._ops import public
from scatterops._ops.groups import Groups, csr_of, index_and_size
from scatterops._ops.scatter.operators import count_entries
from scatterops._portable import padding as portable_form
from scatterops._portable.core import with_first
from scatterops._runtime import checks, structs
from scatterops._runtime.autograd import NO_GRADS, save_with_index, saved_with_index
from scatterops._runtime.dispatch import operator
from scatterops._runtime.ffi import NO_FAULTS, call
from scatterops._runtime.index import INDEX, Index, ids_of
from scatterops._runtime.library import MAX_LENGTH
from scatterops._runtime.structs import new_tensor
from scatterops._runtime.torch_private import Function, is_fake


@public
def to_padded(
    src: Tensor,
    index: Tensor | Groups,
    size: int | None = None,
    capacity: int | None = None,
    *,
    fill: complex = 0,
) -> tuple[Tensor, Tensor]:
    """The first `capacity` rows of each group, as [size, capacity, ...], and how many there are.

    The other slots hold `fill`. Without `capacity`, the size of the largest group is read back from
    the device, as is the largest id without `size` or a `Groups`.
    """
    name = "to_padded"
    if checks.tensor(name, "src", src).dim() == 0:
        raise checks.wrong_shape(name, "src", src, "a row for each entry")
    fill = checks.fill(name, fill, src)
    if capacity is not None:
        capacity = checks.count(name, "capacity", capacity, MAX_LENGTH)
    ids, size = index_and_size(name, src, index, 0, size, "size")
    size = checks.count(name, "size", size, MAX_LENGTH)
    capacity = largest_count(name, ids, size) if capacity is None else capacity
    return to_padded_op(src, size, capacity, fill, name, ids)


@public
def from_padded(padded: Tensor, index: Tensor | Groups) -> Tensor:
    """The inverse of `to_padded`. An entry in no group, or past the capacity, gets zeros."""
    name = "from_padded"
    if checks.tensor(name, "padded", padded).dim() < 2:
        raise checks.wrong_shape(name, "padded", padded, "[size, capacity, ...]")
    ids: Index
    if isinstance(index, Groups):
        ids = csr_of(name, index, padded.device, padded.shape[0], "padded.size(0)")
    else:
        ids = checks.ids(name, "index", index, padded.device)
    return _from_padded_op(padded, name, ids)


def largest_count(name: str, index: Index, size: int) -> int:
    """The most entries in a group. On CUDA, this waits for the device."""
    counts = count_entries(index, size, name)
    return checks.read_count(with_first(counts).max())


@operator(
    f"to_padded(Tensor src, SymInt size, SymInt capacity, Scalar fill, str label, {INDEX}) "
    "-> (Tensor, Tensor)",
    portable_form.to_padded,
)
def to_padded_op(
    src: Tensor, size: int, capacity: int, fill: complex, label: str, index: Index
) -> tuple[Tensor, Tensor]:
    padded = new_tensor(src, (size, capacity, *src.shape[1:]), src.dtype)
    counts, element = new_tensor(src, (size,), torch.int64), structs.NULL
    if is_fake(src):
        return padded, counts
    if type(fill) is not int or fill != 0:  # a float may be -0.0
        element = structs.pointer_to(_fill := torch.full((), fill, dtype=src.dtype, device="cpu"))
    (_src, source), (_ids, _, entries) = structs.array_along(src), structs.index(index, size)
    outputs = structs.result(padded, 1), structs.result(counts)
    call(lib.scatterops_to_padded, label, src.get_device(), *outputs, source, entries, element)
    return padded, counts


@operator(f"from_padded(Tensor padded, str label, {INDEX}) -> Tensor", portable_form.from_padded)
def _from_padded_op(padded: Tensor, label: str, index: Index) -> Tensor:
    out = new_tensor(padded, (ids_of(index).shape[0], *padded.shape[2:]), padded.dtype)
    if not is_fake(padded):
        _padded, source = structs.array_along(padded, 1)
        _ids, _, entries = structs.index(index, padded.shape[0])
        target = structs.result(out)
        call(lib.scatterops_from_padded, label, out.get_device(), target, source, entries)
    return out


@to_padded_op.derivative
class _ToPadded(Function):
    @staticmethod
    def forward(ctx: Any, run: Any, src: Tensor, *rest: Any) -> Any:
        ctx.size, ctx.capacity, _, _, index = rest
        save_with_index(ctx, index)
        ctx.set_materialize_grads(False)
        return run(src, *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return NO_GRADS
        return None, _from_padded_op(grad, NO_FAULTS, *saved_with_index(ctx)), *NO_GRADS

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, *__: Any) -> Any:
        (index,) = saved_with_index(ctx)
        return to_padded_op(tangent, ctx.size, ctx.capacity, 0, NO_FAULTS, index)[0], None


@_from_padded_op.derivative
class _FromPadded(Function):
    @staticmethod
    def forward(ctx: Any, run: Any, padded: Tensor, label: str, index: Index) -> Any:
        ctx.size, ctx.capacity = padded.shape[:2]
        save_with_index(ctx, index)
        return run(padded, label, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        padded, _ = to_padded_op(grad, ctx.size, ctx.capacity, 0, NO_FAULTS, *saved_with_index(ctx))
        return None, padded, *NO_GRADS

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, *__: Any) -> Any:
        return _from_padded_op(tangent, NO_FAULTS, *saved_with_index(ctx))
