"""As `torch_scatter.segment_coo`."""

from torch import Tensor

from scatterops.compat.torch_scatter import _routes


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """As `scatter` along the last dimension of `index`, along which its ids rise."""
    return _routes.reduce(src, index, "coo", 0, out, dim_size, reduce)


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return _routes.reduce(src, index, "coo", 0, out, dim_size, "sum")


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return _routes.reduce(src, index, "coo", 0, out, dim_size, "mean")


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return _routes.min_or_max(src, index, "coo", 0, out, dim_size, "min")


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return _routes.min_or_max(src, index, "coo", 0, out, dim_size, "max")


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """The row of each entry's group."""
    return _routes.gather(src, index, "coo", out)


segment_add_coo = segment_sum_coo
