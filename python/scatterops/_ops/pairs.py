"""Copies and sums of many pairs of tensors: `copy_many_`, `add_many_` and `TensorPairs`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from scatterops import reference
from scatterops._capi import ffi, lib
from scatterops._debug import check
from scatterops._ops import unscriptable, without_tracer_warnings
from scatterops._portable import pairs as portable_form
from scatterops._runtime import checks, structs, tensor_lists, torch_private
from scatterops._runtime.dispatch import needs_dispatcher, operator
from scatterops._runtime.ffi import call
from scatterops._runtime.structs import C_TYPES
from scatterops._runtime.torch_private import is_fake, share_storage

_Tensors = Sequence[Tensor]

# ---- Public functions ----


@unscriptable
def copy_many_(dsts: Iterable[Tensor], srcs: Iterable[Tensor]) -> None:
    """Copies each source to its target, in a few launches for thousands of pairs."""
    pairs = _Pairs("copy_many_", dsts, srcs)
    pairs.run("copy_many_", None, pairs.plan_as_read("copy_many_"))


@unscriptable
def add_many_(dsts: Iterable[Tensor], srcs: Iterable[Tensor], *, alpha: float | Tensor = 1) -> None:
    """Adds `alpha` times each source to its target. Targets that overlap get theirs in order."""
    pairs = _Pairs("add_many_", dsts, srcs)
    pairs.run("add_many_", pairs.alpha("add_many_", alpha), pairs.plan_as_read("add_many_"))


class TensorPairs:
    """Targets and their sources, checked once. It keeps their storages alive."""

    __module__ = "scatterops"  # the name that pickles store

    def __init__(self, dsts: Iterable[Tensor], srcs: Iterable[Tensor]) -> None:
        self._pairs = pairs = _Pairs("TensorPairs", dsts, srcs)
        self._plan: _Plan | None = None
        self._none_has_moved: Callable[[], bool] | None = None
        if not needs_dispatcher(*pairs.dsts, *pairs.srcs):
            # A detached alias keeps the storage, even if the tensor's `.data` is replaced.
            self._aliases = [one.detach() for one in (*pairs.dsts, *pairs.srcs)]
            self._make_plan()

    def _make_plan(self) -> None:
        self._plan = _Plan("TensorPairs", self._aliases[: len(self)], self._aliases[len(self) :])
        self._none_has_moved = torch_private.watch_storages(self._aliases)

    def _current_plan(self) -> "_Plan | None":
        """Checks and plans anew if a storage has moved, as in `resize_` or `share_memory_`."""
        if torch_private.is_traced() or self._none_has_moved is None:
            return None
        if self._plan is None or not self._none_has_moved():
            self._plan, count = None, len(self)
            # `resize_` changes the shape of a tensor, but not that of its alias.
            both = zip((*self._pairs.dsts, *self._pairs.srcs), self._aliases, strict=True)
            aliases = [
                (own if share_storage(own, alias) else alias).detach() for own, alias in both
            ]
            _check_pairs("TensorPairs", aliases[:count], aliases[count:])
            for at, alias in enumerate(aliases):
                _check_storage(f"TensorPairs: pair {at % count}", alias)
            self._aliases = aliases
            self._make_plan()
        return self._plan

    def copy_(self) -> None:
        """As `copy_many_`."""
        self._pairs.run("TensorPairs.copy_", None, self._current_plan())

    def add_(self, alpha: float | Tensor = 1) -> None:
        """As `add_many_`."""
        name = "TensorPairs.add_"
        self._pairs.run(name, self._pairs.alpha(name, alpha), self._current_plan())

    def __len__(self) -> int:
        return len(self._pairs.dsts)

    def __repr__(self) -> str:
        return f"TensorPairs({len(self)} pairs)"

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorPairs, (self._pairs.dsts, self._pairs.srcs)


# ---- Checks ----


def _listed(name: str, argument: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable):
        kind = type(tensors).__name__
        raise TypeError(f"{name}: {argument} is {kind}, but needs to be a list of tensors")
    return list(tensors)


def _obviously_match(dst: Tensor, src: Tensor, device: torch.device | None) -> bool:
    """A quick test that implies `_check_pair`, which takes several times as long."""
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
    checks.tensor(name, "the source", src, checks.tensor(name, "the target", dst, device).device)
    if dst.shape != src.shape:
        need = f"that of the target, {list(dst.shape)}"
        raise checks.wrong_shape(name, "the source", src, need)
    if not checks.output_accepts(dst.dtype, src.dtype):
        raise TypeError(
            f"{name}: the source is {src.dtype}, but needs the dtype of the target, {dst.dtype}"
        )


def _check_storage(name: str, tensor: Tensor) -> None:
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + reach + 1) * tensor.itemsize
    if tensor.numel() and (size := tensor.untyped_storage().nbytes()) < needed:
        raise ValueError(f"{name}: a storage has been resized to {size} bytes, but needs {needed}")


def _check_pairs(name: str, dsts: _Tensors, srcs: _Tensors) -> None:
    device = None
    for at, (dst, src) in enumerate(zip(dsts, srcs, strict=True)):
        if not _obviously_match(dst, src, device):
            _check_pair(f"{name}: pair {at}", dst, src, device)
            device = dst.device


class _Pairs:
    """Pairs that match, all on one device."""

    def __init__(self, name: str, dsts: Iterable[Tensor], srcs: Iterable[Tensor]) -> None:
        self.dsts, self.srcs = _listed(name, "dsts", dsts), _listed(name, "srcs", srcs)
        if len(self.dsts) != len(self.srcs):
            raise ValueError(
                f"{name}: srcs has {len(self.srcs)} tensors, but needs {len(self.dsts)}"
            )
        self._read = tensor_lists.read_pairs(self.dsts, self.srcs)
        if self._read is not None:
            first_integer = self._read.first_integer
        else:  # they are unusual, or wrong
            if torch.jit.is_tracing():  # type: ignore[attr-defined]
                without_tracer_warnings(_check_pairs, name, self.dsts, self.srcs)
            else:
                _check_pairs(name, self.dsts, self.srcs)
            first_integer = [*[dst.dtype in checks.ID_TYPES for dst in self.dsts], True].index(True)
        self.with_gradient = [at for at, dst in enumerate(self.dsts) if dst.requires_grad]
        # alpha is checked against the first pair of integers if there is one, as that is stricter.
        self.strictest = first_integer if first_integer < len(self.dsts) else 0

    def plan_as_read(self, name: str) -> "_Plan | None":
        """A plan from what C has read, if it did. The tensors must not have changed since."""
        return None if self._read is None else _Plan(name, self.dsts, self.srcs, self._read.structs)

    def alpha(self, name: str, value: object) -> checks.Alpha:
        if not self.dsts:
            return 1, None
        alpha, factor = checks.alpha(
            f"{name}: pair {self.strictest}", value, self.srcs[self.strictest]
        )
        if factor is None or not isinstance(value, Tensor):
            return alpha, None
        return alpha, value.detach() if value.is_cpu else value.detach().double()

    def run(self, name: str, alpha: checks.Alpha | None, plan: "_Plan | None" = None) -> None:
        """Copies, or with an `alpha` adds."""
        if not self.dsts:
            return
        for at in self.with_gradient if torch.is_grad_enabled() else ():
            if self.dsts[at].requires_grad:
                raise RuntimeError(
                    f"{name}: pair {at}: the target requires a gradient, so it can be changed only "
                    "under torch.no_grad()"
                )
        if plan is None and not needs_dispatcher(*self.dsts, *self.srcs):
            plan = _Plan(name, self.dsts, self.srcs)
        if plan is not None and not torch_private.is_traced():
            run = partial(plan.run, name, *alpha or (None,))
            if check.ENABLED:
                check.run_many(name, run, partial(_by_reference, alpha), plan.dsts, plan.srcs)
            else:
                run()
        elif torch_private.in_transform() or torch_private.in_forward_mode():
            _by_reference(alpha, self.dsts, self.srcs)
        elif alpha is None:
            _copy_op(self.dsts, self.srcs, name)
        else:
            _add_op(self.dsts, self.srcs, name, *alpha)


def _by_reference(alpha: checks.Alpha | None, dsts: _Tensors, srcs: _Tensors) -> None:
    if alpha is None:
        reference.copy_many_(dsts, srcs)
    else:
        reference.add_many_(dsts, srcs, alpha=alpha[0] if alpha[1] is None else alpha[1])


# ---- Operators ----


def _pair_fields(dst: Tensor, src: Tensor) -> tuple[Any, ...]:
    common = (dst.data_ptr(), src.data_ptr(), C_TYPES[dst.dtype], C_TYPES[src.dtype])
    if dst.is_contiguous() and src.is_contiguous():
        return *common, dst.numel()
    vectors = tuple(dst.shape), dst.stride(), src.stride()
    return *common, 0, dst.dim(), *(ffi.new("int64_t[]", vector) for vector in vectors)


class _Plan:
    """C's plan for pairs that match, and the memory that it refers to.

    A tensor that C cannot address goes through a copy in each run.
    """

    def __init__(self, label: str, dsts: _Tensors, srcs: _Tensors, pairs: Any = None) -> None:
        """`pairs` are the tensors' structs, if C has read them already."""
        self.dsts, self.srcs = dsts, srcs
        self._copies: list[tuple[Tensor, Tensor, int]] = []
        if pairs is None:
            _fields = self._stage_and_describe(label)
            pairs = ffi.new("scatterops_pair[]", _fields)
        plan = ffi.new("scatterops_plan **")
        self._workspace = call(lib.scatterops_plan_pairs, label, -1, plan, pairs, len(dsts))
        self._plan = plan[0]

    def _stage_and_describe(self, label: str) -> list[tuple[Any, ...]]:
        count, self._tensors = len(self.dsts), [*self.dsts, *self.srcs]
        staged = [
            at for at, tensor in enumerate(self._tensors) if not structs.is_addressable(tensor)
        ]
        by_storage = defaultdict(list)
        for at, tensor in enumerate(self._tensors if staged else ()):
            by_storage[tensor.untyped_storage().data_ptr()].append(at)
        for at in staged:
            self._check_apart(label, at, by_storage[self._tensors[at].untyped_storage().data_ptr()])
        self._copies = [
            (self._tensors[at], self._tensors[at].detach().clone(), at) for at in staged
        ]
        for _, copy, at in self._copies:
            self._tensors[at] = copy
        return list(map(_pair_fields, self._tensors[:count], self._tensors[count:]))

    def _check_apart(self, label: str, at: int, in_same_storage: list[int]) -> None:
        """C sees only the copy of such a tensor, and so cannot find the original's overlaps."""
        count, tensor = len(self.dsts), self._tensors[at]
        for other_at in in_same_storage:
            other = None if other_at == at else self._tensors[other_at]
            if min(at, other_at) < count and structs.overlaps(tensor, other):
                raise ValueError(
                    f"{label}: pair {at % count} has a conjugate, negated or misaligned view that "
                    f"shares memory with pair {other_at % count}, but needs its own"
                )

    def run(self, label: str, alpha: float | None, factor: Tensor | None = None) -> None:
        """Copies, or with an `alpha` adds. A `factor` on the device is float64."""
        for original, copy, _ in self._copies:
            copy.copy_(original.detach())
        if alpha is None:
            call(lib.scatterops_copy_many, label, self.dsts[0].get_device(), self._plan)
        else:
            call(
                lib.scatterops_add_many,
                label,
                self.dsts[0].get_device(),
                self._plan,
                structs.scalar(alpha, factor),
            )
        for original, copy, at in self._copies:
            if at < len(self.dsts):
                original.detach().copy_(copy)
        torch_private.increment_versions(self.dsts)


_PAIRS = "Tensor(a!)[] dsts, Tensor[] srcs, str label"


@operator(f"copy_many_({_PAIRS}) -> ()", portable_form.copy_many)
def _copy_op(dsts: _Tensors, srcs: _Tensors, label: str) -> None:
    if not is_fake(dsts[0]):
        _Plan(label, dsts, srcs).run(label, None)


@operator(f"add_many_({_PAIRS}, Scalar alpha, Tensor? factor) -> ()", portable_form.add_many)
def _add_op(
    dsts: _Tensors, srcs: _Tensors, label: str, alpha: float, factor: Tensor | None
) -> None:
    if not is_fake(dsts[0]):
        _Plan(label, dsts, srcs).run(label, alpha, factor)


torch_private.export_pair_by_pair(torch.ops.scatterops.add_many_.default)
torch.serialization.add_safe_globals([TensorPairs])
