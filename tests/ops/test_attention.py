"""`gat_attention`, `gatv2_attention` and `dot_attention`."""

import math
from functools import partial

import pytest
import torch
from torch.nn.functional import leaky_relu
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import scatterops
from attention_calls import attention_inputs, each_score, gat_vector_inputs
from benchmarks.rows import extra_bytes
from cases import FLOATS, assert_same, layouts
from graphs import ORDINARY, TINY, Graph, each_graph, each_real_graph, real_edges, with_gradients
from scatterops import Edges, dot_attention, gat_attention, gatv2_attention, reference
from scatterops._debug.check import compared_with_reference

each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
with_and_without_extras = pytest.mark.parametrize("extras", [False, True], ids=["plain", "extras"])


def seeded(function, *args, **kwargs):
    torch.manual_seed(1)
    return function(*args, **kwargs)


def assert_near(got, want):
    """Within a few roundings of each element, and many of float32 sums as large as the largest."""
    for ours, exact in zip(got, want, strict=True):
        largest = max(exact.abs().max().item(), 1) if exact.numel() else 1
        atol = largest * (1e-12 if ours.dtype == torch.float64 else 2e-5)
        assert_close(ours.double(), exact, rtol=torch.finfo(ours.dtype).eps, atol=atol)


def assert_agrees(score, tensors, edges, **options):
    """The results and all gradients, with the reference's in float64."""
    got = seeded(with_gradients, getattr(scatterops, score), tensors, edges=edges, **options)
    exact = {name: tensor.double() for name, tensor in tensors.items()}
    assert_near(
        got, seeded(with_gradients, getattr(reference, score), exact, edges=edges, **options)
    )
    assert {one.dtype for one in got} == {tensor.dtype for tensor in tensors.values()}


def extra_options(extras):
    return {"dropout": 0.3, "return_weights": True} if extras else {}


def into_two_targets(device):
    return Edges(*torch.tensor([[0, 1, 2, 3], [0, 0, 1, 1]], device=device), (4, 2))


def attend_by_scores(score, scores, values, edges, **options):
    """Each kind of attention, set up so that source i has scores[i] and values[i]."""
    scores, values = scores.view(-1, 1, 1), values.view(-1, 1, 1)
    ones = values.new_ones(edges.size[1], 1, 1)
    if score == "gat_attention":
        return gat_attention(
            values, scores[..., 0], 0 * ones[..., 0], edges, negative_slope=1, **options
        )
    if score == "dot_attention":
        return dot_attention(ones, scores, values, edges, **options)
    features = (scores - values)[edges.src.index]
    return gatv2_attention(
        values, 0 * ones, ones[0], edges, edge_features=features, negative_slope=1, **options
    )


@each_score
@each_graph
@with_and_without_extras
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_every_graph(score, graph, extras, dtype, device):
    edges = graph.edges(device)
    tensors = attention_inputs(score, edges, 3, 16, dtype, by_edge=extras)
    assert_agrees(score, tensors, edges, **extra_options(extras))


@each_score
@each_dtype
@pytest.mark.parametrize(
    "shape",
    [(1, 1), (11, 2), (9, 4), (2, 7), (4, 32), (2, 100), (1, 256), (2, 301), (2, 0), (0, 8)],
    ids=str,
)
def test_heads_and_widths(score, dtype, shape, device):
    edges = ORDINARY.edges(device)
    assert_agrees(score, attention_inputs(score, edges, *shape, dtype), edges, dropout=0.5)
    assert_agrees(
        score, attention_inputs(score, edges, *shape, dtype, True), edges, return_weights=True
    )


@each_score
@each_real_graph
def test_real_graphs(score, name, data, device):
    edges = real_edges(data, name, device)
    assert_agrees(score, attention_inputs(score, edges, 2, 4), edges)


@each_score
def test_a_hub_of_many_full_tiles(score, cuda):
    edges = Graph("", 1 << 22, 3000, 5000, hubs=True).edges(cuda)
    tensors = attention_inputs(score, edges, 2, 8)
    assert_agrees(score, tensors, edges)
    runs = [with_gradients(getattr(scatterops, score), tensors, edges=edges) for _ in range(5)]
    for run in runs[1:]:
        assert_same(run, runs[0])


@each_score
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_heads_that_are_read_in_slabs(score, dtype, cuda):
    edges = Graph("", 400_000, 100_000, 90_000, hubs=True, left_out=True).edges(cuda)
    assert_agrees(score, attention_inputs(score, edges, 3, 32, dtype), edges)


def dense_attention(score, is_edge, **inputs):
    """With a score for every pair of nodes: [targets, sources, heads]."""
    if score == "gat_attention":
        scores, value = (
            leaky_relu(inputs["dst_score"][:, None] + inputs["src_score"], 0.2),
            inputs["value"],
        )
    elif score == "gatv2_attention":
        value = inputs["at_src"]
        scores = (leaky_relu(inputs["at_dst"][:, None] + value, 0.2) * inputs["vector"]).sum(-1)
    else:
        value = inputs["value"]
        scores = torch.einsum("thd,shd->tsh", inputs["query"], inputs["key"]) / value.size(2) ** 0.5
    powers = scores.exp() * is_edge[..., None]
    return torch.einsum(
        "tsh,shd->thd", powers / powers.sum(1, keepdim=True).clamp(min=1e-100), value
    )


@each_score
def test_agrees_with_dense_attention(score, device):
    is_edge = torch.rand(30, 3000, device=device) < 0.01
    is_edge[3], is_edge[:, 5], is_edge[7], is_edge[:, 9] = True, True, False, False
    edges = Edges(*is_edge.T.nonzero().T, (3000, 30))
    tensors = attention_inputs(score, edges, 2, 8)
    exact = {name: tensor.double() for name, tensor in tensors.items()}
    got = with_gradients(getattr(scatterops, score), tensors, edges=edges)
    assert_near(got, with_gradients(partial(dense_attention, score, is_edge), exact))


@each_score
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_large_scores_do_not_overflow(score, dtype, device):
    scores, values = torch.tensor(
        [[900, 900, -900, -900], [2, 6, 1, 3]], dtype=dtype, device=device
    )
    assert attend_by_scores(score, scores, values, into_two_targets(device)).flatten().tolist() == [
        4,
        2,
    ]


@pytest.mark.parametrize("score", ["gat_attention", "dot_attention"])
def test_masks(score, device):
    """Target 0 has only -inf, and target 1 has only the least finite number."""
    edges = into_two_targets(device)
    tensors = attention_inputs(score, edges, 1, 4)
    bias = torch.tensor([[-math.inf]] * 2 + [[torch.finfo().min]] * 2, device=device)
    results = with_gradients(
        getattr(scatterops, score), tensors | {"bias": bias}, edges=edges, return_weights=True
    )
    (out, weights), grads = results[:2], dict(zip([*tensors, "bias"], results[2:], strict=True))
    assert weights.flatten().tolist() == [0, 0, 0.5, 0.5]
    assert not any(one[0].any() for one in (out, *grads.values()))
    assert grads["value"][2:].flatten().tolist() == [1, -1, -0.5, 0] * 2


@each_score
def test_a_nan_stays_in_its_target(score, device):
    scores, values = torch.tensor([[1, math.nan, 5, 5], [2, 6, 1, 3]], device=device)
    out = attend_by_scores(score, scores, values, into_two_targets(device)).flatten()
    assert (out[0].isnan().item(), out[1].item()) == (True, 2)


@each_score
def test_edges_that_are_left_out_are_not_read(score, device):
    edges = ORDINARY.edges(device)
    tensors = attention_inputs(score, edges, 2, 8, by_edge=True)
    for name in tensors.keys() & {"bias", "edge_features"}:
        tensors[name][edges.dst.index < 0] = math.nan
    assert_agrees(score, tensors, edges, return_weights=True)


@each_score
@each_dtype
def test_layouts_change_no_bit(score, dtype, device):
    edges = ORDINARY.edges(device)
    function = partial(with_gradients, getattr(scatterops, score), edges=edges)
    for by_edge in (False, True):
        tensors = attention_inputs(score, edges, 2, 16, dtype, by_edge)
        want = function(tensors)
        for name, tensor in tensors.items():
            for view in layouts(tensor):
                assert_same(function(tensors | {name: view}), want)


def test_one_projection_for_query_key_and_value(device):
    edges, fused = Graph("", 300, 20, 20).edges(device), torch.randn(20, 4, 24, device=device)

    def attend(ops, fused):
        out = ops.dot_attention(*fused.chunk(3, -1), edges)
        return out.relu_().sum()  # the result is changed in place, and its gradient is expanded

    assert_close(
        *(with_gradients(partial(attend, ops), {"fused": fused}) for ops in (scatterops, reference))
    )


@each_score
def test_only_some_gradients(score, device):
    edges = ORDINARY.edges(device)
    tensors = attention_inputs(score, edges, 2, 8, by_edge=True)
    function = partial(getattr(scatterops, score), edges=edges)
    _, *grads = with_gradients(function, tensors)
    for (name, tensor), want in zip(tensors.items(), grads, strict=True):
        assert_same(with_gradients(partial(function, **tensors), {name: tensor})[1], want)


@each_score
def test_mixed_types(score, device):
    edges = TINY.edges(device)
    for dtype, other in [
        (torch.half, torch.float),
        (torch.float, torch.bfloat16),
        (torch.float, torch.double),
    ]:
        tensors = attention_inputs(score, edges, 2, 8, dtype, by_edge=True)
        for name, tensor in tensors.items():
            mixed = tensors | {name: tensor.to(other)}
            got, want = (
                with_gradients(getattr(ops, score), mixed, edges=edges)
                for ops in (scatterops, reference)
            )
            if dtype == torch.half:  # float32 scores keep it, and float32 features do not
                assert got[0].dtype == (dtype if tensor.dim() == 2 else other)
            assert_close(got, want, rtol=1e-2, atol=1e-3)


@each_score
@with_and_without_extras
def test_second_derivatives(score, extras, device):
    edges = TINY.edges(device)
    tensors = attention_inputs(score, edges, 2, 2, torch.float64, extras)

    def call(*inputs):
        named = dict(zip(tensors, inputs, strict=True))
        return seeded(getattr(scatterops, score), **named, edges=edges, **extra_options(extras))

    inputs = [tensor.requires_grad_() for tensor in tensors.values()]
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, check_fwd_over_rev=True, fast_mode=True)

    def total(*inputs):  # under a transform, the backward pass is the unfused one
        results = call(*inputs)
        return sum(one.sin().sum() for one in (results if extras else [results]))

    unfused = torch.func.grad(total, tuple(range(len(inputs))))(*inputs)
    assert_close(unfused, torch.autograd.grad(total(*inputs), inputs))


@each_score
def test_the_checking_mode_accepts_it(score, device):
    edges = ORDINARY.edges(device)
    checked = compared_with_reference(getattr(scatterops, score).__wrapped__)
    for dtype in FLOATS:
        tensors = {
            name: 30 * one
            for name, one in attention_inputs(score, edges, 2, 8, dtype, True).items()
        }
        options = {"edges": edges, **extra_options(True)}
        assert_same(
            seeded(checked, **tensors, **options),
            seeded(getattr(scatterops, score), **tensors, **options),
        )


@each_score
def test_a_gradient_that_is_differentiated_again_is_the_same(score, device):
    edges = ORDINARY.edges(device)
    inputs = [one.requires_grad_() for one in attention_inputs(score, edges, 2, 8).values()]
    out = getattr(scatterops, score)(*inputs, edges, dropout=0.3)
    gradients = partial(torch.autograd.grad, out, inputs, torch.randn_like(out), retain_graph=True)
    assert_close(gradients(create_graph=True), gradients(), rtol=1e-4, atol=1e-4)


# ---- GAT with vectors in place of its scores ----

SQUARE = Graph("", 900, 150, 150, hubs=True, left_out=True)


def by_scores(ops, value, src_score, dst_score, **options):
    scores = [(value * vector).sum(-1) for vector in (src_score, dst_score)]
    return ops.gat_attention(value, *scores, **options)


@each_dtype
@with_and_without_extras
@pytest.mark.parametrize(
    "shape", [(1, 1), (11, 2), (2, 7), (4, 32), (9, 40), (2, 301), (2, 0), (0, 8)], ids=str
)
def test_vectors_stand_for_their_scores(shape, extras, dtype, device):
    edges = SQUARE.edges(device)
    tensors = gat_vector_inputs(edges, *shape, dtype, extras)
    options = {"edges": edges, **extra_options(extras)}
    got = list(seeded(with_gradients, gat_attention, tensors, **options))
    exact = {name: tensor.double() for name, tensor in tensors.items()}
    want = list(seeded(with_gradients, partial(by_scores, reference), exact, **options))
    if dtype.itemsize == 2:  # the value's gradient is a sum of two parts, and is rounded twice
        ours, wanted = got.pop(1 + extras), want.pop(1 + extras)
        assert (ours - wanted).norm() <= torch.finfo(dtype).eps * wanted.norm()
    assert_near(got, want)


@pytest.mark.parametrize(("length", "nodes"), [(0, 5), (1, 1), (50_000, 40_000)])
def test_vectors_on_graphs_of_every_size(length, nodes, device):
    edges = Graph("", length, nodes, nodes).edges(device)
    assert_agrees("gat_attention", gat_vector_inputs(edges, 2, 4), edges)


@each_dtype
def test_vectors_give_the_same_bits_in_any_layout_and_alone(dtype, device):
    edges = SQUARE.edges(device)
    tensors, attend = gat_vector_inputs(edges, 2, 16, dtype), partial(gat_attention, edges=edges)
    want = with_gradients(attend, tensors)
    for (name, tensor), grad in zip(tensors.items(), want[1:], strict=True):
        assert_same(with_gradients(partial(attend, **tensors), {name: tensor})[1], grad)
        for view in layouts(tensor):
            assert_same(with_gradients(attend, tensors | {name: view}), want)


def test_float32_vectors_keep_a_half_value_half(device):
    edges = SQUARE.edges(device)
    tensors = gat_vector_inputs(edges, 2, 8)
    tensors["value"] = tensors["value"].half()
    checked = compared_with_reference(gat_attention.__wrapped__)
    assert checked(**tensors, edges=edges).dtype == torch.half


@with_and_without_extras
def test_second_derivatives_by_vectors(extras, device):
    edges = Graph("", 12, 4, 4, left_out=True).edges(device)
    tensors = gat_vector_inputs(edges, 2, 2, torch.float64, extras)

    def call(*inputs):
        named = dict(zip(tensors, inputs, strict=True))
        return seeded(gat_attention, **named, edges=edges, **extra_options(extras))

    inputs = [tensor.requires_grad_() for tensor in tensors.values()]
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, check_fwd_over_rev=True, fast_mode=True)
    out = call(*inputs)[0].sin().sum()
    gradients = partial(torch.autograd.grad, out, inputs, retain_graph=True)
    assert_close(gradients(create_graph=True), gradients())


def test_vectors_refuse_a_bipartite_graph(device):
    edges = into_two_targets(device)
    with pytest.raises(ValueError, match="4 sources and 2 targets; for a bipartite graph"):
        gat_attention(**gat_vector_inputs(edges, 2, 3), edges=edges)


# ---- Dropout ----


@each_score
def test_dropout_follows_the_softmax(score, device):
    count = 4000
    edges = Edges(
        torch.arange(2, device=device).repeat(count),
        torch.arange(2 * count, device=device) // 2,
        (2, count),
    )
    values = torch.tensor([2.0, 6], device=device)
    out, weights = attend_by_scores(
        score, 0 * values, values, edges, dropout=0.5, return_weights=True
    )
    results, counts = out.unique(return_counts=True)
    assert (results.tolist(), weights.unique().tolist()) == ([0, 2, 6, 8], [0.5])
    assert (counts - count / 4).abs().max() < 5 * (count * 3 / 16) ** 0.5
    assert not attend_by_scores(score, 0 * values, values, edges, dropout=1).any()


def test_dropout_is_independent_across_heads_and_calls(device):
    ids, ones = torch.arange(20_000, device=device), torch.ones(20_000, 8, 1, device=device)
    attend = partial(
        gat_attention, ones, ones[..., 0], ones[..., 0], Edges(ids, ids, len(ids)), dropout=0.1
    )
    first, second = seeded(attend), attend()
    assert_same(seeded(attend), first)
    is_dropped = (torch.cat([first, second], 1)[..., 0] == 0).double()
    assert (is_dropped.mean(0) - 0.1).abs().max() < 0.01
    assert is_dropped.T.corrcoef().fill_diagonal_(0).abs().max() < 0.035


@each_score
@pytest.mark.parametrize("mode", ["checkpoint", "reentrant", "aot_eager", "portable", "export"])
def test_dropout_in_other_modes(score, mode, device):
    edges = ORDINARY.edges(device)
    tensors = attention_inputs(score, edges, 2, 8)

    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            return getattr(scatterops, score)(*inputs, edges, dropout=0.4).sin()

    def run(layer):
        inputs = [tensor.detach().requires_grad_() for tensor in tensors.values()]
        out = seeded(layer, *inputs)
        out.sum().backward()
        return out, *[one.grad for one in inputs]

    torch.compiler.reset()
    layer = {
        "checkpoint": lambda: partial(checkpoint, Layer(), use_reentrant=False),
        "reentrant": lambda: partial(checkpoint, Layer(), use_reentrant=True),
        "aot_eager": lambda: torch.compile(
            Layer(), backend="aot_eager", fullgraph=True, dynamic=True
        ),
        "portable": lambda: scatterops.portable()(Layer()),
        "export": lambda: torch.export.export(Layer(), (*tensors.values(),), strict=False).module(),
    }[mode]()
    assert_close(run(layer), run(Layer()), rtol=1e-4, atol=1e-4)


def dropout_step(device):
    """A step whose result and gradient are both the dropout mask, scaled."""
    ids, scores = torch.arange(500, device=device), torch.zeros(500, 2, device=device)
    edges, value = Edges(ids, ids, 500), torch.ones(500, 2, 1, device=device)

    def attend(value):
        return gat_attention(value, scores, scores, edges, dropout=0.5)

    def step(function):
        leaf = value.detach().requires_grad_()
        out = function(leaf)
        return out.detach(), torch.autograd.grad(out.sum(), leaf)[0]

    return attend, step


def assert_two_masks(first, second):
    for out, grad in (first, second):
        assert out.unique().tolist() == [0, 2]
        assert_same(grad, out)
    assert not torch.equal(first[0], second[0])


def test_each_sample_of_vmap_has_its_own_mask(device):
    attend, _ = dropout_step(device)
    values = torch.ones(2, 500, 2, 1, device=device, requires_grad=True)
    outs = torch.vmap(attend, randomness="different")(values)
    assert_two_masks(*zip(outs, *torch.autograd.grad(outs.sum(), values), strict=True))


@pytest.mark.slow
def test_compiled_dropout_draws_anew(device):
    attend, step = dropout_step(device)
    compiled = torch.compile(partial(checkpoint, attend, use_reentrant=False), fullgraph=True)
    assert_two_masks(step(compiled), step(compiled))


def test_a_graph_replay_draws_anew(cuda):
    (attend, step), graph = dropout_step(cuda), torch.cuda.CUDAGraph()
    step(attend)
    with torch.cuda.graph(graph):
        results = step(attend)
    assert_two_masks(*[graph.replay() or [one.clone() for one in results] for _ in range(2)])


# ---- Refusals and memory ----

# Each takes x [6, 2, 3] and 40 edges among 6 nodes.
REFUSALS = [
    (lambda x, e: dot_attention(x, x, x[:, 0], e), ValueError, "value has shape .* unsqueeze"),
    (lambda x, e: dot_attention(x[1:], x, x, e), ValueError, r"query .* \[targets, heads, width\]"),
    (lambda x, e: dot_attention(x, x[..., :2], x, e), ValueError, r"key .* is \[6, 2, 3\]"),
    (lambda x, e: dot_attention(x, x, x[1:], e), ValueError, r"value .* \[sources, heads"),
    (lambda x, e: dot_attention(x, None, x, e), TypeError, "key is NoneType"),
    (lambda x, e: dot_attention(x, x.long(), x, e), TypeError, "key is torch.int64"),
    (lambda x, e: dot_attention(x, x.to("meta"), x, e), ValueError, "key is on meta"),
    (lambda x, e: dot_attention(x, x, x, e.dst), TypeError, "edges is Groups"),
    (lambda x, e: dot_attention(x, x, x, e, bias=x.new_ones(40)), ValueError, r"\[edges, heads\]"),
    (lambda x, e: dot_attention(x, x, x, e, edge_features=x), ValueError, r"is \[40, 2, 3\]"),
    (lambda x, e: dot_attention(x, x, x, e, scale=x.sum()), TypeError, "multiply the query"),
    (lambda x, e: dot_attention(x, x, x, e, dropout=True), TypeError, "dropout is True"),
    (lambda x, e: dot_attention(x, x, x, e, dropout=1.5), ValueError, "dropout is 1.5"),
    (lambda x, e: dot_attention(x, x, x, e, dropout=-0.1), ValueError, "dropout is -0.1"),
    (lambda x, e: dot_attention(x, x, x, e, dropout=math.nan), ValueError, "dropout is nan"),
    (lambda x, e: dot_attention(x, x, x, e, dropout=None), TypeError, "dropout is None"),
    (lambda x, e: dot_attention(x, x, x, e, return_weights="yes"), TypeError, "return_weights is"),
    (
        lambda x, e: gat_attention(x, x[:, 0], x[..., 0], e),
        ValueError,
        r"src_score .* \[sources, heads\]",
    ),
    (lambda x, e: gat_attention(x, x, x[:1], e), ValueError, r"src_score .* \[1, heads, width\]"),
    (lambda x, e: gat_attention(x, x[:1], x[..., 0], e), ValueError, r"dst_score .* \[1, 2, 3\]"),
    (lambda x, e: gatv2_attention(x, x, x[:1], e), ValueError, r"vector .* \[heads, width\]"),
    (lambda x, e: gatv2_attention(x, x, x[0], e, negative_slope="1"), TypeError, "negative_slope"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_refusals(call, error, message, device):
    with pytest.raises(error, match=message):
        call(torch.ones(6, 2, 3, device=device), Graph("", 40, 6, 6).edges(device))


@each_score
def test_no_tensor_of_the_edges_rows(score, cuda):
    length, heads = 1 << 20, 4
    edges = Graph("", length, 2000, 2000).edges(cuda)
    tensors = attention_inputs(score, edges, heads, 32, by_edge=True)
    step = partial(with_gradients, getattr(scatterops, score), tensors, edges=edges, dropout=0.1)
    assert extra_bytes(step) <= 16 * length * heads
