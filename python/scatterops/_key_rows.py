"""A caller's keys, of any integer type, as the rows that C numbers; and back."""

import torch
from torch import Tensor

from scatterops import _arguments

_SIGN = -(2**63)


def as_rows(name: str, keys: Tensor) -> Tensor:
    """A matrix of int32 or int64 whose rows compare as the keys do."""
    if _arguments.tensor(name, "keys", keys).dim() not in (1, 2):
        raise _arguments.wrong_shape(name, "keys", keys, "one or two dimensions")
    if keys.dtype == torch.uint64:
        keys = keys.view(torch.int64) ^ _SIGN
    return _arguments.integer_rows(name, "keys", keys if keys.dim() == 2 else keys[:, None])


def like(keys: Tensor, rows: Tensor, count: Tensor) -> Tensor:
    """The inverse of `as_rows`, for the first `count` rows. The rest keep all bits set."""
    if keys.dtype != rows.dtype:
        unsigned = keys.dtype == torch.uint64
        if unsigned:
            used = torch.arange(rows.shape[0], device=rows.device) < count
            rows = rows ^ used[:, None] * _SIGN
        rows = rows.view(keys.dtype) if unsigned else rows.to(keys.dtype)
    return rows if keys.dim() == 2 else rows[:, 0]


def check_mask(name: str, mask: Tensor, rows: Tensor) -> None:
    if _arguments.tensor(name, "mask", mask, rows.device).dtype != torch.bool:
        raise TypeError(f"{name}: mask is {mask.dtype}, but needs to be torch.bool")
    if mask.shape != rows.shape[:1]:
        raise _arguments.wrong_shape(name, "mask", mask, f"[{rows.shape[0]}]")
