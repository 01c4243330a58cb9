"""Gathers and reductions along `dim`, from which the other portable forms are made.

`ids` is a vector. An `index` has as many dimensions as the source, and broadcasts to it in all but
`dim`. Both are int64, and hold -1 for an entry in no group. Such entries go to a spare group in
front, which is dropped, as removing them would make a size that depends on the data.
"""

import torch
from torch import Tensor

from scatterops._portable import onnx

# mypy: disable-error-code="attr-defined"


def widened(tensor: Tensor) -> Tensor:
    """In float32 if it has a half type."""
    is_half = (
        tensor.is_floating_point()
        and tensor.dtype != torch.float32
        and tensor.dtype != torch.float64
    )
    return tensor.float() if is_half else tensor


def accumulable(tensor: Tensor) -> Tensor:
    """In the type in which it is accumulated."""
    return widened(tensor) if tensor.is_floating_point() or tensor.is_complex() else tensor.long()


def resized(tensor: Tensor, dim: int, size: int) -> list[int]:
    """As `structs.resized`, but a list: TorchScript has no tuples of unknown length."""
    shape = list(tensor.shape)
    shape[dim] = size
    return shape


def along(vector: Tensor, dim: int, dims: int) -> Tensor:
    """A view with `dims` dimensions, in which the vector lies along `dim`."""
    shape = [1] * dims
    shape[dim] = -1
    return vector.view(shape)


def positions(tensor: Tensor, dim: int = 0) -> Tensor:
    """0, 1, 2, ... along `dim`, in a shape that broadcasts to the tensor."""
    return along(torch.arange(tensor.size(dim), device=tensor.device), dim, tensor.dim())


def with_first(tensor: Tensor, dim: int = 0, value: int = 0) -> Tensor:
    """The tensor, after a new first row of `value`."""
    return torch.cat([tensor.new_full(resized(tensor, dim, 1), value), tensor], dim)


def differences(vector: Tensor) -> Tensor:
    """`vector.diff()`, which the tracing ONNX exporter lacks."""
    return vector[1:] - vector[:-1] if torch.jit.is_tracing() else vector.diff()


def quotient(total: Tensor, divisor: Tensor, floors: bool) -> Tensor:
    """Divides integers by positive ones, rounding down or else toward zero. The ONNX exporters
    disagree on negative numbers, and one sends a `rounding_mode` through float32."""
    is_negative = (total < 0).long()
    magnitude = total.abs() + is_negative * (divisor - 1) if floors else total.abs()
    return magnitude // divisor * (1 - 2 * is_negative)


def take_rows(src: Tensor, ids: Tensor, dim: int = 0, missing: int = 0) -> Tensor:
    """The rows that `ids` name, and `missing` for -1."""
    return with_first(src, dim, missing).index_select(dim, ids + 1)


def take(src: Tensor, index: Tensor, dim: int) -> Tensor:
    """The elements that `index` names, and zeros for -1."""
    return with_first(src, dim).gather(dim, (index + 1).expand(resized(src, dim, index.size(dim))))


def _scatter(start: Tensor, src: Tensor, index: Tensor, dim: int, size: int, reduce: str) -> Tensor:
    """`start` has `size` rows after that of the spare group."""
    shifted = (index + 1).expand_as(src)
    if reduce == "sum":
        result = start.scatter_add(dim, shifted, src)
    else:
        result = start.scatter_reduce(dim, shifted, src, reduce)
    if not torch.jit.is_scripting():  # noqa: SIM102
        # This exporter gives its own nodes the wrong rank, on which onnxruntime can fail.
        if onnx.in_export_by_tracing():
            reduction = {"sum": "add", "prod": "mul", "amin": "min", "amax": "max"}[reduce]
            result = onnx.as_node(
                result, "ScatterElements", (start, shifted, src), axis=dim, reduction=reduction
            )
    return result.narrow(dim, 1, size)


def sums(src: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    return _scatter(src.new_zeros(resized(src, dim, size + 1)), src, index, dim, size, "sum")


def counts(index: Tensor, dim: int, size: int) -> Tensor:
    """The entries in each group, in a shape that broadcasts to the result of a reduction."""
    return sums(torch.ones_like(index), index, dim, size)


def extremes(src: Tensor, index: Tensor, dim: int, size: int, reduce: str) -> Tensor:
    """Each group's "min" or "max", or 0. It has no gradient, and runtimes differ on NaN."""
    src = src.detach()
    start = src.new_zeros(resized(src, dim, size + 1))
    any_entry = start.scatter(dim, (index + 1).expand_as(src), src)
    return _scatter(any_entry, src, index, dim, size, "amin" if reduce == "min" else "amax")


def last_positions(index: Tensor, dim: int, size: int) -> Tensor:
    """The position of each group's last entry, or -1."""
    start = index.new_full(resized(index, dim, size + 1), -1)
    return _scatter(start, positions(index, dim).expand_as(index), index, dim, size, "amax")


def winners(src: Tensor, index: Tensor, dim: int, size: int, reduce: str) -> Tensor:
    """The position of each group's first NaN, or else of its first "min" or "max", or -1."""
    src = accumulable(src.detach())
    is_best = src == take(extremes(src, index, dim, size, reduce), index, dim)
    # The lowest score wins. NaNs score below 0, and the losers as high as an empty group.
    length, places = src.size(dim), positions(src, dim)
    scores = torch.where(is_best, places.int(), (torch.zeros_like(places) + length).int())
    if src.is_floating_point():
        scores = torch.where(src.isnan(), (places - length).int(), scores)
    start = (places.new_zeros(resized(src, dim, size + 1)) + length).int()
    best = _scatter(start, scores, index, dim, size, "amin").long()
    return torch.where(best < 0, best + length, best.masked_fill(best == length, -1))


def reduce(src: Tensor, index: Tensor, dim: int, size: int, how: str) -> Tensor:
    """A "sum", "mean", "prod", "min" or "max", in the type in which it is accumulated."""
    src = accumulable(src)
    if how == "sum":
        return sums(src, index, dim, size)
    if how == "mean":
        total, divisor = sums(src, index, dim, size), counts(index, dim, size).clamp(min=1)
        if src.dtype == torch.int64:
            return quotient(total, divisor, True)
        return total / divisor
    if how == "prod":
        start = src.new_ones(resized(src, dim, size + 1))
        # The mask keeps a NaN in no group from the gradient. That also needs the result unchanged.
        return _scatter(start, src.masked_fill(index < 0, 1), index, dim, size, "prod").clone()
    return take(src, winners(src, index, dim, size, how), dim)


def ids_from_offsets(offsets: Tensor, length: int, dim: int = 0) -> Tensor:
    """The group of each of `length` entries along `dim`, or -1 outside the offsets."""
    passed = counts(offsets.long(), dim, length + 1).cumsum(dim)
    return (passed.masked_fill(passed == offsets.size(dim), 0) - 1).narrow(dim, 0, length)
