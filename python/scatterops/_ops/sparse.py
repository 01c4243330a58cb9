"""Sparse gradients of tables: finding the distinct rows of a batch, and making the COO tensor."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from scatterops._capi import lib
from scatterops._ops.buffers import Buffers, new_buffers
from scatterops._runtime import structs, torch_private
from scatterops._runtime.dispatch import GRADIENT_ONLY, is_plain, operator
from scatterops._runtime.ffi import call
from scatterops._runtime.index import CSR
from scatterops._runtime.portable import is_portable
from scatterops._runtime.structs import NULL, new_tensor, pack_index, pointer_to

# ---- Distinct rows ----


def group_distinct(
    label: str, ids: Tensor, size: int, bounds: Tensor | None = None
) -> tuple[CSR, Tensor]:
    """A group for each distinct id, and those ids in rising order. Their number is read back from
    the device. With the int32 `bounds` of bags, the entries outside them are in no group."""
    numbers, offsets, sorted_numbers, order, distinct, count = _group_distinct_op(
        ids, bounds, size, label
    )
    end = int(count.item())
    return CSR(numbers, offsets[: end + 1], sorted_numbers, order), distinct[:end]


@operator(
    "group_distinct(Tensor ids, Tensor? bounds, SymInt size, str label) -> "
    "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    GRADIENT_ONLY,
)
def _group_distinct_op(ids: Tensor, bounds: Tensor | None, size: int, label: str) -> Buffers:
    """The fields of a `CSR` with room for a group for each entry, their ids, and their count."""
    length = ids.shape[0]
    buffers = new_buffers(ids, length, length + 1, length, length)
    distinct, count = new_tensor(ids, (length,), torch.int64), new_tensor(ids, (1,), torch.int64)
    if not torch_private.is_fake(ids):
        (_, groups), (_ids, _, plain) = (
            structs.grouped_index(CSR(*buffers)),
            structs.index(ids, size),
        )
        bags = NULL
        if bounds is not None:
            bounds = bounds.int().contiguous()
            bags = pack_index(length, bounds.numel() - 1, 0, 0, 0, 0, 0, bounds.data_ptr())
        outputs = groups, pointer_to(distinct), pointer_to(count)
        call(lib.scatterops_group_distinct, label, ids.get_device(), *outputs, plain, bags)
    return *buffers, distinct, count


# ---- Gradients ----


def records_gradient(table: Tensor) -> bool:
    """Whether autograd follows the table, and can give it a sparse gradient. `torch.func`, forward
    mode, and exported or traced programs cannot, and get a dense one."""
    if not (table.requires_grad and torch.is_grad_enabled()):
        return False
    if is_dynamo_compiling():
        return not torch_private.needs_plain_pytorch()
    has_other_mode = torch_private.in_transform() or torch_private.in_forward_mode()
    return is_plain(table) and not (has_other_mode or is_portable())


def apply(function: Any, *arguments: Any) -> Any:
    """Applies a `Function` whose gradient is sparse. A compiled graph cannot hold one, and ends."""
    if is_dynamo_compiling():
        return _apply_between_graphs(function, *arguments)
    return function.apply(*arguments)


_apply_between_graphs = torch_private.never_compiled(lambda function, *rest: function.apply(*rest))


class Target(NamedTuple):
    """What a backward pass needs to know of a table."""

    shape: torch.Size
    leaf: Tensor | None  # the table, if the gradient will be stored in it

    @staticmethod
    def of(table: Tensor) -> "Target":
        return Target(table.shape, table if table.is_leaf else None)


def gradient(target: Target, rows: Tensor, values: Any) -> Tensor:
    """The COO tensor that has `values` at the rising `rows`."""
    if target.leaf is not None:
        torch_private.keep_coalesced(target.leaf, rows)
    return torch_private.coalesced_tensor(rows[None], values, target.shape)
