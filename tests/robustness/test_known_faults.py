"""Faults that users have met in other scatter libraries."""

import pytest
import torch

import scatterops
from scatterops import (
    add_many_,
    gather,
    histogram,
    scatter,
    scatter_,
    scatter_elements,
    scatter_max,
    scatter_nd,
)


def one_group(length, device):
    return torch.zeros(length, dtype=torch.int64, device=device)


def gradient(values, ids, reduce, device):
    src = torch.tensor(values, dtype=torch.float32, device=device, requires_grad=True)
    result = scatter(src, torch.tensor(ids, device=device), 0, 2, reduce)
    result.sum().backward()
    return result.tolist(), src.grad.tolist()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_sums_do_not_stall(dtype, device):
    src = (torch.arange(8192, device=device) % 2).to(dtype)
    assert scatter(src, one_group(8192, device), reduce="mean").item() == 0.5


@pytest.mark.parametrize("width", [1, 64])
def test_sums_keep_their_bits(width, device):
    src = torch.tensor([1e8, 1, -1e8], device=device).repeat(20_000)[:, None].repeat(1, width)
    ids = one_group(len(src), device)
    runs = [scatter(src, ids, deterministic=True).view(torch.int32) for _ in range(20)]
    assert all(torch.equal(run, runs[0]) for run in runs)


def test_entries_can_be_masked(device):
    assert gradient([1, 2, 4], [0, -1, 0], "sum", device) == ([5, 0], [1, 0, 1])


def test_gradient_of_a_product_at_zero(device):
    assert gradient([0, 3, 5], [0, 0, 0], "prod", device) == ([0, 1], [15, 0, 0])


def test_the_fill_is_no_tie(device):
    assert gradient([0, -1, -2], [0, 0, 0], "max", device) == ([0, 0], [1, 0, 0])


def test_empty_input(device):
    src, ids = torch.empty(0, device=device), one_group(0, device)
    assert scatter(src, ids, 0, 2, "max").tolist() == [0, 0]
    assert scatter(src, ids, 0, 2, "prod").tolist() == [1, 1]


def test_scatter_nd_wraps_and_checks_each_coordinate(device):
    data, nine = (
        torch.tensor([[1, 2, 3], [4, 5, 6]], device=device),
        torch.tensor([9], device=device),
    )
    assert scatter_nd(data, data.new_tensor([[1, -1]]), nine).tolist() == [[1, 2, 3], [4, 5, 9]]
    with pytest.raises(IndexError):  # noqa: PT012
        scatter_nd(data, data.new_tensor([[0, 3]]), nine)
        scatterops.check()


def test_integers_are_not_reduced_as_floats(device):
    data, indices, updates = torch.tensor([[5, -4], [1, 1], [3, 2]], dtype=torch.int32).to(device)
    assert scatter_elements(data, indices, updates, 0, "mul").tolist() == [5, -24]


def test_no_bin_past_the_end(device):
    x = torch.tensor([1 - 2**-53], dtype=torch.float64, device=device)
    assert histogram(x, 20, (-1, 1))[0].tolist() == [0] * 19 + [1]


def test_counts_do_not_stop_growing(device):
    assert histogram(torch.zeros(2**24 + 8, device=device))[0].max().item() == 16_777_224


def test_weights_at_the_upper_edge(device):
    x, weight = torch.tensor([[0.5, 1.5, 1.5, 2], [1, 2, 4, 8]], device=device)
    assert histogram(x, 2, (0, 2), weight=weight)[0].tolist() == [1, 14]
    assert histogram(x, 2, (0, 2), weight=weight, closed=False)[0].tolist() == [1, 6]


def test_an_empty_tensor_does_not_drop_the_batch(device):
    dsts, srcs = (
        [torch.tensor(one, device=device) for one in (first, [])] for first in ([1, 2], [10, 20])
    )
    add_many_(dsts, srcs)
    assert [dst.tolist() for dst in dsts] == [[11, 22], []]


def test_no_work_is_lost_past_the_grid(device):
    table, ones = torch.zeros(2048, 32_768, device=device), torch.ones(32_768, device=device)
    add_many_(table.unbind(), [ones] * 2048)
    assert table.aminmax() == (1, 1)


def test_offsets_past_32_bits(device):
    """Reaches past element 2^31 of memory that is mostly never touched."""
    src = torch.empty(3, 2**30 + 8, dtype=torch.bfloat16, device=device)[:, :128].zero_()
    src[-1] = 7
    values, arg = scatter_max(src, one_group(3, device))
    assert (values.unique().tolist(), arg.unique().tolist()) == ([7], [2])
    last = torch.tensor([2], device=device)
    assert gather(scatter_(src, values, last), last).unique().tolist() == [14]
