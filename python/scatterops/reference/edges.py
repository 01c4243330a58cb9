"""Message passing, with a row for each edge."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .gather import gather
from .groups import Grouped, Groups, ids_and_size
from .scatter import scatter


class AnyEdges(Protocol):
    """This module's `Edges`, or the library's."""

    @property
    def src(self) -> Grouped: ...

    @property
    def dst(self) -> Grouped: ...


class Edges:
    def __init__(self, src_index: Tensor, dst_index: Tensor, size: int | Sequence[int]) -> None:
        self.size = tuple(size) if isinstance(size, Sequence) else (size, size)
        src, dst = (
            ids_and_size(*end)[0] for end in zip((src_index, dst_index), self.size, strict=True)
        )
        kept = (src >= 0) & (dst >= 0)
        self.src = Groups(src.where(kept, -1), self.size[0])
        self.dst = Groups(dst.where(kept, -1), self.size[1])


def messages(x: Tensor, edges: AnyEdges, weight: Tensor | None) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else torch.int64
    rows = gather(x.to(wide), edges.src)
    if weight is None:
        return rows
    return rows * weight.to(wide).view(*weight.shape, *[1] * (rows.dim() - weight.dim()))


def gather_scatter(
    x: Tensor, edges: AnyEdges, reduce: str = "sum", *, weight: Tensor | None = None
) -> Tensor:
    return scatter(messages(x, edges, weight), edges.dst, reduce=reduce).to(x.dtype)
