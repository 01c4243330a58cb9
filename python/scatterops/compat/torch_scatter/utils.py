"""As `torch_scatter.utils`."""

from torch import Tensor


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expands `src` to the shape of `other`. A vector lies along `dim`, and all else in front."""
    return expanded(src, list(other.shape), dim + other.dim() if dim < 0 else dim)


def expanded(index: Tensor, shape: list[int], dim: int) -> Tensor:
    before = dim if index.dim() == 1 else 0
    after = len(shape) - before - index.dim()
    return index.view([1] * before + list(index.shape) + [1] * after).expand(shape)
