"""Trains a graph classifier under DistributedDataParallel, each process on its share of a batch.

torchrun --standalone --nproc-per-node 2 -m examples.distributed
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, distributed, nn

from examples import ranks
from examples.layers import GAT, GraphSAGE
from scatterops import Edges, Groups, scatter

GRAPHS, NODES, EDGES, WIDTH = 48, 20, 60, 16  # nodes and edges are those of one graph

Batch = tuple[Tensor, Edges, Groups, Tensor]


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = GraphSAGE(WIDTH, WIDTH), GAT(WIDTH, WIDTH // 2, heads=2)
        self.head = nn.Linear(2 * WIDTH, 2)

    def forward(self, x: Tensor, edges: Edges, graphs: Groups) -> Tensor:
        x = self.second(self.first(x, edges).relu(), edges)
        return self.head(torch.cat([scatter(x, graphs, reduce=how) for how in ("mean", "max")], 1))


def share(rank: int, processes: int, device: torch.device) -> Batch:
    """Of the same random graphs in every process. A label is the sign of a feature's mean."""
    random = torch.Generator().manual_seed(0)
    x = torch.randn(GRAPHS, NODES, WIDTH, generator=random)[rank::processes].to(device)
    ends = torch.randint(NODES, (2, GRAPHS, EDGES), generator=random)[:, rank::processes].to(device)
    starts = torch.arange(len(x) + 1, device=device) * NODES
    edges = Edges(*(ends + starts[:-1, None]).flatten(1), len(x) * NODES)
    labels = (x[..., 0].mean(1) > 0).long()
    return x.flatten(0, 1), edges, Groups.from_offsets(starts), labels


def train(model: nn.Module, batch: Batch, steps: int) -> tuple[float, list[Tensor]]:
    """Gives the last step's loss and gradients."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(*batch[:3]), batch[3])
        loss.backward()
        optimizer.step()
    return loss.item(), [weight.grad for weight in model.parameters()]


def train_one_rank(options: argparse.Namespace, device: torch.device) -> None:
    rank, processes = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Classifier().to(device))
    loss, gradients = train(model, share(rank, processes, device), options.steps)
    print(f"process {rank}: loss {loss:.4f}")
    if rank == 0 and options.output:
        torch.save(gradients, options.output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, help="a file for the last gradients")
    ranks.add_options(parser, steps=100)
    ranks.run(train_one_rank, parser.parse_args())


if __name__ == "__main__":
    main()
