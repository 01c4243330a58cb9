"""`embedding_bag`."""

from typing import Any

from torch import Tensor, is_grad_enabled

from scatterops._capi import lib
from scatterops._ops import public
from scatterops._ops.bags import sparse
from scatterops._ops.bags.operators import bag_op, pack_options
from scatterops._ops.scatter.operators import REDUCTIONS
from scatterops._runtime import checks
from scatterops._runtime.checks import FLOAT_TYPES, ID_TYPES
from scatterops._runtime.dispatch import is_dense
from scatterops._runtime.ffi import call
from scatterops._runtime.library import MAX_LENGTH
from scatterops._runtime.structs import ABSENT, C_TYPES, NULL, pack_array, pack_index
from scatterops._runtime.torch_private import empty_strided, is_traced

_NAME = "embedding_bag"
_OPTIONS = {
    name: pack_options(REDUCTIONS[name], ABSENT, 0, 0, ABSENT) for name in ("sum", "mean", "max")
}


@public
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor | None = None,
    reduce: str = "sum",
    *,
    weight: Tensor | None = None,
    sparse_grad: bool = False,
    include_last_offset: bool = True,
) -> Tensor:
    """For each bag of ids, the "sum", "mean" or "max" of `weight * table[id]`; -1 is padding.

    `ids` is [bags, length], or a vector in which bag b is `ids[offsets[b]:offsets[b + 1]]`. Without
    `include_last_offset`, `offsets` holds only the starts, and the last bag ends with `ids`.
    `weight` is shaped as `ids`. With `sparse_grad`, the gradient of `table` is a COO tensor that
    has each of the batch's rows once.
    """
    if weight is None and type(sparse_grad) is type(include_last_offset) is bool:
        out: Tensor | None = _without_gradient(table, ids, offsets, reduce, include_last_offset)
        if out is not None:
            return out

    checks.float_type(_NAME, "table", checks.tensor(_NAME, "table", table))
    if table.ndim != 2:
        raise checks.wrong_shape(_NAME, "table", table, "two dimensions")
    checks.count(_NAME, "table.size(0)", table.shape[0], MAX_LENGTH)
    checks.choice(_NAME, "reduce", reduce, _OPTIONS)
    has_last = checks.flag(_NAME, "include_last_offset", include_last_offset)
    ids, offsets = _checked_bags(table, ids, offsets, has_last)
    if weight is not None:
        checks.float_type(_NAME, "weight", checks.tensor(_NAME, "weight", weight, table.device))
        if checks.differ(weight.shape, ids.shape):
            raise checks.wrong_shape(_NAME, "weight", weight, f"that of ids, {list(ids.shape)}")
        weight = checks.converted(weight, checks.accumulator(table.dtype)).flatten()
    arguments = table, weight, ids, offsets, has_last, reduce
    is_sparse = checks.flag(_NAME, "sparse_grad", sparse_grad)
    if is_sparse and sparse.records_gradient(table, weight, ids, offsets):
        return sparse.apply(sparse.SparseEmbeddingBag, *arguments)  # type: ignore[no-any-return]
    return bag_op(*arguments)


def _checked_bags(
    table: Tensor, ids: Tensor, offsets: Tensor | None, has_last: bool
) -> tuple[Tensor, Tensor | None]:
    checks.tensor(_NAME, "ids", ids, table.device)
    if ids.ndim != (2 if offsets is None else 1):
        need = "two dimensions without offsets, and one with them"
        raise checks.wrong_shape(_NAME, "ids", ids, need)
    if offsets is not None:
        offsets = (
            checks.offsets(_NAME, offsets, table.device)
            if has_last
            else checks.ids(_NAME, "offsets", offsets, table.device)
        )
    return checks.integers(_NAME, "ids", ids, ids.numel()), offsets


def _without_gradient(table: Any, ids: Any, offsets: Any, reduce: Any, has_last: bool) -> Any:
    """An eager call on contiguous tensors, in as little Python as possible: for a small batch, the
    full checks take longer than the kernels. It returns None for any other arguments."""
    if is_traced() or not is_dense(table) or (table.requires_grad and is_grad_enabled()):
        return None
    if type(reduce) is not str or reduce not in _OPTIONS or not is_dense(ids):
        return None
    dtype, shape, device, length = table.dtype, table.shape, table.device, ids.numel()
    if dtype not in FLOAT_TYPES or len(shape) != 2 or shape[0] > MAX_LENGTH:
        return None
    if ids.dtype not in ID_TYPES or ids.device != device or length > MAX_LENGTH:
        return None
    if offsets is None and ids.ndim == 2:
        bags, bounds = ids.shape[0], NULL
    elif is_dense(offsets) and offsets.dtype in ID_TYPES and offsets.device == device:
        if offsets.ndim != 1 or ids.ndim != 1:
            return None
        count = offsets.numel()
        bags = count - has_last
        bounds = pack_array(offsets.data_ptr(), C_TYPES[offsets.dtype], 1, count, 1, 0, 1, 1)
    else:
        return None
    if not (table.is_cuda or table.is_cpu):
        return None
    (rows, width), code, number = shape, C_TYPES[dtype], table.get_device()
    out = empty_strided((bags, width), (width, 1), dtype, number)
    call(
        lib.scatterops_embedding_bag,
        _NAME,
        number,
        pack_array(out.data_ptr(), code, 1, bags, width, 0, width, 1),
        pack_array(table.data_ptr(), code, 1, rows, width, 0, width, 1),
        pack_index(length, rows, ids.data_ptr(), C_TYPES[ids.dtype], 1, 0, 0, 0),
        bounds,
        _OPTIONS[reduce],
    )
    return out
