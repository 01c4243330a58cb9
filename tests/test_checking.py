"""SCATTEROPS_CHECK=1."""

import pytest
import torch

from cases import OPAQUE, each_reduction, index_forms, run_python
from scatterops import Groups, _checking, _native, gather, scatter, scatter_, scatter_max


@pytest.fixture(autouse=True)
def _enabled(monkeypatch):
    monkeypatch.setattr(_checking, "ENABLED", True)


def spoil(monkeypatch, name, tensor_of):
    real = getattr(_native, name)

    def spoiled(*arguments):
        real(*arguments)
        tensor_of(arguments).view(-1)[0] += 1

    monkeypatch.setattr(_native, name, spoiled)


@each_reduction
def test_right_results_pass_and_keep_their_gradient(reduce, device):
    src = torch.randn(2000, 4, device=device, requires_grad=True)
    for index in index_forms(torch.randint(-1, 90, (2000,), device=device), 99):
        table = scatter_(scatter(src, index, 0, 99, reduce), src, index, 0, reduce, alpha=0.5)
        assert gather(table + scatter_max(src, index, 0, 99)[0], index).requires_grad


@pytest.mark.parametrize("dtype", OPAQUE)
def test_copies_of_any_type_pass(dtype, device):
    src, ids = torch.ones(2, device=device).to(dtype), torch.tensor([1, -1], device=device)
    assert gather(scatter_(src.clone(), src, ids, reduce="assign"), ids).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("step", "message", "call"),
    [
        ("gather", "gather: the result differs", gather),
        ("scatter", r"scatter: the result differs .* at \[0\] it is 3.0, not 2.0", scatter),
        ("scatter", "scatter_max: values differs", scatter_max),
        ("scatter", "scatter_: the result", lambda src, ids: scatter_(src.clone(), src, ids)),
    ],
)
def test_a_wrong_result_raises(step, message, call, monkeypatch, device):
    spoil(monkeypatch, step, lambda arguments: arguments[1])
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(3, device=device), torch.tensor([0, 0, 1], device=device))


def test_wrong_groups_raise(monkeypatch, device):
    spoil(monkeypatch, "group", lambda arguments: arguments[1].order)
    with pytest.raises(RuntimeError, match="Groups: order differs"):
        Groups(torch.tensor([0, 0, 1], device=device))


def test_a_bad_index_raises_at_once(device):
    with pytest.raises(IndexError, match="gather: index holds 5"):
        gather(torch.ones(2, device=device), torch.tensor([5], device=device))


def test_the_environment_turns_it_on():
    program = "import scatterops; print(scatterops._checking.ENABLED)"
    assert run_python("-c", program, SCATTEROPS_CHECK="1").stdout == "True\n"
