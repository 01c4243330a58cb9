"""Message passing, with a row for each edge."""

import functools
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

    @classmethod
    def from_sorted(
        cls, src_index: Tensor, dst_index: Tensor, size: int | Sequence[int]
    ) -> "Edges":
        edges = cls(src_index, dst_index, size)
        Groups.from_sorted(edges.dst.index, edges.dst.size)  # which refuses unsorted ids
        return edges


def result_dtype(
    features: Sequence[Tensor | None], weights: Sequence[Tensor | None]
) -> torch.dtype:
    """PyTorch's promotion, except that float32 weights do not widen a half type."""
    dtypes = [one.dtype for one in features if one is not None]
    dtypes += [one.dtype for one in weights if one is not None and one.dtype != torch.float32]
    return functools.reduce(torch.promote_types, dtypes)


def messages(
    x: Tensor, edges: AnyEdges, weight: Tensor | None, bias: Tensor | None = None
) -> Tensor:
    """weight * x[source] + bias, rounded once to the type in which it is accumulated."""
    exact, wide = torch.int64, torch.int64
    if x.is_floating_point():
        exact, wide = (
            torch.float64,
            torch.promote_types(result_dtype([x, bias], [weight]), torch.float32),
        )

    def from_the_left(by_edge: Tensor) -> Tensor:
        return by_edge.to(exact).view(*by_edge.shape, *[1] * (x.dim() - by_edge.dim()))

    rows = gather(x.to(exact), edges.src)
    if weight is not None:
        rows = rows * from_the_left(weight)
    if bias is not None:
        rows = rows + from_the_left(bias)
    return rows.to(wide)


def gather_scatter(
    x: Tensor,
    edges: AnyEdges,
    reduce: str = "sum",
    *,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    rows = messages(x, edges, weight, bias)
    rows = rows.relu() if activation == "relu" else rows
    return scatter(rows, edges.dst, reduce=reduce).to(result_dtype([x, bias], [weight]))


def edge_dot(at_src: Tensor, at_dst: Tensor, edges: AnyEdges) -> Tensor:
    products = gather(at_src.double(), edges.src) * gather(at_dst.double(), edges.dst)
    return products.sum(-1).to(result_dtype([at_src, at_dst], []))
