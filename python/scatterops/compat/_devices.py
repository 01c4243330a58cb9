"""A drop-in must run wherever the library that it replaces did, also where we have no kernels."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from scatterops._runtime.portable import has_kernels, is_portable, portable
from scatterops._runtime.torch_private import is_traced

Function = TypeVar("Function", bound=Callable[..., Any])


def needs_portable_form(value: object) -> bool:
    """False for what is no tensor, which the usual checks then refuse."""
    return isinstance(value, Tensor) and (not has_kernels(value) or (is_traced() and is_portable()))


def on_device_of(value: object, function: Function) -> Function:
    """The function, in a form that serves the device of `value`."""
    return portable()(function) if needs_portable_form(value) else function
