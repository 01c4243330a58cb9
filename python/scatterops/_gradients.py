"""The derivatives of `_operators`, in both modes. They are built from the same operators, and so
have derivatives too.

Each function takes `run`, which computes the result, and then the operator's arguments.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from scatterops import _native, _operators, _torch_private
from scatterops._native import Index

CHOICES = ("min", "max")


def save(ctx: Any, factor: Tensor | None, *tensors: Tensor | None) -> None:
    """The caller may go on to change `factor`, as a learning rate is changed."""
    tensors = (None if factor is None else factor.clone(), *tensors)
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def only(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    """Gradients for the first arguments after `run`, and none for the rest."""
    return (None, *grads, *[None] * (len(ctx.needs_input_grad) - len(grads) - 1))


def nestable(jvp: Callable[..., Any]) -> Any:
    """PyTorch runs `jvp` with forward mode off, which would lose the tangents of outer levels."""

    @functools.wraps(jvp)
    def nested(*arguments: Any) -> Any:
        with _torch_private.set_forward_mode(True):
            return jvp(*arguments)

    return staticmethod(nested)


def spread(by_group: Tensor, index: Index, dim: int) -> Tensor:
    by_entry: Tensor = _operators.gather(by_group, dim, 1, None, "", *index)
    return by_entry


def _pick(by_entry: Tensor, dim: int, arg: Tensor) -> Tensor:
    """The elements that `arg` names, and zeros for -1."""
    zeros = by_entry.new_zeros(_operators.resized(by_entry, dim, 1))
    return torch.cat([zeros, by_entry], dim).gather(dim, arg + 1)


def dense(grad: Tensor) -> Tensor:
    """`to_dense` fails under `vmap`, even on a dense tensor."""
    return grad if grad.layout is torch.strided else grad.to_dense()


def primal(saved: Any) -> Any:
    """For `jvp`, as a tangent may not have one of its own at the same level."""
    return None if saved is None else forward_ad.unpack_dual(saved).primal


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class Gather(_torch_private.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, run: Any, src: Tensor, *rest: Any) -> Any:
        ctx.dim, ctx.alpha, factor, _, *index = rest
        ctx.size = src.shape[ctx.dim]
        save(ctx, factor, *index)
        return run(src, *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (factor, *index), grad = ctx.saved_tensors, dense(grad)
        rest = (None, ctx.dim, ctx.size, "sum", False, None, ctx.alpha, factor, "", *index)
        if grad.is_complex():
            pairs = torch.view_as_real(grad.resolve_conj())
            total = torch.view_as_complex(_operators.scatter(pairs, *rest))
        elif grad.dtype not in _native.NUMBER_TYPES:  # float8
            total = _operators.scatter(grad.float(), *rest).to(grad.dtype)
        else:
            total = _operators.scatter(grad, *rest)
        return only(ctx, total)

    @nestable
    def jvp(ctx: Any, _: None, tangent: Tensor, *__: Any) -> Any:
        factor, *index = ctx.saved_tensors
        return _operators.gather(tangent, ctx.dim, ctx.alpha, factor, "", *index)


class GatherWinners(_torch_private.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, run: Any, src: Tensor, arg: Tensor, dim: int, *index: Any) -> Any:
        ctx.dim = dim
        save(ctx, None, arg, *index)
        return run(src, arg, dim, *index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return only(ctx, _pick(grad, ctx.dim, ctx.saved_tensors[1]))

    @nestable
    def jvp(ctx: Any, _: None, tangent: Tensor, *__: Any) -> Any:
        arg, *index = ctx.saved_tensors[1:]
        return _operators.gather_winners(tangent, arg, ctx.dim, *index)


class ToPadded(_torch_private.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, run: Any, src: Tensor, *rest: Any) -> Any:
        ctx.shape = rest[:2]
        save(ctx, None, *rest[-4:])
        ctx.set_materialize_grads(False)
        return run(src, *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return only(ctx)
        return only(ctx, _operators.from_padded(dense(grad), "", *ctx.saved_tensors[1:]))

    @nestable
    def jvp(ctx: Any, _: None, tangent: Tensor, *__: Any) -> Any:
        return _operators.to_padded(tangent, *ctx.shape, 0, "", *ctx.saved_tensors[1:])[0], None


class FromPadded(_torch_private.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, run: Any, padded: Tensor, label: str, *index: Any) -> Any:
        ctx.shape = padded.shape[:2]
        save(ctx, None, *index)
        return run(padded, label, *index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        index = ctx.saved_tensors[1:]
        return only(ctx, _operators.to_padded(dense(grad), *ctx.shape, 0, "", *index)[0])

    @nestable
    def jvp(ctx: Any, _: None, tangent: Tensor, *__: Any) -> Any:
        return _operators.from_padded(tangent, "", *ctx.saved_tensors[1:])


class FillVoxels(_torch_private.Function):  # type: ignore[misc]
    """A point's voxel and slot are constants; its row, x, y and z included, is a feature."""

    @staticmethod
    def forward(ctx: Any, run: Any, *arguments: Any) -> Any:
        ctx.size, ctx.mean, inverse, _, ctx.max_points = arguments[:5]
        results = run(*arguments)
        save(ctx, None, inverse, *results[2:])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return only(ctx)
        (inverse, counts, slot), grad = ctx.saved_tensors[1:], dense(grad)
        if ctx.mean:
            rows, places = (widened(grad) / counts.clamp(1)[:, None]).to(grad.dtype), inverse
        else:
            rows = grad.reshape(ctx.size * ctx.max_points, grad.shape[2])
            places = slot + inverse * ctx.max_points
        index = (places.masked_fill(slot < 0, -1), None, None, None)
        return only(ctx, *[None] * 5, spread(rows, index, 0))

    @nestable
    def jvp(ctx: Any, *tangents: Any) -> Any:
        (inverse, _, slot), tangent = ctx.saved_tensors[1:], tangents[6]
        index = (inverse.masked_fill(slot < 0, -1), None, None, None)
        if ctx.mean:
            options = (0, ctx.size, "mean", False, True, 1, None, "")
            features = _operators.scatter(tangent, None, *options, *index)
        else:
            features = _operators.to_padded(tangent, ctx.size, ctx.max_points, 0, "", *index)[0]
        return features, None, None, None


class Scatter(_torch_private.Function):  # type: ignore[misc]
    """For `scatter_with_arg` under min and max, and for `scatter` otherwise."""

    @staticmethod
    def forward(ctx: Any, run: Any, src: Tensor, old: Tensor | None, *rest: Any) -> Any:
        result = run(src, old, *rest)
        out, arg = (result, None) if isinstance(result, Tensor) else result
        *ctx.options, factor, _ = rest[:-4]
        ctx.dtypes = (src.dtype, out.dtype)
        factors = (src, old) if rest[2] == "prod" else (None, None)
        save(ctx, factor, arg, *factors, *rest[-4:])
        ctx.set_materialize_grads(False)  # or each backward pass would fill zeros for arg
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if grads[0] is None:
            return only(ctx)
        grad = dense(grads[0])
        scatter = _ScatterDerivatives(ctx, grad.dim())
        to_src = scatter.to_src(grad) if ctx.needs_input_grad[1] else None
        return only(ctx, to_src, scatter.through_old(grad) if ctx.needs_input_grad[2] else None)

    @nestable
    def jvp(ctx: Any, _: None, of_src: Tensor | None, of_old: Tensor | None, *__: Any) -> Any:
        given = of_src if of_old is None else of_old
        assert given is not None
        scatter = _ScatterDerivatives(ctx, given.dim())
        scatter.drop_tangents()
        total: Any = 0 if of_src is None else scatter.from_src(of_src)
        total = total if of_old is None else total + scatter.through_old(of_old)
        total = total.to(ctx.dtypes[1])
        return (total, None) if scatter.reduce in CHOICES else total


class _ScatterDerivatives:
    def __init__(self, ctx: Any, dims: int) -> None:
        self.factor, self.arg, self.src, self.old, *index = ctx.saved_tensors
        self.dim, self.size, self.reduce, self.with_old, self.deterministic, alpha = ctx.options
        self.alpha = self.factor if self.factor is not None else None if alpha == 1 else alpha
        self.index: Index = tuple(index)
        self.src_dtype: torch.dtype = ctx.dtypes[0]
        self.dims = dims

    def drop_tangents(self) -> None:
        self.src, self.old = primal(self.src), primal(self.old)

    def through_old(self, grad: Tensor) -> Tensor:
        """An old value reaches only its own place, so this serves both modes."""
        if not self.with_old:
            return torch.where(self.counts() > 0, grad.new_zeros(()), grad)
        if self.reduce in CHOICES:
            return grad.masked_fill(self.arg >= 0, 0)
        if self.reduce == "mean":
            return self.averaged(grad).to(grad.dtype)
        if self.reduce == "prod":
            return (grad * self.by_group(self.factors(), "prod")).to(grad.dtype)
        return grad

    def to_src(self, grad: Tensor) -> Tensor:
        if self.reduce == "prod":
            by_group = grad.double() * self.old if self.with_old else grad.double()
            return self.scaled(self.spread(by_group) * self.products_of_others()).to(self.src_dtype)
        grad = self.scaled(self.averaged(grad) if self.reduce == "mean" else grad)
        grad = grad.to(self.src_dtype)
        if self.reduce in CHOICES:
            chosen: Tensor = _operators.gather_winners(grad, self.arg, self.dim, *self.index)
            return chosen
        if self.reduce == "assign":
            length = self.index[0].shape[0]
            last = self.by_group(torch.arange(1, length + 1, device=grad.device), "assign", 0) - 1
            options = (self.dim, length, "assign", False, None, 1, None, "")
            assigned: Tensor = _operators.scatter(grad, None, *options, last, None, None, None)
            return assigned
        return self.spread(grad)

    def from_src(self, tangent: Tensor) -> Tensor:
        tangent = self.scaled(widened(tangent))
        if self.reduce in CHOICES:
            return _pick(tangent, self.dim, self.arg)
        if self.reduce == "prod":
            total = self.by_group(tangent * self.products_of_others(), "sum")
            return total * self.old if self.with_old else total
        if self.reduce == "mean":
            return self.averaged(self.by_group(tangent, "sum"))
        return self.by_group(tangent, self.reduce)

    def spread(self, by_group: Tensor) -> Tensor:
        return spread(by_group, self.index, self.dim)

    def by_group(self, by_entry: Tensor, reduce: str, dim: int | None = None) -> Tensor:
        options = (self.size, reduce, False, self.deterministic, 1, None, "")
        dim = self.dim if dim is None else dim
        result: Tensor = _operators.scatter(by_entry, None, dim, *options, *self.index)
        return result

    def along_dim(self, vector: Tensor) -> Tensor:
        return vector.view(vector.shape[0], *[1] * (self.dims - self.dim - 1))

    def scaled(self, tensor: Tensor) -> Tensor:
        return tensor if self.alpha is None else widened(tensor) * self.alpha

    def counts(self) -> Tensor:
        return self.along_dim(_operators.counts(self.index, self.size, ""))

    def averaged(self, by_group: Tensor) -> Tensor:
        counts = self.counts()
        return widened(by_group) / (counts + 1 if self.with_old else counts.clamp(1))

    def factors(self) -> Tensor:
        """In float64, where the product of all can hold what a product of the others does."""
        return self.scaled(self.src.double())

    def products_of_others(self) -> Tensor:
        """For each entry, the product of the rest of its group. Never divides by a zero."""
        ones = torch.ones((), dtype=torch.bool, device=self.src.device).expand(self.size)
        factors = self.factors().where(self.along_dim(spread(ones, self.index, 0)), 1)

        def sum_of_others(values: Tensor) -> Tensor:
            return self.spread(self.by_group(values, "sum")) - values

        is_zero = factors == 0
        nonzero = factors.masked_fill(is_zero, 1)
        other_zeros = sum_of_others(is_zero.int())
        # A single other zero stays in the product as itself, for the second derivative's sake.
        lone_zero = sum_of_others(factors.where(is_zero, 0)).where(other_zeros == 1, 0)
        zeros = lone_zero.where(other_zeros > 0, 1)
        return self.spread(self.by_group(nonzero, "prod")) / nonzero * zeros
