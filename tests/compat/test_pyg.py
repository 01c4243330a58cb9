"""PyG's helpers under `patch_pyg`, and layers that only use those, against PyG without it."""

import sys
from functools import partial

import pytest
import torch

import benchmarks  # noqa: F401 (lets PyG be imported without TorchScript)
import scatterops
from scatterops.compat import patch_pyg, unpatch_pyg

pyg = pytest.importorskip("torch_geometric")
# Imported now, or the fused layers would keep the functions that `calls` puts in place.
pytest.importorskip("scatterops.compat._pyg_layers.patching")
NODES, EDGES = 30, 200

pytestmark = pytest.mark.filterwarnings("ignore:The usage of `scatter")


@pytest.fixture(autouse=True)
def _unpatched():
    yield
    unpatch_pyg()


@pytest.fixture
def calls(monkeypatch):
    """The names of our operations, as they are called."""
    made = []

    def noted(name, function, *arguments):
        made.append(name)
        return function(*arguments)

    for name in ("scatter", "gather", "scatter_softmax"):
        monkeypatch.setattr(scatterops, name, partial(noted, name, getattr(scatterops, name)))
    return made


def assert_unchanged(function, *inputs):
    def run():
        out = function()
        return out, inputs and torch.autograd.grad(out.sin().sum(), inputs)

    wanted = run()
    with patch_pyg():
        torch.testing.assert_close(run(), wanted)


def values(*shape, device):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


def sorted_ids(device):
    ids = torch.randint(NODES, (EDGES,), device=device).sort().values
    return ids, torch.searchsorted(ids, torch.arange(NODES + 3, device=device))


@pytest.mark.parametrize("reduce", ["sum", "add", "mean", "mul", "min", "max", "amin", "amax"])
def test_scatter(reduce, calls, device):
    src, ids = values(EDGES, EDGES, device=device), sorted_ids(device)[0]
    for index in (ids, pyg.Index(ids, dim_size=NODES, is_sorted=True)):
        for dim, size in ((0, None), (-2, NODES + 2), (1, NODES)):
            assert_unchanged(lambda: pyg.utils.scatter(src, index, dim, size, reduce), src)  # noqa: B023
    whole = torch.randint(-2, 3, (EDGES, 2), device=device)
    assert_unchanged(lambda: pyg.utils.scatter(whole, ids, reduce=reduce))
    assert calls == ["scatter"] * 7


def test_any_takes_one_entry(calls, device):
    ids = sorted_ids(device)[0]
    assert_unchanged(lambda: pyg.utils.scatter(ids * 2, ids, reduce="any"))
    assert calls == ["scatter"]


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_segment(reduce, calls, device):
    src, ptr = values(EDGES, 3, device=device), sorted_ids(device)[1]
    assert_unchanged(lambda: pyg.utils.segment(src, ptr, reduce), src)
    assert calls == ["scatter"]


def test_softmax(calls, device):
    src, (ids, ptr) = values(EDGES, EDGES, device=device), sorted_ids(device)
    for given in ({"index": ids}, {"index": ids, "num_nodes": 40, "dim": -1}, {"ptr": ptr}):
        assert_unchanged(lambda: pyg.utils.softmax(src, **given).mul_(2), src)  # noqa: B023
    assert calls == ["scatter_softmax"] * 3


def test_softmax_under_autocast(cuda):
    src, ids = torch.randn(EDGES, device=cuda).half(), sorted_ids(cuda)[0]
    with torch.autocast("cuda"):
        wanted = pyg.utils.softmax(src, ids)
        with patch_pyg():
            torch.testing.assert_close(pyg.utils.softmax(src, ids), wanted, atol=2e-3, rtol=0)


def test_what_we_do_not_serve_is_left_to_pyg(calls):
    ids = torch.tensor([0, 0, 1])
    assert_unchanged(lambda: pyg.utils.scatter(ids.bool(), ids))
    with patch_pyg():
        assert pyg.utils.scatter(ids.to("meta"), ids.to("meta"), dim_size=4).shape == (4,)
        with pytest.raises(ValueError, match="invalid `reduce`"):
            pyg.utils.scatter(ids, ids, reduce="median")
    assert calls == []


LAYERS = {
    "TAG": lambda: pyg.nn.TAGConv(8, 8),
    "AGNN": lambda: pyg.nn.AGNNConv(),
    "Edge": lambda: pyg.nn.EdgeConv(torch.nn.Linear(16, 8)),
    "several": lambda: pyg.nn.SAGEConv(8, 8, aggr=["max", "std", "softmax"]),
}


def layer_and_inputs(name, device):
    pairs = torch.randperm(NODES * NODES, device=device)[:EDGES]  # distinct, so no maximum is tied
    ends = torch.stack([pairs // NODES, pairs % NODES])
    return LAYERS[name]().to(device).double(), values(NODES, 8, device=device), ends


@pytest.mark.parametrize("name", LAYERS)
def test_unfused_layers_that_exist_already(name, calls, device):
    layer, x, ends = layer_and_inputs(name, device)
    by_target = pyg.EdgeIndex(ends, sparse_size=(NODES, NODES)).sort_by("col")[0]
    assert_unchanged(lambda: layer(x, ends), x, *layer.parameters())
    assert "scatter" in calls
    assert ("scatter_softmax" in calls) == (name in ("AGNN", "several"))
    assert_unchanged(lambda: layer(x, by_target), x)


@pytest.mark.parametrize(
    "layer", [pyg.nn.SimpleConv(), pyg.nn.LGConv(False)], ids=["unfused", "fused"]
)
def test_an_edge_from_minus_one_adds_nothing(layer, device):
    x, ends = torch.tensor([[1.0], [4.0]]), torch.tensor([[0, -1, 1], [1, 1, -1]])
    with patch_pyg():
        assert layer(x.to(device), ends.to(device)).tolist() == [[0], [1]]


@pytest.mark.parametrize("mode", ["script", "compile"])
def test_a_patched_model_still_compiles(mode):
    if mode == "script" and not hasattr(torch.jit, "save"):
        pytest.skip("needs TorchScript")
    layer, x, ends = layer_and_inputs("TAG", "cpu")
    wanted = layer(x, ends)
    with patch_pyg():
        compiler = partial(torch.compile, fullgraph=True, backend="aot_eager")
        compiled = (torch.jit.script if mode == "script" else compiler)(layer)
        torch.testing.assert_close(compiled(x, ends), wanted)


def holders(function):
    modules = [
        (name, vars(module)) for name, module in list(sys.modules.items()) if "geometric" in name
    ]
    return {name for name, names in modules if any(one is function for one in names.values())}


def test_every_holder_is_patched_and_restored():
    theirs = pyg.utils.scatter, pyg.utils.segment, pyg.utils.softmax
    lookup = pyg.nn.MessagePassing._index_select
    patch_pyg()
    with patch_pyg():
        pyg.nn.GENConv(2, 2)  # generates a module, which copies the patched names
    assert [holders(function) for function in theirs] == [set()] * 3
    ours = pyg.utils.scatter
    assert len(holders(ours)) > 40
    unpatch_pyg()
    assert not holders(ours)
    assert (pyg.utils.scatter, pyg.utils.segment, pyg.utils.softmax) == theirs
    assert pyg.nn.MessagePassing._index_select is lookup
