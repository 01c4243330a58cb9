"""Serves PyG's neighbor search, sampling and grid clusters, in place of pyg-lib or torch_cluster.

PyG 2.8 calls `torch.ops.pyg.knn` and the like, if flags in `torch_geometric.typing` allow it. These
take each batch as offsets. Earlier releases import torch_cluster's functions.
"""

import importlib
from typing import Any

import torch
from torch import Tensor

from scatterops import Groups
from scatterops._portable import core
from scatterops.compat import torch_cluster
from scatterops.compat._devices import needs_portable_form, on_device_of
from scatterops.compat.torch_cluster import _routes, functions

# mypy: disable-error-code="attr-defined, no-any-return"

_LAYER_MODULES = ("edge_conv", "gravnet_conv", "x_conv")
_MISSING = object()
_replaced: list[tuple[Any, str, Any]] = []  # each module, a name in it, and what that held


def _ids(offsets: Tensor | None, x: Tensor) -> Tensor | None:
    return None if offsets is None else core.ids_from_offsets(offsets, x.size(0))


def _batch(offsets: Tensor | None, x: Tensor) -> Any:
    if offsets is None or needs_portable_form(x):
        return _ids(offsets, x)
    return Groups.from_offsets(offsets, x.size(0))


def _search(
    name: str,
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None,
    ptr_y: Tensor | None,
    radius: float | None,
    cap: int,
    includes_self: bool = True,
) -> Tensor:
    """`y` is `x` unless `includes_self`."""
    if torch.jit.is_scripting():
        return _routes.search(
            name, x, y, _ids(ptr_x, x), _ids(ptr_y, y), radius, cap, includes_self
        )
    else:
        batch_x = _batch(ptr_x, x)
        batch_y = batch_x if y is x and ptr_y is ptr_x else _batch(ptr_y, y)
        if not includes_self and (y is not x or batch_y is not batch_x):
            raise ValueError(f"{name}: ignore_same_index needs y to be x, with the same offsets")
        return _routes.search_eagerly(name, x, y, batch_x, batch_y, radius, cap, includes_self)


def radius(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    r: float = 1.0,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    ignore_same_index: bool = False,
) -> Tensor:
    includes_self = not ignore_same_index
    return _search("radius", x, y, ptr_x, ptr_y, r, max_num_neighbors, includes_self).flip(0)


def knn(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    k: int = 1,
    cosine: bool = False,
    num_workers: int = 1,
) -> Tensor:
    if cosine:
        x, y = functions.on_unit_sphere(x), functions.on_unit_sphere(y)
    return _search("knn", x, y, ptr_x, ptr_y, None, k).flip(0)


def nearest(
    x: Tensor, y: Tensor, ptr_x: Tensor | None = None, ptr_y: Tensor | None = None
) -> Tensor:
    return functions.one_for_each(_search("nearest", y, x, ptr_y, ptr_x, None, 1), x)


def fps(src: Tensor, ptr: Tensor, ratio: float = 0.5, random_start: bool = True) -> Tensor:
    return functions.fps(src, None, ratio, random_start, None, ptr)


def _checking_order(original: Any) -> Any:
    """PyG's own way from a batch to offsets does not check the order, and a trace would freeze its
    number of clouds."""

    def to_offsets(batch: Tensor | None, size: int | None = None) -> Tensor | None:
        if batch is None:
            return None
        return on_device_of(batch, Groups.from_sorted)(batch, size).offsets

    to_offsets.__prepare_scriptable__ = lambda: original
    return to_offsets


def _replace(module: Any, name: str, ours: Any) -> None:
    _replaced.append((module, name, vars(module).get(name, _MISSING)))
    setattr(module, name, ours)


def patch() -> None:
    def pyg(name: str) -> Any:
        return importlib.import_module(f"torch_geometric.{name}")

    flags, pool = pyg("typing"), pyg("nn.pool")
    if hasattr(flags, "WITH_KNN"):
        for function in (radius, knn, nearest, fps, functions.grid_cluster):
            _replace(torch.ops.pyg, function.__name__, function)
            _replace(flags, f"WITH_{function.__name__.upper()}", True)
        layers = [(pyg(f"nn.conv.{name}"), "index2ptr") for name in _LAYER_MODULES]
        for module, name in ((pool, "_batch_to_ptr"), *layers):
            if hasattr(module, name):
                _replace(module, name, _checking_order(getattr(module, name)))
        return
    _replace(pool, "torch_cluster", torch_cluster)
    _replace(pyg("nn.pool.voxel_grid"), "grid_cluster", functions.grid_cluster)
    _replace(pyg("nn.conv.x_conv"), "knn_graph", functions.knn_graph)
    for layer in ("edge_conv", "gravnet_conv"):
        _replace(pyg(f"nn.conv.{layer}"), "knn", functions.knn)


def unpatch() -> None:
    while _replaced:
        module, name, theirs = _replaced.pop()
        if theirs is _MISSING:
            delattr(module, name)
        else:
            setattr(module, name, theirs)
