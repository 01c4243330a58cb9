"""A process that has only a part of a GPU, or only one of several. Each test starts a process."""

from pathlib import Path

import pytest
import torch

from cases import run_python

PART_OF_A_GPU = """
import faulthandler, os, sys, torch, scatterops
from torch.cuda.green_contexts import GreenContext

def results(src, ids, points):
    grid = scatterops.VoxelGrid((0.1, 0.1, 1), (-3, -3, -3, 3, 3, 3))
    return [
        *(scatterops.scatter(one, ids, 0, 5000, "mean") for one in (src, src.half())),
        scatterops.scatter(src, ids, 0, 5000),
        scatterops.Groups.from_keys(ids, 5000).index,
        *scatterops.to_padded(src, ids, 5000, 8),
        *scatterops.voxelize(points, grid, 4, 9000, static=True),
    ]

length = 100_000
given = torch.randint(9, (length,)).float(), torch.randint(5000, (length,)), torch.randn(length, 3)
want, given = results(*given), [one.cuda() for one in given]
torch.cuda.synchronize()
faulthandler.dump_traceback_later(20, exit=True)  # blocks that do not fit would wait for ever
context, way = GreenContext.create(num_sms=16, device_id=0), sys.argv[1]
if way == "stream":
    torch.cuda.set_stream(context.Stream())
else:
    context.set_context()
got = results(*given)
if way == "graph":
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = results(*given)
    graph.replay()
torch.testing.assert_close(got, want, check_device=False)
scatterops.check()
print("equal", flush=True)
os._exit(0)  # Python would destroy the context before the tensors that were made in it
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.11", reason="needs green contexts")
@pytest.mark.parametrize("way", ["context", "stream", "graph"])
def test_a_green_context(way, cuda):
    assert run_python("-c", PART_OF_A_GPU, way).stdout == "equal\n"


EVERY_KERNEL_IN_A_PART = """
import faulthandler, os, sys, torch, scatterops
from torch.cuda.green_contexts import GreenContext
sys.path += sys.argv[1:]
from test_every_kernel import CALLS, test_agrees_with_the_cpu

torch.set_num_threads(2)
torch.zeros(1, device="cuda")
faulthandler.dump_traceback_later(150, exit=True)
context = GreenContext.create(num_sms=16, device_id=0)
torch.cuda.set_stream(context.Stream())
for call in CALLS.values():
    torch.manual_seed(0)
    test_agrees_with_the_cpu(call, "cuda")
scatterops.check()
print("equal", flush=True)
os._exit(0)
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.11", reason="needs green contexts")
def test_every_kernel_in_a_green_context(cuda):
    folders = Path(__file__).parent, Path(__file__).parents[1] / "support"
    assert run_python("-c", EVERY_KERNEL_IN_A_PART, *folders).stdout == "equal\n"


A_THREAD_WITHOUT_A_CONTEXT = """
import cffi, threading, torch, scatterops
ffi = cffi.FFI()
ffi.cdef("int cuCtxGetCurrent(void **);")
driver, context = ffi.dlopen("libcuda.so.1"), ffi.new("void **")
src, out = torch.ones(2, 3, device="cuda")
ids = torch.zeros(3, dtype=torch.int64, device="cuda")

def call():
    scatterops.scatter_(out, src, ids)
    print(driver.cuCtxGetCurrent(context), context[0] == ffi.NULL)

thread = threading.Thread(target=call)
thread.start()
thread.join()
print(out.tolist())
"""


@pytest.mark.slow
def test_a_thread_that_had_no_context_is_left_with_none(cuda):
    """With several GPUs, restoring such a thread to "device 0" would start a context there."""
    printed = run_python("-c", A_THREAD_WITHOUT_A_CONTEXT).stdout
    assert printed.splitlines() == ["0 True", "[4.0, 1.0, 1.0]"]


def test_a_call_on_the_second_gpu_leaves_the_first_alone(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    program = """
import torch, scatterops
ids = torch.zeros(3, dtype=torch.int64, device="cuda:1")
print(scatterops.scatter(ids + 1, ids, 0, 1).item(), torch._C._cuda_hasPrimaryContext(0))
"""
    assert run_python("-c", program).stdout == "3 False\n"
