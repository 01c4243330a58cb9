"""Random inputs for each kind of attention."""

import pytest
import torch

SCORES = ["gat_attention", "gatv2_attention", "dot_attention"]
each_score = pytest.mark.parametrize("score", SCORES)


def gat_vector_inputs(edges, heads, width, dtype=torch.float32, by_edge=False):
    """Those of `gat_attention`, with vectors in place of the scores."""
    tensors = attention_inputs("gat_attention", edges, heads, width, dtype, by_edge)
    vectors = (torch.randn(2, 1, heads, width) / max(width, 1) ** 0.5).to(edges.device, dtype)
    return tensors | {"src_score": vectors[0], "dst_score": vectors[1]}


def attention_inputs(score, edges, heads, width, dtype=torch.float32, by_edge=False):
    """The tensors by name; with `by_edge`, the optional ones too. Both devices get the same."""
    (sources, targets), length, row = edges.size, len(edges.dst.index), (heads, width)
    bias, features = {"bias": (length, heads)}, {"edge_features": (length, *row)}
    shapes, optional = {
        "gat_attention": (
            {
                "value": (sources, *row),
                "src_score": (sources, heads),
                "dst_score": (targets, heads),
            },
            bias,
        ),
        "gatv2_attention": (
            {"at_src": (sources, *row), "at_dst": (targets, *row), "vector": row},
            features,
        ),
        "dot_attention": (
            {"query": (targets, *row), "key": (sources, *row), "value": (sources, *row)},
            bias | features,
        ),
    }[score]
    tensors = {
        name: torch.randn(shape)
        for name, shape in (shapes | optional if by_edge else shapes).items()
    }
    if "vector" in tensors:  # so that one edge does not take all the weight
        tensors["vector"] /= max(width, 1) ** 0.5
    return {name: tensor.to(edges.device, dtype) for name, tensor in tensors.items()}
