"""The table of point clouds that both devices run."""

import hashlib
import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from scatterops import VoxelGrid

GRID = VoxelGrid((0.3, 0.25, 1), (-6, -5, -2, 6, 5, 2))
LINE = VoxelGrid((1, 1, 1), (0, 0, 0, 4, 4, 4))


def along_x(xs, device):
    return torch.tensor([[x, 0.5, 0.5] for x in xs], device=device).view(-1, 3)


@dataclass(frozen=True)
class Cloud:
    name: str
    length: int
    max_points: int
    max_voxels: int
    columns: int = 4
    spread: str = "normal"
    frames: tuple | None = None  # their offsets
    grid: VoxelGrid = GRID

    def points(self, device, dtype=torch.float32):
        points = torch.randn(self.length, self.columns, dtype=torch.float64)
        xyz = points[:, :3]
        if self.spread == "normal":
            xyz *= torch.tensor([3, 3, 1])
        elif self.spread == "crowded":  # a few voxels hold most points
            xyz *= torch.rand(self.length, 1) ** 8 * 3
        elif self.spread == "sweeps":  # neighbours share a voxel, and come back to it
            turn = torch.arange(self.length) / 900
            xyz *= 0.05
            xyz[:, :2] += 4 * torch.stack([turn.cos(), turn.sin()], 1)
        elif self.spread == "one voxel":
            xyz.uniform_(0.05, 0.2)
        elif self.spread == "on borders":
            cells = torch.randint(-2, 43, xyz.shape) % torch.tensor([43, 43, 6])
            xyz.copy_(cells * torch.tensor(GRID.voxel_size) + torch.tensor(GRID.point_range[:3]))
        elif self.spread == "outside":
            xyz += 100
        return points.to(dtype).to(device)

    def options(self, device):
        offsets = None if self.frames is None else torch.tensor(self.frames, device=device)
        limits = {"max_points": self.max_points, "max_voxels": self.max_voxels}
        return {"grid": self.grid, **limits, "offsets": offsets}


HUGE = VoxelGrid((1e-5, 1e-5, 1e-4), (-6, -5, -2, 6, 5, 2))

CLOUDS = [
    Cloud("one point", 1, 1, 1, spread="one voxel"),
    Cloud("no points", 0, 3, 5),
    Cloud("no voxels allowed", 50, 3, 0),
    Cloud("all outside", 300, 3, 5, spread="outside"),
    Cloud("no cap reached", 3000, 40, 4000, 3),
    Cloud("both caps", 9001, 3, 700, 5),
    Cloud("one slot", 2000, 1, 5000, 7),
    Cloud("wide points", 700, 4, 300, 64),
    Cloud("on borders", 5000, 5, 5000, spread="on borders"),
    Cloud("sweeps", 30_000, 35, 200, 5, "sweeps"),
    Cloud("crowded", 20_000, 100, 1500, 5, "crowded"),
    Cloud("all in one voxel", 10_000, 32, 10, spread="one voxel"),
    Cloud("one voxel keeps all", 140_000, 150_000, 2, 3, "one voxel"),
    Cloud("2 to the 55 cells", 3000, 2, 2500, grid=HUGE),
    Cloud("a batch", 9000, 4, 1200, frames=(0, 500, 6000, 9000)),
    Cloud("a crowded batch", 12_000, 70, 90, 5, "crowded", (0, 7001, 7001, 12_000)),
    Cloud("a batch of one", 600, 4, 100, frames=(0, 600)),
    Cloud("a batch of none", 20, 4, 100, frames=(5,)),
    Cloud("a batch of empty frames", 0, 4, 3, frames=(0, 0, 0)),
    Cloud("points in no frame", 900, 4, 200, frames=(100, 450, 800)),
    Cloud("many frames", 6000, 2, 2, spread="crowded", frames=tuple(range(0, 6001, 4))),
]

each_cloud = pytest.mark.parametrize("cloud", CLOUDS, ids=lambda one: one.name.replace(" ", "_"))


def real_frame(data, at, device):
    """Its points as they are stored, and its setting with mmcv's results."""
    setting = json.loads((data / "lidar" / "expected.json").read_text())[at]
    stored = torch.from_numpy(np.fromfile(data / "lidar" / setting["file"], setting["dtype"]))
    return stored.view(-1, setting["columns"]).to(device), setting


def assert_digests(voxels, setting):
    for part, name in zip(voxels, ("features", "coords", "counts"), strict=True):
        assert hashlib.sha256(part.cpu().numpy().tobytes()).hexdigest() == setting["sha256"][name]
