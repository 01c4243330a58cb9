"""`_conventions` in the portable form, which TorchScript can compile too.

The index keeps its shape. `_layout` would choose by its sizes and strides, and a trace would freeze
that choice.
"""

import torch
from torch import Tensor

from scatterops._portable import core
from scatterops._portable.onnx import write_to
from scatterops._portable.statistics import by_elements
from scatterops._runtime import checks
from scatterops.compat.torch_scatter import _old_values


def _read_size(values: Tensor, plus: int) -> int:
    """The largest value plus `plus`, or 0 if there is none."""
    largest = core.with_first(values.reshape(-1).long(), 0, -plus).max()
    if torch.jit.is_scripting():  # type: ignore[attr-defined]
        return int(largest) + plus
    else:
        return checks.read_count(largest, plus)


def _with_dims(index: Tensor, dim: int, dims: int) -> Tensor:
    """A vector lies along `dim`, and any other index in front."""
    if index.is_floating_point() or index.dtype == torch.bool:
        raise TypeError("torch_scatter: the index needs an integer type")
    if dim < 0 or dim >= dims or index.dim() > dims:
        raise ValueError("torch_scatter: dim and the index need to be within the dimensions of src")
    if index.dim() == 1:
        return core.along(index.long(), dim, dims)
    return index.long().view(list(index.shape) + [1] * (dims - index.dim()))


def _check_out(out: Tensor | None, src: Tensor, dim: int) -> None:
    if out is not None:
        if out.dtype != src.dtype:
            raise TypeError("torch_scatter: out needs the dtype of src")
        if out.dim() != src.dim() or list(out.shape) != core.resized(src, dim, out.size(dim)):
            raise ValueError("torch_scatter: out needs the shape of src, except along dim")


def _offsets(indptr: Tensor, dim: int, by_group: Tensor | None) -> Tensor:
    """`by_group` has a row for each group. An empty `indptr` has no groups."""
    offsets = core.with_first(indptr, dim) if indptr.size(dim) == 0 else indptr
    if by_group is not None and by_group.size(dim) != offsets.size(dim) - 1:
        raise ValueError("torch_scatter: indptr needs one more offset than there are groups")
    return offsets


def _grouping(
    src: Tensor, index: Tensor, form: str, dim: int, out: Tensor | None, size: int | None
) -> tuple[Tensor, int, int]:
    """The `index`, `dim` and `size` that `core` takes."""
    dim = index.dim() - 1 if form != "scatter" else dim + src.dim() if dim < 0 else dim
    index = _with_dims(index, dim, src.dim())
    _check_out(out, src, dim)
    if form == "csr":
        index = _offsets(index, dim, out)
        return core.ids_from_offsets(index, src.size(dim), dim), dim, index.size(dim) - 1
    index = index.expand(core.resized(index, dim, src.size(dim)))
    if out is not None:
        return index, dim, out.size(dim)
    return index, dim, _read_size(index, 1) if size is None else size


def _write(out: Tensor, values: Tensor) -> Tensor:
    if torch.jit.is_scripting():  # type: ignore[attr-defined]
        out.copy_(values)
    else:
        write_to(out, values, "torch_scatter")
    return out


def _result(values: Tensor, src: Tensor, out: Tensor | None) -> Tensor:
    return values.to(src.dtype).contiguous() if out is None else _write(out, values)


def reduce(
    src: Tensor, index: Tensor, form: str, dim: int, out: Tensor | None, size: int | None, how: str
) -> Tensor:
    if how == "min" or how == "max":
        return min_or_max(src, index, form, dim, out, size, how)[0]
    if how not in ["sum", "add", "mean", "mul"]:
        raise ValueError("torch_scatter: reduce needs to be sum, add, mul, mean, min or max")
    index, dim, groups = _grouping(src, index, form, dim, out, size)
    values = core.reduce(src, index, dim, groups, "prod" if how == "mul" else "sum")
    if out is not None and form != "csr":
        values = values * out.clone() if how == "mul" else values + out
    if how == "mean":
        values = _old_values.mean(values, core.counts(index, dim, groups), form)
    return _result(values, src, out)


def min_or_max(
    src: Tensor, index: Tensor, form: str, dim: int, out: Tensor | None, size: int | None, how: str
) -> tuple[Tensor, Tensor]:
    index, dim, groups = _grouping(src, index, form, dim, out, size)
    arg = core.winners(src, index, dim, groups, how)
    values = core.take(src, arg, dim)
    if out is not None and form != "csr":
        values, arg = _old_values.min_or_max(values, arg, out, how)
    return _result(values, src, out), torch.where(
        arg < 0, arg + 1 + src.size(dim), arg
    ).contiguous()


def gather(src: Tensor, index: Tensor, form: str, out: Tensor | None) -> Tensor:
    dim = index.dim() - 1
    ids = _with_dims(index, dim, src.dim())
    _check_out(out, src, dim)
    if form == "csr":
        ids = _offsets(ids, dim, src)
        ids = core.ids_from_offsets(ids, _read_size(ids, 0) if out is None else out.size(dim), dim)
    values = core.take(core.widened(src), ids, dim)
    if out is not None and form == "csr":
        values = torch.where(ids < 0, out, values)
    return _result(values, src, out)


def statistic(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None, kind: str
) -> Tensor:
    index, dim, groups = _grouping(src, index, "scatter", dim, out, size)
    if kind == "std" or kind == "unbiased_std":
        correction = 0 if kind == "std" else 1
        values = by_elements(src * 1.0, index, dim, groups, "std", float(correction))
        if out is not None:
            squares, values = _old_values.std(
                values, core.counts(index, dim, groups), out, correction
            )
            _write(out, squares)
        return values
    if not src.is_floating_point():
        raise ValueError("scatter_" + kind + ": src needs a float type")
    values = by_elements(src, index, dim, groups, kind, 0.0)
    if kind == "logsumexp":
        values = _old_values.logsumexp(values, core.counts(index, dim, groups), out)
    return _result(values, src, out)
