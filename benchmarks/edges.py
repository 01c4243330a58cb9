"""Rows that pass messages along edges."""

from functools import partial

import torch

import scatterops
from benchmarks.rows import Case, Inputs, K, M, Row, csr_matrix, memory_limit, with_backward

CHECKED_ELEMENTS = 1 << 29  # the reference makes a row for each edge


def messages(inputs: Inputs, length: int, nodes: int, width: int, spread: str = "uniform") -> Case:
    x, src, dst = (
        inputs.values(nodes, width),
        inputs.ids(length, nodes),
        inputs.ids(length, nodes, spread),
    )
    edges = scatterops.Edges(src, dst, len(x))
    matrix = csr_matrix(edges.dst, src, x)

    def check() -> None:
        torch.testing.assert_close(
            scatterops.gather_scatter(x, edges), matrix @ x, atol=0.05, rtol=1e-4
        )

    return Case(
        "gather_scatter",
        {"x": x, "edges": edges},
        {"sparse.mm": partial(torch.sparse.mm, matrix, x)},
        8 * len(src) + 2 * x.nbytes,
        memory_limit(len(src), len(x), x),
        check=check if len(src) * width > CHECKED_ELEMENTS else None,
    )


def small_edges(inputs: Inputs) -> Case:
    src, dst, nodes = inputs.ids(10_556, 2_708), inputs.ids(10_556, 2_708), inputs.count(2_708)
    bounds = torch.arange(nodes + 1, device=inputs.device)

    def by_sorting() -> list[tuple[torch.Tensor, torch.Tensor]]:
        sorts = [(one.sort(stable=True), other) for one, other in ((src, dst), (dst, src))]
        return [(torch.searchsorted(ids, bounds), other[order]) for (ids, order), other in sorts]

    arguments = {"src_index": src, "dst_index": dst, "size": nodes}
    limit = memory_limit(len(src), nodes, src[:0])
    return Case("Edges", arguments, {"stable sort": by_sorting}, 48 * len(src), limit)


graph = partial(messages, length=16 * M, nodes=512 * K, width=64)
GRAPH = "Sum rows of 64 along 16M edges among 512k nodes, sorted beforehand"

ROWS = [
    Row("messages", GRAPH, graph, in_manual=True, on_cpu=True),
    Row(
        "messages-training",
        f"{GRAPH}, forward and backward",
        partial(with_backward, build=graph, of="x"),
        wall=True,
    ),
    Row("messages-zipf", f"{GRAPH}, Zipf targets", partial(graph, spread="Zipf")),
    Row(
        "messages-large",
        "Sum rows of 100 along 60M edges among 2,449,029 nodes, sorted beforehand",
        partial(messages, length=60 * M, nodes=2_449_029, width=100),
    ),
    Row("edges-small", "Build an Edges of 10,556 edges", small_edges, wall=True),
]
