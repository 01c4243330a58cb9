"""As `torch_scatter.composite`. `eps` has no effect, as no sum here needs one."""

from torch import Tensor

from scatterops.compat.torch_scatter import _routes


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    return _routes.statistic(src, index, dim, None, dim_size, "softmax")


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    return _routes.statistic(src, index, dim, None, dim_size, "log_softmax")


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    return _routes.statistic(src, index, dim, out, dim_size, "logsumexp")


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    kind = "unbiased_std" if unbiased else "std"
    return _routes.statistic(src, index, dim, out, dim_size, kind)
