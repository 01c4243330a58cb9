"""The graphs that messages and attention are tested on, for both devices."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from scatterops import Edges


@dataclass(frozen=True)
class Graph:
    name: str
    length: int
    sources: int
    targets: int
    hubs: bool = False  # half of the edges leave one source, and half reach one target
    left_out: bool = False  # some edges have an end of -1

    def edges(self, device):
        ends = []
        for nodes in (self.sources, self.targets):
            ids = torch.randint(-1 if self.left_out else 0, nodes, (self.length,))
            ends.append(ids.where(torch.rand(self.length) < 0.5, 1) if self.hubs else ids)
        return Edges(*(ids.to(device) for ids in ends), (self.sources, self.targets))


GRAPHS = [
    Graph("one_edge", 1, 1, 1),
    Graph("no_edges", 0, 3, 4),
    Graph("no_sources", 5, 0, 4, left_out=True),
    Graph("no_targets", 5, 3, 0, left_out=True),
    Graph("isolated_nodes", 150, 400, 300),
    Graph("left_out", 700, 9, 14, left_out=True),
    Graph("hubs", 6000, 50, 70, hubs=True, left_out=True),
]
ORDINARY = Graph("ordinary", 500, 30, 40, hubs=True, left_out=True)
TINY = Graph("tiny", 14, 4, 3, left_out=True)
each_graph = pytest.mark.parametrize("graph", GRAPHS, ids=lambda graph: graph.name)
each_real_graph = pytest.mark.parametrize("name", ["cora", "pubmed", "tolokers"])


def real_edges(data, name, device):
    file = np.load(data / "graphs" / f"{name}.npz")
    return Edges(*torch.from_numpy(file["edge_index"]).to(device), int(file["num_nodes"]))


def with_gradients(function, tensors, **options):
    """The results of a call with these keyword arguments, and then the tensors' gradients."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    results = function(**leaves, **options)
    results = results if isinstance(results, tuple) else (results,)
    upstream = [
        (torch.arange(one.numel(), device=one.device) % 5 - 2).view(one.shape).to(one.dtype)
        for one in results
    ]
    return *results, *torch.autograd.grad(results, list(leaves.values()), upstream)
