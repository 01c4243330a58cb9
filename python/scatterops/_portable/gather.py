"""Row lookup."""

from torch import Tensor

from scatterops._portable import core
from scatterops._portable.groups import ids_of
from scatterops._runtime.index import Index


def scaled(src: Tensor, alpha: float, factor: Tensor | None) -> Tensor:
    """`factor`, if given, replaces `alpha`."""
    if factor is not None:
        return core.accumulable(src) * factor
    return src if isinstance(alpha, int) and alpha == 1 else core.accumulable(src) * alpha


def rows_of(src: Tensor, ids: Tensor, dim: int = 0) -> Tensor:
    """As `core.take_rows`, but the gradient of a half type is summed in float32."""
    return core.take_rows(core.widened(src) if src.requires_grad else src, ids, dim).to(src.dtype)


def gather(
    src: Tensor, dim: int, alpha: float, factor: Tensor | None, label: str, index: Index
) -> Tensor:
    return scaled(rows_of(src, ids_of(index), dim), alpha, factor).to(src.dtype)
