import copy
import io
import pickle

import pytest
import torch

import scatterops
from cases import assert_same, each_case, index_forms
from scatterops import Groups, from_padded, reference, scatter, scatter_, to_padded

PARTS = ["size", "index", "rank", "counts", "offsets", "order"]


def assert_same_groups(got, want):
    for part in PARTS:
        assert_same(getattr(got, part), getattr(want, part))


def each_kind(device):
    return index_forms(torch.tensor([2, -1, 0, 2, -1, 3], device=device), 5)[2:]


def test_parts_by_hand(device):
    groups = Groups(torch.tensor([2, -1, 0, 2], device=device), 4)
    assert (groups.size, groups.device) == (4, device)
    assert groups.index.tolist() == [2, -1, 0, 2]
    assert groups.rank.tolist() == [0, -1, 0, 1]
    assert groups.counts.tolist() == [1, 0, 2, 0]
    assert groups.offsets.tolist() == [0, 1, 1, 3, 3]
    assert groups.order.tolist() == [2, 0, 3, 1]


@each_case
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_every_constructor(case, dtype, device):
    ids = case.ids(device).to(dtype)
    want = reference.Groups(ids, case.size)
    ungrouped = case.length - int(want.offsets[-1])
    calls = [
        lambda kind: kind(ids, case.size),
        lambda kind: kind(ids),
        lambda kind: kind.from_sorted(ids[want.order], case.size),
        lambda kind: kind.from_sorted(ids[want.order].repeat_interleave(2)[::2]),
        lambda kind: kind.from_offsets((want.offsets + ungrouped // 2).to(dtype), case.length),
        lambda kind: kind.from_offsets(want.offsets.to(dtype).repeat_interleave(2)[::2]),
    ]
    for call in calls:
        assert_same_groups(call(Groups), call(reference.Groups))


@pytest.mark.parametrize("build", [Groups, Groups.from_sorted, Groups.from_offsets])
def test_is_a_snapshot(build, device):
    given = torch.tensor([0, 1, 3], dtype=torch.int32, device=device)
    groups, want = build(given), build(given.clone())
    given.zero_()
    for part in PARTS[1:]:
        getattr(groups, part).zero_()
    assert_same_groups(groups, want)


def test_pickles_copies_and_loads_weights_only(device):
    for groups in each_kind(device):
        file = io.BytesIO()
        torch.save({"groups": groups}, file)
        file.seek(0)
        loaded = torch.load(file, weights_only=True)["groups"]
        src = torch.randn(6, 4, device=device)
        for twin in (loaded, pickle.loads(pickle.dumps(groups)), copy.deepcopy(groups)):
            assert_same_groups(twin, groups)
            assert_same(scatter(src, twin), scatter(src, groups))


def test_moves_between_devices(cuda):
    for on_cpu, on_cuda in zip(each_kind("cpu"), each_kind(cuda), strict=True):
        assert_same_groups(on_cpu.to(cuda), on_cuda)
        assert_same_groups(on_cuda.to("cpu"), on_cpu)


def test_made_in_inference_mode_and_used_in_training(device):
    with torch.inference_mode():
        made = each_kind(device)
        made += copy.deepcopy(made)
    for groups in made:
        src = torch.ones(6, device=device, requires_grad=True)
        scatter(src, groups).sum().backward()
        assert_same(src.grad, (groups.index >= 0).float())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "upgrade"),
        ({"order": torch.zeros(9).int()}, "damaged"),
        ({"offsets": None}, "damaged"),
        ({"keys": torch.zeros(3).int()}, "damaged"),
    ],
)
def test_refuses_a_state_that_it_cannot_read(change, message):
    state = Groups(torch.tensor([1, 0])).__getstate__()
    with pytest.raises(ValueError, match=message):
        Groups.__new__(Groups).__setstate__(state | change)


@pytest.mark.parametrize("part", ["ids", "sorted_ids", "order", "offsets"])
def test_damaged_contents_stay_within_the_target(part, device):
    for groups in index_forms(torch.randint(9, (3000,), device=device), 9)[2:]:
        if (stored := groups.__getstate__()[part]) is not None:
            stored[::3] = torch.randint(-(2**31), 2**31, stored[::3].shape)
        src, guarded = torch.ones(3000, 16, device=device), torch.zeros(11, 16, device=device)
        for reduce in ("mean", "max", "assign"):
            scatter_(guarded[1:-1], src, groups, reduce=reduce)
        assert not guarded[[0, -1]].any()
        assert groups.rank.shape == (3000,)
        padded, _ = to_padded(src, groups, capacity=5, fill=1)
        assert padded.all()
        assert from_padded(padded, groups).le(1).all()


def test_from_counts(device):
    counts = torch.tensor([2, 9, 0, 9, 1], dtype=torch.int32, device=device)[::2]
    assert Groups.from_counts(counts).index.tolist() == [0, 0, 2]
    assert Groups.from_counts(counts.byte(), 5).index.tolist() == [0, 0, 2, -1, -1]
    assert Groups.from_counts(counts[:0]).size == 0


@pytest.mark.parametrize("counts", [[2, -1, 1], [2, 2], [2**62] * 4])
def test_counts_that_are_negative_or_pass_the_length(counts, device):
    with pytest.raises(IndexError, match=r"Groups\.from_counts"):  # noqa: PT012
        Groups.from_counts(torch.tensor(counts, device=device), 3)
        scatterops.check()


@pytest.mark.parametrize("part", ["ids", "sorted_ids", "order", "offsets"])
def test_damaged_contents_are_refused_on_loading(part, device):
    for groups in index_forms(torch.randint(-1, 9, (300,), device=device), 9)[2:]:
        stored = groups.__getstate__()[part]
        assert_same(pickle.loads(pickle.dumps(groups)).rank, groups.rank)
        for value in () if stored is None or stored.dim() > 1 else (-2, 301):
            stored[2] = value
            with pytest.raises(ValueError, match="damaged"):
                pickle.loads(pickle.dumps(groups))


@pytest.mark.parametrize("order", [[0, 0, 2], [1, 0, 2]])
def test_an_order_that_repeats_an_entry_or_is_unstable_is_refused(order, device):
    groups = Groups(torch.tensor([0, 0, 1], device=device))
    groups.__getstate__()["order"].copy_(torch.tensor(order))
    with pytest.raises(ValueError, match="damaged"):
        pickle.loads(pickle.dumps(groups))


def test_groups_load_where_their_values_are_not_yet_there(device):
    """In PyTorch's older file format, tensors are filled last. On the meta device, never."""
    ids, file = torch.randint(9, (300,), device=device), io.BytesIO()
    torch.save(Groups(ids, 9), file, _use_new_zipfile_serialization=False)
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=False).index, ids)
    assert copy.deepcopy(Groups(ids, 9).to("meta")).size == 9
