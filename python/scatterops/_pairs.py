"""Copies and sums of many pairs of tensors, and their operators."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from scatterops import _arguments, _checking, _native, _torch_private, reference
from scatterops._routing import define, is_plain

_Tensors = Sequence[Tensor]


def _copy_many(dsts: _Tensors, srcs: _Tensors, label: str) -> None:
    _native.Plan(label, dsts, srcs).run(label, None)


def _add_many(dsts: _Tensors, srcs: _Tensors, label: str, *alpha: Any) -> None:
    _native.Plan(label, dsts, srcs).run(label, *alpha)


_PAIRS = "Tensor(a!)[] dsts, Tensor[] srcs, str label"
_copy = define(f"copy_many_({_PAIRS}) -> ()", _copy_many, lambda *_: None)
_add = define(
    f"add_many_({_PAIRS}, Scalar alpha, Tensor? factor) -> ()", _add_many, lambda *_: None
)
_torch_private.export_pair_by_pair(torch.ops.scatterops.add_many_.default)


def _by_reference(alpha: _arguments.Alpha | None, dsts: _Tensors, srcs: _Tensors) -> None:
    if alpha is None:
        reference.copy_many_(dsts, srcs)
    else:
        reference.add_many_(dsts, srcs, alpha=alpha[0] if alpha[1] is None else alpha[1])


def _listed(name: str, argument: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable):
        kind = type(tensors).__name__
        raise TypeError(f"{name}: {argument} is {kind}, but needs to be a list of tensors")
    return list(tensors)


def _plainly_match(dst: Tensor, src: Tensor, device: torch.device | None) -> bool:
    """Sure to pass `_check_pair`, which takes several times as long."""
    return (
        isinstance(dst, Tensor)
        and isinstance(src, Tensor)
        and dst.layout is src.layout is torch.strided
        and not (dst.is_nested or src.is_nested or src.is_quantized)
        and dst.dtype is src.dtype
        and dst.shape == src.shape
        and dst.device == src.device == device
    )


def _check_pair(name: str, dst: Tensor, src: Tensor, device: torch.device | None) -> None:
    _arguments.tensor(
        name, "the source", src, _arguments.tensor(name, "the target", dst, device).device
    )
    if dst.shape != src.shape:
        need = f"that of the target, {list(dst.shape)}"
        raise _arguments.wrong_shape(name, "the source", src, need)
    if not _arguments.takes(dst.dtype, src.dtype):
        raise TypeError(
            f"{name}: the source is {src.dtype}, but needs the dtype of the target, {dst.dtype}"
        )


class _Pairs:
    """Pairs that match, all on one device."""

    def __init__(self, name: str, dsts: Iterable[Tensor], srcs: Iterable[Tensor]) -> None:
        self.dsts, self.srcs = _listed(name, "dsts", dsts), _listed(name, "srcs", srcs)
        if len(self.dsts) != len(self.srcs):
            raise ValueError(
                f"{name}: srcs has {len(self.srcs)} tensors, but needs {len(self.dsts)}"
            )
        device = None
        for at, (dst, src) in enumerate(zip(self.dsts, self.srcs, strict=True)):
            if not _plainly_match(dst, src, device):
                _check_pair(f"{name}: pair {at}", dst, src, device)
                device = dst.device
        self.tracked = [at for at, dst in enumerate(self.dsts) if dst.requires_grad]
        floats = [dst.is_floating_point() for dst in self.dsts]
        self.strictest = 0 if all(floats) else floats.index(False)  # the pair that limits alpha

    def have_memory(self) -> bool:
        return not _torch_private.is_watched() and all(map(is_plain, self.dsts + self.srcs))

    def alpha(self, name: str, value: object) -> _arguments.Alpha:
        if not self.dsts:
            return 1, None
        alpha, factor = _arguments.alpha(
            f"{name}: pair {self.strictest}", value, self.srcs[self.strictest]
        )
        if factor is None or not isinstance(value, Tensor):
            return alpha, None
        return alpha, value.detach() if value.is_cpu else value.detach().double()

    def run(
        self, name: str, alpha: _arguments.Alpha | None, plan: _native.Plan | None = None
    ) -> None:
        """Copies, or with an `alpha` adds."""
        if not self.dsts:
            return
        for at in self.tracked if torch.is_grad_enabled() else ():
            if self.dsts[at].requires_grad:
                raise RuntimeError(
                    f"{name}: pair {at}: the target requires a gradient, so it can be changed only "
                    "under torch.no_grad()"
                )
        if plan is None and self.have_memory():
            plan = _native.Plan(name, self.dsts, self.srcs)
        if plan is not None and not _torch_private.is_watched():
            run = partial(plan.run, name, *alpha or (None,))
            if _checking.ENABLED:
                _checking.run_many(name, run, partial(_by_reference, alpha), plan.dsts, plan.srcs)
            else:
                run()
        elif _torch_private.in_transform() or _torch_private.in_forward_mode():
            _by_reference(alpha, self.dsts, self.srcs)
        else:
            (_copy if alpha is None else _add)(self.dsts, self.srcs, name, *alpha or ())


def copy_many_(dsts: Iterable[Tensor], srcs: Iterable[Tensor]) -> None:
    """Copies each source to its target, in a few launches for thousands of pairs."""
    _Pairs("copy_many_", dsts, srcs).run("copy_many_", None)


def add_many_(dsts: Iterable[Tensor], srcs: Iterable[Tensor], *, alpha: float | Tensor = 1) -> None:
    """Adds `alpha` times each source to its target. Targets that overlap get theirs in order."""
    pairs = _Pairs("add_many_", dsts, srcs)
    pairs.run("add_many_", pairs.alpha("add_many_", alpha))


class TensorPairs:
    """Targets and their sources, checked once. It is bound to their memory, and keeps that."""

    __module__ = "scatterops"  # the name that pickles store

    def __init__(self, dsts: Iterable[Tensor], srcs: Iterable[Tensor]) -> None:
        self._pairs = pairs = _Pairs("TensorPairs", dsts, srcs)
        self._plan = None
        if pairs.have_memory():
            # An alias keeps the memory if its tensor is given another.
            bound = [[one.detach() for one in side] for side in (pairs.dsts, pairs.srcs)]
            self._plan = _native.Plan("TensorPairs", *bound)

    def copy_(self) -> None:
        """As `copy_many_`."""
        self._pairs.run("TensorPairs.copy_", None, self._plan)

    def add_(self, alpha: float | Tensor = 1) -> None:
        """As `add_many_`."""
        name = "TensorPairs.add_"
        self._pairs.run(name, self._pairs.alpha(name, alpha), self._plan)

    def __len__(self) -> int:
        return len(self._pairs.dsts)

    def __repr__(self) -> str:
        return f"TensorPairs({len(self)} pairs)"

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorPairs, (self._pairs.dsts, self._pairs.srcs)


torch.serialization.add_safe_globals([TensorPairs])
