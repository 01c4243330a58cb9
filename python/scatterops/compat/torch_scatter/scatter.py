"""As `torch_scatter.scatter`."""

from torch import Tensor

from scatterops.compat.torch_scatter import _routes


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduces along `dim` by an index that broadcasts to `src`, and into `out` if given."""
    return _routes.reduce(src, index, "scatter", dim, out, dim_size, reduce)


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    return _routes.reduce(src, index, "scatter", dim, out, dim_size, "sum")


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    return _routes.reduce(src, index, "scatter", dim, out, dim_size, "mean")


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    return _routes.min_or_max(src, index, "scatter", dim, out, dim_size, "min")


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    return _routes.min_or_max(src, index, "scatter", dim, out, dim_size, "max")


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    return _routes.reduce(src, index, "scatter", dim, out, dim_size, "mul")


scatter_add = scatter_sum
