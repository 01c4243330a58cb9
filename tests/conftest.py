import os
from itertools import islice
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import scatterops

pytest.register_assert_rewrite("cases", "clouds")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Inductor would spend many seconds in each process on probing the CPU's vector instructions.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
# Test processes run side by side, and share the cores.
_workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
torch.set_num_threads(max(torch.get_num_threads() // _workers, 1))


def pytest_itemcollected(item):
    if "cuda" in item.fixturenames:
        item.add_marker("gpu")


def _seconds(slow_test):
    return (slow_test.get_closest_marker("slow").args or [25])[0]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """xdist cuts the list into equal parts, one for each process. Slow tests open those parts,
    the longest first, each where it can start soonest."""
    slow = [item for item in items if item.get_closest_marker("slow")]
    others = (item for item in list(items) if item not in slow)
    runs = [[] for _ in range(_workers)]
    for item in sorted(slow, key=_seconds, reverse=True):
        min(runs, key=lambda run: sum(map(_seconds, run))).append(item)
    left = len(items)
    items.clear()
    for worker, run in enumerate(runs):
        run += islice(others, max(left // (_workers - worker) - len(run), 0))
        items += run
        left -= len(run)


@pytest.fixture
def cuda():
    if not torch.cuda.is_available() or "CUDA" not in scatterops.build_info():
        pytest.skip("needs a GPU and a CUDA build")
    yield torch.device("cuda", 0)
    scatterops.check()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def data():
    if "SCATTEROPS_DATA" not in os.environ:
        pytest.skip("needs SCATTEROPS_DATA")
    return Path(os.environ["SCATTEROPS_DATA"])
