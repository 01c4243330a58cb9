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
_numbers = itertools.count()


class Exchange:
    """The rows that `index` names, in a tensor whose rows are split among the ranks of `group`.

    Rank r owns `sizes[r]` consecutive rows, from `sum(sizes[:r])` on. One number instead stands for
    that many rows in all, split as a `DTensor` splits them. `index` has any shape, and holds global
    row numbers, or -1. Each distinct row travels once.

    Every rank must make each call, and each backward pass through it, in the same order. Bad input
    on one rank raises on all of them.
    """

    index: Tensor
    """For each entry of the given index, its row in the result of `fetch`; -1 stays -1."""
    size: int
    """The number of distinct rows that the index names."""
    counts: list[int]
    """How many of them each rank owns."""

    @never_compiled  # type: ignore[untyped-decorator]
    def __init__(
        self, index: Tensor, sizes: Sequence[int] | int, group: "dist.ProcessGroup | None" = None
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
        self.index, self.size = distinct.inverse().to(ids.dtype).view(index.shape), distinct.count()
        rows = distinct.indices(self.size)[0]
        counts = torch.searchsorted(rows, rows.new_tensor(starts)).diff()
        # `_send_counts[r]` is how many of this rank's rows rank r names. All ranks call this object
        # by the number that rank 0 gives it, so that they notice if they use different ones.
        self.counts, self._send_counts, self._number = self._agree(
            name, f"sizes {self._sizes}", counts, next(_numbers)
        )
        named = _AllToAll.apply(rows, self.counts, self._send_counts, group)
        self._rows_to_send = named - starts[self._rank]
        self._groups_to_send: Groups | None = None

    @never_compiled  # type: ignore[untyped-decorator]
    def fetch(self, shard: Tensor, *, sparse_grad: bool = False) -> Tensor:
        """The `size` rows, from their owners. `shard` is the rows that this rank owns, or a
        `DTensor` of all rows that is split as `sizes` says. `sparse_grad` is as for `gather`."""
        name = "Exchange.fetch"

        def needs_groups(own: Tensor) -> bool:
            """A reproducible dense gradient needs a `Groups`, whose cost follows the shard."""
            return not sparse_grad and own.requires_grad and torch.is_grad_enabled()

        def check() -> Tensor:
            is_sparse = checks.flag(name, "sparse_grad", sparse_grad)
            if shards.is_distributed(shard):
                _check_placement(name, shard, self._rank)
            own: Tensor = shards.local_with_gradient(shard)
            self._check_rows(name, "shard", own, self._sizes[self._rank], "sizes[rank]")
            if is_sparse and own.requires_grad:
                checks.float_type(name, "shard", own, " for sparse_grad")
            if needs_groups(own):
                self._groups()
            return own

        own = self._agreed_rows(name, check)
        index = self._groups() if needs_groups(own) else self._rows_to_send
        rows = gather(own, index, sparse_grad=sparse_grad)
        fetched: Tensor = _AllToAll.apply(rows, self._send_counts, self.counts, self._group)
        if own is not shard and fetched.grad_fn is not None:
            # The graph keeps it alive, for later calls to share.
            fetched.grad_fn.shard = own  # type: ignore[attr-defined]
        return fetched

    @never_compiled  # type: ignore[untyped-decorator]
    def send(self, rows: Tensor, reduce: str = "sum") -> Tensor:
        """The reverse of `fetch`: sends each of the `size` rows to its owner. That reduces what
        arrives, in the order of the ranks, and returns a result of `sizes[rank]` rows."""
        name = "Exchange.send"

        def check() -> Tensor:
            self._check_rows(name, "rows", rows, self.size, "size")
            checks.choice(name, "reduce", reduce, REDUCTIONS)
            other_types.check(name, "rows", rows, reduce)
            self._groups()  # which refuses a shard that is too large
            return rows

        self._agreed_rows(name, check, f", to reduce by {reduce!r}")
        arrived = _AllToAll.apply(rows, self.counts, self._send_counts, self._group)
        return scatter(arrived, self._groups(), reduce=reduce)

    def __repr__(self) -> str:
        return f"Exchange(length={self.index.numel()}, size={self.size}, counts={self.counts})"

    def _groups(self) -> Groups:
        if self._groups_to_send is None:
            self._groups_to_send = Groups(self._rows_to_send, self._sizes[self._rank])
        return self._groups_to_send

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
        self._agree(name, f"{kind} in {name}{options}, on Exchange number {self._number}")
        return rows

    def _agree(
        self, name: str, claim: str | Exception, counts: Tensor | None = None, number: int = 0
    ) -> tuple[list[int], list[int], int]:
        """Raises on every rank, unless all make the same claim and none has an error instead. One
        message carries a hash of it, `counts[r]` and `number` to rank r. Returns the counts that
        this rank sent, those that it received, and the number of rank 0."""
        is_error = isinstance(claim, Exception)
        digest = hashlib.blake2b(str(claim).encode(), digest_size=7).digest()
        code = -1 if is_error else int.from_bytes(digest, "little")
        messages = torch.tensor([[[code, 0, number]] * self._ranks] * 2, device=self._device)
        if counts is not None:
            messages[0, :, 1] = counts
        dist.all_to_all_single(messages[1], messages[0], group=self._group)
        sent, received = messages.tolist()
        if is_error or any(other[0] != code for other in received):
            raise self._disagreement(name, claim)
        return [one[1] for one in sent], [one[1] for one in received], received[0][2]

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
    if type(sizes) is int:
        part = -(-checks.count("Exchange", "sizes", sizes) // ranks)
        return [min(max(sizes - rank * part, 0), part) for rank in range(ranks)]
    given = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    if not isinstance(given, Sequence):
        raise TypeError(
            f"Exchange: sizes is {sizes!r}, but needs to be an integer or a list of them"
        )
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
        position = int(((ids < -1) | (ids.long() >= size)).nonzero()[0])
        raise IndexError(
            f"Exchange: index holds {int(ids[position])} at position {position}, out of "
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
