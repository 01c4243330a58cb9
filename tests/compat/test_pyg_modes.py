"""Patched PyG layers under compilation, export, tracing, scripting and transforms."""

import contextlib

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointError, checkpoint

import shipping
from pyg_layers import (
    ATTENDING,
    PLAIN,
    SOURCES,
    WIDTH,
    WITH_ATTR,
    Layer,
    pyg,
    random_edges,
    results,
    unpatched,  # noqa: F401
)
from scatterops.compat import fusion_report, patch_pyg
from scatterops.compat._pyg_layers import refusals

pytestmark = pytest.mark.filterwarnings("ignore:The usage of `scatter")
SAGE = Layer("SAGEConv")
each_of_three = pytest.mark.parametrize("case", [PLAIN[0], SAGE, Layer("GATConv")], ids=str)


@pytest.fixture
def fused_at_any_size(monkeypatch):
    monkeypatch.setattr(refusals, "COMPILED_MIN_COST", {"cpu": 0, "cuda": 0})


def compiled(model, counted=(), **options):
    """The model, and a list that gets the names of our operators in each of its forward graphs,
    and those of the `counted` ones of ATen."""
    graphs = []

    def noting(graph, _):
        names = [
            str(node.target).split(".") for node in graph.graph.nodes if "." in str(node.target)
        ]
        graphs.append(
            [name for owner, name, *_ in names if owner == "scatterops" or name in counted]
        )
        return make_boxed_func(graph)

    torch.compiler.reset()
    backend = aot_autograd(
        fw_compiler=noting,
        bw_compiler=lambda graph, _: make_boxed_func(graph),
        partition_fn=min_cut_rematerialization_partition,
    )
    return torch.compile(model, backend=backend, fullgraph=True, **options), graphs


@pytest.mark.parametrize(
    "case",
    [*PLAIN, Layer("GCNConv", "weight"), Layer("GATConv", "pair attr", WITH_ATTR)],
    ids=str,
)
@pytest.mark.usefixtures("fused_at_any_size")
def test_one_graph_of_fused_operators(case, device):
    layer, given = case.build(device), case.arguments(device)
    wanted, (model, graphs) = results(layer, given), compiled(layer)
    with patch_pyg():
        assert_close(results(model, given), wanted)
        given["edge_index"].copy_(given["edge_index"].flip(1))
        got = results(model, given)
    assert_close(got, results(layer, given))
    assert [graph.count("group_edges") for graph in graphs] == [1]


@pytest.mark.usefixtures("fused_at_any_size")
def test_layers_share_a_grouping_at_any_size(device):
    network = pyg.nn.GCN(WIDTH, 8, 3).to(device).double()
    model, graphs = compiled(network, dynamic=True)
    for nodes, length in ((SOURCES, 50), (SOURCES + 3, 70)):
        x = torch.randn(nodes, WIDTH, device=device).double()
        given = {"x": x, "edge_index": random_edges(device, length=length)}
        wanted = results(network, given)
        with patch_pyg():
            assert_close(results(model, given), wanted)
    assert [graph.count("group_edges") for graph in graphs] == [1]


@pytest.mark.parametrize(
    "case", [PLAIN[0], Layer("GATConv", "attr", WITH_ATTR), Layer("GATv2Conv")], ids=str
)
def test_self_loops_on_a_small_graph_need_no_break_and_no_sort(case, device):
    layer, given = case.build(device), case.arguments(device)
    wanted, (model, graphs) = results(layer, given), compiled(layer, counted=("sort", "nonzero"))
    with patch_pyg():
        assert_close(results(model, given), wanted)
    assert graphs == [[]]


@pytest.mark.slow
@pytest.mark.parametrize("least_cost", [0, 10**9], ids=["kernels", "portable"])
def test_inductor(least_cost, monkeypatch, cuda):
    monkeypatch.setitem(refusals.COMPILED_MIN_COST, "cuda", least_cost)
    case = Layer("GATConv")
    layer, given = case.build(cuda), case.arguments(cuda)
    wanted = results(layer, given)
    torch.compiler.reset()
    with patch_pyg():
        assert_close(results(torch.compile(layer, fullgraph=True), given), wanted)


def test_a_small_graph_is_left_to_the_compiler(monkeypatch, device):
    monkeypatch.setitem(refusals.COMPILED_MIN_COST, device.type, 100 * WIDTH)
    layer = SAGE.build(device)
    model, graphs = compiled(layer, dynamic=True)
    for length in (99, 100):
        given = SAGE.arguments(device, length=length)
        wanted = layer(**given)
        with patch_pyg():
            assert_close(model(**given), wanted)
    assert graphs == [[], ["group_edges", "gather_scatter"]]


@each_of_three
def test_a_number_of_edges_that_depends_on_the_data(case, monkeypatch):
    monkeypatch.setitem(refusals.COMPILED_MIN_COST, "cpu", 100)
    layer, (x, ends) = case.build("cpu"), case.arguments("cpu").values()

    def on_some_edges(x, ends):
        return layer(x, ends[:, ends[0] % 3 > 0])

    wanted, (model, graphs) = on_some_edges(x, ends), compiled(on_some_edges)
    with patch_pyg(), torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(model(x, ends), wanted)
    assert [graph.count("group_edges") for graph in graphs] == [1]


@pytest.mark.usefixtures("fused_at_any_size")
def test_a_compiled_layer_sees_a_later_hook_and_the_end_of_the_patch():
    layer, given = SAGE.build("cpu"), SAGE.arguments("cpu")
    model, graphs = compiled(layer)
    with patch_pyg():
        model(**given)
        with layer.register_message_forward_hook(lambda _, __, out: 2 * out):
            assert "hook" in fusion_report(model, **given)["_orig_mod"]
            # PyG's generated code skips its hooks when it is compiled.
            model(**given)
    assert_close(model(**given), layer(**given))
    assert [bool(graph) for graph in graphs] == [True, False, False]


@pytest.mark.skipif(torch.__version__ < "2.11", reason="unpatched PyG fails there too")
@pytest.mark.usefixtures("fused_at_any_size")
def test_a_compiled_layer_takes_an_edge_index(device):
    layer, given = SAGE.build(device), SAGE.arguments(device)
    given["edge_index"] = pyg.EdgeIndex(given["edge_index"], sparse_size=(SOURCES, SOURCES))
    wanted, (model, graphs) = results(layer, given), compiled(layer)
    with patch_pyg():
        assert_close(results(model, given), wanted)
    assert graphs == [["group_edges", "gather_scatter"]]


@each_of_three
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.usefixtures("fused_at_any_size")
def test_an_export_holds_only_the_code_of_pyg(case, strict):
    layer, inputs = case.build("cpu"), tuple(case.arguments("cpu").values())
    if case is not SAGE:  # not every PyTorch exports PyG's self loops
        layer.add_self_loops = False
    wanted = layer(*inputs)
    with patch_pyg():
        program = torch.export.export(layer, inputs, strict=strict)
    assert "scatterops" not in program.graph_module.code
    assert_close(program.module()(*inputs), wanted)


class Holder(torch.nn.Module):
    """TorchScript takes PyG's overloaded `forward` methods only within another module."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, edge_index):
        return self.layer(x, edge_index)


@pytest.mark.skipif(not shipping.HAS_TORCHSCRIPT, reason="needs TorchScript")
@pytest.mark.parametrize("case", [one for one in PLAIN if not one.given], ids=str)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_scripts_and_traces_hold_only_the_code_of_pyg(case):
    if case.name in ("GATConv", "GATv2Conv") and pyg.__version__.startswith("2.8"):
        pytest.skip("PyG itself cannot script it")
    model, other = Holder(case.build("cpu")), case.arguments("cpu", length=33)
    wanted = model(**other)
    with patch_pyg():
        made = torch.jit.script(model), torch.jit.trace(model, (*case.arguments("cpu").values(),))
    for program in made:
        assert "scatterops::" not in str(program.inlined_graph)
        assert_close(program(**other), wanted)


@each_of_three
def test_transforms_checkpoints_and_a_default_device(case, device):
    layer, (x, ends) = case.build(device), case.arguments(device).values()

    def run():
        with torch.device(device):
            on_default = layer(x, ends)
        return (
            torch.func.grad(lambda x: layer(x, ends).sin().sum())(x),
            torch.func.jvp(lambda x: layer(x, ends), (x,), (x,)),
            torch.autograd.grad(checkpoint(layer, x, ends, use_reentrant=False).sin().sum(), x),
            on_default,
        )

    wanted = run()
    with patch_pyg():
        assert_close(run(), wanted)


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", *ATTENDING])
def test_a_lazy_layer_in_a_checkpoint(name, device):
    case = Layer(name, "", {"in_channels": -1, "out_channels": 2 * WIDTH})
    x, ends = case.arguments(device).values()

    def gradients():
        torch.manual_seed(1)
        layer = case.build(device)
        out = checkpoint(layer, x.detach(), ends, use_reentrant=False)
        return torch.autograd.grad(out.sin().sum(), [*layer.parameters()])

    wanted = gradients()
    with patch_pyg():
        assert_close(gradients(), wanted)


@pytest.mark.parametrize(
    "case", [*PLAIN, Layer("GCNConv", "", {"out_channels": 2 * WIDTH})], ids=str
)
def test_a_checkpoint_that_outlives_the_patch_is_right_or_refused(case):
    layer, given = case.build("cpu"), [one.detach() for one in case.arguments("cpu").values()]
    given[0].requires_grad_(not [*layer.parameters()])
    leaves = [*layer.parameters()] or given[:1]
    wanted = torch.autograd.grad(layer(*given).sin().sum(), leaves)
    with patch_pyg():
        out = checkpoint(layer, *given, use_reentrant=False)
    with contextlib.suppress(CheckpointError):
        assert_close(torch.autograd.grad(out.sin().sum(), leaves), wanted)
