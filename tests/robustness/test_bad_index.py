"""The CPU refuses a bad index at once. CUDA skips it, and raises later."""

from functools import partial

import pytest
import torch

import scatterops
from cases import each_reduction, run_python
from scatterops import Groups, gather, group_rank, scatter, scatter_, scatter_max


def ones(ids, *shape):
    return torch.ones(shape, device=ids.device)


def assert_raises(message, call, *arguments):
    with pytest.raises(IndexError, match=message):  # noqa: PT012
        call(*arguments)
        scatterops.check()
    scatterops.check()  # it is raised once


CALLS = {
    "gather": lambda ids: gather(ones(ids, 2, 4), ids),
    "scatter": lambda ids: scatter(ones(ids, 3, 4), ids, 0, 2),
    "scatter_": lambda ids: scatter_(ones(ids, 2), ones(ids, 3), ids),
    "scatter_max": lambda ids: scatter_max(ones(ids, 3), ids, 0, 2),
    "group_rank": lambda ids: group_rank(ids, 2),
    "to_padded": lambda ids: scatterops.to_padded(ones(ids, 3, 4), ids, 2, 2),
    "from_padded": lambda ids: scatterops.from_padded(ones(ids, 2, 2), ids),
    "Groups": lambda ids: Groups(ids, 2),
    "Groups.from_sorted": lambda ids: Groups.from_sorted(ids, 2),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("bad", [2, 5, -2, 2**32, -(2**63)])
def test_names_operation_value_and_bound(name, bad, device):
    message = f"^{name}: index holds {bad} at position 1, out of range for size 2"
    assert_raises(message, CALLS[name], torch.tensor([0, bad, 1], device=device))
    ids = torch.tensor([0, 0, 1], device=device)
    assert scatter(ones(ids, 3), ids).tolist() == [2, 1]


@pytest.mark.parametrize("size", [30, 3000, 300_000])
@pytest.mark.parametrize("length", [5000, 50_000])
def test_is_found_on_every_path(length, size, device):
    ids = torch.randint(size, (length,), device=device)
    ids[-3] = size
    message = f"holds {size} at position {length - 3}"
    assert_raises(message, group_rank, ids, size)
    for width in (1, 4, 300):
        for deterministic in (False, True):
            call = partial(scatter, dim_size=size, deterministic=deterministic)
            assert_raises(message, call, ones(ids, length, width), ids)


def test_a_rank_without_size_refuses_negative_ids(device):
    assert_raises("holds -2 at position 1", group_rank, torch.tensor([2**62, -2], device=device))


def test_is_found_where_there_is_nothing_to_move(device):
    ids = torch.tensor([3], device=device)
    assert_raises("holds 3", gather, ones(ids, 2, 0), ids)
    assert_raises("holds 3", gather, ones(ids, 0, 4), ids)
    assert_raises("holds 3", scatter, ones(ids, 1, 0), ids, 0, 2)


@pytest.mark.parametrize(
    ("build", "values", "message"),
    [
        (Groups.from_sorted, [0, 2, 1], "index holds 1 at position 2, after 2"),
        (Groups.from_sorted, [0, -1, 1], "index holds 1 at position 2, after -1"),
        (Groups.from_offsets, [0, 3, 2], "offsets holds 2 at position 2, after 3"),
        (Groups.from_offsets, [0, 2, 9], "offsets holds 9 at position 2, out of range .* 4"),
        (Groups.from_offsets, [-1, 2, 4], "offsets holds -1 at position 0, out of range .* 4"),
    ],
)
def test_disorder(build, values, message, device):
    assert_raises(message, build, torch.tensor(values, device=device), 4)


@each_reduction
def test_cpu_changes_nothing(reduce):
    out, ids = torch.full((3,), 7.0), torch.tensor([0, 1, 3])
    assert_raises("holds 3", scatter_, out, ones(ids, 3), ids, 0, reduce)
    assert_raises("holds 3", scatter_, out, ones(ids, 300), ids.repeat_interleave(100), 0, reduce)
    assert_raises("holds 3", lambda: gather(ones(ids, 3), ids, out=out))
    assert out.tolist() == [7, 7, 7]


def test_cuda_skips_the_entry_and_backward_is_silent(cuda):
    ids = torch.tensor([0, 5, 1], device=cuda)
    for call, want, gradient in [
        (lambda src: scatter(src, ids, 0, 2, "mean"), [1, 1], [1, 0, 1]),
        (lambda src: gather(src, ids), [1, 0, 1], [1, 1, 0]),
    ]:
        src = ones(ids, 3).requires_grad_()
        result = call(src)
        assert_raises("holds 5", scatterops.check)
        result.sum().backward()
        assert (result.tolist(), src.grad.tolist()) == (want, gradient)


def test_cuda_groups_stay_usable(cuda):
    for build, values, want in [
        (Groups.from_sorted, [0, 2, 1, 3], [1, 0, 1, 0]),
        (Groups.from_offsets, [0, 3, 2, 9], [3, 0, 1]),
    ]:
        groups = build(torch.tensor(values, device=cuda), 4)
        assert_raises("holds", scatterops.check)
        assert scatter(torch.ones(4, device=cuda), groups).tolist() == want


def test_a_later_cuda_call_raises_before_it_launches(cuda):
    ids, out = torch.tensor([0], device=cuda), torch.zeros(1, device=cuda)
    gather(out, torch.full((1_000_000,), 7, device=cuda))
    torch.cuda.synchronize()
    assert scatter(torch.ones(1), ids.cpu()).item() == 1  # a CPU call does not look
    assert_raises("^gather: index holds 7", scatter_, out, ones(ids, 1), ids)
    assert out.item() == 0


def test_a_fault_pending_at_exit_is_printed(cuda):
    program = (
        "import torch, scatterops\n"
        "scatterops.gather(torch.ones(2).cuda(), torch.tensor([5]).cuda())"
    )
    assert "gather: index holds 5" in run_python("-c", program).stderr
