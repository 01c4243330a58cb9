"""compat.mmcv and compat.spconv. test_peers.py has the real spconv."""

import pytest
import torch

from cases import assert_same
from clouds import GRID, LINE, along_x, assert_digests, real_frame
from scatterops import reference
from scatterops.compat import mmcv, spconv

SETTINGS = list(GRID.voxel_size), list(GRID.point_range)


@pytest.mark.parametrize("at", range(4))
def test_real_frames_by_hash(at, data, device):
    points, setting = real_frame(data, at, device)
    grid = setting["voxel_size"], setting["point_range"]
    limits = setting["max_points"], setting["max_voxels"]
    assert_digests(mmcv.Voxelization(*grid, *limits)(points.float()), setting)
    assert_digests(
        spconv.PointToVoxel(*grid, points.shape[1], *limits[::-1], device)(points), setting
    )


@pytest.mark.parametrize("limits", [(2, 3), [2, 3]])
def test_voxelization_has_a_limit_for_each_mode(limits, device):
    layer = mmcv.Voxelization(LINE.voxel_size, LINE.point_range, 2, limits)
    points = along_x([2.1, 0.1, 2.2, 2.3, 1.5, 3.5], device)
    assert layer(points)[2].tolist() == [2, 1]
    assert layer.eval()(points)[1].tolist() == [[0, 0, 2], [0, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize("limits", [(-1, 100), (5, -1), (-1, (-1, -1))])
def test_dynamic_voxelization(limits, device):
    points = torch.randn(500, 4, device=device) * 3
    assert_same(mmcv.Voxelization(*SETTINGS, *limits)(points), reference.voxel_coords(points, GRID))


def test_attributes():
    layer = mmcv.Voxelization(*SETTINGS, 5)
    assert (layer.grid_size.tolist(), layer.pcd_shape) == ([40, 40, 4], [1, 40, 40])
    assert "max_voxels=(20000, 20000)" in repr(layer)
    assert not layer.state_dict()
    generator = spconv.PointToVoxel([1, 2, 3], [0, 0, -3, 4, 6, 3], 4, 10, 5)
    assert (generator.grid_size, generator.grid_stride) == ([2, 3, 4], [12, 4, 1])
    assert (generator.vsize, generator.coors_range) == ([3, 2, 1], [-3, 0, 0, 3, 6, 4])


@pytest.mark.parametrize("length", [0, 400])
@pytest.mark.parametrize("columns", [3, 4])
@pytest.mark.parametrize("average", [False, True])
def test_dynamic_scatter(average, columns, length, device):
    coors = torch.randint(-1, 3, (length, columns), dtype=torch.int32, device=device)
    feats = torch.randn(length, 5, dtype=torch.float64, device=device, requires_grad=True)
    got, keys = mmcv.DynamicScatter(*SETTINGS, average)(feats, coors)
    inside = (coors >= 0).all(1)
    distinct, ids = coors[inside].unique(dim=0, return_inverse=True)
    rows = [feats[inside][ids == at] for at in range(len(distinct))]
    want = torch.cat(
        [feats[:0], *[(one.mean(0) if average else one.amax(0))[None] for one in rows]]
    )
    assert_same(keys, distinct)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*[torch.autograd.grad(out, feats, want) for out in (got, want)])


def test_point_to_voxel(device):
    generator = spconv.PointToVoxel(LINE.voxel_size, LINE.point_range, 3, 2, 3, device)
    points = along_x([2.25, 0.5, 2.75, 3.5, 9, 0.25, 0.75, 0.125], device)
    voxels, _, counts, ids = generator.generate_voxel_with_id(points.double(), empty_mean=True)
    assert voxels[..., 0].tolist() == [[2.25, 2.75, 2.5], [0.5, 0.25, 0.75]]
    assert (voxels.dtype, counts.tolist()) == (torch.float32, [2, 3])
    assert ids.tolist() == [0, 1, 0, -1, -1, 1, 1, 1]
    assert generator(points, clear_voxels=False)[0][0, 2].tolist() == [0, 0, 0]
    assert generator(points[:0], empty_mean=True)[0].shape == (0, 3, 3)
    rows = spconv.gather_features_by_pc_voxel_id(counts[:, None], ids, -7)
    assert rows[:, 0].tolist() == [2, 3, 2, -7, -7, 3, 3, 3]


def test_bad_arguments():
    for message, function in [
        ("3 numbers", lambda: spconv.PointToVoxel([1, 1], [0, 0, 4, 4], 3, 2, 3)),
        ("num_point_features", lambda: spconv.PointToVoxel(*SETTINGS, 4, 2, 3)(torch.ones(2, 3))),
        ("on cpu", lambda: spconv.PointToVoxel(*SETTINGS, 3, 2, 3, "cuda")(torch.ones(2, 3))),
        ("one number or two", lambda: mmcv.Voxelization(*SETTINGS, 5, (1, 2, 3))),
        ("reduce_type", lambda: mmcv.dynamic_scatter(torch.ones(1, 3), torch.ones(1, 3), "min")),
    ]:
        with pytest.raises(ValueError, match=message):
            function()
