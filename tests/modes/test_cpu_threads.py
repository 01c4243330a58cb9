"""CPU kernels give the same bits at any thread count, and in DataLoader workers."""

import pytest
import torch
from torch.utils.data import DataLoader

from cases import Case, assert_same
from models import everything


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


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
