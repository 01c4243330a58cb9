"""The rows that this rank holds of a `DTensor`. Other tensors pass through."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from scatterops._runtime.dispatch import PLAIN_CLASSES
from scatterops._runtime.torch_private import with_sparse_shard

_shards_in_graphs: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # by their DTensor's id


def is_distributed(tensor: object) -> bool:
    """Does not import `torch.distributed.tensor`, which is slow."""
    return type(tensor) not in PLAIN_CLASSES and hasattr(tensor, "to_local")


def local(tensor: Any) -> Any:
    return tensor.to_local() if is_distributed(tensor) else tensor


def local_with_gradient(tensor: Any) -> Any:
    """Like `local`, but its backward pass accepts a sparse gradient. Autograd cannot add two such
    `DTensor`s. So while a result is kept alive, further calls share it, and with it one node."""
    if not (is_distributed(tensor) and tensor.requires_grad and torch.is_grad_enabled()):
        return local(tensor)
    shard = _shards_in_graphs.get(id(tensor))
    if shard is None or not shard.is_set_to(tensor.detach().to_local()):
        shard = _shards_in_graphs[id(tensor)] = _LocalShard.apply(tensor)
    return shard


class _LocalShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Any:
        ctx.like = tensor  # which also keeps its id from being reused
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
