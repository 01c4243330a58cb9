"""Rows that take a whole graph network forward and backward, beside PyG."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn import GATConv, GATv2Conv, GCNConv, SAGEConv, TransformerConv
from torch_geometric.utils import add_self_loops, remove_self_loops, to_torch_csr_tensor

from benchmarks.rows import Case, Inputs, Row, captured, compiled, extra_bytes
from examples import layers
from scatterops import Edges

NODES, EDGES = 11_758, 1_038_000  # of tolokers
WIDTH, CLASSES, HEADS = 128, 8, 4


def gcn_graph(ends: Tensor, x: Tensor) -> tuple[Edges, Tensor]:
    edges = layers.with_self_loops(ends, len(x))
    return edges, layers.gcn_weights(edges, x.dtype)


# Our layer, PyG's, and what ours takes after its features.
KINDS: dict[str, tuple[Any, Any, Callable[[Tensor, Tensor], tuple[Any, ...]]]] = {
    "GCN": (layers.GCN, GCNConv, gcn_graph),
    "GraphSAGE": (layers.GraphSAGE, SAGEConv, lambda ends, x: (Edges(*ends, len(x)),)),
    "GAT": (layers.GAT, GATConv, lambda ends, x: (layers.with_self_loops(ends, len(x)),)),
    "GATv2": (layers.GATv2, GATv2Conv, lambda ends, x: (layers.with_self_loops(ends, len(x)),)),
    "Transformer": (layers.Transformer, TransformerConv, lambda ends, x: (Edges(*ends, len(x)),)),
}
ATTENDING = ("GAT", "GATv2", "Transformer")


class Network(nn.Module):
    def __init__(self, layer: Any, attends: bool, width: int = WIDTH) -> None:
        super().__init__()
        hidden = (width, width // HEADS, HEADS) if attends else (width, width)
        self.layers = nn.ModuleList([layer(*hidden), layer(*hidden), layer(width, CLASSES)])

    def forward(self, x: Tensor, *edges: Any) -> Tensor:
        for layer in self.layers[:-1]:
            x = layer(x, *edges).relu()
        return self.layers[-1](x, *edges)


def both_networks(
    kind: str, device: torch.device, width: int = WIDTH, **options: Any
) -> list[Network]:
    """Ours and PyG's, with the same weights."""
    layer, conv, _ = KINDS[kind]
    ours, theirs = (
        Network(one, kind in ATTENDING, width) for one in (layer, partial(conv, **options))
    )
    ours.load_state_dict(theirs.state_dict())
    return [ours.to(device), theirs.to(device)]


def step(network: Any, x: Tensor, edges: Any, labels: Tensor) -> tuple[Tensor, ...]:
    out = network(x, *edges) if isinstance(edges, tuple) else network(x, edges)
    loss = nn.functional.cross_entropy(out, labels)
    return out.detach(), *torch.autograd.grad(loss, list(network.parameters()))


@functools.cache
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


@functools.cache
def pyg_steps(inputs: Inputs, kind: str, planned: bool) -> dict[str, Callable[[], Any]]:
    """PyG's ways to take a step. If `planned`, it prepares the graph beforehand as ours does:
    GCNConv caches its weights, GATConv is given its self loops, and the sparse matrix exists."""
    x, ends, labels = graph(inputs)
    adds_loops = kind in ("GAT", "GATv2")
    options = {"cached": True} if kind == "GCN" else {"add_self_loops": False} if adds_loops else {}
    if planned and adds_loops:
        ends = add_self_loops(remove_self_loops(ends)[0], num_nodes=len(x))[0]

    def network() -> Network:  # each has its own, as a GCNConv's cache holds one form of the graph
        return both_networks(kind, inputs.device, **(options if planned else {}))[1]

    def adjacency() -> Tensor:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that sparse tensors are in beta
            return to_torch_csr_tensor(ends.flip(0), size=len(x))

    dense, sparse, matrix = network(), network(), adjacency()
    step(dense, x, ends, labels)  # fills the cache, which the compiler would trace otherwise
    steps = {
        f"PyG{suffix}": partial(step, way, x, ends, labels)
        for suffix, way in compiled(dense, inputs).items()
        # In PyTorch 2.11, a compiled GATConv that adds its own self loops crashes the GPU.
        if planned or not adds_loops or not suffix
    }
    steps["PyG, sparse"] = lambda: step(sparse, x, matrix if planned else adjacency(), labels)
    return steps


def training(inputs: Inputs, kind: str, planned: bool = True, replayed: bool = False) -> Case:
    """Unless `planned`, both sides take the edges afresh in each step."""
    (x, ends, labels), build = graph(inputs), KINDS[kind][2]
    (network, theirs), edges = both_networks(kind, inputs.device), build(ends, x)
    peers = pyg_steps(inputs, kind, planned)

    def eagerly() -> tuple[Tensor, ...]:
        return step(network, x, edges if planned else build(ends, x), labels)

    ours, limit = eagerly, extra_bytes(peers["PyG"]) if x.is_cuda else 0
    if replayed and x.is_cuda:
        # The backward pass of a sparse product reads from the device, and so cannot be captured.
        ours = captured(eagerly)
        peers = {name: captured(peer) for name, peer in peers.items() if "sparse" not in name}

    def check() -> None:
        wanted = named(theirs, step(theirs, x, ends, labels))
        torch.testing.assert_close(named(network, ours()), wanted, atol=1e-4, rtol=1e-3)

    return Case(kind, {}, peers, moved_bytes(x, ends), limit, ours, check)


def named(network: Network, results: tuple[Tensor, ...]) -> dict[str, Tensor]:
    return dict(zip(["out", *dict(network.named_parameters())], results, strict=True))


def on_one_thread(inputs: Inputs, kind: str) -> Case:
    one_thread = partial(torch.autograd.set_multithreading_enabled, False)
    return replace(training(inputs, kind), setting=one_thread)


def rows(kind: str) -> list[Row]:
    def row(suffix: str, how: str, build: Any, in_manual: bool = False) -> Row:
        name, workload = kind.lower() + suffix, f"{kind} training step{how}"
        return Row(name, workload, partial(build, kind=kind), wall=True, in_manual=in_manual)

    if kind in ("GATv2", "Transformer"):
        return [row("", "", training, True)]
    shown = kind == "GraphSAGE"  # the manual has the variants of one network
    return [
        row("", "", training, True),
        row("-one-thread", ", with autograd on the calling thread", on_one_thread, shown),
        row("-replay", ", as a CUDA graph", partial(training, replayed=True), shown),
        row("-new-edges", ", with new edges", partial(training, planned=False)),
    ]


ROWS = [row for kind in KINDS for row in rows(kind)]
