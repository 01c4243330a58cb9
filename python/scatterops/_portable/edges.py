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


def gather_scatter(x: Tensor, weight: Tensor | None, reduce: str, label: str, graph: Any) -> Tensor:
    by_src, by_dst = graph
    messages = core.take_rows(core.accumulable(x), by_src.ids.long())
    if weight is not None:
        for _ in range(x.dim() - weight.dim()):
            weight = weight.unsqueeze(-1)
        messages = messages * weight
    index = core.along(by_dst.ids.long(), 0, x.dim())
    return core.reduce(messages, index, 0, by_dst.nodes(), reduce).to(x.dtype)
