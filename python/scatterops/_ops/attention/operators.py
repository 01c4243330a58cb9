"""The operators of attention, which serve every score.

Their inputs are named as in `scatterops_attention_arrays`, and are None where a score has no such
input. GAT's key and query are its scores by source and by target or, under "gat_vectors", the two
vectors that give those. GATv2 has no key, and its value and query are `at_src` and `at_dst`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from scatterops._capi import lib
from scatterops._ops.attention.unfused import Inputs, unfused
from scatterops._ops.edges.graph import GRAPH, Graph, edges_struct
from scatterops._portable import attention as portable_form
from scatterops._runtime import checks, structs
from scatterops._runtime.autograd import NO_GRADS, dense, primal, save
from scatterops._runtime.dispatch import GRADIENT_ONLY, operator
from scatterops._runtime.ffi import NO_FAULTS, call
from scatterops._runtime.structs import NULL, arrays_by_heads, new_tensor
from scatterops._runtime.torch_private import Function, is_fake


class Options(NamedTuple):
    score: str  # a key of LABELS
    factor: float  # the negative slope, or the scale
    dropout: float
    return_weights: bool


LABELS = {
    "gat": "gat_attention",
    "gat_vectors": "gat_attention",
    "gatv2": "gatv2_attention",
    "dot": "dot_attention",
}
_SCORES = {score: getattr(lib, f"SCATTEROPS_{score.upper()}") for score in LABELS}
_ARGUMENTS = (
    "Tensor value, Tensor? key, Tensor query, Tensor? vector, Tensor? bias, Tensor? edge_features, "
    f"Tensor? seed, str score, float factor, float dropout, bool return_weights, {GRAPH}"
)
pack_arrays = structs.packer("scatterops_attention_arrays")
_pack_options = structs.packer("scatterops_attention_options")


def _arrays_struct(
    value: Any, key: Any, query: Any, vector: Any, *by_edge: Any
) -> tuple[Any, bytes]:
    """What to keep alive during the call, and the struct."""
    tensors = value, key, query, None if vector is None else vector.unsqueeze(0), *by_edge
    kept, arrays = arrays_by_heads(tensors)
    return kept, pack_arrays(*arrays)


def options_struct(options: Options, seed: Tensor | None) -> bytes:
    address = 0 if seed is None else seed.data_ptr()
    return _pack_options(_SCORES[options.score], options.factor, options.dropout, address)


def _results(rows: Tensor, normalizers: Tensor, by_edge: Tensor | None) -> tuple[Any, Any]:
    kept, arrays = arrays_by_heads((rows, normalizers, by_edge))
    return kept, (*arrays[:2], NULL if by_edge is None else arrays[2])


@operator(f"attention({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", portable_form.attention)
def attention_op(
    value: Tensor,
    key: Tensor | None,
    query: Tensor,
    vector: Tensor | None,
    bias: Tensor | None,
    edge_features: Tensor | None,
    seed: Tensor | None,
    options: Options,
    graph: Graph,
) -> tuple[Tensor, Any, Any]:
    """The result, the weights if they are asked for, and the softmax's normalizers."""
    (_, heads, width), targets, wide = (
        value.shape,
        graph.by_dst.nodes(),
        checks.accumulator(value.dtype),
    )
    out = new_tensor(value, (targets, heads, width), value.dtype)
    normalizers = new_tensor(value, (targets, heads, 2), wide)
    weights = new_tensor(value, (graph.length(), heads), wide) if options.return_weights else None
    if not is_fake(value):
        _inputs, inputs = _arrays_struct(value, key, query, vector, bias, edge_features)
        _outputs, outputs = _results(out, normalizers, weights)
        arguments = *outputs, inputs, edges_struct(graph.by_dst), options_struct(options, seed)
        call(lib.scatterops_attention, LABELS[options.score], value.get_device(), *arguments)
    return out, weights, normalizers


@operator(
    "attention_backward(Tensor grad, Tensor? grad_weights, Tensor normalizers, bool[] needed, "
    f"{_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    GRADIENT_ONLY,
)
def backward_op(
    grad: Tensor,
    grad_weights: Tensor | None,
    normalizers: Tensor,
    needed: Sequence[bool],
    value: Tensor,
    key: Tensor | None,
    query: Tensor,
    vector: Tensor | None,
    bias: Tensor | None,
    edge_features: Tensor | None,
    seed: Tensor | None,
    options: Options,
    graph: Graph,
) -> tuple[Tensor | None, ...]:
    """The gradients of the six inputs, where they are `needed`."""
    given: Any = value, key, query, vector, bias, edge_features
    grads = tuple(
        [
            new_tensor(one, (*one.shape,), one.dtype) if is_needed else None
            for one, is_needed in zip(given, needed, strict=True)
        ]
    )
    if not is_fake(grad):
        (_inputs, inputs), (_outputs, outputs) = _arrays_struct(*given), _arrays_struct(*grads)
        _upstream, upstream = _results(grad.contiguous(), normalizers, grad_weights)
        arguments = *upstream, inputs, *map(edges_struct, graph), options_struct(options, seed)
        call(lib.scatterops_attention_backward, NO_FAULTS, grad.get_device(), outputs, *arguments)
    return grads


# ---- Derivatives ----


@attention_op.derivative
class _Attention(Function):
    """The result is not saved, so it may be changed in place."""

    @staticmethod
    def forward(ctx: Any, run: Any, *arguments: Any) -> Any:
        out, weights, normalizers = run(*arguments)
        *tensors, ctx.options, ctx.graph = arguments
        save(ctx, normalizers, *tensors)
        ctx.mark_non_differentiable(normalizers)
        ctx.set_materialize_grads(False)
        return out, weights, normalizers

    @staticmethod
    def backward(ctx: Any, grad: Any, grad_weights: Any, _: None) -> tuple[Tensor | None, ...]:
        normalizers, *tensors = ctx.saved_tensors
        if grad is None:
            value = tensors[0]
            grad = value.new_zeros(structs.resized(value, 0, ctx.graph.by_dst.nodes()))
        upstream = dense(grad), None if grad_weights is None else dense(grad_weights)
        needed = ctx.needs_input_grad[1:7]
        grads = backward_op(*upstream, normalizers, needed, *tensors, ctx.options, ctx.graph)  # type: ignore[call-arg]
        return None, *grads, *NO_GRADS

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        _, *inputs, seed = ctx.saved_tensors
        forward = unfused(Inputs(*map(primal, inputs)), seed, ctx.options, ctx.graph)
        out, weights = forward.tangents(Inputs(*tangents[:6]))
        return out, weights if ctx.options.return_weights else None, None


@backward_op.derivative
def _composed_backward(
    _: Any, grad: Tensor, grad_weights: Any, __: Tensor, needed: Sequence[bool], *arguments: Any
) -> tuple[Tensor | None, ...]:
    """`backward_op` made of operators that have derivatives, for when it needs one itself."""
    *inputs, seed, options, graph = arguments
    grads = unfused(Inputs(*inputs), seed, options, graph).gradients(grad, grad_weights)
    return tuple(
        result.to(given.dtype) if is_needed else None
        for result, given, is_needed in zip(grads, inputs, needed, strict=True)
    )
