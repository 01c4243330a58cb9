"""Puts the drop-in in the place of torch_cluster."""

import contextlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import torch

_NAME = "torch_cluster"
_SUBMODULES = ("fps", "grid", "knn", "nearest", "radius")
_ABSENT_SUBMODULES = ("graclus", "rw", "sampler")
_ABSENT = ("graclus_cluster", "neighbor_sampler", "random_walk")


def _real_package() -> ModuleType | None:
    """Imports it, if it is installed. The launcher's stand-in may be ahead of it on the path."""
    stand_ins = str(Path(__file__).parents[1] / "_path")
    path = [folder for folder in sys.path if folder != stand_ins]
    spec = importlib.machinery.PathFinder.find_spec(_NAME, path)
    if spec is None or spec.loader is None:
        return None
    if getattr(sys.modules.get(_NAME), "__file__", None) != spec.origin:
        sys.modules[_NAME] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_NAME])
    return sys.modules[_NAME]


def install(ours: ModuleType) -> None:
    if sys.modules.get(_NAME) is ours:
        return
    # A real torch_cluster goes on serving the functions that we lack. One that was built for
    # another PyTorch fails to load, with any kind of error.
    with contextlib.suppress(Exception):
        if real := _real_package():
            vars(ours).update({name: getattr(real, name) for name in _ABSENT})
    if not hasattr(torch.ops.torch_cluster, "random_walk"):  # which PyG calls before 2.8
        torch.ops.torch_cluster.random_walk = ours.random_walk  # type: ignore[attr-defined]
    sys.modules[_NAME] = ours
    sys.modules.update({f"{_NAME}.{name}": ours.functions for name in _SUBMODULES})
    for name in _ABSENT_SUBMODULES:
        sys.modules.setdefault(f"{_NAME}.{name}", ours)
