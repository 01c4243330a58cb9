"""How a call reaches its kernel: directly, or as an operator that PyTorch can see."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from scatterops import _batching, _torch_private

# The last arguments of an operator that takes a `_native.Index`.
INDEX = "Tensor ids, Tensor? offsets, Tensor? sorted_ids, Tensor? order"
# Those of one that takes points. `grid` is the voxel size and then the range.
CLOUD = "Tensor points, float[] grid, Tensor? offsets"

_LIBRARY = torch.library.Library("scatterops", "DEF")
PLAIN_CLASSES = (Tensor, torch.nn.Parameter)


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are in memory of its own: no subclass, wrapper, lazy zero or meta."""
    try:
        return type(tensor) in PLAIN_CLASSES and (
            tensor.data_ptr() != 0 or (tensor.numel() == 0 and not tensor.is_meta)
        )
    except RuntimeError:
        return False


def is_unobserved(tensor: Tensor, other: Tensor | None) -> bool:
    """Whether a call on them may skip the operators: nothing traces it or wants a derivative."""
    if _torch_private.is_watched() or not (other is None or is_plain(other)):
        return False
    return is_plain(tensor) and not has_derivative(tensor)


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    differentiate: Callable[..., Any] | None = None,
    batch: _batching.Rule = _batching.one_by_one,
) -> Callable[..., Any]:
    """Registers `torch.ops.scatterops.<name>`, and returns the quickest right way to call it.

    `kernel` and `fake` take the schema's arguments, and return contiguous tensors. Where an
    argument has a gradient or a tangent, `differentiate(run, *arguments)` is called in their place;
    `run` gives the result and records nothing.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    operator = getattr(torch.ops.scatterops, name).default
    positions = _torch_private.tensor_positions(operator)

    def at_autograd(keys: Any, *arguments: Any) -> Any:
        run = _torch_private.below_autograd(operator, keys)
        tensors = [arguments[at] for at in positions if arguments[at] is not None]
        if differentiate is None or not any(map(has_derivative, tensors)):
            return run(*arguments)
        with _torch_private.allow_function_in_transform():
            return differentiate(run, *arguments)

    for backend in ("CPU", "CUDA"):
        _LIBRARY.impl(name, kernel, backend)
    _LIBRARY.impl(name, at_autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    torch.library.register_vmap(operator, functools.partial(batch, operator), lib=_LIBRARY)

    def call(*arguments: Any) -> Any:
        if _torch_private.is_watched():
            return operator(*arguments)
        tracked = False
        for at in positions:
            tensor = arguments[at]
            if tensor is not None:
                if not is_plain(tensor):
                    return operator(*arguments)
                tracked |= tensor.requires_grad
        if tracked and differentiate is not None and torch.is_grad_enabled():
            return differentiate(kernel, *arguments)
        return kernel(*arguments)

    return call


def define_composite(schema: str, function: Callable[..., Any]) -> None:
    """Registers an operator that only calls others, and so has their derivatives."""
    _LIBRARY.impl(_LIBRARY.define(schema), function, "CompositeImplicitAutograd")


def has_derivative(tensor: Tensor) -> bool:
    return (tensor.requires_grad and torch.is_grad_enabled()) or _torch_private.has_tangent(tensor)
