"""`scatter`, `scatter_`, `scatter_min` and `scatter_max`."""

from functools import partial
from typing import Any

from torch import Tensor

from scatterops._capi import lib
from scatterops._ops import public
from scatterops._ops.groups import Groups, index_and_size
from scatterops._ops.scatter import other_types
from scatterops._ops.scatter.operators import (
    FILL,
    REDUCTIONS,
    UPDATE,
    Reduction,
    backward_op,
    filled,
    pack_options,
    update_by_copy,
    update_op,
)
from scatterops._runtime import checks, plans, torch_private
from scatterops._runtime.ffi import NO_FAULTS
from scatterops._runtime.index import CSR
from scatterops._runtime.structs import resized

# ---- Public functions ----


@public
def scatter(
    src: Tensor,
    index: Tensor | Groups,
    dim: int = 0,
    dim_size: int | None = None,
    reduce: str = "sum",
    *,
    fill: complex | None = None,
    deterministic: bool | None = None,
) -> Tensor:
    """Reduces the slices of `src` along `dim` into `dim_size` groups; an id of -1 is skipped.

    `reduce` is "sum", "mean", "prod", "min", "max" or "assign". An empty group gives `fill`, by
    default 0, or 1 under "prod". Without `dim_size` or a `Groups`, the largest id is read back from
    the device.
    """
    name = "scatter"
    given: Any = index._csr if type(index) is Groups else index
    if type(reduce) is str and (deterministic is None or type(deterministic) is bool):
        planned = _PLANNED.get((reduce, deterministic, type(given)))
        if (
            planned
            and fill is None
            and (out := plans.run(planned, src, given, dim, dim_size)) is not None
        ):
            return out

    dim = checks.dim(name, dim, checks.tensor(name, "src", src))
    deterministic = _check_reduction(name, src, reduce, deterministic)
    ids, size = index_and_size(name, src, index, dim, dim_size, "dim_size")
    reduction = Reduction(dim, size, reduce, False, deterministic, 1, None, name)
    old = None if fill is None else filled(src, reduction, checks.fill(name, fill, src))
    return other_types.scatter(src, old, reduction, ids)


@public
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
    `include_self`. Other rows are not touched. An `out` of a half type takes a float32 `src`, and
    is rounded once.
    """
    name = "scatter_"
    is_plain_sum = type(reduce) is str and reduce == "sum" and include_self is True
    if is_plain_sum and type(alpha) is int and alpha == 1 and deterministic is None:
        given: Any = index._csr if type(index) is Groups else index
        c_call = _ADD_BY_GROUPS if type(given) is CSR else _ADD_BY_IDS
        if plans.run_in_place(c_call, out, src, given, dim) is not None:
            return out

    dim = checks.dim(name, dim, checks.tensor(name, "src", src))
    with_old = checks.flag(name, "include_self", include_self) and reduce != "assign"
    deterministic = _check_reduction(name, src, reduce, deterministic)
    number, factor = checks.alpha(name, alpha, src)
    shape = checks.output(name, out, src, may_narrow=True).shape
    if len(shape) != src.ndim or shape != resized(src, dim, shape[dim]):
        need = f"that of src, {list(src.shape)}, in every dimension except {dim}"
        raise checks.wrong_shape(name, "out", out, need)
    ids, size = index_and_size(name, src, index, dim, shape[dim], "out.size(dim)")
    # C sees only a copy of a tensor alpha or a converted index, so it cannot find their overlap.
    if factor is not None or not (ids is index or isinstance(ids, CSR)):
        checks.no_overlap(name, "out", out, index=index, alpha=alpha)
    checks.writable(name, "out", out)
    reduction = Reduction(dim, size, reduce, with_old, deterministic, number, factor, name)
    if other_types.has_kernel(src, reduce) and not torch_private.in_transform():
        update_op(src, out, reduction, ids)
    else:
        update_by_copy(other_types.scatter, src, out, reduction, ids)
    return out


@public
def scatter_min(
    src: Tensor,
    index: Tensor | Groups,
    dim: int = 0,
    dim_size: int | None = None,
    *,
    fill: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Each group's minimum, and its first position along `dim`. An empty group gives `fill`, by
    default 0, and -1."""
    return _min_or_max("min", src, index, dim, dim_size, fill)


@public
def scatter_max(
    src: Tensor,
    index: Tensor | Groups,
    dim: int = 0,
    dim_size: int | None = None,
    *,
    fill: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Each group's maximum, and its first position along `dim`. An empty group gives `fill`, by
    default 0, and -1."""
    return _min_or_max("max", src, index, dim, dim_size, fill)


def _min_or_max(
    reduce: str,
    src: Tensor,
    index: Tensor | Groups,
    dim: int,
    dim_size: int | None,
    fill: float | None,
) -> tuple[Tensor, Tensor]:
    name = f"scatter_{reduce}"
    dim = checks.dim(name, dim, checks.tensor(name, "src", src))
    other_types.check(name, "src", src, reduce)
    ids, size = index_and_size(name, src, index, dim, dim_size, "dim_size")
    reduction = Reduction(dim, size, reduce, False, True, label=name)
    old = None if fill is None else filled(src, reduction, checks.fill(name, fill, src))
    return other_types.scatter_with_arg(src, old, reduction, ids)


def _check_reduction(name: str, src: Tensor, reduce: str, deterministic: object) -> bool | None:
    checks.choice(name, "reduce", reduce, REDUCTIONS)
    other_types.check(name, "src", src, reduce)
    return checks.deterministic(name, deterministic)


# ---- Plans ----


def planned_options(
    reduce: str, deterministic: bool | None, kind: type, mode: int = FILL, counts: int = 0
) -> tuple[bytes, bytes]:
    """The `options` of a `plans.CCall`, for an index of type `kind`. `counts` is an address."""
    off, on = (kind is CSR, True) if deterministic is None else (deterministic, deterministic)
    code = REDUCTIONS[reduce]
    return pack_options(code, mode, off, 0, 0, counts), pack_options(code, mode, on, 0, 0, counts)


def _planned(reduce: str, deterministic: bool | None, kind: type) -> plans.Operation:
    options = planned_options(reduce, deterministic, kind)
    is_planned = reduce in ("sum", "mean")
    with_counts = partial(planned_options, reduce, deterministic, kind, FILL)
    return plans.Operation(
        plans.CCall(lib.scatterops_scatter, "scatter", options),
        plans.CCall(lib.scatterops_scatter_backward, NO_FAULTS, options) if is_planned else None,
        lambda grad, dim, _, index: backward_op(grad, None, dim, None, reduce, index),
        with_counts if reduce == "mean" and kind is not CSR else None,
    )


_PLANNED = {
    (reduce, deterministic, kind): _planned(reduce, deterministic, kind)
    for reduce in REDUCTIONS
    for kind in (Tensor, CSR)
    for deterministic in (None, False, True)
}
_ADD_BY_IDS, _ADD_BY_GROUPS = (
    plans.CCall(lib.scatterops_scatter, "scatter_", planned_options("sum", None, kind, UPDATE))
    for kind in (Tensor, CSR)
)
