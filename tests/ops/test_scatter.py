from functools import partial

import pytest
import torch

import scatterops
from cases import (
    FLOATS,
    NUMBERS,
    OPAQUE,
    Case,
    assert_same,
    deterministic_algorithms,
    each_case,
    each_reduction,
    index_forms,
    layouts,
)
from scatterops import Groups, reference, scatter, scatter_, scatter_max, scatter_min

NAN, INF = torch.nan, torch.inf


@each_case
@each_reduction
def test_every_type(case, reduce, device):
    ids = case.ids(device)
    for dtype in NUMBERS + (OPAQUE if reduce == "assign" else []):
        arguments = (case.src(dtype, device, reduce), ids, case.dim, case.size, reduce)
        want = reference.scatter(*arguments)
        for deterministic in (False, True):
            assert_same(scatter(*arguments, deterministic=deterministic), want, reduce)


@pytest.mark.parametrize(
    "case",
    [
        Case("few rows of many", 300, 40_000, (20,), spread="masked"),
        Case("few wide rows of many", 1100, 3000, (1024,), spread="hot"),
        Case("many ragged rows", 40_001, 30_001, (33,), spread="masked"),
        Case("millions of triples", (4 << 20) + 1, 1001, (3,), spread="masked"),
        Case("sums just past the cache", 25_200_005, 6_300_001),
    ],
    ids=lambda case: case.name.replace(" ", "_"),
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_sums_and_means(case, dtype, device):
    src, ids = case.src(dtype, device), case.ids(device)
    spare = ids.where(ids >= 0, case.size)
    sums = src.new_zeros(case.size + 1, *case.inner, dtype=torch.float32)
    sums = sums.index_add_(0, spare, src.float())[:-1]
    counts = spare.bincount(minlength=case.size + 1)[:-1].clamp(1).view(-1, *[1] * len(case.inner))
    for deterministic in (False, True):
        call = partial(scatter, src, ids, 0, case.size, deterministic=deterministic)
        assert_same(call("sum"), sums.to(dtype))
        assert_same(call("mean"), (sums / counts).to(dtype), "mean")


@each_case
@each_reduction
def test_every_index_form(case, reduce, device):
    src = case.src(torch.float32, device, reduce)
    for index in index_forms(case.ids(device), case.size):
        arguments = (src, index, case.dim, case.size, reduce)
        assert_same(scatter(*arguments), reference.scatter(*arguments))


@each_case
@each_reduction
@pytest.mark.parametrize("include_self", [True, False])
def test_in_place(case, reduce, include_self, device):
    ids = case.ids(device)
    options = {"alpha": -1 if reduce == "prod" else -2, "include_self": include_self}
    pairs = [(dtype, dtype) for dtype in NUMBERS] + [(torch.float32, torch.bfloat16)]
    for out_dtype, dtype in pairs:
        out, src = case.table(out_dtype, device, reduce), case.src(dtype, device, reduce)
        want = reference.scatter_(out.clone(), src, ids, case.dim, reduce, **options)
        for target, deterministic in ((out.clone(), False), (out, True)):
            options["deterministic"] = deterministic
            assert scatter_(target, src, ids, case.dim, reduce, **options) is target
            assert_same(target, want, reduce)


@each_case
@pytest.mark.parametrize("name", ["scatter_min", "scatter_max"])
def test_values_and_arg(case, name, device):
    ids = case.ids(device)
    for dtype in NUMBERS:
        src = case.src(dtype, device)
        if dtype.is_floating_point:
            src[torch.rand(src.shape, device=device) < 0.002] = NAN
        arguments = (src, ids, case.dim, case.size)
        assert_same(getattr(scatterops, name)(*arguments), getattr(reference, name)(*arguments))


@each_reduction
def test_full_tiles(reduce, cuda):
    """Tiles reach their largest size only in a large call."""
    case = Case("large", 2_500_000, 40_000, (64,), spread="hot")
    src = case.src(torch.float32, cuda, reduce)
    for index in index_forms(case.ids(cuda), case.size)[::2]:
        arguments = (src, index, 0, case.size, reduce)
        assert_same(scatter(*arguments), reference.scatter(*arguments))


@pytest.mark.parametrize("spread", ["uniform", "hot", "equal", "even runs", "masked"])
@pytest.mark.parametrize(("size", "width"), [(10, 1), (100_000, 1), (500, 3), (100_000, 8)])
def test_long_narrow_sums(size, width, spread, device):
    """Blocks take many batches, their caches overflow, and clearing is a step of its own."""
    length = 2_000_000 if device.type == "cuda" else 200_000
    case = Case("long", length, size, (width,), spread=spread)
    ids = case.ids(device)
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        for reduce in ("sum", "mean"):
            arguments = (case.src(dtype, device), ids, 0, size, reduce)
            want = reference.scatter(*arguments)
            for deterministic in (False, True):
                assert_same(scatter(*arguments, deterministic=deterministic), want, reduce)


@pytest.mark.parametrize("name", ["min", "max"])
def test_long_narrow_choices(name, device):
    """Ties and NaN lie in different tables or tiles, and some groups are in only a few."""
    case = Case("long", 300_000, 2000, (2,), spread="hot")
    ids, src = case.ids(device), case.src(torch.float32, device)
    src[torch.rand(src.shape, device=device) < 0.001] = NAN
    ours, theirs = (getattr(module, f"scatter_{name}") for module in (scatterops, reference))
    assert_same(ours(src, ids, 0, 2100), theirs(src, ids, 0, 2100))
    old = case.values(2100, torch.float32, device)
    old[::7] = NAN
    want = reference.scatter_(old.clone(), src, ids, 0, name)
    assert_same(scatter_(old, src, ids, 0, name), want)


def test_unordered_sums_take_every_layout(device):
    case = Case("", 3000, 40, (8,), (2,), "hot")
    src, old = case.src(torch.float32, device), case.table(torch.float32, device)
    ids = case.ids(device)
    want = reference.scatter_(old.clone(), src, ids, 1)
    for view in layouts(src):
        assert_same(scatter(view, ids, 1, 40), want - old)
    for view in layouts(ids.int()):
        assert_same(scatter(src, view, 1, 40), want - old)
    for view in layouts(old):
        assert_same(scatter_(view, src, ids, 1), want)


@each_reduction
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_layouts_change_no_bit(reduce, dim, device):
    shape = [8, 8, 8]
    shape[dim] = 300
    src, ids = torch.randn(shape, device=device), torch.randint(-1, 7, (300,), device=device)
    want = scatter(src, ids, dim, 8, reduce, deterministic=True)
    for view in layouts(src):
        assert_same(scatter(view, ids, dim, 8, reduce, deterministic=True), want)
    for view in layouts(ids):
        assert_same(scatter(src, view, dim, 8, reduce, deterministic=True), want)
    old = torch.randn(8, 8, 8, device=device)
    want = scatter_(old.clone(), src, ids, dim, reduce, deterministic=True)
    for view in layouts(old):
        assert_same(scatter_(view, src, ids, dim, reduce, deterministic=True), want)


@pytest.mark.parametrize("width", [1, 2, 4, 16])
@pytest.mark.parametrize("length", [5000, 300_000])
def test_every_way_to_ask_for_the_same_bits(length, width, device):
    src, ids = (
        torch.randn(length, width, device=device),
        Case("", length, 99, spread="hot").ids(device),
    )
    first = scatter(src, ids, 0, 99, deterministic=True)
    for _ in range(3):
        assert_same(scatter(src, ids, 0, 99, deterministic=True), first)
        with deterministic_algorithms():
            assert_same(scatter(src, ids, 0, 99), first)
        for view in layouts(src):
            assert_same(scatter(view, ids.int(), 0, 99, deterministic=True), first)


def test_expanded_input(device):
    ones, ids = torch.ones((), device=device), torch.tensor([1], device=device)
    assert scatter(ones.expand(500, 2), ids.expand(500)).tolist() == [[0, 0], [500, 500]]


def test_size_comes_from_the_ids(device):
    src = torch.ones(2, device=device)
    assert scatter(src, torch.tensor([2, -1], device=device)).tolist() == [0, 0, 1]
    assert scatter(src, torch.tensor([-1, -1], device=device)).shape == (0,)


def test_table_update(device):
    table, ids = torch.randn(50, 16, device=device), torch.randint(50, (200,), device=device)
    grad = torch.randn(200, 16, device=device)
    want = table.index_add(0, ids, grad, alpha=-0.1)
    for alpha in (-0.1, torch.tensor(-0.1, dtype=torch.float64, device=device)):
        torch.testing.assert_close(scatter_(table.clone(), grad, ids, alpha=alpha), want)


def test_target_of_more_than_2_to_the_31_rows(device):
    """The rows are empty, but the ids still take the path of 64-bit keys."""
    ids = torch.tensor([2**33, -1, 5], device=device)
    assert scatter(torch.ones(3, 0, device=device), ids).shape == (2**33 + 1, 0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_ties_nan_and_infinity(dtype, device):
    src = torch.tensor([3, 3, 1, NAN, NAN, -INF, -INF, INF], dtype=dtype, device=device)
    ids = torch.tensor([0, 0, 1, 1, 1, 2, 2, 3], device=device)
    for choose in (scatter_min, scatter_max):
        values, arg = choose(src, ids, dim_size=5)
        assert_same(values, src.new_tensor([3, NAN, -INF, INF, 0]))
        assert arg.tolist() == [0, 3, 5, 7, -1]


@pytest.mark.parametrize("width", [33, 64, 320])
@pytest.mark.parametrize("dtype", FLOATS)
def test_ties_nan_and_infinity_in_wide_rows(dtype, width, device):
    choices = torch.tensor([-1, 0, 0, 1, NAN, -INF, INF], dtype=dtype)
    src = choices[torch.randint(len(choices), (200, width))].to(device)
    ids = torch.randint(50, (200,)).to(device)
    for ours, plain in ((scatter_min, reference.scatter_min), (scatter_max, reference.scatter_max)):
        for got, want in zip(ours(src, ids, 0, 50), plain(src, ids, 0, 50), strict=True):
            assert_same(got, want)


def test_nan_in_a_masked_row_reaches_nothing(device):
    src, ids = torch.tensor([NAN, 2], device=device), torch.tensor([-1, 0], device=device)
    assert scatter(src, ids).tolist() == [2]


def test_integers_are_exact(device):
    ids = torch.zeros(2, dtype=torch.int64, device=device)
    assert scatter(torch.tensor([-3, -4], device=device), ids, reduce="mean").item() == -4
    assert scatter(torch.tensor([2**60, 1], device=device), ids).item() == 2**60 + 1
    large = torch.full((2,), 2**31 - 1, dtype=torch.int32, device=device)
    assert scatter(large, ids, reduce="mean").item() == 2**31 - 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_value_and_rounding(dtype, device):
    every = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    src, ids = torch.stack([every, every[torch.randperm(2**16)]]), every.new_zeros(2).long()
    want = (src[0].float() + src[1].float()).to(dtype)
    assert_same(scatter(src, ids, deterministic=True)[0], want)
    narrow_ids = torch.arange(2**16, device=device).repeat(2)
    assert_same(scatter(src.flatten(), narrow_ids, deterministic=True), want)


def test_long_float32_sum_keeps_growing(device):
    length = 2**24 + 2**20
    offsets = torch.tensor([0, length], device=device)
    ones = torch.ones(1, device=device).expand(length)
    assert scatter(ones, Groups.from_offsets(offsets)).item() == length


@pytest.mark.parametrize("width", [1, 2, 4, 8, 16, 48])
def test_assign_and_fill_at_every_byte_width(width, device):
    src = torch.randint(256, (3, width), dtype=torch.uint8, device=device)
    ids = torch.tensor([4, 1, 4], device=device)
    assert_same(scatter(src, ids, reduce="assign"), reference.scatter(src, ids, reduce="assign"))


@each_reduction
@pytest.mark.parametrize("width", [1, 40])
def test_fill(reduce, width, device):
    src = torch.full((2, 3, width), 2.0, device=device, requires_grad=True)
    ids = torch.tensor([2, -1, 0], device=device)
    for index in (ids, Groups(ids, 4)):
        result = scatter(src, index, 1, 4, reduce, fill=-INF)
        assert result[1, :, -1].tolist() == [2, -INF, 2, -INF]
        assert_same(result, reference.scatter(src, ids, 1, 4, reduce, fill=-INF))
        (grad,) = torch.autograd.grad(result, src, torch.ones_like(result))
        assert grad[1, :, -1].tolist() == [1, 0, 1]


@pytest.mark.parametrize("dtype", [*NUMBERS, torch.uint8])
def test_fill_with_arg(dtype, device):
    src, ids = torch.tensor([[3, 5], [2, 2]], device=device)
    for function, value, arg in ((scatter_min, 3, 0), (scatter_max, 5, 1)):
        got = function(src.to(dtype), ids, fill=99)
        assert [one.tolist() for one in got] == [[99, 99, value], [-1, -1, arg]]


@each_reduction
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [1, 3, 16])
def test_float32_into_a_half_table(reduce, dtype, width, device):
    table = torch.randint(-9, 10, (50, width), device=device).to(dtype)
    ids = torch.randint(-1, 50, (120,), device=device)
    src = torch.randint(-300, 300, (120, width), device=device) / 256
    for index in (ids, Groups(ids, 50)):
        for options in ({}, {"alpha": 0.5, "include_self": False}):
            want = reference.scatter_(table.clone(), src, ids, 0, reduce, **options)
            got = scatter_(table.clone(), src, index, 0, reduce, **options)
            assert_same(got, want, "mean" if reduce == "prod" else reduce)
            with scatterops.portable():
                torch.testing.assert_close(
                    scatter_(table.clone(), src, ids, 0, reduce, **options), want
                )


def test_float32_updates_of_a_half_table_are_rounded_once(device):
    """Rounded on its own, the first update would be 1, and either would be lost beside the 256."""
    table = torch.tensor([256.0], dtype=torch.bfloat16, device=device)
    src = torch.tensor([1.001, 0.001], device=device, requires_grad=True)
    out = scatter_(table, src, torch.zeros(2, dtype=torch.int64, device=device))
    out.backward(out.new_tensor([3]))
    assert (table.item(), src.grad.tolist()) == (258, [3, 3])
