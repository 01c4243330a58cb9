"""The operators of messages with a weight or a bias for each feature, or with a ReLU.

C sees a tensor as [rows, heads, width]. The dimensions from 1 up to `split` make the heads, and the
rest the width. A weight or bias has all of x's heads or one, and likewise for the width.

A ReLU leaves a mask of the elements that it passed. Under a given mask, the forward and the
backward operator are linear in each input, so the two make up derivatives of every order.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scatterops._capi import lib
from scatterops._ops.edges.graph import GRAPH, Graph, edges_struct
from scatterops._ops.edges.min_max import MinMaxOfMessages
from scatterops._ops.scatter.operators import MIN_MAX, REDUCTIONS
from scatterops._portable import edges as portable_form
from scatterops._runtime import structs
from scatterops._runtime.autograd import NO_GRADS, dense, primal, save
from scatterops._runtime.dispatch import GRADIENT_ONLY, operator
from scatterops._runtime.ffi import NO_FAULTS, call
from scatterops._runtime.structs import ABSENT, NULL, arrays_by_heads, new_tensor
from scatterops._runtime.torch_private import Function, is_fake

MASK_COLUMNS = 4  # that share a byte
NO_ACTIVATION, RELU = lib.SCATTEROPS_NO_ACTIVATION, lib.SCATTEROPS_RELU


class Options(NamedTuple):
    reduce: str
    relu: bool
    split: int
    label: str

    def linear(self) -> "Options":
        """For a derivative, which is given the ReLU's mask."""
        return Options(self.reduce, False, self.split, NO_FAULTS)


class Wanted(NamedTuple):
    """Which gradients to compute. An empty shape stands for none."""

    x: bool
    weight_shape: Sequence[int]
    bias_shape: Sequence[int]
    edge_dtype: torch.dtype


# ---- Operators ----

_OPTIONS = f"str reduce, bool relu, int split, str label, {GRAPH}"
_FORWARD = f"Tensor x, Tensor? weight, Tensor? bias, Tensor? mask, {_OPTIONS}"
pack_options = structs.packer("scatterops_message_options")


@operator(f"reduce_messages({_FORWARD}) -> Tensor", portable_form.reduce_messages)
def messages_op(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    options: Options,
    graph: Graph,
    *,
    arg: Any = None,
) -> Tensor:
    """With `options.relu`, the mask is written and not read. `arg` receives the winning edges."""
    out = new_tensor(x, structs.resized(x, 0, graph.by_dst.nodes()), x.dtype)
    if not is_fake(x):
        _kept, (result, rows, weights, biases, winners) = arrays_by_heads(
            (out, x, weight, bias, arg), options.split
        )
        _mask, (bits,) = arrays_by_heads((mask,))
        activation = RELU if options.relu else NO_ACTIVATION
        packed = pack_options(
            REDUCTIONS[options.reduce], activation, weights, biases, bits, winners
        )
        arguments = result, rows, edges_struct(graph.by_dst), packed
        call(lib.scatterops_reduce_messages, options.label, x.get_device(), *arguments)
    return out


@operator(f"reduce_messages_with_saved({_FORWARD}) -> (Tensor, Tensor)", GRADIENT_ONLY)
def _saving_op(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    options: Options,
    graph: Graph,
) -> tuple[Tensor, Tensor]:
    """Also gives what the derivatives need: the arg of a min or max, or else the ReLU's mask."""
    if options.reduce in MIN_MAX:
        arg = new_tensor(x, structs.resized(x, 0, graph.by_dst.nodes()), torch.int64)
        return messages_op.kernel(x, weight, bias, None, options, graph, arg=arg), arg  # type: ignore[call-arg]
    heads, width = math.prod(x.shape[1 : options.split]), math.prod(x.shape[options.split :])
    mask = new_tensor(
        x, (graph.length(), heads, (width + MASK_COLUMNS - 1) // MASK_COLUMNS), torch.uint8
    )
    return messages_op.kernel(x, weight, bias, mask, options, graph), mask


@operator(
    "reduce_messages_backward(Tensor grad, Tensor? x, Tensor? weight, Tensor? mask, "
    "bool needs_grad_x, SymInt[] weight_shape, SymInt[] bias_shape, ScalarType edge_dtype, "
    f"{_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    GRADIENT_ONLY,
)
def backward_op(
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    mask: Tensor | None,
    wanted: Wanted,
    options: Options,
    graph: Graph,
) -> tuple[Tensor | None, ...]:
    """The gradients of x, the weight and the bias, for a sum or a mean."""
    grads = (
        new_tensor(grad, structs.resized(grad, 0, graph.by_src.nodes()), grad.dtype)
        if wanted.x
        else None,
        *[
            new_tensor(grad, (*shape,), wanted.edge_dtype) if shape else None
            for shape in (wanted.weight_shape, wanted.bias_shape)
        ],
    )
    if not is_fake(grad):
        _kept, (*arrays, weights) = arrays_by_heads(
            (*grads, grad.contiguous(), x, weight), options.split
        )
        _mask, (bits,) = arrays_by_heads((mask,))
        call(
            lib.scatterops_reduce_messages_backward,
            NO_FAULTS,
            grad.get_device(),
            *[NULL if array is ABSENT else array for array in arrays],
            *map(edges_struct, graph),
            pack_options(REDUCTIONS[options.reduce], NO_ACTIVATION, weights, ABSENT, bits, ABSENT),
        )
    return grads


# ---- Derivatives ----


def _change_of_result(ctx: Any, x: Any, weight: Any, mask: Any, changes: Sequence[Any]) -> Any:
    """How the forward result changes with x, the weight and the bias. A change may be None."""
    (of_x, of_weight, of_bias), rest = changes, (mask, ctx.options, ctx.graph)
    terms = []
    if of_x is not None:
        terms.append(messages_op(of_x, weight, of_bias, *rest))
    elif of_bias is not None:
        zeros = torch.zeros((), dtype=ctx.x_dtype, device=of_bias.device).expand(ctx.x_shape)
        terms.append(messages_op(zeros, None, of_bias, *rest))
    if of_weight is not None:
        terms.append(messages_op(x, of_weight, None, *rest))
    return sum(terms[1:], terms[0]) if terms else None


class _SumOfMessages(Function):
    """A sum or a mean. With a ReLU, `run` also gives the mask. The bias is not saved."""

    @staticmethod
    def forward(
        ctx: Any,
        run: Any,
        x: Tensor,
        weight: Any,
        bias: Any,
        mask: Any,
        options: Options,
        graph: Graph,
    ) -> Any:
        result = run(x, weight, bias, mask, options, graph)
        ctx.options, ctx.graph, ctx.has_relu = options.linear(), graph, options.relu
        ctx.x_shape, ctx.x_dtype = x.shape, x.dtype
        ctx.bias_shape = () if bias is None else bias.shape
        ctx.edge_dtype = next(one.dtype for one in (weight, bias, x) if one is not None)
        save(ctx, None if weight is None else x, weight, result[1] if options.relu else mask)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return NO_GRADS
        (x, weight, mask), needs = ctx.saved_tensors, ctx.needs_input_grad
        wanted = Wanted(
            needs[1],
            weight.shape if needs[2] else (),
            ctx.bias_shape if needs[3] else (),
            ctx.edge_dtype,
        )
        return (
            None,
            *backward_op(dense(grad), x, weight, mask, wanted, ctx.options, ctx.graph),
            *NO_GRADS,
        )

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        x, weight, mask = ctx.saved_tensors
        tangent = _change_of_result(ctx, primal(x), primal(weight), mask, tangents[:3])
        return (tangent, None) if ctx.has_relu else tangent


@backward_op.derivative
class _MessageGradients(Function):
    @staticmethod
    def forward(
        ctx: Any, run: Any, grad: Tensor, x: Any, weight: Any, mask: Any, *rest: Any
    ) -> Any:
        ctx.wanted, ctx.options, ctx.graph = rest
        ctx.x_shape, ctx.x_dtype = structs.resized(grad, 0, ctx.graph.by_src.nodes()), grad.dtype
        save(ctx, grad, x, weight, mask)
        ctx.set_materialize_grads(False)
        return run(grad, x, weight, mask, *rest)

    @staticmethod
    def cross_terms(
        ctx: Any,
        grad: Tensor,
        mask: Any,
        in_place_of_x: Any,
        in_place_of_weight: Any,
        weight_shape: Any,
    ) -> Any:
        """The gradient of x is linear in the weight, and that of the weight in x. Gives the two
        with those factors replaced. Each is None if its factor is."""
        if in_place_of_x is None and in_place_of_weight is None:
            return None, None
        shape = () if in_place_of_x is None else weight_shape
        wanted = Wanted(in_place_of_weight is not None, shape, (), ctx.wanted.edge_dtype)
        return backward_op(
            grad, in_place_of_x, in_place_of_weight, mask, wanted, ctx.options, ctx.graph
        )[:2]

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        (grad, x, weight, mask), needs = ctx.saved_tensors, ctx.needs_input_grad
        to_grad = _change_of_result(ctx, x, weight, mask, upstream) if needs[1] else None
        factors = upstream[0] if needs[3] else None, upstream[1] if needs[2] else None
        shape = weight.shape if needs[3] else ()
        return (
            None,
            to_grad,
            *_MessageGradients.cross_terms(ctx, grad, mask, *factors, shape),
            *NO_GRADS,
        )

    @staticmethod
    def jvp(ctx: Any, _: None, of_grad: Any, of_x: Any, of_weight: Any, *__: Any) -> Any:
        (grad, x, weight), mask = map(primal, ctx.saved_tensors[:3]), ctx.saved_tensors[3]
        wanted = ctx.wanted
        of_grad = torch.zeros_like(grad) if of_grad is None else of_grad
        terms = backward_op(of_grad, x, weight, mask, wanted, ctx.options, ctx.graph)
        factors = of_x if wanted.weight_shape else None, of_weight if wanted.x else None
        more = *_MessageGradients.cross_terms(ctx, grad, mask, *factors, wanted.weight_shape), None
        return tuple(
            one if other is None else one + other for one, other in zip(terms, more, strict=True)
        )


@_saving_op.derivative
def _differentiate_saving(
    run: Any, x: Tensor, weight: Any, bias: Any, mask: None, options: Options, graph: Graph
) -> Any:
    if options.reduce in MIN_MAX:
        return MinMaxOfMessages.apply(
            lambda *inputs: run(*inputs, None, options, graph), x, weight, bias, graph
        )
    return _SumOfMessages.apply(run, x, weight, bias, None, options, graph)


@messages_op.derivative
def _differentiate(run: Any, *arguments: Any) -> Any:
    """A min or max must come without a ReLU, which can follow it instead."""
    options = arguments[-2]
    if options.relu or options.reduce in MIN_MAX:
        return _saving_op(*arguments)[0]
    return _SumOfMessages.apply(run, *arguments)
