"""Whole models on real runtimes, at other sizes than those of their examples."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import scatterops
import shipping
from cases import run_python
from examples import layers, pillars
from shipping import each_onnx_exporter, needs_new_exporter, needs_torchscript


class Network(nn.Module):
    """Classifies the nodes of a graph of any size."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList([layers.GCN(6, 8), layers.GAT(8, 4, 2), layers.GraphSAGE(8, 3)])

    def forward(self, x, src, dst):
        edges = layers.with_self_loops((src, dst), x.shape[0])
        for conv in self.convs:
            x = conv(x, edges).tanh()
        return x


def graph(nodes, edges, device="cpu"):
    src, dst = torch.randint(nodes, (2, edges), device=device)
    return torch.randn(nodes, 6, device=device), src.clone(), dst.clone()


def in_onnxruntime(model, examples, dynamo):
    return shipping.in_onnxruntime(shipping.onnx_file(model.eval(), examples, dynamo))


@each_onnx_exporter
@torch.no_grad()
def test_a_graph_network_in_onnxruntime(dynamo):
    model = Network()
    run = in_onnxruntime(model, graph(7, 20), dynamo)
    for given in (graph(300, 4000), graph(3, 1), graph(1, 0)):
        assert_close(run(*given)[0], model(*given))


@each_onnx_exporter
@torch.no_grad()
def test_a_pillar_encoder_and_its_canvas_in_onnxruntime(dynamo):
    model = pillars.PillarEncoder(pillars.SENSORS["kitti"], 8)
    run, points = (
        in_onnxruntime(model, (pillars.synthetic_frame(500, 4),), dynamo),
        pillars.synthetic_frame(60_000, 4),
    )
    (canvas, voxels), (got_canvas, *got_voxels) = model(points), run(points)
    assert_close(got_voxels, voxels)
    assert_close(got_canvas, canvas, rtol=1e-4, atol=1e-4)


def run_with_torch_alone(load, path, given):
    """`load` is Python for the model that is stored at `path`."""
    torch.save(given, path.with_name("inputs.pt"))
    program = f"""
import os, sys
sys.modules.update(scatterops=None, torch_scatter=None, torch_geometric=None)  # imports now fail
import torch, torch._inductor.codecache
os.chdir({str(path.parent)!r})
torch.save({load}({path.name!r})(*torch.load("inputs.pt")), "result.pt")
"""
    run_python("-c", program)
    return torch.load(path.with_name("result.pt"))


@pytest.mark.slow(60)
@needs_new_exporter
@torch.no_grad()
def test_an_aotinductor_package(tmp_path, device):
    model, path = Network().to(device), tmp_path / "network.pt2"
    nodes, edges = ({0: torch.export.Dim(name, min=2)} for name in ("nodes", "edges"))
    with scatterops.portable():
        program = torch.export.export(
            model, graph(7, 20, device), dynamic_shapes=(nodes, edges, edges)
        )
    quick_to_compile = {
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "aot_inductor.precompile_headers": False,
        "triton.autotune_pointwise": False,
    }
    torch._inductor.aoti_compile_and_package(
        program, package_path=str(path), inductor_configs=quick_to_compile
    )
    given = graph(300, 4000, device)
    got = run_with_torch_alone("torch._inductor.aoti_load_package", path, given)
    assert_close(got, model(*given))


@pytest.mark.slow
@needs_torchscript
def test_a_scripted_pyg_layer(tmp_path, device):
    pyg, path = pytest.importorskip("torch_geometric"), tmp_path / "layer.pt"
    program = """
import sys, scatterops.compat, torch
scatterops.compat.install()
import torch_geometric
assert torch_geometric.typing.WITH_TORCH_SCATTER
scatterops.compat.patch_pyg()
torch.manual_seed(1)
torch.jit.script(torch_geometric.nn.SAGEConv(6, 3, aggr="max")).to(sys.argv[2]).save(sys.argv[1])
"""
    run_python("-c", program, path, device)
    x, *ends = graph(30, 200, device)
    torch.manual_seed(1)
    want = pyg.nn.SAGEConv(6, 3, aggr="max").to(device)(x, torch.stack(ends))
    assert_close(run_with_torch_alone("torch.jit.load", path, (x, torch.stack(ends))), want)


@pytest.mark.slow
@needs_torchscript
def test_scripted_drop_ins(tmp_path, device):
    ts = scatterops.compat.torch_scatter

    def model(src: torch.Tensor, ids: torch.Tensor):
        return ts.scatter_max(ts.scatter_softmax(src, ids, 0), ids, 0)

    torch.jit.script(model).save(str(path := tmp_path / "model.pt"))
    given = torch.randn(50, 2, device=device), torch.randint(9, (50,), device=device)
    assert_close(run_with_torch_alone("torch.jit.load", path, given), model(*given))
