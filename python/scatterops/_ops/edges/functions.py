"""`gather_scatter` and `edge_dot`."""

import math
from typing import Any

import torch
from torch import Tensor

from scatterops._ops import public
from scatterops._ops.edges import fast_path
from scatterops._ops.edges.graph import Edges, Graph, checked_graph
from scatterops._ops.edges.messages import MASK_COLUMNS, Options, messages_op
from scatterops._ops.edges.spmm import sddmm_op, spmm_op
from scatterops._ops.scatter.operators import MIN_MAX
from scatterops._runtime import checks
from scatterops._runtime.checks import converted, promoted

_REDUCTIONS = ("sum", "mean", "min", "max")


@public
def gather_scatter(
    x: Tensor,
    edges: Edges,
    reduce: str = "sum",
    *,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """For each target, the "sum", "mean", "min" or "max" over its edges of the messages
    `activation(weight * x[source] + bias)`, which are never stored.

    `weight` and `bias` have a row for each edge, and broadcast to `x` from the left: for an `x` of
    [N, H, D], they may be [E], [E, H], [E, 1, D] or [E, H, D]. `activation` is None or "relu".
    """
    out: Tensor | None = fast_path.run(x, edges, reduce, weight, bias, activation)
    if out is not None:
        return out

    name, is_linear = "gather_scatter", bias is None and activation is None
    checks.number_type(name, checks.tensor(name, "x", x), "a reduction", "x")
    graph = checked_graph(name, edges, x.device)
    checks.choice(name, "reduce", reduce, _REDUCTIONS)
    sources = graph.by_src.nodes()
    if x.ndim == 0 or checks.differ(x.shape[0], sources):
        raise checks.wrong_shape(name, "x", x, f"a row for each of {sources} sources")
    if is_linear and weight is None:
        return spmm_op(x, None, reduce, name, graph)

    dtype = x.dtype
    if weight is not None:
        _check_by_edge("weight", weight, x, graph)
        dtype = checks.weighted_dtype(dtype, weight.dtype)
        if is_linear and _suits_spmm(weight, x):
            weight = converted(weight, checks.accumulator(dtype))
            return spmm_op(converted(x, dtype), weight, reduce, name, graph)
    checks.float_type(name, "x", x, " for a bias, an activation or a weight such as [E, 1, D]")
    if bias is not None:
        _check_by_edge("bias", bias, x, graph)
        dtype = promoted(dtype, bias.dtype)
    if activation is not None and activation != "relu":
        raise ValueError(f"{name}: activation is {activation!r}, but needs to be None or 'relu'")
    return converted(
        _reduce_messages(x, weight, bias, reduce, activation is not None, graph), dtype
    )


def _check_by_edge(argument: str, given: Tensor, x: Tensor, graph: Graph) -> None:
    name, length = "gather_scatter", graph.length()
    checks.tensor(name, argument, given, x.device)
    if given.dtype != x.dtype:
        if not x.is_floating_point():
            raise TypeError(
                f"{name}: {argument} is {given.dtype}, but needs the dtype of x, {x.dtype}"
            )
        checks.float_type(name, argument, given)
    shape = given.shape
    fits = 0 < len(shape) <= x.ndim and not checks.differ(shape[0], length)
    for dim in range(1, len(shape)):
        fits = fits and (shape[dim] == 1 or not checks.differ(shape[dim], x.shape[dim]))
    if not fits:
        whole = [length, *x.shape[1:]]
        need = (
            f"a row for each edge: {whole}, where any size but the first may be 1, "
            "and the last ones may be left out"
        )
        raise checks.wrong_shape(name, argument, given, need)


def _fits_split(by_edge: Tensor, x: Tensor, split: int) -> bool:
    """Whether it has all or one of the heads, which are the dimensions of `x` from 1 up to `split`,
    and likewise of the columns in a head."""
    for first, last in ((1, split), (split, x.ndim)):
        own = math.prod(by_edge.shape[first:last])
        if own != 1 and own != math.prod(x.shape[first:last]):
            return False
    return True


def _suits_spmm(weight: Tensor, x: Tensor) -> bool:
    """Whether it is one number for each edge, or for each edge and head. A number for each feature
    is such a weight too, but the kernels for messages are faster there."""
    if weight.ndim == 1:
        return True
    heads = math.prod(weight.shape[1:])
    if heads == 1:
        return True
    if x.is_floating_point() and heads == math.prod(x.shape[1:]):
        return False
    return any(
        heads == math.prod(weight.shape[1:end]) == math.prod(x.shape[1:end])
        for end in range(2, x.ndim + 1)
    )


def _choose_split(x: Tensor, by_edge: list[Tensor]) -> int:
    splits = [
        at for at in range(1, x.ndim + 1) if all([_fits_split(one, x, at) for one in by_edge])
    ]
    # The kernels are faster on rows of whole vectors, and merging H and D can make them so.
    # Otherwise the two stay apart, as a merge would copy an expanded or transposed tensor.
    if x.ndim == 3 and 2 in splits and x.shape[2] % MASK_COLUMNS == 0:
        return 2
    return splits[0] if splits else 1


def _reduce_messages(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, reduce: str, relu: bool, graph: Graph
) -> Tensor:
    """Brings the inputs into the types and shapes that the kernels take."""
    by_edge = [one for one in (weight, bias) if one is not None]
    edge_dtype = promoted(by_edge[0].dtype, by_edge[-1].dtype) if by_edge else x.dtype
    x = converted(x, promoted(x.dtype, edge_dtype))
    if x.dtype == torch.float64:  # only a float32 x can be wider than the tensors by edge
        edge_dtype = x.dtype
    split = 1 if x.ndim <= 2 else _choose_split(x, by_edge)

    def prepared(given: Any) -> Any:  # PyTorch 2.6 cannot compile an annotation with `|` here
        if given is None:
            return None
        given = converted(given, edge_dtype)
        if x.ndim <= 2 or _fits_split(given, x, split):
            return given
        padded = given.reshape(*given.shape, *[1] * (x.ndim - given.ndim))
        return padded.expand(given.shape[0], *x.shape[1:])

    follows = relu and reduce in MIN_MAX  # a ReLU keeps the order, so it can follow these
    options = Options(reduce, relu and not follows, split, "gather_scatter")
    out = messages_op(x, prepared(weight), prepared(bias), None, options, graph)
    return out.relu() if follows else out


@public
def edge_dot(at_src: Tensor, at_dst: Tensor, edges: Edges) -> Tensor:
    """For each edge, `(at_src[source] * at_dst[target]).sum(-1)`, without those two tensors."""
    name = "edge_dot"
    checks.float_type(name, "at_src", checks.tensor(name, "at_src", at_src))
    checks.float_type(name, "at_dst", checks.tensor(name, "at_dst", at_dst, at_src.device))
    graph = checked_graph(name, edges, at_src.device)
    sources, targets = graph.by_src.nodes(), graph.by_dst.nodes()
    if at_src.ndim < 2 or checks.differ(at_src.shape[0], sources):
        need = f"a row for each of {sources} sources, and two dimensions or more"
        raise checks.wrong_shape(name, "at_src", at_src, need)
    wanted = targets, *at_src.shape[1:]
    if checks.differ(at_dst.shape, wanted):
        need = f"a row like those of at_src for each target: {list(wanted)}"
        raise checks.wrong_shape(name, "at_dst", at_dst, need)
    dtype, heads = promoted(at_src.dtype, at_dst.dtype), at_src.shape[1:-1]
    dots = sddmm_op(converted(at_dst, dtype), converted(at_src, dtype), math.prod(heads), graph)
    return converted(dots if len(heads) == 1 else dots.view(dots.shape[0], *heads), dtype)
