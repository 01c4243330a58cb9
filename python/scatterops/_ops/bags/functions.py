"""`embedding_bag`."""

from torch import Tensor

from scatterops._ops import public
from scatterops._ops.bags import fast_path, sparse
from scatterops._ops.bags.operators import OPTIONS, bag_op
from scatterops._runtime import checks
from scatterops._runtime.library import MAX_LENGTH

_NAME = "embedding_bag"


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
    if weight is None:
        out: Tensor | None = fast_path.run(
            table, ids, offsets, include_last_offset, reduce, sparse_grad
        )
        if out is not None:
            return out

    checks.float_type(_NAME, "table", checks.tensor(_NAME, "table", table))
    if table.ndim != 2:
        raise checks.wrong_shape(_NAME, "table", table, "two dimensions")
    checks.count(_NAME, "table.size(0)", table.shape[0], MAX_LENGTH)
    checks.choice(_NAME, "reduce", reduce, OPTIONS)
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
