"""Stand-ins for torch_scatter, torch_cluster, PyG's layers, mmcv and spconv."""

import sys

from scatterops.compat import mmcv, spconv, torch_cluster, torch_scatter
from scatterops.compat._pyg import fusion_report, patch_pyg, unpatch_pyg
from scatterops.compat.torch_cluster import _installing

__all__ = [
    "fusion_report",
    "install",
    "mmcv",
    "patch_pyg",
    "spconv",
    "torch_cluster",
    "torch_scatter",
    "unpatch_pyg",
]


def install() -> None:
    """Makes `import torch_scatter` and `import torch_cluster`, and their submodules, give ours.

    Call it first: a module that has imported the real package already keeps that.
    """
    sys.modules["torch_scatter"] = torch_scatter
    for name in ("scatter", "segment_coo", "segment_csr", "utils", "composite"):
        sys.modules[f"torch_scatter.{name}"] = sys.modules[f"{torch_scatter.__name__}.{name}"]
    for name in ("softmax", "logsumexp", "std"):  # one module holds all three here
        sys.modules[f"torch_scatter.composite.{name}"] = torch_scatter.composite
        setattr(torch_scatter.composite, name, torch_scatter.composite)
    _installing.install(torch_cluster)
