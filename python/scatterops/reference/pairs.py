"""Many pairs of tensors, one after the other."""

from collections.abc import Iterable

from torch import Tensor

from .gather import scaled


def copy_many_(dsts: Iterable[Tensor], srcs: Iterable[Tensor]) -> None:
    for dst, src in zip(dsts, srcs, strict=True):
        dst.copy_(src.detach())


def add_many_(dsts: Iterable[Tensor], srcs: Iterable[Tensor], *, alpha: float | Tensor = 1) -> None:
    for dst, src in zip(dsts, srcs, strict=True):
        dst.copy_(dst + scaled(src.detach(), alpha))


class TensorPairs:
    def __init__(self, dsts: Iterable[Tensor], srcs: Iterable[Tensor]) -> None:
        self.dsts, self.srcs = list(dsts), list(srcs)

    def copy_(self) -> None:
        copy_many_(self.dsts, self.srcs)

    def add_(self, alpha: float | Tensor = 1) -> None:
        add_many_(self.dsts, self.srcs, alpha=alpha)
