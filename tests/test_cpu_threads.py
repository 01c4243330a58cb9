"""CPU kernels give the same bits at any thread count, and in DataLoader workers."""

import pytest
import torch
from torch.utils.data import DataLoader

from cases import REDUCTIONS, Case, assert_same
from clouds import GRID
from scatterops import (
    Groups,
    gather,
    group_rank,
    scatter,
    scatter_,
    scatter_max,
    to_padded,
    voxelize,
)


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def everything(src, ids, size):
    groups = Groups(ids, size)
    return [
        *(scatter(src, index, 0, size, how) for how in REDUCTIONS for index in (ids, groups)),
        *scatter_max(src, ids, 0, size),
        scatter_(src.new_ones(size, src.size(1)), src, ids, alpha=0.1),
        gather(src, ids),
        group_rank(ids, size),
        group_rank(ids),
        groups.order,
        *to_padded(src, ids, size, 2),
        Groups.from_keys(ids * 7, order="first").index,
        *voxelize(src[:, :1] * src.new_tensor([1, 2, 0.1]), GRID, 5, 70, reduce="mean"),
    ]


def arguments(size, width, dtype):
    length = 400_000 // (width + 1)
    return (
        torch.randn(length, width).to(dtype),
        Case("", length, size, spread="hot").ids("cpu"),
        size,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("size", "width"), [(3, 1), (5000, 1), (150_000, 1), (300, 4), (300, 16)])
def test_bits_do_not_depend_on_threads(size, width, dtype):
    given = arguments(size, width, dtype)
    torch.set_num_threads(1)
    want = everything(*given)
    for threads in (2, 7):
        torch.set_num_threads(threads)
        assert_same(everything(*given), want)


def in_a_worker(batch):
    return everything(*batch)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers(start):
    """The parent's threads have run by the time of the fork, which a pool must survive."""
    batches = [arguments(300, width, torch.float32) for width in (1, 16)]
    torch.set_num_threads(3)
    want = [everything(*batch) for batch in batches]
    loader = DataLoader(
        batches,
        None,
        num_workers=1,
        collate_fn=in_a_worker,
        timeout=120,
        multiprocessing_context=start,
    )
    assert_same(list(loader), want)
