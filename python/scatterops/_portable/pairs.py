"""Many pairs of tensors, one after the other."""

from collections.abc import Sequence

from torch import Tensor

from scatterops._portable.gather import scaled
from scatterops._portable.onnx import write_to


def copy_many(dsts: Sequence[Tensor], srcs: Sequence[Tensor], label: str) -> None:
    for dst, src in zip(dsts, srcs, strict=True):
        write_to(dst, src.detach(), label)


def add_many(
    dsts: Sequence[Tensor], srcs: Sequence[Tensor], label: str, alpha: float, factor: Tensor | None
) -> None:
    for dst, src in zip(dsts, srcs, strict=True):
        own_factor = factor if factor is None or src.is_floating_point() else factor.long()
        write_to(dst, dst + scaled(src.detach(), alpha, own_factor), label)
