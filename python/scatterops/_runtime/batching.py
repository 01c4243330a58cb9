"""Rules for `torch.vmap`.

A rule takes the operator, the batch, the batch dimension of each argument, and the arguments of the
operator's schema. It returns the result, and the batch dimension of that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Rule = Callable[..., tuple[Any, Any]]
Dims = Sequence[int | None]

# Where the first two tensors of an index are, among arguments that end with one.
_IDS, _OFFSETS = -4, -3


def _batched_at(result: Any, dim: int) -> tuple[Any, Any]:
    return result, dim if isinstance(result, Tensor) else (dim,) * len(result)


def one_by_one(operator: Any, batch: Any, dims: Dims, *arguments: Any) -> tuple[Any, Any]:
    """The rule that suits any operator: one call for each sample."""
    pairs = list(zip(arguments, dims, strict=True))
    if batch.batch_size == 0:
        return _no_samples(operator, pairs)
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
    outputs = zip(*results, strict=True)
    return _batched_at(tuple(None if one[0] is None else torch.stack(one) for one in outputs), 0)


def _no_samples(operator: Any, pairs: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    """An empty batch of results, whose shapes a call on meta tensors finds."""

    def on_meta(value: Any, dim: int | None) -> Any:
        if not isinstance(value, Tensor):
            return value
        shape = [size for at, size in enumerate(value.shape) if at != dim]
        return torch.empty(shape, dtype=value.dtype, device="meta")

    batched = next(value for value, dim in pairs if isinstance(dim, int))

    def empty(like: Tensor | None) -> Tensor | None:
        return None if like is None else batched.new_empty((0, *like.shape), dtype=like.dtype)

    sample = operator(*[on_meta(value, dim) for value, dim in pairs])
    if sample is None:
        return None, None
    return _batched_at(
        empty(sample) if isinstance(sample, Tensor) else tuple(map(empty, sample)), 0
    )


def _with_batch(tensor: Tensor | None, source: int | None, target: int, size: int) -> Any:
    if tensor is None:
        return None
    if source is None:
        tensor, source = tensor.expand(size, *tensor.shape), 0
    return tensor.movedim(source, target)


def shared_index(count: int) -> Rule:
    """For an operator that takes `count` tensors of rows, and then `dim`. If only those tensors are
    batched, the batch becomes their first dimension, and one call serves it."""

    def rule(operator: Any, batch: Any, dims: Dims, *arguments: Any) -> tuple[Any, Any]:
        if any(dim is not None for dim in dims[count:]):
            return one_by_one(operator, batch, dims, *arguments)
        rows = [_with_batch(arguments[at], dims[at], 0, batch.batch_size) for at in range(count)]
        return _batched_at(operator(*rows, arguments[count] + 1, *arguments[count + 1 :]), 0)

    return rule


def _has_batched_ids(dims: Dims, arguments: Sequence[Any], count: int) -> bool:
    """Whether each sample has its own vector of ids, and all have the same options."""
    shares_options = all(dim is None for dim in dims[count:_IDS])
    return shares_options and dims[_IDS] is not None and arguments[_OFFSETS] is None


def _concatenated_ids(ids: Tensor, size: int) -> Tensor:
    """One index for a batch of them, with `size` groups for each sample. A bad id stays bad."""
    starts = torch.arange(ids.shape[0], device=ids.device)[:, None] * size
    return (ids + torch.where(ids < size, starts, starts[-1:]) * (ids >= 0)).flatten()


def gathering(count: int) -> Rule:
    """As `shared_index`, for an operator that turns rows by group into rows by entry. It also makes
    one call where each sample has its own ids, by concatenating the samples."""

    def rule(operator: Any, batch: Any, dims: Dims, *arguments: Any) -> tuple[Any, Any]:
        src, *others = arguments[:count]
        if not _has_batched_ids(dims, arguments, count) or any(one is not None for one in others):
            return shared_index(count)(operator, batch, dims, *arguments)
        dim, ids = arguments[count], arguments[_IDS].movedim(dims[_IDS], 0)
        src = _with_batch(src, dims[0], dim, batch.batch_size if dims[0] is not None else 1)
        all_ids = ids.flatten() if dims[0] is None else _concatenated_ids(ids, src.shape[dim + 1])
        rows = operator(src.flatten(dim, dim + 1), *arguments[1:_IDS], all_ids, None, None, None)
        return rows.unflatten(dim, ids.shape), dim

    return rule


def scattering(operator: Any, batch: Any, dims: Dims, *arguments: Any) -> tuple[Any, Any]:
    """The rule for a scatter, which takes `src`, `old`, `dim` and `size`. If each sample has its
    own ids, it concatenates the samples and makes one call."""
    if not _has_batched_ids(dims, arguments, 2):
        return shared_index(2)(operator, batch, dims, *arguments)
    samples, (dim, size) = batch.batch_size, arguments[2:4]
    rows = [_with_batch(arguments[at], dims[at], dim, samples) for at in range(2)]
    src, old = (None if tensor is None else tensor.flatten(dim, dim + 1) for tensor in rows)
    ids = _concatenated_ids(arguments[_IDS].movedim(dims[_IDS], 0), size)
    result = operator(src, old, dim, samples * size, *arguments[4:_IDS], ids, None, None, None)
    return result.unflatten(dim, (samples, size)), dim
