"""Registered operators, `torch.compile`, `torch.export` and tracing."""

import io
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import scatterops
from clouds import GRID, LINE
from models import MODELS, each_model, inputs, with_gradient
from scatterops import Groups, gather, reference, scatter, scatter_
from scatterops.compat import mmcv


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, src, index):
        return self.function(src, index)


def all_models(ops, src, ids, size):
    return torch.cat([model(ops, src, ids, size).flatten() for model in MODELS.values()])


def assert_follows_the_reference(function, model, *arguments):
    want = with_gradient(partial(model, reference), *arguments)
    assert_close(with_gradient(function, *arguments), want)


class Recording(TorchDispatchMode):
    """Keeps the arguments of each operator's first call."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "scatterops":
            self.calls.setdefault(operator._opname, args)
        return operator(*args, **kwargs or {})


OPERATORS = sorted(
    name.removeprefix("scatterops::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("scatterops::") and "compat_" not in name
)
OPERATORS.remove("gather_winners")  # only stored programs name it


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(name, device):
    src, *rest = inputs(device)
    with Recording() as recording:
        all_models(scatterops, src, *rest)
        with_gradient(partial(all_models, scatterops), src, *rest)
        # Only a second derivative of `gather_scatter` calls `edge_dots`.
        src = src.clone().requires_grad_()
        torch.autograd.grad(all_models(scatterops, src, *rest).sum(), src, create_graph=True)

    def tracked(value):
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return value
        return value.detach().clone().requires_grad_(value.dim() > 0 and not name.endswith("_"))

    operator = getattr(torch.ops.scatterops, name).default
    report = torch.library.opcheck(operator, tuple(map(tracked, recording.calls[name])))
    assert set(report.values()) == {"SUCCESS"}


@each_model
def test_one_graph_serves_all_shapes(model, device):
    compiled = torch.compile(
        partial(model, scatterops), backend="aot_eager", fullgraph=True, dynamic=True
    )
    assert_follows_the_reference(compiled, model, *inputs(device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_follows_the_reference(compiled, model, *inputs(device, 29, 8))


@pytest.mark.slow(75)
def test_inductor(device):
    compiled = torch.compile(partial(all_models, scatterops), fullgraph=True, dynamic=True)
    for shape in ((11, 5), (29, 8)):
        assert_follows_the_reference(compiled, all_models, *inputs(device, *shape))


@pytest.mark.slow
def test_reduce_overhead(cuda):
    def model(ops, *arguments):
        names = ("sum", "max", "sum_in_place", "planned", "ranked", "voxelized")
        return torch.cat([MODELS[name](ops, *arguments) for name in names])

    counters = torch._dynamo.utils.counters
    counters.clear()
    compiled = torch.compile(partial(model, scatterops), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # it warms up, records, and then replays
        assert_follows_the_reference(compiled, model, *inputs(cuda, 3000, 40))
    assert not counters["inductor"]["cudagraph_skips"]


def test_an_update_keeps_its_gradient(device):
    @torch.compile(fullgraph=True)
    def total(src, ids):
        return scatter_(src.new_zeros(1), src, ids).sum()

    src = torch.tensor([1.0, 2], device=device, requires_grad=True)
    result = total(src, torch.tensor([0, 0], device=device))
    result.backward()
    assert (result.item(), src.grad.tolist()) == (3, [1, 1])


def test_an_input_is_updated_without_a_copy(device):
    @torch.compile(fullgraph=True)
    def step(table, grad, ids, rows):
        scatter_(table, grad, ids, alpha=-0.5)
        gather(table, ids, out=rows)

    table, grad = torch.zeros(4, 2, device=device), torch.ones(3, 2, device=device)
    ids, rows = torch.tensor([1, 3, 1], device=device), torch.empty(3, 2, device=device)
    step(table, grad, ids, rows)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(table, grad, ids, rows)
    assert (table[:, 0].tolist(), rows[:, 0].tolist()) == ([0, -2, 0, -1], [-2, -1, -2])
    assert "aten::clone" not in {event.name for event in profile.events()}


def centred(ops, src, groups):
    return src - ops.gather(ops.scatter(src, groups, reduce="mean"), groups)


def test_groups_go_in_and_out_of_a_graph(device):
    options = {"backend": "aot_eager", "fullgraph": True, "dynamic": True}
    build = torch.compile(lambda ids, size: Groups(ids, size), **options)
    use = torch.compile(partial(centred, scatterops), **options)
    for shape in ((11, 5), (29, 8)):
        src, ids, size = inputs(device, *shape)
        want = with_gradient(partial(centred, reference), src, reference.Groups(ids, size))
        assert_close(with_gradient(use, src, build(ids, size)), want)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="its compiler asks whether the size is 0")
def test_a_size_from_the_data(device):
    def model(ops, src, ids, _):
        return ops.gather(ops.scatter(src, ids), ids) + centred(ops, src, ops.Groups(ids))

    compiled = torch.compile(partial(model, scatterops), backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for size in (5, 9):
            assert_follows_the_reference(compiled, model, *inputs(device, 40, size))


@pytest.mark.parametrize("capture", [False, True])
def test_voxel_sizes_from_the_data(capture, device):
    """Without `capture_scalar_outputs`, they break the graph."""
    if capture and torch.__version__ < "2.11":
        pytest.skip("its compiler asks whether the size is 0")

    def model(ops, src, *_):
        coords = ops.voxel_coords(src, GRID)
        parts = (
            ops.voxelize(src, GRID, 2, 30).features,
            ops.points_to_voxels(src, coords)[0],
            ops.scatter(src, ops.Groups.from_keys(coords), reduce="mean"),
        )
        return torch.stack([part.sin().sum() for part in parts])

    compiled = torch.compile(partial(model, scatterops), backend="aot_eager", fullgraph=capture)
    with torch._dynamo.config.patch(capture_scalar_outputs=capture):
        for length in (40, 90):
            assert_follows_the_reference(compiled, model, *inputs(device, length))


def test_a_graph_follows_its_grid_and_returns_voxels(device):
    compiled = torch.compile(scatterops.voxelize, backend="aot_eager", fullgraph=True, dynamic=True)
    src = inputs(device, 50)[0]
    for grid in (GRID, LINE):
        got = compiled(src, grid, 2, 9, static=True)
        assert_close(got._asdict(), reference.voxelize(src, grid, 2, 9, static=True)._asdict())
    module = Module(
        lambda src, ends: scatterops.voxelize(src, GRID, 2, 9, offsets=ends, static=True)
    )
    offsets = torch.tensor([0, 20, 50], device=device)
    loaded = saved_and_loaded(torch.export.export(module, (src, offsets)))
    assert_close(loaded(src, offsets).coords, module(src, offsets).coords)


def test_a_compiled_call_reports_a_bad_index(device):
    compiled = torch.compile(scatter, backend="aot_eager", fullgraph=True)
    with pytest.raises(IndexError, match="scatter: index holds 7 at position 1"):  # noqa: PT012
        compiled(torch.ones(2, device=device), torch.tensor([0, 7], device=device), 0, 3)
        scatterops.check()


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, device):
    src, ids, size = inputs(device)
    length = {0: torch.export.Dim.AUTO}
    module = Module(lambda src, ids: all_models(scatterops, src, ids, size))
    program = torch.export.export(module, (src, ids), dynamic_shapes=[length] * 2, strict=strict)
    for loaded in (saved_and_loaded(program), program.run_decompositions().module()):
        src, ids, _ = inputs(device, 29, size)
        assert_close(loaded(src, ids), all_models(reference, src, ids, size))
    assert_follows_the_reference(
        lambda src, ids, _: program.module()(src, ids), all_models, src, ids, size
    )


def test_export_takes_groups(device):
    (src, ids, size), other_ids = inputs(device), inputs(device)[1]
    program = torch.export.export(Module(partial(centred, scatterops)), (src, Groups(ids, size)))
    want = centred(reference, src, reference.Groups(other_ids, size))
    assert_close(saved_and_loaded(program)(src, Groups(other_ids, size)), want)


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_make_fx(mode, device):
    traced = make_fx(lambda src, ids: all_models(scatterops, src, ids, 5), tracing_mode=mode)
    graph, (src, ids, size) = traced(*inputs(device)[:2]), inputs(device)
    assert_close(graph(src, ids), all_models(reference, src, ids, size))


@each_model
def test_meta_tensors_give_shapes(model):
    src, ids, size = inputs("cpu")
    got, want = (
        model(scatterops, src.to("meta"), ids.to("meta"), size),
        model(reference, src, ids, size),
    )
    assert (got.device.type, got.shape, got.dtype) == ("meta", want.shape, want.dtype)


@pytest.mark.parametrize("dynamic", [None, True])
def test_layers_with_different_grids(dynamic, device):
    """The compiler makes a float symbolic once it has seen two values of it."""
    points = torch.rand(50, 3, device=device)
    layers = [mmcv.Voxelization([size] * 3, [0, 0, 0, 1, 1, 1], 4) for size in (0.5, 0.25, 0.2)]

    def model(points):
        return [layer(points) for layer in layers]

    with torch._dynamo.config.patch(
        {"specialize_float": True} if torch.__version__ < "2.7" else {}
    ):
        got = torch.compile(model, backend="aot_eager", dynamic=dynamic)(points)
    assert_close(got, model(points))


def test_floats_that_change_between_calls(device):
    def model(ops, src, ids, number):
        grid = ops.VoxelGrid((number,) * 3, (-number, 0, 0, 2, 2, 2))
        return (
            ops.voxel_coords(src, grid),
            ops.histogram(src, 3, (0, number)),
            ops.scatter_std(src, ids, 0, 5, correction=number),
            ops.scatter(src, ids, 0, 5, fill=number),
            ops.to_padded(src, ids, 5, 2, fill=number),
            ops.gather(src, ids, alpha=number),
        )

    compiled = torch.compile(partial(model, scatterops), backend="aot_eager", fullgraph=True)
    src, ids, _ = inputs(device)
    for number in (0.5, 0.25, 1.5):
        assert_close(compiled(src, ids, number), model(reference, src, ids, number))


@each_model
def test_compiled_autograd(model, device):
    if model is MODELS["into_a_view"] and torch.__version__ < "2.11":
        pytest.skip("PyTorch 2.6 gets the gradient of any write to a view wrong")
    src, *rest = inputs(device)
    loss = model(scatterops, src.requires_grad_(), *rest).sin().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_close(src.grad, with_gradient(partial(model, reference), src, *rest)[1])
