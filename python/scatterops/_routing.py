"""What stands between a user and every operation."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from scatterops import _checking, _torch_private

P = ParamSpec("P")
R = TypeVar("R")


def operation(function: Callable[P, R]) -> Callable[P, R]:
    """Runs `function` eagerly on real tensors, or refuses; checks it under SCATTEROPS_CHECK."""

    def eager(*args: P.args, **kwargs: P.kwargs) -> R:
        transform = _torch_private.active_transform()
        if transform:
            raise NotImplementedError(
                f"{function.__qualname__.removesuffix('.__init__')}: cannot run under {transform}; "
                "scatterops.reference has the same operation in plain PyTorch"
            )
        if _checking.ENABLED:
            return _checking.run(function, *args, **kwargs)
        return function(*args, **kwargs)

    @functools.wraps(function)
    def routed(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_dynamo_compiling():
            # A graph break. Disabling ahead of time would import the compiler with this package.
            outside_graph: Callable[P, R] = torch.compiler.disable(eager)
            return outside_graph(*args, **kwargs)
        return eager(*args, **kwargs)

    return routed
