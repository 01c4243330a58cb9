from functools import partial

import pytest
import torch

import scatterops
from cases import NUMBERS, OPAQUE, Case, assert_same, each_case, index_forms, layouts
from scatterops import Groups, gather, reference


@each_case
def test_every_type_and_index_form(case, device):
    indices = index_forms(case.ids(device), case.size)
    for dtype in NUMBERS + OPAQUE:
        src = case.table(dtype, device)
        for index in indices:
            assert_same(gather(src, index, case.dim), reference.gather(src, index, case.dim))


@each_case
def test_alpha(case, device):
    ids = case.ids(device)
    for dtype in NUMBERS:
        src, alpha = case.table(dtype, device), 0.3 if dtype.is_floating_point else -3
        for factor in (alpha, torch.tensor(alpha), torch.tensor(alpha, device=device)):
            want = reference.gather(src, ids, case.dim, alpha=factor)
            assert_same(gather(src, ids, case.dim, alpha=factor), want)


@pytest.mark.parametrize("shape", [(), (0, 3), (4, 5), (2, 1, 3)])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_index_of_any_shape(shape, dim, device):
    src, ids = torch.randn(6, 6, 6, device=device), torch.randint(6, shape, device=device)
    want = src[(*[slice(None)] * (dim % 3), ids)]
    assert_same(gather(src, ids, dim), want)
    assert_same(gather(src, ids, dim, out=torch.empty_like(want)), want)


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("alpha", [1, 2])
def test_layouts(dim, alpha, device):
    src, ids = torch.randn(8, 8, 8, device=device), torch.randint(-1, 8, (3, 4), device=device)
    want = reference.gather(src, ids, dim, alpha=alpha)
    for view in layouts(src):
        assert_same(gather(view, ids, dim, alpha=alpha), want)
    for view in layouts(ids):
        assert_same(gather(src, view, dim, alpha=alpha), want)
    for view in layouts(torch.ones_like(want)):
        assert gather(src, ids, dim, alpha=alpha, out=view) is view
        assert_same(view, want)


def test_expanded_conjugated_and_negated_input(device):
    ids = torch.tensor([2], device=device).expand(4)
    numbers = torch.randn(3, 4, dtype=torch.cfloat, device=device)
    for src in (numbers[:1].expand(3, 4), numbers.conj(), numbers.conj().imag):
        assert_same(gather(src, ids), src[ids])
    out = torch.empty(4, 4, dtype=torch.cfloat, device=device).conj()
    assert_same(gather(numbers, ids, out=out), numbers[ids])


def test_memory_that_is_not_aligned_to_an_element():
    src = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1).copy_(torch.arange(4))
    assert gather(src, torch.tensor([3, 1])).tolist() == [3, 1]


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16])
def test_short_ids(dtype, device):
    src = torch.arange(5, device=device)
    assert gather(src, torch.tensor([4, 0], dtype=dtype, device=device)).tolist() == [4, 0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [3, 16])
def test_half_into_float32(dtype, width, device):
    src, ids = torch.randn(9, width, device=device).to(dtype), torch.arange(9, device=device)
    out = torch.empty(9, width, device=device)
    assert_same(gather(src, ids, alpha=0.1, out=out), src.float() * 0.1)


def test_masked_rows_are_zero_beside_any_alpha(device):
    src, ids = torch.ones(2, device=device), torch.tensor([-1, 0], device=device)
    assert gather(src, ids, alpha=torch.inf).tolist() == [0, torch.inf]


def test_groups_of_a_source_larger_than_the_cache(device):
    case = Case("large", 50_000, 200_000, (64,), spread="masked")
    src, ids = case.table(torch.float32, device), case.ids(device)
    assert_same(gather(src, Groups(ids, case.size)), reference.gather(src, ids))


def test_an_expanded_source_is_not_copied(device):
    """A copy of any of these would take 64 GiB or more."""
    column = torch.arange(2.0**14, device=device)[:, None]
    wide, ids = column.expand(-1, 2**20), torch.tensor([7, -1], device=device)
    assert scatterops.gather_elements(wide, ids[:, None]).tolist() == [[7], [2**14 - 1]]
    assert scatterops.gather_nd(wide, ids[None]).tolist() == [7]
    deep = column.repeat(1, 2)[:, None].expand(-1, 2**19, 2)
    assert gather(deep, ids, alpha=2)[:, -1].tolist() == [[14, 14], [0, 0]]
    assert gather(deep, ids)[:, -1].tolist() == [[7, 7], [0, 0]]
    assert scatterops.gather_nd(deep, ids[:, None])[:, -1, 0].tolist() == [7, 2**14 - 1]
    for bad in (
        partial(gather, deep, ids + 2**14),
        partial(scatterops.gather_nd, wide, ids[None] + 2**14),
    ):
        with pytest.raises(IndexError, match="holds 16391"):  # noqa: PT012
            bad()
            scatterops.check()


@pytest.mark.parametrize("dtype", [*OPAQUE, torch.uint16, torch.uint64])
def test_few_rows_of_a_permuted_source(dtype, device):
    values, ids = (
        torch.randint(2, (300, 400, 20), device=device),
        torch.tensor([8, -1], device=device),
    )
    want = reference.gather(values.permute(2, 1, 0), ids)
    assert gather(values.to(dtype).permute(2, 1, 0), ids).tolist() == want.tolist()
