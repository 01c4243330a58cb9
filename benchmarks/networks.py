"""Rows that take a whole graph network forward and backward, beside PyG."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

from benchmarks.rows import Case, Inputs, Row, captured, extra_bytes
from examples import layers
from scatterops import Edges
from scatterops.compat import patch_pyg

NODES, EDGES = 11_758, 1_038_000  # of tolokers
WIDTH, CLASSES, HEADS = 128, 8, 4

# Our layer, PyG's, and how ours gets its edges.
KINDS: dict[str, tuple[Any, Any, Callable[[Tensor, int], Edges]]] = {
    "GCN": (layers.GCN, GCNConv, layers.with_self_loops),
    "GraphSAGE": (layers.GraphSAGE, SAGEConv, lambda ends, nodes: Edges(*ends, nodes)),
    "GAT": (layers.GAT, GATConv, layers.with_self_loops),
}


class Network(nn.Module):
    def __init__(self, layer: Any, attends: bool, width: int = WIDTH) -> None:
        super().__init__()
        hidden = (width, width // HEADS, HEADS) if attends else (width, width)
        self.layers = nn.ModuleList([layer(*hidden), layer(*hidden), layer(width, CLASSES)])

    def forward(self, x: Tensor, edges: Any) -> Tensor:
        for layer in self.layers[:-1]:
            x = layer(x, edges).relu()
        return self.layers[-1](x, edges)


def both_networks(
    kind: str, device: torch.device, width: int = WIDTH, **options: Any
) -> list[Network]:
    """Ours and PyG's, with the same weights."""
    layer, conv, _ = KINDS[kind]
    ours, theirs = (Network(one, kind == "GAT", width) for one in (layer, partial(conv, **options)))
    ours.load_state_dict(theirs.state_dict())
    return [ours.to(device), theirs.to(device)]


def step(network: Any, x: Tensor, edges: Any, labels: Tensor) -> tuple[Tensor, ...]:
    out = network(x, edges)
    loss = nn.functional.cross_entropy(out, labels)
    return out.detach(), *torch.autograd.grad(loss, list(network.parameters()))


def graph(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """Features, edges and labels."""
    nodes = inputs.count(NODES)
    if inputs.data is not None and inputs.shrink == 1:
        ends = torch.from_numpy(np.load(inputs.data / "graphs" / "tolokers.npz")["edge_index"])
    else:
        ends = torch.randint(nodes, (2, inputs.count(EDGES)))
    labels = torch.randint(CLASSES, (nodes,), device=inputs.device)
    return inputs.values(NODES, WIDTH), ends.to(inputs.device).long(), labels


def moved_bytes(x: Tensor, ends: Tensor) -> int:
    """By three aggregations and their gradients."""
    return 6 * (ends.nbytes // 2 + 2 * x.nbytes)


def training(
    inputs: Inputs, kind: str, anew: bool = False, replayed: bool = False, compiled: bool = False
) -> Case:
    """With `anew`, both take the edges afresh in each step. Otherwise GCNConv caches them too."""
    x, ends, labels = graph(inputs)
    nodes = len(x)
    options = {"cached": not anew} if kind == "GCN" else {}
    (network, theirs), build = both_networks(kind, inputs.device, **options), KINDS[kind][2]
    edges = build(ends, nodes)
    peers = {"PyG": partial(step, theirs, x, ends, labels)}
    # Compiled by PyTorch 2.11, the backward pass of GATConv fails with a misaligned address.
    if compiled and inputs.shrink == 1 and kind != "GAT":
        peers["PyG, compiled"] = partial(step, torch.compile(theirs), x, ends, labels)

    def eagerly() -> dict[str, Tensor]:
        return named(network, step(network, x, build(ends, nodes) if anew else edges, labels))

    ours = captured(eagerly) if replayed and x.is_cuda else eagerly

    def check() -> None:
        torch.testing.assert_close(ours(), named(theirs, peers["PyG"]()), atol=1e-4, rtol=1e-3)

    peers["PyG"]()
    limit = extra_bytes(peers["PyG"]) // (1 if anew else 4) if x.is_cuda else 0
    return Case(kind, {}, peers, moved_bytes(x, ends), limit, ours, check)


def named(network: Network, results: tuple[Tensor, ...]) -> dict[str, Tensor]:
    return dict(zip(["out", *dict(network.named_parameters())], results, strict=True))


def on_one_thread(inputs: Inputs, kind: str) -> Case:
    one_thread = partial(torch.autograd.set_multithreading_enabled, False)
    return replace(training(inputs, kind, compiled=True), setting=one_thread)


def patched(inputs: Inputs, kind: str) -> Case:
    """PyG's own network, with `patch_pyg` and without."""
    x, ends, labels = graph(inputs)
    theirs = partial(step, both_networks(kind, inputs.device)[1], x, ends, labels)
    wanted = theirs()

    def check() -> None:
        torch.testing.assert_close(theirs(), wanted, atol=1e-4, rtol=1e-3)

    # Beyond PyG's own peak, one call of ours may hold its workspace.
    limit = (
        extra_bytes(theirs) + 32 * ends.shape[1] + ends.shape[1] * WIDTH * 4 // 10
        if x.is_cuda
        else 0
    )
    return Case(kind, {}, {"PyG": theirs}, moved_bytes(x, ends), limit, theirs, check, patch_pyg)


def rows(name: str, kind: str, speedup: float) -> list[Row]:
    def row(suffix: str, workload: str, build: Any, speedup: float | None = None) -> Row:
        return Row(
            name + suffix, f"{workload}, wall time", partial(build, kind=kind), speedup, wall=True
        )

    return [
        row("", f"{kind} step on tolokers", partial(training, compiled=True), speedup),
        row("t", f"{name} with autograd on the calling thread", on_one_thread),
        row("g", f"{name} as a graph replay", partial(training, replayed=True, compiled=True)),
        row("n", f"{name} with new Edges", partial(training, anew=True), 1),
        row("p", f"PyG's own {kind} under patch_pyg", patched, 1),
    ]


ROWS = [*rows("E1", "GCN", 2.5), *rows("E2", "GraphSAGE", 3), *rows("E3", "GAT", 5)]
