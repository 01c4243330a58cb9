"""Long lives: many threads, many calls, failures, and a GPU that is shared."""

import gc
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from threading import Barrier

import cffi
import pytest
import torch
from torch.testing import assert_close

import scatterops
from bags import OPTIMIZERS
from cases import Case, assert_same, deterministic_algorithms
from clouds import GRID
from models import MODELS, each_model, everything, inputs, with_gradient
from scatterops import reference

THREADS, STREAMS, CALLS, RUNS = 8, 24, 100_000, 100
FILLS_CACHES = 300  # rounds; the caches by shape have 256 entries


def test_threads_on_their_own_streams(device):
    on_cuda, start = device.type == "cuda", Barrier(THREADS)
    given = [inputs(device, 300 + at * (9000 if on_cuda else 300), 70) for at in range(THREADS)]

    def run_all(ops, arguments):
        return [with_gradient(partial(model, ops), *arguments) for model in MODELS.values()]

    def work(arguments):
        with torch.cuda.stream(torch.cuda.Stream()) if on_cuda else nullcontext():
            start.wait()
            return [[part.cpu() for part in pair] for pair in run_all(scatterops, arguments)]

    wanted = [run_all(reference, arguments) for arguments in given]
    if on_cuda:
        torch.cuda.synchronize()
    with ThreadPoolExecutor(THREADS) as pool:
        assert_close(list(pool.map(work, given)), wanted, check_device=False)


def calls_by_ids(ops, src, ids, size):
    """One of each family that takes ids."""
    table = src[:size].clone()
    return [
        lambda: ops.gather(table, ids),
        lambda: ops.scatter(src, ids, 0, size),
        lambda: ops.scatter_max(src, ids, 0, size),
        lambda: ops.scatter_(table.clone(), src, ids, alpha=2),
        lambda: ops.Groups(ids, size).counts,
        lambda: ops.group_rank(ids, size),
        lambda: ops.to_padded(src, ids, size, 2),
        lambda: ops.gather_nd(table, ids[:, None]),
        lambda: ops.scatter_nd(table, ids[:, None], src),
        lambda: ops.bincount(ids, size),
        lambda: ops.gather_scatter(table, ops.Edges(ids, ids, size)),
        lambda: ops.scatter_softmax(src, ids, 0, size),
        lambda: with_gradient(partial(ops.scatter, reduce="mean"), src, ids, 0, size),
        lambda: with_gradient(ops.embedding_bag, table, ids[:, None]),
        lambda: with_gradient(messages, table, ops, ops.Edges(ids.flip(0), ids, size), src),
        lambda: with_gradient(attend, table[:, None], ops, ops.Edges(ids.flip(0), ids, size)),
    ]


def messages(x, ops, edges, bias):
    return ops.edge_dot(x, ops.gather_scatter(x, edges, bias=bias, activation="relu"), edges)


def attend(x, ops, edges):
    x = ops.gat_attention(x, x[..., 0], x[..., 1], edges)
    return ops.dot_attention(x, x, ops.gatv2_attention(x, x, x[0], edges), edges)


def sparse_step(make_optimizer, table, ids):
    table = table.clone().requires_grad_()
    scatterops.embedding_bag(table, ids[:, None], sparse_grad=True).sin().sum().backward()
    make_optimizer([table], lr=1).step()
    return table.detach()


def calls_of_all_families(src, ids, size):
    ops, cell = scatterops, 4 * torch.eye(3, device=src.device)
    return [
        *calls_by_ids(ops, src, ids, size),
        lambda: ops.Groups.from_keys(ids, size).index,
        lambda: tuple(ops.voxelize(src, GRID, 2, size)),
        lambda: ops.histogram(src, size),
        lambda: (ops.add_many_([total := src.clone()], [src]), total)[1],
        lambda: ops.Edges.from_sorted(*ops.knn_search(src, 2, src[:size])[:2], len(src)).src.order,
        lambda: tuple(ops.radius_search(src, len(src) ** -0.4, src[:size], cell=cell)),
        lambda: ops.farthest_points(src, 3),
        *[partial(sparse_step, make, src[:size], ids) for make in OPTIMIZERS.values()],
    ]


def test_many_streams_at_once(cuda):
    """A stream's ids arrive late, so a kernel that went to another stream would read zeros."""
    given = [inputs(cuda, 20_000 + 7000 * at, 3000) for at in range(STREAMS)]
    families = zip(*[calls_of_all_families(*one) for one in given], strict=True)
    wanted = [[call() for call in calls] for calls in families]
    late = [torch.zeros_like(ids) for _, ids, _ in given]
    streams, busy = [torch.cuda.Stream() for _ in given], torch.ones(4096, 4096, device=cuda)
    for family, results in enumerate(wanted):
        torch.cuda.synchronize()
        got = []
        for (src, ids, size), late_ids, stream in zip(given, late, streams, strict=True):
            with torch.cuda.stream(stream):
                busy @ busy
                call = calls_of_all_families(src.clone(), late_ids.copy_(ids), size)[family]
                got.append(call())
                late_ids.zero_()
        torch.cuda.synchronize()
        assert_close(got, results)


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def memory_in_use(device):
    """Bytes from malloc, Python's own blocks, and PyTorch's bytes on the GPU."""
    ffi = cffi.FFI()
    ffi.cdef("typedef struct { size_t a[4], mapped, b[2], used, c[2]; } info; info mallinfo2();")
    mallinfo = ffi.dlopen(None).mallinfo2

    def measure():
        gc.collect()
        info, on_gpu = mallinfo(), torch.cuda.memory_allocated() if device.type == "cuda" else 0
        return torch.tensor([info.mapped + info.used, sys.getallocatedblocks(), on_gpu])

    return measure


def growth_of_memory(device):
    """How much each of `memory_in_use` grows with one round of calls. Each round has a length of
    its own, as mini-batches do, so a cache without a limit would grow too."""
    torch.set_num_threads(1)
    rounds = CALLS // len(calls_of_all_families(*inputs(device))) // 2 + 1
    lengths, measure = (
        (torch.randperm(FILLS_CACHES + 2 * rounds) + 64).tolist(),
        memory_in_use(device),
    )

    def run(rounds):
        for length in [lengths.pop() for _ in range(rounds)]:
            src, ids, size = inputs(device, length, 5 + length % 59)
            for call in calls_of_all_families(src, ids, size):
                call()
            with suppress(IndexError):
                scatterops.scatter(src, ids + size, 0, size)
                scatterops.check()

    # A leak grows in both runs, and a library's buffer only once.
    used = torch.stack([(run(count), measure())[1] for count in (FILLS_CACHES, rounds, rounds)])
    return (used.diff(dim=0).amin(0) / rounds).tolist()


@pytest.mark.slow(150)
def test_calls_leak_nothing(device):
    """A leak of the smallest block in any one of the calls would be over twice these limits.

    The heap is measured for a whole process, so the calls get one that no other test has used.
    """
    malloc_bytes, python_blocks, gpu_bytes = in_a_new_process(growth_of_memory, device)
    assert malloc_bytes <= 8
    assert python_blocks <= 0.25
    assert gpu_bytes <= 0


def test_the_next_call_works_after_a_bad_index(device):
    src, ids, size = inputs(device, 300, 70)
    bad = ids.index_fill(0, ids.new_tensor([7]), size)
    for failing, call, wanted in zip(
        calls_by_ids(scatterops, src, bad, size),
        calls_by_ids(scatterops, src, ids, size),
        calls_by_ids(reference, src, ids, size),
        strict=True,
    ):
        with pytest.raises(IndexError, match=str(size)):
            (failing(), scatterops.check())
        assert_close(call(), wanted())


def test_the_next_call_works_after_too_large_a_result(device):
    src, ids, size = inputs(device)
    with pytest.raises(RuntimeError, match=r"out of memory|can't allocate"):
        scatterops.scatter(src, ids, 0, 2**55)
    assert_close(scatterops.scatter(src, ids, 0, size), reference.scatter(src, ids, 0, size))


def count_failures_to_allocate(cuda):
    """The allowance grows until a call succeeds, so each of its large allocations fails in turn."""
    torch.manual_seed(0)
    given, failures = inputs(cuda, 1 << 21, 1 << 19), 0
    total = torch.cuda.get_device_properties(cuda).total_memory
    for call in calls_of_all_families(*given):
        wanted = call()
        torch.cuda.empty_cache()
        for allowance in range(torch.cuda.memory_reserved(), total, 8 << 20):
            torch.cuda.set_per_process_memory_fraction(allowance / total)
            try:
                got = call()
                break
            except torch.OutOfMemoryError:
                failures += 1
            finally:
                torch.cuda.set_per_process_memory_fraction(1.0)
        assert_close(got, wanted)
    return failures


@pytest.mark.slow
def test_the_next_call_works_wherever_memory_runs_out(cuda):
    """Other tests may leave free blocks in PyTorch's cache, with which no call would fail."""
    assert in_a_new_process(count_failures_to_allocate, cuda) > 20


def assert_repeats_beside_other_work(function):
    """The other work takes a varying share of the processors, which reorders the blocks."""
    other, matrix = torch.cuda.Stream(), torch.randn(2048, 2048, device="cuda")
    first, differing = function(), 0
    for run in range(RUNS):
        with torch.cuda.stream(other):
            for _ in range(3):
                matrix[: 128 << run % 5] @ matrix
        differing += sum((a != b).sum() for a, b in zip(first, function(), strict=True))
    torch.cuda.synchronize()
    assert_same(function(), first)
    assert differing == 0


@each_model
def test_deterministic_algorithms_repeat(model, cuda):
    case = Case("", 200_000, 5000, spread="hot")
    given = torch.randn(case.length, 3, device=cuda), case.ids(cuda), case.size
    with deterministic_algorithms():
        assert_repeats_beside_other_work(partial(with_gradient, partial(model, scatterops), *given))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("length", "width"), [(5000, 16), (300_000, 1), (100_000, 64)])
def test_every_width_repeats(length, width, dtype, cuda):
    src = torch.randn(length, width, device=cuda).to(dtype)
    ids = Case("", length, 900, spread="hot").ids(cuda)
    with deterministic_algorithms():
        assert_repeats_beside_other_work(partial(everything, src, ids, 900))
