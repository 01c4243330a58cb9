"""An optimizer's step on one parameter: from its gradient, in any form, to one C call."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from scatterops._capi import lib
from scatterops._ops.bags.distinct import DistinctIds
from scatterops._ops.bags.operators import OPTIONS
from scatterops._runtime import checks, structs
from scatterops._runtime.ffi import call
from scatterops._runtime.structs import ABSENT, NULL
from scatterops._runtime.torch_private import coo_parts

SGD, ADAGRAD, ADAM = lib.SCATTEROPS_SGD, lib.SCATTEROPS_ADAGRAD, lib.SCATTEROPS_SPARSE_ADAM
ROWWISE_ADAGRAD = lib.SCATTEROPS_ROWWISE_ADAGRAD

_pack_options = structs.packer("scatterops_optimizer_options")
_DENSE_WIDTH = 128  # a dense parameter of any shape is stepped in rows of this width, if it can be


class Step(NamedTuple):
    """The fields of a scatterops_optimizer_options, in its order, without the seed."""

    optimizer: int
    squares: Tensor | None = None
    means: Tensor | None = None
    number: int = 1
    grad_factor: float = 1
    lr: float = 0
    eps: float = 0
    lr_decay: float = 0
    beta1: float = 0
    beta2: float = 0


def take_step(label: str, table: Tensor, grad: Tensor, step: Step) -> None:
    """Updates `table` and the state in `step`, which have been checked."""
    shape, is_rowwise = table.shape, step.optimizer == ROWWISE_ADAGRAD
    if table.numel() == 0:
        return
    if grad.is_sparse and (grad.sparse_dim() == 0 or (is_rowwise and grad.sparse_dim() > 1)):
        grad = grad.to_dense()
    index = NULL
    if grad.is_sparse:
        rows = math.prod(shape[: grad.sparse_dim()])
        ids, grad = _merged(label, grad, rows)
        _ids, length, index = structs.index(ids, rows)
    elif not is_rowwise and table.numel() % _DENSE_WIDTH == 0 and table.is_contiguous():
        length = rows = table.numel() // _DENSE_WIDTH
    else:
        length = rows = shape[0] if shape else 1

    width = table.numel() // rows
    written_table, whole = structs.array(table, 1, rows, width)
    written_squares = written_means = None
    squares = means = ABSENT
    if step.squares is not None:
        written_squares, squares = structs.array(step.squares, 1, rows, 1 if is_rowwise else width)
    if step.means is not None:
        written_means, means = structs.array(step.means, 1, rows, width)
    _grad, values = structs.array(grad, 1, length, width)
    # PyTorch draws the seed, so it follows `manual_seed` and graph replays.
    seed = torch.randint(2**62, (), device=table.device) if table.itemsize == 2 else None
    seed_at = 0 if seed is None else seed.data_ptr()
    options = _pack_options(step.optimizer, squares, means, *step[3:], seed_at)
    call(lib.scatterops_optimizer_step, label, table.get_device(), whole, values, index, options)
    for target, written in (
        (table, written_table),
        (step.squares, written_squares),
        (step.means, written_means),
    ):
        if target is not None and written is not None:
            structs.finish_write(target, written)


def _merged(label: str, grad: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The distinct rows of a sparse gradient, rising, and their values. All its sparse dimensions
    count as one. Repeats are added in float32 or better, and are not rounded again."""
    indices, values = coo_parts(grad)
    if grad.is_coalesced() and indices.shape[0] == 1 and indices.is_contiguous():
        return indices, values
    ids = indices[0]
    for dim in range(1, indices.shape[0]):
        ids = ids * grad.shape[dim] + indices[dim]
    if grad.is_coalesced():
        return ids, values
    checks.length(label, "a gradient", ids.shape[0])
    distinct = DistinctIds(label, ids, rows)
    count, matrix = distinct.count(), values.reshape(ids.shape[0], values.shape[1:].numel())
    sums = distinct.sums(matrix, count, checks.accumulator(values.dtype), OPTIONS["sum"])
    return distinct.indices(count), sums
