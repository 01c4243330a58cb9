"""Indices so long that the GPU splits them into buckets of ids, and crowded buckets into parts."""

import pytest
import torch

import scatterops
from cases import Case, assert_same, layouts
from scatterops import Groups, reference, scatter, scatter_

NAN, INF = torch.nan, torch.inf
LENGTH = 1_600_000

# Each case has a last tile that is not full, but for the one with even runs.
LONG_CASES = [
    Case("uniform", LENGTH, 70_001),
    Case("hot", LENGTH, 200_000, spread="hot"),
    Case("equal", LENGTH, 100_000, spread="equal"),
    Case("in order", 1 << 21, 1 << 17, spread="even runs"),
    Case("masked", LENGTH, 1 << 16, spread="masked"),
    Case("all masked", LENGTH, 70_000, spread="all masked"),
    Case("the most ranked groups of an H100", 1_700_000, 1_692_671),
    Case("few groups", LENGTH, 3),
]
each_long_case = pytest.mark.parametrize(
    "case", LONG_CASES, ids=lambda case: case.name.replace(" ", "_")
)


def exact_sums(src, ids, size):
    spare = ids.where(ids >= 0, size).cpu()
    sums = torch.zeros(size + 1, *src.shape[1:], dtype=torch.float64)
    return sums.index_add_(0, spare, src.cpu().double())[:-1].to(src.device)


def assert_same_signs(got, want):
    assert_same(got, want)
    assert torch.equal(got.signbit() & ~got.isnan(), want.signbit() & ~want.isnan())


@each_long_case
def test_groups_and_ranks(case, device):
    ids = case.ids(device)
    keys, order = ids.where(ids >= 0, case.size).sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(case.size + 1, device=device))
    ranks = torch.empty_like(ids)
    ranks[order] = torch.arange(len(ids), device=device) - offsets[keys]
    for given in (ids, ids.int(), torch.stack([ids, ids], 1)[:, 1]):
        groups = Groups(given, case.size)
        assert_same((groups.order, groups.offsets, groups.index), (order, offsets, ids))
        assert_same(scatterops.group_rank(given, case.size), ranks.where(ids >= 0, -1))
    src = torch.randint(-9, 10, (len(ids), 2), device=device).double()
    for index in (ids, groups):
        got = scatter(src, index, 0, case.size, deterministic=True)
        assert_same(got, exact_sums(src, ids, case.size))


def test_a_sort_with_more_cells_than_a_block_scans_at_once(cuda):
    ids = torch.randint(1_200_000, (5_000_000,), device=cuda)
    ids[::50] = 1_199_999
    groups = Groups(ids, 1_200_000)
    assert_same((groups.order, groups.counts), (ids.argsort(stable=True), ids.bincount()))


@each_long_case
def test_reproducible_sums_and_means(case, device):
    ids = case.ids(device)
    counts = exact_sums(torch.ones_like(ids), ids, case.size).clamp(1)[:, None]
    for dtype, width in ((torch.float32, 1), (torch.bfloat16, 3), (torch.float16, 2)):
        src = torch.randint(-9, 10, (len(ids), width), device=device).to(dtype)
        sums = exact_sums(src, ids, case.size)
        for reduce, want in (("sum", sums), ("mean", sums / counts)):
            got = scatter(src, ids, 0, case.size, reduce, deterministic=True)
            assert_same(got, want.to(dtype), reduce)
        old = torch.randint(-9, 10, sums.shape, device=device).float()
        got = scatter_(old.clone(), src, ids, alpha=-2, deterministic=True)
        assert_same(got, (old - 2 * sums).float())


@pytest.mark.parametrize("spread", ["uniform", "hot", "even runs"])
def test_each_group_keeps_its_own_digits(spread, device):
    """Neighbouring groups hold numbers from the subnormal to near the largest."""
    ids = Case("", 400_000, 20_000, spread=spread).ids(device)
    scales = 2.0 ** torch.randint(-140, 105, (20_000,), device=device).double()
    src = (torch.randn(len(ids), device=device) * scales[ids]).float()
    want, largest = (
        exact_sums(src, ids, 20_000),
        reference.scatter(src.abs(), ids, 0, 20_000, "max"),
    )
    got = scatter(src, ids, 0, 20_000, deterministic=True)
    rounding = want.abs() * 2**-24 + largest.double() * 2**-28 + 2**-150
    assert ((got - want).abs() <= rounding).all()
    for view in layouts(src):
        assert_same(scatter(view, ids.int(), 0, 20_000, deterministic=True), got)


def test_special_terms_stay_in_their_groups(device):
    length, size = 300_000, 1000
    ids, src = torch.randint(8, size, (length,)), torch.ones(length)
    ids[::2] = 0  # a group of several parts
    special = [(0, INF), (1, NAN), (2, -INF), (2, 5), (3, INF), (3, -INF), (4, 3e38), (4, 3e38)]
    places = torch.randperm(length)[: len(special)]
    ids[places], src[places] = map(torch.tensor, zip(*special, strict=True))
    want = exact_sums(src, ids, size).float()
    assert_same(want[:6], torch.tensor([INF, NAN, -INF, NAN, INF, 0]))
    got = scatter(src.to(device), ids.to(device), 0, size, deterministic=True)
    assert_same(got.cpu(), want)


def test_an_update_leaves_other_rows_as_they_are(cuda):
    ids = torch.randint(500, (100_000,), device=cuda) * 2
    old = torch.full((1000,), -0.0, device=cuda)
    got = scatter_(old.clone(), torch.zeros(len(ids), device=cuda), ids, deterministic=True)
    assert_same_signs(got, old.index_fill(0, ids, 0))


@each_long_case
@pytest.mark.parametrize("name", ["scatter_min", "scatter_max"])
def test_min_and_max(name, case, device):
    """Rising values make every entry a new winner, and the two zeros tie."""
    ids, choices = case.ids(device), torch.tensor([-0.0, 0.0, -1, 1, NAN], device=device)
    rising = torch.arange(len(ids), device=device).float()
    zeros = choices[torch.randint(2, (len(ids),))]
    ties = choices[(torch.rand(len(ids)) ** 8 * 4.01).long()]
    for src in (rising, zeros, ties):
        (values, arg), (want, want_arg) = (
            getattr(module, name)(src, ids, 0, case.size) for module in (scatterops, reference)
        )
        assert_same((values, arg), (want, want_arg))
        assert_same_signs(values, src[arg].where(arg >= 0, 0))


@each_long_case
def test_assign(case, device):
    ids = case.ids(device)
    arguments = (torch.randn(len(ids), 3, device=device), ids, 0, case.size, "assign")
    assert_same(scatter(*arguments), reference.scatter(*arguments))


@pytest.mark.parametrize("reduce", ["min", "max", "assign"])
@pytest.mark.parametrize("include_self", [True, False])
def test_selecting_in_place(reduce, include_self, device):
    case = Case("", 3000, 1500, (3,), (2,), "masked")
    ids = case.ids(device)
    for old_type, dtype in [(torch.int32,) * 2, (torch.half,) * 2, (torch.float32, torch.bfloat16)]:
        old, arguments = case.table(old_type, device), (case.src(dtype, device), ids, 1, reduce)
        want = reference.scatter_(old.clone(), *arguments, include_self=include_self)
        for view in layouts(old):
            assert_same(scatter_(view, *arguments, include_self=include_self), want)


@pytest.mark.parametrize("bad", [-2, 70_000, 2**32])
def test_a_bad_id_is_reported(bad, device):
    ids, src = torch.randint(70_000, (LENGTH,), device=device), torch.ones(LENGTH, device=device)
    ids[777_777] = bad
    for call in (
        lambda: scatter(src, ids, 0, 70_000, deterministic=True),
        lambda: scatter(src, ids, 0, 70_000, "max"),
        lambda: scatterops.group_rank(ids, 70_000),
        lambda: Groups(ids, 70_000),
    ):
        with pytest.raises(IndexError, match=rf"{bad}\D.*777777|777777\D.*{bad}"):  # noqa: PT012
            call()
            scatterops.check()


@pytest.mark.parametrize(
    ("bins", "bounds"),
    [(1 << 20, (-1, 1)), (100_003, (0.3, 0.9)), (700_000, (1000, 1001)), (60_000, None)],
)
def test_histogram_of_many_bins(bins, bounds, cuda):
    """Samples lie on the edges, and next to them. In the third range, many edges are equal."""
    x = torch.randn(9_000_001, device=cuda) * 0.4 + (bounds or [0])[0]
    x[:3] = torch.tensor([NAN, INF, -INF])
    edges = scatterops.histogram(x, bins, bounds)[1]
    near = torch.cat([edges, edges[1:].nextafter(edges[:-1]), edges[:-1].nextafter(edges[1:])])
    x = torch.cat([x, near, torch.full((300_000,), edges[bins // 2].item(), device=cuda)])
    inside = x[(x >= edges[0]) & (x <= edges[-1])]
    want = (torch.searchsorted(edges, inside, right=True) - 1).clamp(max=bins - 1)
    assert_same(scatterops.histogram(x, bins, bounds), (want.bincount(minlength=bins), edges))


@pytest.mark.parametrize("spread", ["uniform", "hot", "equal", "masked"])
def test_bincount_of_many_ids(spread, cuda):
    ids = Case("", 9_009_000, 300_000, spread=spread).ids(cuda)
    want = (ids + 1).bincount(minlength=300_001)[1:]
    for given in (ids, ids.int()):
        assert_same(scatterops.bincount(given, 300_000), want)


@pytest.mark.parametrize("distinct", [1000, 3_000_000])
def test_many_keys(distinct, cuda):
    """The larger number overflows the part of the hash table that keys try first."""
    keys = torch.randint(distinct, (4_500_000,), device=cuda) * 0x2545F4914F6CDD1D
    want, ids = keys.unique(return_inverse=True)
    for size in (None, len(want)):
        groups = Groups.from_keys(keys, size)
        assert_same((groups.keys, groups.index), (want, ids))
