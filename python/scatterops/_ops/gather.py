"""Row lookup: `gather`."""

from typing import Any

import torch
from torch import Tensor

from scatterops._capi import lib
from scatterops._ops import public
from scatterops._ops.bags import sparse
from scatterops._ops.groups import Groups, csr_of
from scatterops._ops.scatter import other_types
from scatterops._ops.scatter.functions import planned_options
from scatterops._ops.scatter.operators import Reduction, scatter_op
from scatterops._portable import gather as portable_form
from scatterops._portable.groups import ids_of as plain_ids
from scatterops._portable.onnx import write_to
from scatterops._runtime import batching, checks, plans, structs
from scatterops._runtime.autograd import dense, save_with_index, saved_with_index
from scatterops._runtime.dispatch import needs_dispatcher, operator
from scatterops._runtime.ffi import NO_FAULTS, call, call_with_result
from scatterops._runtime.index import CSR, INDEX, Index, ids_of
from scatterops._runtime.torch_private import Function, is_fake

_INTEGERS = {one.itemsize: one for one in (torch.int8, torch.int16, torch.int32, torch.int64)}

# The gradient of a gather is a sum.
BY_IDS, _BY_GROUPS = (
    plans.Operation(
        plans.CCall(lib.scatterops_gather, "gather", (structs.NULL, structs.NULL)),
        plans.CCall(lib.scatterops_scatter, NO_FAULTS, planned_options("sum", None, kind)),
        lambda grad, dim, size, index: scatter_op(grad, None, Reduction(dim, size), index),
    )
    for kind in (Tensor, CSR)
)


@public
def gather(
    src: Tensor,
    index: Tensor | Groups,
    dim: int = 0,
    *,
    alpha: float | Tensor = 1,
    out: Tensor | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    """`alpha * src[index]` along `dim`, with zeros where `index` is -1.

    `index` may have any shape, which takes the place of `dim` in the result. A given `out` is
    overwritten and returned, and gets no gradient. With `sparse_grad`, the gradient of `src` is a
    COO tensor that has each of the named rows once.
    """
    name = "gather"
    is_sparse = sparse_grad is not False and _checked_sparse_grad(src, dim, sparse_grad)
    if out is None and type(alpha) is int and alpha == 1 and not is_sparse:
        if type(index) is Groups:
            rows = plans.run(_BY_GROUPS, src, index._csr, dim, plans.GATHER)
        else:
            rows = plans.run(BY_IDS, src, index, dim, plans.GATHER)
        if rows is not None:
            return rows

    dim = checks.dim(name, dim, checks.tensor(name, "src", src))
    number, factor = checks.alpha(name, alpha, src)
    ids: Index
    if isinstance(index, Groups):
        ids = csr_of(name, index, src.device, src.shape[dim], "src.size(dim)")
    else:
        ids = checks.ids(name, "index", index, src.device, any_shape=True)
    if out is None:
        arguments = src, dim, number, factor, name, ids
        if is_sparse and sparse.records_gradient(src, ids_of(ids), factor):
            entries = ids if isinstance(ids, Tensor) else plain_ids(ids)
            rows = sparse.apply(sparse.SparseGather, gather_op, entries, *arguments)
        else:
            rows = gather_op(*arguments)
        is_vector = ids is index or isinstance(index, Groups) or index.ndim == 1
        return rows if is_vector else rows.view(_result_shape(src, dim, index))

    shape = _result_shape(src, dim, index)
    checks.no_overlap(name, "out", checks.output(name, out, src), src=src, index=index, alpha=alpha)
    if out.shape != shape:
        raise checks.wrong_shape(name, "out", out, str(list(shape)))
    if torch.is_grad_enabled() and (src.requires_grad or out.requires_grad):
        raise RuntimeError(
            "gather: out is given, so there is no gradient, but src or out requires one; "
            "leave out unset, or call under torch.no_grad()"
        )
    if needs_dispatcher(out, src, ids_of(ids)):
        write_to(
            out, gather_op(src.to(out.dtype), dim, number, factor, name, ids).view(shape), name
        )
        return out
    return gather_op.kernel(src, dim, number, factor, name, ids, out=out)


def _checked_sparse_grad(src: Tensor, dim: int, sparse_grad: bool) -> bool:
    name = "gather"
    if not checks.flag(name, "sparse_grad", sparse_grad):
        return False
    if checks.dim(name, dim, checks.tensor(name, "src", src)) != 0:
        raise ValueError(f"{name}: dim is {dim}, but sparse_grad needs 0")
    if src.requires_grad:
        checks.float_type(name, "src", src, " for sparse_grad")
    return src.requires_grad


def _result_shape(src: Tensor, dim: int, index: Tensor | Groups) -> tuple[int, ...]:
    entries = index._csr.ids.shape[:1] if isinstance(index, Groups) else index.shape
    return *src.shape[:dim], *entries, *src.shape[dim + 1 :]


@operator(
    f"gather(Tensor src, int dim, Scalar alpha, Tensor? factor, str label, {INDEX}) -> Tensor",
    portable_form.gather,
    batching.gathering(1),
)
def gather_op(
    src: Tensor,
    dim: int,
    alpha: float,
    factor: Tensor | None,
    label: str,
    index: Index,
    *,
    out: Tensor | None = None,
) -> Tensor:
    if is_fake(src):
        return src.new_empty(structs.resized(src, dim, ids_of(index).shape[0]))
    reads_little = not src.is_contiguous() and structs.reads_little(
        src.numel(), src.shape[dim], ids_of(index).shape[0]
    )
    if reads_little and structs.is_copied(src, dim, dim + 1):
        # Gathering ones reports the bad ids, and marks the good ones.
        ones = src.new_ones((), dtype=torch.bool).expand(src.shape[dim])
        is_good = gather_op.kernel(ones, 0, 1, None, label, index)
        src, index = named_rows(src, dim, dim + 1, plain_ids(index).where(is_good, -1))
    _ids, length, entries = structs.index(index, src.shape[dim])
    scale = structs.scalar(alpha, factor)
    if out is None:
        return call_with_result(lib.scatterops_gather, label, src, dim, length, entries, scale)
    outer, size, inner = structs.split_shape(src.shape, dim)
    _src, source = structs.array(src, outer, size, inner)
    written, target = structs.array(out, outer, length, inner)
    call(lib.scatterops_gather, label, src.get_device(), target, source, entries, scale)
    return structs.finish_write(out, written)


def named_rows(src: Tensor, first: int, end: int, ids: Tensor) -> tuple[Tensor, Tensor]:
    """A copy of only the rows that checked `ids` name, and their ids in it. The rows fill the
    dimensions from `first` to `end`. This spares a copy of all of a source that C cannot address,
    which is huge if it was expanded."""
    where: list[Any] = [slice(None)] * first
    rest = ids.clamp(min=0)
    for size in reversed(src.shape[first:end]):
        where.insert(first, rest % size)
        rest = rest // size
    # PyTorch cannot index every dtype, but it can index integers of the same size.
    bits = (
        src.detach()
        if src.is_complex() or src.is_neg()
        else src.detach().view(_INTEGERS[src.itemsize])
    )
    rows = bits[tuple(where)].view(src.dtype)
    return rows, torch.arange(len(ids), device=ids.device).where(ids >= 0, -1)


@gather_op.derivative
class _Gather(Function):
    @staticmethod
    def forward(ctx: Any, run: Any, src: Tensor, *rest: Any) -> Any:
        dim, alpha, factor, _, index = rest
        # The caller may go on to change its factor, as with a learning rate.
        factor = None if factor is None else factor.clone()
        ctx.sum = Reduction(dim, src.shape[dim], "sum", False, None, alpha, factor)
        save_with_index(ctx, index)
        return run(src, *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (index,) = saved_with_index(ctx)
        if grad.itemsize == 1:  # float8
            total = scatter_op(grad.float(), None, ctx.sum, index).to(grad.dtype)
        else:
            total = other_types.scatter(dense(grad), None, ctx.sum, index)
        return None, total, None, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, *__: Any) -> Any:
        scale = ctx.sum.alpha, ctx.sum.factor
        return gather_op(tangent, ctx.sum.dim, *scale, NO_FAULTS, *saved_with_index(ctx))
