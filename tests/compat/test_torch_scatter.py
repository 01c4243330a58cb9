"""compat.torch_scatter, against loops. test_peers.py has the real package."""

import io
import itertools
from functools import partial

import pytest
import torch

import scatterops
from cases import assert_same, deterministic_algorithms, layouts, run_python
from scatter_calls import STATISTICS, each_call, with_gradient
from scatterops.compat import torch_scatter as ts

needs_script = pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="needs TorchScript")
INF = torch.inf


def ours_and_loops(call, src, index, old, package=ts):
    ours, out = with_gradient(partial(call.run, package), src, index, old)
    wanted, _ = with_gradient(call.by_loops, src, index, old)
    torch.testing.assert_close(ours, wanted)
    assert old is None or call.how == "std" or ours[0] is out
    assert ours[0].is_contiguous() or old is not None


@each_call()
def test_results_and_gradients(call, device):
    src, index, old = call.inputs(torch.float64, device)
    for given in (None, old)[: 1 + call.takes_out]:
        ours_and_loops(call, src, index, given)


@each_call(lambda call: call.how not in STATISTICS and call.shapes.name in ("rows", "half shared"))
def test_integers(call, device):
    for dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8):
        src, index, old = call.inputs(dtype, device)
        ours_and_loops(call, src, index.int(), None)
        ours_and_loops(call, src, index, old)


@each_call(lambda call: call.shapes.name == "batched")
def test_half_types_and_layouts(call, device):
    src, index, old = call.inputs(torch.bfloat16, device)
    old = old if call.takes_out else None
    want = call.by_loops(src.float(), index, None if old is None else old.float())
    want = (want[0] if isinstance(want, tuple) else want).bfloat16()
    for given, out in zip(layouts(src), layouts(src if old is None else old), strict=True):
        got = call.run(ts, given, index.T.contiguous().T, None if old is None else out)
        torch.testing.assert_close(
            got[0] if isinstance(got, tuple) else got, want, atol=0.02, rtol=0.02
        )


def test_the_general_forms_take_each_reduction(device):
    src, index = (
        torch.tensor([[1.0, 4, 2]], device=device),
        torch.tensor([[0, 0, 2]], device=device),
    )
    indptr = torch.tensor([[0, 2, 2, 3]], device=device)
    wanted = {"sum": 5, "add": 5, "mean": 2.5, "min": 1, "max": 4}
    for reduce, first in wanted.items():
        for function, given in (
            (ts.scatter, index),
            (ts.segment_coo, index),
            (ts.segment_csr, indptr),
        ):
            assert function(src, given, reduce=reduce).tolist() == [[first, 0, 2]]
            out = function(src, given, out=src.new_full((1, 3), 3), reduce=reduce)
            if function is ts.segment_csr:
                assert out.tolist() == [[first, 0, 2]]
            else:
                assert out[0, 0] == {"mean": 4, "min": 1, "max": 4}.get(reduce, 8)
    assert ts.scatter(src, index, reduce="mul").tolist() == [[4, 1, 2]]


def test_bool_and_complex_sums(device):
    index = torch.tensor([0, 0, 2], device=device)
    flags = torch.tensor([True, True, False], device=device)
    assert_same(ts.scatter_sum(flags, index), torch.tensor([True, False, False], device=device))
    src = torch.tensor([[1j, 1, 2]], device=device)
    assert ts.scatter_mean(src.conj(), index).tolist() == [[0.5 - 0.5j, 0, 2]]
    out = torch.ones_like(src)
    assert ts.scatter_sum(src, index, out=out) is out
    assert out.tolist() == [[2 + 1j, 1, 3]]


def test_the_peers_faults_are_not_kept(device):
    tensor = partial(torch.tensor, device=device)
    index = tensor([0, 0, 0])
    assert ts.scatter_max(tensor([1, torch.nan, 2]), index)[0].isnan().all()
    assert ts.scatter_max(tensor([-INF] * 3), index)[0] == -INF
    assert ts.scatter_logsumexp(tensor([-INF] * 3), index, dim_size=2).tolist() == [-INF, 0]
    src = tensor([0.0, 3, 5], requires_grad=True)
    assert torch.autograd.grad(ts.scatter_mul(src, index), src)[0].tolist() == [15, 0, 0]


def test_entries_outside_the_offsets(device):
    tensor = partial(torch.tensor, device=device)
    src, indptr = tensor([[1, 2, 4, 8], [1, 2, 4, 8]]), tensor([[1, 2, 3], [0, 0, 2]])
    values, arg = ts.segment_max_csr(src, indptr)
    assert (values.tolist(), arg.tolist()) == ([[2, 4], [0, 2]], [[1, 2], [4, 1]])
    assert ts.gather_csr(values, indptr).tolist() == [[0, 2, 4], [2, 2, 0]]
    assert ts.gather_csr(values, indptr, src).tolist() == [[1, 2, 4, 8], [2, 2, 4, 8]]


def test_empty_offsets_and_sizes_from_the_data(device):
    src, none = torch.ones(0, 0, 4, device=device), torch.zeros(0, dtype=torch.long, device=device)
    for function in (
        partial(ts.scatter, dim=0),
        ts.segment_coo,
        ts.segment_csr,
        ts.gather_csr,
        ts.gather_coo,
    ):
        assert function(src, none).shape == src.shape
    index = torch.tensor([[0, 1], [3, 3]], device=device)
    assert ts.segment_coo(index, index).shape == ts.scatter(index, index).shape == (2, 4)


def test_an_expanded_index_takes_the_row_path(monkeypatch, device):
    monkeypatch.delattr(ts._layout, "tuple_ids_op")
    src, index = torch.ones(2, 3, 4, device=device), torch.tensor([1, 1, 0], device=device)
    assert ts.scatter(src, ts.utils.broadcast(index, src, -2), 1)[1, :, 3].tolist() == [1, 2]


def test_a_softmax_may_be_changed_in_place(device):
    src = torch.zeros(2, device=device, requires_grad=True)
    ts.scatter_softmax(src, src.long()).mul_(4)[0].backward()
    assert src.grad.tolist() == [1, -1]


@pytest.mark.parametrize("bad", [2, -2])
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_bad_ids(bad, shape, device):
    ids = torch.tensor([0, 1, 0, -1], device=device).view(shape)
    assert ts.scatter(torch.ones_like(ids), ids, dim_size=2).sum() == 3
    with pytest.raises(IndexError, match=str(bad)):  # noqa: PT012
        ts.scatter(ids, ids.masked_fill(ids == 1, bad), dim_size=2)
        scatterops.check()


def test_bad_arguments():
    src, ids = torch.ones(2, 3), torch.zeros(2, 3, dtype=torch.long)
    for error, message, function in [
        (ValueError, "reduce is 'any'", lambda: ts.scatter(src, ids, reduce="any")),
        (ValueError, r"broadcasts to \[2, 3\]", lambda: ts.scatter(src, ids.T)),
        (ValueError, "out has shape", lambda: ts.scatter_max(src, ids, out=src[:1])),
        (TypeError, "out is torch.int64", lambda: ts.scatter(src, ids, out=ids)),
        (TypeError, "index is torch.float32", lambda: ts.scatter(src, src)),
        (TypeError, "index is list", lambda: ts.segment_csr(src, [0, 2])),
        (ValueError, "1 to 1 dimensions", lambda: ts.segment_coo(src[0], ids)),
        (ValueError, "out has 3 groups", lambda: ts.segment_csr(src, ids, src.clone())),
        (ValueError, "src has 3 groups", lambda: ts.gather_csr(src, ids)),
        (ValueError, "needs a float type", lambda: ts.scatter_softmax(ids, ids)),
        (IndexError, "segment_coo|from_sorted", lambda: ts.segment_coo(src, torch.tensor([1, 0]))),
        (IndexError, "offsets", lambda: ts.segment_csr(src, torch.tensor([[0, 4], [2, 3]]))),
    ]:
        with pytest.raises(error, match=message):
            function()


class Scripted:
    def __getattr__(self, name):
        return torch.jit.script(getattr(ts, name))


@needs_script
@each_call(lambda call: call.shapes.name in ("rows", "batched"))
def test_scripted(call, device):
    src, index, old = call.inputs(torch.float64, device)
    for given in (None, old)[: 1 + call.takes_out]:
        ours_and_loops(call, src, index, given, Scripted())


@needs_script
def test_a_script_sees_what_was_written_to_out():
    def model(src: torch.Tensor, index: torch.Tensor):
        out = torch.zeros_like(src)
        before = out + 1
        ts.scatter(src, index, 0, out)
        return before, out + 1, ts.utils.broadcast(index, src, 0)

    stored = io.BytesIO(torch.jit.script(model).save_to_buffer())
    scripted, given = torch.jit.load(stored), (torch.ones(3, 2), torch.tensor([0, 0, 1]))
    for _ in range(4):  # later runs are optimised
        assert_same(scripted(*given), model(*given))


@each_call(lambda call: call.shapes.name == "batched" and call.how != "add")
def test_compiled(call, device):
    class Compiled:
        def __getattr__(self, name):
            return torch.compile(
                getattr(ts, name), fullgraph=True, dynamic=True, backend="aot_eager"
            )

    torch.compiler.reset()
    src, index, old = call.inputs(torch.float64, device)
    ours_and_loops(call, src, index, old if call.name == "gather_csr" else None, Compiled())


def test_a_mean_into_out_is_exported_and_loaded(device):
    class Mean(torch.nn.Module):
        def forward(self, src, index):
            return ts.scatter_mean(src, index, out=src.new_ones(2))

    given = torch.tensor([1.0, 2, 4], device=device), torch.tensor([0, 1, 0], device=device)
    stored = io.BytesIO()
    torch.export.save(torch.export.export(Mean(), given, strict=False), stored)
    stored.seek(0)
    assert torch.export.load(stored).module()(*given).tolist() == [3, 3]


def test_install():
    program = """
import scatterops, torch
scatterops.compat.install()
import importlib.util, torch_scatter, torch_scatter.composite.std
from torch_scatter import scatter, scatter_add
from torch_scatter.composite import scatter_softmax
from torch_scatter.composite.logsumexp import scatter_logsumexp
from torch_scatter.scatter import scatter_sum
from torch_scatter.segment_coo import gather_coo
from torch_scatter.segment_csr import segment_csr
from torch_scatter.utils import broadcast
assert importlib.util.find_spec("torch_scatter")
assert torch_scatter.composite.std.scatter_std is torch_scatter.scatter_std
print(torch_scatter.__version__, scatter(torch.ones(3), torch.tensor([1, 1, 0])).tolist())
"""
    assert run_python("-c", program).stdout == "2.1.2 [1.0, 2.0]\n"


# The shapes of the source and of the index, `dim`, and the number of groups.
BROADCASTS = [
    ((3, 5, 700), (3, 1, 700), -1, 40),
    ((2, 3, 20_000), (2, 1, 20_000), 2, 13_000),
    ((4, 900, 3), (1, 900, 3), 1, 2000),
    ((4, 900, 3), (4, 900, 3), 1, 2000),
    ((2, 3, 50, 6), (2, 1, 50), 2, 7),
    ((2, 3, 4, 50), (1, 3, 1, 50), 3, 7),
]


@pytest.mark.parametrize(("shape", "index_shape", "dim", "size"), BROADCASTS)
def test_sums_by_a_broadcast_index(shape, index_shape, dim, size, device):
    index = torch.randint(-1, size, index_shape, device=device)
    expanded = ts.utils.broadcast(index, torch.empty(shape), dim)
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        src = torch.randint(-3, 4, shape, device=device).to(dtype).requires_grad_()
        spare = src.new_zeros(*shape[:dim], size + 1, *shape[dim:][1:])
        want = spare.scatter_add(dim, expanded + 1, src).narrow(dim, 1, size)
        grad = torch.randint_like(want, 9)
        want_grad = torch.autograd.grad(want, src, grad)
        for given, enabled in itertools.product((index, index.int(), expanded), (False, True)):
            with deterministic_algorithms(enabled):
                got = ts.scatter_sum(src, given, dim, dim_size=size)
            assert_same(got, want)
            for one in (grad, next(layouts(grad))):
                assert_same(torch.autograd.grad(got, src, one, retain_graph=True), want_grad)


def test_a_sum_by_a_broadcast_index_has_second_derivatives(device):
    src = torch.randn(2, 3, 6, dtype=torch.float64, device=device, requires_grad=True)
    index = torch.randint(-1, 4, (2, 1, 6), device=device)

    def squared_sum(src):
        return ts.scatter_sum(src, index, dim_size=4) ** 2

    assert torch.autograd.gradcheck(squared_sum, src, nondet_tol=1e-12, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(squared_sum, src, nondet_tol=1e-12)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_broadcast_index_may_change_before_the_backward_pass(channels, device):
    src, index = (
        torch.ones(2, 3, 2, device=device),
        torch.tensor([[[0, 1]], [[1, 1]]], device=device),
    )
    total = ts.scatter_sum(src.requires_grad_(), index.expand(2, channels, 2))
    index.zero_()
    (grad,) = torch.autograd.grad(total[..., 1].sum(), src)
    assert grad.tolist() == [[[0, 1]] * 3, [[1, 1]] * 3]


def test_a_long_sum_by_a_broadcast_index_keeps_its_digits_on_the_cpu():
    src, index = torch.full((2, 3, 16_000), 0.1), torch.zeros(2, 1, 16_000, dtype=torch.long)
    assert_same(ts.scatter_sum(src, index), src.double().sum(2, keepdim=True).float())


@pytest.mark.parametrize("bad", [-2, 4])
def test_a_bad_id_in_a_broadcast_index(bad, device):
    index = torch.zeros(2, 1, 6, dtype=torch.long, device=device)
    index[1, 0, 2] = bad
    with pytest.raises(IndexError, match=f"index holds {bad} at position 8"):  # noqa: PT012
        ts.scatter_sum(torch.ones(2, 3, 6, device=device), index, dim_size=4)
        scatterops.check()
