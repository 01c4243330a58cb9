"""The two examples that split their data among ranks."""

import re
import time

import numpy as np
import pytest

from cases import run_python
from examples import clicks
from processes import ROOT, finish, run_ranks, start_ranks

pytestmark = pytest.mark.slow(50)
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"


def losses(printed):
    return {
        int(step): float(loss) for step, loss in re.findall(r"step (\d+) of.*loss (\S+),", printed)
    }


@pytest.fixture(autouse=True)
def _in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.fixture
def click_data(tmp_path):
    """Few values, which keeps the checkpoints small."""
    arrays = clicks.synthetic_arrays(8000)
    ids = np.where(arrays["ids"] < 0, -1, arrays["ids"] % 1001)
    np.savez(tmp_path / "clicks.npz", ids=ids, labels=arrays["labels"])
    return tmp_path / "clicks.npz"


def test_clicks_resume_with_other_numbers_of_ranks(device, click_data, tmp_path):
    """On a GPU, one rank runs under NCCL, and more under gloo."""
    program = "-m", "examples.clicks", click_data, "--device", device.type, "--batch", 250
    wanted = losses(run_python(*program, "--steps", 30).stdout)
    assert wanted[30] < wanted[10] < 0.69  # that of a coin
    program += "--checkpoints", tmp_path / "saved"
    first = run_python(*TORCHRUN, "--nproc-per-node", 2, *program, "--steps", 10).stdout
    second = run_ranks(3 if device.type == "cpu" else 1, tmp_path, *program, "--steps", 30)
    assert "resumed after step 10" in second
    assert losses(first + second) == pytest.approx(wanted, abs=1e-4)


def test_a_killed_rank_stops_the_others_and_leaves_a_checkpoint(click_data, tmp_path):
    folder, timeout = tmp_path / "saved", 60
    program = "-m", "examples.clicks", click_data, "--device", "cpu", "--checkpoints", folder
    options = "--steps", 10**6, "--save-every", 1, "--timeout", timeout
    processes = start_ranks(3, tmp_path, *program, *options)
    while (
        all(one.poll() is None for one in processes)
        and "step 10 " not in processes[0].log.read_text()
    ):
        time.sleep(0.05)
    processes[1].kill()  # most of their time goes to saving, so this tends to cut a checkpoint off
    assert all(finish(processes, timeout))
    last = max(clicks.saved_steps(folder))
    assert last >= 9
    printed = run_python(*program, "--steps", last + 1).stdout
    assert f"resumed after step {last}" in printed
    assert losses(printed)[last + 1] < 0.69  # that of a coin


def test_clicks_refuse_another_file(tmp_path):
    np.savez(tmp_path / "other.npz", ids=np.zeros((4, 2)))
    with pytest.raises(SystemExit, match=r"other\.npz needs integer ids"):
        clicks.load(tmp_path / "other.npz")


def test_a_partitioned_graph_trains_as_a_whole_one(device, data, tmp_path):
    graph = data / "graphs/tolokers.npz"
    program = (
        "-m",
        "examples.partitioned",
        graph,
        "--device",
        device.type,
        "--steps",
        20,
        "--hidden",
        16,
    )
    alone = run_python(*program).stdout
    assert losses(alone)[20] < losses(alone)[10]
    for ranks in (2, 3) if device.type == "cpu" else (2,):
        printed = run_ranks(ranks, tmp_path, *program)
        assert losses(printed) == pytest.approx(losses(alone), abs=1e-4)
        aucs = [float(re.search(r"AUC (\S+)", one)[1]) for one in (printed, alone)]
        assert aucs[0] == pytest.approx(aucs[1], abs=1e-3)


def test_the_estimate_for_many_gpus():
    printed = run_python("-m", "benchmarks.exchange", "--device", "cpu", "--shrink", 4096).stdout
    table = [line for line in printed.splitlines() if line.startswith("|")]  # Gloo may print too
    rows = [line.replace(",", "").split(" | ")[2:5] for line in table[2:]]
    (distinct, near, far), _, (_, near_of_64, far_of_64), _ = ([*map(int, row)] for row in rows)
    assert (near / distinct, far) == (pytest.approx(7 / 8, abs=0.05), 0)
    assert near_of_64 / far_of_64 == pytest.approx(7 / 56, abs=0.05)
