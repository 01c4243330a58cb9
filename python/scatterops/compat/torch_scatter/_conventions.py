"""torch_scatter's results from ours: its `out`, empty groups, arg and dtypes.

`form` is the kind of index: "scatter" for any ids, "coo" for sorted ones, and "csr" for offsets.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import scatterops
from scatterops._runtime import checks
from scatterops._runtime.structs import resized
from scatterops.compat.torch_scatter import _fast_path, _old_values
from scatterops.compat.torch_scatter._layout import Layout, by_ids, by_offsets

_REDUCTIONS = {
    "sum": "sum",
    "add": "sum",
    "mul": "prod",
    "mean": "mean",
    "min": "min",
    "max": "max",
}
_NAMES = {"scatter": "scatter", "coo": "segment_coo", "csr": "segment_csr"}
_REDUCED_AS_INT32 = (torch.bool, torch.int8, torch.uint8, torch.int16)


def _checked_dim(name: str, form: str, src: Tensor, index: Tensor, dim: int) -> int:
    checks.tensor(name, "index", index, checks.tensor(name, "src", src).device)
    if form == "scatter":
        return checks.dim(name, dim, src)
    if not 0 < index.dim() <= src.dim():
        raise checks.wrong_shape(name, "the index", index, f"1 to {src.dim()} dimensions")
    return index.dim() - 1


def _size_of_out(name: str, out: Tensor, src: Tensor, dim: int) -> int:
    checks.tensor(name, "out", out, src.device)
    if out.dtype != src.dtype:
        raise TypeError(f"{name}: out is {out.dtype}, but needs the dtype of src, {src.dtype}")
    if out.dim() != src.dim() or out.shape != resized(src, dim, out.shape[dim]):
        need = f"that of src, {list(src.shape)}, in every dimension except {dim}"
        raise checks.wrong_shape(name, "out", out, need)
    return out.shape[dim]


def _layout(
    form: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None
) -> Layout:
    name = _NAMES[form]
    dim = _checked_dim(name, form, src, index, dim)
    size = size if out is None else _size_of_out(name, out, src, dim)
    if form == "csr":
        return _by_offsets(name, src.shape, index, size, "out")
    return by_ids(name, src.shape, index, dim, size, form == "coo")


def _by_offsets(
    name: str, shape: Sequence[int], indptr: Tensor, size: int | None, holder: str
) -> Layout:
    layout = by_offsets(name, shape, indptr)
    if size is not None and size != layout.size:
        raise ValueError(f"{name}: {holder} has {size} groups, but indptr has {layout.size}")
    return layout


def _rows(layout: Layout, tensor: Tensor) -> Tensor:
    return layout.merged(tensor.int() if tensor.dtype in _REDUCED_AS_INT32 else tensor)


def _result(layout: Layout, rows: Tensor, src: Tensor, out: Tensor | None) -> Tensor:
    result = layout.split_groups(rows)
    if out is not None:
        return out if result is out else out.copy_(result)
    return result if result.dtype == src.dtype else result.to(src.dtype)


def _mean(layout: Layout, rows: Tensor, old: Tensor | None, form: str) -> Tensor:
    is_float = rows.is_floating_point()
    if old is None and (is_float or form == "scatter"):
        return scatterops.scatter(rows, layout.index, layout.at, layout.groups, "mean")
    rows = rows if is_float else rows.long()
    if old is None:
        total = scatterops.scatter(rows, layout.index, layout.at, layout.groups)
    else:
        total = old.to(checks.accumulator(rows.dtype), copy=True)
        scatterops.scatter_(total, rows, layout.index, layout.at)
    return _old_values.mean(total, layout.counts(), form)


def _is_by_rows(src: Tensor, index: Tensor, dim: int) -> bool:
    """Whether the index is a vector with an id for each slice of `src` along `dim`."""
    if not (isinstance(src, Tensor) and isinstance(index, Tensor) and type(dim) is int):
        return False
    return index.ndim == 1 and -src.ndim <= dim < src.ndim and index.shape[0] == src.shape[dim]


def _gather_by_ids(by_group: Tensor, index: Tensor, shape: tuple[int, ...], dim: int) -> Tensor:
    """The gradient of a sum of a source of `shape`."""
    layout = by_ids("scatter", shape, index, dim, by_group.shape[dim], False)
    return layout.split(scatterops.gather(layout.merged_groups(by_group), layout.index, layout.at))


def reduce(
    src: Tensor, index: Tensor, form: str, dim: int, out: Tensor | None, size: int | None, how: str
) -> Tensor:
    checks.choice(_NAMES[form], "reduce", how, _REDUCTIONS)
    how = _REDUCTIONS[how]
    if form == "scatter" and out is None and _is_by_rows(src, index, dim):
        return scatterops.scatter(src, index, dim, size, how)  # whose conventions are the same here
    if form == "scatter" and out is None and how == "sum":
        total: Tensor | None = _fast_path.run(src, index, dim, size, _gather_by_ids)
        if total is not None:
            return total
    if isinstance(src, Tensor) and src.is_complex() and how in ("sum", "mean"):
        dim = _checked_dim(_NAMES[form], form, src, index, dim)
        pairs = None if out is None else torch.view_as_real(out)
        pairs = reduce(torch.view_as_real(src.resolve_conj()), index, form, dim, pairs, size, how)
        return torch.view_as_complex(pairs) if out is None else out
    layout = _layout(form, src, index, dim, out, size)
    rows = _rows(layout, src)
    old = None if out is None or form == "csr" else _rows(layout, out)
    if how == "mean":
        result = _mean(layout, rows, old, form)
    elif old is None:
        result = scatterops.scatter(rows, layout.index, layout.at, layout.groups, how)
    else:
        target = old if old is out else old.clone()
        result = scatterops.scatter_(target, rows, layout.index, layout.at, how)
    return _result(layout, result, src, out)


def min_or_max(
    src: Tensor, index: Tensor, form: str, dim: int, out: Tensor | None, size: int | None, how: str
) -> tuple[Tensor, Tensor]:
    layout = _layout(form, src, index, dim, out, size)
    function = scatterops.scatter_min if how == "min" else scatterops.scatter_max
    values, arg = function(_rows(layout, src), layout.index, layout.at, layout.groups)
    if out is not None and form != "csr":
        values, arg = _old_values.min_or_max(values, arg, _rows(layout, out), how)
    return _result(layout, values, src, out), layout.split_groups(layout.positions(arg))


def gather(src: Tensor, index: Tensor, form: str, out: Tensor | None) -> Tensor:
    name = f"gather_{form}"
    dim = _checked_dim(name, form, src, index, 0)
    length = None if out is None else _size_of_out(name, out, src, dim)
    if form == "coo":
        if length is not None and length != index.shape[dim]:
            raise ValueError(f"{name}: out has {length} entries, but index {index.shape[dim]}")
        layout = by_ids(
            name, resized(src, dim, index.shape[dim]), index, dim, src.shape[dim], False
        )
    else:
        if length is None:
            length = checks.read_count(index[..., -1].max()) if index.numel() else 0
        layout = _by_offsets(name, resized(src, dim, length), index, src.shape[dim], "src")

    def gathered(by_group: Tensor) -> Tensor:
        return layout.split(
            scatterops.gather(layout.merged_groups(by_group), layout.index, layout.at)
        )

    if out is None:
        return gathered(src)
    if form == "coo":
        return out.copy_(gathered(src))
    ones = src.new_ones(src.shape[: dim + 1] + (1,) * (src.dim() - dim - 1), dtype=torch.bool)
    return out.copy_(gathered(src).where(gathered(ones), out))


def _std(layout: Layout, rows: Tensor, out: Tensor | None, correction: int) -> Tensor:
    rows = rows if rows.is_floating_point() else rows.to(torch.get_default_dtype())
    std = scatterops.scatter_std(
        rows, layout.index, layout.at, layout.groups, correction=correction
    )
    if out is not None:
        squares, std = _old_values.std(std, layout.counts(), layout.merged(out), correction)
        out.copy_(layout.split_groups(squares))
    return layout.split_groups(std)


def statistic(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None, kind: str
) -> Tensor:
    layout = _layout("scatter", src, index, dim, out, size)
    if kind in ("std", "unbiased_std"):
        return _std(layout, _rows(layout, src), out, int(kind != "std"))
    if not src.is_floating_point():
        raise ValueError(f"scatter_{kind}: src is {src.dtype}, but needs a float type")
    function = getattr(scatterops, f"scatter_{kind}")
    rows: Tensor = function(layout.merged(src), layout.index, layout.at, layout.groups)
    if kind != "logsumexp":  # torch_scatter's result may be changed in place
        return layout.split(rows.clone() if rows.requires_grad else rows)
    old = None if out is None else layout.merged(out)
    return _result(layout, _old_values.logsumexp(rows, layout.counts(), old), src, out)
