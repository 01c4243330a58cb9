"""The rows that this rank holds of a `DTensor`. Other tensors pass through."""

from typing import Any

import torch
from torch import Tensor

from scatterops._runtime.dispatch import PLAIN_CLASSES
from scatterops._runtime.torch_private import with_sparse_shard


def is_distributed(tensor: object) -> bool:
    """Does not import `torch.distributed.tensor`, which is slow."""
    return type(tensor) not in PLAIN_CLASSES and hasattr(tensor, "to_local")


def local(tensor: Any) -> Any:
    return tensor.to_local() if is_distributed(tensor) else tensor


def local_for_sparse_gradient(tensor: Any) -> Any:
    """As `local`, whose backward pass fails on a sparse gradient."""
    return _LocalShard.apply(tensor) if is_distributed(tensor) else tensor


class _LocalShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Any:
        ctx.like = tensor.detach()
        return tensor.to_local().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if not grad.is_sparse:
            return like(ctx.like, grad)
        placeholder = torch.zeros((), dtype=grad.dtype, device=grad.device).expand(grad.shape)
        return with_sparse_shard(like(ctx.like, placeholder), grad)


def like(tensor: Any, shard: Tensor) -> Any:
    """`shard`, distributed as `tensor` is. It has the same rows, and as many dimensions or one."""
    if not is_distributed(tensor):
        return shard
    shape = tensor.shape[: shard.ndim]
    stride = tensor.stride() if shard.ndim == tensor.ndim else (1,)
    return type(tensor).from_local(
        shard, tensor.device_mesh, tensor.placements, shape=shape, stride=stride
    )
