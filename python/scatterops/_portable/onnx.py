"""What an ONNX export needs beyond ATen operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scatterops._runtime.portable import in_onnx_export
from scatterops._runtime.torch_private import is_traced, is_view

_FIRST_OPSET = 16  # before it, ONNX's scatters cannot reduce, and PyTorch exports wrong sums


def is_exporting() -> bool:
    """Whether either ONNX exporter is running. Cheaper in eager mode than `in_onnx_export`."""
    return is_traced() and in_onnx_export()  # type: ignore[no-any-return]


def in_export_by_tracing() -> bool:
    """Whether `torch.onnx.export` is running with `dynamo=False`."""
    return torch.jit.is_tracing() and in_onnx_export()  # type: ignore[attr-defined]


def write_to(target: Tensor, values: Tensor, label: str) -> None:
    """`target.copy_(values)`, except where an exporter would lose the write."""
    by_tracing = in_export_by_tracing()
    if by_tracing and is_view(target):
        raise RuntimeError(
            f"{label}: the target is a view, and torch.onnx.export with dynamo=False loses writes "
            "to views; use dynamo=True, or a target that is no view"
        )
    if by_tracing and target.dim() > 0:
        target[:] = values  # this exporter refuses a plain copy into a new tensor
    else:
        target.copy_(values)


def as_node(result: Tensor, op_type: str, inputs: Sequence[Tensor], **attributes: Any) -> Tensor:
    """`result`, which the exported model is to compute from `inputs` by one ONNX node."""
    if in_export_by_tracing():
        return _TracedNode.apply(result, op_type, attributes, *inputs)  # type: ignore[no-any-return]
    return torch.onnx.ops.symbolic(
        op_type, inputs, attributes, dtype=result.dtype, shape=result.shape
    )


class _TracedNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *_: Any) -> Tensor:
        return result.clone()

    @staticmethod
    def symbolic(graph: Any, result: Any, op_type: str, attributes: Any, *inputs: Any) -> Any:
        if graph.opset < _FIRST_OPSET:
            raise RuntimeError(
                f"scatterops: {op_type} needs an opset_version of {_FIRST_OPSET} or more, "
                f"but it is {graph.opset}"
            )
        typed = {
            f"{name}_{'s' if isinstance(value, str) else 'i'}": value
            for name, value in attributes.items()
        }
        return graph.op(op_type, *inputs, **typed).setType(result.type())
