"""Runs a pillar encoder on one LiDAR frame, forward and backward, and draws it from above.

The frame is a KITTI or nuScenes .bin file: rows of x, y, z and reflectance, to which nuScenes adds
a fifth column. Without a file, a synthetic street is used.
"""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor, nn

import scatterops
from scatterops import VoxelGrid, Voxels


@dataclass(frozen=True)
class Sensor:
    columns: int
    grid: VoxelGrid
    max_points: int
    max_voxels: int = 40_000


SENSORS = {
    "kitti": Sensor(4, VoxelGrid((0.16, 0.16, 4), (0, -39.68, -3, 69.12, 39.68, 1)), 32),
    "nuscenes": Sensor(5, VoxelGrid((0.25, 0.25, 8), (-50, -50, -5, 50, 50, 3)), 64),
}


OTHER_FORMATS = {
    b"ply": "PLY",
    b"# .PCD": "PCD",
    b"VERSION": "PCD",
    b"LASF": "LAS",
    b"\x93NUMPY": "NumPy",
}


def to_canvas(rows: Tensor, coords: Tensor, grid: VoxelGrid) -> Tensor:
    """[pillars, C] to [y, x, C], with zeros where there is no pillar."""
    nx, ny, _ = grid.shape
    places = scatterops.ravel_index(coords[:, 1:], (ny, nx))
    return scatterops.scatter(rows, places, dim_size=ny * nx, reduce="assign").view(ny, nx, -1)


class PillarEncoder(nn.Module):
    """Encodes each point with its offset from its pillar's mean, and keeps a pillar's maxima."""

    def __init__(self, sensor: Sensor, channels: int = 32) -> None:
        super().__init__()
        self.sensor = sensor
        self.linear = nn.Linear(sensor.columns + 3, channels, bias=False)
        self.norm = nn.LayerNorm(channels)

    def forward(self, points: Tensor) -> tuple[Tensor, Voxels]:
        sensor = self.sensor
        pillars = scatterops.voxelize(
            points, sensor.grid, sensor.max_points, sensor.max_voxels, reduce="mean"
        )
        ids = pillars.inverse.masked_fill(pillars.slot < 0, -1)  # -1 for a point that is not kept
        points = points.masked_fill(ids[:, None] < 0, 0)  # which may be NaN
        offsets = points[:, :3] - scatterops.gather(pillars.features[:, :3], ids)
        encoded = self.norm(self.linear(torch.cat([points, offsets], 1))).relu()
        features = scatterops.scatter(encoded, ids, 0, pillars.coords.shape[0], "max")
        return to_canvas(features, pillars.coords, sensor.grid), pillars


def synthetic_frame(length: int, columns: int) -> Tensor:
    """What a spinning sensor with 64 beams sees of a street between two walls, beam by beam."""
    generator = torch.Generator().manual_seed(0)
    turns = torch.arange(length) * (64 / length)
    slope, angle = (0.03 - turns.floor() * 0.007).tan(), turns * 2 * math.pi
    to_wall = (9 + 2 * (7 * angle).sin().sign()) / angle.sin().abs()
    reach = torch.minimum(to_wall, 1.7 / (-slope).clamp(min=0.02))
    xyz = torch.stack([angle.cos(), angle.sin(), slope], 1) * reach[:, None]
    noise = torch.rand(length, columns, generator=generator)
    return torch.cat([xyz + 0.04 * noise[:, :3], noise[:, 3:]], 1)


def as_points(content: bytes, columns: int, half: bool) -> np.ndarray | None:
    """None unless the bytes read as such points. A .bin file has no header that says so. But
    reflectance and what follows it lie within 0 to 255, and a wrong reading puts x and y there."""
    dtype = np.dtype("<f2" if half else "<f4")
    if not content or len(content) % (columns * dtype.itemsize):
        return None
    points = np.frombuffer(content, dtype).reshape(-1, columns).astype(np.float32)
    features = points[:, 3:]
    return points if ((features >= 0) & (features <= 255)).mean() > 0.99 else None


def read_frame(path: Path, columns: int, half: bool = False) -> Tensor:
    content = path.read_bytes()
    for start, kind in OTHER_FORMATS.items():
        if content.startswith(start):
            raise ValueError(f"{path} is a {kind} file, but needs to be bare rows of floats")
    if (points := as_points(content, columns, half)) is not None:
        return torch.from_numpy(points)
    fitting = [
        f"; try --sensor {name}" + " --half" * in_half
        for in_half in (False, True)
        for name, sensor in SENSORS.items()
        if as_points(content, sensor.columns, in_half) is not None
    ]
    raise ValueError(
        f"the {len(content):,} bytes of {path} do not read as points of {columns} "
        f"float{16 if half else 32} values, with a reflectance from 0 to 255{''.join(fitting[:1])}"
    )


def draw(panels: dict[str, Tensor], grid: VoxelGrid, path: Path) -> None:
    """Each panel is [y, x], and is blank where it is 0."""
    x_low, y_low, _, x_high, y_high, _ = grid.point_range
    figure = Figure(figsize=(6 * len(panels), 5.6), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        image = axes.imshow(
            np.ma.masked_less_equal(values.detach().cpu().numpy(), 0),
            norm=LogNorm(),
            origin="lower",
            extent=(x_low, x_high, y_low, y_high),
            interpolation="nearest",
        )
        axes.set(title=title, xlabel="x (m)", ylabel="y (m)")
        figure.colorbar(image, shrink=0.8)
    figure.savefig(path, dpi=120)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frame", nargs="?", type=Path)
    parser.add_argument("--sensor", choices=SENSORS, default="kitti")
    parser.add_argument("--half", action="store_true", help="the file holds float16, not float32")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path("pillars.png"))
    options = parser.parse_args(argv)
    sensor = SENSORS[options.sensor]
    if options.frame is None:
        points = synthetic_frame(120_000, sensor.columns)
    else:
        try:
            points = read_frame(options.frame, sensor.columns, options.half)
        except (OSError, ValueError) as error:
            parser.error(str(error))
    points = points.to(options.device).requires_grad_()

    torch.manual_seed(0)
    canvas, pillars = PillarEncoder(sensor).to(options.device)(points)
    kept = int(pillars.counts.sum())
    print(f"{len(pillars.counts):,} pillars keep {kept:,} of {len(points):,} points")
    if kept == 0:
        parser.error(f"no point lies in {sensor.grid}; check --sensor and --half")
    canvas.square().mean().backward()
    pull = points.grad.norm(dim=1)
    print(f"the gradient reached {int(pull.count_nonzero()):,} of the {kept:,} kept points")

    def from_above(values: Tensor) -> Tensor:
        return to_canvas(values, pillars.coords, sensor.grid)[..., 0]

    panels = {
        "points kept": from_above(pillars.counts),
        "norm of the encoded features": canvas.norm(dim=2),
        "largest gradient of a point": from_above(scatterops.scatter_max(pull, pillars.inverse)[0]),
    }
    draw(panels, sensor.grid, options.output)
    print(f"saved {options.output}")


if __name__ == "__main__":
    main()
