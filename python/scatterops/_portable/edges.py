"""Message passing. Unlike the kernels, it makes a tensor with a row for each edge."""

from typing import Any

from torch import Tensor

from scatterops._portable import core, groups


def group_edges(src: Tensor, dst: Tensor, sources: int, targets: int) -> tuple[Tensor, ...]:
    is_left_out = (src < 0) | (dst < 0)
    src, dst = src.masked_fill(is_left_out, -1), dst.masked_fill(is_left_out, -1)
    return *_adjacency(src, sources, dst), *_adjacency(dst, targets, src)


def _adjacency(ids: Tensor, nodes: int, other_end: Tensor) -> tuple[Tensor, ...]:
    *buffers, order = groups.group(ids, nodes)
    return *buffers, order, other_end.index_select(0, order.long()).int()


def at_ends(by_node: Tensor, adjacency: Any) -> Tensor:
    """For each edge, the row of its end in `adjacency`, in the type in which it is accumulated."""
    return core.take_rows(core.accumulable(by_node), adjacency.ids.long())


def _from_the_left(by_edge: Tensor, dims: int) -> Tensor:
    for _ in range(dims - by_edge.dim()):
        by_edge = by_edge.unsqueeze(-1)
    return by_edge


def gather_scatter(x: Tensor, weight: Tensor | None, reduce: str, label: str, graph: Any) -> Tensor:
    return reduce_messages(x, weight, None, None, (reduce, False), graph)


def reduce_messages(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mask: None, options: Any, graph: Any
) -> Tensor:
    """Only derivatives pass a mask."""
    (reduce, relu, *_), (by_src, by_dst) = options, graph
    messages = at_ends(x, by_src)
    if weight is not None:
        messages = messages * _from_the_left(weight, x.dim())
    if bias is not None:
        messages = messages + _from_the_left(bias, x.dim())
    if relu:
        messages = messages.relu()
    index = core.along(by_dst.ids.long(), 0, x.dim())
    return core.reduce(messages, index, 0, by_dst.nodes(), reduce).to(x.dtype)


def edge_dots(at_dst: Tensor, x: Tensor, heads: int, graph: Any) -> Tensor:
    """Only `edge_dot` needs this form, and its heads are all dimensions but the first and last."""
    dots = (at_ends(at_dst, graph.by_dst) * at_ends(x, graph.by_src)).sum(-1)
    return dots.reshape(dots.shape[0], heads)
