"""Many pairs of tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scatterops._capi import ffi, lib
from scatterops._native.calls import call
from scatterops._native.structs import dtype_of, is_addressable, overlaps, scalar

_HOST = torch.empty(0, device="cpu")


def _fields(dst: Tensor, src: Tensor) -> tuple[Any, ...]:
    common = (dst.data_ptr(), src.data_ptr(), dtype_of(dst), dtype_of(src))
    if dst.is_contiguous() and src.is_contiguous():
        return *common, dst.numel()
    vectors = tuple(dst.shape), dst.stride(), src.stride()
    return *common, 0, dst.dim(), *(ffi.new("int64_t[]", vector) for vector in vectors)


class Plan:
    """C's plan for pairs that match, and the memory that it refers to.

    A tensor that C cannot address goes through a copy in each run.
    """

    def __init__(self, label: str, dsts: Sequence[Tensor], srcs: Sequence[Tensor]) -> None:
        self.dsts, self.srcs, self._tensors = dsts, srcs, [*dsts, *srcs]
        staged = [at for at, tensor in enumerate(self._tensors) if not is_addressable(tensor)]
        for at in staged:
            self._check_apart(label, at)
        self._copies = [
            (self._tensors[at], self._tensors[at].detach().clone(), at) for at in staged
        ]
        for _, copy, at in self._copies:
            self._tensors[at] = copy
        pairs = list(map(_fields, self._tensors[: len(dsts)], self._tensors[len(dsts) :]))
        plan = ffi.new("scatterops_plan **")
        self._memory = call(lib.scatterops_plan_pairs, label, _HOST, plan, pairs, len(pairs))
        self._plan = plan[0]

    def _check_apart(self, label: str, at: int) -> None:
        """C does not see the original, and so could neither refuse nor order its overlaps."""
        count, tensor = len(self.dsts), self._tensors[at]
        for other_at, other in enumerate(self._tensors if at < count else self.dsts):
            if overlaps(tensor, None if other_at == at else other):
                raise ValueError(
                    f"{label}: pair {at % count} has a conjugate, negated or misaligned view that "
                    f"shares memory with pair {other_at % count}, but needs its own"
                )

    def run(self, label: str, alpha: float | None, factor: Tensor | None = None) -> None:
        """Copies, or with an `alpha` adds. A `factor` on the device is float64."""
        for original, copy, _ in self._copies:
            copy.copy_(original.detach())
        if alpha is None:
            call(lib.scatterops_copy_many, label, self.dsts[0], self._plan)
        else:
            call(lib.scatterops_add_many, label, self.dsts[0], self._plan, scalar(alpha, factor))
        for original, copy, at in self._copies:
            if at < len(self.dsts):
                original.detach().copy_(copy)
        torch.autograd.graph.increment_version(self.dsts)
