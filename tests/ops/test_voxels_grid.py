import io
import pickle

import numpy as np
import pytest
import torch

import scatterops
from cases import assert_same, layouts
from clouds import GRID, along_x
from scatterops import VoxelGrid, ravel_index, reference, scatter, voxel_coords
from scatterops.compat import mmcv


@pytest.mark.parametrize(
    ("size", "high", "cells"),
    [(0.16, 69.12, 432), (1, 2.5, 3), (1, 3.5, 4), (1, 2.49, 2), (2, 1, 1), (2**-20, 1024, 2**30)],
)
def test_the_shape_rounds_halves_up(size, high, cells):
    values = (size, 1, 1), (0, 0, 0, high, 2, 3)
    assert VoxelGrid(*values).shape == reference.VoxelGrid(*values).shape == (cells, 2, 3)


def test_a_grid_is_a_value():
    assert (GRID.voxel_size, GRID.point_range) == ((0.3, 0.25, 1), (-6, -5, -2, 6, 5, 2))
    file = io.BytesIO()
    torch.save(GRID, file)
    file.seek(0)
    twins = {
        VoxelGrid(np.array(GRID.voxel_size), torch.tensor(GRID.point_range)),
        VoxelGrid(list(GRID.voxel_size), iter(GRID.point_range)),
        pickle.loads(pickle.dumps(GRID)),
        torch.load(file, weights_only=True),
        eval(repr(GRID)),
    }
    assert twins == {GRID}
    with pytest.raises(AttributeError):
        GRID.voxel_size = (1, 1, 1)


def test_cells_come_from_a_true_division(device):
    xs = np.arange(400, dtype=np.float32) * np.float32(0.075)
    want = np.floor(xs / np.float32(0.075))
    assert (want != np.floor(xs * (1 / np.float32(0.075)))).any()
    grid = VoxelGrid((0.075, 1, 1), (0, 0, 0, 30, 1, 1))
    assert voxel_coords(along_x(xs.tolist(), device), grid)[:, 2].tolist() == want.tolist()


# float32 has steps of 0.5 at this y, and would make the grid 1,000 cells long.
MAP = VoxelGrid((0.1, 0.1, 0.1), (500_000, 4_649_776.3, 0, 500_100, 4_649_876.4, 10))


@pytest.mark.parametrize("ops", [scatterops, reference])
def test_map_coordinates_in_float64(ops, device):
    rows = [[500_001.05, y, 1.05] for y in (4_649_776.25, 4_649_776.35, 4_649_876.35, 4_649_876.45)]
    points = torch.tensor(rows, dtype=torch.float64, device=device)
    inside, outside = [[10, 0, 10], [10, 1000, 10]], [-1, -1, -1]
    assert ops.VoxelGrid(MAP.voxel_size, MAP.point_range).shape == (1000, 1001, 100)
    assert ops.voxel_coords(points, MAP).tolist() == [outside, *inside, outside]
    assert ops.voxelize(points, MAP, 1, 9).coords.tolist() == inside
    with scatterops.portable():
        assert ops.voxelize(points, MAP, 1, 9).coords.tolist() == inside


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float32_points_and_the_mmcv_layer_round_the_grid(dtype, device):
    size, low = np.float32(MAP.voxel_size), np.float32(MAP.point_range[:3])
    points = (np.random.default_rng(0).uniform(-1, 101, (9000, 3)) * [1, 1, 0.1] + low).astype(
        dtype
    )
    cells = np.floor((points - low) / size)
    inside = ((cells >= 0) & (cells < [1000, 1000, 100])).all(1, keepdims=True)
    want, points = (
        np.where(inside, cells[:, ::-1], -1).tolist(),
        torch.from_numpy(points).to(device),
    )
    assert mmcv.voxelization(points, MAP.voxel_size, MAP.point_range, -1).tolist() == want
    assert (voxel_coords(points, MAP).tolist() == want) == (dtype is np.float32)


def test_a_range_that_only_float64_can_hold(device):
    grid = VoxelGrid((0.01, 1, 1), (4_649_776.3, 0, 0, 4_649_776.4, 1, 1))
    points = torch.tensor([[4_649_776.355, 0, 0]], dtype=torch.float64, device=device)
    assert (grid.shape, voxel_coords(points, grid).tolist()) == ((10, 1, 1), [[0, 0, 5]])
    with pytest.raises(ValueError, match="points need to be float64"):
        voxel_coords(points.float(), grid)


@pytest.mark.parametrize("shape", [(7,), (3, 4, 5), (2, 2**20, 2**20, 2**20)])
def test_ravel_index(shape, device):
    coords = torch.stack([torch.randint(-1, size, (3000,)) for size in shape], 1)
    inside = (coords >= 0).all(1)
    want = torch.tensor(np.ravel_multi_index(coords.clamp(0).T.tolist(), shape)).where(inside, -1)
    coords, want = coords.to(device), want.to(device)
    assert_same(reference.ravel_index(coords, shape), want)
    for view in (coords.int(), *layouts(coords)):
        assert_same(ravel_index(view, torch.Size(shape)), want)
    assert ravel_index(coords[:0], shape).shape == (0,)


def test_a_negative_row_is_outside_whatever_else_it_holds(device):
    assert ravel_index(torch.tensor([[9, -1], [-3, 9]], device=device), (2, 2)).tolist() == [-1, -1]


def test_a_canvas(device):
    grid = VoxelGrid((1, 1, 1), (0, 0, 0, 3, 2, 1))
    points = torch.tensor([[2.5, 0.5, 0], [0.5, 1.5, 0], [9, 0, 0], [2.5, 0.5, 0]], device=device)
    places = ravel_index(voxel_coords(points, grid), grid.shape[::-1])
    canvas = scatter(torch.ones(4, device=device), places, dim_size=6)
    assert canvas.view(2, 3).tolist() == [[0, 0, 2], [1, 0, 0]]
