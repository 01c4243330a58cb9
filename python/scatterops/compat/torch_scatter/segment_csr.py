"""As `torch_scatter.segment_csr`."""

from torch import Tensor

from scatterops.compat.torch_scatter import _routes


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduces between the offsets along the last dimension of `indptr`; overwrites `out`."""
    return _routes.reduce(src, indptr, "csr", 0, out, None, reduce)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return _routes.reduce(src, indptr, "csr", 0, out, None, "sum")


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return _routes.reduce(src, indptr, "csr", 0, out, None, "mean")


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _routes.min_or_max(src, indptr, "csr", 0, out, None, "min")


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _routes.min_or_max(src, indptr, "csr", 0, out, None, "max")


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The row of each entry's group."""
    return _routes.gather(src, indptr, "csr", out)


segment_add_csr = segment_sum_csr
