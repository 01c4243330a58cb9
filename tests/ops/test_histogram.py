"""Histograms, against NumPy."""

import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import scatterops
from cases import FLOATS, NUMBERS, Case, assert_same, each_case, index_forms, layouts
from scatterops import bincount, histogram, reference

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]


def as_array(tensor):
    return (tensor.float() if tensor.dtype in FLOATS[2:] else tensor).detach().cpu().numpy()


def by_numpy(x, bins, span=None, weight=None, **options):
    samples = as_array(x).flatten()
    finite = np.isfinite(samples)
    samples = samples[finite]
    if isinstance(bins, torch.Tensor):
        bins = as_array(bins)
    elif span is None and len(samples):
        span = float(samples.min()), float(samples.max())
    weights = None if weight is None else as_array(weight.double()).flatten()[finite]
    parts = np.histogram(
        samples, bins, span and tuple(map(float, span)), weights=weights, **options
    )
    return tuple(torch.tensor(part, device=x.device) for part in parts)


def assert_as_numpy(x, bins, span=None):
    want = by_numpy(x, bins, span)
    for ops in (scatterops, reference):
        assert_same(ops.histogram(x, bins, span), want)
    ones = torch.ones_like(x, dtype=torch.int64)
    assert_same(histogram(x, bins, span, weight=ones), want)


def around(edges):
    """Each edge, and one step to either side."""
    steps = [edges.nextafter(edges.new_tensor(way)) for way in (-math.inf, math.inf)]
    return torch.cat([edges, *steps])


RANGES = [
    (1, (0, 1)),
    (3, (0.1, 0.7)),
    (20, (-1, 1)),
    (256, (0, 256)),
    (1000, (-3.3, 1e-3)),
    (4096, (-1e30, 3e30)),
    (100, (1000, 1000.01)),
    (7, (1e-42, 9e-42)),
    (50_257, (-5, 5)),
    (70_000, (0.3, 0.9)),
    (1 << 20, (0, 1)),
]


@pytest.mark.parametrize(("bins", "span"), RANGES, ids=str)
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_samples_on_and_beside_every_edge(bins, span, dtype, device):
    edges = by_numpy(torch.zeros(0, dtype=dtype, device=device), bins, span)[1]
    x = around(edges)
    x = x[torch.randperm(len(x), device=device)]
    assert_as_numpy(x, bins, span)
    assert_as_numpy(x, edges)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
@pytest.mark.parametrize("length", [0, 1, 700, 150_001])
def test_every_dtype(dtype, length, device):
    x = (torch.randn(length + 1, device=device) * 25).clamp(-99, 99)
    x = (x.abs() if dtype == torch.uint8 else x).to(dtype)[1:]
    for bins, span in [(10, None), (64, (-32, 32)), (9000, (-20.5, 61))]:
        assert_as_numpy(x, bins, span)
    edges = torch.tensor([-40, -3, 0, 0, 1, 17, 30, 30], device=device)
    for edge_type in (torch.int64, torch.int16, torch.float32, torch.float64):
        assert_as_numpy(x, edges.to(edge_type))


@pytest.mark.parametrize("bins", [5, 3000, 20_000, 300_000])
@pytest.mark.parametrize("spread", ["uniform", "constant", "sorted", "hot"])
def test_every_spread(bins, spread, device):
    x = torch.rand(1_500_000, device=device)
    x = {"uniform": x, "constant": x * 0 + 0.4, "sorted": x.sort().values, "hot": x**40}[spread]
    assert_same(histogram(x, bins, (0, 1)), by_numpy(x, bins, (0, 1)))
    ids = (x * bins).int().clamp(max=bins - 1)
    assert_same(bincount(ids, bins), ids.bincount(minlength=bins))


@given(
    st.sampled_from(FLOATS[:2]),
    st.integers(1, 300),
    st.floats(-(2.0**100), 2.0**100, width=32),
    st.floats(-30, 40),
)
@settings(max_examples=150)
def test_any_range(device, dtype, bins, low, power):
    span = low, low + (abs(low) or 1) * 2**power
    assume(span[1] < 1e38)
    edges = reference.histogram(torch.zeros(0, dtype=dtype, device=device), bins, span)[1]
    x = around(edges)
    assert_same(histogram(x, bins, span), reference.histogram(x, bins, span))
    if (edges.diff() > torch.finfo(dtype).tiny).all():  # or NumPy refuses
        assert_same(histogram(x, bins, span), by_numpy(x, bins, span))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_only_finite_samples_count(dtype, device):
    x = torch.tensor([math.nan, 2, -math.inf, 1, math.inf, 5], dtype=dtype, device=device)
    for samples in (x, x[::2], x[:2]):
        assert_as_numpy(samples, 4)
    everything = torch.tensor([-math.inf, 2, math.inf], device=device)
    for closed in (False, True):
        assert histogram(x, everything, closed=closed)[0].tolist() == [1, 2]


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_the_widest_range(dtype, device):
    x = (
        torch.tensor([-1, -0.6, 0, 0.1, 0.9, 1], dtype=dtype, device=device)
        * torch.finfo(dtype).max
    )
    counts, edges = histogram(x, 4)
    assert (counts.tolist(), edges.isfinite().all()) == ([2, 0, 2, 2], True)


def test_edges_too_close_to_differ(device):
    x = torch.full((9,), 1e10, device=device)
    assert histogram(x, 3)[0].tolist() == [0, 0, 9]
    assert histogram(x, 3, closed=False)[0].tolist() == [0, 0, 0]


def test_more_bins_than_a_float_counts(device):
    x, bins = torch.rand(5000, device=device), 2**24 + 2**22
    assert_same(histogram(x, bins, (0, 1)), reference.histogram(x, bins, (0, 1)))


def test_int64_edges_are_compared_exactly(device):
    x = torch.tensor([-(2**63), 2**62, 2**62 + 1, 2**63 - 1], device=device)
    assert histogram(x, x)[0].tolist() == [1, 1, 2]


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_weights_and_density(dtype, deterministic, device):
    x, weight = (
        torch.randn(70, 900, device=device),
        (torch.rand(70, 900, device=device) * 9).to(dtype),
    )
    rounding = {"rtol": 1e-5 if dtype.itemsize > 2 else 1e-2, "atol": 0}
    for bins in (30, torch.tensor([-2, -0.3, 0, 0.1, 3], device=device)):
        got = histogram(x, bins, weight=weight, deterministic=deterministic)[0]
        assert_close(got, by_numpy(x, bins, None, weight)[0].to(dtype), **rounding)
        for weights in (None, weight):
            got = histogram(x, bins, weight=weights, density=True, deterministic=deterministic)
            assert_close(got, by_numpy(x, bins, None, weights, density=True), rtol=1e-5, atol=0)


def test_weighted_counts_keep_their_bits(device):
    weight = torch.tensor([1e8, 1, -1e8], device=device).repeat(20_000)
    x = torch.rand_like(weight)
    runs = [histogram(x, 3, weight=weight, deterministic=True)[0] for _ in range(20)]
    assert all(torch.equal(run, runs[0]) for run in runs)


def test_only_the_weight_has_a_gradient(device):
    x = torch.tensor([0.5, 3, 1.5], device=device, requires_grad=True)
    weight = torch.ones_like(x, requires_grad=True)
    counts, edges = histogram(x, 2, (0, 2), weight=weight)
    (counts * edges[1:]).sum().backward()
    assert (weight.grad.tolist(), x.grad, edges.requires_grad) == ([1, 0, 2], None, False)


def test_layouts(device):
    x, weight = torch.randn(300, 70, device=device), torch.randint(9, (300, 70), device=device)
    want, weighted = by_numpy(x, 17), histogram(x, 17, weight=weight)
    for view in layouts(x):
        assert_same(histogram(view, 17), want)
        assert_same(histogram(view, 17, weight=weight), weighted)
    for edges in layouts(want[1]):
        assert_same(histogram(x, edges), want)
    for view in (x[:, 3], x[0, 0], x[0].expand(50, 70), torch._neg_view(x)):
        assert_as_numpy(view.resolve_neg(), 5)
        assert_same(histogram(view, 5), histogram(view.clone(), 5))


@each_case
def test_bincount(case, device):
    weight = Case("", case.length, case.size).src(torch.float32, device)
    for index in index_forms(case.ids(device), case.size):
        for size in (case.size, None):
            for options in ({}, {"weight": weight}):
                assert_same(
                    bincount(index, size, **options), reference.bincount(index, size, **options)
                )


@pytest.mark.parametrize("dtype", [*INTEGERS, torch.uint16], ids=str)
def test_bincount_of_every_integer_type(dtype, device):
    ids = torch.randint(127, (70_001,), device=device)
    for view in (slice(1, None), slice(None, None, 3)):
        assert_same(bincount(ids.to(dtype)[view]), ids[view].bincount())


@pytest.mark.parametrize("bad", [5, -2])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int64], ids=str)
def test_bincount_reports_a_bad_id(bad, dtype, device):
    ids = torch.zeros(50_000, dtype=dtype, device=device)
    ids[777] = bad
    with pytest.raises(IndexError, match=f"bincount: index holds {bad} at position 777"):  # noqa: PT012
        bincount(ids, 5)
        scatterops.check()


def test_a_captured_call_reports_falling_edges(cuda):
    x, edges = torch.ones(3, device=cuda), torch.tensor([0.0, 1, 2], device=cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counts, _ = histogram(x, edges)
    graph.replay()
    assert counts.tolist() == [0, 3]
    edges[2] = 0.5
    graph.replay()
    with pytest.raises(IndexError, match="edges falls, or holds NaN, after position 1"):
        scatterops.check()


# Each takes the float32 samples 0, 1, 2, 3.
REFUSALS = [
    (lambda x: histogram(x, 0), ValueError, "bins is 0"),
    (lambda x: histogram(x, 2**31), ValueError, "bins is 2147483648"),
    (lambda x: histogram(x, 2.0), TypeError, "bins is 2.0"),
    (lambda x: histogram(x, 2, (1, 0)), ValueError, "range goes from 1 to 0"),
    (lambda x: histogram(x, 2, (0, math.inf)), ValueError, "range goes from 0 to inf"),
    (lambda x: histogram(x, 2, (math.nan, 1)), ValueError, "range goes from nan"),
    (lambda x: histogram(x, 2, (0, 1e39)), ValueError, "finite in float32"),
    (lambda x: histogram(x, 2, (0, 1, 2)), ValueError, "needs to be 2 numbers"),
    (lambda x: histogram(x, x % 3), ValueError, "from 2.0 to 0.0 at position 2"),
    (lambda x: histogram(x, x / x), ValueError, "from nan to 1.0"),
    (lambda x: histogram(x, x[:1]), ValueError, "two edges or more"),
    (lambda x: histogram(x, x, (0, 1)), ValueError, "range needs to be None"),
    (lambda x: histogram(x, x.to("meta")), ValueError, "bins is on meta"),
    (lambda x: histogram(x > 0), TypeError, "x is torch.bool"),
    (lambda x: histogram(x, weight=x[:3]), ValueError, r"weight has shape \[3\]"),
    (lambda x: histogram(x, weight=x > 0), TypeError, "weight is torch.bool"),
    (lambda x: histogram(x, closed="left"), TypeError, "closed is 'left'"),
    (lambda x: histogram(x[0].expand(2**31), weight=x[0].expand(2**31)), ValueError, "the limit"),
    (lambda x: bincount(x), TypeError, "index is torch.float32"),
    (lambda x: bincount(x.long()[None]), ValueError, "one dimension"),
    (lambda x: bincount(x.long(), -1), ValueError, "size is -1"),
    (lambda x: bincount(x.long() << 40), ValueError, "size is 3298534883329"),
    (lambda x: bincount(x.long(), weight=x[:, None]), ValueError, r"weight has shape \[4, 1\]"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_refusals(call, error, message, device):
    with pytest.raises(error, match=message):
        call(torch.arange(4.0, device=device))


@pytest.mark.parametrize("edges", [[0, 0.1, 1], (0, 1, 2), range(3), np.array([1, 0.1, 0])[::-1]])
def test_edges_as_numpy_takes_them(edges, device):
    x = np.array([0, 0.1, 0.5, 1, 2], np.float32)
    counts, given = histogram(torch.from_numpy(x).to(device), edges)
    assert [counts.tolist(), given.tolist()] == [one.tolist() for one in np.histogram(x, edges)]
