"""The neighbor search, sampling and grid clusters of torch_cluster 1.6.3.

docs/moving.md lists the differences.
"""

from collections.abc import Callable
from typing import Any

from scatterops.compat.torch_cluster.functions import (
    fps,
    grid_cluster,
    knn,
    knn_graph,
    nearest,
    radius,
    radius_graph,
)

__version__ = "1.6.3"
__all__ = [
    "__version__",
    "fps",
    "graclus_cluster",
    "grid_cluster",
    "knn",
    "knn_graph",
    "nearest",
    "neighbor_sampler",
    "radius",
    "radius_graph",
    "random_walk",
]


def _absent(name: str) -> Callable[..., Any]:
    """PyG imports these by name, so they must exist."""

    def refuse(*_: Any, **__: Any) -> Any:
        raise NotImplementedError(
            f"{name}: scatterops does not have this function; install torch_cluster or pyg-lib"
        )

    return refuse


graclus_cluster = _absent("graclus_cluster")
neighbor_sampler = _absent("neighbor_sampler")
random_walk = _absent("random_walk")
