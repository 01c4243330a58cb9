"""Trains GraphSAGE on a whole graph whose nodes are split among the ranks. Each rank has the edges
into its own nodes, and each layer fetches the rows of their sources.

    python -m examples.partitioned tolokers.npz
    torchrun --standalone --nproc-per-node 2 -m examples.partitioned tolokers.npz

The graph is an .npz file with `edge_index` [2, edges], `features`, binary `labels`, `train_mask`
and `test_mask`. Without a file, a synthetic graph is used.
"""

import argparse
import time
from pathlib import Path

import torch
from torch import Tensor, distributed, nn

from examples import ranks
from examples.graphsage import GraphSAGE, load, roc_auc
from scatterops import Edges, gather_scatter
from scatterops.distributed import Exchange


def train(options: argparse.Namespace, device: torch.device) -> None:
    graph = load(options.graph, "cpu")  # only this rank's part goes to its device
    rank = distributed.get_rank()
    sizes = [len(part) for part in graph.labels.tensor_split(distributed.get_world_size())]
    own = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))
    targets = graph.edge_index[1]
    src, dst = graph.edge_index[:, (targets >= own.start) & (targets < own.stop)].to(device)
    exchange = Exchange(src, sizes)
    edges = Edges(exchange.index, dst - own.start, (exchange.size, sizes[rank]))
    remote = exchange.size - exchange.counts[rank]
    print(f"rank {rank}: {sizes[rank]:,} nodes, {len(src):,} edges, {remote:,} rows from others")

    def neighbour_mean(x: Tensor) -> Tensor:
        return gather_scatter(exchange.fetch(x), edges, "mean")

    torch.manual_seed(0)
    features, labels = graph.features[own].to(device), graph.labels[own].float().to(device)
    weight = (graph.train_mask[own] / graph.train_mask.sum()).to(device)
    network = GraphSAGE(features.size(1), options.hidden).to(device)
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    start = time.perf_counter()
    for step in range(1, options.steps + 1):
        optimizer.zero_grad()
        scores = model(features, neighbour_mean)
        loss = nn.functional.binary_cross_entropy_with_logits(
            scores, labels, weight, reduction="sum"
        )
        (loss * len(sizes)).backward()  # DDP averages the ranks' gradients, which are to be added
        optimizer.step()
        if step % 10 == 0 or step == options.steps:
            whole, pace = ranks.total(loss), (time.perf_counter() - start) / step * 1e3
            ranks.say(f"step {step} of {options.steps}: loss {whole:.6f}, {pace:.1f} ms a step")

    with torch.no_grad():
        test_nodes = Exchange(graph.test_mask.nonzero()[:, 0].to(device), sizes)
        scores = test_nodes.fetch(network(features, neighbour_mean)).cpu()
    ranks.say(f"test ROC AUC {roc_auc(scores, graph.labels[graph.test_mask]):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("graph", nargs="?", type=Path)
    parser.add_argument("--hidden", type=ranks.positive, default=128)
    ranks.add_options(parser, steps=200)
    ranks.run(train, parser.parse_args())


if __name__ == "__main__":
    main()
