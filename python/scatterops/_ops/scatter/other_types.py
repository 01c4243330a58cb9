"""Reductions of the dtypes that the kernels lack: bool, short and unsigned integers, and complex.

They are converted to a dtype that the kernels have, and back. Other dtypes pass straight through.
"""

import torch
from torch import Tensor

from scatterops._ops.groups import SIGN_BIT, Groups
from scatterops._ops.scatter.operators import (
    MIN_MAX,
    Reduction,
    filled,
    scatter_op,
    with_arg_op,
)
from scatterops._portable.core import along
from scatterops._runtime.index import CSR, Index
from scatterops._runtime.portable import is_portable
from scatterops._runtime.structs import NUMBER_TYPES

_REDUCED_AS = {
    **dict.fromkeys((torch.bool, torch.int8, torch.uint8, torch.int16, torch.uint16), torch.int32),
    **dict.fromkeys((torch.uint32, torch.uint64), torch.int64),
}


def has_kernel(src: Tensor, reduce: str) -> bool:
    return src.dtype in NUMBER_TYPES or reduce == "assign"


def check(operation: str, name: str, src: Tensor, reduce: str) -> None:
    if has_kernel(src, reduce):
        return
    if src.dtype == torch.uint64 and reduce == "mean":
        raise TypeError(
            f"{operation}: {name} is {src.dtype}, but mean needs a type that int64 holds"
        )
    if src.dtype in _REDUCED_AS:
        return
    if not src.is_complex() or reduce in MIN_MAX:
        kinds = "integers, or floats of 16 bits or more" + ", or complex numbers" * (
            reduce not in MIN_MAX
        )
        raise TypeError(f"{operation}: {name} is {src.dtype}, but {reduce} needs {kinds}")


def scatter(src: Tensor, old: Tensor | None, reduction: Reduction, index: Index) -> Tensor:
    """As `scatter_op`."""
    if has_kernel(src, reduction.reduce):
        return scatter_op(src, old, reduction, index)
    if src.is_complex() and reduction.reduce == "prod":
        return _complex_product(src, old, reduction, index)
    return _restored(scatter_op(*_converted(src, old, reduction), reduction, index), src, reduction)


def scatter_with_arg(
    src: Tensor, old: Tensor | None, reduction: Reduction, index: Index
) -> tuple[Tensor, Tensor]:
    """As `with_arg_op`."""
    if src.dtype in NUMBER_TYPES:
        return with_arg_op(src, old, reduction, index)
    values, arg = with_arg_op(*_converted(src, old, reduction), reduction, index)
    return _restored(values, src, reduction), arg


def _flips_sign(src: Tensor, reduction: Reduction) -> bool:
    """With its top bit flipped, an int64 compares as the uint64 that it came from."""
    return src.dtype == torch.uint64 and reduction.reduce in MIN_MAX


def _converted(
    src: Tensor, old: Tensor | None, reduction: Reduction
) -> tuple[Tensor, Tensor | None]:
    def convert(tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            return torch.view_as_real(tensor.resolve_conj())
        wide = tensor.to(_REDUCED_AS[tensor.dtype])
        return wide ^ SIGN_BIT if _flips_sign(src, reduction) else wide

    if old is None and _flips_sign(src, reduction):
        old = filled(src, reduction, 0)  # or an empty group's 0 would be flipped back too
    return convert(src), None if old is None else convert(old)


def _restored(result: Tensor, src: Tensor, reduction: Reduction) -> Tensor:
    if src.is_complex():
        return torch.view_as_complex(result)
    return (result ^ SIGN_BIT if _flips_sign(src, reduction) else result).to(src.dtype)


def _complex_product(src: Tensor, old: Tensor | None, reduction: Reduction, index: Index) -> Tensor:
    """A running product through each sorted group, whose reach doubles in each round. Magnitudes
    and angles would take one round, but are inexact and have no gradient at 0."""
    if is_portable():
        return scatter_op(src, old, reduction, index)
    dim, size = reduction.dim, reduction.size
    groups = Groups._of(index) if isinstance(index, CSR) else Groups(index, size)
    order = groups.order
    ranks = along(groups.rank[order], dim, src.dim())
    products, reach = src.index_select(dim, order), 1
    while reach < order.shape[0]:
        earlier = products.roll(reach, dim).where(ranks >= reach, 1)
        products = (products * earlier).where(ranks >= reach, products)
        reach *= 2
    ones = filled(src, reduction, 1)
    last_of_each = reduction._replace(reduce="assign", with_old=False)
    start = ones if old is None or reduction.with_old else old
    result = scatter_op(products, start, last_of_each, groups.index[order])
    return result * old if old is not None and reduction.with_old else result
