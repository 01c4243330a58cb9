"""The torch_cluster drop-in, against its rules written out as loops."""

import math
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import scatterops
from scatterops import reference
from scatterops.compat import torch_cluster
from searches import Scene
from shipping import needs_torchscript


def scripted(function):
    program = torch.jit.script(function)
    assert "scatterops::" not in str(program.inlined_graph)
    return program


@pytest.fixture(params=["eager", "portable", pytest.param("scripted", marks=needs_torchscript)])
def form(request):
    """Gives a function of the drop-in by its name."""
    wrap = {"eager": lambda one: one, "portable": scatterops.portable(), "scripted": scripted}
    return lambda name: wrap[request.param](getattr(torch_cluster, name))


def scene(device, dims=3):
    """x, y, batch_x and batch_y."""
    given = Scene("", (40, 0, 25), 0, dims, queries=(6, 2, 9)).arguments(device, torch.float64)
    return given["points"], given["queries"], given["batch"], given["query_batch"]


def by_loops(x, y, batch_x, batch_y, choose):
    """`choose` takes the distances to a query's cloud, by row, and gives the rows to keep."""
    x, y, batch_x, batch_y = (one.tolist() for one in (x, y, batch_x, batch_y))
    return [
        [row, column]
        for row, (query, cloud) in enumerate(zip(y, batch_y, strict=True))
        for column in choose(
            {at: math.dist(x[at], query) for at in range(len(x)) if batch_x[at] == cloud}
        )
    ]


def first_within(radius, cap):
    return lambda distances: [at for at, one in distances.items() if one < radius][:cap]


def nearest_of(k):
    return lambda distances: sorted(distances, key=distances.get)[:k]


@pytest.mark.parametrize("dims", [3, 5])
@pytest.mark.parametrize("cap", [4, 35])
def test_radius_keeps_the_lowest_rows(form, cap, dims, device):
    x, y, batch_x, batch_y = given = scene(device, dims)
    edges = form("radius")(x, y, 9.0, batch_x, batch_y, cap)
    assert edges.t().tolist() == by_loops(*given, first_within(9, cap))


def test_the_lowest_rows_of_a_large_cloud(device):
    x = torch.rand(7000, 3, device=device).double()
    rank = (is_near := torch.cdist(x[:200], x) < 0.2).cumsum(1)
    assert_close(torch_cluster.radius(x, x[:200], 0.2), (is_near & (rank <= 32)).nonzero().t())


@pytest.mark.parametrize("loop", [False, True])
def test_graphs(form, loop, device):
    x, _, batch, _ = scene(device)
    for name, size, choose in (
        ("radius_graph", 6.0, first_within(6, 4 - loop)),
        ("knn_graph", 3, nearest_of(4 - loop)),
    ):
        graph = partial(form(name), x, size, batch, loop)
        graph = partial(graph, 3) if name == "radius_graph" else graph
        wanted = [pair for pair in by_loops(x, x, batch, batch, choose) if loop or len({*pair}) > 1]
        assert graph("target_to_source").t().tolist() == wanted
        assert graph().flip(0).t().tolist() == wanted


def test_knn_and_nearest(form, device):
    x, y, batch_x, batch_y = given = scene(device)
    assert form("knn")(x, y, 30, batch_x, batch_y).t().tolist() == by_loops(*given, nearest_of(30))
    pairs = by_loops(y, x, batch_y, batch_x, nearest_of(1))
    assert form("nearest")(*given).tolist() == [column for _, column in pairs]
    angles = torch.cosine_similarity(y[:, None], x, 2)
    assert_close(form("knn")(x, y, 3, cosine=True)[1], angles.topk(3).indices.flatten())
    assert form("nearest")(batch_x[-1:] * 4, batch_x.new_tensor([1, 9, 6])).tolist() == [1]
    assert form("knn")(x[:, 0], y[:0, 0], 3).shape == (2, 0)


def test_fps(form, device):
    x, _, batch, _ = scene(device)
    table, fps = reference.farthest_points(x, 12, batch=batch), form("fps")
    wanted = torch.cat([table[0], table[2, :8]])  # 0.3 of 40, and of 25 rounded up
    assert_close(fps(x, batch, 0.3, False), wanted)
    assert_close(fps(x, None, 0.3, False, None, [0, 40, 65]), wanted)
    ratios, offsets = x.new_tensor([0.3, 1, 0.3]), batch.new_tensor([0, 40, 40, 65])
    assert_close(fps(x, None, ratios, False, None, offsets), wanted)
    assert_close(fps(x, batch, x.new_full((5,), 0.3), False, 5), wanted)
    assert_close(fps(x, None, None, False), reference.farthest_points(x, 33)[0])

    starts = torch.stack([fps(x, batch, 0.01) for _ in range(20)])
    assert batch[starts].unique(dim=0).tolist() == [[0, 2]]
    assert len(starts.unique()) > 10


def test_grid_cluster(form, device):
    pos = torch.tensor([[1.0, 1], [4.5, 1], [1, 7.5], [9, 8]], device=device)
    size, grid_cluster = pos.new_tensor([3, 4]), form("grid_cluster")
    assert grid_cluster(pos, size).tolist() == [0, 1, 3, 5]
    assert grid_cluster(pos, size, pos[0] - 2, pos[0] * 20).tolist() == [0, 1, 16, 19]


@needs_torchscript
def test_a_trace_follows_the_sizes(device):
    def model(x):
        return torch_cluster.radius_graph(x[torch_cluster.fps(x, random_start=False)], 0.4)

    other = torch.rand(50, 3, device=device)
    assert_close(torch.jit.trace(model, other[:9])(other), model(other))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: torch_cluster.radius_graph(x, -1.0), ValueError, "radius_graph: r is -1"),
        (lambda x: torch_cluster.radius_graph(x, 1, max_num_neighbors=-1), ValueError, "is -1"),
        (lambda x: torch_cluster.knn(x, x, 1, x[2].long()), ValueError, "both batch_x and batch_y"),
        (lambda x: torch_cluster.knn_graph(x, 1, flow="up"), ValueError, "flow is 'up'"),
        (lambda x: torch_cluster.knn_graph(x, 1, x[1].long()), IndexError, "must be sorted"),
        (lambda x: torch_cluster.fps(x, x[1].long()), IndexError, "must be sorted"),
        (lambda x: torch_cluster.fps(x, ratio=1.5), ValueError, "ratio needs to be from 0 to 1"),
        (lambda x: torch_cluster.nearest(x, x[:0]), ValueError, "no nearest point"),
        (torch_cluster.random_walk, NotImplementedError, "random_walk: scatterops does not have"),
    ],
)
def test_refusals(call, error, message, device):
    with pytest.raises(error, match=message):
        call(torch.eye(3, device=device))


def test_the_random_walk_of_older_pyg_says_what_to_install():
    program = """
import importlib.util, torch, scatterops.compat
if importlib.util.find_spec("torch_cluster") is None:
    scatterops.compat.install()
    torch.ops.torch_cluster.random_walk()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    if result.returncode == 0:
        pytest.skip("the real torch_cluster is installed")
    assert "NotImplementedError: random_walk: scatterops does not have" in result.stderr


def test_install_keeps_the_other_functions_of_a_real_package(tmp_path):
    (tmp_path / "torch_cluster.py").write_text(
        "knn = graclus_cluster = neighbor_sampler = random_walk = 'theirs'"
    )
    script = """
import scatterops.compat
scatterops.compat.install()
scatterops.compat.install()
from torch_cluster import knn, random_walk
from torch_cluster.radius import radius_graph
print(knn.__module__.split(".")[0], radius_graph.__name__, random_walk)
"""
    (tmp_path / "train.py").write_text(script)
    output = subprocess.check_output([sys.executable, tmp_path / "train.py"], text=True)
    assert output.split() == ["scatterops", "radius_graph", "theirs"]
