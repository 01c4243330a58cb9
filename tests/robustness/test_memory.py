"""A call's GPU memory, beyond its inputs and its result, stays within the documented bound."""

from functools import partial

import pytest
import torch

from benchmarks.rows import extra_bytes, memory_limit
from clouds import HUGE, Cloud
from scatterops import (
    Groups,
    embedding_bag,
    farthest_points,
    from_padded,
    gather_nd,
    group_rank,
    histogram,
    knn_search,
    optim,
    radius_search,
    scatter,
    scatter_,
    scatter_nd,
    to_padded,
    voxelize,
)

LENGTH = 1 << 22  # long enough that the allocator's rounding does not count


@pytest.mark.parametrize("size", [50, 2000, LENGTH // 8, 4 * LENGTH])
@pytest.mark.parametrize("width", [1, 2, 4, 16])
def test_scatter(size, width, cuda):
    ids = torch.randint(size, (LENGTH,), device=cuda)
    for dtype in (torch.float32, torch.float16):
        src = torch.ones(LENGTH, width, dtype=dtype, device=cuda)
        for reduce in ("sum", "mean", "max", "assign"):
            for deterministic in (False, True):
                call = partial(scatter, src, ids, 0, size, reduce, deterministic=deterministic)
                widened = size * width * 4 if dtype == torch.float16 and not deterministic else 0
                assert extra_bytes(call) <= memory_limit(LENGTH, size, src) + widened


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_in_place_memory_does_not_grow_with_the_target(reduce, cuda):
    table, ids = torch.zeros(2**22, 16, device=cuda), torch.randint(2**22, (4096,), device=cuda)
    src = torch.ones(4096, 16, device=cuda)
    call = partial(scatter_, table, src, ids, reduce=reduce)
    assert extra_bytes(call) <= memory_limit(len(ids), 0, src)


@pytest.mark.parametrize("size", [50, 2000, LENGTH, 2**62, None])
def test_rank_memory_does_not_grow_with_the_ids(size, cuda):
    ids = torch.randint(size or 2**62, (LENGTH,), device=cuda)
    assert extra_bytes(partial(group_rank, ids, size)) <= memory_limit(LENGTH, 0, ids[:0])


@pytest.mark.parametrize("length", [400_000, LENGTH])
@pytest.mark.parametrize("spread", ["normal", "one voxel"])
def test_voxel_memory_grows_with_neither_grid_nor_caps(length, spread, cuda):
    points = Cloud("", length, 0, 0, spread=spread).points(cuda)
    for reduce in (None, "mean"):
        call = partial(voxelize, points, HUGE, 2, 2**31 - 1, reduce=reduce)
        assert extra_bytes(call) <= 64 * length
    keys = points[:, :3].mul(1000).int()
    assert extra_bytes(partial(Groups.from_keys, keys)) <= 64 * length


@pytest.mark.parametrize("length", [400_000, LENGTH])
def test_padding(length, cuda):
    src, ids = torch.ones(length, device=cuda), torch.randint(5000, (length,), device=cuda)
    limit = memory_limit(length, 5000, src)
    assert extra_bytes(partial(to_padded, src, ids, 5000, 8)) <= limit
    assert extra_bytes(partial(from_padded, torch.ones(5000, 8, device=cuda), ids)) <= limit


@pytest.mark.parametrize("width", [1, 3])
def test_tuples_and_histograms(width, cuda):
    data, updates = (
        torch.zeros(4096, 4096, width, device=cuda),
        torch.rand(LENGTH, width, device=cuda),
    )
    tuples, limit = torch.randint(4096, (LENGTH, 2), device=cuda), memory_limit(LENGTH, 0, updates)
    assert extra_bytes(partial(gather_nd, data, tuples)) <= limit
    for reduction in ("none", "add", "max"):
        assert extra_bytes(partial(scatter_nd, data, tuples, updates, reduction)) <= limit
    assert extra_bytes(partial(histogram, updates.t(), 1000)) <= 4096
    weighted = partial(histogram, updates, 1000, weight=updates, deterministic=True)
    assert extra_bytes(weighted) <= memory_limit(updates.numel(), 1000, updates)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_searches(dtype, cuda):
    points, cell = torch.rand(1 << 20, 3, dtype=dtype, device=cuda), torch.eye(3, device=cuda)
    features, batch = points.repeat(1, 20), torch.arange(len(points), device=cuda) // 64
    for call in (
        partial(radius_search, points, 0.01, cell=cell),
        partial(knn_search, points, 4),
        partial(knn_search, features, 4, batch=batch),
        partial(farthest_points, points, 4),
    ):
        assert extra_bytes(call) <= 128 * len(points)


@pytest.mark.parametrize("rows", [50, 2**22])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_a_sparse_step(rows, reduce, cuda):
    """Few rows make a small gradient, which hides nothing."""
    table = torch.zeros(rows, 16, device=cuda, requires_grad=True)
    ids, offsets = (
        torch.randint(rows, (LENGTH,), device=cuda),
        torch.arange(0, LENGTH, 64, device=cuda),
    )
    optimizer, grad = optim.Adagrad([table]), torch.ones(len(offsets) - 1, 16, device=cuda)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    embedding_bag(table, ids, offsets, reduce, sparse_grad=True).backward(grad)
    optimizer.step()
    results = table.grad.values().nbytes + grad.nbytes
    assert torch.cuda.max_memory_allocated() - before - results <= 48 * LENGTH
