"""The layers that `patch_pyg` fuses, against PyG without it."""

import copy
import pickle
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.nn.functional import linear
from torch.testing import assert_close

from benchmarks.rows import extra_bytes
from pyg_layers import (
    ATTENDING,
    EDGE_WIDTH,
    EDGES,
    LAYERS,
    PLAIN,
    SOURCES,
    TARGETS,
    WITH_ATTR,
    Layer,
    assert_as_without_patch,
    each_layer,
    each_plain_layer,
    flat,
    new_layer,
    pyg,
    random_edges,
    results,
    unpatched,  # noqa: F401
)
from scatterops import check
from scatterops.compat import fusion_report, patch_pyg

pytestmark = pytest.mark.filterwarnings("ignore:The usage of `scatter", "ignore:Sparse")


@each_layer
def test_float64(case, device):
    assert_as_without_patch(partial(case.build, device), case.arguments(device))


@pytest.mark.parametrize("case", [one for one in LAYERS if "max" not in str(one)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["first", "later_layer"])
def test_autocast(case, dtype, device):
    """Results have PyG's dtypes, and are about as near to the float32 ones as PyG's."""
    given = case.arguments(device, dtype)
    if "fill_value=mul" in str(case) or "aggr=min" in str(case):
        pytest.skip("rounding ties the values, or PyG's product loses them")

    def run(enabled=True, given=given):
        torch.manual_seed(1)
        with torch.autocast(device.type, torch.bfloat16, enabled):
            return results(case.build(device, torch.float32), given)

    widened = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda one: one.float() if one.is_floating_point() else one, given
    )
    exact, theirs = run(False, widened), run()
    with patch_pyg():
        ours = run()
    assert [one.dtype for one in ours] == [one.dtype for one in theirs]
    for got, usual, want in zip(ours, theirs, exact, strict=True):
        error, usual_error = ((one.float() - want).norm() for one in (got, usual))
        assert error <= 3 * usual_error + 0.03 * want.float().norm() + 0.03


@each_plain_layer
@pytest.mark.parametrize("form", ["int32", "transposed", "no_edges", "EdgeIndex", "row", "col"])
def test_forms_of_edge_index(case, form, monkeypatch, device):
    monkeypatch.setattr("scatterops.compat._pyg_layers.graphs.MANY_EDGES", 0)
    if case.name == "GraphConv":  # PyG's own product of a sorted EdgeIndex takes float32 ones
        case = Layer("GraphConv", "weight")
    given, build = case.arguments(device), partial(case.build, device)
    ends = given["edge_index"]
    if form == "int32":  # which PyG itself does not take in every layer
        layer = build()
        wanted = results(layer, given)
        with patch_pyg():
            return assert_close(results(layer, given | {"edge_index": ends.int()}), wanted)
    if form == "no_edges":
        given = {name: one if name == "x" else one[:0] for name, one in given.items()}
        ends = ends[:, :0]
    elif form == "transposed":
        ends = ends.t().contiguous().t()
    else:
        ends = pyg.EdgeIndex(ends, sparse_size=(SOURCES, SOURCES))
        ends = ends if form == "EdgeIndex" else ends.sort_by(form)[0]
    assert_as_without_patch(build, given | {"edge_index": ends})


@pytest.mark.parametrize("order", ["row", "col"])
def test_a_sorted_edge_index_under_the_reversed_flow(order, monkeypatch, device):
    monkeypatch.setattr("scatterops.compat._pyg_layers.graphs.MANY_EDGES", 0)
    case = Layer("LGConv", "weight", {"flow": "target_to_source"})
    given = case.arguments(device)
    given["edge_index"] = pyg.EdgeIndex(given["edge_index"], sparse_size=(SOURCES,) * 2).sort_by(
        order
    )[0]
    assert_as_without_patch(partial(case.build, device), given)


@pytest.mark.parametrize("case", [one for one in LAYERS if one.name == "GINEConv"], ids=str)
def test_gine_as_on_a_large_graph(case, monkeypatch, device):
    """There the bias of the edges' linear layer is added by node, so its product has none."""
    module, product = "scatterops.compat._pyg_layers.aggregating", Mock(wraps=linear)
    monkeypatch.setattr(f"{module}._GINE_FEW_EDGES", 0)
    monkeypatch.setattr(f"{module}.linear", product)
    assert_as_without_patch(partial(case.build, device), case.arguments(device))
    assert product.called == ("edge_dim" in case.options)


def test_an_edge_index_states_the_number_of_targets(device):
    case = Layer("SAGEConv", "no_targets")
    given = case.arguments(device)
    given["edge_index"] = pyg.EdgeIndex(given["edge_index"], sparse_size=(SOURCES, TARGETS))
    assert_as_without_patch(partial(case.build, device), given)


@pytest.mark.parametrize(
    "case",
    [
        *[one for one in PLAIN if not one.given],
        Layer("GCNConv", "", {"improved": True}),
        Layer("GCNConv", "", {"cached": True}),
        Layer("GCNConv", "weight", {"normalize": False}),
        Layer("SAGEConv", "pair"),
        Layer("GATConv", "pair"),
    ],
    ids=str,
)
@pytest.mark.parametrize("many_edges", [0, 1000])
def test_a_csr_matrix(case, many_edges, monkeypatch, device):
    monkeypatch.setattr("scatterops.compat._pyg_layers.graphs.MANY_EDGES", many_edges)
    given = case.arguments(device)
    size = TARGETS if "pair" in case.given else SOURCES, SOURCES
    values = torch.rand(EDGES, dtype=torch.float64, device=device)
    matrix = torch.sparse_coo_tensor(given["edge_index"].flip(0), values, size)
    given["edge_index"] = matrix.coalesce().to_sparse_csr()
    assert_as_without_patch(partial(case.build, device), given)


def test_a_repeated_loop_gives_its_last_weight():
    """On a GPU, PyG lets any of them win."""
    case = Layer("GCNConv", "weight")
    given = case.arguments("cpu")
    given["edge_index"][:, -2:] = 4
    assert_as_without_patch(partial(case.build, "cpu"), given)


@pytest.mark.parametrize("name", ["GCNConv", "APPNP", "SGConv"])
def test_a_cached_graph_outlasts_other_edges_and_the_patch(name, device):
    case = Layer(name, "", {"cached": True})
    layer, given = case.build(device), case.arguments(device)
    other, wanted = random_edges(device), copy.deepcopy(layer)(**given)
    with patch_pyg():
        assert_close([layer(**given), layer(given["x"], other)], [wanted] * 2)
    assert_close(layer(given["x"], other), wanted)


@pytest.mark.parametrize(
    "case",
    [
        *[Layer(name, "", {"in_channels": -1}) for name in ("GCNConv", "SAGEConv", "GraphConv")],
        *[Layer(name, "attr", {"in_channels": -1, "edge_dim": 3}) for name in ATTENDING],
        *[Layer(name, "pair", {"in_channels": (-1, -1)}) for name in ATTENDING],
    ],
    ids=str,
)
def test_lazy_sizes(case, device):
    assert_as_without_patch(partial(case.build, device), case.arguments(device))


def test_returned_weights_are_in_the_order_of_the_returned_edges(device):
    layer, x = pyg.nn.GATConv(1, 1).to(device), torch.ones(2, 1, device=device)
    ends = torch.tensor([[1, 0, 0], [0, 0, 1]], device=device)
    with patch_pyg():
        _, (returned, weights) = layer(x, ends, return_attention_weights=True)
    assert returned.tolist() == [[1, 0, 0, 1], [0, 1, 0, 1]]
    assert weights.flatten().tolist() == [0.5] * 4


@pytest.mark.parametrize("name", [*ATTENDING, "APPNP"])
def test_dropout_keeps_the_mean_and_stops_in_evaluation(name, device):
    """The graph is many copies of a small one, each of which draws its own mask."""
    case, copies = Layer(name, "", {"dropout": 0.3, **({"K": 1} if name == "APPNP" else {})}), 2000
    layer, (x, ends) = case.build(device), case.arguments(device).values()
    wanted = layer.eval()(x, ends)
    many = torch.cat([ends + SOURCES * at for at in range(copies)], 1)
    with patch_pyg():
        assert_close(layer(x, ends), wanted)
        drawn = layer.train()(x.repeat(copies, 1), many).unflatten(0, (copies, SOURCES))
    assert drawn.std(0).mean() > 0.05
    assert ((drawn.mean(0) - wanted).abs() <= 5 * drawn.std(0) / copies**0.5 + 1e-9).all()


@pytest.mark.parametrize("name", ATTENDING[:2])
def test_returned_weights_are_those_after_dropout(name, device):
    case = Layer(name, "returns", {"dropout": 0.5, "bias": False})
    layer, given = case.build(device), case.arguments(device)
    with patch_pyg():
        out, ((src, dst), weights) = layer(**given)
    values = (layer.lin if name == "GATConv" else layer.lin_l)(given["x"]).view(SOURCES, 2, 4)
    wanted = torch.zeros_like(values).index_add(0, dst, values[src] * weights[..., None])
    assert 0.3 < (weights == 0).double().mean() < 0.7
    assert_close(out, wanted.flatten(1))


@pytest.mark.parametrize("name", ATTENDING)
def test_the_gradient_of_the_returned_weights(name, device):
    case = Layer(name, "attr returns", WITH_ATTR)
    layer, given = case.build(device), case.arguments(device)

    def gradient():
        out, (_, weights) = layer(**given)
        return torch.autograd.grad(out.sin().sum(), weights)

    wanted = gradient()
    with patch_pyg():
        assert_close(gradient(), wanted)


@pytest.mark.parametrize(
    "case",
    [
        *PLAIN,
        *[Layer("GCNConv", "weight", {"cached": cached}) for cached in (False, True)],
        Layer("APPNP", "", {"cached": True}),
        *[
            Layer(name, given, WITH_ATTR)
            for name in ATTENDING
            for given in ("attr", "attr returns")
        ],
    ],
    ids=str,
)
def test_edges_with_an_end_of_minus_one_are_skipped(case, device):
    layer, padded = case.build(device), case.arguments(device)
    padded["edge_index"][:, -3:] = torch.tensor([[-1, 3, -1], [3, -1, -1]])
    clean = padded | {name: padded[name][:-3] for name in {"edge_weight", "edge_attr"} & {*padded}}
    clean["edge_index"] = padded["edge_index"][:, :-3]
    wanted = flat(copy.deepcopy(layer)(**clean))[0]
    with patch_pyg():
        assert_close(flat(layer(**padded))[0], wanted)


@each_plain_layer
def test_second_derivatives(case, device):
    layer, given = case.build(device), case.arguments(device)
    leaves = [one for one in (*given.values(), *layer.parameters()) if one.requires_grad]

    def of_forces():
        forces = torch.autograd.grad(layer(**given).sin().sum(), leaves, create_graph=True)
        loss = sum(one.square().sum() for one in forces)
        return torch.autograd.grad(loss, leaves, materialize_grads=True)

    wanted = of_forces()
    with patch_pyg():
        assert_close(of_forces(), wanted)


@each_plain_layer
def test_copies_and_pickles_hold_nothing_of_ours(case, device):
    layer, given = case.build(device), case.arguments(device)
    wanted, before = layer(**given), set(vars(layer))
    with patch_pyg():
        layer(**given)
        stored = pickle.dumps(layer)
        for twin in (copy.deepcopy(layer), pickle.loads(stored)):
            assert_close(twin(**given), wanted)
            assert fusion_report(twin, **given) == {"": "fused"}
    assert b"scatterops" not in stored
    assert set(vars(layer)) == before


def test_to_hetero(device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first = pyg.nn.SAGEConv((-1, -1), 4)
            self.second = pyg.nn.GATConv((-1, -1), 3, add_self_loops=False)

        def forward(self, x, edge_index):
            return self.second(self.first(x, edge_index).relu(), edge_index)

    x = {"a": torch.randn(SOURCES, 5), "b": torch.randn(TARGETS, 2)}
    x, ends = {name: one.to(device) for name, one in x.items()}, random_edges(device, TARGETS)
    edges = {("a", "to", "b"): ends, ("b", "to", "a"): ends.flip(0)}
    edges["a", "to", "a"] = random_edges(device)

    def build():
        torch.manual_seed(1)
        return pyg.nn.to_hetero(Model(), (list(x), list(edges))).to(device)

    wanted = build()(x, edges)
    with patch_pyg():
        assert_close(build()(x, edges), wanted)
        assert list(fusion_report(build(), x, edges).values()) == ["fused"] * 6


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv"])
@pytest.mark.parametrize("edge", [(SOURCES, 0), (0, -2), (SOURCES, SOURCES)], ids=str)
def test_a_bad_id_raises(name, edge, device):
    case = Layer(name, "weight" if name == "GCNConv" else "")
    given = case.arguments(device)
    given["edge_index"][:, 7] = torch.tensor(edge)
    with patch_pyg(), pytest.raises(IndexError):  # noqa: PT012
        case.build(device)(**given)
        check()


@each_plain_layer
def test_nothing_is_read_from_the_gpu(case, cuda):
    case = Layer(case.name, "weight") if case.name == "GCNConv" else case
    case = Layer(case.name, "attr", WITH_ATTR) if case.name in ATTENDING else case
    layer, given = case.build(cuda), case.arguments(cuda)
    wanted = results(layer, given)
    with patch_pyg():
        torch.cuda.set_sync_debug_mode("error")
        try:
            got = results(layer, given)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_close(got, wanted)


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", *ATTENDING])
def test_no_messages_are_stored(name, cuda):
    length, options = 1 << 20, {"edge_dim": EDGE_WIDTH} if name == "GATConv" else {}
    layer = new_layer(name, in_channels=128, out_channels=128, **options).to(cuda)
    given = {
        "x": torch.randn(SOURCES, 128, device=cuda),
        "edge_index": random_edges(cuda, 9, length),
    }
    given |= {"edge_attr": torch.randn(length, EDGE_WIDTH, device=cuda)} if options else {}
    with patch_pyg():
        results(layer, given)  # cuBLAS takes its workspace
        assert extra_bytes(partial(results, layer, given)) < length * 128


def test_a_patched_gat_learns_as_well_on_tolokers(data, cuda):
    file = np.load(data / "graphs" / "tolokers.npz")
    x, labels, ends, train, test = (
        torch.from_numpy(file[name]).to(cuda)
        for name in ("features", "labels", "edge_index", "train_mask", "test_mask")
    )
    x, labels, ends = x.float(), labels.long(), ends.long()

    def accuracy_and_loss():
        torch.manual_seed(0)
        model = pyg.nn.GAT(x.shape[1], 64, 2, 2, heads=4, residual=True).to(cuda)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(200):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x, ends)[train], labels[train]).backward()
            optimizer.step()
        scores = model(x, ends)[test]
        loss = torch.nn.functional.cross_entropy(scores, labels[test])
        return (scores.argmax(1) == labels[test]).double().mean().item(), loss.item()

    wanted = accuracy_and_loss()
    with patch_pyg():
        got = accuracy_and_loss()
    print(f"accuracy and loss: {got} with the patch, {wanted} without")
    assert got == pytest.approx(wanted, abs=0.01)
    share = labels[test].double().mean().item()
    assert got[1] < -0.9 * (share * np.log(share) + (1 - share) * np.log(1 - share))
