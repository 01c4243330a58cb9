"""Softmax, logsumexp and the standard deviation, in two passes and in float64."""

import math

import torch
from torch import Tensor

from .gather import gather
from .groups import Grouped, ids_and_size
from .scatter import scatter


class _Rows:
    """The source, with zeros in place of the entries in no group."""

    def __init__(self, src: Tensor, index: Tensor | Grouped, dim: int, size: int | None) -> None:
        (self.ids, self.size), self.dim = ids_and_size(index, size), dim % src.dim()
        self.grouped = (self.ids >= 0).view(len(self.ids), *[1] * (src.dim() - self.dim - 1))
        self.x = src.double().where(self.grouped, 0)

    def reduce(self, by_entry: Tensor, reduce: str = "sum") -> Tensor:
        return scatter(by_entry, self.ids, self.dim, self.size, reduce)

    def gather(self, by_group: Tensor) -> Tensor:
        return gather(by_group, self.ids, self.dim)

    def exponentials(self) -> tuple[Tensor, Tensor, Tensor]:
        """A shift for each group, whether it has an entry above -inf, and its log of a sum."""
        live = self.reduce((self.x != -math.inf).long()) > 0
        shift = self.reduce(self.x.detach(), "max").where(live, 0)
        total = self.reduce((self.x - self.gather(shift)).exp())
        return shift, live, total.where(live, 1).log()

    def log_softmax(self) -> tuple[Tensor, Tensor]:
        shift, live, log_total = self.exponentials()
        return self.x - self.gather(shift) - self.gather(log_total), self.gather(live)


def scatter_softmax(
    src: Tensor, index: Tensor | Grouped, dim: int = 0, dim_size: int | None = None
) -> Tensor:
    logs, live = _Rows(src, index, dim, dim_size).log_softmax()
    return logs.exp().where(live, 0).to(src.dtype).contiguous()


def scatter_log_softmax(
    src: Tensor, index: Tensor | Grouped, dim: int = 0, dim_size: int | None = None
) -> Tensor:
    logs, live = _Rows(src, index, dim, dim_size).log_softmax()
    return logs.where(live, -math.inf).to(src.dtype).contiguous()


def scatter_logsumexp(
    src: Tensor, index: Tensor | Grouped, dim: int = 0, dim_size: int | None = None
) -> Tensor:
    shift, live, log_total = _Rows(src, index, dim, dim_size).exponentials()
    return (
        (shift + log_total).where(live, -math.inf).where(shift != math.inf, math.inf).to(src.dtype)
    )


def scatter_std(
    src: Tensor,
    index: Tensor | Grouped,
    dim: int = 0,
    dim_size: int | None = None,
    *,
    correction: float = 1,
) -> Tensor:
    rows = _Rows(src, index, dim, dim_size)
    x = rows.x - rows.gather(rows.reduce(rows.x.detach(), "assign"))  # equal entries become zeros
    squares = rows.reduce((x - rows.gather(rows.reduce(x, "mean"))) ** 2)
    freedom = rows.reduce(torch.ones_like(x)) - correction
    flat = (freedom <= 0) | (squares == 0)
    return (
        (squares / freedom.masked_fill(flat, 1))
        .masked_fill(flat, 1)
        .sqrt()
        .masked_fill(flat, 0)
        .to(src.dtype)
    )
