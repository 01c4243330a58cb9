"""What a benchmark row is, and the inputs that rows are made of."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import scatterops

K, M = 1 << 10, 1 << 20
SKEWS = {"Zipf": 1, "skewed": 0.8, "hubs": 0.7}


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
        """Under a spread of `SKEWS`, the r-th most popular id has weight 1/r^skew."""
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
        ranks = torch.arange(1, size + 1, dtype=torch.float64, device=self.device)
        bounds = (ranks ** -SKEWS[spread]).cumsum(0)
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
    setting: Callable[[], AbstractContextManager] = nullcontext  # for ours and the peers alike

    def call(self) -> Callable[[], Any]:
        """What is timed as ours."""
        return self.ours or partial(attrgetter(self.operation)(scatterops), **self.arguments)


@dataclass(frozen=True)
class Row:
    name: str
    workload: str
    build: Callable[[Inputs], Case]
    wall: bool = False  # timed in turns with its peers, by the host's clock
    in_manual: bool = False  # docs/benchmarks.md shows it
    on_cpu: bool = False  # a run on the CPU includes it by default


def with_backward(inputs: Inputs, build: Callable[[Inputs], Case], of: str = "src") -> Case:
    """The case's forward and backward pass, for the gradient of its argument `of`."""
    case = build(inputs)
    source, forward = case.arguments[of].requires_grad_(), case.call()

    def first(result: Any) -> Tensor:
        return result if isinstance(result, Tensor) else result[0]

    grad = torch.randn_like(first(forward()))

    def step(function: Callable[[], Any]) -> Tensor:
        result = first(function())
        return torch.autograd.grad(result, source, grad if result.dim() > 1 else grad.flatten())[0]

    def check() -> None:
        wanted = step(partial(getattr(scatterops.reference, case.operation), **case.arguments))
        torch.testing.assert_close(step(forward), wanted, atol=1e-3, rtol=1e-3)

    return replace(
        case,
        peers={name: partial(step, peer) for name, peer in case.peers.items()},
        moved_bytes=2 * case.moved_bytes,
        memory_limit=case.memory_limit + 3 * grad.nbytes,  # the result, and an int64 arg
        ours=partial(step, forward),
        check=check,
    )


def compiled(function: Callable[..., Any], inputs: Inputs) -> dict[str, Callable[..., Any]]:
    """A peer as it is and, at full size, compiled too. The keys are suffixes for its name."""
    return {"": function} | ({", compiled": torch.compile(function)} if inputs.shrink == 1 else {})


def csr_matrix(groups: scatterops.Groups, columns: Tensor, src: Tensor) -> Tensor:
    """The sparse matrix that sums into `groups`, where entry i reads row `columns[i]` of `src`."""
    parts = groups.offsets.int(), columns[groups.order].int(), src.new_ones(len(columns))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that sparse tensors are in beta
        return torch.sparse_csr_tensor(*parts, (groups.size, len(src)))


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
