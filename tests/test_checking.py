"""SCATTEROPS_CHECK=1."""

from functools import partial

import pytest
import torch

import scatterops
from cases import OPAQUE, each_reduction, index_forms, run_python
from clouds import GRID, Cloud
from scatterops import _checking, _native

# The switch is read on import, so these are the operations as it would leave them.
gather, group_rank, scatter, scatter_, scatter_max = (
    partial(_checking.run, getattr(scatterops, name))
    for name in ("gather", "group_rank", "scatter", "scatter_", "scatter_max")
)


def spoil(monkeypatch, name, tensor_of):
    real = getattr(_native, name)

    def spoiled(*arguments, **options):
        result = real(*arguments, **options)
        tensor_of(result, arguments).view(-1)[0] += 1
        return result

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
        ("common_call", "gather: the result differs", gather),
        ("scatter", r"scatter: the result differs .* at \[0\] it is 3.0, not 2.0", scatter),
        ("scatter", "scatter_max: values differs", scatter_max),
        ("scatter", "scatter_: the result", lambda src, ids: scatter_(src.clone(), src, ids)),
    ],
)
def test_a_wrong_result_raises(step, message, call, monkeypatch, device):
    spoil(monkeypatch, step, lambda result, _: result)
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(3, device=device), torch.tensor([0, 0, 1], device=device))


def test_wrong_ranks_raise(monkeypatch, device):
    spoil(monkeypatch, "group_rank", lambda _, arguments: arguments[1])
    with pytest.raises(RuntimeError, match="group_rank: the result differs"):
        group_rank(torch.tensor([0, 0, 1], device=device))


def test_right_voxels_pass_and_wrong_ones_raise(monkeypatch, device):
    points = Cloud("", 3000, 0, 0, spread="crowded").points(device)
    coords = _checking.run(scatterops.voxel_coords, points, GRID)
    _checking.run(scatterops.ravel_index, coords, GRID.shape[::-1])
    _checking.run(scatterops.points_to_voxels, points, coords)
    groups = _checking.run(scatterops.Groups.from_keys, coords, 99)
    padded, _ = _checking.run(scatterops.to_padded, points, groups, capacity=3)
    _checking.run(scatterops.from_padded, padded, groups)
    means = partial(_checking.run, scatterops.voxelize, [points] * 2, GRID, 500, 99, reduce="mean")
    means()
    spoil(monkeypatch, "common_voxelize", lambda result, _: result[0])
    with pytest.raises(RuntimeError, match="voxelize: features differs"):
        means()


@pytest.mark.parametrize("reduction", ["none", "add", "mul"])
def test_right_updates_pass_and_wrong_ones_raise(reduction, monkeypatch, device):
    data, updates = torch.randn(9, 4, device=device), torch.randn(200, 4, device=device)
    indices = torch.randint(-9, 9, (200, 4), device=device)
    _checking.run(scatterops.scatter_elements, data, indices, updates, 0, reduction)
    _checking.run(scatterops.gather_elements, data, indices)
    update = partial(
        _checking.run, scatterops.scatter_nd_, data, indices[:, :1], updates, reduction
    )
    update()
    spoil(monkeypatch, "scatter_nd", lambda _, arguments: arguments[0])
    with pytest.raises(RuntimeError, match="scatter_nd_: the result differs"):
        update()


def test_right_histograms_pass_and_wrong_ones_raise(monkeypatch, device):
    x = torch.randn(9000, device=device)
    for weight in (None, x, x.half()):
        _checking.run(scatterops.bincount, x.abs().long(), weight=weight)
        for density in (False, True):
            _checking.run(scatterops.histogram, x, 30, weight=weight, density=density)
    spoil(monkeypatch, "bin_samples", lambda _, arguments: arguments[0])
    with pytest.raises(RuntimeError, match="histogram: counts differs"):
        _checking.run(scatterops.histogram, x)


def test_right_pairs_pass_and_wrong_ones_raise(monkeypatch, device):
    monkeypatch.setattr(_checking, "ENABLED", True)
    dst, src = torch.zeros(3, device=device), torch.ones(3, device=device)
    pairs = scatterops.TensorPairs([dst, dst[1:]], [src, src[1:]])
    pairs.add_(2)
    assert dst.tolist() == [2, 4, 4]
    monkeypatch.setattr(_native.Plan, "run", lambda *_: None)
    with pytest.raises(RuntimeError, match="add_: pair 0 differs"):
        pairs.add_()


def test_right_messages_pass_and_wrong_ones_raise(monkeypatch, device):
    ends, x = torch.randint(-1, 9, (2, 500), device=device), torch.randn(9, 4, device=device)
    edges = scatterops.Edges.__new__(scatterops.Edges)
    _checking.run(scatterops.Edges.__init__, edges, *ends, 9)
    weight = torch.randn(500, device=device)
    for reduce in ("max", "mean"):
        _checking.run(scatterops.gather_scatter, x.half(), edges, reduce, weight=weight)
    for step, name, arguments in [
        ("gather_scatter", "gather_scatter", (x, edges)),
        ("statistic", "scatter_softmax", (weight, edges.dst)),
    ]:
        spoil(monkeypatch, step, lambda _, given: given[0])
        with pytest.raises(RuntimeError, match=f"{name}: the result differs"):
            _checking.run(getattr(scatterops, name), *arguments)


def test_a_bad_index_raises_at_once(device):
    with pytest.raises(IndexError, match="gather: index holds 5"):
        gather(torch.ones(2, device=device), torch.tensor([5], device=device))


def test_the_environment_turns_it_on():
    """Calls pass, compiled ones too, until a kernel is spoiled."""
    program = """
import torch, scatterops
ids = torch.tensor([0, 0, 1])
print(torch.compile(scatterops.group_rank, backend="eager", fullgraph=True)(ids).tolist())
print(scatterops.Groups.from_sorted(ids).rank.tolist())
real = scatterops._native.group
scatterops._native.group = lambda *given: (real(*given), given[1][3].add_(1))
try:
    scatterops.Groups(ids)
except RuntimeError as error:
    print(error)
"""
    printed = run_python("-c", program, SCATTEROPS_CHECK="1").stdout
    assert printed.startswith("[0, 1, 0]\n[0, 1, 0]\nGroups: order differs")
