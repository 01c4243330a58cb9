"""The commonest calls of `embedding_bag`, in as little Python as possible: eager, on contiguous
tensors, without a weight, and with either no gradient or a sparse one of a sum or mean. For a small
batch, Python takes longer than the kernels. Anything else takes the full checks and the operators.
"""

from typing import Any

from torch import Tensor, int32, is_grad_enabled

from scatterops._capi import lib
from scatterops._ops.bags import sparse
from scatterops._ops.bags.operators import OPTIONS, options_of
from scatterops._runtime.checks import FLOAT_TYPES, ID_TYPES
from scatterops._runtime.dispatch import is_dense
from scatterops._runtime.ffi import call
from scatterops._runtime.library import MAX_LENGTH
from scatterops._runtime.structs import C_TYPES, NULL, pack_array, pack_index
from scatterops._runtime.torch_private import empty_strided, is_traced


def run(table: Any, ids: Any, offsets: Any, has_last: Any, reduce: Any, sparse_grad: Any) -> Any:
    """Its arguments may be anything. It returns None unless the call is of one of those kinds."""
    if is_traced() or type(has_last) is not bool or type(sparse_grad) is not bool:
        return None
    if type(reduce) is not str or reduce not in OPTIONS or not (is_dense(table) and is_dense(ids)):
        return None
    shape, device = table.shape, table.device
    if table.dtype not in FLOAT_TYPES or len(shape) != 2 or not (table.is_cuda or table.is_cpu):
        return None
    if ids.dtype not in ID_TYPES or ids.device != device or max(ids.numel(), shape[0]) > MAX_LENGTH:
        return None
    if offsets is None and ids.ndim == 2:
        bags = ids.shape[0]
    elif is_dense(offsets) and offsets.dtype in ID_TYPES and offsets.device == device:
        if offsets.ndim != 1 or ids.ndim != 1:
            return None
        bags = offsets.numel() - has_last
    else:
        return None
    if not (table.requires_grad and is_grad_enabled()):
        return _look_up(table, ids, offsets, bags, OPTIONS[reduce])
    if sparse_grad and reduce != "max":
        return _SparseBags.apply(table, ids, offsets, bags, reduce)
    return None


def _look_up(table: Tensor, ids: Tensor, offsets: Tensor | None, bags: int, options: bytes) -> Any:
    (rows, width), dtype, device = table.shape, table.dtype, table.get_device()
    out, code, bounds = (
        empty_strided((bags, width), (width, 1), dtype, device),
        C_TYPES[dtype],
        NULL,
    )
    if offsets is not None:
        bounds = pack_array(
            offsets.data_ptr(), C_TYPES[offsets.dtype], 1, offsets.numel(), 1, 0, 1, 1
        )
    call(
        lib.scatterops_embedding_bag,
        "embedding_bag",
        device,
        pack_array(out.data_ptr(), code, 1, bags, width, 0, width, 1),
        pack_array(table.data_ptr(), code, 1, rows, width, 0, width, 1),
        pack_index(ids.numel(), rows, ids.data_ptr(), C_TYPES[ids.dtype], 1, 0, 0, 0),
        bounds,
        options,
    )
    return out


class _SparseBags(sparse.SparseEmbeddingBag):
    @staticmethod
    def forward(ctx: Any, table: Tensor, *rest: Any) -> Any:  # type: ignore[override]
        (ids, offsets, bags, reduce), device = rest, table.get_device()
        state = sparse.start_sort("embedding_bag", table, ids, offsets, bags)
        bounds = empty_strided((bags + 1,), (1,), int32, device)
        counts_or_arg = empty_strided((bags,), (1,), int32, device)
        _, options = options_of(reduce, None, bounds, counts_or_arg)
        ctx.call = sparse.BagCall(state, reduce, bounds, counts_or_arg, options)
        return _look_up(table, ids, offsets, bags, options)
