"""Rules for `torch.vmap`. Each takes the operator, the batch, where each argument has its batch
dimension, and the arguments. It returns the result, and where that has its batch dimension."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Rule = Callable[..., tuple[Any, Any]]
Dims = Sequence[int | None]

_IDS = -4  # among the arguments


def _at(result: Any, dim: int) -> tuple[Any, Any]:
    return result, dim if isinstance(result, Tensor) else (dim,) * len(result)


def one_by_one(operator: Any, batch: Any, dims: Dims, *arguments: Any) -> tuple[Any, Any]:
    pairs = list(zip(arguments, dims, strict=True))
    results = [
        operator(
            *(value.select(dim, at) if isinstance(dim, int) else value for value, dim in pairs)
        )
        for at in range(batch.batch_size)
    ]
    if results[0] is None:
        return None, None
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return _at(tuple(map(torch.stack, zip(*results, strict=True))), 0)


def _with_batch(tensor: Tensor | None, source: int | None, target: int, size: int) -> Any:
    if tensor is None:
        return None
    if source is None:
        tensor, source = tensor.expand(size, *tensor.shape), 0
    return tensor.movedim(source, target)


def along_outer(count: int) -> Rule:
    """For an operator whose arguments start with so many tensors of rows, and then `dim`."""

    def rule(operator: Any, batch: Any, dims: Dims, *arguments: Any) -> tuple[Any, Any]:
        if any(dim is not None for dim in dims[count:]):
            return one_by_one(operator, batch, dims, *arguments)
        rows = [_with_batch(arguments[at], dims[at], 0, batch.batch_size) for at in range(count)]
        return _at(operator(*rows, arguments[count] + 1, *arguments[count + 1 :]), 0)

    return rule


def _has_own_ids(dims: Dims, arguments: Sequence[Any], count: int) -> bool:
    """Whether each sample has a plain index of its own, and all share the options."""
    shares_options = all(dim is None for dim in dims[count:_IDS])
    return shares_options and dims[_IDS] is not None and arguments[_IDS + 1] is None


def _joined_ids(ids: Tensor, size: int) -> Tensor:
    """One index for a batch of them, with `size` groups for each. A bad id stays bad."""
    starts = torch.arange(ids.shape[0], device=ids.device)[:, None] * size
    return (ids + torch.where(ids < size, starts, starts[-1:]) * (ids >= 0)).flatten()


def gather(operator: Any, batch: Any, dims: Dims, *arguments: Any) -> tuple[Any, Any]:
    if not _has_own_ids(dims, arguments, 1):
        return along_outer(1)(operator, batch, dims, *arguments)
    src, dim = arguments[:2]
    ids = arguments[_IDS].movedim(dims[_IDS], 0)
    joined = ids.flatten()
    if dims[0] is not None:
        src = src.movedim(dims[0], dim)
        src, joined = src.flatten(dim, dim + 1), _joined_ids(ids, src.shape[dim + 1])
    result = operator(src, *arguments[1:_IDS], joined, None, None, None)
    return result.unflatten(dim, ids.shape), dim


def scatter(operator: Any, batch: Any, dims: Dims, *arguments: Any) -> tuple[Any, Any]:
    if not _has_own_ids(dims, arguments, 2):
        return along_outer(2)(operator, batch, dims, *arguments)
    samples, (dim, size) = batch.batch_size, arguments[2:4]
    rows = [_with_batch(arguments[at], dims[at], dim, samples) for at in range(2)]
    src, old = (None if tensor is None else tensor.flatten(dim, dim + 1) for tensor in rows)
    ids = _joined_ids(arguments[_IDS].movedim(dims[_IDS], 0), size)
    result = operator(src, old, dim, samples * size, *arguments[4:_IDS], ids, None, None, None)
    return result.unflatten(dim, (samples, size)), dim
