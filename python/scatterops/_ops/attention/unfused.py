"""The derivatives of attention, composed of operators that have derivatives themselves.

They serve forward mode and higher orders, and make tensors with a row for each edge.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from scatterops._ops.edges.graph import Adjacency, Graph
from scatterops._ops.scatter.operators import gather_rows, reduce_rows
from scatterops._ops.statistics import softmax_rows
from scatterops._portable.attention import after_dropout, node_scores, without_left_out
from scatterops._portable.core import widened


class Inputs(NamedTuple):
    """The operators' inputs, or their gradients or tangents. Each may be None."""

    value: Any
    key: Any
    query: Any
    vector: Any
    bias: Any
    edge_features: Any


def _at(end: Adjacency, by_node: Tensor | None) -> Any:
    """For each edge, the row of the node at this end; 0 for None."""
    return 0 if by_node is None else gather_rows(widened(by_node), 0, end.csr())


def _summed_by(end: Adjacency, by_edge: Tensor) -> Tensor:
    return reduce_rows(by_edge, 0, end.nodes(), end.csr())


class Unfused:
    """The forward pass at one point, as far as its derivatives need it."""

    def __init__(self, inputs: Inputs, seed: Tensor | None, options: Any, graph: Graph) -> None:
        self.seed, self.options, self.graph = seed, options, graph
        self.dtype, self.vector = inputs.value.dtype, inputs.vector
        self.messages, self.keys, self.queries, biases = self._by_edge(inputs)
        if options.score == "dot":
            scores = options.factor * (self.queries * self.keys).sum(-1) + biases
        else:
            self.slopes = torch.ones_like(self.keys).where(self.keys > 0, options.factor)
            scores = self.keys * self.slopes
            if options.score == "gatv2":
                scores = (self.vector * scores).sum(-1)
        self.weights = softmax_rows(scores, graph.by_dst.nodes(), graph.by_dst.csr())

    def _by_edge(self, inputs: Inputs) -> tuple[Any, Any, Any, Any]:
        """The parts that are linear in the inputs: each edge's message, key, query and bias. Under
        GAT and GATv2, the key here is the whole argument of the leaky ReLU."""
        by_src, by_dst = self.graph
        values, keys, queries = (
            _at(by_src, inputs.value),
            _at(by_src, inputs.key),
            _at(by_dst, inputs.query),
        )
        biases = without_left_out(inputs.bias, self.graph)
        features = without_left_out(inputs.edge_features, self.graph)
        if self.options.score == "dot":
            return values + features, keys + features, queries, biases
        rest = keys + biases if self.options.score == "gat" else values + features
        return values, queries + rest, queries, biases

    def _dropped(self, by_edge: Tensor) -> Tensor:
        return after_dropout(by_edge, self.seed, self.options.dropout)

    def _through_softmax(self, by_edge: Tensor) -> Tensor:
        """Multiplies by the softmax's Jacobian, which is symmetric."""
        by_dst = self.graph.by_dst
        means: Tensor = _at(by_dst, _summed_by(by_dst, self.weights * by_edge))
        return self.weights * (by_edge - means)

    def tangents(self, given: Inputs) -> tuple[Tensor, Tensor]:
        """Those of the result and of the weights."""
        messages, keys, queries, biases = self._by_edge(given)
        if self.options.score == "dot":
            scores = (
                self.options.factor * (queries * self.keys + self.queries * keys).sum(-1) + biases
            )
        elif self.options.score == "gat":
            scores = self.slopes * keys
        else:
            vector = 0 if given.vector is None else given.vector
            scores = (self.slopes * (vector * self.keys + self.vector * keys)).sum(-1)
        weights = self._through_softmax(scores)
        terms = (
            self._dropped(weights)[..., None] * self.messages
            + self._dropped(self.weights)[..., None] * messages
        )
        return _summed_by(self.graph.by_dst, terms).to(self.dtype), weights

    def gradients(self, grad: Tensor, grad_weights: Tensor | None) -> Inputs:
        by_src, by_dst = self.graph
        upstream = _at(by_dst, grad)
        to_messages = self._dropped(self.weights)[..., None] * upstream
        to_weights = self._dropped((upstream * self.messages).sum(-1))
        to_scores = self._through_softmax(to_weights + without_left_out(grad_weights, self.graph))
        if self.options.score == "gat":
            to_keys = to_scores * self.slopes
            by_node = (
                _summed_by(by_src, to_messages),
                _summed_by(by_src, to_keys),
                _summed_by(by_dst, to_keys),
            )
            return Inputs(*by_node, vector=None, bias=to_keys, edge_features=None)
        if self.options.score == "gatv2":
            to_activations = to_scores[..., None] * self.slopes
            to_keys = to_activations * self.vector
            by_node = _summed_by(by_src, to_messages + to_keys), None, _summed_by(by_dst, to_keys)  # type: ignore[assignment]
            return Inputs(
                *by_node,
                vector=(to_activations * self.keys).sum(0),
                bias=None,
                edge_features=to_keys,
            )
        to_products = self.options.factor * to_scores[..., None]
        to_keys, to_queries = to_products * self.queries, to_products * self.keys
        by_node = (
            _summed_by(by_src, to_messages),
            _summed_by(by_src, to_keys),
            _summed_by(by_dst, to_queries),
        )
        return Inputs(*by_node, vector=None, bias=to_scores, edge_features=to_messages + to_keys)


class UnfusedWithVectors(Unfused):
    """GAT, with the chain rule for scores that are products of the value and two vectors."""

    def __init__(self, inputs: Inputs, seed: Tensor | None, options: Any, graph: Graph) -> None:
        self.value, self.vectors = widened(inputs.value), (inputs.key, inputs.query)
        key, query = [node_scores(self.value, vector) for vector in self.vectors]
        scored = inputs._replace(key=key, query=query)
        super().__init__(scored, seed, options._replace(score="gat"), graph)

    def tangents(self, given: Inputs) -> tuple[Tensor, Tensor]:
        def of_score(vector: Tensor, of_vector: Tensor | None) -> Tensor:
            total = node_scores(
                self.value, torch.zeros_like(vector) if of_vector is None else of_vector
            )
            return total if given.value is None else total + node_scores(given.value, vector)

        key, query = map(of_score, self.vectors, (given.key, given.query))
        return super().tangents(given._replace(key=key, query=query))

    def gradients(self, grad: Tensor, grad_weights: Tensor | None) -> Inputs:
        grads = super().gradients(grad, grad_weights)
        to_src, to_dst = grads.key[..., None], grads.query[..., None]
        return grads._replace(
            value=grads.value + to_src * self.vectors[0] + to_dst * self.vectors[1],
            key=(to_src * self.value).sum(0, keepdim=True),
            query=(to_dst * self.value).sum(0, keepdim=True),
        )


def unfused(inputs: Inputs, seed: Tensor | None, options: Any, graph: Graph) -> Unfused:
    kind = UnfusedWithVectors if options.score == "gat_vectors" else Unfused
    return kind(inputs, seed, options, graph)
