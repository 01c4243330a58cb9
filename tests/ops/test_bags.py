"""`embedding_bag`, and sparse gradients."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import scatterops
from bags import BAG_REDUCTIONS, random_offsets, rows_and_values
from cases import CASES, FLOATS, assert_same, layouts
from scatterops import Groups, embedding_bag, gather, reference
from scatterops._debug import check

each_reduction = pytest.mark.parametrize("reduce", BAG_REDUCTIONS)
each_case = pytest.mark.parametrize(
    "case",
    [case for case in CASES if not case.outer and len(case.inner) < 2],
    ids=lambda case: case.name.replace(" ", "_"),
)


def small(*shape, device, dtype=torch.float32):
    """Integers, whose sums are the same in any order."""
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def with_gradients(function, table, *rest, weight=None, **options):
    """The result, and the dense gradients of the table and any weight."""
    inputs = [one.detach().requires_grad_() for one in (table, weight) if one is not None]
    out = function(inputs[0], *rest, weight=None if weight is None else inputs[1], **options)
    grad = (torch.arange(out.numel(), device=out.device) % 5 - 2).view(out.shape).to(out.dtype)
    grads = torch.autograd.grad(out, inputs, grad, allow_unused=True, materialize_grads=True)
    return out.detach(), *[one.to_dense() for one in grads]


def assert_follows_the_reference(*arguments, **options):
    """Without a gradient, and with a dense and a sparse one."""
    want = with_gradients(reference.embedding_bag, *arguments, **options)
    # A mean's terms are rounded, and a half type's result too.
    tolerance = {"rtol": 2 * torch.finfo(want[0].dtype).eps, "atol": 1e-3 * ("mean" in arguments)}
    assert_close(embedding_bag(*arguments, **options), want[0], **tolerance)
    for sparse_grad in (False, True):
        got = with_gradients(embedding_bag, *arguments, **options, sparse_grad=sparse_grad)
        assert_close(got, want, **tolerance)


# ---- Values ----


@each_case
@each_reduction
def test_the_table_of_cases(case, reduce, device):
    table, ids = small(case.size, math.prod(case.inner), device=device), case.ids(device)
    for bags, weight in ((3, None), (case.length // 4, small(case.length, device=device))):
        offsets = random_offsets(case.length, bags, device)
        assert_follows_the_reference(table, ids, offsets, reduce, weight=weight)


@each_reduction
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [5, 24, 320])
def test_every_type(reduce, dtype, width, device):
    table, ids = small(40, width, device=device, dtype=dtype), torch.randint(-1, 40, (70, 4))
    weight = small(70, 4, device=device, dtype=dtype)
    assert_follows_the_reference(table, ids.to(device), None, reduce, weight=weight)


@each_reduction
@pytest.mark.parametrize("width", [3, 128])
def test_long_bags_that_end_in_padding(reduce, width, device):
    """The CPU takes 256 ids at a time."""
    lengths = torch.tensor([[0], [255], [256], [257], [512], [513]])
    ids = torch.where(torch.arange(600) < lengths, torch.randint(900, (6, 600)), -1)
    assert_follows_the_reference(small(900, width, device=device), ids.to(device), None, reduce)


@each_reduction
def test_equals_pytorch(reduce, device):
    table = torch.randn(50, 6, dtype=torch.float64, device=device)
    ids, starts = torch.randint(50, (200,), device=device), torch.tensor([0, 0, 7, 90, 200])
    want = functional.embedding_bag(ids, table, starts.to(device), mode=reduce)
    assert_close(
        embedding_bag(table, ids, starts.to(device), reduce, include_last_offset=False), want
    )
    want = functional.embedding_bag(ids.view(40, 5), table, mode=reduce)
    assert_close(embedding_bag(table, ids.view(40, 5), reduce=reduce), want)


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.integers(-1, 4), max_size=6), max_size=6), st.sampled_from(BAG_REDUCTIONS)
)
def test_any_bags(device, bags, reduce):
    table = torch.tensor([[3.0], [-8], [-2], [6], [1]], device=device)
    ids = torch.tensor([one for bag in bags for one in bag], dtype=torch.int64, device=device)
    offsets = torch.tensor([0, *map(len, bags)], device=device).cumsum(0)
    combine = {"sum": sum, "max": max, "mean": lambda rows: sum(rows) / len(rows)}[reduce]
    want = [combine([table[one].item() for one in bag if one >= 0] or [0]) for bag in bags]
    assert embedding_bag(table, ids, offsets, reduce).flatten().tolist() == pytest.approx(want)


def test_ids_past_the_last_offset(device):
    table = torch.tensor([[2.0], [4], [100]], device=device, requires_grad=True)
    offsets = torch.tensor([0, 0, 2], device=device)
    for last_id in (2, 99):  # an id in no bag is not checked
        table.grad = None
        out = embedding_bag(table, offsets.new_tensor([0, 1, last_id]), offsets, sparse_grad=True)
        out.sum().backward()
        assert out.tolist() == [[0], [6]]
        assert [one.tolist() for one in rows_and_values(table.grad)] == [[0, 1], [[1], [1]]]


@each_reduction
def test_padding_takes_no_part(reduce, device):
    """Not as a zero, nor as row 0, nor by its weight."""
    table = torch.tensor([[math.nan], [-5], [-math.inf]], device=device)
    ids = torch.tensor([[-1, 1, -1], [-1, 2, -1], [-1, -1, -1]], device=device)
    weight, want = torch.where(ids < 0, math.nan, 1), [-5, -math.inf, 0]
    assert embedding_bag(table, ids, reduce=reduce, weight=weight).flatten().tolist() == want
    with scatterops.portable():
        assert embedding_bag(table, ids, reduce=reduce, weight=weight).flatten().tolist() == want


def test_the_first_maximum_takes_the_gradient_and_nan_wins(device):
    table = torch.tensor([[1, 1], [1, math.nan], [1, math.nan]], device=device, requires_grad=True)
    out = embedding_bag(table, torch.tensor([[2, 0, 1]], device=device), reduce="max")
    out.backward(torch.ones_like(out))
    assert_same(out.detach(), table.new_tensor([[1, math.nan]]))
    assert table.grad.tolist() == [[0, 0], [0, 0], [1, 1]]


def test_half_types_are_summed_in_float32(device):
    table = torch.ones(1, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
    out = embedding_bag(
        table, torch.zeros(1, 4096, dtype=torch.int64, device=device), sparse_grad=True
    )
    out.sum().backward()
    assert out.tolist() == table.grad.values().tolist() == [[4096] * 8]


@each_reduction
def test_any_layout_gives_the_same_bits(reduce, device):
    table, weight = torch.randn(30, 8, device=device), torch.randn(400, device=device)
    ids, offsets = torch.randint(-1, 30, (400,), device=device), random_offsets(400, 9, device)

    def run(table, ids, offsets, weight):
        results = with_gradients(embedding_bag, table, ids, offsets, reduce, weight=weight)
        return embedding_bag(table, ids, offsets, reduce), *results[:2]

    given = [table, ids, offsets, weight]
    for at, tensor in enumerate(given):
        narrower = [] if tensor.is_floating_point() else [tensor.int(), tensor.short()]
        for other in (*layouts(tensor), *narrower):
            assert_same(run(*given[:at], other, *given[at + 1 :]), run(*given))
    for other in layouts(ids.view(40, 10)):
        assert_same(embedding_bag(table, other), embedding_bag(table, ids.view(40, 10)))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0)])
@each_reduction
def test_empty_batches(shape, reduce, device):
    ids = torch.zeros(shape, dtype=torch.int64, device=device)
    assert_follows_the_reference(small(4, 2, device=device), ids, None, reduce)
    table, ids = small(4, 2, device=device), ids.new_ones(3)
    assert_follows_the_reference(table, ids, ids[:0], reduce, include_last_offset=False)


@each_reduction
def test_the_check_mode_passes_it(reduce, device):
    table, ids = torch.randn(9, 4, device=device), torch.randint(-1, 9, (3, 900), device=device)
    got = check.run(embedding_bag, table, ids, reduce=reduce, weight=torch.rand_like(ids.float()))
    assert got.shape == (3, 4)


# ---- Gradients ----


@each_reduction
def test_to_second_order(reduce, device):
    ids, offsets = (
        torch.tensor(one, device=device) for one in ([9, 2, -1, 0, 2, 1, 9], [1, 4, 4, 6])
    )
    inputs = [
        torch.randn(shape, dtype=torch.float64, device=device).requires_grad_()
        for shape in ((3, 2), 7)
    ]

    def function(table, weight):
        return embedding_bag(table, ids, offsets, reduce, weight=weight)

    assert gradcheck(function, inputs, check_forward_ad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True)


LOOKUPS = {
    "gather": lambda ops, table, ids, **options: ops.gather(table, ids, alpha=2, **options),
    "groups": lambda ops, table, ids, **options: ops.gather(
        table, ops.Groups(ids.flatten(), len(table)), **options
    ),
    "bags": lambda ops, table, ids, **options: ops.embedding_bag(table, ids, **options),
}
each_lookup = pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)


def lookup_inputs(device):
    table = torch.randn(90, 4, dtype=torch.float64, device=device, requires_grad=True)
    return table, torch.randint(-1, 90, (20, 3), device=device)


def wanted_gradient(lookup, table, ids):
    return torch.autograd.grad(lookup(reference, table, ids).sin().sum(), table)[0]


@each_lookup
def test_a_sparse_gradient_has_each_touched_row_once(lookup, device):
    table, ids = lookup_inputs(device)
    lookup(scatterops, table, ids, sparse_grad=True).sin().sum().backward()
    rows, values = rows_and_values(table.grad)
    assert_same(rows, ids[ids >= 0].unique())
    assert_close(values, wanted_gradient(lookup, table, ids)[rows])


@each_lookup
def test_sparse_gradients_accumulate(lookup, device):
    (table, ids), other = lookup_inputs(device), lookup_inputs(device)[1]

    def loss(ids):
        return lookup(scatterops, table, ids, sparse_grad=True).sin().sum()

    (loss(ids) + loss(other)).backward()
    loss(ids).backward()
    want = 2 * wanted_gradient(lookup, table, ids) + wanted_gradient(lookup, table, other)
    assert_close(table.grad.coalesce().to_dense(), want)
    rows_and_values(table.grad.coalesce())


@pytest.mark.parametrize("lookup", [gather, embedding_bag])
def test_a_sparse_gradient_does_not_depend_on_the_size_of_the_table(lookup, device):
    """The table's 2^31 - 1 rows share their memory, which its dense gradient could not."""
    table = torch.ones(1, 64, device=device).expand(2**31 - 1, 64).requires_grad_()
    ids = torch.tensor([[2**31 - 2, 5, 2**31 - 2]], device=device)
    lookup(table, ids, sparse_grad=True).sum().backward()
    rows, values = rows_and_values(table.grad)
    assert (rows.tolist(), values[:, 0].tolist()) == ([5, 2**31 - 2], [1, 2])


def test_a_sparse_gradient_of_any_rows_and_ids(device):
    table = torch.ones(1, 2, 3, device=device).expand(2**40, 2, 3).requires_grad_()
    gather(
        table, torch.tensor([2**39, -1, 7, 2**39], device=device), sparse_grad=True
    ).sum().backward()
    rows, values = rows_and_values(table.grad)
    assert (rows.tolist(), values[:, 1, 2].tolist()) == ([7, 2**39], [1, 2])


@each_lookup
def test_a_sparse_gradient_repeats_its_bits(lookup, device):
    table = torch.randn(50, 3, device=device, requires_grad=True)
    ids = torch.randint(50, (20_000, 3), device=device)
    losses = (lookup(scatterops, table, ids, sparse_grad=True).sin().sum() for _ in range(2))
    assert_same(*(torch.autograd.grad(loss, table)[0].values() for loss in losses))


@each_lookup
def test_a_sparse_gradient_keeps_the_order_of_its_stream(lookup, cuda):
    """The host must wait for the count of these ids, and not take that of an abandoned call."""
    table = torch.randn(5000, 4, dtype=torch.float64, device=cuda, requires_grad=True)
    ids = torch.randint(-1, 5000, (900, 5), device=cuda)
    want, reused = wanted_gradient(lookup, table, ids), torch.zeros_like(ids)
    lookup(
        scatterops, table, ids, sparse_grad=True
    )  # loading the kernels would wait for every stream
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        lookup(scatterops, table, reused, sparse_grad=True)
        out = lookup(scatterops, table, reused.copy_(ids), sparse_grad=True)
        reused.zero_()
        assert_close(torch.autograd.grad(out.sin().sum(), table)[0].to_dense(), want)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_refuses_a_sparse_gradient(cuda):
    table, ids = lookup_inputs(cuda)
    with (
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(RuntimeError, match="outside the graph"),
    ):
        embedding_bag(table, ids, sparse_grad=True)


def counting_flops(loss, table):
    with FlopCounterMode(display=False):
        loss(table).backward()


def with_strided_copies(loss, table):
    hooks = lambda one: one.detach().clone(), lambda one: torch.stack([one, one], -1)[..., 0]
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        loss(table).backward()


MODES = {
    "compile": lambda loss, table: torch.compile(loss, backend="aot_eager")(table).backward(),
    "compiled step": lambda loss, table: torch.compile(
        lambda: loss(table).backward(), backend="aot_eager"
    )(),
    "checkpoint": lambda loss, table: checkpoint(loss, table, use_reentrant=False).backward(),
    "dispatch mode": counting_flops,
    "saved tensor hooks": with_strided_copies,
}


@each_lookup
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_a_gradient_stays_sparse(lookup, mode, device):
    torch.compiler.reset()
    table, ids = lookup_inputs(device)
    mode(lambda table: lookup(scatterops, table, ids, sparse_grad=True).sin().sum(), table)
    assert_same(rows_and_values(table.grad)[0], ids[ids >= 0].unique())
    assert_close(table.grad.to_dense(), wanted_gradient(lookup, table, ids))


@each_lookup
def test_transforms_and_exports_get_a_dense_gradient(lookup, device):
    table, ids = lookup_inputs(device)

    class Loss(torch.nn.Module):
        def forward(self, table, ids):
            return lookup(scatterops, table, ids, sparse_grad=True).sin().sum()

    want = wanted_gradient(lookup, table, ids)
    assert_close(torch.func.grad(Loss())(table, ids), want)
    programs = [
        torch.export.export(Loss(), (table, ids), strict=one).module() for one in (False, True)
    ]
    for loss in (*programs, scatterops.portable()(Loss())):
        assert_close(torch.autograd.grad(loss(table, ids), table)[0], want)


@each_lookup
def test_a_sparse_gradient_has_a_gradient(lookup, device):
    table, ids = lookup_inputs(device)

    def second(ops):
        loss = lookup(ops, table, ids, sparse_grad=True).sin().sum()
        first = torch.autograd.grad(loss, table, create_graph=True)[0].to_dense()
        return torch.autograd.grad(first.square().sum(), table)[0].to_dense()

    assert_close(second(scatterops), second(reference))


# ---- Bad input ----


@pytest.mark.parametrize("bad", [3, -2, 2**32])
@each_reduction
def test_a_bad_id(bad, reduce, device):
    table = torch.tensor([[1.0], [2], [4]], device=device, requires_grad=True)
    ids = torch.tensor([[0, 1], [bad, 2]], device=device)
    message = f"embedding_bag: ids holds {bad} at position 2, out of range for size 3"
    if device.type == "cpu":
        with pytest.raises(IndexError, match=message):
            embedding_bag(table, ids, reduce=reduce)
        return
    got = with_gradients(embedding_bag, table, ids, None, reduce, sparse_grad=True)
    with pytest.raises(IndexError, match=message):
        scatterops.check()
    skipped = ids.where(ids != bad, -1)
    assert_same(got, with_gradients(reference.embedding_bag, table, skipped, None, reduce))


@pytest.mark.parametrize("bags", [3, 20_000])
@pytest.mark.parametrize("bad", [-1, 0, 10**6])
def test_a_bad_offset(bad, bags, device):
    table, offsets = torch.ones(1, 1, device=device), torch.arange(bags + 1, device=device)
    ids, results = torch.zeros_like(offsets[1:]), []
    offsets[2] = bad
    with pytest.raises(IndexError, match=f"embedding_bag: offsets holds {bad} at position 2"):  # noqa: PT012
        results.append(embedding_bag(table, ids, offsets))
        scatterops.check()
    for out in results:  # CUDA clamps it
        assert_same(out[:, 0], offsets.clamp(0, bags).cummax(0).values.diff().float())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"table": torch.ones(3)}, ValueError, r"table has shape \[3\], but needs two"),
        ({"table": torch.ones(3, 2).long()}, TypeError, "table is torch.int64"),
        (
            {"table": torch.ones(1, 1).expand(2**31, 1)},
            ValueError,
            r"table.size\(0\) is 2147483648",
        ),
        ({"ids": torch.zeros(2)}, TypeError, "ids is torch.float32"),
        ({"ids": [0, 1]}, TypeError, "ids is list"),
        ({"ids": Groups(torch.tensor([0, 1]))}, TypeError, "ids is Groups"),
        ({"ids": torch.tensor([[0, 1]])}, ValueError, "two dimensions without offsets"),
        ({"offsets": None}, ValueError, "two dimensions without offsets"),
        ({"offsets": torch.zeros(0).long()}, ValueError, "offsets is empty"),
        ({"offsets": torch.zeros(2).long().to("meta")}, ValueError, "offsets is on meta"),
        ({"reduce": "min"}, ValueError, "reduce is 'min'"),
        ({"weight": torch.ones(3)}, ValueError, r"weight has shape \[3\], but needs that of ids"),
        ({"weight": torch.ones(2).long()}, TypeError, "weight is torch.int64"),
        ({"sparse_grad": "yes"}, TypeError, "sparse_grad is 'yes'"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {"table": torch.ones(3, 2), "ids": torch.tensor([0, 1]), "offsets": torch.tensor([0, 2])}
    with pytest.raises(error, match=f"embedding_bag: .*{message}"):
        embedding_bag(**good | change)


def test_gather_refuses_what_has_no_sparse_gradient():
    lookup = partial(gather, index=torch.tensor([0]), sparse_grad=True)
    with pytest.raises(ValueError, match="gather: dim is 1, but sparse_grad needs 0"):
        lookup(torch.ones(2, 2), dim=1)
    with pytest.raises(TypeError, match=r"gather: src is torch.complex64, .* for sparse_grad"):
        lookup(torch.ones(2, dtype=torch.cfloat, requires_grad=True))
