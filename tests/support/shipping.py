"""The ways in which a model is shipped. Each takes a function of tensors and example inputs, and
gives what runs the shipped program on other inputs, of any sizes."""

import io

import pytest
import torch
from torch.utils._pytree import tree_leaves

import scatterops

HAS_TORCHSCRIPT = hasattr(torch.jit, "save")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="needs TorchScript")
needs_new_exporter = pytest.mark.skipif(torch.__version__ < "2.9", reason="needs PyTorch 2.9")


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return tuple(tree_leaves(self.function(*inputs)))


class ModuleOfTuple(Module):
    """For `torch.export`: in PyTorch 2.9, a program with `*inputs` fails its shape checks."""

    def forward(self, inputs):
        return super().forward(*inputs)


def any_length(examples):
    return (tuple({0: torch.export.Dim.AUTO} for _ in examples),)


def traced(function, examples):
    program = torch.jit.trace(Module(function), examples)
    assert "scatterops::" not in str(program.inlined_graph)
    return torch.jit.load(io.BytesIO(program.save_to_buffer()))


def exported(function, examples, strict=False):
    with scatterops.portable():
        program = torch.export.export(
            ModuleOfTuple(function), (examples,), dynamic_shapes=any_length(examples), strict=strict
        )
    assert not any("scatterops" in str(node.target) for node in program.graph.nodes)
    module = program.module()
    return lambda *inputs: module(inputs)


def onnx_file(function, examples, dynamo):
    if dynamo:
        module = ModuleOfTuple(function).eval()
        program = torch.onnx.export(
            module, (examples,), dynamo=True, dynamic_shapes=any_length(examples), verbose=False
        )
        return program.model_proto.SerializeToString()
    module, names = Module(function).eval(), [f"input{at}" for at in range(len(examples))]
    file, axes = io.BytesIO(), {name: {0: f"{name}_length"} for name in names}
    torch.onnx.export(
        module, examples, file, dynamo=False, opset_version=18, input_names=names, dynamic_axes=axes
    )
    return file.getvalue()


def in_onnxruntime(file):
    session = pytest.importorskip("onnxruntime").InferenceSession(file)

    def run(*inputs):
        # The TorchScript exporter drops the inputs that a model does not use.
        feed = {one.name: inputs[int(one.name[-1])].cpu().numpy() for one in session.get_inputs()}
        return tuple(torch.from_numpy(one).to(inputs[0].device) for one in session.run(None, feed))

    return run


def onnx_by_tracing(function, examples):
    return in_onnxruntime(onnx_file(function, examples, dynamo=False))


def onnx_by_export(function, examples):
    return in_onnxruntime(onnx_file(function, examples, dynamo=True))


ONNX_WAYS = [
    pytest.param(onnx_by_tracing, marks=needs_torchscript),
    pytest.param(onnx_by_export, marks=needs_new_exporter),
]
each_way = pytest.mark.parametrize(
    "ship", [pytest.param(traced, marks=needs_torchscript), exported, *ONNX_WAYS]
)
each_onnx_exporter = pytest.mark.parametrize(
    "dynamo",
    [pytest.param(False, marks=needs_torchscript), pytest.param(True, marks=needs_new_exporter)],
)
