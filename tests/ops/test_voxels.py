import io
import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import scatterops
from cases import FLOATS, assert_same, layouts
from clouds import CLOUDS, GRID, LINE, Cloud, along_x, assert_digests, each_cloud, real_frame
from scatterops import VoxelGrid, points_to_voxels, reference, voxel_coords, voxelize


def assert_same_means(got, want):
    assert_same(got[1:], want[1:])
    assert_close(got.features, want.features)


def test_the_reference_follows_the_definition():
    cloud = Cloud("", 1500, 3, 150)
    points, voxels = cloud.points("cpu"), {}
    low, size = np.float32(GRID.point_range[:3]), np.float32(GRID.voxel_size)
    for point in points.numpy():
        cell = np.floor((point[:3] - low) / size)
        key = tuple(cell[::-1])
        if ((cell >= 0) & (cell < (40, 40, 4))).all() and (key in voxels or len(voxels) < 150):
            voxels.setdefault(key, []).append(point.tolist())
    got = reference.voxelize(points, **cloud.options("cpu"))
    assert list(map(tuple, got.coords.tolist())) == list(voxels)
    assert got.features.tolist() == [(rows + [[0] * 4] * 2)[:3] for rows in voxels.values()]


@each_cloud
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_cloud(cloud, dtype, device):
    points, options = cloud.points(device, dtype), cloud.options(device)
    for static in (False, True):
        ours, theirs = (
            partial(ops.voxelize, points, **options, static=static)
            for ops in (scatterops, reference)
        )
        assert_same(tuple(ours()), tuple(theirs()))
        assert_same_means(ours(reduce="mean"), theirs(reduce="mean"))


@each_cloud
def test_dynamic_voxels(cloud, device):
    points, offsets = cloud.points(device), cloud.options(device)["offsets"]
    coords = voxel_coords(points, cloud.grid, offsets=offsets)
    assert_same(coords, reference.voxel_coords(points, cloud.grid, offsets=offsets))
    coords[::7, -1] = -5
    for given in (coords, coords.long()):
        got = points_to_voxels(points, given)
        assert_same(got, reference.points_to_voxels(points, given))
        assert got[2].sum() == (given >= 0).all(1).sum()


@pytest.mark.parametrize("spread", ["crowded", "sweeps", "one voxel"])
@pytest.mark.parametrize("frames", [None, (0, 300_000, 700_000)])
def test_long_clouds(spread, frames, device):
    """On CUDA, the single frame is sorted, and the two are listed."""
    cloud = Cloud("", 700_000, 300, 900, 4, spread, frames)
    points, options = cloud.points(device), cloud.options(device)
    assert_same(tuple(voxelize(points, **options)), tuple(reference.voxelize(points, **options)))


def test_a_list_is_a_batch_of_frames_that_are_each_capped(device):
    frames = [Cloud("", length, 0, 0).points(device) for length in (900, 0, 40, 2000)]
    batch = voxelize(frames, GRID, 2, 300)
    for at, frame in enumerate(frames):
        alone, rows = voxelize(frame, GRID, 2, 300), slice(*batch.offsets[at : at + 2])
        assert_same((batch.features[rows], batch.coords[rows, 1:]), alone[:2])
        assert (batch.coords[rows, 0] == at).all()
    assert_same(tuple(batch), tuple(reference.voxelize(frames, GRID, 2, 300)))
    assert_same(voxel_coords(tuple(frames), GRID), reference.voxel_coords(frames, GRID))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("columns", [4, 5, 8])
def test_layouts(dtype, columns, device):
    points = Cloud("", 2000, 0, 0, columns).points(device, dtype)
    offsets = torch.tensor([0, 700, 2000], device=device)
    strided = offsets.int().repeat_interleave(2)[::2]
    coords = voxel_coords(points, GRID)
    for view, coords_view in zip(layouts(points), layouts(coords), strict=True):
        for reduce in (None, "mean"):
            call = partial(voxelize, grid=GRID, max_points=3, max_voxels=500, reduce=reduce)
            assert_same(tuple(call(view, offsets=strided)), tuple(call(points, offsets=offsets)))
        assert_same(points_to_voxels(view, coords_view), points_to_voxels(points, coords))


@pytest.mark.parametrize("reduce", [None, "mean"])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("cloud", [CLOUDS[1], CLOUDS[5], CLOUDS[15]], ids=lambda one: one.name)
def test_gradients(cloud, reduce, static, device):
    points = cloud.points(device, torch.float64).requires_grad_()
    results = []
    for ops in (scatterops, reference):
        voxels = ops.voxelize(points, **cloud.options(device), reduce=reduce, static=static)
        dynamic = ops.points_to_voxels(points, ops.voxel_coords(points, GRID))[0]
        loss = voxels.features.sin().sum() + dynamic.cumsum(1).cos().sum()
        (grad,) = torch.autograd.grad(loss, points, create_graph=True)
        results.append((grad, torch.autograd.grad(grad.square().sum(), points)))
    assert_close(*results)


def test_half_means_and_their_gradients(device):
    points = along_x([0.5] * 8192, device).half()
    points[::2, 0] = 0
    features = voxelize(points.requires_grad_(), LINE, 8192, 1, reduce="mean").features
    features.backward(torch.full_like(features, 8192))
    assert features.tolist() == [[0.25, 0.5, 0.5]]
    assert_same(points.grad, torch.ones_like(points))


def test_features_that_are_not_finite_stay_in_their_voxel(device):
    points = torch.tensor([[0, 0, 0, math.nan], [1, 0, 0, 1], [1, 0, 0, math.inf]], device=device)
    want = torch.tensor([math.nan, 1], device=device)
    for reduce in (None, "mean"):
        assert_same(voxelize(points, LINE, 1, 2, reduce=reduce).features[..., 3].flatten(), want)


def test_the_first_points_survive(device):
    voxels = voxelize(along_x([2.1, 0.1, 2.2, 2.3], device), LINE, 2, 9)
    assert voxels.coords.tolist() == [[0, 0, 2], [0, 0, 0]]
    assert_same(voxels.features[..., 0].cpu(), torch.tensor([[2.1, 2.2], [0.1, 0]]))
    assert (voxels.inverse.tolist(), voxels.slot.tolist()) == ([0, 1, 0, 0], [0, 0, 1, -1])


def test_the_voxel_cap_does_not_stop_the_scan(device):
    voxels = voxelize(along_x([0.1, 1.1, 2.1, 0.2], device), LINE, 5, 2)
    assert (voxels.counts.tolist(), voxels.inverse.tolist()) == ([2, 1], [0, 1, -1, 0])


def test_a_frame_after_an_empty_one_keeps_its_number(device):
    voxels = voxelize([along_x(xs, device) for xs in ([0.5], [], [1.5])], LINE, 1, 1)
    assert voxels.coords.tolist() == [[0, 0, 0, 0], [2, 0, 0, 1]]
    assert voxels.offsets.tolist() == [0, 1, 1, 2]


def test_a_point_that_rounds_out_of_the_grid_is_outside(device):
    grid = VoxelGrid((0.32, 0.32, 1), (-76.8, -76.8, 0, 76.8, 76.8, 1))
    points = along_x([76.799995, 76.79], device)
    assert voxel_coords(points, grid)[:, 2].tolist() == [-1, 479]
    assert voxelize(points, grid, 1, 2).inverse.tolist() == [-1, 0]


def test_bad_points_are_outside(device):
    points = along_x([math.nan, math.inf, 1e30, 1.5, -math.inf, -1e30, -1e-30], device)
    for shift in range(3):
        voxels = voxelize(points.roll(shift, 1), LINE, 3, 3)
        assert voxels.coords.roll(shift, 1).tolist() == [[0, 0, 1]]
        assert voxels.counts.tolist() == [1]


def test_static_rows_past_the_last_voxel(device):
    voxels = voxelize([along_x([1.5], device)] * 2, LINE, 2, 2, static=True)
    assert voxels.coords.tolist() == [[0, 0, 0, 1], [1, 0, 0, 1], [-1] * 4, [-1] * 4]
    assert (voxels.counts.tolist(), voxels.offsets.tolist()) == ([1, 1, 0, 0], [0, 1, 2])
    assert not voxels.features[2:].any()


def test_voxels_load_under_weights_only(device):
    voxels, file = voxelize(along_x([1.5, 2.5], device), LINE, 2, 100), io.BytesIO()
    torch.save(voxels, file)
    file.seek(0)
    assert_same(torch.load(file, weights_only=True)._asdict(), voxels._asdict())


@pytest.mark.parametrize("at", range(4))
def test_real_frames_match_mmcv_by_hash(at, data, device):
    points, setting = real_frame(data, at, device)
    grid = VoxelGrid(setting["voxel_size"], setting["point_range"])
    limits = setting["max_points"], setting["max_voxels"]
    for _ in range(3):
        for given in (points, points.float()):
            voxels = voxelize(given, grid, *limits)
            assert_digests((voxels.features.float(), *voxels[1:3]), setting)
    totals = len(voxels.counts), voxels.counts.sum()
    assert totals == (setting["voxels"], setting["points_kept"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
@pytest.mark.parametrize("row", [(), (1,), (2,), (2, 3)])
def test_points_to_voxels_takes_any_rows(row, dtype, device):
    points = torch.randint(1, 9, (3, *row), device=device).to(dtype)
    voxels, coords, counts = scatterops.points_to_voxels(
        points, points.new_tensor([[1], [0], [1]]).long()
    )
    assert (coords.tolist(), counts.tolist()) == ([[1], [0]], [2, 1])
    assert_same(voxels.flatten(0, 1), torch.stack([*points[[0, 2, 1]], points.new_zeros(row)]))
