"""`farthest_points`."""

import pytest
import torch
from torch.testing import assert_close

import scatterops
from clouds import real_frame
from scatterops import Groups, farthest_points, reference
from searches import Scene, each_scene


@each_scene
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_the_table_of_scenes(scene, dtype, device):
    arguments = scene.arguments(device, dtype)
    points, batch = arguments["points"], arguments["batch"]
    wanted = reference.farthest_points(points, 35, batch=batch)
    assert_close(farthest_points(points, 35, batch=batch), wanted)
    if dtype == torch.float64:
        with scatterops.portable():
            assert_close(farthest_points(points, 35, batch=batch), wanted)


def test_known_samples(device):
    points = torch.tensor([[5.0], [0], [10], [10], [7]], device=device)
    assert farthest_points(points, 6).tolist() == [[0, 1, 2, 4, 3, -1]]
    assert farthest_points(points, 2, start=torch.tensor([1], device=device)).tolist() == [[1, 2]]
    assert farthest_points(points, 0).shape == (1, 0)


@pytest.mark.parametrize("spread", ["lattice", "equal", "not finite"])
def test_a_large_cloud_gives_every_point_once(spread, device):
    points = Scene("", (4200,), 0, spread=spread).arguments(device, torch.float64)["points"]
    wanted = reference.farthest_points(points.cpu(), 4201)
    assert_close(farthest_points(points, 4201).cpu(), wanted)


@pytest.mark.parametrize("sizes", [(9000, 0, 300, 5000), (5000, 60, *[1] * 140)])
def test_starts_in_uneven_clouds(sizes, device):
    points = Scene("", sizes, 0, spread="not finite").arguments(device)["points"]
    batch = Groups.from_counts(torch.tensor(sizes, device=device))
    start = (batch.offsets[:-1] + batch.counts // 2).where(batch.counts > 0, -1)
    start[-1] = -1
    wanted = reference.farthest_points(points, 50, batch=batch, start=start)
    assert_close(farthest_points(points, 50, batch=batch, start=start), wanted)
    assert_close(farthest_points(points, 50, batch=batch.index, start=start.int()), wanted)


@pytest.mark.parametrize("at", [0, 2])
def test_real_frames(at, data, device):
    points = real_frame(data, at, device)[0][:, :3]
    assert_close(farthest_points(points, 200), reference.farthest_points(points, 200))


@pytest.mark.parametrize(
    ("batch", "start", "error", "message"),
    [
        ([0, 1, 0], None, IndexError, "batch holds 0 at position 2"),
        ([0, 0, 1], [0, 1], IndexError, "start holds 1 at position 1, which is no row of cloud 1"),
        ([0, 0, 1], [0], ValueError, r"start has shape \[1\], but needs \[2\]"),
    ],
)
def test_refusals(batch, start, error, message, device):
    start = None if start is None else torch.tensor(start, device=device)
    batch = torch.tensor(batch, device=device)
    with pytest.raises(error, match=f"farthest_points: {message}"):  # noqa: PT012
        farthest_points(torch.eye(3, device=device), 2, batch=batch, start=start)
        scatterops.check()
