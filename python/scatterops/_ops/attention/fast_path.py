"""The commonest calls of attention, in as little Python as possible: eager, with no tensor by edge,
and on tensors that need no conversion. On a small graph, Python takes longer than the kernels.

A tensor here may also be a matrix of [rows, heads * width], which spares a layer the views by head
and their autograd nodes. The result is then such a matrix too.
"""

from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled

from scatterops._capi import lib
from scatterops._ops.attention import operators
from scatterops._ops.attention.operators import LABELS, Options, options_struct, pack_arrays
from scatterops._ops.edges.graph import Edges, Graph, edges_struct
from scatterops._runtime.autograd import dense
from scatterops._runtime.checks import FLOAT_TYPES, accumulator
from scatterops._runtime.dispatch import LARGEST_OFFSET, PLAIN_CLASSES
from scatterops._runtime.ffi import NO_FAULTS, call
from scatterops._runtime.structs import ABSENT, C_TYPES, NULL, contiguous_strides, pack_array
from scatterops._runtime.torch_private import (
    Function,
    empty_strided,
    in_saved_tensor_hooks,
    is_traced,
)

_ACCUMULATORS = {dtype: accumulator(dtype) for dtype in FLOAT_TYPES}


class _Spec(NamedTuple):
    """What a tensor must be. Its rows follow from its size, and C checks them."""

    heads: int
    width: int
    dtype: Any
    device: int

    def array_of(self, tensor: Any) -> bytes | None:
        """None unless C can take the tensor as it is."""
        heads, width, dtype, device = self
        if type(tensor) not in PLAIN_CLASSES or tensor.dtype is not dtype or tensor.is_neg():
            return None
        try:
            address, step = tensor.data_ptr(), heads * width
            # A low address may have no memory behind it, and an unaligned one may need a copy.
            if address <= LARGEST_OFFSET or address % 8 or tensor.get_device() != device:
                return None
            rows = tensor.numel() // step
            if not tensor.is_contiguous():
                if tensor.shape != (rows, step) or tensor.stride(1) != 1:
                    return None
                step = tensor.stride(0)
        except RuntimeError:  # a sparse tensor, or a wrapper
            return None
        return pack_array(address, C_TYPES[dtype], heads, rows, width, width, step, 1)

    def new(self, rows: int, *sizes: int) -> tuple[Tensor, bytes]:
        """A tensor of the shape `sizes`, and its C array of heads x `rows` x width."""
        heads, width, dtype, device = self
        tensor = empty_strided(sizes, contiguous_strides(*sizes[1:]), dtype, device)
        code, step = C_TYPES[dtype], heads * width
        return tensor, pack_array(tensor.data_ptr(), code, heads, rows, width, width, step, 1)


class _Call(NamedTuple):
    specs: tuple[_Spec, ...]  # of the value, the key, the query and the vector
    normalizers: _Spec
    options: Options
    graph: Graph


def run(
    tensors: Any, heads: int, width: int, options: Options, seed: Tensor | None, edges: Edges
) -> Any:
    """`tensors` are the operator's first six. It returns None if the call needs the operator."""
    value, key, query, vector, bias, edge_features = tensors
    graph, dtype, score = edges._checked, value.dtype, options.score
    if graph is None or bias is not None or edge_features is not None or options.return_weights:
        return None
    elements = value.numel()
    if dtype not in _ACCUMULATORS or elements == 0 or elements != value.shape[0] * heads * width:
        return None
    if in_saved_tensor_hooks():  # a checkpoint needs the same saved tensors on either route
        return None
    wide, device = _ACCUMULATORS[dtype], graph.by_dst.offsets.get_device()
    rows, vectors = _Spec(heads, width, dtype, device), _Spec(heads, width, wide, device)
    if score == "gat":
        keys = _Spec(heads, 1, wide, device)
    else:
        keys = vectors if score == "gat_vectors" else rows
    planned = _Call((rows, keys, keys, vectors), _Spec(heads, 2, wide, device), options, graph)
    given = value, key, query, vector
    if (inputs := _inputs(planned, given)) is None:
        return None
    if is_grad_enabled() and any([one is not None and one.requires_grad for one in given]):
        return _Attention.apply(*given, planned, inputs, seed)
    return _attend(value, planned, inputs, seed)[0]


def _inputs(planned: _Call, tensors: Any) -> bytes | None:
    arrays = [
        ABSENT if tensor is None else spec.array_of(tensor)
        for spec, tensor in zip(planned.specs, tensors, strict=True)
    ]
    return None if None in arrays else pack_arrays(*arrays, ABSENT, ABSENT)


def _attend(value: Tensor, planned: _Call, inputs: bytes, seed: Any) -> tuple[Tensor, Tensor]:
    rows, by_dst, options = planned.specs[0], planned.graph.by_dst, planned.options
    targets = by_dst.nodes()
    out, to_out = rows.new(targets, targets, *value.shape[1:])
    normalizers, to_normalizers = planned.normalizers.new(targets, targets, rows.heads, 2)
    call(
        lib.scatterops_attention,
        LABELS[options.score],
        rows.device,
        *(to_out, to_normalizers, NULL, inputs),
        *(edges_struct(by_dst), options_struct(options, seed)),
    )
    return out, normalizers


class _Attention(Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *given, planned, inputs, seed = arguments
        out, normalizers = _attend(given[0], planned, inputs, seed)
        ctx.call, ctx.to_save = planned, (normalizers, seed, *given)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        planned, (normalizers, seed, *given) = ctx.call, ctx.saved_tensors
        (rows, *_), needed = planned.specs, ctx.needs_input_grad
        if is_traced() or is_grad_enabled():
            return _by_operators(planned, grad, normalizers, needed, given, seed)
        saved = rows.array_of(grad), planned.normalizers.array_of(normalizers), NULL
        if None in (arguments := (*saved, _inputs(planned, given))):
            return _by_operators(planned, grad, normalizers, needed, given, seed)
        grads, arrays = zip(
            *[
                spec.new(one.numel() // (spec.heads * spec.width), *one.shape)
                if is_needed
                else (None, ABSENT)
                for spec, one, is_needed in zip(planned.specs, given, needed, strict=False)
            ],
            strict=True,
        )
        call(
            lib.scatterops_attention_backward,
            NO_FAULTS,
            rows.device,
            *(pack_arrays(*arrays, ABSENT, ABSENT), *arguments),
            *(*map(edges_struct, planned.graph), options_struct(planned.options, seed)),
        )
        return *grads, None, None, None


def _by_operators(
    planned: _Call, grad: Tensor, normalizers: Tensor, needed: Any, given: Any, seed: Any
) -> tuple[Tensor | None, ...]:
    (heads, width, _, _), options = planned.specs[0], planned.options
    by_head = (-1, heads, width)
    keys = (-1, heads) if options.score == "gat" else by_head
    inputs: Any = [
        None if one is None else one.reshape(shape)
        for one, shape in zip(given, (by_head, keys, keys, (heads, width)), strict=True)
    ]
    upstream = dense(grad).reshape(by_head), None, normalizers, (*needed[:4], False, False)
    grads: Any = operators.backward_op(*upstream, *inputs, None, None, seed, options, planned.graph)  # type: ignore[call-arg]
    # Not `zip`, within which the compiler of PyTorch 2.6 cannot break its graph.
    shaped = [None if grads[at] is None else grads[at].reshape(given[at].shape) for at in range(4)]
    return *shaped, None, None, None
