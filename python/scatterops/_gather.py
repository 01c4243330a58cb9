"""Row lookup."""

import torch
from torch import Tensor

from scatterops import _arguments, _gradients, _native
from scatterops._groups import Groups, parts_of
from scatterops._routing import operation


@operation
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
    _arguments.tensor("gather", "src", src)
    dim = _arguments.dim("gather", dim, src)
    factor = _arguments.alpha("gather", alpha, src)
    if isinstance(index, Groups):
        parts = parts_of("gather", index, src, src.shape[dim], "src.size(dim)")
        index_shape: tuple[int, ...] = (parts.length,)
    else:
        ids = _arguments.ids("gather", "index", index, src.device, any_shape=True)
        parts = _native.Index(ids.numel(), src.shape[dim], ids)
        index_shape = index.shape
    shape = (*src.shape[:dim], *index_shape, *src.shape[dim + 1 :])

    if out is None:
        result = _gradients.gather("gather", src, parts, dim, factor)
        return result if len(index_shape) == 1 else result.view(shape)

    _arguments.output("gather", out, src, index=index, alpha=alpha)
    if out.shape != shape:
        raise ValueError(f"gather: out has shape {list(out.shape)}, but needs {list(shape)}")
    if torch.is_grad_enabled() and (src.requires_grad or out.requires_grad):
        raise RuntimeError(
            "gather: out is given, so there is no gradient, but src or out requires one; "
            "leave out unset, or call under torch.no_grad()"
        )
    _native.gather("gather", out, src, parts, dim, factor)
    torch.autograd.graph.increment_version(out)
    return out
