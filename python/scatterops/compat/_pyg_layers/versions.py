"""Recognizes the code that the adapters were written against.

For a new release of PyG, `python -m scatterops.compat._pyg_layers.versions` prints each layer's
fingerprint. Where one is new, compare that layer's code with its adapter, and then add it here.
For a new layer, first give `_KNOWN` its name, with no fingerprint.
"""

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from torch_geometric.nn import MessagePassing, conv
from torch_geometric.nn.conv import gcn_conv
from torch_geometric.nn.models import schnet
from torch_geometric.utils import loop

# The methods through which a subclass changes what a layer computes.
STEPS = ("message", "aggregate", "update", "edge_update", "message_and_aggregate")

_NORMALIZING = ("GCNConv", "LGConv", "APPNP", "SGConv")
_LOOPING = ("GATConv", "GATv2Conv")

# Of PyG 2.6.0 to 2.8.1.
_KNOWN: dict[str, tuple[str, ...]] = {
    "SAGEConv": ("bce72fc69b3d",),
    "GraphConv": ("672ec3130636",),
    "GINConv": ("ddae91f6ada2",),
    "GINEConv": ("df05436a610d",),
    "CFConv": ("8f774f58402b",),
    "GCNConv": ("f938f5eafaa9",),
    "LGConv": ("ca44eaf935b1",),
    "APPNP": ("71f349185a17", "e9182d2e25cd"),
    "SGConv": ("517faf06a102", "d114a12f46d2"),
    "GATConv": ("69b2ebfd3eb4", "5f3d13630eeb"),
    "GATv2Conv": ("07a1955f8cd4", "06eb4f8a93d2"),
    "TransformerConv": ("a50919dc5be2",),
}


@functools.cache
def _code_of(function: Callable[..., Any]) -> str:
    """Its source, without its docstring. A wrapper counts as itself, not as what it wraps."""
    lines = textwrap.dedent(inspect.getsource(function.__code__)).splitlines()
    definition: Any = ast.parse("\n".join(lines)).body[0]
    if isinstance(definition, ast.FunctionDef) and ast.get_docstring(definition):
        del lines[definition.body[0].lineno - 1 : definition.body[0].end_lineno]
    return "\n".join(lines)


def fingerprint(layer_class: type) -> str:
    """A hash of the code that the layer's adapter stands in for."""
    functions = [getattr(layer_class, name) for name in ("forward", *STEPS)]
    functions += [MessagePassing.__init__, MessagePassing.propagate, MessagePassing.edge_updater]
    if layer_class.__name__ in _NORMALIZING:
        functions += [gcn_conv.gcn_norm, loop.add_remaining_self_loops]
    if layer_class.__name__ in _LOOPING:
        functions += [loop.remove_self_loops, loop.add_self_loops, loop.compute_loop_attr]
    return hashlib.sha256("\n".join(map(_code_of, functions)).encode()).hexdigest()[:12]


def is_known(layer_class: type) -> bool:
    try:
        return fingerprint(layer_class) in _KNOWN[layer_class.__name__]
    except (AttributeError, OSError, SyntaxError, TypeError):  # the source cannot be read
        return False


if __name__ == "__main__":
    for name in _KNOWN:
        print(name, fingerprint(getattr(schnet if name == "CFConv" else conv, name)))
