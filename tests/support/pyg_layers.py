"""The table of PyG layers and options that `patch_pyg` fuses, for both devices."""

from dataclasses import dataclass, field

import pytest
import torch
from torch.testing import assert_close

import benchmarks  # noqa: F401 (lets PyG be imported without TorchScript)
from scatterops.compat import fusion_report, patch_pyg, unpatch_pyg

pyg = pytest.importorskip("torch_geometric")
SOURCES, TARGETS, EDGES, WIDTH, EDGE_WIDTH = 14, 11, 60, 6, 3


@pytest.fixture(autouse=True)
def unpatched():
    yield
    unpatch_pyg()


def random_edges(device, targets=SOURCES, length=EDGES):
    """It has repeated edges and self loops, and the last two nodes are isolated."""
    ends = torch.stack([torch.randint(nodes - 2, (length,)) for nodes in (SOURCES, targets)])
    ends[1] = ends[1].where(ends[0] != ends[1], (ends[1] + 1) % (targets - 2))
    ends[:, :5] = torch.tensor([[1, 0, 1, 4, 2], [2, 0, 2, 4, 1]])
    return ends.to(device)


def new_layer(name, **options):
    perceptron = torch.nn.Sequential(torch.nn.Linear(WIDTH, 5), torch.nn.Tanh())
    if name == "CFConv":
        filters = torch.nn.Linear(EDGE_WIDTH, 8)
        return pyg.nn.models.schnet.CFConv(WIDTH, 5, 8, filters, cutoff=2.0)
    defaults = {"in_channels": WIDTH, "out_channels": 4}
    if name in ("GINConv", "GINEConv"):
        defaults = {"nn": perceptron}
    elif name in ("LGConv", "APPNP"):
        defaults = {"K": 2, "alpha": 0.3} if name == "APPNP" else {}
    elif name in ATTENDING:
        defaults["heads"] = 2
    layer = getattr(pyg.nn, name)(**defaults | options)
    for parameter in layer.parameters():
        if not torch.nn.parameter.is_lazy(parameter):
            torch.nn.init.normal_(parameter, std=0.5)  # biases too
    return layer


@dataclass(frozen=True)
class Layer:
    name: str
    # Words for what the call is given: see `arguments`.
    given: str = ""
    options: dict = field(default_factory=dict)

    def __str__(self):
        words = [f"{key}={value}" for key, value in self.options.items()]
        return "-".join([self.name, *self.given.split(), *words]).replace(" ", "")

    def build(self, device, dtype=torch.float64):
        return new_layer(self.name, **self.options).to(device, dtype)

    def arguments(self, device, dtype=torch.float64, length=EDGES):
        def values(*shape):
            return (torch.rand(shape, dtype=dtype, device=device) + 0.1).requires_grad_()

        words = self.given.split()
        is_bipartite = "pair" in words or "no_targets" in words
        given = {
            "x": values(SOURCES, WIDTH),
            "edge_index": random_edges(device, TARGETS if is_bipartite else SOURCES, length),
        }
        if is_bipartite:
            given["x"] = given["x"], values(TARGETS, WIDTH) if "pair" in words else None
        if "square_pair" in words:
            given["x"] = given["x"], values(SOURCES, WIDTH)
        optional = {
            "size": ("size", (SOURCES, TARGETS)),
            "weight": ("edge_weight", values(length)),
            "attr": ("edge_attr", values(length, self.options.get("edge_dim", EDGE_WIDTH))),
            "flat_attr": ("edge_attr", values(length)),
            "wide_attr": ("edge_attr", (values(length, WIDTH) - 1.2).detach().requires_grad_()),
            "returns": ("return_attention_weights", True),
            "false": ("return_attention_weights", False),
        }
        return given | dict(optional[word] for word in words if word in optional)


ATTENDING = ("GATConv", "GATv2Conv", "TransformerConv")
REVERSED, WITH_ATTR = {"flow": "target_to_source"}, {"edge_dim": EDGE_WIDTH}
# Each layer once, as it is commonly used.
PLAIN = [
    *map(Layer, ("GCNConv", "SAGEConv", "GraphConv", "GINConv", "LGConv", "APPNP", "SGConv")),
    *map(Layer, ATTENDING),
    Layer("GINEConv", "attr", WITH_ATTR),
    Layer("CFConv", "weight attr"),
]
LAYERS = [
    *PLAIN,
    *[Layer(one.name, one.given, one.options | REVERSED) for one in PLAIN[:-1]],
    *[
        Layer(name, given, options)
        for name in ("GCNConv", "APPNP", "SGConv")
        for given in ("", "weight")
        for options in ({"add_self_loops": False}, {"cached": True}, {"aggr": "mean"}, REVERSED)
        if given or options is not REVERSED
    ],
    *[
        Layer("GCNConv", given, options)
        for given in ("", "weight")
        for options in (
            {"improved": True},
            {"normalize": False},
            {"bias": False},
            {"out_channels": 9},
            {"out_channels": 9, "aggr": "mean", "bias": False},
            {"out_channels": 9, "aggr": "max", "add_self_loops": False, "normalize": bool(given)},
        )
    ],
    Layer("LGConv", "weight"),
    Layer("LGConv", "weight", {"normalize": False}),
    Layer("APPNP", "", {"normalize": False}),
    Layer("SGConv", "weight", {"K": 3}),
    *[
        Layer(name, given)
        for name in ("SAGEConv", "GraphConv", "GINConv", "GATConv")
        for given in ("pair", "pair size", "no_targets", "no_targets size")
    ],
    *[Layer("SAGEConv", "", {"aggr": reduce}) for reduce in ("sum", "max", "min")],
    Layer("SAGEConv", "pair", {"project": True, "normalize": True, "bias": False}),
    Layer("SAGEConv", "", {"root_weight": False}),
    Layer("SAGEConv", "square_pair", REVERSED),
    *[Layer("GraphConv", "pair weight", {"aggr": reduce}) for reduce in ("add", "mean", "max")],
    *[Layer("GINConv", "", {"eps": 0.2, "train_eps": trains}) for trains in (False, True)],
    Layer("GINConv", "", {"eps": 0.2, "aggr": "mean"}),
    Layer("GINEConv", "wide_attr", {"eps": 0.2, "train_eps": True}),
    Layer("GINEConv", "pair wide_attr", {"aggr": "mean"}),
    Layer("GINEConv", "no_targets size attr", WITH_ATTR),
    *[
        Layer(name, given, options)
        for name in ATTENDING
        for given, options in (
            ("", {"concat": False}),
            ("", {"heads": 1, "concat": False, "bias": False}),
            ("false", {}),
            ("returns", {}),
            ("pair", {"in_channels": (WIDTH, WIDTH)}),
            ("", {"in_channels": (WIDTH, WIDTH)}),
            ("square_pair", REVERSED),
            ("attr", WITH_ATTR),
            ("attr", WITH_ATTR | REVERSED),
            ("pair attr returns", WITH_ATTR),
        )
    ],
    *[
        Layer(name, given, options)
        for name in ATTENDING[:2]
        for given, options in (
            ("pair", {"residual": True, "negative_slope": 0.5}),
            ("attr returns", WITH_ATTR | {"add_self_loops": False}),
            ("flat_attr", {"edge_dim": 1}),
            ("", WITH_ATTR),
            ("pair attr", WITH_ATTR),
            *[("attr", WITH_ATTR | {"fill_value": fill}) for fill in (0.5, "add", "max", "mul")],
            ("attr", WITH_ATTR | {"fill_value": torch.arange(3.0)}),
        )
    ],
    Layer("GATConv", "attr"),
    Layer("GATv2Conv", "", {"share_weights": True}),
    Layer("GATv2Conv", "pair", {"share_weights": True}),
    Layer("TransformerConv", "", {"beta": True}),
    Layer("TransformerConv", "pair", {"beta": True, "concat": False}),
    Layer("TransformerConv", "", {"root_weight": False}),
]
# PyG generates a class's code for the options of its first layer, which must not be unusual ones.
for _case in PLAIN:
    _case.build("cpu")
each_layer = pytest.mark.parametrize("case", LAYERS, ids=str)
each_plain_layer = pytest.mark.parametrize("case", PLAIN, ids=str)


def flat(nested):
    if isinstance(nested, (tuple, list)):
        return [leaf for part in nested for leaf in flat(part)]
    return [nested] if isinstance(nested, torch.Tensor) else []


def results(model, given):
    """The outputs, and the gradients of the inputs and parameters. An unused one gives zeros."""
    outputs = flat(model(**given))
    leaves = [one for one in (*flat([*given.values()]), *model.parameters()) if one.requires_grad]
    loss = sum(one.sin().sum() for one in outputs if one.requires_grad)
    grads = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return [one.detach() for one in (*outputs, *grads)]


def assert_as_without_patch(build, given, verdict="fused", **tolerances):
    """`build` makes the layer. Each side has its own, as a call may change a layer."""

    def seeded():
        torch.manual_seed(1)
        return build()

    wanted = results(seeded(), given)
    with patch_pyg():
        assert_close(results(seeded(), given), wanted, **tolerances)
        assert verdict in fusion_report(seeded(), **given)[""]
