"""Trains GraphSAGE from the same weights in plain PyTorch, and with scatterops: eagerly, compiled
and as a CUDA graph. With --pyg, it also trains the same model with compiled PyG.

The graph is an .npz file with `edge_index` [2, edges], `features`, binary `labels`, `train_mask`
and `test_mask`. Without a file, a synthetic graph is used.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import scatterops

Aggregate = Callable[[Tensor], Tensor]


@dataclass
class Graph:
    edge_index: Tensor
    features: Tensor
    labels: Tensor
    train_mask: Tensor
    test_mask: Tensor


def neighbour_mean(graph: Graph) -> Aggregate:
    """Each end of the edges is sorted once, for every layer, step and backward pass."""
    edges = scatterops.Edges(*graph.edge_index, len(graph.features))
    return lambda x: scatterops.gather_scatter(x, edges, "mean")


def pyg_neighbour_mean(graph: Graph) -> Aggregate:
    from torch_geometric.nn import SimpleConv

    layer, edge_index = SimpleConv("mean"), graph.edge_index.long()
    return lambda x: layer(x, edge_index)


def plain_neighbour_mean(graph: Graph) -> Aggregate:
    sources, targets = graph.edge_index.long()
    degrees = targets.bincount(minlength=len(graph.features)).clamp(min=1)[:, None]

    def aggregate(x: Tensor) -> Tensor:
        messages = x.index_select(0, sources)
        spread = targets[:, None].expand_as(messages)
        return torch.zeros_like(x).scatter_add_(0, spread, messages) / degrees

    return aggregate


class GraphSAGE(nn.Module):
    def __init__(self, inputs: int, hidden: int, layers: int = 3) -> None:
        super().__init__()
        self.encode = nn.Linear(inputs, hidden)
        self.layers = nn.ModuleList(nn.Linear(2 * hidden, hidden) for _ in range(layers))
        self.classify = nn.Linear(hidden, 1)

    def forward(self, features: Tensor, aggregate: Aggregate) -> Tensor:
        x = self.encode(features).relu()
        for layer in self.layers:
            x = x + layer(torch.cat([x, aggregate(x)], dim=1)).relu()
        return self.classify(x).squeeze(1)


@dataclass
class Outcome:
    weights: Tensor
    losses: Tensor
    roc_auc: float
    step_ms: float


def roc_auc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a positive outscores a negative, with a tie as a half."""
    positives, negatives = scores[labels == 1], scores[labels == 0].sort().values
    beaten = sum(torch.searchsorted(negatives, positives, side=side) for side in ("left", "right"))
    return float(beaten.double().mean()) / (2 * len(negatives))


def replay(step: Callable[[], Tensor]) -> Iterator[Tensor]:
    """Takes the first step as usual, which sets up the optimizer, and the rest as a CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        first = step()
    with torch.cuda.graph(graph, stream=stream):
        loss = step()
    yield first
    while True:
        graph.replay()
        yield loss


def train(
    graph: Graph, aggregate: Aggregate, steps: int, hidden: int, seed: int, mode: str = "eager"
) -> Outcome:
    torch.manual_seed(seed)
    model = GraphSAGE(graph.features.size(1), hidden).to(graph.features.device)
    on_cuda = graph.features.is_cuda
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, fused=on_cuda, capturable=on_cuda)
    labels, weight = graph.labels.float(), graph.train_mask / graph.train_mask.float().mean()
    forward = torch.compile(model, fullgraph=True) if mode == "compiled" else model

    def step() -> Tensor:
        optimizer.zero_grad()
        scores = forward(graph.features, aggregate)
        loss = nn.functional.binary_cross_entropy_with_logits(scores, labels, weight)
        loss.backward()
        optimizer.step()
        return loss.detach()

    take_step = replay(step).__next__ if mode == "CUDA graph" else step
    losses, times = [], []
    for _ in range(steps):
        start = time.perf_counter()
        losses.append(take_step().item())  # waits for the step
        times.append(time.perf_counter() - start)
    with torch.no_grad():
        scores = model(graph.features, aggregate)
    return Outcome(
        nn.utils.parameters_to_vector(model.parameters()).detach(),
        torch.tensor(losses),
        roc_auc(scores[graph.test_mask], graph.labels[graph.test_mask]),
        statistics.median(times) * 1e3,
    )


def synthetic_arrays(nodes: int = 2000, edges: int = 20_000) -> dict[str, np.ndarray]:
    """A node's label depends on its neighbours' features alone."""
    random = np.random.default_rng(0)
    edge_index = random.integers(nodes, size=(2, edges))
    features = random.normal(size=(nodes, 10)).astype(np.float32)
    votes = np.bincount(edge_index[1], features[edge_index[0], 0], nodes)
    train_mask = random.random(nodes) < 0.5
    arrays = (edge_index, features, votes > 0, train_mask, ~train_mask)
    return {field.name: array for field, array in zip(fields(Graph), arrays, strict=True)}


def load(path: Path | None, device: str) -> Graph:
    arrays = synthetic_arrays() if path is None else np.load(path)
    graph = Graph(*(torch.as_tensor(arrays[field.name], device=device) for field in fields(Graph)))
    features = graph.features.float()
    graph.features = (features - features.mean(0)) / features.std(0).clamp(min=1e-6)
    return graph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", nargs="?", type=Path)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pyg", action="store_true", help="also train with PyG, compiled")
    options = parser.parse_args()
    graph = load(options.graph, options.device)
    settings = (options.steps, options.hidden, options.seed)
    print(f"{len(graph.features):,} nodes, {graph.edge_index.size(1):,} edges, {options.device}")

    eager = train(graph, neighbour_mean(graph), *settings)
    outcomes = {
        "PyTorch": train(graph, plain_neighbour_mean(graph), *settings),
        "scatterops": eager,
    }
    if options.pyg:
        outcomes["PyG, compiled"] = train(graph, pyg_neighbour_mean(graph), *settings, "compiled")
    for mode in ("compiled", "CUDA graph") if graph.features.is_cuda else ("compiled",):
        outcomes[f"scatterops, {mode}"] = train(graph, neighbour_mean(graph), *settings, mode)
    for name, outcome in outcomes.items():
        drift = (outcome.losses - eager.losses).abs().max()
        print(
            f"{name:22}  test ROC AUC {outcome.roc_auc:.4f}  {outcome.step_ms:.2f} ms a step"
            + ("" if outcome is eager else f"  losses within {drift:.1e}")
        )

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # older PyTorch asks for this
    torch.use_deterministic_algorithms(True)
    first, second = (train(graph, neighbour_mean(graph), *settings).weights for _ in range(2))
    if not torch.equal(first.view(torch.int32), second.view(torch.int32)):
        raise SystemExit("two deterministic runs ended with different weights")
    print("two deterministic runs ended with the same weights, bit for bit")


if __name__ == "__main__":
    main()
