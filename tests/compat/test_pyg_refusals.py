"""What `patch_pyg` leaves to PyG's own code, and how `fusion_report` tells of it."""

import functools
import inspect
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from pyg_layers import (
    ATTENDING,
    PLAIN,
    SOURCES,
    WIDTH,
    WITH_ATTR,
    Layer,
    assert_as_without_patch,
    each_plain_layer,
    new_layer,
    pyg,
    unpatched,  # noqa: F401
)
from scatterops.compat import fusion_report, patch_pyg, unpatch_pyg

pytestmark = pytest.mark.filterwarnings("ignore:The usage of `scatter", "ignore:.*[Ss]parse")
SAGE, GCN, GAT = Layer("SAGEConv"), Layer("GCNConv"), Layer("GATConv")


class OwnMessage(pyg.nn.SAGEConv):
    def message(self, x_j):
        return x_j.square()


class OwnUpdate(pyg.nn.GCNConv):
    def update(self, inputs):
        return inputs.tanh()


class OwnAggregate(pyg.nn.GraphConv):
    def aggregate(self, inputs, index, dim_size):
        return super().aggregate(inputs * 2, index, None, dim_size)


class OwnPropagate(pyg.nn.SAGEConv):
    def propagate(self, edge_index, size=None, **given):
        return pyg.nn.MessagePassing.propagate(self, edge_index, size, **given) + 1


class OwnScores(pyg.nn.GATConv):
    def edge_update(self, alpha_j):
        return alpha_j.sigmoid()


class OwnForward(pyg.nn.GCNConv):
    def forward(self, x, edge_index):
        return super().forward(x, edge_index).tanh()


class OwnName(pyg.nn.GATConv): ...


@pytest.mark.parametrize(
    ("subclass", "verdict"),
    [
        (OwnMessage, "overrides message"),
        (OwnUpdate, "overrides update"),
        (OwnAggregate, "overrides aggregate"),
        (OwnPropagate, "overrides propagate"),
        (OwnScores, "overrides edge_update"),
        (OwnForward, "fused"),
        (OwnName, "fused"),
    ],
)
def test_subclasses(subclass, verdict, device):
    def build():
        return subclass(WIDTH, 4).to(device).double()

    assert_as_without_patch(build, SAGE.arguments(device), verdict)


def doubled(_, __, out):
    return 2 * out


def hooked(name):
    return lambda layer: getattr(layer, f"register_{name}_forward_hook")(doubled)


def reversing(layer):
    layer.register_propagate_forward_pre_hook(lambda _, given: (given[0].flip(0), *given[1:]))


CHANGES = [
    *[(SAGE, hooked(name), "hook") for name in ("propagate", "message", "aggregate")],
    (GAT, hooked("edge_update"), "hook"),
    (SAGE, reversing, "hook"),
    (
        SAGE,
        lambda layer: layer.aggr_module.register_forward_hook(doubled),
        "aggregation has a hook",
    ),
    (SAGE, lambda layer: setattr(layer, "message", lambda x_j: -x_j), "message has been replaced"),
    (GCN, lambda layer: setattr(layer, "decomposed_layers", 2), "decomposed_layers"),
    (Layer("SAGEConv", "", {"aggr": "std"}), id, "not a sum, mean"),
    (Layer("GATConv", "", {"aggr": "mean"}), id, "only with a sum"),
    # These stay fused.
    (GCN, lambda layer: layer.register_forward_hook(doubled), "fused"),
    (
        Layer("GCNConv", "", {"out_channels": 9}),
        lambda one: one.lin.register_forward_hook(doubled),
        "fused",
    ),
    (SAGE, lambda layer: layer.lin_r.register_forward_hook(doubled), "fused"),
    (SAGE, lambda layer: layer.lin_l.register_forward_hook(lambda *three: three[2].exp()), "fused"),
    (SAGE, lambda layer: torch.nn.utils.parametrizations.weight_norm(layer.lin_r), "fused"),
    (Layer("TransformerConv"), lambda one: one.lin_key.register_forward_hook(doubled), "fused"),
    *[
        (
            Layer(name, "attr", WITH_ATTR),
            lambda layer: layer.lin_edge.register_forward_hook(lambda *three: three[2].cumsum(0)),
            "fused",
        )
        for name in ATTENDING
    ],
]


@pytest.mark.parametrize(("case", "change", "verdict"), CHANGES)
def test_hooks_and_options(case, change, verdict, device):
    def build():
        layer = case.build(device)
        change(layer)
        return layer

    assert_as_without_patch(build, case.arguments(device), verdict)


@pytest.mark.parametrize("shape", [(2, -1), (1, -1)], ids=["by head", "one row"])
@pytest.mark.parametrize(
    ("name", "linear"),
    [("GATConv", "lin"), ("GATv2Conv", "lin_l"), ("TransformerConv", "lin_value")],
)
def test_a_hook_may_reshape_the_values_of_attention(name, linear, shape, device):
    def build():
        layer = getattr(pyg.nn, name)(5, 4, heads=2).to(device, torch.float64)
        getattr(layer, linear).register_forward_hook(lambda _, __, out: out.unflatten(1, shape))
        return layer

    x = torch.randn(20, 5, dtype=torch.float64, device=device)
    given = {"x": x.requires_grad_(), "edge_index": torch.randint(20, (2, 60), device=device)}
    assert_as_without_patch(build, given, "fused")


def test_a_hook_on_all_modules_sees_the_same_calls():
    layer, given, seen = SAGE.build("cpu"), SAGE.arguments("cpu"), []
    with torch.nn.modules.module.register_module_forward_hook(lambda one, *_: seen.append(one)):
        layer(**given)
        with patch_pyg():
            layer(**given)
    assert seen == [layer.aggr_module, layer.lin_l, layer.lin_r, layer] * 2


def as_coo(given):
    return pyg.utils.to_torch_coo_tensor(given["edge_index"], size=SOURCES).double()


@pytest.mark.parametrize(
    ("case", "name", "replacement", "verdict"),
    [
        (GCN, "x", lambda given: given["x"].expand(3, -1, -1), "not a dense matrix"),
        (GCN, "x", lambda given: given["x"].detach().to_sparse(), "not a dense matrix"),
        (GCN, "edge_index", as_coo, "not in CSR form"),
        (
            Layer("GraphConv", "weight"),
            "edge_weight",
            lambda given: given["edge_weight"][:, None],
            "not a vector",
        ),
        (
            Layer("TransformerConv"),
            "edge_attr",
            lambda given: given["x"].new_ones(given["edge_index"].shape[1], 2, 4),
            "edge_dim",
        ),
    ],
)
def test_inputs(case, name, replacement, verdict, device):
    given = case.arguments(device)
    given[name] = replacement(given)
    assert_as_without_patch(partial(case.build, device), given, verdict)


@pytest.mark.parametrize(
    ("case", "more", "message"),
    [
        (Layer("GCNConv", "pair"), {}, "does not support bipartite"),
        (Layer("SAGEConv", "pair"), {"size": (SOURCES, 3)}, "but expected size 3"),
        (Layer("GINEConv", "attr"), {}, "dimensionalities do not match"),
        (SAGE, {"edge_index": torch.zeros(3, 2).long()}, "size '2' in the first dimension"),
        (SAGE, {"edge_index": torch.zeros(2, 2)}, "integer type"),
    ],
)
def test_mistakes_get_the_errors_of_pyg(case, more, message):
    with patch_pyg(), pytest.raises(ValueError, match=message):
        case.build("cpu")(**case.arguments("cpu") | more)


def test_an_unknown_argument_gets_the_error_of_pyg():
    with patch_pyg(), pytest.raises(TypeError, match=r"SAGEConv\.forward.*edge_weight"):
        SAGE.build("cpu")(**SAGE.arguments("cpu"), edge_weight=None)


def test_the_report_needs_no_call_to_see_attention_without_a_sum():
    with patch_pyg():
        assert "only with a sum" in fusion_report(new_layer("GATConv", aggr="mean"))[""]


@pytest.mark.parametrize("model", ["GCN", "GAT"])
def test_an_explainer(model, device):
    model, (x, ends) = (
        getattr(pyg.nn, model)(WIDTH, 4, 2).to(device),
        GCN.arguments(device).values(),
    )
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    explainer = pyg.explain.Explainer(
        model.double(), pyg.explain.GNNExplainer(epochs=3), "model", config, None, "object"
    )

    def mask():
        torch.manual_seed(1)
        return explainer(x.detach(), ends, index=2).edge_mask

    wanted = mask()
    with patch_pyg():
        assert_close(mask(), wanted)
        assert set(fusion_report(model, x, ends).values()) == {"fused"}
        model.convs[0].explain = True
        assert "explainer" in fusion_report(model)["convs.0"]
    assert wanted.count_nonzero() > 0


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_layer_with_other_code_is_left_alone(when, monkeypatch):
    """A wrapper that takes the original's name and source is other code too."""
    original = pyg.nn.LGConv.message
    layer, given = new_layer("LGConv"), GCN.arguments("cpu")
    wanted = 2 * layer(**given)
    if when == "after":
        patch_pyg()
    changed = functools.wraps(original)(lambda *one, **other: 2 * original(*one, **other))
    monkeypatch.setattr(pyg.nn.LGConv, "message", changed)
    if when == "before":
        with pytest.warns(UserWarning, match="not fusing LGConv,"):
            patch_pyg()
    assert_close(layer(**given), wanted)
    assert ("knows" if when == "before" else "overrides message") in fusion_report(layer)[""]
    assert fusion_report(new_layer("GCNConv")) == {"": "fused"}


def test_the_report_names_every_layer():
    layers = {"a": new_layer("GCNConv"), "b": pyg.nn.SimpleConv(), "c": OwnForward(WIDTH, 4)}
    model = torch.nn.ModuleDict(layers).double()
    model.forward = model["c"].forward
    assert fusion_report(model)["a"] == "patch_pyg() is not in effect"
    with patch_pyg():
        without, given = fusion_report(model), fusion_report(model, **GCN.arguments("cpu"))
    assert (without["a"], without["b"], given["c"]) == (
        "fused",
        "SimpleConv has no fused form",
        "fused",
    )
    assert "pass inputs" in without["c"]
    assert "did not call" in given["a"]
    with pytest.raises(TypeError, match="model is dict, but needs to be a Module"):
        fusion_report(layers)


@each_plain_layer
def test_the_signature_stays(case):
    layer = case.build("cpu")
    wanted = inspect.signature(layer.forward)
    with patch_pyg():
        assert inspect.signature(layer.forward) == wanted


def test_unpatching_restores_every_class():
    classes = [*[type(case.build("cpu")) for case in PLAIN], torch.cuda.CUDAGraph]
    before = [dict(vars(one)) for one in classes]
    patch_pyg()
    patch_pyg(cache=False)
    assert all(dict(vars(one)) != own for one, own in zip(classes, before, strict=True))
    unpatch_pyg()
    assert [dict(vars(one)) for one in classes] == before
