"""Rows that voxelize LiDAR frames."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import scatterops
from benchmarks.padding import number_by_sorting, pad_by_sorting
from benchmarks.rows import Case, Inputs, Row, captured
from examples.pillars import SENSORS, Sensor, read_frame, synthetic_frame
from scatterops import Groups, VoxelGrid


@dataclass(frozen=True)
class Frame:
    file: str
    length: int
    sensor: Sensor

    def points(self, inputs: Inputs) -> Tensor:
        """A frame is small already, so the CPU takes it whole."""
        if inputs.data is not None:
            path = inputs.data / "lidar" / self.file
            return read_frame(path, self.sensor.columns, "f16" in self.file).to(inputs.device)
        length = self.length // max(inputs.shrink // 16, 1)
        return synthetic_frame(length, self.sensor.columns).to(inputs.device)


KITTI = Frame("kitti_000002_full.bin", 126_891, SENSORS["kitti"])
PILLARS = Frame("nuscenes_10sweep_f16.bin", 271_156, SENSORS["nuscenes"])
FINE_GRID = VoxelGrid((0.075, 0.075, 0.2), (-54, -54, -5, 54, 54, 3))
FINE = replace(PILLARS, sensor=Sensor(5, FINE_GRID, 10, 120_000))


def plain_cells(points: Tensor, grid: VoxelGrid) -> Any:
    """A function that gives the points inside, their cells as x, y, z, and their keys."""
    low, size = points.new_tensor(grid.point_range[:3]), points.new_tensor(grid.voxel_size)
    (nx, ny, _), shape = grid.shape, points.new_tensor(grid.shape)
    steps = torch.tensor([1, nx, nx * ny], device=points.device)

    def locate() -> tuple[Tensor, Tensor, Tensor]:
        cells = ((points[:, :3] - low) / size).floor()
        inside = ((cells >= 0) & (cells < shape)).all(1).nonzero()[:, 0]
        cells = cells[inside].long()
        return points[inside], cells, (cells * steps).sum(1)

    return locate


def case_for(points: Tensor, sensor: Sensor, **options: Any) -> Case:
    limits = {"max_points": sensor.max_points, "max_voxels": sensor.max_voxels}
    arguments = {"points": points, "grid": sensor.grid, **limits, **options}
    locate = plain_cells(points, sensor.grid)

    def by_sorting() -> tuple[Tensor, ...]:
        inside, cells, keys = locate()
        order, ids, ranks, firsts = number_by_sorting(keys)
        firsts = firsts[: sensor.max_voxels]
        features, counts = pad_by_sorting(inside, order, ids, ranks, len(firsts), sensor.max_points)
        return features, cells[firsts].flip(1).int(), counts.int()

    voxels = scatterops.voxelize(**arguments)
    slots = len(voxels.counts) * (sensor.max_points if voxels.features.dim() == 3 else 0)
    return Case(
        "voxelize",
        arguments,
        {"stable sort": by_sorting},
        points.nbytes + sum(part.nbytes for part in voxels),
        64 * len(points) + 8 * len(voxels.counts) + 4 * slots + points.nbytes // 10,
    )


def one_frame(inputs: Inputs, frame: Frame, **options: Any) -> Case:
    return case_for(frame.points(inputs), frame.sensor, **options)


def replayed(inputs: Inputs) -> Case:
    case = one_frame(inputs, FINE, static=True)
    if inputs.device.type != "cuda":
        return case
    return replace(case, ours=captured(partial(scatterops.voxelize, **case.arguments)))


def batch(inputs: Inputs) -> Case:
    frames = [FINE.points(inputs) for _ in range(inputs.count(8))]
    offsets = torch.arange(len(frames) + 1, device=inputs.device) * len(frames[0])
    limits = FINE_GRID, FINE.sensor.max_points, FINE.sensor.max_voxels
    peers = {"eight calls": lambda: [scatterops.voxelize(frame, *limits) for frame in frames]}
    return replace(case_for(torch.cat(frames), FINE.sensor, offsets=offsets), peers=peers)


def dynamic_mean(inputs: Inputs) -> Case:
    """It is checked as a voxelization whose caps are never reached."""
    points = FINE.points(inputs)
    uncapped = replace(FINE.sensor, max_points=len(points), max_voxels=len(points))
    case, locate = case_for(points, uncapped, reduce="mean"), plain_cells(points, FINE_GRID)
    voxels = scatterops.voxelize(**case.arguments)

    def ours() -> scatterops.Voxels:
        coords = scatterops.voxel_coords(points, FINE_GRID)
        groups = Groups.from_keys(coords, order="first", mask=coords[:, 0] >= 0)
        return voxels._replace(features=scatterops.scatter(points, groups, reduce="mean"))

    def by_unique() -> Tensor:
        inside, _, keys = locate()
        _, ids, counts = keys.unique(return_inverse=True, return_counts=True)
        return inside.new_zeros(len(counts), 5).index_add_(0, ids, inside) / counts[:, None]

    return replace(case, ours=ours, peers={"unique, in sorted order": by_unique})


def one_voxel(inputs: Inputs, frame: Frame) -> Case:
    real = one_frame(inputs, frame)
    points = torch.full_like(real.arguments["points"], 0.01)
    peers = {"a real frame": partial(scatterops.voxelize, **real.arguments)}
    return replace(case_for(points, frame.sensor), peers=peers)


def row(name: str, workload: str, build: Any, **options: bool) -> Row:
    return Row(name, workload, build, wall=True, **options)


SWEEPS = "Voxelize ten nuScenes sweeps at 0.075 m"

ROWS = [
    row(
        "pillars-kitti",
        "Pillars of a KITTI frame",
        partial(one_frame, frame=KITTI),
        on_cpu=True,
    ),
    row("voxels", SWEEPS, partial(one_frame, frame=FINE), in_manual=True, on_cpu=True),
    row(
        "pillars-nuscenes",
        "Pillars of ten nuScenes sweeps",
        partial(one_frame, frame=PILLARS),
        on_cpu=True,
    ),
    row(
        "voxels-mean",
        f"{SWEEPS}, with each voxel's mean",
        partial(one_frame, frame=FINE, reduce="mean"),
    ),
    row("voxels-replay", f"{SWEEPS}, as a CUDA graph, which the peer cannot be", replayed),
    row("voxels-batch", f"{SWEEPS}, eight frames in one call", batch),
    row("voxels-dynamic", f"{SWEEPS}, by voxel_coords, from_keys and a mean", dynamic_mean),
    row(
        "pillars-kitti-crowded",
        "Pillars of a KITTI frame with all points in one",
        partial(one_voxel, frame=KITTI),
    ),
    row(
        "pillars-nuscenes-crowded",
        "Pillars of ten nuScenes sweeps with all points in one",
        partial(one_voxel, frame=PILLARS),
    ),
]
