"""The operations, one module for each family.

A family's module holds its public functions, which check the arguments, and its operators. Each
operator has its derivatives, and one function that calls C or, for fake tensors, only gives shapes.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from scatterops._debug import check
from scatterops._runtime.torch_private import in_function_mode, without_default_device

Operation = TypeVar("Operation", bound=Callable[..., Any])


def public(operation: Operation) -> Operation:
    """Marks a public operation, which `scatterops.reference` has under the same name.

    `torch.set_default_device` installs a mode that sends every use of a tensor through Python. No
    operation depends on the default device, so they run outside that mode.
    """
    function = check.compared_with_reference(operation) if check.ENABLED else operation

    @functools.wraps(operation)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and in_function_mode():
            return without_default_device(function, args, kwargs)
        return function(*args, **kwargs)

    # `torch.compile` limits its recompilations for each code object, so operations share none.
    marked = cast(Operation, wrapper)
    marked.__code__ = marked.__code__.replace(co_name=operation.__name__)
    marked.__module__ = "scatterops"  # the name that pickles store
    return marked
