"""The table of cases that both devices run, and helpers to build and compare them.

Values are small integers, so that any order of reduction gives exactly the reference's result.
"""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch

from scatterops import Groups

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
NUMBERS = [*FLOATS, torch.int32, torch.int64]
OPAQUE = [torch.bool, torch.int8, torch.int16, torch.float8_e4m3fn, torch.cfloat, torch.cdouble]
REDUCTIONS = ["sum", "mean", "prod", "min", "max", "assign"]


@dataclass(frozen=True)
class Case:
    name: str
    length: int
    size: int
    inner: tuple = ()
    outer: tuple = ()
    spread: str = "uniform"

    @property
    def dim(self):
        return len(self.outer)

    def ids(self, device):
        ids = torch.randint(max(self.size, 1), (self.length,))
        if self.spread == "hot":
            ids = torch.randperm(self.size)[(self.size ** torch.rand(self.length)).long() - 1]
        elif self.spread == "equal":
            ids.fill_(self.size - 1)
        elif self.spread == "even runs":
            ids = torch.arange(self.length) // (self.length // self.size)
        elif self.spread == "distinct":
            ids = torch.randperm(self.size)[: self.length]
        elif self.spread == "masked":
            ids[torch.rand(self.length) < 0.4] = -1
        elif self.spread == "all masked":
            ids.fill_(-1)
        return ids.to(device)

    def values(self, rows, dtype, device, reduce="sum"):
        shape = (*self.outer, rows, *self.inner)
        if reduce == "prod":  # few enough twos that no type overflows
            twos = torch.rand(shape, device=device) < 1 / (rows + 1)
            return ((torch.randint(2, shape, device=device) * 2 - 1) * (1 + twos)).to(dtype)
        return torch.randint(-9, 10, shape, device=device).to(dtype)

    def src(self, dtype, device, reduce="sum"):
        return self.values(self.length, dtype, device, reduce)

    def table(self, dtype, device, reduce="sum"):
        return self.values(self.size, dtype, device, reduce)


CASES = [
    Case("one entry", 1, 1, (8,)),
    Case("no entries", 0, 3, (8,)),
    Case("no groups", 4, 0, (8,), spread="all masked"),
    Case("nothing", 0, 0),
    Case("no columns", 5, 3, (0,)),
    Case("no batches", 5, 3, (4,), (0,)),
    Case("scalars", 3000, 70),
    Case("width 2", 700, 300, (2,), spread="hot"),
    Case("width 3", 1500, 40, (3,), spread="masked"),
    Case("width 8", 2500, 400, (8,), spread="hot"),
    Case("width 33", 900, 50, (33,)),
    Case("width 64", 3000, 200, (64,), spread="masked"),
    Case("width 100", 700, 90, (100,), spread="hot"),
    Case("width 1032", 300, 20, (1032,), spread="hot"),
    Case("width 2051", 140, 9, (2051,)),
    Case("two inner dimensions", 400, 30, (3, 8)),
    Case("last dimension", 600, 25, (), (7,), spread="masked"),
    Case("middle dimension", 500, 60, (16,), (2, 3), spread="hot"),
    Case("many batches", 6, 4, (), (3000,)),
    Case("mostly empty", 60, 5000, (16,)),
    Case("mostly empty batches", 40, 4500, (41,), (3,), spread="masked"),
    Case("ragged batches", 1100, 21, (9,), (3,), spread="hot"),
    Case("ragged pairs", 2500, 31, (10,), spread="masked"),
    Case("distinct ids", 900, 1000, (24,), spread="distinct"),
    Case("all masked", 1500, 7, (8,), spread="all masked"),
    Case("one long run", 9000, 3, (32,), spread="equal"),
    Case("one long run of scalars", 150_000, 2, spread="equal"),
    Case("several long runs", 12_000, 5, (16,)),
    Case("runs end with tiles", 4096, 16, (64,), spread="even runs"),
    Case("runs end with shares", 2048, 256, (16,), spread="even runs"),
    Case("a power of two of groups", 2000, 256, (8,), spread="masked"),
    Case("three sort passes", 20_000, 70_000, (), spread="masked"),
    Case("many pairs", 17_000, 2500, (2,), spread="hot"),
    Case("many narrow rows in order", 18_000, 600, (4,), spread="even runs"),
    Case("the longest short sort", 16_384, 65_536, (), spread="masked"),
]

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.replace(" ", "_"))
each_reduction = pytest.mark.parametrize("reduce", REDUCTIONS)


def index_forms(ids, size):
    """Every way to name the same groups, and then groups of the same sizes that lie in order."""
    groups = Groups(ids, size)
    ungrouped = len(ids) - int(groups.offsets[-1])
    return [
        ids,
        ids.int(),
        groups,
        Groups.from_sorted(ids[groups.order], size),
        Groups.from_offsets(groups.offsets + ungrouped // 2, len(ids)),
    ]


def layouts(tensor):
    """The same values as users' tensors hold them."""

    def within(shape, view):
        return view(tensor.new_zeros(shape)).copy_(tensor)

    sizes, dims = list(tensor.shape), list(range(tensor.dim()))
    yield within(tensor.numel() + 1, lambda buffer: buffer[1:].view(sizes))
    yield within(sizes[::-1], lambda buffer: buffer.permute(dims[::-1]))
    for dim in dims:
        wider = [*sizes[:dim], 2 * sizes[dim] + 8, *sizes[dim + 1 :]]
        yield within(wider, lambda buffer, dim=dim: buffer.narrow(dim, 8, sizes[dim]))
        stepped = (*[slice(None)] * dim, slice(8, None, 2))
        yield within(wider, lambda buffer, stepped=stepped: buffer[stepped])


def assert_same(got, want, reduce=None):
    """Exact, except that a half type's mean may round its quotient twice."""
    if isinstance(got, torch.Tensor) and got.dtype == want.dtype == torch.float8_e4m3fn:
        got, want = got.view(torch.uint8), want.view(torch.uint8)
    rounds = reduce == "mean" and got.dtype in (torch.float16, torch.bfloat16)
    rtol = torch.finfo(got.dtype).eps if rounds else 0
    torch.testing.assert_close(got, want, rtol=rtol, atol=0, equal_nan=True)


@contextmanager
def deterministic_algorithms(enabled=True):
    torch.use_deterministic_algorithms(enabled, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def run_python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    print(result.stderr, file=sys.stderr)  # which pytest shows if the test fails
    result.check_returncode()
    return result
