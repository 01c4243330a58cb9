"""Real processes that form a group on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# NCCL needs a GPU for each rank.
each_group = pytest.mark.parametrize(
    ("device_type", "backend", "ranks"),
    [
        *(("cpu", "gloo", ranks) for ranks in (1, 2, 3)),
        pytest.param("cuda", "nccl", 1, marks=[pytest.mark.gpu, pytest.mark.slow]),
        pytest.param("cuda", "gloo", 2, marks=[pytest.mark.gpu, pytest.mark.slow]),
    ],
)


def start_ranks(ranks, folder, *arguments):
    """As torchrun would, except that no rank is stopped when another fails. Each writes all its
    output to a file in `folder`, which is its `log`."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/support"), *sys.path]),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
    }
    processes = []
    for rank in range(ranks):
        log = folder / f"rank-{rank}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
                cwd=ROOT,
                stdout=file,
                stderr=file,
            )
        process.log = log
        processes.append(process)
    return processes


def finish(processes, seconds=300):
    """Their exit codes. None is left running."""
    try:
        return [process.wait(seconds) for process in processes]
    finally:
        for process in processes:
            process.kill()
            print(process.log.read_text(), file=sys.stderr)  # which pytest shows if the test fails


def run_ranks(ranks, folder, *arguments):
    """The output of rank 0."""
    processes = start_ranks(ranks, folder, *arguments)
    assert finish(processes) == [0] * ranks
    return processes[0].log.read_text()
