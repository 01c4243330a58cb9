"""PyG's neighbor search, and the models that need it, under `patch_pyg()` and without pyg-lib."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from scatterops import reference
from scatterops.compat import patch_pyg, unpatch_pyg
from searches import Scene
from shipping import needs_torchscript

pyg = pytest.importorskip("torch_geometric.nn")


@pytest.fixture(autouse=True)
def _patched():
    with patch_pyg():
        yield


def clouds(device, sizes=(30, 45, 20)):
    given = Scene("", sizes, 0).arguments(device, torch.float64)
    return given["points"], given["batch"]


def edges_of(found):
    return torch.stack(found[:2])


def test_functions(device):
    x, batch = clouds(device)
    y, batch_y = x[:60:3] + 0.1, batch[:60:3]  # the last cloud has no queries
    both = {"queries": y, "batch": batch, "query_batch": batch_y}
    within = reference.radius_search(x, 3, **both)
    assert_close(pyg.radius(x, y, 3, batch, batch_y), edges_of(within).flip(0))
    assert_close(
        pyg.radius_graph(x, 3, batch), edges_of(reference.radius_search(x, 3, batch=batch))
    )
    assert_close(
        pyg.knn(x, y, 4, batch, batch_y), edges_of(reference.knn_search(x, 4, **both)).flip(0)
    )
    assert_close(pyg.knn_graph(x, 4, batch), edges_of(reference.knn_search(x, 4, batch=batch)))
    assert_close(pyg.nearest(y, x, batch_y, batch), reference.knn_search(x, 1, **both).src)
    table = reference.farthest_points(x, 9, batch=batch)
    wanted = torch.cat([table[0, :6], table[1], table[2, :4]])
    assert_close(pyg.fps(x, batch, 0.2, random_start=False), wanted)
    cells = ((x / 4).long() * batch.new_tensor([1, 3, 9])).sum(1)
    assert_close(pyg.voxel_grid(x, 4, batch, 0, 10), cells + 27 * batch)


def test_an_unsorted_batch_is_refused(device):
    x, batch = clouds(device)
    with pytest.raises(IndexError, match="must be sorted"):
        pyg.radius_graph(x, 3, batch.flip(0))
    with pytest.raises(IndexError, match="must be sorted"):
        pyg.DynamicEdgeConv(nn.Identity(), 2)(x, batch.flip(0))


@needs_torchscript
def test_a_trace_follows_the_number_of_clouds(device):
    def graph(x, batch):
        return pyg.radius_graph(x, 4, batch)

    more = clouds(device, (9, 8, 7, 6, 5))
    assert_close(torch.jit.trace(graph, clouds(device))(*more), graph(*more))


def test_the_patch_is_undone():
    unpatch_pyg()
    with pytest.raises(ImportError):
        pyg.knn_graph(torch.eye(3), 1)


def test_dgcnn_layers(device):
    x, batch = clouds(device)
    for width in (3, 16):
        features = torch.randn(len(x), width, device=device).double().requires_grad_()
        linear = nn.Linear(2 * width, 8).to(x)
        got = pyg.DynamicEdgeConv(linear, 5)(features, batch)
        others = features[
            reference.knn_search(features, 5, features, batch=batch, query_batch=batch).src
        ]
        own = features.repeat_interleave(5, 0)
        wanted = linear(torch.cat([own, others - own], 1)).view(-1, 5, 8).amax(1)
        assert_close(got, wanted)
        assert_close(*[torch.autograd.grad(one.square().sum(), features) for one in (got, wanted)])


@needs_torchscript
def test_scripted_functions(device):
    x, batch = clouds(device)
    for function, size in ((pyg.knn, (x, 3, batch)), (pyg.radius, (x, 2.5, batch))):
        assert_close(torch.jit.script(function)(x, *size, batch), function(x, *size, batch))


def test_a_compiled_layer_that_searches(device):
    x, batch = clouds(device)
    layer = pyg.DynamicEdgeConv(nn.Linear(6, 8), 5).to(x)
    torch.compiler.reset()
    assert_close(torch.compile(layer, backend="aot_eager")(x, batch), layer(x, batch))


def test_other_layers_that_search(device):
    x, batch = clouds(device)
    assert pyg.GravNetConv(3, 8, 4, 6, k=5).to(x)(x, batch).isfinite().sum() == 8 * len(x)
    assert pyg.XConv(3, 8, 3, 4, 2).to(x)(x, x, batch).isfinite().sum() == 8 * len(x)


def test_a_set_abstraction_of_pointnet_plus_plus(device):
    pos, batch = clouds(device)
    layer = pyg.PointNetConv(nn.Linear(3, 8), add_self_loops=False).to(pos)
    chosen = pyg.fps(pos, batch, ratio=0.25)
    row, column = pyg.radius(pos, pos[chosen], 4, batch, batch[chosen], max_num_neighbors=64)
    got = layer((None, None), (pos, pos[chosen]), torch.stack([column, row]))
    offsets = pos - pos[chosen, None]
    is_near = (offsets.norm(dim=2) < 4) & (batch == batch[chosen, None])
    assert_close(got, layer.local_nn(offsets).where(is_near[..., None], -torch.inf).amax(1))


def test_schnet_trains_on_energies_and_forces(device):
    pos, batch = clouds(device, (8, 12, 10, 9))
    pos = (pos / 2.5).requires_grad_()
    elements = torch.randint(1, 4, batch.shape, device=device)

    def with_forces(energies):
        return energies, -torch.autograd.grad(energies.sum(), pos, create_graph=True)[0]

    src, dst, _ = reference.radius_search(pos, 3, batch=batch)
    by_pair = (-(pos[src] - pos[dst]).square().sum(1) / 2).exp()
    wanted = [
        one.detach() for one in with_forces(pos.new_zeros(4).index_add(0, batch[dst], by_pair))
    ]
    model = pyg.SchNet(16, 16, 2, 12, cutoff=3).to(pos)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(80):
        got = with_forces(model(elements, pos, batch)[:, 0])
        errors = torch.stack(
            [(ours - want).square().mean() for ours, want in zip(got, wanted, strict=True)]
        )
        optimizer.zero_grad()
        (errors[0] / 100 + errors[1]).backward()
        optimizer.step()
        losses.append(errors.detach())
    assert (losses[-1] < losses[0] / 4).all()
