import collections

import pytest
import torch

from cases import Case, assert_same, each_case, index_forms, layouts
from scatterops import group_rank, reference


def test_by_hand(device):
    ids = torch.tensor([7, 2, 7, -1, 7, 2], device=device)
    assert group_rank(ids).tolist() == group_rank(ids, 8).tolist() == [0, 0, 1, -1, 2, 1]


def test_the_reference_counts_earlier_entries():
    ids, seen, want = torch.randint(20, (300,)), collections.Counter(), []
    for value in ids.tolist():
        want.append(seen[value])
        seen[value] += 1
    assert reference.group_rank(ids).tolist() == want


@each_case
def test_every_index_form(case, device):
    for index in index_forms(case.ids(device), case.size):
        want = reference.group_rank(index)
        assert_same(group_rank(index), want)
        assert_same(group_rank(index, case.size), want)


@each_case
def test_ids_up_to_2_to_the_62(case, device):
    ids = case.ids(device)
    names = torch.randperm(case.size + 1, device=device) * (2**62 // (case.size + 1))
    spread = torch.where(ids < 0, ids, 2**62 - names[ids])
    want = reference.group_rank(ids)
    assert_same(group_rank(spread), want)
    assert_same(group_rank(spread, 2**62 + 1), want)


@pytest.mark.parametrize("spread", ["hot", "equal", "masked"])
@pytest.mark.parametrize("size", [1, 510, 511, 512, 2040, 8000, 1_000_000])
def test_many_tiles(size, spread, device):
    """On CUDA, the longer index is past the length at which ranks are regrouped."""
    for length in (70_001, 3_300_001) if device.type == "cuda" else (200_001,):
        ids = Case("", length, size, spread=spread).ids(device)
        want = reference.group_rank(ids)
        for index in (ids, ids.int()):
            assert_same(group_rank(index, size), want)
            assert_same(group_rank(index), want)
        assert_same(index_forms(ids, size)[2].rank, want)


@pytest.mark.parametrize("size", [None, 40, 2**20])
def test_layouts(size, device):
    ids = torch.randint(-1, 40, (20_000,), device=device)
    for view in layouts(ids):
        assert_same(group_rank(view, size), reference.group_rank(ids))
    assert group_rank(ids.new_ones(()).expand(3), size).tolist() == [0, 1, 2]


@pytest.mark.parametrize("repeats", [1, 20_000])
def test_the_largest_id(repeats, device):
    ids = torch.tensor([2**63 - 1, -1, 2**63 - 2], device=device).repeat(repeats)
    want = (torch.arange(len(ids), device=device) // 3).where(ids >= 0, -1)
    assert_same((group_rank(ids), reference.group_rank(ids)), (want, want))
