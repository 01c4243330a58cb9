import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.testing import assert_close

from cases import NUMBERS, OPAQUE, Case, assert_same, each_case, index_forms, layouts
from scatterops import Groups, from_padded, reference, to_padded


def test_by_hand(device):
    src = torch.tensor([1, 2, 3, 4, 5], device=device)
    ids = torch.tensor([2, 0, 2, -1, 2], device=device)
    padded, counts = to_padded(src, ids, 3, 2, fill=-9)
    assert (padded.tolist(), counts.tolist()) == ([[2, -9], [-9, -9], [1, 3]], [1, 0, 2])
    assert from_padded(padded, ids).tolist() == [1, 2, 3, 0, 0]
    assert to_padded(src, ids)[0].tolist() == [[2, 0, 0], [0, 0, 0], [1, 3, 5]]


@each_case
def test_every_index_form(case, device):
    src = torch.randn(case.length, *case.inner, device=device)
    for index in index_forms(case.ids(device), case.size):
        for capacity in (0, 1, 5, None if case.size * case.length < 10**7 else 40):
            got = to_padded(src, index, case.size, capacity, fill=0.5)
            assert_same(got, reference.to_padded(src, index, case.size, capacity, fill=0.5))
            assert_same(from_padded(got[0], index), reference.from_padded(got[0], index))


@pytest.mark.parametrize("spread", ["uniform", "hot", "masked"])
def test_long_indices(spread, device):
    length = 600_000
    ids = Case("", length, 700, spread=spread).ids(device)
    src = torch.arange(length, device=device)
    for capacity in (3, 450):
        assert_same(
            to_padded(src, ids, 700, capacity), reference.to_padded(src, ids, 700, capacity)
        )


@pytest.mark.parametrize("dtype", NUMBERS + OPAQUE, ids=str)
@pytest.mark.parametrize("width", [1, 3, 16])
def test_any_dtype(dtype, width, device):
    ids = torch.randint(-1, 31, (150,), device=device)
    src = torch.randint(4, (150, width), device=device).to(dtype)
    for fill in (0, 1):
        got = to_padded(src, ids, 31, 5, fill=fill)
        for part, want in zip(got, reference.to_padded(src, ids, 31, 5, fill=fill), strict=True):
            assert_same(part, want)
        assert_same(from_padded(got[0], ids), reference.from_padded(got[0], ids))


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        (torch.float16, -math.inf),
        (torch.float32, math.nan),
        (torch.float64, 0.1),
        (torch.int64, 2**62 + 1),
        (torch.int32, -3.0),
        (torch.bool, True),
        (torch.cdouble, 1 + 2j),
    ],
)
def test_fill_values(dtype, fill, device):
    src, ids = torch.zeros(0, dtype=dtype, device=device), torch.zeros(0, device=device).long()
    want = torch.full((3, 7), fill, dtype=dtype, device=device)
    assert_same(to_padded(src, ids, 3, 7, fill=fill)[0], want)


def test_layouts(device):
    ids, src = torch.randint(-1, 20, (300,), device=device), torch.randn(300, 2, 4, device=device)
    padded, _ = to_padded(src, ids, 20, 12)
    for view in layouts(src):
        assert_same(to_padded(view, next(layouts(ids)), 20, 12)[0], padded)
    capacity_first = padded.transpose(0, 1).contiguous().transpose(0, 1)
    expanded = padded[:1].expand_as(padded), padded[:, :1].expand_as(padded)
    for view in (*layouts(padded), capacity_first, *expanded):
        assert_same(from_padded(view, ids), reference.from_padded(view, ids))


def test_window_attention_and_its_gradient(device):
    coords = torch.randint(12, (200, 2), device=device)
    x = torch.randn(200, 8, dtype=torch.float64, device=device, requires_grad=True)
    windows = Groups.from_keys(coords // 4)
    padded, counts = to_padded(x, windows)
    present = torch.arange(padded.size(1), device=device) < counts[:, None, None]
    got = from_padded(attend(padded, padded, padded, present), windows)
    want = attend(x, x, x, (coords[:, None] // 4 == coords // 4).all(2))
    assert_close(*((y, torch.autograd.grad(y.sin().sum(), x)) for y in (got, want)))
