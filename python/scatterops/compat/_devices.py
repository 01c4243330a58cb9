"""A drop-in must run wherever the library that it replaces did, also where we have no kernels."""

import contextlib
from typing import Any

from torch import Tensor

from scatterops._runtime.portable import has_kernels, is_portable, portable
from scatterops._runtime.torch_private import is_traced


def needs_portable_form(value: object) -> bool:
    """False for what is no tensor, which the usual checks then refuse."""
    return isinstance(value, Tensor) and (not has_kernels(value) or (is_traced() and is_portable()))


def on_any_device(value: object) -> Any:
    """For a `with` block, in which operations serve the device of `value`."""
    return portable() if needs_portable_form(value) else contextlib.nullcontext()
