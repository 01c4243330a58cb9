"""`Exchange`. Each rank runs this file, whose checks compare its part with a one-process result.

All ranks draw the same random numbers, so each knows the inputs of the others.
"""

import sys
import weakref
from datetime import timedelta

import pytest
import torch
from torch import distributed
from torch.distributed import tensor
from torch.testing import assert_close

import scatterops
from bags import OPTIMIZERS, rows_and_values
from cases import OPAQUE, REDUCTIONS, assert_same, layouts
from examples.ranks import leave
from processes import each_group, run_ranks
from scatterops import Edges, embedding_bag, gather, gather_scatter, reference
from scatterops.distributed import Exchange

CHECKS = []


@each_group
def test_on_every_rank(device_type, backend, ranks, tmp_path, request):
    if device_type == "cuda":
        request.getfixturevalue("cuda")
    printed = run_ranks(ranks, tmp_path, __file__, device_type, backend)
    assert printed.count("passed ") == len(CHECKS)


class World:
    def __init__(self, device):
        self.device, self.rank = device, distributed.get_rank()
        self.ranks = distributed.get_world_size()
        self.is_last = self.rank == self.ranks - 1

    def splits(self, rows=24):
        """Even, uneven, and with ranks that own nothing."""
        others = self.ranks - 1
        return (
            [rows // self.ranks] * self.ranks,
            [rows - 5 * others, *[5] * others],
            [*[0] * others, rows],
        )

    def shard(self, whole, sizes):
        return whole.split(sizes)[self.rank]

    def ids(self, *shape, rows=24):
        return torch.randint(-1, rows, (self.ranks, *shape)).to(self.device)

    def values(self, *shape):
        return torch.randn(shape, dtype=torch.float64).to(self.device)

    def mesh(self):
        return tensor.DeviceMesh.from_group(distributed.group.WORLD, self.device.type)

    def distribute(self, whole):
        own = whole.chunk(self.ranks)[self.rank].clone()
        layout = {"shape": whole.shape, "stride": whole.stride()}
        return tensor.DTensor.from_local(own, self.mesh(), [tensor.Shard(0)], **layout)


@CHECKS.append
def each_distinct_row_travels_once(world):
    for sizes in world.splits():
        ids = world.ids(6, 5)[world.rank]
        for index in (ids, ids.int(), *layouts(ids)):
            exchange, distinct = Exchange(index, sizes), ids[ids >= 0].unique()
            owners = torch.arange(world.ranks).repeat_interleave(torch.tensor(sizes))[
                distinct.cpu()
            ]
            assert exchange.size == len(distinct)
            assert exchange.counts == owners.bincount(minlength=world.ranks).tolist()
            assert_same(
                exchange.index.long(), torch.searchsorted(distinct, ids).where(ids >= 0, -1)
            )


@CHECKS.append
def rows_of_any_type_and_layout(world):
    sizes, ids = world.splits()[1], world.ids(30)[world.rank]
    exchange = Exchange(ids, sizes)
    for dtype in (*OPAQUE, torch.bfloat16, torch.int64):
        for shape in ((24,), (24, 2, 3), (24, 0)):
            whole = (world.values(*shape) * 9).to(dtype)
            for shard in layouts(world.shard(whole, sizes)):
                got = gather(exchange.fetch(shard), exchange.index)
                assert_same(got, reference.gather(whole, ids))


@CHECKS.append
def global_rows_past_int32(world):
    size = 2**33
    shard = torch.full((1,), world.rank, device=world.device).expand(size)
    ids = torch.arange(world.ranks, device=world.device) * size + size - 1
    assert Exchange(ids, [size] * world.ranks).fetch(shard).tolist() == [*range(world.ranks)]


@CHECKS.append
def a_sharded_table(world):
    """In the second batch, rank 0 asks for nothing."""
    for sizes in world.splits():
        for sparse_grad in (False, True):
            for first_rank in (0, 1):
                whole, ids = world.values(24, 4).requires_grad_(), world.ids(7, 3)
                want = reference.embedding_bag(whole, ids.flatten(0, 1), reduce="mean")
                want = want.unflatten(0, ids.shape[:2])
                want[first_rank:].sin().sum().backward()
                length = 7 * (world.rank >= first_rank)
                shard = world.shard(whole.detach(), sizes).clone().requires_grad_()
                exchange = Exchange(ids[world.rank, :length], sizes)
                rows = exchange.fetch(shard, sparse_grad=sparse_grad)
                got = embedding_bag(rows, exchange.index, reduce="mean", sparse_grad=sparse_grad)
                got.sin().sum().backward()
                assert_close(got, want[world.rank, :length])
                assert_close(shard.grad.to_dense(), world.shard(whole.grad, sizes))
                if sparse_grad:
                    rows_and_values(shard.grad)


@CHECKS.append
def a_partitioned_graph_to_second_order(world):
    src, dst = torch.randint(24, (2, 90)).to(world.device)

    def derivatives(x, aggregate):
        out = aggregate(aggregate(x.requires_grad_()).tanh())
        (first,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
        return out, first, torch.autograd.grad(first.square().sum(), x)[0]

    for sizes in world.splits():
        whole, all_edges = world.values(24, 3), reference.Edges(src, dst, 24)
        want = derivatives(whole.clone(), lambda x: reference.gather_scatter(x, all_edges, "mean"))  # noqa: B023
        own = dst - sum(sizes[: world.rank])
        is_own = (own >= 0) & (own < sizes[world.rank])
        exchange = Exchange(src[is_own], sizes)
        edges = Edges(exchange.index, own[is_own], (exchange.size, sizes[world.rank]))
        got = derivatives(
            world.shard(whole, sizes).clone(),
            lambda x: gather_scatter(exchange.fetch(x), edges, "mean"),  # noqa: B023
        )
        assert_close(got, [world.shard(one, sizes) for one in want])


@CHECKS.append
def sending_is_a_scatter(world):
    for sizes in world.splits():
        for reduce in REDUCTIONS:
            ids = world.ids(15)
            named = [one[one >= 0].unique() for one in ids]
            rows = [world.values(len(one), 2).requires_grad_() for one in named]
            want = reference.scatter(torch.cat(rows), torch.cat(named), 0, 24, reduce)
            got = Exchange(ids[world.rank], sizes).send(rows[world.rank], reduce)
            assert_close(got, world.shard(want, sizes))
            assert_close(
                *(torch.autograd.grad(one.sin().sum(), rows[world.rank]) for one in (got, want))
            )


@CHECKS.append
def gradients_repeat_their_bits(world):
    shard = world.values(3000, 1).float().requires_grad_()
    exchange = Exchange(world.ids(9000, rows=3000)[world.rank], [3000] * world.ranks)
    for sparse_grad in (False, True):
        losses = [
            (exchange.fetch(shard, sparse_grad=sparse_grad) + world.rank).sin().sum() for _ in "ab"
        ]
        assert_same(*(torch.autograd.grad(loss, shard)[0].to_dense() for loss in losses))


@CHECKS.append
def a_dtensor_trains_as_the_whole_table_does(world):
    """Its 23 rows split unevenly. A step has two backward passes, each through two fetches."""
    for make in OPTIMIZERS.values():
        for sparse_grad in (True, False):
            whole = world.values(23, 4).requires_grad_()
            table = torch.nn.Parameter(world.distribute(whole.detach()))
            sizes = [len(part) for part in whole.chunk(world.ranks)]
            optimizers = make([whole], lr=0.1), make([table], lr=0.1)
            for step in range(6):
                ids = world.ids(2, 3, rows=23)
                embedding_bag(
                    whole, ids.flatten(0, 1), sparse_grad=sparse_grad
                ).sin().sum().backward()
                loss = 0
                for bag in ids[world.rank]:
                    exchange = Exchange(bag[None], len(table))
                    rows = exchange.fetch(table, sparse_grad=sparse_grad)
                    loss += embedding_bag(rows, exchange.index).sin().sum()
                loss.backward()
                for optimizer in optimizers * (step % 2):
                    optimizer.step()
                    optimizer.zero_grad()
            assert_close(table.to_local(), world.shard(whole, sizes))


@CHECKS.append
def a_dtensor_is_not_kept_alive(world):
    table = torch.nn.Parameter(world.distribute(world.values(24, 2)))
    exchange = Exchange(torch.arange(3, device=world.device), 24)
    sum(exchange.fetch(table, sparse_grad=one).sum() for one in (False, True)).backward()
    assert table.grad.to_local().sum() == 2 * 3 * 2 * world.ranks * (world.rank == 0)
    kept, table = weakref.ref(table), None
    assert kept() is None


@CHECKS.append
def a_subgroup_and_a_compiled_caller(world):
    members = [*range(world.ranks)][-2:]
    group, whole = distributed.new_group(members), world.values(2 * len(members))
    ids, sizes = torch.tensor([len(whole) - 1, 0], device=world.device), [2] * len(members)
    if world.rank not in members:
        with pytest.raises(ValueError, match="not in group"):
            Exchange(ids, sizes, group)
        return

    @torch.compile(backend="aot_eager")
    def look_up(shard):
        exchange = Exchange(ids, sizes, group)
        return gather(exchange.fetch(shard.sin()), exchange.index)

    assert_close(look_up(whole.chunk(len(members))[members.index(world.rank)]), whole.sin()[ids])


@CHECKS.append
def bad_input_on_one_rank_raises_on_all(world):
    """And the group goes on working."""
    sizes, ids = world.splits()[0], torch.arange(3, device=world.device)
    exchange, shard, rows = Exchange(ids, sizes), world.values(sizes[0], 2), world.values(3, 2)
    replicated = tensor.DTensor.from_local(shard, world.mesh(), [tensor.Replicate()])
    refusals = [
        (Exchange, (ids, sizes), (ids + 22, sizes), IndexError, "index holds 24 at position 2"),
        (Exchange, (ids, sizes), (ids - 2, sizes), IndexError, "index holds -2 at position 0"),
        (Exchange, (ids, sizes), (ids.float(), sizes), TypeError, "index is torch.float32"),
        (Exchange, (ids, sizes), (ids, [*sizes, 1]), ValueError, "needs one for each"),
        (Exchange, (ids, sizes), (ids, [-1, *sizes[1:]]), ValueError, "a size is -1"),
        (exchange.fetch, (shard,), (shard[1:],), ValueError, "shard has shape"),
        (exchange.fetch, (shard,), (None,), TypeError, "shard is NoneType"),
        (exchange.fetch, (shard,), (replicated,), ValueError, r"needs \(Shard\(0\),\)"),
        (exchange.send, (rows,), (rows[1:],), ValueError, "rows has shape"),
        (exchange.send, (rows,), (rows, "add"), ValueError, "reduce is 'add'"),
    ]
    for call, good, bad, error, message in refusals:
        with pytest.raises(error, match=rf"{message}.*\(on rank {world.ranks - 1}\)"):
            call(*(bad if world.is_last else good))
    disagreements = [
        (Exchange, (ids, sizes), (ids, [sizes[0] + 1, *sizes[1:]]), "sizes"),
        (exchange.fetch, (shard,), (shard.float(),), "float32"),
        (exchange.fetch, (shard,), (shard[:, :1],), r"\[1\]"),
        (exchange.fetch, (shard,), (shard.clone().requires_grad_(),), "with a gradient"),
        (exchange.send, (rows,), (rows, "max"), "'max'"),
        (Exchange.fetch, (exchange, shard), (Exchange(ids + 1, sizes), shard), "Exchange number"),
    ]
    for call, usual, other, message in disagreements * (world.ranks > 1):
        with pytest.raises(ValueError, match=f"but rank {world.ranks - 1} has .*{message}"):
            call(*(other if world.is_last else usual))
    assert_same(exchange.fetch(shard), shard[:3])
    huge = [*sizes[1:], 2**31]
    with pytest.raises(ValueError, match=r"size is 2147483648.*\(on rank"):
        Exchange(ids, huge).fetch(shard[:1].requires_grad_().expand(huge[world.rank], 2))


if __name__ == "__main__":
    distributed.init_process_group(sys.argv[2], timeout=timedelta(seconds=90))
    for check in CHECKS:
        torch.manual_seed(0)
        check(World(torch.device("cuda:0" if sys.argv[1] == "cuda" else "cpu")))
        scatterops.check()
        print("passed", check.__name__, flush=True)
    leave()
