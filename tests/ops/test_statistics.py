"""Softmax, logsumexp and the standard deviation by group."""

import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import scatterops
from cases import FLOATS, each_case, index_forms, layouts
from scatterops import (
    reference,
    scatter_log_softmax,
    scatter_logsumexp,
    scatter_softmax,
    scatter_std,
)
from scatterops._debug import check

DENSE = {
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
    "logsumexp": torch.logsumexp,
    "std": torch.std,
}
each_kind = pytest.mark.parametrize("kind", DENSE)
INF = math.inf


def with_gradient(function, src, *rest, create_graph=False):
    src = src.detach().requires_grad_()
    out = function(src, *rest)
    grad = (torch.arange(out.numel(), device=src.device) % 3 + 1).view(out.shape).to(out.dtype)
    return out, torch.autograd.grad(out, src, grad, create_graph=create_graph)[0]


def both(kind, **options):
    return [partial(getattr(ops, f"scatter_{kind}"), **options) for ops in (scatterops, reference)]


@each_case
@each_kind
def test_every_case(case, kind, device):
    ours, theirs = both(kind)
    src = torch.randn(*case.outer, case.length, *case.inner, dtype=torch.float64, device=device)
    for index in index_forms(case.ids(device), case.size):
        want = with_gradient(theirs, src, index, case.dim, case.size)
        assert_close(with_gradient(ours, src, index, case.dim, case.size), want)
    for dtype in FLOATS:
        check.run(ours.func, src.to(dtype), index, case.dim, case.size)


@each_kind
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [5, 8])
def test_even_groups_are_pytorchs_dense_operation(kind, dtype, width, device):
    src = torch.randn(4000, width, device=device).to(dtype)
    ids = torch.arange(4000, device=device) % 8
    want = with_gradient(
        lambda x: DENSE[kind](x.view(500, 8, width), 0).view(-1, width), src.double()
    )
    for got, part in zip(with_gradient(both(kind)[0], src, ids), want, strict=True):
        slack = max(8 * torch.finfo(dtype).eps, 1e-13) * part.abs().max().item()
        assert_close(got.double(), part, atol=4 * slack, rtol=0)


@each_kind
@pytest.mark.parametrize("mean", [1e4, -3e6, 1e30])
def test_large_values(kind, mean, device):
    src, ids = (
        torch.randn(20_000, 4, device=device) + mean,
        torch.randint(5, (20_000,), device=device),
    )
    ours, theirs = both(kind)
    want = with_gradient(theirs, src, ids)
    for create_graph in (False, True):
        assert_close(
            with_gradient(ours, src, ids, create_graph=create_graph), want, atol=2e-5, rtol=1e-4
        )


@pytest.mark.parametrize("create_graph", [False, True])
def test_masked_entries_and_groups(create_graph, device):
    src = torch.tensor([-INF, 5, -INF, -INF, math.nan, 5], device=device)
    ids, half = torch.tensor([0, 0, 1, 1, -1, 0], device=device), math.log(0.5)
    for function, values, grad in [
        (scatter_softmax, [0, 0.5, 0, 0, 0, 0.5], [0, -0.25, 0, 0, 0, 0.25]),
        (scatter_log_softmax, [-INF, half, -INF, -INF, -INF, half], [1, -1, 0, 0, 0, 0]),
        (scatter_logsumexp, [5 - half, -INF, -INF], [0, 0.5, 0, 0, 0, 0.5]),
    ]:
        got = with_gradient(function, src, ids, 0, 3, create_graph=create_graph)
        assert_close(got, (src.new_tensor(values), src.new_tensor(grad)))


@pytest.mark.parametrize("create_graph", [False, True])
def test_deviations_that_are_zero(create_graph, device):
    src = torch.tensor([0.1, 0.1, 0.1, 7, 1, 3, math.nan], device=device)
    ids = torch.tensor([0, 0, 0, 1, 3, 3, -1], device=device)
    for correction, last in ((0, 1), (1, 2**0.5), (1.5, 2), (2, 0)):
        function = partial(scatter_std, correction=correction)
        want = src.new_tensor([0, 0, 0, last]), src.new_tensor([0, 0, 0, 0, -0.5, 0.5, 0]) * last
        assert_close(with_gradient(function, src, ids, create_graph=create_graph), want)


@each_kind
def test_nan_and_infinity_stay_in_their_group(kind, device):
    src = torch.tensor(
        [[1, math.nan], [-INF, math.nan], [2, INF], [INF, INF], [1, 2]], device=device
    )
    got = both(kind)[0](src.flatten(), torch.arange(10, device=device) // 2)
    assert_close(got, DENSE[kind](src, 1).flatten(), equal_nan=True)


@each_kind
def test_second_derivatives(kind, device):
    src = torch.randn(2, 9, 2, dtype=torch.float64, device=device, requires_grad=True)
    function = partial(both(kind)[0], index=torch.arange(9, device=device) % 3, dim=1)
    assert torch.autograd.gradcheck(function, src, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, src, check_fwd_over_rev=True)


@each_kind
def test_layouts_and_runs_give_the_same_bits(kind, device):
    src, ids = torch.randn(3, 3000, 8, device=device), torch.randint(-1, 7, (3000,), device=device)
    want = with_gradient(both(kind)[0], src, ids, 1)
    for view in layouts(src):
        assert_close(with_gradient(both(kind)[0], view, ids, -2), want, atol=0, rtol=0)


@each_kind
def test_bad_input(kind, device):
    ours, src, ids = (
        both(kind)[0],
        torch.ones(2, device=device),
        torch.tensor([0, 5], device=device),
    )
    with pytest.raises(TypeError, match=f"scatter_{kind}: src is torch.int64"):
        ours(ids, ids)
    with pytest.raises(ValueError, match="index has 1 entries"):
        ours(src, ids[:1])
    with pytest.raises(IndexError, match=f"scatter_{kind}: index holds 5"):  # noqa: PT012
        ours(src, ids, 0, 2)
        scatterops.check()


def test_a_bad_correction(device):
    src, ids = torch.ones(2, device=device), torch.tensor([0, 0], device=device)
    with pytest.raises(ValueError, match="correction is nan"):
        scatter_std(src, ids, correction=math.nan)
    with pytest.raises(TypeError, match="correction is None"):
        scatter_std(src, ids, correction=None)
