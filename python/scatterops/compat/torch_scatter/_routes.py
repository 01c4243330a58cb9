"""Sends each call to the kernels or to the portable form. A scripted call is always portable."""

from typing import Any

import torch
from torch import Tensor

from scatterops._ops import without_tracer_warnings
from scatterops._runtime.dispatch import composite_operator
from scatterops.compat._devices import needs_portable_form
from scatterops.compat.torch_scatter import _conventions, _portable

# Scripts that were saved with release 0.1 name these operators.
_BY_GROUP = "Tensor src, Tensor index, str form, int dim, Tensor(a!)? out, int? size, str how"
composite_operator(f"compat_reduce({_BY_GROUP}) -> Tensor(a!)", _conventions.reduce)
composite_operator(f"compat_choose({_BY_GROUP}) -> (Tensor(a!), Tensor)", _conventions.min_or_max)
composite_operator(
    "compat_gather(Tensor src, Tensor index, str form, Tensor(a!)? out) -> Tensor(a!)",
    _conventions.gather,
)
composite_operator(
    "compat_statistic(Tensor src, Tensor index, int dim, Tensor(a!)? out, int? size, str kind) "
    "-> Tensor(a!)",
    _conventions.statistic,
)


def _call(name: str, src: Tensor, *rest: Any) -> Any:
    if not needs_portable_form(src):
        return getattr(_conventions, name)(src, *rest)
    if torch.jit.is_tracing():
        return without_tracer_warnings(getattr(_portable, name), src, *rest)
    return getattr(_portable, name)(src, *rest)


# TorchScript reads only the first branch of each function, and needs the `else` to see that.
# mypy: disable-error-code="attr-defined, no-any-return"


def reduce(
    src: Tensor, index: Tensor, form: str, dim: int, out: Tensor | None, size: int | None, how: str
) -> Tensor:
    if torch.jit.is_scripting():
        return _portable.reduce(src, index, form, dim, out, size, how)
    else:
        return _call("reduce", src, index, form, dim, out, size, how)


def min_or_max(
    src: Tensor, index: Tensor, form: str, dim: int, out: Tensor | None, size: int | None, how: str
) -> tuple[Tensor, Tensor]:
    if torch.jit.is_scripting():
        return _portable.min_or_max(src, index, form, dim, out, size, how)
    else:
        return _call("min_or_max", src, index, form, dim, out, size, how)


def gather(src: Tensor, index: Tensor, form: str, out: Tensor | None) -> Tensor:
    if torch.jit.is_scripting():
        return _portable.gather(src, index, form, out)
    else:
        return _call("gather", src, index, form, out)


def statistic(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None, kind: str
) -> Tensor:
    if torch.jit.is_scripting():
        return _portable.statistic(src, index, dim, out, size, kind)
    else:
        return _call("statistic", src, index, dim, out, size, kind)
