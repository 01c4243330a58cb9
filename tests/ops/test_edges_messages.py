"""`gather_scatter` with weights and biases for each feature, and `edge_dot`."""

import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import scatterops
from benchmarks.rows import extra_bytes
from cases import FLOATS, assert_same, layouts
from graphs import ORDINARY, TINY, Graph, each_graph, each_real_graph, real_edges, with_gradients
from scatterops import Edges, edge_dot, gather_scatter, reference
from scatterops._debug.check import compared_with_reference

each_reduction = pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
each_activation = pytest.mark.parametrize("activation", [None, "relu"])
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
HALF, BFLOAT, FLOAT, DOUBLE = torch.half, torch.bfloat16, torch.float, torch.double
# With rows of 56 to 64 bytes, its tensors by edge exceed SO_CACHE_BYTES of tuning.h by a third.
MANY_EDGES = Graph("", 600_001, 30_000, 20_000, left_out=True)


def message_inputs(edges, row, dtype=FLOAT, **by_edge):
    """Small integers, whose sums are exact. `by_edge` has the row shapes of weight and bias."""
    length = len(edges.dst.index)
    shapes = {"x": (edges.size[0], *row)} | {
        name: (length, *own) for name, own in by_edge.items() if own is not None
    }
    return {
        name: torch.randint(-3, 4, shape).to(edges.device, dtype) for name, shape in shapes.items()
    }


def assert_agrees(tensors, edges, operation="gather_scatter", **options):
    got, want = (
        with_gradients(getattr(ops, operation), tensors, edges=edges, **options)
        for ops in (scatterops, reference)
    )
    if options.get("reduce") != "mean":
        return assert_same(got, want)
    for ours, exact in zip(got, want, strict=True):
        assert_close(ours, exact, rtol=2 * torch.finfo(ours.dtype).eps, atol=1e-5)


def test_by_hand(device):
    """The second edge's message is negative in one column, and the last edge is left out."""
    edges = Edges(*torch.tensor([[0, 1, 1, -1], [0, 0, 1, 1]], device=device), 2)
    tensors = {
        "x": torch.tensor([[1.0, 2], [10, 20]], device=device),
        "weight": torch.tensor([[1, 2], [3, -1], [1, 1], [math.nan] * 2], device=device),
        "bias": torch.tensor([5, 6, 7, math.nan], device=device),
    }
    results = with_gradients(gather_scatter, tensors, edges=edges, activation="relu")
    assert [one.tolist() for one in results] == [
        [[42, 9], [17, 27]],
        [[-2, -2], [-6, 1]],
        [[-2, -2], [-20, 0], [0, 20], [0, 0]],
        [-3, -2, 1, 0],
    ]


@each_graph
@each_reduction
@each_activation
@each_dtype
def test_every_graph(graph, reduce, activation, dtype, device):
    edges = graph.edges(device)
    for weight, bias in (((12,), (12,)), ((12,), None), (None, (12,))):
        tensors = message_inputs(edges, (12,), dtype, weight=weight, bias=bias)
        assert_agrees(tensors, edges, reduce=reduce, activation=activation)


@pytest.mark.parametrize(
    ("row", "dtype", "reduce"),
    [((16,), FLOAT, "mean"), ((3, 5), FLOAT, "sum"), ((2, 16), HALF, "sum"), ((7,), DOUBLE, "sum")],
    ids=str,
)
def test_narrow_rows_of_many_edges(row, dtype, reduce, device):
    """The GPU writes their gradients in a pass of its own."""
    edges = MANY_EDGES.edges(device)
    for weight, bias, activation in ((row, row, "relu"), (row, None, None), ((), row, None)):
        tensors = message_inputs(edges, row, dtype, weight=weight, bias=bias)
        assert_agrees(tensors, edges, reduce=reduce, activation=activation)


def test_narrow_float32_weights_of_many_edges_under_an_expanded_gradient(device):
    edges = MANY_EDGES.edges(device)
    x, weight = message_inputs(edges, (16,), weight=(16,)).values()
    leaves = x.to(BFLOAT).requires_grad_(), weight.requires_grad_()
    got, want = (
        torch.autograd.grad(ops.gather_scatter(leaves[0], edges, weight=weight).sum(), leaves)
        for ops in (scatterops, reference)
    )
    assert_same(got, want)


@each_reduction
@pytest.mark.parametrize("row", [(3, 8), (2, 5), (2, 301), (1, 1), (2, 0)], ids=str)
def test_every_broadcast(reduce, row, device):
    edges, (heads, width) = ORDINARY.edges(device), row
    shapes = [None, (), (1,), (heads,), (heads, 1), (1, width), row]
    for at, weight in enumerate(shapes):
        for bias, activation in ((None, None), (shapes[at - 3], "relu"), (shapes[at - 1], None)):
            tensors = message_inputs(edges, row, weight=weight, bias=bias)
            assert_agrees(tensors, edges, reduce=reduce, activation=activation)


@pytest.mark.parametrize("reduce", ["sum", "max"])
@pytest.mark.parametrize(
    ("row", "weight", "bias"),
    [
        ((), (), ()),
        ((2, 3, 4), (2, 3), None),
        ((2, 3, 4), (2, 3), (1, 1, 4)),
        ((2, 3, 4), (1, 3), None),
        ((2, 3, 4), (2, 1, 4), (1, 3, 4)),
        ((3, 3), (1, 3), None),
    ],
    ids=str,
)
def test_other_numbers_of_dimensions(reduce, row, weight, bias, device):
    edges = ORDINARY.edges(device)
    assert_agrees(message_inputs(edges, row, weight=weight, bias=bias), edges, reduce=reduce)


@each_real_graph
def test_real_graphs(name, data, device):
    edges = real_edges(data, name, device)
    assert_agrees(message_inputs(edges, (4,), weight=(4,), bias=(4,)), edges, activation="relu")


@pytest.mark.parametrize(
    "by_edge", [{}, {"weight": ()}, {"weight": (160,)}, {"bias": (160,)}], ids=str
)
@each_activation
def test_rows_that_are_read_in_slabs(by_edge, activation, cuda):
    edges = Graph("", 200_000, 45_000, 46_000, hubs=True, left_out=True).edges(cuda)
    assert_agrees(message_inputs(edges, (160,), **by_edge), edges, activation=activation)


@pytest.mark.parametrize("row", [(16,), (3, 8)], ids=str)
def test_a_mask_that_is_kept_in_the_cache(row, cuda):
    edges = Graph("", 1 << 20, 3000, 4000, left_out=True).edges(cuda)
    assert_agrees(message_inputs(edges, row, bias=row), edges, activation="relu")


@pytest.mark.parametrize("shape", [(), (8,)], ids=["by_edge", "by_feature"])
@pytest.mark.parametrize(
    ("x", "weight", "bias", "result"),
    [
        (FLOAT, BFLOAT, None, FLOAT),
        (FLOAT, DOUBLE, None, DOUBLE),
        (DOUBLE, HALF, None, DOUBLE),
        (HALF, FLOAT, None, HALF),
        (HALF, BFLOAT, None, FLOAT),
        (FLOAT, None, HALF, FLOAT),
        (BFLOAT, None, FLOAT, FLOAT),
        (BFLOAT, FLOAT, BFLOAT, BFLOAT),
        (FLOAT, HALF, BFLOAT, FLOAT),
    ],
    ids=str,
)
def test_mixed_types(shape, x, weight, bias, result, device):
    edges, dtypes = ORDINARY.edges(device), {"x": x, "weight": weight, "bias": bias}
    tensors = message_inputs(edges, (8,), weight=shape, bias=shape)
    tensors = {name: tensors[name].to(dtype) for name, dtype in dtypes.items() if dtype}
    assert gather_scatter(**tensors, edges=edges).dtype == result
    assert_agrees(tensors, edges)


@each_dtype
def test_layouts_change_no_bit(dtype, device):
    edges = ORDINARY.edges(device)
    tensors = message_inputs(edges, (2, 8), dtype, weight=(2, 8), bias=(1, 8))
    tensors = {name: torch.randn_like(tensor) for name, tensor in tensors.items()}
    function = partial(with_gradients, gather_scatter, edges=edges, activation="relu")
    want = function(tensors)
    for name, tensor in tensors.items():
        for view in layouts(tensor):
            assert_same(function(tensors | {name: view}), want)


def test_only_some_gradients(device):
    edges = ORDINARY.edges(device)
    tensors = message_inputs(edges, (2, 8), weight=(2, 8), bias=(2,))
    function = partial(gather_scatter, edges=edges, activation="relu")
    _, *grads = with_gradients(function, tensors)
    for (name, tensor), want in zip(tensors.items(), grads, strict=True):
        assert_same(with_gradients(partial(function, **tensors), {name: tensor})[1], want)


@each_reduction
def test_a_nan_passes_the_relu(reduce, device):
    edges, x = Edges(*torch.zeros(2, 3, device=device).long(), 1), torch.ones(1, 2, device=device)
    bias = torch.tensor([[0, -2], [math.nan, -3], [0, -4]], device=device)
    out = gather_scatter(x, edges, reduce, bias=bias, activation="relu")
    assert (out[0, 0].isnan().item(), out[0, 1].item()) == (True, 0)


@each_reduction
@each_activation
@pytest.mark.parametrize(
    ("weight", "bias"), [((2, 3), (2, 3)), ((1, 3), (2,)), (None, ())], ids=str
)
def test_second_derivatives(reduce, activation, weight, bias, device):
    edges = TINY.edges(device)
    tensors = message_inputs(edges, (2, 3), DOUBLE, weight=weight, bias=bias)

    def call(*inputs):
        return gather_scatter(
            **dict(zip(tensors, inputs, strict=True)),
            edges=edges,
            reduce=reduce,
            activation=activation,
        )

    inputs = [torch.randn_like(tensor).requires_grad_() for tensor in tensors.values()]
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, check_fwd_over_rev=True, fast_mode=True)


class RowsByEdge(TorchDispatchMode):
    """Lists the operators that make a float tensor with a row for each edge."""

    def __init__(self, length):
        super().__init__()
        self.length, self.makers = length, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        for one in results if isinstance(results, tuple) else (results,):
            if one is not None and one.is_floating_point() and one.shape[:1] == (self.length,):
                self.makers.add(function.name())
        return results


@each_activation
def test_training_on_forces_stays_fused(activation, device):
    edges = Graph("", 300, 20, 20).edges(device)
    tensors = message_inputs(edges, (8,), DOUBLE, weight=(8,), bias=(8,))

    def step(ops):
        x, weight, bias = (tensor.detach().requires_grad_() for tensor in tensors.values())
        energy = (
            ops.gather_scatter(x, edges, weight=weight, bias=bias, activation=activation)
            .sin()
            .sum()
        )
        forces = torch.autograd.grad(energy, (x, weight, bias), create_graph=True)
        return torch.autograd.grad(forces, (x, weight, bias), (x, weight, bias))

    with RowsByEdge(300) as mode:
        got = step(scatterops)
    assert_close(got, step(reference))
    # Autograd adds up the two gradients of the weight.
    assert mode.makers - {"aten::detach", "aten::add.Tensor"} == {
        "scatterops::reduce_messages_backward"
    }


@each_reduction
def test_the_checking_mode_accepts_it(reduce, device):
    edges, checked = ORDINARY.edges(device), compared_with_reference(gather_scatter.__wrapped__)
    for dtype in FLOATS:
        tensors = message_inputs(edges, (8,), dtype, weight=(8,), bias=(8,))
        arguments = {name: torch.randn_like(one) for name, one in tensors.items()}
        arguments |= {"edges": edges, "reduce": reduce, "activation": "relu"}
        assert_same(checked(**arguments), gather_scatter(**arguments))


def test_an_expanded_weight_is_not_copied(cuda):
    length = 1 << 18
    edges, x = Graph("", length, 200, 200).edges(cuda), torch.ones(200, 8, 16, device=cuda)
    weight = x.new_ones(length, 1, 16).expand(-1, 8, -1)
    assert extra_bytes(partial(gather_scatter, x, edges, weight=weight)) <= 32 * length


def test_a_relu_keeps_only_its_mask(cuda):
    length, width = 1 << 20, 64
    edges = Graph("", length, 2000, 2000).edges(cuda)
    tensors = message_inputs(edges, (width,), weight=(width,), bias=(width,))
    step = partial(with_gradients, gather_scatter, tensors, edges=edges, activation="relu")
    assert extra_bytes(step) <= length * (width // 4 + 8)


# ---- edge_dot ----


@each_graph
@each_dtype
@pytest.mark.parametrize("row", [(5,), (4, 16), (2, 3, 1), (2, 0)], ids=str)
def test_edge_dot(graph, dtype, row, device):
    edges = graph.edges(device)
    at_src, at_dst = (torch.randint(-3, 4, (nodes, *row)).to(device, dtype) for nodes in edges.size)
    assert_agrees({"at_src": at_src, "at_dst": at_dst}, edges, "edge_dot")


def test_edge_dot_by_hand_and_of_mixed_types(device):
    edges = Edges(*torch.tensor([[1, 0, -1], [0, 1, 1]], device=device), 2)
    x = torch.tensor([[1.0, 2], [10, 20]], device=device)
    dots = compared_with_reference(edge_dot.__wrapped__)(x.half(), x.flip(1), edges)
    assert (dots.tolist(), dots.dtype) == ([40, 40, 0], FLOAT)


def test_second_derivatives_of_edge_dot(device):
    edges = TINY.edges(device)
    inputs = [
        torch.randn(nodes, 2, 3, dtype=DOUBLE, device=device, requires_grad=True)
        for nodes in edges.size
    ]
    assert torch.autograd.gradcheck(partial(edge_dot, edges=edges), inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(
        partial(edge_dot, edges=edges), inputs, check_fwd_over_rev=True, fast_mode=True
    )


# Each takes x [6, 2, 3] and 40 edges among 6 nodes.
REFUSALS = [
    (lambda x, e: gather_scatter(x, e, bias=x), ValueError, r"bias .* each edge: \[40, 2, 3\]"),
    (lambda x, e: gather_scatter(x, e, bias=x.new_ones(40, 3)), ValueError, r"shape \[40, 3\]"),
    (
        lambda x, e: gather_scatter(x, e, bias=x.new_ones(40, 2, 3, 1)),
        ValueError,
        r"\[40, 2, 3, 1\]",
    ),
    (lambda x, e: gather_scatter(x, e, bias=x.sum()), ValueError, r"bias has shape \[\]"),
    (lambda x, e: gather_scatter(x, e, bias=1.0), TypeError, "bias is float"),
    (lambda x, e: gather_scatter(x, e, bias=e.src.index), TypeError, "bias is torch.int64"),
    (lambda x, e: gather_scatter(x, e, activation="gelu"), ValueError, "activation is 'gelu'"),
    (lambda x, e: gather_scatter(x.long(), e, activation="relu"), TypeError, "x is torch.int64"),
    (lambda x, e: gather_scatter(x.int(), e, weight=x.new_ones(40)), TypeError, "the dtype of x"),
    (lambda x, e: edge_dot(x[:, 0, 0], x[:, 0, 0], e), ValueError, "two dimensions or more"),
    (lambda x, e: edge_dot(x, x[:, :1], e), ValueError, r"at_dst .* \[6, 2, 3\]"),
    (lambda x, e: edge_dot(x, x.long(), e), TypeError, "at_dst is torch.int64"),
    (lambda x, e: edge_dot(x, x, e.src), TypeError, "edge_dot: edges is Groups"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_refusals(call, error, message, device):
    with pytest.raises(error, match=message):
        call(torch.ones(6, 2, 3, device=device), Graph("", 40, 6, 6).edges(device))
