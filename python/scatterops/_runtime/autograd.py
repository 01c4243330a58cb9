"""What the families' derivatives share.

A `Function` here takes `run`, which computes the result, and then the operator's arguments. Its
derivatives call operators that have derivatives themselves, so that higher orders work.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from scatterops._runtime.index import CSR, Index

# Ends the result of a `backward`, for the remaining arguments. PyTorch ignores surplus Nones.
NO_GRADS = (None,) * 9


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """`ctx.save_for_backward` and `ctx.save_for_forward` in one."""
    ctx.to_save = ctx.saved_for_forward = tensors


def save_with_index(ctx: Any, index: Index, *tensors: Tensor | None) -> None:
    """A `CSR` never changes, so `ctx` keeps it without saving its four tensors."""
    ctx.csr, ids = (index, None) if type(index) is CSR else (None, index)
    ctx.to_save = ctx.saved_for_forward = ids, *tensors


def saved_with_index(ctx: Any) -> Any:
    return ctx.saved_tensors if ctx.csr is None else (ctx.csr, *ctx.saved_tensors[1:])


def dense(grad: Tensor) -> Tensor:
    """Makes a sparse gradient dense. Our operators do that themselves, so this is needed only
    before other functions."""
    return grad if grad.layout is torch.strided else grad.to_dense()


def primal(tensor: Any) -> Any:
    """A saved tensor, or None, without its tangent: the result of `jvp` must not have one."""
    return None if tensor is None else forward_ad.unpack_dual(tensor).primal
