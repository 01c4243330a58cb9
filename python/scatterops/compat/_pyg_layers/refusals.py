"""Why a layer, or one call of it, is left to PyG. Each function gives a reason, or None.

These run in every call, and `torch.compile` traces them, which makes it guard on what they read.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing

from scatterops._runtime.checks import FLOAT_TYPES, ID_TYPES, differ
from scatterops._runtime.dispatch import PLAIN_CLASSES
from scatterops._runtime.portable import has_kernels
from scatterops._runtime.torch_private import (
    constant_in_graphs,
    has_hooks,
    needs_plain_pytorch,
    surely_holds,
)
from scatterops.compat._pyg_layers.calls import (
    REDUCTIONS,
    Adapter,
    Call,
    is_csr,
    node_counts,
    reduction,
    stated_size,
)
from scatterops.compat._pyg_layers.versions import STEPS

# A compiled model reaches our kernels through PyTorch's dispatcher and Python, and groups the edges
# in each call. Under this many edges times their `edge_cost`, the compiler's kernels are faster.
COMPILED_MIN_COST = {"cuda": 150_000_000, "cpu": 1_000_000}

# PyG generates these two for each class, as its first layer is made.
_GENERATED = ("propagate", "edge_updater")
_TEMPLATES = {name: getattr(MessagePassing, name) for name in _GENERATED}
_REPLACEABLE = (*STEPS, *_GENERATED)
_methods_of = operator.attrgetter(*_REPLACEABLE)
steps_of = operator.attrgetter(*STEPS)
known_steps: dict[type, tuple[Any, ...]] = {}  # of each class that is patched


def _is_generated(function: Any, name: str) -> bool:
    """PyG's is a function of that name, in a module whose name ends in it."""
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return module.endswith(f"_{name}") and function.__qualname__ == name  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=256)
def _of_methods(methods: tuple[Any, ...], pyg_class: type, is_reversed: bool) -> str | None:
    own = dict(zip(_REPLACEABLE, methods, strict=True))
    for name, known in zip(STEPS, known_steps[pyg_class], strict=True):
        if own[name] is not known:
            return f"its class overrides {name}"
    for name, template in _TEMPLATES.items():
        if own[name] is not template and not _is_generated(own[name], name):
            return f"its class overrides {name}"
        # The generated code and its template swap a pair of features differently.
        is_used = name == "propagate" or "edge_update" in vars(pyg_class)
        if own[name] is template and is_reversed and is_used:
            return f"its flow is reversed, and PyG could not generate its {name}"
    return None


@constant_in_graphs
def _of_class(own_class: type, pyg_class: type, is_reversed: bool) -> str | None:
    return _of_methods(_methods_of(own_class), pyg_class, is_reversed)


def of_layer(adapter: Adapter, layer: Any) -> str | None:
    if layer._explain:
        return "an explainer is masking its messages"
    if layer._decomposed_layers != 1:
        return "it has decomposed_layers"
    if (
        layer._propagate_forward_pre_hooks
        or layer._propagate_forward_hooks
        or layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
        or layer._message_and_aggregate_forward_pre_hooks
        or layer._message_and_aggregate_forward_hooks
        or layer._edge_update_forward_pre_hooks
        or layer._edge_update_forward_hooks
    ):
        return "it has a message-passing hook"
    aggregation = layer.aggr_module
    if type(aggregation) not in REDUCTIONS:
        return "its aggregation is not a sum, mean, min or max"
    if has_hooks(aggregation):
        return "its aggregation has a hook"
    if layer.node_dim not in (0, -2):
        return "its node_dim is not that of the rows"
    own = layer.__dict__
    if is_dynamo_compiling() or not own.keys().isdisjoint(_REPLACEABLE):
        for name in _REPLACEABLE:
            # An explainer leaves the class's own `propagate` on the layer.
            if name in own and getattr(own[name], "__func__", None) is not getattr(
                type(layer), name
            ):
                return f"its {name} has been replaced"
    is_reversed = layer.flow != "source_to_target"
    return _of_class(type(layer), adapter.layer_class, is_reversed) or adapter.layer_refusal(layer)


def _is_float_tensor(given: Any, device: torch.device) -> bool:
    return (
        type(given) in PLAIN_CLASSES
        and given.layout == torch.strided
        and given.dtype in FLOAT_TYPES
        and given.device == device
    )


def _of_nodes(call: Call) -> str | None:
    x = call.source
    if type(x) not in PLAIN_CLASSES:
        return "x is not a plain tensor"
    if x.is_meta or not has_kernels(x):
        return "this build has no kernels for its device"
    if x.layout != torch.strided or x.ndim != 2 or x.dtype not in FLOAT_TYPES:
        return "x is not a dense matrix of floats"
    if not call.is_pair or call.target is None:
        return None
    if not (_is_float_tensor(call.target, x.device) and call.target.ndim == 2):
        return "the targets' x is not a dense matrix of floats"
    return None


def _of_sparse_matrix(layer: Any, call: Call) -> str | None:
    matrix = call.edge_index
    if not is_csr(matrix):
        return "its sparse matrix is not in CSR form"
    if matrix.ndim != 2 or matrix.requires_grad or call.features is not None:
        return "its sparse matrix has features or a gradient, or comes with edge_attr"
    if layer.flow != "source_to_target" or reduction(layer) not in ("sum", "mean"):
        return "a sparse matrix is fused only for a sum or a mean, under the usual flow"
    if call.weight is not None and not layer.fuse:  # PyG then ignores the values, in some layers
        return "its sparse product is turned off"
    return None


def _of_edges(layer: Any, call: Call) -> str | None:
    edge_index = call.edge_index
    if type(edge_index) not in (Tensor, EdgeIndex) or edge_index.device != call.source.device:
        return "edge_index is not a tensor or an EdgeIndex on the device of x"
    if edge_index.layout != torch.strided:
        return _of_sparse_matrix(layer, call) or _of_sizes(layer, call)
    if edge_index.dtype not in ID_TYPES or edge_index.ndim != 2 or edge_index.shape[0] != 2:
        return "edge_index is not [2, E] of int64 or int32"
    if call.is_pair or call.size is not None or type(edge_index) is EdgeIndex:
        return _of_sizes(layer, call)
    return None


def _of_values_by_edge(call: Call) -> str | None:
    weight, features, device = call.weight, call.features, call.source.device
    if weight is not None and not (_is_float_tensor(weight, device) and weight.ndim == 1):
        return "edge_weight is not a vector of floats"
    if features is not None and not (_is_float_tensor(features, device) and features.ndim > 0):
        return "edge_attr is not a dense tensor of floats"
    for given in () if is_csr(call.edge_index) else (weight, features):
        if given is not None and differ(given.shape[0], call.edge_index.shape[1]):
            return "edge_weight or edge_attr does not have a row for each edge"
    return None


def _of_sizes(layer: Any, call: Call) -> str | None:
    if call.size is not None and not (isinstance(call.size, (tuple, list)) and len(call.size) == 2):
        return "size is not a pair"
    sizes = node_counts(call)
    for stated, counted in zip(stated_size(call), sizes, strict=True):
        if stated is not None and differ(stated, counted):
            return "the graph's size is not that of x"
    if layer.flow != "source_to_target" and differ(*sizes):
        return "its flow is reversed, on a bipartite graph"
    return None


def of_call(adapter: Adapter, layer: Any, call: Call) -> str | None:
    if needs_plain_pytorch():
        return "it is being exported, traced or transformed"
    has_values = call.weight is not None or call.features is not None
    return (
        of_layer(adapter, layer)
        or _of_nodes(call)
        or _of_edges(layer, call)
        or (_of_values_by_edge(call) if has_values else None)
        or adapter.refusal(layer, call)
    )


def is_small_for_compiler(adapter: Adapter, layer: Any, call: Call) -> bool:
    if _of_nodes(call) or type(call.edge_index) not in (Tensor, EdgeIndex):
        return False
    if call.edge_index.ndim != 2:
        return False
    cost = call.edge_index.shape[1] * adapter.edge_cost(layer, call)
    return surely_holds(cost < COMPILED_MIN_COST[call.source.device.type])
