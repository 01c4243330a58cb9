"""Rows that search for neighbors, and that sample farthest points."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import scatterops
from benchmarks.rows import Case, Inputs, K, Row
from benchmarks.voxels import KITTI
from scatterops._debug.check import compare

DENSITY, RADIUS = 0.1, 5  # of atoms
BYTES_PER_POINT = 128
CHECKED_QUERIES = 64


def case_for(operation: str, peers: dict[str, Callable[[], Any]], **arguments: Any) -> Case:
    points = arguments["points"]
    result = getattr(scatterops, operation)(**arguments)
    parts = [result] if isinstance(result, Tensor) else [one for one in result if one is not None]
    moved = points.nbytes + sum(part.nbytes for part in parts)
    return Case(operation, arguments, peers, moved, BYTES_PER_POINT * len(points))


def checked_in_part(case: Case) -> Case:
    """The reference is quadratic, so it checks only a few queries of a large cloud."""
    arguments = dict(case.arguments)
    points, cap = arguments["points"], "k" if "k" in arguments else "max_neighbors"
    if cap in arguments:
        arguments[cap] += 1  # as separate queries find themselves
    arguments["queries"] = points[:CHECKED_QUERIES]

    def check() -> None:
        search = getattr(scatterops, case.operation)
        few, whole = search(**arguments), search(**case.arguments)
        compare(case.operation, few, arguments)
        others = few.src[few.src != few.dst].sort().values
        own = whole.src[(whole.dst < CHECKED_QUERIES) & (whole.src != whole.dst)].sort().values
        assert torch.equal(own, others)

    return replace(case, check=check)


def batch_of(inputs: Inputs, clouds: int, size: int, dims: int) -> tuple[Tensor, Tensor]:
    """[clouds, size, dims] points in the unit cube, and the cloud of each."""
    points = torch.rand(inputs.count(clouds), size, dims, device=inputs.device)
    return points, torch.arange(len(points), device=inputs.device).repeat_interleave(size)


def molecules(inputs: Inputs) -> Case:
    points, batch = batch_of(inputs, 128, 32, 3)
    points *= (32 / DENSITY) ** (1 / 3)
    peers = {"cdist, nonzero": lambda: (torch.cdist(points, points) < RADIUS).nonzero()}
    return case_for("radius_search", peers, points=points.flatten(0, 1), radius=RADIUS, batch=batch)


def atoms(inputs: Inputs, count: int, periodic: bool) -> Case:
    import vesin

    count = count if inputs.shrink == 16 else inputs.count(count)  # the CPU takes them whole
    cell = torch.eye(3, device=inputs.device) * (count / DENSITY) ** (1 / 3)
    points = torch.rand(count, 3, device=inputs.device) @ cell
    search = vesin.NeighborList(cutoff=RADIUS, full_list=True, n_threads=torch.get_num_threads())
    # It computes in float64, so it is given that. Its results are not copied.
    theirs = points.double(), cell.double(), periodic, "PS" if periodic else "P"
    peers = {"vesin": partial(search.compute, *theirs, copy=False)}
    options = {"cell": cell} if periodic else {}
    return checked_in_part(
        case_for("radius_search", peers, points=points, radius=RADIUS, **options)
    )


def frame(inputs: Inputs) -> Tensor:
    return KITTI.points(inputs)[:, :3].contiguous()


def in_frame(inputs: Inputs, k: int, radius: float | None = None) -> Case:
    from scipy.spatial import cKDTree

    points = frame(inputs)
    bound = {} if radius is None else {"distance_upper_bound": radius}

    def by_scipy() -> Any:
        on_host = points.cpu().numpy()
        return cKDTree(on_host).query(on_host, k + 1, workers=torch.get_num_threads(), **bound)

    peers = {"SciPy, on the CPU": by_scipy}
    if radius is None:
        return checked_in_part(case_for("knn_search", peers, points=points, k=k))
    options = {"radius": radius, "max_neighbors": k}
    return checked_in_part(case_for("radius_search", peers, points=points, **options))


def in_clouds(inputs: Inputs, dims: int) -> Case:
    points, batch = batch_of(inputs, 32, 1024, dims)
    peers = {"cdist, topk": lambda: torch.cdist(points, points).topk(21, largest=False)}
    return case_for("knn_search", peers, points=points.flatten(0, 1), k=20, batch=batch)


def sample_by_loop(points: Tensor, count: int) -> Tensor:
    """Of [clouds, size, 3] points, as PointNet++ is usually written in PyTorch."""
    squares = torch.full_like(points[..., 0], torch.inf)
    chosen = [torch.zeros(len(points), 1, dtype=torch.int64, device=points.device)]
    for _ in range(count - 1):
        last = points.take_along_dim(chosen[-1][..., None], 1)
        squares = squares.minimum((points - last).square().sum(2))
        chosen.append(squares.argmax(1, keepdim=True))
    return torch.cat(chosen, 1)


def sampled_frame(inputs: Inputs) -> Case:
    points, count = frame(inputs), inputs.count(4 * K)
    peers = {"a loop": partial(sample_by_loop, points[None], count)}
    return case_for("farthest_points", peers, points=points, count=count)


def sampled_clouds(inputs: Inputs) -> Case:
    (points, batch), count = batch_of(inputs, 32, 1024, 3), 512
    peers = {"a loop": partial(sample_by_loop, points, count)}
    return case_for("farthest_points", peers, points=points.flatten(0, 1), count=count, batch=batch)


def row(name: str, workload: str, build: Any, **options: bool) -> Row:
    return Row(name, workload, build, wall=True, **{"in_manual": True} | options)


ROWS = [
    row("radius-molecules", "Pairs within a radius, in 128 molecules of 32 atoms", molecules),
    *(
        row(
            f"radius-{count}k{'-periodic' * periodic}",
            f"Pairs within a radius, among {count}k atoms{' in a periodic cell' * periodic}",
            partial(atoms, count=count * K, periodic=periodic),
            on_cpu=count == 32,
        )
        for count in (32, 256)
        for periodic in (False, True)
    ),
    row("knn-kitti", "16 nearest in a KITTI frame", partial(in_frame, k=16), on_cpu=True),
    row(
        "radius-kitti",
        "At most 32 within 0.5 m, in a KITTI frame",
        partial(in_frame, k=32, radius=0.5),
    ),
    row("knn-clouds", "20 nearest in 32 clouds of 1,024", partial(in_clouds, dims=3)),
    row("knn-features", "The same in 64 dimensions", partial(in_clouds, dims=64)),
    row("farthest-kitti", "4,096 farthest points of a KITTI frame", sampled_frame),
    row("farthest-clouds", "512 farthest points of each of 32 clouds of 1,024", sampled_clouds),
]
