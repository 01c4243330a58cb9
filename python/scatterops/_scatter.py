"""Reductions by group."""

import torch
from torch import Tensor

from scatterops import _arguments, _native, _operators, _torch_private
from scatterops._checking import checked
from scatterops._groups import Groups, parts_and_size
from scatterops._library import MAX_LENGTH


def _check_reduction(
    name: str, src: Tensor, reduce: str, deterministic: bool | None
) -> bool | None:
    _arguments.choice(name, "reduce", reduce, _native.REDUCTIONS)
    if reduce != "assign":
        _arguments.number_type(name, src, reduce)
    return _arguments.exactness(name, deterministic)


@checked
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
    if not _torch_private.is_watched() and type(dim) is int and dim == 0:
        ids, size, exact = index, dim_size, deterministic
        parts: _native.Index | None = None
        if type(index) is Groups and dim_size is None:
            ids, size, parts = index._parts[0], index.size, index._parts
        if exact is None:
            exact = parts is not None or torch.are_deterministic_algorithms_enabled()
        options = _native.FILL_OPTIONS.get(reduce) if type(reduce) is str else None
        if options and type(exact) is bool and type(size) is int and 0 < size <= MAX_LENGTH:
            common = _native.common_call(src, ids, size, options[exact], parts)
            if common is not None:
                return common
    _arguments.tensor("scatter", "src", src)
    dim = _arguments.dim("scatter", dim, src)
    exact = _check_reduction("scatter", src, reduce, deterministic)
    parts, size = parts_and_size("scatter", src, index, dim, dim_size, "dim_size")
    out: Tensor = _operators.scatter(
        src, None, dim, size, reduce, False, exact, 1, None, "scatter", *parts
    )
    return out


@checked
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
    exact = _check_reduction("scatter_", src, reduce, deterministic)
    scale = _arguments.alpha("scatter_", alpha, src)
    _arguments.output("scatter_", out, src, index=index, alpha=alpha)
    if out.dim() != src.dim() or out.shape != _operators.resized(src, dim, out.shape[dim]):
        raise ValueError(
            f"scatter_: out has shape {list(out.shape)}, but needs that of src, "
            f"{list(src.shape)}, in every dimension except {dim}"
        )
    parts, size = parts_and_size("scatter_", src, index, dim, out.shape[dim], "out.size(dim)")
    _arguments.changeable("scatter_", "out", out)
    update = _operators.scatter_by_copy if _torch_private.in_transform() else _operators.scatter_
    update(src, out, dim, size, reduce, with_old, exact, *scale, "scatter_", *parts)
    return out


def _choose(
    reduce: str, src: Tensor, index: Tensor | Groups, dim: int, dim_size: int | None
) -> tuple[Tensor, Tensor]:
    name = f"scatter_{reduce}"
    _arguments.tensor(name, "src", src)
    dim = _arguments.dim(name, dim, src)
    _arguments.number_type(name, src, reduce)
    parts, size = parts_and_size(name, src, index, dim, dim_size, "dim_size")
    values, arg = _operators.scatter_with_arg(
        src, None, dim, size, reduce, False, True, 1, None, name, *parts
    )
    return values, arg


@checked
def scatter_min(
    src: Tensor, index: Tensor | Groups, dim: int = 0, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each group's minimum, and its first position along `dim`; (0, -1) for an empty group."""
    return _choose("min", src, index, dim, dim_size)


@checked
def scatter_max(
    src: Tensor, index: Tensor | Groups, dim: int = 0, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each group's maximum, and its first position along `dim`; (0, -1) for an empty group."""
    return _choose("max", src, index, dim, dim_size)
