"""The standard's own cases, and agreement with onnxruntime."""

import math
import random
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from torch.testing import assert_close

import scatterops

OPERATIONS = {
    "ScatterND": scatterops.scatter_nd,
    "GatherND": scatterops.gather_nd,
    "ScatterElements": scatterops.scatter_elements,
    "GatherElements": scatterops.gather_elements,
}
NODES = Path(onnx.__file__).parent / "backend/test/data/node"
PREFIXES = ("scatternd", "gathernd", "scatter_elements", "gather_elements")


def read_tensors(folder, kind):
    files = sorted(folder.glob(f"test_data_set_0/{kind}_*.pb"))
    return [torch.tensor(numpy_helper.to_array(onnx.load_tensor(file))) for file in files]


@pytest.mark.parametrize("prefix", PREFIXES)
def test_node_cases(prefix, device):
    folders = sorted(NODES.glob(f"test_{prefix}*"))
    assert len(folders) >= 3, "onnx 1.22 has its node cases as files"
    for folder in folders:
        (node,) = onnx.load(folder / "model.onnx").graph.node
        options = {field.name: field.s.decode() or field.i for field in node.attribute}
        inputs = [tensor.to(device) for tensor in read_tensors(folder, "input")]
        got = OPERATIONS[node.op_type](*inputs, **options)
        assert_close([got.cpu()], read_tensors(folder, "output"), msg=folder.name)


def assert_agrees(operator, inputs, device, **options):
    arrays = {f"input{at}": tensor.numpy() for at, tensor in enumerate(inputs)}
    infos = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in {**arrays, "out": arrays["input0"]}.items()
    ]
    node = helper.make_node(operator, list(arrays), ["out"], **options)
    graph = helper.make_graph([node], operator, infos[:-1], infos[-1:])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1  # its threads race on duplicates
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), settings, ["CPUExecutionProvider"]
    )
    got = OPERATIONS[operator](*(tensor.to(device) for tensor in inputs), **options)
    assert_close(got.cpu(), torch.tensor(session.run(None, arrays)[0]))


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.dtype = self.choice([torch.float32, torch.float64, torch.int32, torch.int64])
        self.shape = self.sizes(self.randint(1, 5))
        self.reduction = self.choice(["none", "add", "mul", "min", "max"])

    def sizes(self, dims):
        return [self.randint(1, 5) for _ in range(dims)]

    def values(self, shape):
        return (torch.randn(shape) * (1 if self.dtype.is_floating_point else 2)).to(self.dtype)

    def wrapped(self, coords, sizes):
        """Counts some of them from the end."""
        return coords - torch.randint(2, coords.shape) * torch.tensor(sizes)

    def tuples(self, sizes, grid, distinct=False):
        cells, length = math.prod(sizes), math.prod(grid)
        places = torch.randperm(cells)[:length] if distinct else torch.randint(cells, (length,))
        return self.wrapped(torch.stack(torch.unravel_index(places.view(grid), sizes), -1), sizes)


each_seed = pytest.mark.parametrize(
    "seeds", [range(start, start + 30) for start in (0, 30)], ids=str
)


@each_seed
def test_nd_agrees_with_onnxruntime(seeds, device):
    for draw in map(Draw, seeds):
        data, columns = draw.values(draw.shape), draw.randint(1, len(draw.shape))
        distinct = draw.reduction == "none"  # the standard does not say which duplicate wins
        sizes = draw.shape[:columns]
        grid = [draw.randint(1, math.prod(sizes))] if distinct else draw.sizes(draw.randint(1, 2))
        inputs = data, draw.tuples(sizes, grid, distinct), draw.values(grid + draw.shape[columns:])
        assert_agrees("ScatterND", inputs, device, reduction=draw.reduction)
        batches = draw.randrange(columns)
        indices = draw.tuples(sizes[batches:], sizes[:batches] + draw.sizes(draw.randint(0, 2)))
        assert_agrees("GatherND", (data, indices), device, batch_dims=batches)


@each_seed
def test_elements_agree_with_onnxruntime(seeds, device):
    for draw in map(Draw, seeds):
        data, axis = draw.values(draw.shape), draw.randrange(-len(draw.shape), len(draw.shape))
        grid, size = [draw.randint(1, size) for size in draw.shape], draw.shape[axis]
        if draw.reduction == "none":
            indices = torch.rand(draw.shape).argsort(axis)[tuple(map(slice, grid))]
        else:
            grid[axis] = draw.randint(1, 9)
            indices = torch.randint(size, grid)
        indices = draw.wrapped(indices, size).to(draw.choice([torch.int32, torch.int64]))
        inputs = data, indices, draw.values(grid)
        assert_agrees("ScatterElements", inputs, device, axis=axis, reduction=draw.reduction)
        assert_agrees("GatherElements", inputs[:2], device, axis=axis)
