"""The operations, one module for each family.

A family's module holds its public functions, which check the arguments, and its operators. Each
operator has its derivatives, and one function that calls C or, for fake tensors, only gives shapes.
It also names its portable form, which is in the module of the same name in `_portable`.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from scatterops._debug import check
from scatterops._runtime.torch_private import in_function_mode, in_jit_trace, without_default_device

Operation = TypeVar("Operation", bound=Callable[..., Any])


def without_tracer_warnings(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`torch.jit.trace` warns wherever sizes are compared, but ours only check the example."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
        return function(*args, **kwargs)


def unscriptable(operation: Operation) -> Operation:
    """Makes `torch.jit.script` refuse the operation by name, and not deep inside it."""

    def refuse(*_: Any) -> None:  # a module passes itself
        raise RuntimeError(
            f"{operation.__qualname__}: TorchScript cannot compile it; use torch.jit.trace, or "
            "scatterops.compat.torch_scatter"
        )

    operation.__prepare_scriptable__ = refuse  # type: ignore[attr-defined]
    return operation


def public(operation: Operation) -> Operation:
    """Marks a public operation, which `scatterops.reference` has under the same name.

    `torch.set_default_device` installs a mode that sends every use of a tensor through Python. No
    operation depends on the default device, so they run outside that mode.
    """
    function = check.compared_with_reference(operation) if check.ENABLED else operation

    @functools.wraps(operation)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not (in_function_mode() or in_jit_trace()):
            return function(*args, **kwargs)
        if in_jit_trace():
            return without_tracer_warnings(function, *args, **kwargs)
        return without_default_device(function, args, kwargs)

    # `torch.compile` limits its recompilations for each code object, so operations share none.
    marked = unscriptable(cast(Operation, wrapper))
    marked.__code__ = marked.__code__.replace(co_name=operation.__name__)
    marked.__module__ = "scatterops"  # the name that pickles store
    return marked
