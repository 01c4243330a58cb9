"""Life inside eager PyTorch: CUDA graphs, streams and subclasses."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import scatterops
from cases import assert_same, deterministic_algorithms, run_python
from models import each_model, inputs, with_gradient
from scatterops import Groups, gather, reference, scatter, scatter_


@pytest.mark.slow
def test_graph_capture_as_the_first_call(cuda):
    program = """
import torch, scatterops
src, ids = torch.tensor([1.0, 2, 3]).cuda(), torch.tensor([0, 0, 1]).cuda()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    result = scatterops.scatter(src, ids, dim_size=2)
src += 3
graph.replay()
print(result.tolist())
"""
    assert run_python("-c", program).stdout == "[9.0, 6.0]\n"


def test_a_graph_follows_new_ids_and_reports_bad_ones(cuda):
    src, ids = torch.randn(5000, 8, device=cuda), torch.zeros(5000, dtype=torch.int64, device=cuda)

    def work(module):
        groups = module.Groups(ids, 40)
        return module.gather(module.scatter_max(src, groups)[0], groups)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work(scatterops)
    ids.random_(40)
    graph.replay()
    assert_same(result, work(reference))
    ids[7] = 40
    graph.replay()
    with pytest.raises(IndexError, match="Groups: index holds 40 at position 7"):
        scatterops.check()


each_length = pytest.mark.parametrize("length", [300, 400_000])


@each_model
@each_length
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_graph_replays_values_and_gradients(model, length, deterministic, cuda):
    src, ids, size = inputs(cuda, length, length // 4)
    graph = torch.cuda.CUDAGraph()
    with deterministic_algorithms(deterministic), torch.cuda.graph(graph):
        results = with_gradient(partial(model, scatterops), src, ids, size)
    for _ in range(2):
        src.normal_()
        ids.random_(-1, size)
        graph.replay()
        assert_close(results, with_gradient(partial(model, reference), src, ids, size))


@each_model
@each_length
def test_a_side_stream_keeps_its_order(model, length, cuda):
    """Work on any other stream would run during the sleep, and see the inputs too early."""
    src, ids, size = inputs(cuda, length, length // 4)
    ours = partial(with_gradient, partial(model, scatterops))
    want = with_gradient(partial(model, reference), src, ids, size)
    early_src, early_ids = torch.zeros_like(src), torch.zeros_like(ids)
    ours(src, ids, size)  # loading the kernels would wait for every stream
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert_close(ours(early_src.copy_(src), early_ids.copy_(ids), size), want)


def test_uses_the_current_stream(cuda):
    src, ids = torch.zeros(1000, device=cuda), torch.zeros(1000, dtype=torch.int64, device=cuda)
    scatter(src, ids, 0, 1)  # loading the kernels would wait for every stream
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        assert scatter(src.fill_(1), ids, 0, 1).item() == 1000


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autocast_changes_no_dtype(dtype, device):
    src, ids = torch.ones(3, dtype=dtype, device=device), torch.tensor([0, 0, 1], device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert_same(gather(scatter(src, ids), ids), src.new_tensor([2, 2, 1]))


def test_parameters_and_inference_mode(device):
    table = torch.nn.Parameter(torch.zeros(2, device=device))
    ids = torch.tensor([1, 1], device=device)
    with torch.no_grad():
        scatter_(table, torch.ones(2, device=device), ids)
    with torch.inference_mode():
        rows = gather(table, ids)
        assert scatter_(rows.clone(), rows, Groups(ids)).tolist() == [2, 6]


def test_subclasses(device):
    class Plain(torch.Tensor):
        pass

    src, ids = torch.ones(2, device=device), torch.tensor([0, 0], device=device)
    assert scatter(src.as_subclass(Plain), ids, 0, 1).tolist() == [2]
    pair = scatter(TwoTensor(src, 3 * src), ids, 0, 1)
    assert (pair.a.tolist(), pair.b.tolist()) == ([2], [6])
