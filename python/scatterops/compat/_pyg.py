"""`patch_pyg`, and PyG's `scatter`, `segment`, `softmax` and row lookup on this library's kernels.

Those four serve the layers that `_pyg_layers` does not fuse.
"""

import contextlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import scatterops
from scatterops._ops.gather import BY_IDS
from scatterops._runtime import checks, plans
from scatterops._runtime.dispatch import PLAIN_CLASSES
from scatterops._runtime.portable import has_kernels
from scatterops._runtime.structs import NUMBER_TYPES
from scatterops._runtime.torch_private import is_traced
from scatterops.compat import _pyg_neighbors
from scatterops.compat.torch_scatter import segment_csr

_REDUCTIONS = {
    **{name: name for name in ("sum", "mean", "min", "max")},
    **{"add": "sum", "mul": "prod", "amin": "min", "amax": "max", "any": "assign"},
}

# PyG's own functions, by name, from the first patch on.
_originals: dict[str, Callable[..., Tensor]] = {}


def _index_if_supported(src: Any, index: Any) -> Tensor | None:
    """The plain index, unless the call is left to PyG.

    A compiler fuses PyG's own code across a whole layer, and an exporter knows only that.
    """
    if is_traced() and (torch.compiler.is_compiling() or torch.jit.is_tracing()):  # type: ignore[attr-defined]
        return None
    if type(src) not in PLAIN_CLASSES or not isinstance(index, Tensor):
        return None
    if src.dtype not in NUMBER_TYPES or src.layout is not torch.strided:
        return None
    if src.is_meta or not has_kernels(src):
        return None
    return index.as_tensor() if hasattr(index, "as_tensor") else index  # of an Index


def scatter(
    src: Tensor, index: Tensor, dim: int = 0, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """As `torch_geometric.utils.scatter`."""
    ids = _index_if_supported(src, index)
    if ids is None or reduce not in _REDUCTIONS:
        return _originals["scatter"](src, index, dim, dim_size, reduce)
    if reduce == "mean" and not src.is_floating_point():
        return scatterops.scatter(src.double(), ids, dim, dim_size, reduce).to(
            torch.get_default_dtype()
        )
    return scatterops.scatter(src, ids, dim, dim_size, _REDUCTIONS[reduce])


def segment(src: Tensor, ptr: Tensor, reduce: str = "sum") -> Tensor:
    """As `torch_geometric.utils.segment`."""
    offsets = _index_if_supported(src, ptr)
    if offsets is None or reduce not in (*_REDUCTIONS, "prod") or reduce == "any":
        return _originals["segment"](src, ptr, reduce)
    ours = _REDUCTIONS.get(reduce, reduce)
    return segment_csr(src, offsets, None, "mul" if ours == "prod" else ours)


def softmax(
    src: Tensor,
    index: Tensor | None = None,
    ptr: Tensor | None = None,
    num_nodes: int | None = None,
    dim: int = 0,
) -> Tensor:
    """As `torch_geometric.utils.softmax`."""
    given = _index_if_supported(src, index if ptr is None else ptr)
    if given is None or not src.is_floating_point():
        return _originals["softmax"](src, index, ptr, num_nodes, dim)
    if src.is_cuda and torch.is_autocast_enabled("cuda"):  # under which PyG's exp gives float32
        src = src.to(torch.promote_types(src.dtype, torch.float32))
    if ptr is None:
        out = scatterops.scatter_softmax(src, given, dim, num_nodes)
    else:
        groups = scatterops.Groups.from_offsets(given.reshape(-1), src.shape[dim])
        out = scatterops.scatter_softmax(src, groups, dim)
    return out.clone() if out.requires_grad else out  # PyG's result may be changed in place


_HELPERS = scatter, segment, softmax


def _index_select(self, src: Tensor, index: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
    if torch.jit.is_scripting():  # type: ignore[attr-defined]
        return src.index_select(self.node_dim, index)
    else:  # TorchScript does not read this branch
        # This is how `gather` begins. A small graph's layer would feel the calls that lead there.
        if type(src) is Tensor and has_kernels(src):
            rows = plans.run(BY_IDS, src, index, self.node_dim, plans.GATHER)
            if rows is not None:
                return rows
        ids = _index_if_supported(src, index)
        if ids is None:
            return _originals["_index_select"](self, src, index)
        return scatterops.gather(src, ids, self.node_dim)


def _rebind(replacements: dict[Any, Any]) -> None:
    """In every module that holds a function by name: PyG's, those it generates, and the user's."""
    by_id = {id(old): new for old, new in replacements.items()}
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and module is not sys.modules[__name__]:
            names = vars(module)
            if not by_id.keys().isdisjoint(map(id, list(names.values()))):
                held = [(name, id(value)) for name, value in list(names.items())]
                names.update({name: by_id[old] for name, old in held if old in by_id})


def patch_pyg(*, cache: bool = True) -> contextlib.ExitStack:
    """Runs PyG's common layers as fused operations, and its neighbor search and its other layers'
    aggregation, softmax and row lookup on this library's kernels, until `unpatch_pyg()`.

    Layers that exist already are reached too. As a `with` block, it undoes itself.

    An `edge_index` is grouped once, and again when it changes. Pass `cache=False` if one on a GPU
    is written behind PyTorch's back, as through `.data`: each layer then groups it anew.
    """
    from torch_geometric import nn, utils

    from scatterops.compat._pyg_layers import cache as groupings
    from scatterops.compat._pyg_layers import patching

    undo = contextlib.ExitStack()
    if not checks.flag("patch_pyg", "cache", cache):
        undo.callback(groupings.set_enabled, groupings.is_enabled)
        groupings.set_enabled(False)
    if nn.MessagePassing._index_select is _index_select:
        return undo
    for ours in _HELPERS:
        theirs = _originals[ours.__name__] = getattr(utils, ours.__name__)
        ours.__prepare_scriptable__ = lambda theirs=theirs: theirs  # type: ignore[union-attr]
    _rebind({_originals[ours.__name__]: ours for ours in _HELPERS})
    _originals["_index_select"] = nn.MessagePassing._index_select
    nn.MessagePassing._index_select = _index_select
    patching.patch()
    _pyg_neighbors.patch()
    undo.callback(unpatch_pyg)
    return undo


def unpatch_pyg() -> None:
    """Gives PyG its own functions back, and frees the groupings that were kept."""
    if _originals:
        from torch_geometric.nn import MessagePassing

        from scatterops.compat._pyg_layers import patching

        patching.unpatch()
        _pyg_neighbors.unpatch()
        MessagePassing._index_select = _originals["_index_select"]
        _rebind({ours: _originals[ours.__name__] for ours in _HELPERS})


def fusion_report(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> dict[str, str]:
    """For each of the model's PyG layers, by name: "fused", or why `patch_pyg()` leaves it to PyG.

    That can also depend on a layer's inputs. If any arguments follow the model, it is called once
    with them, eagerly, and the report tells what happened in that call. Like any call, that updates
    batch norm statistics and fills a `cached=True` layer.
    """
    from scatterops.compat._pyg_layers import patching

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"fusion_report: model is {type(model).__name__}, but needs to be a Module")
    return patching.report(model, args, kwargs)
