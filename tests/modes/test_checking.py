"""SCATTEROPS_CHECK=1."""

from functools import partial
from operator import attrgetter

import pytest
import torch
from torch.utils._pytree import tree_leaves

import scatterops
from cases import OPAQUE, each_reduction, index_forms, run_python
from clouds import GRID, Cloud
from scatterops._debug import check

# The switch is read on import, so these are the operations as it would leave them.
gather, group_rank, scatter, scatter_, scatter_max = (
    partial(check.run, getattr(scatterops, name))
    for name in ("gather", "group_rank", "scatter", "scatter_", "scatter_max")
)


def spoil(monkeypatch, path):
    """Makes the function at `path`, within `_ops`, add 1 to the first element that it writes."""
    real = attrgetter(path)(scatterops._ops)

    def spoiled(*arguments):
        result = real(*arguments)
        written = arguments[1] if result is None else tree_leaves(result)[0]
        written.view(-1)[0] += 1
        return result

    monkeypatch.setattr(f"scatterops._ops.{path}", spoiled)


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
    ("path", "message", "call"),
    [
        ("gather.gather_op", "gather: the result differs", partial(gather, alpha=2)),
        (
            "scatter.other_types.scatter_op",
            r"scatter: the result differs .* at \[0\] it is 3.0, not 2.0",
            scatter,
        ),
        ("scatter.other_types.with_arg_op", "scatter_max: values differs", scatter_max),
        (
            "scatter.functions.update_op",
            "scatter_: the result",
            lambda x, ids: scatter_(x.clone(), x, ids, alpha=2),
        ),
        (
            "scatter.functions.plans.run_in_place",
            "scatter_: the result",
            lambda x, ids: scatter_(x.clone(), x, ids),
        ),
    ],
)
def test_a_wrong_result_raises(path, message, call, monkeypatch, device):
    spoil(monkeypatch, path)
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(3, device=device), torch.tensor([0, 0, 1], device=device))


def test_wrong_ranks_raise(monkeypatch, device):
    spoil(monkeypatch, "groups._rank_op")
    with pytest.raises(RuntimeError, match="group_rank: the result differs"):
        group_rank(torch.tensor([0, 0, 1], device=device))


def test_right_voxels_pass_and_wrong_ones_raise(monkeypatch, device):
    points = Cloud("", 3000, 0, 0, spread="crowded").points(device)
    coords = check.run(scatterops.voxel_coords, points, GRID)
    check.run(scatterops.ravel_index, coords, GRID.shape[::-1])
    check.run(scatterops.points_to_voxels, points, coords)
    groups = check.run(scatterops.Groups.from_keys, coords, 99)
    padded, _ = check.run(scatterops.to_padded, points, groups, capacity=3)
    check.run(scatterops.from_padded, padded, groups)
    means = partial(check.run, scatterops.voxelize, [points] * 2, GRID, 500, 99, reduce="mean")
    means()
    spoil(monkeypatch, "voxels._fill_voxels_op")
    with pytest.raises(RuntimeError, match="voxelize: features differs"):
        means()


@pytest.mark.parametrize("reduction", ["none", "add", "mul"])
def test_right_updates_pass_and_wrong_ones_raise(reduction, monkeypatch, device):
    data, updates = torch.randn(9, 4, device=device), torch.randn(200, 4, device=device)
    indices = torch.randint(-9, 9, (200, 4), device=device)
    check.run(scatterops.scatter_elements, data, indices, updates, 0, reduction)
    check.run(scatterops.gather_elements, data, indices)
    update = partial(check.run, scatterops.scatter_nd_, data, indices[:, :1], updates, reduction)
    update()
    spoil(monkeypatch, "indexing._update_op")
    with pytest.raises(RuntimeError, match="scatter_nd_: the result differs"):
        update()


def test_right_histograms_pass_and_wrong_ones_raise(monkeypatch, device):
    x = torch.randn(9000, device=device)
    for weight in (None, x, x.half()):
        check.run(scatterops.bincount, x.abs().long(), weight=weight)
        for density in (False, True):
            check.run(scatterops.histogram, x, 30, weight=weight, density=density)
    spoil(monkeypatch, "histogram._bin_samples_op")
    with pytest.raises(RuntimeError, match="histogram: counts differs"):
        check.run(scatterops.histogram, x)


def test_right_pairs_pass_and_wrong_ones_raise(monkeypatch, device):
    monkeypatch.setattr(check, "ENABLED", True)
    dst, src = torch.zeros(3, device=device), torch.ones(3, device=device)
    pairs = scatterops.TensorPairs([dst, dst[1:]], [src, src[1:]])
    pairs.add_(2)
    assert dst.tolist() == [2, 4, 4]
    monkeypatch.setattr(scatterops._ops.pairs._Plan, "run", lambda *_: None)
    with pytest.raises(RuntimeError, match="add_: pair 0 differs"):
        pairs.add_()


def test_right_messages_pass_and_wrong_ones_raise(monkeypatch, device):
    ends, x = torch.randint(-1, 9, (2, 500), device=device), torch.randn(9, 4, device=device)
    edges = scatterops.Edges.__new__(scatterops.Edges)
    check.run(scatterops.Edges.__init__, edges, *ends, 9)
    weight = torch.randn(500, device=device)
    for reduce in ("max", "mean"):
        check.run(scatterops.gather_scatter, x.half(), edges, reduce, weight=weight)
    for path, name, arguments in [
        ("edges.fast_path._weighted_sum", "gather_scatter", (x, edges)),
        ("statistics._forward_op", "scatter_softmax", (weight, edges.dst)),
    ]:
        spoil(monkeypatch, path)
        with pytest.raises(RuntimeError, match=f"{name}: the result differs"):
            check.run(getattr(scatterops, name), *arguments)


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
real = scatterops._ops.groups._group_op
scatterops._ops.groups._group_op = lambda *given: (*real(*given)[:3], real(*given)[3] + 1)
try:
    scatterops.Groups(ids)
except RuntimeError as error:
    print(error)
"""
    printed = run_python("-c", program, SCATTEROPS_CHECK="1").stdout
    assert printed.startswith("[0, 1, 0]\n[0, 1, 0]\nGroups: order differs")
