"""Reductions by group."""

import torch
from torch import Tensor

from scatterops import _arguments, _gradients, _native
from scatterops._groups import Groups, parts_of
from scatterops._native import Index, Reduction
from scatterops._routing import operation


def _reduction(
    name: str, src: Tensor, index: Tensor | Groups, reduce: str, deterministic: bool | None
) -> Reduction:
    if not isinstance(reduce, str) or reduce not in _native.REDUCTIONS:
        choices = ", ".join(map(repr, _native.REDUCTIONS))
        raise ValueError(f"{name}: reduce is {reduce!r}, but needs to be one of {choices}")
    if reduce != "assign":
        _arguments.number_type(name, src, reduce)
    if deterministic is None:
        deterministic = isinstance(index, Groups) or torch.are_deterministic_algorithms_enabled()
    return Reduction(reduce, deterministic=_arguments.flag(name, "deterministic", deterministic))


def _parts(
    name: str, src: Tensor, index: Tensor | Groups, dim: int, size: int | None, source: str
) -> Index:
    if size is not None:
        size = _arguments.count(name, source, size)
    if isinstance(index, Groups):
        parts = parts_of(name, index, src, size, source)
    else:
        ids = _arguments.ids(name, "index", index, src.device)
        parts = Index(ids.numel(), _arguments.size_of(name, ids) if size is None else size, ids)
    if parts.length != src.shape[dim]:
        raise ValueError(
            f"{name}: index has {parts.length} entries, but needs src.size(dim), {src.shape[dim]}"
        )
    return parts


@operation
def scatter(
    src: Tensor,
    index: Tensor | Groups,
    dim: int = 0,
    dim_size: int | None = None,
    reduce: str = "sum",
    *,
    deterministic: bool | None = None,
) -> Tensor:
    """Reduces the slices of `src` along `dim` into `dim_size` groups; an id of -1 is skipped.

    `reduce` is "sum", "mean", "prod", "min", "max" or "assign". An empty group gives 0, or 1 under
    "prod". Without `dim_size` or a `Groups`, the largest id is read back from the device.
    """
    _arguments.tensor("scatter", "src", src)
    dim = _arguments.dim("scatter", dim, src)
    how = _reduction("scatter", src, index, reduce, deterministic)
    parts = _parts("scatter", src, index, dim, dim_size, "dim_size")
    return _gradients.scatter("scatter", src, parts, dim, how)


@operation
def scatter_(
    out: Tensor,
    src: Tensor,
    index: Tensor | Groups,
    dim: int = 0,
    reduce: str = "sum",
    *,
    alpha: float | Tensor = 1,
    include_self: bool = True,
    deterministic: bool | None = None,
) -> Tensor:
    """Reduces `alpha * src` into the rows of `out` that `index` names, and returns `out`.

    A row's old value takes part as its first entry, except under "assign" or without
    `include_self`. Other rows are not touched.
    """
    _arguments.tensor("scatter_", "src", src)
    dim = _arguments.dim("scatter_", dim, src)
    with_old = _arguments.flag("scatter_", "include_self", include_self) and reduce != "assign"
    how = _reduction("scatter_", src, index, reduce, deterministic)._replace(
        mode=_native.UPDATE if with_old else _native.REPLACE,
        alpha=_arguments.alpha("scatter_", alpha, src),
    )
    _arguments.output("scatter_", out, src, index=index, alpha=alpha)
    if out.dim() != src.dim() or out.shape != _gradients.resized(src, dim, out.shape[dim]):
        raise ValueError(
            f"scatter_: out has shape {list(out.shape)}, but needs that of src, "
            f"{list(src.shape)}, in every dimension except {dim}"
        )
    parts = _parts("scatter_", src, index, dim, out.shape[dim], "out.size(dim)")

    if not (torch.is_grad_enabled() and (src.requires_grad or out.requires_grad)):
        _native.scatter("scatter_", out, src, parts, dim, how)
        torch.autograd.graph.increment_version(out)
        return out
    if out.is_leaf and out.requires_grad:
        raise RuntimeError(
            "scatter_: out is a leaf that requires a gradient, so it can be changed only under "
            "torch.no_grad()"
        )
    return out.copy_(_gradients.scatter_onto("scatter_", out, src, parts, dim, how))


def _choose(
    reduce: str, src: Tensor, index: Tensor | Groups, dim: int, dim_size: int | None
) -> tuple[Tensor, Tensor]:
    name = f"scatter_{reduce}"
    _arguments.tensor(name, "src", src)
    dim = _arguments.dim(name, dim, src)
    how = _reduction(name, src, index, reduce, True)
    parts = _parts(name, src, index, dim, dim_size, "dim_size")
    return _gradients.scatter_with_arg(name, src, parts, dim, how)


@operation
def scatter_min(
    src: Tensor, index: Tensor | Groups, dim: int = 0, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each group's minimum, and its first position along `dim`; (0, -1) for an empty group."""
    return _choose("min", src, index, dim, dim_size)


@operation
def scatter_max(
    src: Tensor, index: Tensor | Groups, dim: int = 0, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each group's maximum, and its first position along `dim`; (0, -1) for an empty group."""
    return _choose("max", src, index, dim, dim_size)
