"""`Exchange`: an index into rows that are split among the ranks of a process group."""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from scatterops import Groups, gather, scatter
from scatterops._ops.bags.distinct import DistinctIds
from scatterops._ops.scatter import other_types
from scatterops._ops.scatter.operators import REDUCTIONS
from scatterops._runtime import checks, shards
from scatterops._runtime.autograd import dense
from scatterops._runtime.ffi import NO_FAULTS
from scatterops._runtime.portable import is_portable
from scatterops._runtime.torch_private import never_compiled

__all__ = ["Exchange"]

_BAD_INPUT = (IndexError, TypeError, ValueError)


class Exchange:
    """The rows that `index` names, among rows of which rank r owns the next `sizes[r]`.

    `index` has any shape, and holds global row numbers, or -1. Each distinct row travels once.
    Every rank of `group` must make each call, and each backward pass through it, in the same order.
    Bad input on one rank raises on all of them.
    """

    index: Tensor
    """The entries of the given index, renumbered among the distinct rows that they name."""
    size: int
    """The number of those rows. They are in rising order."""
    counts: list[int]
    """How many of them each rank owns."""

    @never_compiled  # type: ignore[untyped-decorator]
    def __init__(
        self, index: Tensor, sizes: Sequence[int], group: "dist.ProcessGroup | None" = None
    ) -> None:
        name = "Exchange"
        if is_portable():
            raise RuntimeError(f"{name}: it has no portable form")
        if not isinstance(index, Tensor):  # there is no device on which to tell the others
            checks.tensor(name, "index", index)
        self._group, self._device = group, index.device
        self._rank, self._ranks = dist.get_rank(group), dist.get_world_size(group)
        if self._rank < 0:
            raise ValueError(f"{name}: this process is not in group, but needs to be")

        try:
            self._sizes = _checked_sizes(sizes, self._ranks)
            starts = [0, *itertools.accumulate(self._sizes)]
            ids = _checked_ids(index, starts[-1])
        except _BAD_INPUT as error:
            self._agree(name, error)  # which raises
        distinct = DistinctIds(NO_FAULTS, ids, starts[-1])
        self.index, self.size = distinct.numbers().to(ids.dtype).view(index.shape), distinct.count()
        rows = distinct.indices(self.size)[0]
        counts = torch.searchsorted(rows, rows.new_tensor(starts)).diff()
        # `_wanted[r]` is how many of this rank's rows rank r names, and `_served` lists them all.
        self.counts, self._wanted = self._agree(name, f"sizes {self._sizes}", counts)
        self._served = _AllToAll.apply(rows, self.counts, self._wanted, group) - starts[self._rank]
        self._served_groups: Groups | None = None

    @never_compiled  # type: ignore[untyped-decorator]
    def fetch(self, shard: Tensor, *, sparse_grad: bool = False) -> Tensor:
        """The `size` rows, from their owners. `shard` is the rows that this rank owns, or a
        `DTensor` of all rows that is split as `sizes` says. `sparse_grad` is as for `gather`."""
        name = "Exchange.fetch"

        def check() -> Tensor:
            is_sparse = checks.flag(name, "sparse_grad", sparse_grad)
            if shards.is_distributed(shard):
                _check_placement(name, shard, self._rank)
            own = (shards.local_for_sparse_gradient if is_sparse else shards.local)(shard)
            self._check_rows(name, "shard", own, self._sizes[self._rank], "sizes[rank]")
            if is_sparse and own.requires_grad:
                checks.float_type(name, "shard", own, " for sparse_grad")
            return own  # type: ignore[no-any-return]

        own = self._agreed_rows(name, check)
        # A dense gradient is reproducible only by a `Groups`, whose cost follows the shard's size.
        needs_groups = not sparse_grad and own.requires_grad and torch.is_grad_enabled()
        rows = gather(
            own, self._groups() if needs_groups else self._served, sparse_grad=sparse_grad
        )
        return _AllToAll.apply(rows, self._wanted, self.counts, self._group)  # type: ignore[no-any-return]

    @never_compiled  # type: ignore[untyped-decorator]
    def send(self, rows: Tensor, reduce: str = "sum") -> Tensor:
        """The reverse of `fetch`: sends the `size` rows to their owners, and returns this rank's
        shard of the result. That is a `scatter` of all ranks' rows, in the order of the ranks."""
        name = "Exchange.send"

        def check() -> Tensor:
            self._check_rows(name, "rows", rows, self.size, "size")
            checks.choice(name, "reduce", reduce, REDUCTIONS)
            other_types.check(name, "rows", rows, reduce)
            return rows

        self._agreed_rows(name, check, f", to reduce by {reduce!r}")
        arrived = _AllToAll.apply(rows, self.counts, self._wanted, self._group)
        return scatter(arrived, self._groups(), reduce=reduce)

    def __repr__(self) -> str:
        return f"Exchange(length={self.index.numel()}, size={self.size}, counts={self.counts})"

    def _groups(self) -> Groups:
        if self._served_groups is None:
            self._served_groups = Groups(self._served, self._sizes[self._rank])
        return self._served_groups

    # ---- Checks that all ranks share ----

    def _check_rows(self, name: str, argument: str, rows: Tensor, count: int, source: str) -> None:
        if checks.tensor(name, argument, rows, self._device).shape[:1] != (count,):
            raise checks.wrong_shape(name, argument, rows, f"{count} rows, as {source} says")

    def _agreed_rows(self, name: str, check: Callable[[], Tensor], options: str = "") -> Tensor:
        """The result of `check`, if that raises on no rank, and gives the same kind of row."""
        try:
            rows = check()
        except _BAD_INPUT as error:
            self._agree(name, error)  # which raises
        gradient = "with" if rows.requires_grad and torch.is_grad_enabled() else "without"
        kind = f"rows of {rows.dtype} {list(rows.shape[1:])} {gradient} a gradient"
        self._agree(name, f"{kind} in {name}{options}")
        return rows

    def _agree(
        self, name: str, claim: str | Exception, counts: Tensor | None = None
    ) -> tuple[list[int], list[int]]:
        """Raises on every rank, unless all make the same claim and none has an error instead. One
        message carries a hash of it, and `counts[r]` to rank r. Returns the counts that this rank
        sent, and those that it received."""
        is_error = isinstance(claim, Exception)
        digest = hashlib.blake2b(str(claim).encode(), digest_size=7).digest()
        code = -1 if is_error else int.from_bytes(digest, "little")
        messages = torch.full((2, self._ranks, 2), code, dtype=torch.int64, device=self._device)
        if counts is not None:
            messages[0, :, 1] = counts
        dist.all_to_all_single(messages[1], messages[0], group=self._group)
        sent, received = messages.tolist()
        if is_error or any(other != code for other, _ in received):
            raise self._disagreement(name, claim)
        return [count for _, count in sent], [count for _, count in received]

    def _disagreement(self, name: str, claim: str | Exception) -> Exception:
        claims: list[Any] = [None] * self._ranks
        with torch.cuda.device(self._device.index if self._device.type == "cuda" else -1):
            dist.all_gather_object(claims, claim, self._group)
        for rank, other in enumerate(claims):
            if isinstance(other, Exception):
                return type(other)(f"{other} (on rank {rank})")
        rank = next(rank for rank, other in enumerate(claims) if other != claims[0])
        return ValueError(
            f"{name}: rank 0 has {claims[0]}, but rank {rank} has {claims[rank]}; all need the same"
        )


def _checked_sizes(sizes: Any, ranks: int) -> list[int]:
    given = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    if not isinstance(given, Sequence):
        raise TypeError(f"Exchange: sizes is {sizes!r}, but needs to be a list of integers")
    if len(given) != ranks:
        raise ValueError(f"Exchange: sizes is {given}, but needs one for each of {ranks} ranks")
    checked = [checks.count("Exchange", "a size", one) for one in given]
    checks.count("Exchange", "the sum of sizes", sum(checked))
    return checked


def _checked_ids(index: Tensor, size: int) -> Tensor:
    """Waits for the device, as a fault that is recorded for later would reach only this rank."""
    ids = checks.ids("Exchange", "index", index, any_shape=True)
    low, high = torch.stack(ids.aminmax()).tolist() if len(ids) else (-1, -1)
    if low < -1 or high >= size:
        value = low if low < -1 else high
        raise IndexError(
            f"Exchange: index holds {value} at position {int((ids == value).nonzero()[0])}, out of "
            f"range for size {size}; values must be -1 or from 0 to size - 1"
        )
    return ids


def _check_placement(name: str, shard: Any, rank: int) -> None:
    placements = shard.placements
    if len(placements) != 1 or not placements[0].is_shard(0):
        raise ValueError(f"{name}: shard is placed as {placements}, but needs (Shard(0),)")
    if shard.device_mesh.get_local_rank() != rank:
        raise ValueError(f"{name}: the mesh of shard needs the ranks of group, in the same order")


class _AllToAll(torch.autograd.Function):
    """Sends `sent[r]` consecutive rows to rank r, and receives `received[r]` from it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.reverse = received, sent, group
        out = rows.new_empty(sum(received), *rows.shape[1:])
        given = rows.resolve_conj().resolve_neg().contiguous()
        dist.all_to_all_single(_as_bytes(out), _as_bytes(given), received, sent, group)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(dense(grad), *ctx.reverse), None, None, None


def _as_bytes(rows: Tensor) -> Tensor:
    """A view of contiguous rows. Each back end lacks some dtypes."""
    flat = rows.detach().as_strided((rows.numel(),), (1,)).view(torch.uint8)
    return flat.view(len(rows), rows.shape[1:].numel() * rows.itemsize)
