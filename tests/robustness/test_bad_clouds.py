"""Bad grids, points, keys and padding raise an error that names the cause."""

import math
from functools import partial

import pytest
import torch

import scatterops
from clouds import HUGE, LINE
from scatterops import (
    Groups,
    VoxelGrid,
    from_padded,
    points_to_voxels,
    ravel_index,
    to_padded,
    voxel_coords,
    voxelize,
)

SIZE, RANGE = (1, 1, 1), (0, 0, 0, 4, 4, 4)


class Given:
    def __init__(self, device):
        self.points = torch.ones(5, 4, device=device)
        self.ids = torch.tensor([0, 2, 2, 1, 0], device=device)
        self.coords = self.ids[:, None].expand(5, 3)
        self.many = self.points[:1].expand(2**31, 4)

    def voxelize(self, points=None, **changes):
        options = {"grid": LINE, "max_points": 2, "max_voxels": 3, **changes}
        return voxelize(self.points if points is None else points, **options)


# fmt: off
REFUSED = [
    (ValueError, "VoxelGrid: voxel_size is 0 in y", lambda a: VoxelGrid((1, 0, 1), RANGE)),
    (ValueError, "VoxelGrid: voxel_size is -1 in z", lambda a: VoxelGrid((1, 1, -1), RANGE)),
    (ValueError, "VoxelGrid: voxel_size is nan", lambda a: VoxelGrid((math.nan, 1, 1), RANGE)),
    (ValueError, "VoxelGrid: voxel_size is 0 .* float32",
     lambda a: VoxelGrid((1e-60, 1, 1), RANGE)),
    (ValueError, "VoxelGrid: point_range goes from 4 to 0 in x",
     lambda a: VoxelGrid(SIZE, (4, 0, 0, 0, 4, 4))),
    (ValueError, "VoxelGrid: point_range goes from 0 to inf in z",
     lambda a: VoxelGrid(SIZE, (0, 0, 0, 4, 4, 1e40))),
    (ValueError, "VoxelGrid: the grid has 0.4 cells in x", lambda a: VoxelGrid((10, 1, 1), RANGE)),
    (ValueError, r"VoxelGrid: the grid has 4e\+10 cells",
     lambda a: VoxelGrid((1e-10, 1, 1), RANGE)),
    (ValueError, "VoxelGrid: the grid .* 64-bit keys", lambda a: VoxelGrid([1e-6] * 3, RANGE)),
    (ValueError, "VoxelGrid: point_range is .* 6 numbers", lambda a: VoxelGrid(SIZE, SIZE)),
    (TypeError, "VoxelGrid: voxel_size is 0.1, but", lambda a: VoxelGrid(0.1, RANGE)),
    (TypeError, "VoxelGrid: voxel_size is '111'", lambda a: VoxelGrid("111", RANGE)),
    (ValueError, r"voxelize: points has shape \[2, 2\].* 3 columns",
     lambda a: a.voxelize(a.points[:2, :2])),
    (ValueError, "voxelize: points has shape", lambda a: a.voxelize(a.points[None])),
    (TypeError, "voxelize: points is torch.int32", lambda a: a.voxelize(a.points.int())),
    (TypeError, "voxelize: points is ndarray", lambda a: a.voxelize(a.points.cpu().numpy())),
    (ValueError, "voxelize: points has 2147483648 entries", lambda a: a.voxelize(a.many)),
    (ValueError, "voxelize: points has 4294967294", lambda a: a.voxelize([a.many[1:]] * 2)),
    (TypeError, "voxelize: grid is tuple", lambda a: a.voxelize(grid=SIZE)),
    (ValueError, "voxelize: max_points is 0", lambda a: a.voxelize(max_points=0)),
    (ValueError, "voxelize: max_voxels is -1", lambda a: a.voxelize(max_voxels=-1)),
    (TypeError, "voxelize: max_voxels is 2.5", lambda a: a.voxelize(max_voxels=2.5)),
    (ValueError, "voxelize: reduce is 'max'", lambda a: a.voxelize(reduce="max")),
    (TypeError, "voxelize: static is 'yes'", lambda a: a.voxelize(static="yes")),
    (ValueError, "voxelize: frames x max_voxels is",
     lambda a: a.voxelize([a.points] * 2, max_voxels=2**30, static=True)),
    (ValueError, "voxelize: the grid .* 300 frame",
     lambda a: a.voxelize([a.points] * 300, grid=HUGE)),
    (ValueError, "voxelize: points is an empty list", lambda a: a.voxelize([])),
    (ValueError, r"voxelize: points\[1\] has shape .* 4 columns",
     lambda a: a.voxelize([a.points, a.points[:, :3]])),
    (TypeError, r"voxelize: points\[1\] is torch.float16",
     lambda a: a.voxelize([a.points, a.points.half()])),
    (ValueError, r"voxelize: points\[1\] is on meta",
     lambda a: a.voxelize([a.points, a.points.to("meta")])),
    (ValueError, "voxelize: points is a list", lambda a: a.voxelize([a.points], offsets=a.ids)),
    (ValueError, "voxelize: offsets is empty", lambda a: a.voxelize(offsets=a.ids[:0])),
    (TypeError, "voxelize: offsets is torch.float32", lambda a: a.voxelize(offsets=a.ids.float())),
    (ValueError, "voxelize: offsets is on meta", lambda a: a.voxelize(offsets=a.ids.to("meta"))),
    (IndexError, "voxelize: offsets holds 1 at position 3, after 2",
     lambda a: a.voxelize(offsets=a.ids[:4])),
    (IndexError, "voxelize: offsets holds 6 at position 1, out of range for length 5",
     lambda a: a.voxelize(offsets=a.ids[:2] * 3)),
    (ValueError, "voxel_coords: points has shape", lambda a: voxel_coords(a.points[:, :2], LINE)),
    (ValueError, "points_to_voxels: coords has shape .* each of 5",
     lambda a: points_to_voxels(a.points, a.coords[1:])),
    (TypeError, "points_to_voxels: coords is torch.float32",
     lambda a: points_to_voxels(a.points, a.points)),
    (ValueError, "ravel_index: coords has shape .* 2 columns",
     lambda a: ravel_index(a.coords, (3, 3))),
    (ValueError, "ravel_index: coords has shape", lambda a: ravel_index(a.ids, (3,))),
    (TypeError, "ravel_index: shape is 3", lambda a: ravel_index(a.coords, 3)),
    (ValueError, "ravel_index: a size in shape is -3", lambda a: ravel_index(a.coords, (3, -3, 3))),
    (ValueError, r"ravel_index: shape has 2\^63", lambda a: ravel_index(a.coords, [2**21] * 3)),
    (TypeError, "Groups.from_keys: keys is torch.float32", lambda a: Groups.from_keys(a.points)),
    (ValueError, "Groups.from_keys: keys has shape", lambda a: Groups.from_keys(a.coords[None])),
    (ValueError, "Groups.from_keys: order is 'last'",
     lambda a: Groups.from_keys(a.ids, order="last")),
    (ValueError, "Groups.from_keys: size is -1", lambda a: Groups.from_keys(a.ids, -1)),
    (TypeError, "Groups.from_keys: mask is torch.int64",
     lambda a: Groups.from_keys(a.ids, mask=a.ids)),
    (ValueError, "Groups.from_keys: mask has shape",
     lambda a: Groups.from_keys(a.ids, mask=a.coords > 0)),
    (ValueError, "to_padded: src has shape", lambda a: to_padded(a.points[0, 0], a.ids)),
    (ValueError, "to_padded: index has 4 entries", lambda a: to_padded(a.points, a.ids[1:])),
    (ValueError, "to_padded: size is 4, but index",
     lambda a: to_padded(a.points, Groups(a.ids), 4)),
    (ValueError, "to_padded: size is 2147483648", lambda a: to_padded(a.points, a.ids, 2**31)),
    (ValueError, "to_padded: capacity is -1", lambda a: to_padded(a.points, a.ids, 3, -1)),
    (TypeError, "to_padded: fill is None", lambda a: to_padded(a.points, a.ids, fill=None)),
    (ValueError, "to_padded: fill is 0.5", lambda a: to_padded(a.ids, a.ids, fill=0.5)),
    (ValueError, "to_padded: fill is -inf", lambda a: to_padded(a.ids, a.ids, fill=-math.inf)),
    (ValueError, "to_padded: fill is 1j", lambda a: to_padded(a.points, a.ids, fill=1j)),
    (ValueError, "to_padded: fill is -1000000000.0, .*float16",
     lambda a: to_padded(a.points.half(), a.ids, fill=-1e9)),
    (ValueError, "from_padded: padded has shape", lambda a: from_padded(a.ids, a.ids)),
    (ValueError, r"from_padded: padded.size\(0\) is 5",
     lambda a: from_padded(a.points, Groups(a.ids))),
]
# fmt: on


@pytest.mark.parametrize(("error", "message", "call"), REFUSED, ids=[row[1] for row in REFUSED])
def test_refused(error, message, call, device):
    with pytest.raises(error, match=f"^{message}"):
        call(Given(device))


def test_calls_that_do_not_wait_report_bad_values_later(device):
    given = Given(device)
    calls = {
        "voxelize: offsets holds 1": partial(given.voxelize, offsets=given.ids[:4], static=True),
        "voxel_coords: offsets holds 1": partial(
            voxel_coords, given.points, LINE, offsets=given.ids[:4]
        ),
        "ravel_index: coords holds 2 at position 0, out of range for size 2": partial(
            ravel_index, given.coords[1:2], (9, 2, 9)
        ),
    }
    for message, call in calls.items():
        with pytest.raises(IndexError, match=message):  # noqa: PT012
            call()
            scatterops.check()
    assert given.voxelize().counts.tolist() == [2]
