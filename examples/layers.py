"""GCN, GraphSAGE and GAT layers that make no tensor of the edges' features.

Their parameters have the names of PyG's, so each loads the `state_dict` of its counterpart.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from scatterops import Edges, gather, gather_scatter, scatter_softmax


def with_self_loops(edge_index: Tensor, nodes: int) -> Edges:
    """One loop at each node, in place of any that it has. GCN and GAT take such edges."""
    src, dst = edge_index
    loops = torch.arange(nodes, dtype=src.dtype, device=src.device)
    return Edges(torch.cat([src.where(src != dst, -1), loops]), torch.cat([dst, loops]), nodes)


def gcn_weights(edges: Edges, dtype: torch.dtype) -> Tensor:
    """For each edge, 1 over the root of the product of the degrees at its ends."""
    scale = edges.dst.counts.to(dtype).rsqrt()
    return gather(scale, edges.src) * gather(scale, edges.dst)


class GCN(nn.Module):
    """As `GCNConv`. To compute the `gcn_weights` only once, as `cached=True` does, pass them."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.lin = nn.Linear(inputs, outputs, bias=False)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, edges: Edges, weight: Tensor | None = None) -> Tensor:
        weight = gcn_weights(edges, x.dtype) if weight is None else weight
        return gather_scatter(self.lin(x), edges, weight=weight) + self.bias


class GraphSAGE(nn.Module):
    """As `SAGEConv`."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.lin_l = nn.Linear(inputs, outputs)
        self.lin_r = nn.Linear(inputs, outputs, bias=False)

    def forward(self, x: Tensor, edges: Edges) -> Tensor:
        return self.lin_l(gather_scatter(x, edges, "mean")) + self.lin_r(x)


class GAT(nn.Module):
    """As `GATConv`, with `outputs` for each head."""

    def __init__(self, inputs: int, outputs: int, heads: int = 1) -> None:
        super().__init__()
        self.lin = nn.Linear(inputs, heads * outputs, bias=False)
        self.att_src = nn.Parameter(torch.randn(1, heads, outputs) / outputs**0.5)
        self.att_dst = nn.Parameter(torch.randn(1, heads, outputs) / outputs**0.5)
        self.bias = nn.Parameter(torch.zeros(heads * outputs))

    def forward(self, x: Tensor, edges: Edges) -> Tensor:
        # Folded into the weights, the attention vectors score the nodes in one product.
        weights = self.lin.weight.unflatten(0, self.att_src.shape[1:])
        vectors = torch.cat([self.att_src, self.att_dst])
        of_src, of_dst = (x @ (vectors[..., None] * weights).sum(2).flatten(0, 1).T).chunk(2, 1)
        scores = gather(of_src, edges.src) + gather(of_dst, edges.dst)
        x = self.lin(x).unflatten(1, weights.shape[:2])
        attention = scatter_softmax(leaky_relu(scores, 0.2), edges.dst)
        return gather_scatter(x, edges, weight=attention).flatten(1) + self.bias
