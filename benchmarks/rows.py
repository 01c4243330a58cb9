"""What a benchmark row is, and the inputs that rows are made of."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import scatterops

K, M = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Inputs:
    """Makes random tensors. `shrink` divides every count of rows, for a quick run."""

    device: torch.device
    shrink: int | Fraction = 1
    data: Path | None = None  # the folder of real data; None: make some up

    def count(self, full: int) -> int:
        return max(full // self.shrink, min(full, 2))

    def values(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(self.count(rows), width, dtype=dtype, device=self.device)

    def ids(self, length: int, size: int, spread: str = "uniform") -> Tensor:
        """Under "Zipf", the id of popularity rank r has weight 1/r, and the ids are shuffled."""
        length, size = self.count(length), self.count(size)
        if spread == "uniform":
            return torch.randint(size, (length,), device=self.device)
        if spread == "sorted":
            return torch.randint(size, (length,), device=self.device).sort().values
        if spread == "equal":
            return torch.full((length,), size // 2, device=self.device)
        shuffled = torch.randperm(size, device=self.device)
        if spread == "permutation":
            return shuffled
        bounds = (1 / torch.arange(1, size + 1, dtype=torch.float64, device=self.device)).cumsum(0)
        draws = torch.rand(length, dtype=torch.float64, device=self.device) * bounds[-1]
        return shuffled[torch.searchsorted(bounds, draws)]


@dataclass(frozen=True)
class Case:
    """A call of `scatterops.<operation>(**arguments)`, and PyTorch's ways to do the same."""

    operation: str
    arguments: dict[str, Any]
    peers: dict[str, Callable[[], object]]
    moved_bytes: int  # that must be read or written, which gives the floor
    memory_limit: int  # bytes beyond inputs and outputs
    ours: Callable[[], Any] | None = None  # where more than that call is timed
    check: Callable[[], object] | None = None  # where its result is not all there is to compare
    setting: Callable[[], AbstractContextManager] = nullcontext  # for ours, and not for the peers

    def call(self) -> Callable[[], Any]:
        """What is timed as ours."""
        return self.ours or partial(attrgetter(self.operation)(scatterops), **self.arguments)


@dataclass(frozen=True)
class Row:
    name: str
    workload: str
    build: Callable[[Inputs], Case]
    speedup: float | None = None  # target: at least this many times as fast as the fastest peer
    floors: float | None = None  # target: at most this many times the floor
    microseconds: float | None = None  # target: at most so long
    cpu_speedup: float | None = None  # the target on the CPU
    wall: bool = False  # on CUDA, timed by the host, with a warm cache


def memory_limit(length: int, size: int, src: Tensor) -> int:
    return 32 * length + 8 * size + src.nbytes // 10


def extra_bytes(ours: Callable[[], Any]) -> int:
    """The peak of GPU memory during a call, beyond its inputs and what it returns."""
    torch.cuda.reset_peak_memory_stats()
    result = ours()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return extra


def captured(function: Callable[[], Any]) -> Callable[[], Any]:
    """The function as the replay of a CUDA graph, which gives the same tensors each time."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    # `function` keeps the graph's inputs alive.
    return lambda _=function: graph.replay() or result
