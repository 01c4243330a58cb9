"""Tensors past 2^31 elements work in every family, and more than 2^31 - 1 entries are refused."""

import fcntl

import pytest
import torch

import scatterops
from bags import OPTIMIZERS
from clouds import LINE, along_x
from scatterops import (
    Edges,
    Groups,
    bincount,
    copy_many_,
    from_padded,
    gather,
    gather_elements,
    gather_nd,
    gather_scatter,
    group_rank,
    histogram,
    scatter,
    scatter_,
    scatter_max,
    scatter_nd,
    scatter_softmax,
    scatter_std,
    to_padded,
    voxelize,
)

ROWS = 2**24 + 1  # of 128, which pass 2^31 elements


@pytest.fixture
def _alone(cuda, tmp_path_factory):
    """Of the processes of a run, only one at a time holds tens of GiB."""
    with (tmp_path_factory.getbasetemp().parent / "large.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


def large(test):
    return pytest.mark.large(pytest.mark.usefixtures("_alone")(test))


@large
def test_a_table_past_2_to_the_31_elements(cuda):
    table = torch.zeros(ROWS, 128, dtype=torch.bfloat16, device=cuda, requires_grad=True)
    optimizer, ids = scatterops.optim.Adagrad([table], 2), torch.arange(ROWS, device=cuda)[:, None]
    out = scatterops.embedding_bag(table, ids, sparse_grad=True)
    out.backward(torch.ones(1, 1, dtype=out.dtype, device=cuda).expand_as(out))
    del out
    optimizer.step()
    assert optimizer.state[table]["sum"].aminmax() == (1, 1)
    assert scatterops.embedding_bag(table.detach(), ids).aminmax() == (-2, -2)


@large
def test_more_than_2_to_the_31_elements(cuda):
    src = torch.zeros(2**24 + 1, 128, device=cuda)
    src[-1] = 7
    values, arg = scatter_max(src, torch.zeros(len(src), dtype=torch.int64, device=cuda))
    assert (values.unique().tolist(), arg.unique().tolist()) == ([7], [2**24])
    backwards = torch.arange(2**24, -1, -1, device=cuda)
    assert gather(src, backwards)[[0, -1], -1].tolist() == [7, 0]
    assert scatter(src, Groups(backwards))[[0, -1], -1].tolist() == [7, 0]


@large
def test_ids_past_32_bits(cuda):
    table = torch.zeros(2**32 + 5, dtype=torch.float16, device=cuda)
    ids = torch.tensor([2**32 + 3, 3, -1, 2**32 + 3], device=cuda)
    src = torch.tensor([1, 2, 4, 8], dtype=torch.float16, device=cuda)
    assert gather(scatter_(table, src, ids), ids).tolist() == [9, 2, 0, 9]
    assert torch.equal(scatter(src, ids, 0, len(table)), table)


@large
def test_the_longest_index(cuda):
    length = 2**31 - 1
    groups = Groups.from_offsets(torch.tensor([0, 5, length], device=cuda))
    ones = torch.ones(1, dtype=torch.int64, device=cuda).expand(length)
    assert scatter(ones, groups).tolist() == [5, length - 5]
    spread = gather(torch.tensor([1, 2], dtype=torch.int8, device=cuda), groups)
    assert spread[[4, 5, -1]].tolist() == [1, 2, 2]


@large
def test_counts_past_32_bits(cuda):
    ones = torch.ones(2**32 + 5, dtype=torch.uint8, device=cuda)
    ones[-1] = 0
    for size in (2, 100_000):
        assert bincount(ones, size)[:2].tolist() == [1, 2**32 + 4]
    assert histogram(ones, 2)[0].tolist() == [1, 2**32 + 4]


@large
def test_data_past_32_bits(cuda):
    data = torch.zeros(2**16 + 1, 2**16, dtype=torch.uint8, device=cuda)
    tuples = torch.tensor([[-1, -1], [0, 3], [2**16, -1]], device=cuda)
    out = scatter_nd(data, tuples, torch.tensor([1, 2, 3], dtype=torch.uint8, device=cuda))
    assert (gather_nd(out, tuples).tolist(), out[-1, -1].item()) == ([3, 2, 3], 3)
    assert gather_elements(out, tuples[:1, :1].expand(2**16 + 1, 1), 1)[-2:].tolist() == [[0], [3]]


@large
def test_a_pair_past_32_bits(cuda):
    dst, src = (torch.full((2**32 + 7,), value, dtype=torch.uint8, device=cuda) for value in (0, 1))
    copy_many_([dst[3:]], [src[:-3]])
    assert (dst[:4].tolist(), dst[3:].min().item()) == ([0, 0, 0, 1], 1)


@large
def test_features_past_2_to_the_31_elements(cuda):
    points = along_x([0.5, 1.5, 2.5, 2.25], cuda).half()
    features = voxelize(points, LINE, 2**29, 3).features
    assert features[2, :3, 0].tolist() == [2.5, 2.25, 0]
    assert sum(part.count_nonzero() for part in features) == 12


@large
def test_rows_by_atomics(cuda):
    src = torch.zeros(2**27 + 1, 16, dtype=torch.float16, device=cuda)
    src[-1] = 7
    backwards = torch.arange(2**27, -1, -1, device=cuda)
    assert scatter(src, backwards, 0, len(src))[[0, -1], -1].tolist() == [7, 0]


@large
def test_the_longest_rank(cuda):
    ones = torch.ones(1, dtype=torch.int32, device=cuda).expand(2**31 - 1)
    assert group_rank(ones, 2)[[0, 2**30, -1]].tolist() == [0, 2**30, 2**31 - 2]


@large
def test_padding(cuda):
    src = torch.zeros(ROWS, 128, dtype=torch.int8, device=cuda)
    src[-1] = 7
    ids = torch.arange(ROWS, device=cuda) % 2
    padded, counts = to_padded(src, ids, 2, fill=1)
    assert (padded[:, -1, -1].tolist(), counts.tolist()) == ([7, 1], [2**23 + 1, 2**23])
    assert torch.equal(from_padded(padded, ids), src)


@large
def test_keys_and_points(cuda):
    keys = torch.zeros(ROWS, 128, dtype=torch.int32, device=cuda)
    keys[-1, -1] = 7
    assert Groups.from_keys(keys, 2, order="first").counts.tolist() == [ROWS - 1, 1]
    points = keys.half()
    points[-1, 0] = 2
    assert voxelize(points, LINE, 1, 3).features[:, 0, -1].tolist() == [0, 7]


@large
def test_messages(cuda):
    x = torch.zeros(ROWS, 128, dtype=torch.float16, device=cuda)
    x[-1] = 3
    ends = torch.tensor([[ROWS - 1, ROWS - 1, 0], [ROWS - 1, 0, 0]], device=cuda)
    weight = torch.tensor([1.0, 2, 4], device=cuda, requires_grad=True)
    out = gather_scatter(x.requires_grad_(), Edges(*ends, ROWS), weight=weight)
    of_x, of_weight = torch.autograd.grad(out, (x, weight), out)
    assert (out[[0, -1], -1].tolist(), of_x[[0, -1], -1].tolist()) == ([6, 3], [24, 15])
    assert of_weight.tolist() == [9 * 128, 18 * 128, 0]


def ending_in(value, device, *shape):
    """ROWS rows of float16 zeros, but for the last. They require a gradient."""
    rows = torch.zeros(ROWS, *shape, dtype=torch.float16, device=device)
    rows[-1] = value
    return rows.requires_grad_()


def ends_of(rows):
    """The last element of the first row, and of the last."""
    return rows[[0, -1]].flatten(1)[:, -1].tolist()


def edges_of_the_last_node(device):
    """It gets an edge from the first node, and one from itself."""
    return Edges(*torch.tensor([[0, ROWS - 1], [ROWS - 1, ROWS - 1]], device=device), ROWS)


def pairs_of_edges(device):
    """ROWS edges from one source. Target 1 gets the last two, and target 0 the rest."""
    dst = (torch.arange(ROWS, device=device) >= ROWS - 2).long()
    return Edges(torch.zeros_like(dst), dst, (1, 2))


@large
def test_messages_by_feature_of_many_nodes(cuda):
    x, edges = ending_in(3, cuda, 128), edges_of_the_last_node(cuda)
    weight = x.new_full((2, 128), 2).requires_grad_()
    out = gather_scatter(x, edges, weight=weight, bias=x.new_ones(2), activation="relu")
    of_x, of_weight = torch.autograd.grad(out, (x, weight), out)
    assert (ends_of(out), ends_of(of_x), ends_of(of_weight)) == ([0, 8], [16, 16], [0, 24])
    assert scatterops.edge_dot(x, out, edges).tolist() == [0, 128 * 3 * 8]


@large
@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_messages_by_feature_of_many_edges(reduce, cuda):
    bias = ending_in(3, cuda, 128)
    x = bias.new_full((1, 128), -1).requires_grad_()
    out = gather_scatter(x, pairs_of_edges(cuda), reduce, bias=bias, activation="relu")
    of_x, of_bias = torch.autograd.grad(out, (x, bias), out)
    assert (ends_of(out), ends_of(of_x), ends_of(of_bias)) == ([0, 2], [2, 2], [0, 2])


# Each gives all edges the same score.
EVEN_ATTENTION = {
    "gat": lambda x, zeros, edges: scatterops.gat_attention(x, *[zeros[..., 0]] * 2, edges),
    "gatv2": lambda x, zeros, edges: scatterops.gatv2_attention(x, zeros, zeros[0], edges),
    "dot": lambda x, zeros, edges: scatterops.dot_attention(zeros, x, x, edges),
}


@large
@pytest.mark.parametrize("attend", EVEN_ATTENTION.values(), ids=EVEN_ATTENTION)
def test_attention_of_many_nodes(attend, cuda):
    x = ending_in(4, cuda, 4, 32)
    out = attend(x, torch.zeros_like(x), edges_of_the_last_node(cuda))
    assert (ends_of(out), ends_of(*torch.autograd.grad(out, x, out))) == ([0, 2], [1, 1])


@large
def test_attention_of_many_edges(cuda):
    features = ending_in(4, cuda, 4, 32)
    zeros, edges = features.new_zeros(2, 4, 32), pairs_of_edges(cuda)
    out = scatterops.dot_attention(zeros, zeros[:1], zeros[:1], edges, edge_features=features)
    assert (ends_of(out), ends_of(*torch.autograd.grad(out, features, out))) == ([0, 2], [0, 1])


@large
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_the_dense_gradient_of_a_table(reduce, cuda):
    table, ids = ending_in(4, cuda, 128), torch.tensor([[0, ROWS - 1]], device=cuda)
    out = scatterops.embedding_bag(table, ids, reduce=reduce)
    wanted = {"mean": ([2, 2], [1, 1]), "max": ([4, 4], [0, 4])}[reduce]
    assert (ends_of(out), ends_of(*torch.autograd.grad(out, table, out))) == wanted


@large
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_step_on_the_last_row(make, cuda):
    table = ending_in(4, cuda, 128)
    gather(table, torch.tensor([ROWS - 1], device=cuda), sparse_grad=True).sum().backward()
    make([table], lr=1).step()
    assert ends_of(table) == pytest.approx([0, 3], abs=0.01)


@large
@pytest.mark.parametrize("dims", [3, 128])
def test_points_past_2_to_the_31_elements(dims, cuda):
    """All points but the first and the last are NaN, which no search visits."""
    points = ending_in(4, cuda, 128).detach()[:, :dims]
    points[1:-1] = torch.nan
    query = points[-1:] + 1
    assert scatterops.knn_search(points, 2, query).src.tolist() == [ROWS - 1, 0]
    assert scatterops.radius_search(points, 2 * dims**0.5, query).src.tolist() == [ROWS - 1]
    assert scatterops.farthest_points(points, 3).tolist() == [[0, ROWS - 1, -1]]


@large
@pytest.mark.parametrize("count", [33_000, 42_000])  # the second searches by leaves
def test_pairs_past_2_to_the_31_elements(count, cuda):
    """Each of two clumps is one cell away from the other, and so meets its image."""
    points = torch.rand(count, 3, device=cuda)
    points[count // 2 :, 2] += 100
    pairs = scatterops.radius_search(points, 2, cell=100 * torch.eye(3, device=cuda))
    last = slice(1 - count, None)
    assert len(pairs.src) == count * (count - 1)
    assert pairs.dst[last].unique().tolist() == [count - 1]
    assert pairs.src[last].sort().values.tolist() == list(range(count - 1))
    assert pairs.shifts[last, 2].tolist() == (pairs.src[last] < count // 2).int().tolist()


@large
def test_statistics(cuda):
    src = torch.zeros(ROWS, 128, dtype=torch.float16, device=cuda)
    src[-3:] = torch.tensor([[-100.0], [0], [100]])
    ids = (torch.arange(ROWS, device=cuda) >= ROWS - 3).long()
    assert scatter_softmax(src, ids, 0, 2)[-3:, -1].tolist() == [0, 0, 1]
    assert scatter_std(src, ids, 0, 2)[:, -1].tolist() == [0, 100]


# Each takes a vector of 2^31 short integers and as many floats, which a copy would not hold.
TOO_LONG = {
    "gather": lambda ids, x: gather(x[:1], ids),
    "scatter": lambda ids, x: scatter(x, ids),
    "scatter_": lambda ids, x: scatter_(x[:0], x, ids),
    "Groups": lambda ids, x: Groups(ids),
    "from_sorted": lambda ids, x: Groups.from_sorted(ids),
    "from_offsets": lambda ids, x: Groups.from_offsets(ids),
    "from_keys": lambda ids, x: Groups.from_keys(ids),
    "group_rank": lambda ids, x: group_rank(ids),
    "to_padded": lambda ids, x: to_padded(x, ids),
    "from_padded": lambda ids, x: from_padded(x[:1, None], ids),
    "voxelize": lambda ids, x: voxelize(x[:, None].expand(-1, 3), LINE, 1, 1),
    "frames": lambda ids, x: voxelize([x[: 2**30, None].expand(-1, 3)] * 2, LINE, 1, 1),
    "voxel_coords": lambda ids, x: scatterops.voxel_coords(x[:, None].expand(-1, 3), LINE),
    "points": lambda ids, x: scatterops.points_to_voxels(x[:, None].expand(-1, 3), ids[:, None]),
    "ravel_index": lambda ids, x: scatterops.ravel_index(ids[:, None], [1]),
    "gather_nd": lambda ids, x: gather_nd(x[:1], ids[:, None]),
    "scatter_nd": lambda ids, x: scatter_nd(x[:1], ids[:, None], x),
    "gather_elements": lambda ids, x: gather_elements(x[:1], ids),
    "scatter_elements": lambda ids, x: scatterops.scatter_elements(x[:1], ids, x),
    "histogram": lambda ids, x: histogram(x, weight=x),
    "bincount": lambda ids, x: bincount(ids, weight=x),
    "Edges": lambda ids, x: Edges(ids, ids, 1),
    "from_counts": lambda ids, x: Groups.from_counts(ids),
    "Edges.from_sorted": lambda ids, x: Edges.from_sorted(ids, ids, 1),
    "embedding_bag": lambda ids, x: scatterops.embedding_bag(x[:1, None], ids[None]),
    "radius_search": lambda ids, x: scatterops.radius_search(x[:, None], 1),
    "knn_search": lambda ids, x: scatterops.knn_search(x[:1, None], 1, x[:, None]),
    "farthest_points": lambda ids, x: scatterops.farthest_points(x[:, None], 1),
    "scatter_softmax": lambda ids, x: scatter_softmax(x, ids),
}


@pytest.mark.parametrize("call", TOO_LONG.values(), ids=TOO_LONG)
def test_too_long_is_refused_before_any_allocation(call, device):
    ids, x = (
        torch.zeros(1, dtype=dtype, device=device).expand(2**31)
        for dtype in (torch.int16, torch.float32)
    )
    activities = [torch.profiler.ProfilerActivity.CPU]
    with (
        torch.profiler.profile(activities=activities, profile_memory=True) as trace,
        pytest.raises(ValueError, match=r"2147483648.* the limit is 2147483647"),
    ):
        call(ids, x)
    assert not any(event.cpu_memory_usage or event.device_memory_usage for event in trace.events())
