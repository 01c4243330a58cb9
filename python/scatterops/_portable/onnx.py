"""What an ONNX export needs beyond ATen operators: the nodes of the four ONNX operations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scatterops._portable.core import widened
from scatterops._runtime.portable import in_onnx_export
from scatterops._runtime.torch_private import in_jit_trace, is_view


def write_to(target: Tensor, values: Tensor, label: str) -> None:
    """`target.copy_(values)`, except where an exporter would lose the write."""
    if not (torch.jit.is_tracing() and in_onnx_export()) or target.dim() == 0:  # type: ignore[attr-defined]
        target.copy_(values)
    elif not is_view(target):
        target[:] = values  # this exporter refuses a plain copy into a new tensor
    else:
        raise RuntimeError(
            f"{label}: the target is a view, and torch.onnx.export with dynamo=False loses writes "
            "to views; use dynamo=True, or a target that is no view"
        )


def gather_nd(data: Tensor, indices: Tensor, batch_dims: int) -> Tensor:
    shape = *indices.shape[:-1], *data.shape[batch_dims + int(indices.shape[-1]) :]
    return _node("GatherND", (data, indices.long()), shape, batch_dims=batch_dims)


def gather_elements(data: Tensor, indices: Tensor, axis: int) -> Tensor:
    return _node("GatherElements", (data, indices.long()), indices.shape, axis=axis)


def scatter(
    op_type: str, data: Tensor, indices: Tensor, updates: Tensor, reduction: str, **axis: int
) -> Tensor:
    """A ScatterND or a ScatterElements. A half type is reduced in float32."""
    start = data if reduction == "none" else widened(data)
    inputs = start, indices.long(), updates.to(start.dtype)
    return _node(op_type, inputs, data.shape, reduction=reduction, **axis).to(data.dtype)


def _node(
    op_type: str, inputs: Sequence[Tensor], shape: Sequence[int], **attributes: int | str
) -> Tensor:
    """One ONNX node, whose result has this `shape` and the dtype of the first input.

    The exporters replace it by that node, so the tensor that it gives meanwhile holds only zeros.
    """
    if in_jit_trace():
        return _TracedNode.apply(op_type, attributes, tuple(map(int, shape)), *inputs)  # type: ignore[no-any-return]
    return torch.onnx.ops.symbolic(op_type, inputs, attributes, dtype=inputs[0].dtype, shape=shape)  # type: ignore[arg-type]


class _TracedNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op_type: str, attributes: Any, shape: Any, *inputs: Tensor) -> Tensor:
        return inputs[0].new_zeros(shape)

    @staticmethod
    def symbolic(graph: Any, op_type: str, attributes: Any, shape: Any, *inputs: Any) -> Any:
        typed = {
            f"{name}_{'s' if isinstance(value, str) else 'i'}": value
            for name, value in attributes.items()
        }
        return graph.op(op_type, *inputs, **typed)
