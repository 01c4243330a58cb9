"""Row lookup."""

import torch
from torch import Tensor

from scatterops import _arguments, _native, _operators, _routing, _torch_private
from scatterops._checking import checked
from scatterops._groups import Groups, parts_of


@checked
def gather(
    src: Tensor,
    index: Tensor | Groups,
    dim: int = 0,
    *,
    alpha: float | Tensor = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`alpha * src[index]` along `dim`, with zeros where `index` is -1.

    `index` may have any shape, which takes the place of `dim` in the result. A given `out` is
    overwritten and returned, and gets no gradient.
    """
    plain = not _torch_private.is_watched() and type(dim) is type(alpha) is int
    if plain and dim == 0 and alpha == 1 and out is None:
        common = _native.common_call(src, index, 0, None)
        if common is not None:
            return common
    _arguments.tensor("gather", "src", src)
    dim = _arguments.dim("gather", dim, src)
    scale = _arguments.alpha("gather", alpha, src)
    if isinstance(index, Groups):
        parts = parts_of("gather", index, src, src.shape[dim], "src.size(dim)")
        index_shape: tuple[int, ...] = (parts[0].shape[0],)
    else:
        ids = _arguments.ids("gather", "index", index, src.device, any_shape=True)
        parts, index_shape = (ids, None, None, None), index.shape

    if out is None:
        result: Tensor = _operators.gather(src, dim, *scale, "gather", *parts)
        return result if len(index_shape) == 1 else result.view(_shape(src, dim, index_shape))

    shape = _shape(src, dim, index_shape)
    _arguments.output("gather", out, src, index=index, alpha=alpha)
    if out.shape != shape:
        raise ValueError(f"gather: out has shape {list(out.shape)}, but needs {list(shape)}")
    if torch.is_grad_enabled() and (src.requires_grad or out.requires_grad):
        raise RuntimeError(
            "gather: out is given, so there is no gradient, but src or out requires one; "
            "leave out unset, or call under torch.no_grad()"
        )
    if _torch_private.is_watched() or not all(map(_routing.is_plain, (out, src, parts[0]))):
        rows = _operators.gather(src.to(out.dtype), dim, *scale, "gather", *parts)
        return out.copy_(rows.view(shape))
    _native.gather("gather", out, src, parts, dim, *scale)
    return out


def _shape(src: Tensor, dim: int, index_shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*src.shape[:dim], *index_shape, *src.shape[dim + 1 :])
