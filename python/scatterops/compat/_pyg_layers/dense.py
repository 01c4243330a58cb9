"""The dense parts of layers, in fewer kernel launches. A small graph's step waits for the host."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch_geometric.nn import Linear

from scatterops._runtime.dispatch import PLAIN_CLASSES
from scatterops._runtime.torch_private import has_hooks, in_saved_tensor_hooks


def is_plain_linear(module: Any) -> bool:
    """Whether its weight may be used in place of calling it. A lazy layer has a hook.

    Not so within a checkpoint. That runs a layer again, perhaps without a hook or the patch, and
    would mistake a tensor that a shortcut has saved for another one of its shape.
    """
    return (
        type(module) is Linear
        and not has_hooks(module)
        and "forward" not in module.__dict__
        and type(module.weight) in PLAIN_CLASSES
        and not in_saved_tensor_hooks()
    )


def in_autocast(x: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def plus_linear(out: Tensor, module: Any, x: Tensor) -> Tensor:
    """`out + module(x)`, in place where possible. `out` is the result of a plain `Linear`."""
    if is_plain_linear(module) and module.bias is None and not in_autocast(x):
        return out.addmm_(x, module.weight.t())
    return out + module(x)  # type: ignore[no-any-return]


def joint_linear(modules: Sequence[Any], x: Tensor) -> Sequence[Tensor] | None:
    """Each module's result for `x`, from one product. None unless they are plain."""
    if not all([is_plain_linear(module) for module in modules]):
        return None
    weights, biases = [one.weight for one in modules], [one.bias for one in modules]
    given = [bias for bias in biases if bias is not None]
    if 0 < len(given) < len(biases):
        return None
    joined = linear(x, torch.cat(weights), torch.cat(given) if given else None)
    return joined.split_with_sizes([weight.shape[0] for weight in weights], 1)


def plus(out: Tensor, term: Tensor | None) -> Tensor:
    return out if term is None else out + term
