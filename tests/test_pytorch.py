"""Life inside PyTorch: graphs, streams, modes and transforms."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import scatterops
from cases import assert_same, run_python
from scatterops import Groups, gather, reference, scatter, scatter_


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


def test_uses_the_current_stream(cuda):
    src, ids = torch.zeros(1000, device=cuda), torch.zeros(1000, dtype=torch.int64, device=cuda)
    scatter(src, ids, 0, 1)  # loading the kernels would wait for every stream
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        assert scatter(src.fill_(1), ids, 0, 1).item() == 1000


def test_threads(device):
    ids = torch.randint(50, (5000,), device=device)

    def total(value):
        return scatter(torch.full((5000, 8), value, device=device), ids, 0, 50).sum().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, range(32))) == [40_000 * value for value in range(32)]


def test_in_place_memory_does_not_grow_with_the_target(cuda):
    table, ids = torch.zeros(2**22, 16, device=cuda), torch.randint(2**22, (4096,), device=cuda)
    src = torch.ones(4096, 16, device=cuda)
    torch.cuda.reset_peak_memory_stats()
    scatter_(table, src, ids, reduce="mean")
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra <= 32 * len(ids) + src.nbytes // 10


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


def test_compile_breaks_the_graph_and_keeps_the_gradient(device):
    def update(src, ids):
        out = scatter_(src.new_zeros(1), src * 1, Groups(ids, 1))
        return out.sum() + scatter(src, Groups.from_sorted(ids)).sum()

    src = torch.tensor([1.0, 2], device=device, requires_grad=True)
    ids = torch.tensor([0, 0], device=device)
    result = torch.compile(update, backend="aot_eager")(src, ids)
    result.backward()
    assert (result.item(), src.grad.tolist()) == (6, [2, 2])
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(update, backend="aot_eager", fullgraph=True)(src, ids)


def forward_mode(function, src):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(src, src))


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, src):
        return self.function(src)


TRANSFORMS = {
    "vmap": lambda function, src: torch.vmap(function)(src[None]),
    "grad": lambda function, src: torch.func.grad(function)(src),
    "jvp": lambda function, src: torch.func.jvp(function, (src,), (src,)),
    "forward mode": forward_mode,
    "make_fx": lambda function, src: make_fx(function)(src),
    "export": lambda function, src: torch.export.export(Wrapped(function), (src,), strict=False),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_are_refused(transform):
    ids = torch.tensor([0, 0])
    with pytest.raises(NotImplementedError, match="scatter: cannot run under"):
        TRANSFORMS[transform](lambda src: scatter(src, ids, 0, 1).sum(), torch.ones(2))


def test_subclasses():
    class Plain(torch.Tensor):
        pass

    class Intercepting(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise AssertionError

    src, ids = torch.ones(2), torch.tensor([0, 0])
    assert scatter(src.as_subclass(Plain), ids).tolist() == [2]
    with pytest.raises(TypeError, match="scatter: src is the subclass Intercepting"):
        scatter(torch.Tensor._make_wrapper_subclass(Intercepting, (2,)), ids)
