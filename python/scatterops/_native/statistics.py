"""Softmax and its kin."""

import math
from typing import Any

from torch import Tensor

from scatterops._capi import ffi, lib
from scatterops._native.calls import call
from scatterops._native.structs import dense, fold, index_struct

SOFTMAXES = ("softmax", "log_softmax")

_KINDS = {
    name: getattr(lib, f"SCATTEROPS_{name.upper()}") for name in (*SOFTMAXES, "logsumexp", "std")
}
_OPTIONS_BYTES = ffi.sizeof("scatterops_statistic_options")


def statistic(
    out: Tensor,
    grad: Tensor | None,
    src: Tensor,
    dim: int,
    size: int,
    kind: str,
    correction: float,
    label: str,
    *index: Any,
) -> None:
    """With `grad`, this is the backward pass, and `src` what that has saved."""
    shape = list(src.shape)
    outer, inner = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
    if grad is not None and kind in SOFTMAXES:  # they need the same strides
        grad, src = grad.contiguous(), src.contiguous()
    folded = [fold(one, outer, one.shape[dim], inner) for one in (grad, src) if one is not None]
    _ids, entries = index_struct(index, size)
    function = lib.scatterops_statistic if grad is None else lib.scatterops_statistic_backward
    arrays = dense(out, outer, out.shape[dim], inner), *(struct for _, struct in folded)
    call(function, label, src, *arrays, entries, [(_OPTIONS_BYTES, _KINDS[kind], correction)])
