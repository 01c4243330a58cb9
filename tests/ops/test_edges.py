"""`Edges` and `gather_scatter`, and the layers that are made of them."""

import io
import math
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric import nn as pyg

import scatterops
from benchmarks import networks
from benchmarks.rows import extra_bytes, memory_limit
from cases import CASES, FLOATS, NUMBERS, assert_same, layouts
from examples import layers
from scatterops import Edges, gather_scatter, reference

each_reduction = pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
ROW_CASES = [case for case in CASES if not case.outer]


def small(shape, dtype, device):
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def random_edges(length, sources, targets, device):
    ends = (torch.randint(-1, size, (length,), device=device) for size in (sources, targets))
    return Edges(*ends, (sources, targets))


def with_gradients(ops, x, edges, reduce, weight):
    inputs = [one.detach().requires_grad_() for one in (x, weight) if one is not None]
    out = ops.gather_scatter(inputs[0], edges, reduce, weight=None if weight is None else inputs[1])
    grad = (torch.arange(out.numel(), device=x.device) % 5 - 2).view(out.shape).to(out.dtype)
    return out, torch.autograd.grad(out, inputs, grad)


def test_by_hand(device):
    """With a self-loop, a repeated edge, an isolated node, and an edge that is left out."""
    ends = torch.tensor([[0, 1, 1, 2, -1], [0, 0, 0, 1, 2]], device=device)
    edges, x = Edges(*ends, 3), torch.tensor([1.0, 10, 100], device=device)
    assert (edges.size, edges.dst.index.tolist()) == ((3, 3), [0, 0, 0, 1, -1])
    ends.zero_()  # it is a snapshot
    weight = torch.tensor([1, 2, 3, 4, math.nan], device=device)
    assert gather_scatter(x, edges, "mean").tolist() == [7, 100, 0]
    out, grads = with_gradients(scatterops, x, edges, "sum", weight)
    assert out.tolist() == [51, 400, 0]
    assert [grad.tolist() for grad in grads] == [[-2, -10, -4], [-2, -20, -20, -100, 0]]


@pytest.mark.parametrize("case", ROW_CASES, ids=lambda case: case.name.replace(" ", "_"))
@each_reduction
def test_every_case(case, reduce, device):
    ends = torch.randint(-1, 37, (case.length,), device=device), case.ids(device).int()
    edges, want = Edges(*ends, (37, case.size)), reference.Edges(*ends, (37, case.size))
    for got, end in ((edges.src, want.src), (edges.dst, want.dst)):
        assert_same((got.index, got.order, got.offsets), (end.index, end.order, end.offsets))
    for dtype in NUMBERS:
        x = small((37, *case.inner), dtype, device)
        by_edge, by_head = (
            small((case.length, *heads), dtype, device) for heads in ((), case.inner[:1])
        )
        for weight in (None, by_edge, by_head):
            got = gather_scatter(x, edges, reduce, weight=weight)
            assert_same(got, reference.gather_scatter(x, want, reduce, weight=weight), reduce)
            if dtype == torch.float64:
                both = (
                    with_gradients(ops, x, edges, reduce, weight) for ops in (scatterops, reference)
                )
                assert_close(*both)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(4, 32), (3, 5), (2, 4), (1, 700), (2, 3, 8)], ids=str)
@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_heads_and_their_gradients(dtype, shape, reduce, device):
    edges, x = random_edges(3000, 90, 50, device), small((90, *shape), dtype, device)
    for weight_type in (dtype, torch.promote_types(dtype, torch.float32)):
        weight = small((3000, shape[0]), weight_type, device)
        assert_same(
            *(with_gradients(ops, x, edges, reduce, weight) for ops in (scatterops, reference))
        )


@each_reduction
def test_no_sources(reduce, device):
    x, weight = torch.ones(0, 4, device=device), torch.ones(3, device=device)
    out, (_, to_weight) = with_gradients(
        scatterops, x, random_edges(3, 0, 2, device), reduce, weight
    )
    assert (out.shape, out.any(), to_weight.tolist()) == ((2, 4), False, [0, 0, 0])


@each_reduction
def test_second_derivatives(reduce, device):
    edges = random_edges(12, 4, 3, device)
    inputs = [
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in ((4, 2, 3), (12, 2))
    ]

    def call(x, weight):
        return gather_scatter(x, edges, reduce, weight=weight)

    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, inputs, check_fwd_over_rev=True)


def test_layouts(device):
    edges = random_edges(500, 30, 20, device)
    x, weight = small((30, 2, 8), torch.float32, device), small((500, 2), torch.float32, device)
    want = with_gradients(reference, x, edges, "sum", weight)
    for view, weights in zip(layouts(x), [*layouts(weight), weight, weight], strict=True):
        assert_same(with_gradients(scatterops, view, edges, "sum", weights), want)
    ends = torch.stack([edges.src.index, edges.dst.index], 1)
    assert_same(gather_scatter(x, Edges(*ends.t(), edges.size), weight=weight), want[0])


def test_a_hub_keeps_its_bits_and_its_half_sum(device):
    ends = torch.arange(60_000, device=device) % 3, torch.zeros(60_000, device=device).long()
    edges, x = (
        Edges(*ends, (3, 1)),
        torch.tensor([1e8, 1, -1e8], device=device)[:, None].repeat(1, 64),
    )
    runs = [gather_scatter(x, edges) for _ in range(20)]
    assert all(torch.equal(run, runs[0]) for run in runs)
    assert gather_scatter(torch.ones_like(x).half(), edges).unique().tolist() == [60_000]


@pytest.mark.parametrize("end", [0, 1])
def test_a_bad_end(end, device):
    ends = torch.tensor([[0, 1, 1], [1, 0, 1]], device=device)
    ends[end, 1], name = 2, ("src_index", "dst_index")[end]
    with pytest.raises(IndexError, match=f"Edges: {name} holds 2 at position 1"):  # noqa: PT012
        edges = Edges(*ends, 2)
        scatterops.check()
    if device.type == "cuda":
        assert (edges.src.index.tolist(), edges.dst.index.tolist()) == ([0, -1, 1], [1, -1, 1])


def test_edges_move_and_are_stored(device):
    with torch.inference_mode():
        edges, file = random_edges(40, 6, 5, "cpu").to(device), io.BytesIO()
    torch.save(edges, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    x = torch.randn(6, 2, device=device)
    want = with_gradients(reference, x, edges, "sum", None)
    for copy in (edges, loaded, pickle.loads(pickle.dumps(edges))):
        assert_close(with_gradients(scatterops, x, copy, "sum", None), want)
    assert repr(loaded) == f"Edges(length=40, size=(6, 5), device='{x.device}')"


def test_a_damaged_state(device):
    state, edges = random_edges(400, 6, 5, device).__getstate__(), Edges.__new__(Edges)
    for change, message in [
        ({"format": 2}, "format is 2"),
        ({"dst_neighbours": None}, "damaged"),
        ({"dst_ids": state["dst_ids"][1:]}, "damaged"),
        *(({name: state[name].roll(1)}, "damaged") for name in state if name != "format"),
    ]:
        with pytest.raises(ValueError, match=message):
            edges.__setstate__(state | change)
    edges.__setstate__(state)
    for name in ("src_neighbours", "dst_neighbours"):  # damage after loading reads no stray memory
        state[name].mul_(2**20).add_(2**30)
    x, weight = torch.ones(6, 4, device=device), torch.ones(400, device=device)
    assert_same(
        with_gradients(scatterops, x, edges, "sum", weight)[0][:, 0], edges.dst.counts.float()
    )


def test_edges_go_into_a_graph(device):
    edges, x = random_edges(40, 6, 5, device), torch.randn(6, 2, device=device)
    compiled = torch.compile(gather_scatter, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same(compiled(x, edges, "min"), reference.gather_scatter(x, edges, "min"))

    def ones_by_node():
        return torch.ones(edges.size, device=edges.device)

    compiled = torch.compile(ones_by_node, backend="aot_eager", fullgraph=True)
    assert_same(compiled(), x.new_ones(6, 5))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("trained", [(0,), (1,), (0, 1)], ids=["x", "bias", "both"])
def test_a_matrix_with_a_bias_and_a_relu(dtype, reduce, trained, device):
    """Contiguous ones take the fast path, forward and backward, and the others do not."""
    edges = random_edges(500, 30, 20, device)
    x, grad, bias = (small((rows, 10), dtype, device) for rows in (*edges.size, 500))

    def run(ops, x, bias, grad):
        x, bias = given = x.detach(), bias.detach()
        leaves, options = [given[at].requires_grad_() for at in trained], {"activation": "relu"}
        out = checkpoint(
            ops.gather_scatter, x, edges, reduce, bias=bias, **options, use_reentrant=False
        )
        with FlopCounterMode(display=False) if grad is upstream[-1] else nullcontext():
            return out, *torch.autograd.grad(out, leaves, grad)

    upstream = [*layouts(grad), grad.clone()]
    want = run(reference, x, bias, grad)
    for given in (
        *[(view, bias, grad) for view in layouts(x)],
        *[(x, view, grad) for view in layouts(bias)],
        *[(x, bias, view) for view in upstream],
    ):
        assert_close(run(scatterops, *given), want)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_a_matrix_with_constant_weights(dtype, reduce, device):
    """A contiguous one takes the fast path, forward and backward, and the others do not."""
    edges, weight = random_edges(500, 30, 20, device), small((500,), torch.float32, device)
    x, grad = (small((nodes, 8), dtype, device) for nodes in edges.size)

    def run(ops, x, weight, grad):
        x = x.detach().requires_grad_()
        out = checkpoint(ops.gather_scatter, x, edges, reduce, weight=weight, use_reentrant=False)
        with FlopCounterMode(display=False) if grad is upstream[-1] else nullcontext():
            return out, *torch.autograd.grad(out, x, grad)

    upstream = [*layouts(grad), grad.clone()]
    want = run(reference, x, weight, grad)
    for given in (
        *[(view, weight, grad) for view in layouts(x)],
        *[(x, view, grad) for view in layouts(weight)],
        *[(x, weight, view) for view in upstream],
    ):
        assert_close(run(scatterops, *given), want)


def test_a_changed_weight_is_noticed_by_the_backward_pass(device):
    x, weight = torch.ones(6, 2, device=device, requires_grad=True), torch.ones(40, device=device)
    out = gather_scatter(x, random_edges(40, 6, 5, device), weight=weight)
    weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


# Each takes x [6, 2, 3] and 40 edges from 6 sources.
REFUSALS = [
    (lambda x, e: Edges(e.src.index, e.dst.index[1:], 6), ValueError, "that of src_index"),
    (lambda x, e: Edges(e.src.index, x[0, 0], 6), TypeError, "dst_index is torch.float32"),
    (lambda x, e: Edges(e.src.index, e.dst.index, (6,)), ValueError, "sources, targets"),
    (lambda x, e: Edges(e.src.index, e.dst.index, None), TypeError, "size is None"),
    (lambda x, e: Edges(e.src.index, e.dst.index, 2**31), ValueError, "size is 2147483648"),
    (lambda x, e: gather_scatter(x, e.dst), TypeError, "edges is Groups"),
    (lambda x, e: gather_scatter(x[1:], e), ValueError, "a row for each of 6 sources"),
    (lambda x, e: gather_scatter(x.flatten(1)[1:], e), ValueError, r"shape \[5, 6\]"),
    (lambda x, e: gather_scatter(x.flatten(1), e, weight=x.new_ones(41)), ValueError, r"\[41\]"),
    (lambda x, e: gather_scatter(x, x.long()), TypeError, r"pass Edges\(\*edge_index, n\)"),
    (lambda x, e: gather_scatter(x > 0, e), TypeError, "x is torch.bool"),
    (lambda x, e: gather_scatter(x.to("meta"), e), ValueError, "edges is on"),
    (lambda x, e: gather_scatter(x, e, "prod"), ValueError, "reduce is 'prod'"),
    (lambda x, e: gather_scatter(x, e, weight=x.new_ones(40, 3)), ValueError, "for each edge"),
    (lambda x, e: gather_scatter(x, e, weight=e.src.index), TypeError, "weight is torch.int64"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_refusals(call, error, message, device):
    with pytest.raises(error, match=message):
        call(torch.ones(6, 2, 3, device=device), random_edges(40, 6, 5, device))


@each_reduction
def test_no_tensor_of_the_edges_rows(reduce, cuda):
    length, x = 1 << 22, torch.randn(2000, 4, 16, device=cuda)
    edges, weight = random_edges(length, 2000, 2000, cuda), torch.randn(length, 4, device=cuda)
    limit = memory_limit(length, 2000, x)
    assert extra_bytes(partial(with_gradients, scatterops, x, edges, reduce, weight)) <= limit
    assert extra_bytes(partial(Edges, edges.src.index, edges.dst.index, 2000)) <= limit


@pytest.mark.parametrize("kind", networks.KINDS)
@pytest.mark.parametrize("length", [0, 300])
def test_layers_agree_with_pyg(kind, length, device):
    ends = torch.randint(25, (2, length), device=device)  # some nodes have no edge
    x, labels = torch.randn(30, 16, device=device).double(), torch.randint(8, (30,), device=device)
    ours, theirs = (one.double() for one in networks.both_networks(kind, device, 16))
    got = networks.step(ours, x, networks.KINDS[kind][2](ends, x), labels)
    want = networks.step(theirs, x, ends, labels)
    assert_close(networks.named(ours, got), networks.named(theirs, want))


def gine_layers(edge_dim):
    networks = (torch.nn.Sequential(torch.nn.Linear(6, 4), torch.nn.Tanh()) for _ in range(2))
    return layers.GINE(next(networks), 6, edge_dim), pyg.GINEConv(
        next(networks), 0.3, edge_dim=edge_dim
    )


LAYERS_WITH_EDGE_FEATURES = {
    "GATv2": lambda: (
        layers.GATv2(6, 4, 2, dropout=0.5, edge_dim=6),
        pyg.GATv2Conv(6, 4, 2, dropout=0.5, edge_dim=6, add_self_loops=False),
    ),
    "Transformer": lambda: (
        layers.Transformer(6, 4, 2, dropout=0.5, edge_dim=6),
        pyg.TransformerConv(6, 4, 2, dropout=0.5, edge_dim=6),
    ),
    "GINE": partial(gine_layers, None),
    "GINE_with_edge_dim": partial(gine_layers, 6),
}


@pytest.mark.parametrize("build", LAYERS_WITH_EDGE_FEATURES.values(), ids=LAYERS_WITH_EDGE_FEATURES)
def test_layers_with_edge_features_agree_with_pyg(build, device):
    ours, theirs = (layer.to(device).double().eval() for layer in build())
    ours.load_state_dict(theirs.state_dict())
    ends = torch.randint(25, (2, 300), device=device)
    inputs = {
        name: torch.randn(rows, 6, device=device).double().requires_grad_()
        for name, rows in (("x", 30), ("edge_attr", 300))
    }

    def results(layer, edges):
        out, leaves = (
            layer(inputs["x"], edges, inputs["edge_attr"]),
            inputs | dict(layer.named_parameters()),
        )
        return out, dict(
            zip(leaves, torch.autograd.grad(out.sin().sum(), list(leaves.values())), strict=True)
        )

    edges = Edges(*ends, 30)
    want = results(theirs, ends)
    assert_close(results(ours, edges), want)
    with torch.autocast(device.type, torch.bfloat16):
        out = ours.float()(inputs["x"].float(), edges, inputs["edge_attr"].float())
    assert_close(out.double(), want[0], rtol=0.05, atol=0.1)


def test_self_loops_get_the_features_that_pyg_gives_them(device):
    ours, theirs = (
        layer(6, 4, 2, edge_dim=3).to(device) for layer in (layers.GATv2, pyg.GATv2Conv)
    )
    ours.load_state_dict(theirs.state_dict())
    ends = torch.randint(25, (2, 300), device=device)
    x, edge_attr = torch.randn(30, 6, device=device), torch.randn(300, 3, device=device)
    edges = layers.with_self_loops(ends, 30)
    assert_close(
        ours(x, edges, layers.with_loop_features(edge_attr, edges)), theirs(x, ends, edge_attr)
    )


@pytest.mark.parametrize("stride", [1, 2])
def test_a_long_dot_product_does_not_drift(stride, device):
    x = torch.full((1, stride * 10**7), 0.1, device=device)[:, ::stride]
    weight, ends = (
        torch.ones(1, device=device, requires_grad=True),
        torch.zeros(1).long().to(device),
    )
    gather_scatter(x, Edges(ends, ends, 1), weight=weight).backward(torch.ones_like(x))
    assert weight.grad.item() == pytest.approx(x.double().sum().item(), rel=1e-5)
