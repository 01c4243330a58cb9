"""torch_cluster's functions, with its arguments. docs/moving.md lists the differences."""

import torch
from torch import Tensor

from scatterops._portable import core
from scatterops.compat.torch_cluster import _routes

# mypy: disable-error-code="attr-defined"


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """[2, E] rows of `y` and of the points of `x` within `r`. The cap keeps the lowest rows."""
    return _routes.search("radius", x, y, batch_x, batch_y, r, max_num_neighbors).flip(0)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """The edges between points within `r`.

    As in torch_cluster, a search without `loop` keeps one more point, and then drops the node
    itself. So a node that is not among its own lowest rows has `max_num_neighbors + 1` edges.
    """
    cap = max_num_neighbors + (0 if loop or max_num_neighbors < 0 else 1)
    edges = _routes.search("radius_graph", x, None, batch, None, r, cap)
    return _directed("radius_graph", edges if loop else edges[:, edges[0] != edges[1]], flow)


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """[2, E] rows of `y` and of their `k` nearest points of `x`. `batch_size` is not needed."""
    # PyG looks for the word batch_size in this docstring.
    if cosine:
        x, y = on_unit_sphere(x), on_unit_sphere(y)
    return _routes.search("knn", x, y, batch_x, batch_y, None, k).flip(0)


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """The edges from each point's `k` nearest."""
    x = on_unit_sphere(x) if cosine else x
    return _directed(
        "knn_graph", _routes.search("knn_graph", x, None, batch, None, None, k, loop), flow
    )


def nearest(
    x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None
) -> Tensor:
    """For each point of `x`, the row of the nearest point of `y`."""
    return one_for_each(_routes.search("nearest", y, x, batch_y, batch_x, None, 1), x)


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
) -> Tensor:
    """The rows of the farthest points: `ratio` of each cloud, rounded up."""
    if ratio is None:
        share = torch.tensor(0.5)
    elif isinstance(ratio, Tensor):
        share = ratio
    else:
        share = torch.full([], ratio, dtype=core.widened(src[:0]).dtype, device="cpu")
    offsets: Tensor | None = None
    if isinstance(ptr, Tensor):
        offsets = ptr
    elif ptr is not None:
        offsets = torch.tensor(ptr, device=src.device)
    return _routes.sample(src, batch, offsets, batch_size, share, random_start)


def grid_cluster(
    pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None
) -> Tensor:
    """The cell of each point, on a grid from `start` to `end` whose first axis varies fastest."""
    pos = _routes.as_rows(pos)
    if size.numel() != pos.size(1):
        raise ValueError("grid_cluster: size needs one value for each dimension of pos")
    if pos.size(0) == 0:
        return pos.new_zeros([0], dtype=torch.int64)
    low = pos.amin(0) if start is None else start
    high = pos.amax(0) if end is None else end
    cells = ((high - low) / size).long().flatten() + 1
    strides = core.with_first(cells, 0, 1)[:-1].cumprod(0)
    return (((pos - low) / size).long() * strides).sum(1)


def on_unit_sphere(x: Tensor) -> Tensor:
    """There, the nearest points are those with the smallest angles."""
    x = core.widened(_routes.as_rows(x))
    return x / (x * x).sum(1, keepdim=True).sqrt()


def one_for_each(pairs: Tensor, x: Tensor) -> Tensor:
    if pairs.size(1) != x.size(0):
        raise ValueError(
            "nearest: a point of x has no nearest point, as it is not finite, or as its cloud has "
            "no points in y"
        )
    return pairs[0]


def _directed(name: str, edges: Tensor, flow: str) -> Tensor:
    if flow != "source_to_target" and flow != "target_to_source":
        raise ValueError(
            f"{name}: flow is '{flow}', but needs to be 'source_to_target' or 'target_to_source'"
        )
    return edges if flow == "source_to_target" else edges.flip(0)
