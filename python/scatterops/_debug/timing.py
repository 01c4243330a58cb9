"""The timer of kernels, for the demo and the benchmarks."""

import statistics
import time
from collections.abc import Callable

import torch

_FLUSH_BYTES = 256 << 20  # several times any L2 cache


def _on_cpu(function: Callable[[], object], runs: int) -> list[float]:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        function()
        times.append((time.perf_counter() - start) * 1e6)
    return times


def _on_cuda(function: Callable[[], object], runs: int) -> list[float]:
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    for start, end in events:
        flush.zero_()
        start.record()
        function()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in events]


def microseconds(function: Callable[[], object], device: torch.device, runs: int) -> list[float]:
    """On CUDA the runs are queued together and timed by events, with the L2 cache flushed first."""
    return (_on_cuda if device.type == "cuda" else _on_cpu)(function, runs)


def median_microseconds(function: Callable[[], object], device: torch.device) -> float:
    """The median of 5 to 41 runs, as many as fit in about 0.1 s, after two to warm up."""
    runs = min(max(int(1e5 / (min(microseconds(function, device, 2)) + 1)), 5), 41)
    return statistics.median(microseconds(function, device, runs))
