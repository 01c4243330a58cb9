"""Under `patch_pyg`, an edge_index is grouped once, and a changed one is never served from that."""

import copy
import gc
import weakref

import pytest
import torch
from torch.autograd.graph import increment_version
from torch.testing import assert_close

from pyg_layers import SOURCES, WIDTH, pyg, random_edges, unpatched  # noqa: F401
from scatterops import Edges
from scatterops.compat import patch_pyg
from scatterops.compat._pyg_layers import cache, graphs

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@pytest.fixture
def groupings(monkeypatch):
    """A weak reference to each `Edges` that is made by sorting both ends."""
    made = []

    def noted(*arguments):
        edges = Edges(*arguments)
        made.append(weakref.ref(edges))
        return edges

    noted.from_sorted = Edges.from_sorted
    monkeypatch.setattr(graphs, "Edges", noted)
    return made


class Setting:
    """A model of three layers, two graphs, and the results of unpatched PyG for both."""

    def __init__(self, device, kind="GCN"):
        self.model = getattr(pyg.nn, kind)(WIDTH, 8, 3).to(device).double()
        self.x = torch.randn(SOURCES, WIDTH, device=device).double()
        self.first, self.second = random_edges(device), random_edges(device)
        self.of_first, self.of_second = self(self.first), self(self.second)

    def __call__(self, edge_index):
        return self.model(self.x, edge_index)


def test_one_grouping_serves_all_layers_and_steps(groupings, device):
    run, attending = Setting(device), Setting(device, "GAT")
    with patch_pyg():
        for _ in range(2):
            assert_close([run(run.first), run(run.second)], [run.of_first, run.of_second])
            attending(run.first)
    assert len(groupings) == 2


def test_other_sizes_loops_and_flows_have_their_own(device):
    ends, x = random_edges(device), torch.randn(SOURCES + 1, 2, device=device)
    layers = pyg.nn.LGConv(), pyg.nn.LGConv(flow="target_to_source"), pyg.nn.APPNP(1, 0.1)

    def run():
        return [layer(rows, ends) for layer in layers for rows in (x, x[:-1], x.double())]

    wanted = run()
    with patch_pyg():
        assert_close(run(), wanted)


WRITES = {
    "copy_": lambda ends, new: ends.copy_(new),
    "views": lambda ends, new: [ends[at].copy_(new[at]) for at in (0, 1)],
    "detach": lambda ends, new: ends.detach().copy_(new),
    "out": lambda ends, new: torch.add(new, 0, out=ends),
    "set_": lambda ends, new: ends.set_(new),
    "new_data": lambda ends, new: setattr(ends, "data", new),
    "announced": lambda ends, new: (ends.data.copy_(new), increment_version(ends)),
    "in_inference_mode": torch.inference_mode()(lambda ends, new: ends.copy_(new)),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write(write, device):
    run = Setting(device)
    with patch_pyg():
        run(run.first)
        write(run.first, run.second)
        assert_close(run(run.first), run.of_second)


def test_a_write_that_pytorch_does_not_count(device):
    """The CPU sees it. A GPU needs the switch."""
    run = Setting(device)
    with patch_pyg(cache=device.type == "cpu"):
        run(run.first)
        run.first.data.copy_(run.second)
        assert_close(run(run.first), run.of_second)


def test_the_cache_returns_after_a_block_without_it(groupings):
    run = Setting("cpu")
    with patch_pyg():
        with patch_pyg(cache=False):
            run(run.first)
        assert len(groupings) == 3
        run(run.first)
    assert len(groupings) == 4


@pytest.mark.parametrize("through", [lambda ends: ends, pyg.EdgeIndex.as_tensor])
def test_a_write_to_a_sorted_edge_index(through, groupings, monkeypatch, device):
    monkeypatch.setattr(graphs, "MANY_EDGES", 0)
    run = Setting(device, "GraphSAGE")
    ends = pyg.EdgeIndex(run.first, sparse_size=(SOURCES, SOURCES)).sort_by("col")[0]
    with patch_pyg():
        assert_close(run(ends), run.of_first)
        assert groupings == []
        through(ends).copy_(run.second)
        assert_close(run(ends), run.of_second)


def test_a_write_to_a_sparse_matrix(device):
    layer, x = pyg.nn.LGConv(), torch.randn(3, 2, device=device)
    matrix = torch.tensor([[1.0, 2, 0], [0, 0, 3], [4, 0, 0]], device=device).to_sparse_csr()
    changed = torch.tensor([[1.0, 0, 5], [0, 0, 3], [4, 0, 0]], device=device).to_sparse_csr()
    wanted = layer(x, changed)
    with patch_pyg():
        layer(x, matrix)
        matrix.col_indices()[1], matrix.values()[1] = 2, 5
        assert_close(layer(x, matrix), wanted)


def test_an_edge_index_made_in_inference_mode(device):
    run = Setting(device)
    with patch_pyg(), torch.inference_mode():
        ends = run.first.clone()
        assert_close([run(ends), run(ends.copy_(run.second))], [run.of_first, run.of_second])


def test_training_after_inference_mode(groupings, device):
    run = Setting(device)
    wanted = torch.autograd.grad(run.of_first.sum(), [*run.model.parameters()])
    with patch_pyg():
        with torch.inference_mode():
            run(run.first)
        assert_close(torch.autograd.grad(run(run.first).sum(), [*run.model.parameters()]), wanted)
    assert len(groupings) == 1


def test_nothing_is_kept_alive(groupings, device):
    run = Setting(device)
    with patch_pyg(), torch.no_grad():
        ends = run.first.clone()
        given = weakref.ref(ends)
        run(ends), run(run.second)
        del ends
        assert (given(), groupings[0]()) == (None, None)
        assert groupings[1]() is not None
    gc.collect()
    assert groupings[1]() is None


def test_only_so_many_graphs_are_kept(groupings, monkeypatch):
    monkeypatch.setattr(cache, "MOST_GRAPHS", 3)
    run = Setting("cpu")
    data_set = [copy.deepcopy(run.first) for _ in range(5)]
    with patch_pyg(), torch.no_grad():
        for ends in data_set:
            run(ends)
        assert [one() is None for one in groupings] == [True, True, False, False, False]


def test_another_stream_does_not_wait_for_the_first(cuda):
    run, other = Setting(cuda), torch.cuda.Stream()
    torch.cuda.synchronize()
    with patch_pyg():
        torch.cuda._sleep(200_000_000)
        run(run.first)  # whose grouping is not computed for a while
        with torch.cuda.stream(other):
            got = run(run.first)
    torch.cuda.synchronize()
    assert_close(got, run.of_first)


@pytest.mark.parametrize("kind", ["GCN", "GAT"])
def test_a_cuda_graph_groups_the_edges_of_each_replay(kind, groupings, cuda):
    run, stream = Setting(cuda, kind), torch.cuda.Stream()
    cuda_graphs, outs, ends = [torch.cuda.CUDAGraph() for _ in range(2)], [], run.first.clone()
    torch.cuda.synchronize()
    with patch_pyg(), torch.no_grad(), torch.cuda.stream(stream):
        run(ends)
        for cuda_graph in cuda_graphs:
            with torch.cuda.graph(cuda_graph, stream=stream):
                outs.append(run(ends))
        assert len(groupings) == 3
        assert_close(run(ends), run.of_first)  # nothing that was captured has run yet
        ends.copy_(run.second)
        cuda_graphs[1].replay()
        assert_close(outs[1], run.of_second)


def test_a_replay_that_writes_the_edges(cuda):
    run, cuda_graph = Setting(cuda), torch.cuda.CUDAGraph()
    with torch.cuda.graph(cuda_graph):
        run.first.copy_(run.second)
    with patch_pyg():
        assert_close(run(run.first), run.of_first)
        cuda_graph.replay()
        assert_close(run(run.first), run.of_second)
