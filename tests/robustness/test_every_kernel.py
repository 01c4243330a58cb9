"""Small calls that between them reach every CUDA kernel. `make sanitize` runs these."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import scatterops
from attention_calls import SCORES, attention_inputs, gat_vector_inputs
from bags import OPTIMIZERS
from cases import Case
from clouds import GRID, Cloud
from graphs import Graph, with_gradients
from models import MODELS, everything, inputs, with_gradient
from scatterops import Edges, Groups


def modelled(model, device):
    src, ids, size = inputs("cpu", 1500, 200)
    return with_gradient(partial(model, scatterops), src.to(device), ids.to(device), size)


def rows(case, dtype, device):
    src = case.src(dtype, "cpu", "prod").to(device)
    return everything(src, case.ids(device), case.size)


def by_offsets(device):
    groups = Groups.from_offsets(torch.tensor([2, 2, 700, 2900], device=device), 3000)
    return scatterops.gather(torch.randn(3, 4).to(device), groups)


def heads(device):
    ids = Case("", 2000, 50, spread="hot").ids(device)
    x, edges = torch.randn(50, 2, 8).to(device), Edges(ids.flip(0), ids, 50)

    def attend(scores):
        return scatterops.gather_scatter(x, edges, weight=scatterops.scatter_softmax(scores, ids))

    return with_gradient(attend, torch.randn(2000, 2).to(device))


def attention(device):
    """Both forms of each pass, with hubs that span tiles. The general form returns weights."""
    edges = Graph("", 2500, 30, 40, hubs=True, left_out=True).edges(device)
    return [
        with_gradients(
            getattr(scatterops, score),
            attention_inputs(score, edges, *shape),
            edges=edges,
            return_weights=shape[1] > 128,
        )
        for score in SCORES
        for shape in ((3, 8), (1, 32), (1, 131))
    ]


def gat_vectors(device):
    edges = Graph("", 500, 70, 70).edges(device)
    return [
        with_gradients(scatterops.gat_attention, gat_vector_inputs(edges, *shape), edges=edges)
        for shape in ((3, 8), (2, 131))
    ]


def dropout(device):
    """The devices draw different masks, but both drop a fifth of the weights."""
    ids, ones = torch.arange(3000, device=device), torch.ones(3000, 3, 8, device=device).half()
    attend = partial(scatterops.dot_attention, ones, ones, edges=Edges(ids, ids, 3000), dropout=0.2)
    return [
        (one == 0).float().mean().round(decimals=1)
        for one in with_gradients(attend, {"value": ones})
    ]


def messages_by_feature(device):
    edges = Graph("", 2500, 30, 40, hubs=True, left_out=True).edges(device)
    return [
        with_gradients(
            partial(scatterops.gather_scatter, edges=edges, activation="relu"),
            {
                name: torch.randn(rows, width).to(device)
                for name, rows in (("x", 30), ("weight", 2500), ("bias", 2500))
            },
        )
        for width in (7, 32)
    ]


def many_narrow_messages(device):
    edges = Graph("", 450_000, 3000, 4000, left_out=True).edges(device)
    x, weight = torch.randn(3000, 15).to(device), torch.randn(450_000, 15).to(device)
    return with_gradients(scatterops.gather_scatter, {"x": x, "weight": weight}, edges=edges)


def long_rows(device):
    """The weight's gradient adds them up in blocks."""
    ids, x = torch.tensor([0, 1, 1], device=device), torch.randn(2, 9000).to(device)
    by_weight = partial(scatterops.gather_scatter, x, Edges(ids, ids.flip(0), 2))
    return with_gradient(lambda weight: by_weight(weight=weight), torch.randn(3).to(device))


def means(device):
    """Their gradients need the counts, which each path finds in its own way."""
    ids = Case("", 3000, 200, spread="masked").ids(device)
    return [
        with_gradient(
            partial(scatterops.scatter, dim_size=200, reduce="mean", deterministic=deterministic),
            torch.randn(3000, width).to(device),
            ids,
        )
        for width in (1, 3, 16)
        for deterministic in (False, True)
    ]


def many_means(device):
    """The gradient of many narrow rows divides the groups first."""
    ids, src = torch.randint(-1, 999, (1 << 20,)).to(device), torch.randn(1 << 20, 3).to(device)
    mean = partial(scatterops.scatter, dim_size=1000, reduce="mean")
    return [1000 * one for one in with_gradient(mean, src, ids)]


def many_sums(device):
    cases = [
        Case("", 20_000, 20_000, (32,)),
        Case("", 1100, 3000, (1024,)),
        Case("", 100, 20_000, (33,)),
        Case("", 2100, 21, (9,)),
    ]
    return [
        scatterops.scatter(case.src(dtype, "cpu").to(device), case.ids(device), 0, case.size)
        for case in cases
        for dtype in (torch.half, torch.float32)
    ]


def many_ranks(device):
    return scatterops.group_rank(torch.randint(50_000, ((3 << 20) + 1,)).to(device))


def buckets(device):
    """One bucket is crowded, and is cut into parts."""
    ids = torch.randint(-1, 70_000, ((3 << 19) + 1,))
    ids[::16] = 5
    ids, src = ids.to(device), torch.randint(9, (len(ids),)).float().to(device)
    means = scatterops.scatter(src[:900_000], ids[:900_000], 0, 70_000, "mean", deterministic=True)
    return means, scatterops.group_rank(ids, 70_000), Groups(ids, 70_000).order


def buckets_of_bins(device):
    x = torch.randn((8 << 20) + 1)
    x[:20_000] = 0
    ids = x.abs().mul(9000).int().to(device)
    return scatterops.histogram(x.to(device), 60_000, (-3, 3)), scatterops.bincount(ids, 99_000)


def long_axis(device):
    data, indices = torch.zeros(2000, 8).to(device), torch.randint(2000, (300, 8)).to(device)
    return [
        scatterops.scatter_elements(data, indices, indices.float(), 0, reduction)
        for reduction in ("none", "add", "max")
    ]


def crowded_voxels(device):
    points = Cloud("", 6000, 0, 0, spread="crowded").points(device)
    return tuple(scatterops.voxelize(points, GRID, 100, 500))


def many_bins(device):
    x = torch.randn(40_000).to(device)
    return scatterops.histogram(x, 64), scatterops.histogram(x, 100_000, (-1, 1))


def many_pairs(device):
    dsts, srcs = ([torch.randn(at * 50).to(device) for at in range(120)] for _ in "ds")
    scatterops.add_many_(dsts, srcs)
    return dsts


def searches(device):
    """Counts, lists and selections: in a tall tree, in a periodic cell, and among features."""
    points, cell = torch.rand(42_000, 3).to(device), torch.eye(3, device=device)
    features = torch.randint(4, (200, 40)).float().to(device)
    results = []
    for arguments, options in (
        ((points, 0.1, points[:50]), {}),
        ((points.double(), 0.1, points[:50]), {"cell": cell}),
        ((points, 0.01), {}),
        ((points.double(), 0.01), {"cell": cell}),
        ((features, 10), {"batch": torch.arange(200, device=device) // 150}),
    ):
        search = partial(scatterops.radius_search, *arguments, **options)
        results += [search(capacity=30_000).src.sort().values, search(max_neighbors=40)]
    return results


def samples(device):
    clouds = torch.rand(9000, 3), torch.rand(300, 2).double(), torch.rand(300, 5)
    return [scatterops.farthest_points(points.to(device), 20) for points in clouds]


def bags(device):
    """Short and long bags, with few offsets and with many, and their sparse gradients."""
    table = torch.randint(-9, 10, (300, 8)).float().to(device).requires_grad_()
    ids = torch.randint(-1, 300, (12_000,)).to(device)
    results = []
    for offsets in (torch.tensor([5, 5, 9, 11_000]), torch.arange(10_000)):
        for reduce in ("mean", "max"):
            out = scatterops.embedding_bag(table, ids, offsets.to(device), reduce, sparse_grad=True)
            results += [out.detach(), torch.autograd.grad(out.sum(), table)[0].to_dense()]
    half = table.detach().half()
    for reduce in ("sum", "assign"):
        scatterops.scatter_(half, table.detach()[:50], ids[:50], reduce=reduce)
    return [*results, half]


def optimizer_steps(device):
    """The results are rounded to hide the random last bit of a half type."""
    ids, results = torch.randint(90, (70,)).to(device), []
    for make in OPTIMIZERS.values():
        for dtype, width in ((torch.float32, 8), (torch.float32, 3), (torch.bfloat16, 136)):
            table = torch.zeros(90, width, dtype=dtype, device=device, requires_grad=True)
            torch.nn.functional.embedding(ids, table, sparse=True).sum().backward()
            make([table], lr=1).step()
            results.append(table.detach().round())
    return results


CALLS = {
    **{name: partial(modelled, model) for name, model in MODELS.items()},
    "long_index": partial(rows, Case("", 16_500, 300, (1,), spread="masked"), torch.float32),
    "long_runs": partial(rows, Case("", 2500, 2, (64,)), torch.float32),
    "half_rows": partial(rows, Case("", 700, 600, (16,), spread="hot"), torch.float16),
    **{
        call.__name__: call
        for call in (
            by_offsets,
            heads,
            attention,
            gat_vectors,
            dropout,
            messages_by_feature,
            many_narrow_messages,
            long_rows,
            means,
            many_means,
            many_sums,
            many_ranks,
            buckets,
            buckets_of_bins,
            long_axis,
            crowded_voxels,
            many_bins,
            many_pairs,
            searches,
            samples,
            bags,
            optimizer_steps,
        )
    },
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_agrees_with_the_cpu(call, cuda):
    wanted = call("cpu")
    torch.manual_seed(0)
    torch.testing.assert_close(call(cuda), wanted, check_device=False, rtol=1e-3, atol=1e-3)


def test_no_kernel_is_left_out(cuda):
    sources = "".join(path.read_text() for path in Path(__file__).parents[2].glob("csrc/cuda/*"))
    kernels = re.findall(
        r"__global__ void\s+(?:(?:SO_|__launch)\w+(?:\(.*?\))?\s+)?(\w+)\(", sources, re.S
    )
    assert len(kernels) == sources.count("__global__")
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for call in CALLS.values():
            call(cuda)
        torch.cuda.synchronize()
    launched = {re.match(r"(?:void )?(\w*)", event.name)[1] for event in trace.events()}
    assert set(kernels) - launched == set()
