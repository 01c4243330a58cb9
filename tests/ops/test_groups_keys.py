import io

import pytest
import torch

from cases import Case, assert_same, each_case, layouts
from scatterops import Groups, reference

each_order = pytest.mark.parametrize("order", ["sorted", "first"])


def assert_follows_the_reference(*arguments, **options):
    got, want = (kind.from_keys(*arguments, **options) for kind in (Groups, reference.Groups))
    for part in ("size", "index", "counts", "order", "keys"):
        assert_same(getattr(got, part), getattr(want, part))


def test_by_hand(device):
    keys = torch.tensor([[5, -1], [2, 9], [5, -1], [5, -7], [0, 0]], device=device)
    mask = torch.tensor([True] * 4 + [False], device=device)
    by_value = Groups.from_keys(keys, mask=mask)
    assert by_value.index.tolist() == [2, 0, 2, 1, -1]
    assert by_value.keys.tolist() == [[2, 9], [5, -7], [5, -1]]
    assert Groups.from_keys(keys, 2, order="first").index.tolist() == [0, 1, 0, -1, -1]
    assert Groups.from_keys(keys, 2).index.tolist() == [-1, 1, -1, -1, 0]
    assert Groups.from_keys(keys[:, 0], 5, order="first").keys.tolist() == [5, 2, 0, -1, -1]


def test_the_reference_agrees_with_unique():
    keys = torch.randint(-3, 3, (500, 3))
    groups = reference.Groups.from_keys(keys)
    assert_same((groups.keys, groups.index), keys.unique(dim=0, return_inverse=True))


@each_case
@each_order
def test_every_case(case, order, device):
    ids = case.ids(device)
    names = torch.randint(-(2**63), 2**63 - 1, (case.size + 1,), device=device)
    rows = torch.stack([ids % 3 - 1, ids // 3 % 5, ids // 15], 1).int()
    for keys in (names[ids], rows):
        assert_follows_the_reference(keys, order=order)
        for size in (case.size // 3, case.size + 5):
            assert_follows_the_reference(keys, size, order=order, mask=ids >= 0)


@each_order
@pytest.mark.parametrize("spread", ["hot", "equal", "distinct"])
def test_long_keys(spread, order, device):
    """Keys that differ only in their high bits must not collide."""
    length = 3_000_001 if device.type == "cuda" else 150_001
    keys = Case("", length, length, spread=spread).ids(device) << 40
    assert_follows_the_reference(keys, order=order)


@pytest.mark.parametrize("kind", ["int", "uint"])
@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_the_ends_of_every_integer_type(kind, bits, device):
    dtype = getattr(torch, f"{kind}{bits}")
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    keys = torch.tensor([high, 1, low, high], dtype=dtype).to(device)
    groups = Groups.from_keys(keys)
    assert (groups.index.tolist(), groups.keys.tolist()) == ([2, 1, 0, 2], [low, 1, high])
    assert_follows_the_reference(keys, 5)


@each_order
def test_layouts(order, device):
    keys = torch.randint(-4, 4, (3000, 3), device=device)
    mask = torch.rand(6000, device=device).lt(0.8)[::2]
    for view in (*layouts(keys), *layouts(keys[:, 0]), keys[:, :0], keys[:1].expand(3000, 3)):
        assert_follows_the_reference(view, order=order, mask=mask)


def test_keys_are_kept_with_the_groups(device):
    keys = torch.tensor([[3, 4], [1, 2], [3, 4]], device=device)
    groups, file = Groups.from_keys(keys), io.BytesIO()
    keys.zero_()
    groups.keys.zero_()
    torch.save(groups, file)
    file.seek(0)
    for twin in (groups, groups.to("cpu"), torch.load(file, weights_only=True)):
        assert twin.keys.tolist() == [[1, 2], [3, 4]]
        assert twin.keys.device == twin.device
    with pytest.raises(AttributeError, match=r"only Groups\.from_keys"):
        _ = Groups(keys[0]).keys
