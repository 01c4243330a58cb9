"""Gather and scatter into new tensors, with gradients. Each backward pass is built from these same
functions, and so has a gradient too."""

from typing import Any

import torch
from torch import Tensor

from scatterops import _native
from scatterops._native import FILL, REPLACE, UPDATE, Alpha, Index, Reduction

_CHOICES = ("min", "max")
_SUM = Reduction("sum")


def resized(tensor: Tensor, dim: int, size: int) -> tuple[int, ...]:
    shape = list(tensor.shape)
    shape[dim] = size
    return tuple(shape)


def _tracks(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def gather(name: str | None, src: Tensor, index: Index, dim: int, alpha: Alpha = None) -> Tensor:
    if _tracks(src):
        out: Tensor = _Gather.apply(name, src, index, dim, alpha)
    else:
        out = src.new_empty(resized(src, dim, index.length))
        _native.gather(name, out, src, index, dim, alpha)
    return out


def scatter(name: str | None, src: Tensor, index: Index, dim: int, how: Reduction) -> Tensor:
    if _tracks(src):
        out: Tensor = _Scatter.apply(name, None, src, index, dim, how)[0]
    else:
        out = src.new_empty(resized(src, dim, index.size))
        _native.scatter(name, out, src, index, dim, how)
    return out


def scatter_with_arg(
    name: str, src: Tensor, index: Index, dim: int, how: Reduction
) -> tuple[Tensor, Tensor]:
    out, arg = _Scatter.apply(name, None, src, index, dim, how)
    return out, arg


def scatter_onto(
    name: str, old: Tensor, src: Tensor, index: Index, dim: int, how: Reduction
) -> Tensor:
    """What an in-place scatter would make of `old`, which the caller may then overwrite."""
    if how.reduce == "prod":
        old = old.clone()  # its gradient needs the old values
    out: Tensor = _Scatter.apply(name, old, src, index, dim, how)[0]
    return out


def _save(ctx: Any, index: Index, dim: int, alpha: Alpha, *tensors: Tensor | None) -> None:
    ctx.sizes, ctx.dim = (index.length, index.size), dim
    ctx.alpha = alpha.clone() if isinstance(alpha, Tensor) else alpha
    ctx.save_for_backward(*index.tensors, *tensors)


def _saved(ctx: Any) -> tuple[Index, list[Any]]:
    ids, sorted_ids, order, offsets, *tensors = ctx.saved_tensors
    return Index(ctx.sizes[0], ctx.sizes[1], ids, sorted_ids, order, offsets), tensors


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, name: str | None, src: Tensor, index: Index, dim: int, alpha: Alpha
    ) -> Tensor:
        _save(ctx, index, dim, alpha)
        return gather(name, src, index, dim, alpha)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (index, _), grad = _saved(ctx), grad.to_dense()
        exact = index.offsets is not None or torch.are_deterministic_algorithms_enabled()
        how = Reduction("sum", FILL, ctx.alpha, exact)
        if grad.is_complex():
            pairs = torch.view_as_real(grad.resolve_conj())
            total = torch.view_as_complex(scatter(None, pairs, index, ctx.dim, how))
        elif grad.dtype not in _native.NUMBER_TYPES:  # float8
            total = scatter(None, grad.float(), index, ctx.dim, how).to(grad.dtype)
        else:
            total = scatter(None, grad, index, ctx.dim, how)
        return None, total, None, None, None


class _GatherWinners(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, src: Tensor, index: Index, dim: int, arg: Tensor) -> Tensor:
        ctx.dim = dim
        ctx.save_for_backward(arg)
        out = src.new_empty(resized(src, dim, index.length))
        _native.gather_winners(out, src, index, dim, arg)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (arg,) = ctx.saved_tensors
        zeros_first = torch.cat([grad.new_zeros(resized(grad, ctx.dim, 1)), grad], ctx.dim)
        return zeros_first.gather(ctx.dim, arg + 1), None, None, None


class _Scatter(torch.autograd.Function):
    """Returns the result, and the arg of min and max."""

    @staticmethod
    def forward(
        ctx: Any,
        name: str | None,
        old: Tensor | None,
        src: Tensor,
        index: Index,
        dim: int,
        how: Reduction,
    ) -> tuple[Tensor, Tensor | None]:
        shape = resized(src, dim, index.size)
        out = src.new_empty(shape) if old is None else old.clone()
        arg = src.new_empty(shape, dtype=torch.int64) if how.reduce in _CHOICES else None
        if arg is not None and old is not None:
            arg.fill_(-1)
        _native.scatter(name, out, src, index, dim, how, arg)
        factors = (old, src) if how.reduce == "prod" else (None, None)
        _save(ctx, index, dim, how.alpha, arg, *factors)
        ctx.how, ctx.src_dtype = how, src.dtype
        ctx.set_materialize_grads(False)  # or each backward pass would fill zeros for arg
        return out, arg

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grad, to_old, to_src = grads[0], None, None
        if grad is not None:
            gradients = _ScatterGradients(ctx, grad)
            to_old = gradients.to_old() if ctx.needs_input_grad[1] else None
            to_src = gradients.to_src() if ctx.needs_input_grad[2] else None
        return None, to_old, to_src, None, None, None


class _ScatterGradients:
    def __init__(self, ctx: Any, grad: Tensor) -> None:
        self.grad = grad.to_dense()
        self.index, (self.arg, self.old, self.src) = _saved(ctx)
        self.dim: int = ctx.dim
        self.how: Reduction = ctx.how._replace(alpha=ctx.alpha)
        self.src_dtype: torch.dtype = ctx.src_dtype

    def to_old(self) -> Tensor:
        grad, reduce = self.grad, self.how.reduce
        if self.how.mode == REPLACE:
            return torch.where(self.counts() > 0, grad.new_zeros(()), grad)
        if reduce in _CHOICES:
            return grad.masked_fill(self.arg >= 0, 0)
        if reduce == "mean":
            return self.averaged().to(grad.dtype)
        if reduce == "prod":
            return (grad * self.reduce(self.factors(), "prod")).to(grad.dtype)
        return grad

    def to_src(self) -> Tensor:
        grad, index, dim, reduce = self.grad, self.index, self.dim, self.how.reduce
        if reduce == "prod":
            by_group = grad.double() * self.old if self.how.mode == UPDATE else grad.double()
            return self.scaled(self.spread(by_group) * self.products_of_others())
        by_group = self.scaled(self.averaged() if reduce == "mean" else grad)
        if reduce in _CHOICES:
            chosen: Tensor = _GatherWinners.apply(by_group, index, dim, self.arg)
            return chosen
        if reduce == "assign":
            places = torch.arange(index.length, device=grad.device)
            last = places.new_full((index.size,), -1)
            _native.scatter(None, last, places, index, 0, Reduction("assign", REPLACE))
            return scatter(
                None, by_group, Index(index.size, index.length, last), dim, Reduction("assign")
            )
        return self.spread(by_group)

    def spread(self, by_group: Tensor) -> Tensor:
        return gather(None, by_group, self.index, self.dim)

    def reduce(self, by_entry: Tensor, reduce: str) -> Tensor:
        how = Reduction(reduce, deterministic=self.how.deterministic)
        return scatter(None, by_entry, self.index, self.dim, how)

    def along_dim(self, vector: Tensor) -> Tensor:
        return vector.view(-1, *[1] * (self.grad.dim() - self.dim - 1))

    def scaled(self, grad: Tensor) -> Tensor:
        """Times alpha, in the dtype of src."""
        alpha = self.how.alpha
        return (grad if alpha is None else _widened(grad) * alpha).to(self.src_dtype)

    def counts(self) -> Tensor:
        if self.index.offsets is not None:
            return self.along_dim(self.index.offsets.diff())
        ones = self.grad.new_ones((), dtype=torch.int32).expand(self.index.length)
        return self.along_dim(scatter(None, ones, self.index, 0, _SUM))

    def averaged(self) -> Tensor:
        counts = self.counts()
        return _widened(self.grad) / (counts + 1 if self.how.mode == UPDATE else counts.clamp(1))

    def factors(self) -> Tensor:
        """In float64, where the product of all can hold what a product of the others does."""
        src: Tensor = self.src.double()
        return src if self.how.alpha is None else src * self.how.alpha

    def products_of_others(self) -> Tensor:
        """For each entry, the product of the rest of its group. Never divides by a zero."""
        ones = self.grad.new_ones((), dtype=torch.bool).expand(self.index.size)
        factors = self.factors().where(self.along_dim(gather(None, ones, self.index, 0)), 1)

        def sum_of_others(values: Tensor) -> Tensor:
            return self.spread(self.reduce(values, "sum")) - values

        is_zero = factors == 0
        nonzero = factors.masked_fill(is_zero, 1)
        other_zeros = sum_of_others(is_zero.int())
        # A single other zero stays in the product as itself, for the second derivative's sake.
        lone_zero = sum_of_others(factors.where(is_zero, 0)).where(other_zeros == 1, 0)
        zeros = lone_zero.where(other_zeros > 0, 1)
        return self.spread(self.reduce(nonzero, "prod")) / nonzero * zeros


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
