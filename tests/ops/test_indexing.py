"""ONNX's four operations, against the reference."""

import math
from dataclasses import dataclass

import pytest
import torch

import scatterops
from cases import NUMBERS, OPAQUE, assert_same, layouts
from scatterops import (
    gather_elements,
    gather_nd,
    reference,
    scatter_elements,
    scatter_nd,
    scatter_nd_,
)

each_reduction = pytest.mark.parametrize("reduction", ["none", "add", "mul", "min", "max"])


def values(shape, dtype, device, reduction="add"):
    """Small integers, or for a product signs, so that every order gives the same result."""
    if reduction == "mul":
        return (torch.randint(2, shape, device=device) * 2 - 1).to(dtype)
    return torch.randint(-4, 5, shape, device=device).to(dtype)


def coords(size, shape, device):
    return torch.randint(-size, max(size, 1), shape, device=device)


@dataclass(frozen=True)
class Tuples:
    name: str
    shape: tuple
    grid: tuple
    columns: int

    def indices(self, device, batch_dims=0):
        sizes = self.shape[batch_dims : batch_dims + self.columns]
        columns = [coords(size, (*self.grid, 1), device) for size in sizes]
        return torch.cat([coords(1, (*self.grid, 0), device), *columns], -1)

    def updates(self, *options):
        return values((*self.grid, *self.shape[self.columns :]), *options)


TUPLES = [
    Tuples("scalars", (7, 9, 11), (3000,), 3),
    Tuples("many scalars", (40, 50, 60), (70_000,), 3),
    Tuples("a vector", (300,), (900,), 1),
    Tuples("a long vector", (50_000,), (40_000,), 1),
    Tuples("rows of 4", (5, 60, 4), (20, 30), 2),
    Tuples("rows of 3", (500, 3), (2, 3, 50), 1),
    Tuples("rows of 64", (3, 20, 20, 64), (700,), 3),
    Tuples("matrices", (6, 5, 8), (11,), 1),
    Tuples("one tuple", (4, 5, 6), (), 2),
    Tuples("empty tuples", (4, 5), (3,), 0),
    Tuples("a scalar", (), (2,), 0),
    Tuples("seven dimensions", (2, 3, 1, 2, 3, 2, 2), (2, 1, 40), 7),
    Tuples("no tuples", (4, 5), (0, 2), 1),
    Tuples("no data", (0, 5), (0,), 2),
    Tuples("no columns", (4, 0), (6,), 1),
]


@dataclass(frozen=True)
class Elements:
    name: str
    shape: tuple
    grid: tuple
    axis: int
    repeated: int = 0  # so many last dimensions of the indices are expanded

    def indices(self, device):
        own = (*self.grid[: len(self.grid) - self.repeated], *[1] * self.repeated)
        return coords(self.shape[self.axis], own, device).expand(self.grid)


ELEMENTS = [
    Elements("a vector", (90,), (400,), 0),
    Elements("short lines", (700, 5), (700, 9), 1),
    Elements("long lines", (5, 6000), (5, 7001), -1),
    Elements("lines past shared memory", (3, 13_000), (3, 9000), 1),
    Elements("one for each line", (300, 130), (300, 1), 1),
    Elements("columns", (30, 1001), (50, 1001), 0),
    Elements("long columns", (700, 21), (900, 21), 0),
    Elements("columns past shared memory", (2000, 12), (3000, 12), 0),
    Elements("a middle axis", (33, 17, 3), (33, 40, 3), -2),
    Elements("an axis of one", (40, 1, 3), (40, 70, 3), 1),
    Elements("all to one element", (3, 1), (3, 500), 1),
    Elements("smaller indices", (4, 5, 6, 7), (3, 5, 9, 2), 2),
    Elements("sizes of one", (1, 6, 1, 4, 1), (1, 2, 1, 7, 1), 3),
    Elements("expanded", (50, 4, 6), (200, 4, 6), 0, repeated=2),
    Elements("expanded in batches", (3, 50, 32), (3, 20, 32), 1, repeated=1),
    Elements("expanded over some columns", (50, 8), (70, 5), 0, repeated=1),
    Elements("expanded along the axis", (50, 8), (50, 5), 1, repeated=1),
    Elements("no indices", (4, 5), (4, 0), 1),
    Elements("no data", (0, 5), (0, 3), 1),
]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name.replace(" ", "_"))


def assert_follows(name, *arguments, **options):
    got = getattr(scatterops, name)(*arguments, **options)
    assert_same(got, getattr(reference, name)(*arguments))
    assert got.is_contiguous()


@each(TUPLES)
@each_reduction
def test_scatter_nd(case, reduction, device):
    indices = case.indices(device)
    for dtype in NUMBERS:
        data, updates = values(case.shape, dtype, device), case.updates(dtype, device, reduction)
        assert_follows("scatter_nd", data, indices, updates, reduction)
        want = reference.scatter_nd(data, indices, updates, reduction)
        assert scatter_nd_(data, indices.int(), updates, reduction, deterministic=True) is data
        assert_same(data, want)


@each(TUPLES)
def test_gather_nd(case, device):
    for dtype in NUMBERS + OPAQUE:
        assert_follows("gather_nd", values(case.shape, dtype, device), case.indices(device))


@pytest.mark.parametrize("batches", [(3,), (2, 1, 4), (0,)], ids=str)
@pytest.mark.parametrize("grid", [(), (5,), (2, 300)], ids=str)
@pytest.mark.parametrize("columns", [0, 1, 3])
def test_gather_nd_in_batches(batches, grid, columns, device):
    case = Tuples("", (*batches, 6, 7, 2), (*batches, *grid), columns)
    data = torch.randn(case.shape, device=device)
    assert_follows("gather_nd", data, case.indices(device, len(batches)).int(), len(batches))


@each(ELEMENTS)
@each_reduction
def test_scatter_elements(case, reduction, device):
    indices = case.indices(device)
    for dtype in NUMBERS:
        data, updates = (
            values(case.shape, dtype, device),
            values(case.grid, dtype, device, reduction),
        )
        for deterministic in (False, True):
            arguments = data, indices, updates, case.axis, reduction
            assert_follows("scatter_elements", *arguments, deterministic=deterministic)


@each(ELEMENTS)
def test_gather_elements_and_its_gradient(case, device):
    indices, data = case.indices(device), torch.randn(case.shape, device=device, requires_grad=True)
    grad = values(case.grid, data.dtype, device)
    got = gather_elements(data, indices, case.axis)
    want = data.gather(case.axis, indices % max(case.shape[case.axis], 1))
    assert_same(*((out, torch.autograd.grad(out, data, grad)) for out in (got, want)))


@pytest.mark.parametrize("dtype", OPAQUE, ids=str)
def test_copies_take_any_dtype(dtype, device):
    indices = coords(9, (6, 20), device)
    data, updates = values((6, 9), dtype, device), values((6, 20), dtype, device)
    assert_follows("scatter_elements", data, indices, updates, 1)
    assert_follows("gather_elements", data, indices.int(), 1)
    assert_follows("scatter_nd", data, indices[:, :2] // 2, updates[:, 0])


def test_a_gather_of_complex_numbers_has_a_gradient(device):
    data = torch.randn(3, 4, dtype=torch.cdouble, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(
        gather_nd, (data, coords(3, (2, 5, 1), device)), nondet_tol=1e-12
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_updates_add_in_float32(dtype, device):
    ones, indices = torch.ones(1, 8192, dtype=dtype, device=device), coords(1, (1, 8192), device)
    for data in (ones.new_zeros(1, 1), torch.zeros(1, 1, device=device)):
        assert_same(scatter_elements(data, indices, ones, 1, "add"), data + 8192)


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
def test_layouts(reduction, device):
    data, updates = (
        values((6, 5, 4), torch.float32, device),
        values((6, 9, 4), torch.float32, device),
    )
    tuples, elements = coords(5, (6, 9, 2), device), coords(5, (6, 9, 4), device)
    want = reference.scatter_nd(data, tuples, updates, reduction)
    for view, *others in zip(*map(layouts, (data, updates, tuples, elements)), strict=True):
        updates, tuples, elements = others
        assert_follows("gather_nd", view, tuples)
        assert_follows("gather_elements", view, elements, 1)
        for target in (view, data):
            assert_follows("scatter_elements", target, elements, updates, 1, reduction)
        assert_same(scatter_nd(view, tuples, updates, reduction), want)
        assert_same(scatter_nd_(view, tuples.short(), updates, reduction), want)


def test_nan_and_signed_zero_survive(device):
    data = torch.tensor([-0.0, math.nan, 1], device=device)
    indices, updates = torch.tensor([2], device=device), data[1:2].clone()
    for reduction in ("none", "add", "min", "max"):
        out = scatter_elements(data, indices, updates, 0, reduction)
        assert (out[0].signbit().item(), out.isnan().tolist()) == (True, [False, True, True])


def test_sums_keep_their_bits(device):
    updates = torch.tensor([1e8, 1, -1e8], device=device).repeat(4, 3000)
    arguments = torch.zeros(4, 2, device=device), coords(2, (4, 9000), device), updates, 1, "add"
    runs = [scatter_elements(*arguments, deterministic=True) for _ in range(20)]
    assert all(torch.equal(run, runs[0]) for run in runs)


@pytest.mark.parametrize("bad", [3, -4, 2**40, -(2**63), 2**63 - 1])
@pytest.mark.parametrize(
    "name", ["gather_nd", "scatter_nd", "scatter_nd_", "gather_elements", "scatter_elements"]
)
def test_each_coordinate_is_checked_against_its_own_size(name, bad, device):
    data, indices = torch.ones(2, 3, device=device), torch.tensor([[1, 1], [0, bad]], device=device)
    by_tuples, updates = "nd" in name, torch.zeros(2, 2, device=device)
    arguments = [updates[0] if by_tuples else updates] * ("scatter" in name) + [1] * (not by_tuples)
    message = f"{name}: indices holds {bad} at position {1 if by_tuples else 3}, .* size 3"
    with pytest.raises(IndexError, match=message):  # noqa: PT012
        getattr(scatterops, name)(data, indices, *arguments)
        scatterops.check()
    assert data.sum() == (5 if name == "scatter_nd_" and device.type == "cuda" else 6)


def test_cuda_skips_a_bad_tuple(cuda):
    data, indices = torch.ones(2, 3, device=cuda), torch.tensor([[0, 3], [1, 0]], device=cuda)
    for call, want in [
        (lambda: gather_nd(data, indices), [0, 1]),
        (lambda: scatter_elements(data, indices, data[:, :2] * 5, 1), [[5, 1, 1], [5, 5, 1]]),
    ]:
        assert call().tolist() == want
        with pytest.raises(IndexError):
            scatterops.check()


def test_an_empty_dimension_has_no_good_index(device):
    with pytest.raises(IndexError, match="size 0"):  # noqa: PT012
        gather_nd(torch.ones(0, 2, device=device), coords(1, (3, 1), device))
        scatterops.check()


# Each takes data [4, 6] and indices [4, 2].
REFUSALS = [
    (lambda d, i: gather_nd(d, i.float()), TypeError, "indices is torch.float32"),
    (lambda d, i: gather_nd(d, i.tolist()), TypeError, "indices is list"),
    (lambda d, i: gather_nd(d, i.t()), ValueError, "at most 2 coordinates"),
    (lambda d, i: gather_nd(d, i[0, 0]), ValueError, r"indices has shape \[\]"),
    (lambda d, i: gather_nd(d, i, 1), ValueError, "at most 1 coordinates"),
    (lambda d, i: gather_nd(d, i, 2), ValueError, "batch_dims is 2"),
    (lambda d, i: gather_nd(d, i[:3, :1], 1), ValueError, r"the batch sizes of data, \[4\]"),
    (lambda d, i: gather_nd(d, i.to("meta")), ValueError, "indices is on meta"),
    (lambda d, i: gather_nd(d, i[:1].expand(2**31, 2)), ValueError, "the limit is 2147483647"),
    (lambda d, i: scatter_nd(d, i, d[0]), ValueError, r"updates has shape \[6\], but needs \[4\]"),
    (lambda d, i: scatter_nd(d, i, i[:, 0]), TypeError, "updates is torch.int64"),
    (lambda d, i: scatter_nd(d, i, d[:, 0], "sum"), ValueError, "reduction is 'sum'"),
    (
        lambda d, i: scatter_nd(d * 1j, i, d[:, 0] * 1j, "max"),
        TypeError,
        "updates is torch.complex",
    ),
    (lambda d, i: scatter_nd_(d, i, d[:, 0]), ValueError, "data shares memory with updates"),
    (lambda d, i: scatter_nd_(d[:1].expand(4, 6), i, d[1, :4]), ValueError, "with each other"),
    (lambda d, i: scatter_nd_(d.requires_grad_(), i, d[:, 0] + 1), RuntimeError, "data is a leaf"),
    (lambda d, i: gather_elements(d, i, 2), ValueError, "axis is 2, but data has 2"),
    (lambda d, i: gather_elements(d, i[0]), ValueError, "the dimensions of data"),
    (lambda d, i: gather_elements(d[:3], i, 1), ValueError, "no larger size"),
    (lambda d, i: scatter_elements(d, i, d), ValueError, r"that of indices, \[4, 2\]"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_refusals(call, error, message, device):
    data = torch.arange(24.0, device=device).view(4, 6)
    with pytest.raises(error, match=message):
        call(data, coords(4, (4, 2), device))
    assert data.flatten().tolist() == list(range(24))


@pytest.mark.parametrize("shape", [(3, 1, 40), (1, 5, 40), (1, 1, 40), (3, 5, 1), (1, 5, 1)])
@pytest.mark.parametrize("axis", [1, 2])
def test_expanded_indices(shape, axis, device):
    data, updates = (values((3, 5, 40), torch.float32, device) for _ in "du")
    indices = torch.randint(-5, 5, shape, device=device).expand(3, 5, 40)
    assert_follows("gather_elements", data, indices, axis)
    for reduction in ("none", "add", "max"):
        assert_follows("scatter_elements", data, indices, updates, axis, reduction)
