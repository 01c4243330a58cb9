"""Row lookup."""

import torch
from torch import Tensor

from .groups import Grouped, ids_and_size


def scaled(src: Tensor, alpha: float | Tensor) -> Tensor:
    """`alpha * src`, in a type that holds it and that PyTorch can index."""
    if src.is_floating_point() and src.element_size() == 1:
        src = src.float()
    if not isinstance(alpha, Tensor) and alpha == 1:
        return src
    wide = torch.promote_types(src.dtype, torch.float32) if src.is_floating_point() else torch.int64
    return src.to(wide) * torch.as_tensor(alpha, dtype=wide, device=src.device)


def with_zero_row(rows: Tensor) -> Tensor:
    """So that an index of -1 finds zeros."""
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])


def gather(
    src: Tensor,
    index: Tensor | Grouped,
    dim: int = 0,
    *,
    alpha: float | Tensor = 1,
    out: Tensor | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    dim %= src.dim()
    ids, _ = ids_and_size(index, src.size(dim))
    rows = with_zero_row(scaled(src, alpha).movedim(dim, 0))[ids.flatten()]
    result = rows.movedim(0, dim).reshape(src.shape[:dim] + ids.shape + src.shape[dim + 1 :])
    return result.to(src.dtype).contiguous() if out is None else out.copy_(result)
