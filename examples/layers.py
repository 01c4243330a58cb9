"""Graph layers that never store their messages.

Their parameters have the names of PyG's, so each loads the `state_dict` of its counterpart.
"""

import torch
from torch import Tensor, nn

from scatterops import (
    Edges,
    dot_attention,
    gat_attention,
    gather,
    gather_scatter,
    gatv2_attention,
    scatter,
)


def with_self_loops(edge_index: Tensor, nodes: int) -> Edges:
    """One loop at each node, in place of any that it has, for GCN, GAT and GATv2."""
    src, dst = edge_index
    loops = torch.arange(nodes, dtype=src.dtype, device=src.device)
    return Edges(torch.cat([src.where(src != dst, -1), loops]), torch.cat([dst, loops]), nodes)


def with_loop_features(edge_attr: Tensor, edges: Edges) -> Tensor:
    """Adds rows for the loops of `with_self_loops`: as in PyG, the mean of a node's other edges."""
    targets = edges.dst.index[: edge_attr.shape[0]]
    return torch.cat([edge_attr, scatter(edge_attr, targets, 0, edges.size[1], "mean")])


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
        x = self.lin(x).unflatten(1, self.att_src.shape[1:])
        return gat_attention(x, self.att_src, self.att_dst, edges).flatten(1) + self.bias


class GATv2(nn.Module):
    """As `GATv2Conv`. With `edge_dim`, it takes that many features for each of its `edges`."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        heads: int = 1,
        dropout: float = 0.0,
        edge_dim: int | None = None,
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.lin_l = nn.Linear(inputs, heads * outputs)
        self.lin_r = nn.Linear(inputs, heads * outputs)
        if edge_dim is not None:
            self.lin_edge = nn.Linear(edge_dim, heads * outputs, bias=False)
        self.att = nn.Parameter(torch.randn(1, heads, outputs) / outputs**0.5)
        self.bias = nn.Parameter(torch.zeros(heads * outputs))

    def forward(self, x: Tensor, edges: Edges, edge_attr: Tensor | None = None) -> Tensor:
        vector = self.att.squeeze(0)
        at_src, at_dst = (lin(x).unflatten(1, vector.shape) for lin in (self.lin_l, self.lin_r))
        features = (
            None if edge_attr is None else self.lin_edge(edge_attr).unflatten(1, vector.shape)
        )
        dropout = self.dropout if self.training else 0.0
        out = gatv2_attention(
            at_src, at_dst, vector, edges, edge_features=features, dropout=dropout
        )
        return out.flatten(1) + self.bias


class Transformer(nn.Module):
    """As `TransformerConv`, with the arguments of `GATv2`."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        heads: int = 1,
        dropout: float = 0.0,
        edge_dim: int | None = None,
    ) -> None:
        super().__init__()
        self.shape, self.dropout = (heads, outputs), dropout
        self.lin_query, self.lin_key, self.lin_value, self.lin_skip = (
            nn.Linear(inputs, heads * outputs) for _ in range(4)
        )
        if edge_dim is not None:
            self.lin_edge = nn.Linear(edge_dim, heads * outputs, bias=False)

    def forward(self, x: Tensor, edges: Edges, edge_attr: Tensor | None = None) -> Tensor:
        query, key, value = (
            lin(x).unflatten(1, self.shape)
            for lin in (self.lin_query, self.lin_key, self.lin_value)
        )
        features = None if edge_attr is None else self.lin_edge(edge_attr).unflatten(1, self.shape)
        dropout = self.dropout if self.training else 0.0
        out = dot_attention(query, key, value, edges, edge_features=features, dropout=dropout)
        return out.flatten(1) + self.lin_skip(x)


class GINE(nn.Module):
    """As `GINEConv`. `inputs` is the width of `x`, which `edge_attr` has too without `edge_dim`."""

    def __init__(self, network: nn.Module, inputs: int, edge_dim: int | None = None) -> None:
        super().__init__()
        self.nn = network
        self.lin = nn.Identity() if edge_dim is None else nn.Linear(edge_dim, inputs)
        self.eps: Tensor
        self.register_buffer("eps", torch.zeros(1))

    def forward(self, x: Tensor, edges: Edges, edge_attr: Tensor) -> Tensor:
        total = gather_scatter(x, edges, bias=self.lin(edge_attr), activation="relu")
        return self.nn(total + (1 + self.eps) * x)
