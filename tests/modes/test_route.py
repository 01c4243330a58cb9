"""The eager route: at most one autograd node, and one C call in each direction."""

import sys
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import scatterops
from cases import layouts
from models import each_model, inputs, with_gradient
from scatterops import (
    Edges,
    Groups,
    gather,
    gather_scatter,
    reference,
    scatter,
    scatter_,
    scatter_softmax,
)
from scatterops._capi import ffi
from scatterops._runtime import ffi as calls
from scatterops._runtime import structs

# Each takes rows that require a gradient, their ids, and those as a Groups and as an Edges.
STEPS = {
    "gather": lambda x, ids, groups, edges: gather(x, ids),
    "scaled gather": lambda x, ids, groups, edges: gather(x, ids, alpha=2),
    "sum": lambda x, ids, groups, edges: scatter(x, ids, 0, len(x)),
    "mean": lambda x, ids, groups, edges: scatter(x, ids, 0, len(x), "mean"),
    "mean by groups": lambda x, ids, groups, edges: scatter(x, groups, reduce="mean"),
    "max": lambda x, ids, groups, edges: scatter(x, ids, 0, len(x), "max"),
    "assign": lambda x, ids, groups, edges: scatter(x, ids, 0, len(x), "assign"),
    "softmax": lambda x, ids, groups, edges: scatter_softmax(x, groups),
    "along edges": lambda x, ids, groups, edges: gather_scatter(x, edges, "mean"),
    "messages": lambda x, ids, groups, edges: gather_scatter(x, edges, "mean", weight=x),
}


def work_of(function):
    """Its result, the number of C calls that it makes, and the operators that it dispatches."""
    count = 0

    def on_event(frame, event, _):
        nonlocal count
        count += event == "call" and frame.f_code is calls.call.__code__

    with profile(activities=[ProfilerActivity.CPU]) as trace:
        sys.setprofile(on_event)
        try:
            result = function()
        finally:
            sys.setprofile(None)
    names = {event.name for event in trace.events()}
    return result, count, {name for name in names if name.startswith(("aten::", "scatterops::"))}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("default_device", [None, "meta"])
def test_one_node_and_one_c_call_each_way(step, default_device, device):
    x, ids, _ = inputs(device)
    plans, x = (Groups(ids, len(x)), Edges(ids.flip(0), ids, len(x))), x.requires_grad_()
    torch.set_default_device(default_device)
    try:
        result, *forward = work_of(lambda: step(x, ids, *plans))
    finally:
        torch.set_default_device(None)
    assert forward == [1, set()]
    assert {node.variable for node, _ in result.grad_fn.next_functions if node} == {x}
    grad = torch.ones_like(result)
    with torch.autograd.set_multithreading_enabled(False):
        _, count, operators = work_of(lambda: torch.autograd.grad(result, x, grad))
    assert count == 1
    assert operators <= {"aten::add_", "aten::add"}  # of the two gradients, where x is used twice


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_backward_pass_frees_the_sorted_index(step, device):
    x, ids, _ = inputs(device)
    groups, edges = Groups(ids, len(x)), Edges(ids.flip(0), ids, len(x))
    buffers = [weakref.ref(one.offsets) for one in (groups, edges.dst)]
    loss = step(x.requires_grad_(), ids, groups, edges).sum()
    del groups, edges
    assert_close(torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(loss, x))
    assert [buffer() for buffer in buffers] == [None, None]
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_checkpoint_may_be_recomputed_by_the_other_route(step, device):
    x, ids, _ = inputs(device)
    arguments = x.requires_grad_(), ids, Groups(ids, len(x)), Edges(ids.flip(0), ids, len(x))
    wanted = torch.autograd.grad(step(*arguments).sin().sum(), x)
    loss = checkpoint(lambda *given: step(*given).sin(), *arguments, use_reentrant=False).sum()
    with FlopCounterMode(display=False):  # any mode sends calls through the dispatcher
        assert_close(torch.autograd.grad(loss, x), wanted)


@pytest.mark.parametrize("name", ["gather", "sum"])
def test_a_hook_may_convert_the_saved_index(name, device):
    x, ids, _ = inputs(device)
    step, x = STEPS[name], x.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.int, lambda saved: saved):
        result = step(x, ids, None, None)
    grad = torch.randn_like(result)
    wanted = torch.autograd.grad(step(x, ids, None, None), x, grad)
    assert_close(torch.autograd.grad(result, x, grad), wanted)


def test_a_result_too_large_to_describe_is_refused(device):
    src, ids = torch.ones(2, 4, device=device), torch.tensor([0, 2**62], device=device)
    with pytest.raises(RuntimeError, match="from_keys"):
        scatter(src, ids)


@each_model
def test_the_default_device_changes_nothing(model, device):
    arguments = inputs(device)
    wanted = with_gradient(lambda *given: model(reference, *given), *arguments)
    with torch.device(device):
        assert_close(with_gradient(lambda *given: model(scatterops, *given), *arguments), wanted)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dim": 0.0}, TypeError, "dim is 0.0"),
        ({"dim_size": 5.0}, TypeError, "dim_size is 5.0"),
        ({"dim_size": -1}, ValueError, "dim_size is -1"),
        ({"reduce": ["sum"]}, ValueError, "reduce is"),
        ({"deterministic": []}, TypeError, "deterministic is"),
    ],
)
def test_a_plan_does_not_hide_a_bad_argument(change, error, message, device):
    src, ids, size = inputs(device)
    good = {"src": src, "index": ids, "dim": 0, "dim_size": size}
    assert_close(scatter(**good), reference.scatter(**good))
    with pytest.raises(error, match=message):
        scatter(**good | change)
    with pytest.raises(TypeError, match="src is sparse"):
        scatter(**good | {"src": src.to_sparse()})


def test_a_plan_serves_every_layout_of_its_shape(device):
    src, ids, size = inputs(device)
    for rows in (src, *layouts(src)):
        for index in (ids, ids.repeat_interleave(2)[::2]):
            got, wanted = (
                with_gradient(ops.scatter, rows, index, 0, size) for ops in (scatterops, reference)
            )
            assert_close(got, wanted)


def test_a_plan_adds_into_every_layout_of_its_shape(device):
    src, ids, size = inputs(device)
    old = torch.randn_like(scatter(src, ids, 0, size))
    wanted = reference.scatter_(old.clone(), src, ids)
    for index in (ids, Groups(ids, size)):
        for out in (old.clone(), torch._neg_view(-old), *layouts(old)):
            version = out._version
            assert scatter_(out, src, index) is out
            assert out._version > version
            assert_close(out, wanted)


def test_a_plan_does_not_hide_a_bad_out(device):
    src, ids = torch.ones(4, 2, device=device), torch.arange(4, device=device)
    assert_close(scatter_(torch.zeros_like(src), src, ids), src)
    for out, error, message in [
        (src, ValueError, "shares memory"),
        (src.double(), TypeError, "out is torch.float64"),
        (src.to_sparse(), TypeError, "out is sparse"),
        (src.to("meta"), ValueError, "out is on meta"),
        (src.new_zeros(4, 3), ValueError, "out has shape"),
        (src.new_zeros(()), ValueError, "out has shape"),
        (src.new_zeros(1, 2).expand(4, 2), ValueError, "memory"),
        (src.clone().requires_grad_(), RuntimeError, "out is a leaf"),
    ]:
        with pytest.raises(error, match=message):
            scatter_(out, src, ids)
    with pytest.raises(ValueError, match="shares memory with index"):
        scatter_(ids, ids.clone(), ids)


def test_the_default_device_outlasts_an_error():
    with torch.device("meta"):
        with pytest.raises(TypeError, match="needs to be a tensor"):
            gather(None, None)
        assert torch.empty(1).is_meta


def test_another_function_mode_sees_the_operator(device):
    seen = []

    class Recording(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    src, ids, size = inputs(device)
    with torch.device(device), Recording():
        scatter(src, ids, 0, size)
    assert torch.ops.scatterops.scatter.default in seen


def test_a_failed_allocation_of_workspace_is_raised(monkeypatch, device):
    def refuse(*_):
        raise torch.OutOfMemoryError("no room")

    src, ids, size = inputs(device)
    with monkeypatch.context() as patched:
        patched.setattr(calls, "empty_strided", refuse)
        with pytest.raises(torch.OutOfMemoryError, match="no room"):
            scatter(src, ids, 0, size, "max", deterministic=True)
    assert_close(scatter(src, ids, 0, size, "max"), reference.scatter(src, ids, 0, size, "max"))


@pytest.mark.parametrize("name", ["array", "index", "scalar", "scatter_options", "key_options"])
def test_packed_structs_have_the_layout_of_c(name):
    name = f"scatterops_{name}"
    fields = [field for field, _ in ffi.typeof(name).fields if field != "struct_size"]
    packed = structs.packer(name)(*range(1, len(fields) + 1))
    struct = ffi.from_buffer(f"{name} *", packed)
    assert len(packed) == getattr(struct, "struct_size", len(packed)) == ffi.sizeof(name)
    read = [int(ffi.cast("int64_t", getattr(struct, field))) for field in fields]
    assert read == list(range(1, len(fields) + 1))
