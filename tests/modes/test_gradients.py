import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import scatterops
from cases import FLOATS, assert_same, each_case, each_reduction, index_forms
from scatterops import gather, reference, scatter, scatter_, scatter_max

IDS = [2, -1, 0, 2, 2, 0, -1]


def doubles(*shape, device):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


def assert_two_orders(function, *inputs):
    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs)


def gradients(function, *inputs):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    result = function(*inputs)
    weights = (torch.arange(result.numel(), device=result.device) % 7 - 3).view(result.shape)
    return torch.autograd.grad(result, inputs, weights.to(result.dtype))


def test_gather_to_second_order(device):
    ids = torch.tensor(IDS, device=device)
    for index in [*index_forms(ids, 4), ids[:6].view(2, 3)]:
        function = lambda src: gather(src, index, 1, alpha=0.5)  # noqa: B023, E731
        assert_two_orders(function, doubles(2, 4, 2, device=device))


@each_reduction
@pytest.mark.parametrize("form", [0, 2, 4], ids=["ids", "sorted", "offsets"])
def test_scatter_to_second_order(reduce, form, device):
    index = index_forms(torch.tensor(IDS, device=device), 4)[form]
    assert_two_orders(lambda src: scatter(src, index, 1, 4, reduce), doubles(2, 7, device=device))


@each_reduction
@pytest.mark.parametrize("include_self", [True, False])
def test_in_place_to_second_order(reduce, include_self, device):
    ids, alpha = torch.tensor(IDS, device=device), torch.tensor(-0.5, device=device)

    def function(out, src):
        return scatter_(out.clone(), src, ids, 0, reduce, alpha=alpha, include_self=include_self)

    assert_two_orders(function, doubles(4, 2, device=device), doubles(7, 2, device=device))


@pytest.mark.parametrize("name", ["scatter_min", "scatter_max"])
def test_values_with_arg_to_second_order(name, device):
    ids, choose = torch.tensor(IDS, device=device), getattr(scatterops, name)
    assert_two_orders(lambda src: choose(src, ids, 0, 4), doubles(7, 2, device=device))


def test_products_with_zeros_to_second_order(device):
    src = torch.tensor([[0, 0, 0, 2], [3, 0, 0, 3], [5, 5, 0, 4.0]], device=device).double()
    out, ids = src.new_tensor([[2, 0, 1, 0]]), torch.zeros(3, dtype=torch.int64, device=device)
    assert_two_orders(
        lambda out, src: scatter_(out.clone(), src, ids, reduce="prod"),
        out.requires_grad_(),
        src.requires_grad_(),
    )


@each_case
@each_reduction
def test_scatter_against_the_reference(case, reduce, device):
    ids = case.ids(device)
    inputs = case.table(torch.float32, device, reduce), case.src(torch.float32, device, reduce)

    def through(module):
        def function(old, src):
            fresh = module.scatter(src, ids, case.dim, case.size, reduce)
            return torch.stack([fresh, module.scatter_(old.clone(), src, ids, case.dim, reduce)])

        return gradients(function, *inputs)

    torch.testing.assert_close(through(scatterops), through(reference))


@each_case
def test_gather_against_the_reference(case, device):
    ids, src = case.ids(device), case.table(torch.float32, device)
    want = gradients(lambda src: reference.gather(src, ids, case.dim, alpha=2), src)
    assert_same(gradients(lambda src: gather(src, ids, case.dim, alpha=2), src), want)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [3, 8])
@each_reduction
def test_every_type_into_float32(dtype, width, reduce, device):
    ids, src = torch.tensor(IDS, device=device), torch.randn(7, width, device=device).to(dtype)
    old = torch.randn(4, width, device=device).to(torch.promote_types(dtype, torch.float32))

    def through(module):
        return gradients(lambda a, b: module.scatter_(a.clone(), b, ids, 0, reduce), old, src)

    torch.testing.assert_close(through(scatterops), through(reference))


def test_half_gradients_of_a_large_group(device):
    ids = torch.zeros(70_000, dtype=torch.int64, device=device)
    src = torch.ones(70_000, dtype=torch.float16, device=device, requires_grad=True)
    scatter(src, ids, reduce="mean").backward(src.new_tensor([35_008]))
    assert_same(src.grad, torch.full_like(src, 35_008 / 70_000))
    table = torch.ones(1, dtype=torch.bfloat16, device=device, requires_grad=True)
    gather(table, ids[:4096]).sum().backward()
    assert table.grad.item() == 4096


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_gradient_of_a_mean_over_edges_is_rounded_once(dtype, device):
    """One source has an edge to each target, and the targets have 3, 7, 11 and 13 edges."""
    degrees = torch.tensor([3, 7, 11, 13], device=device)
    targets = torch.arange(4, device=device).repeat_interleave(degrees)
    edges = scatterops.Edges(scatterops.group_rank(targets), targets, (13, 4))
    x = torch.zeros(13, 64, dtype=dtype, device=device, requires_grad=True)
    grad = torch.randn(4, 64, device=device).to(dtype)
    scatterops.gather_scatter(x, edges, "mean").backward(grad)
    assert_same(x.grad[0], (grad.double() / degrees[:, None]).sum(0).to(dtype))


@pytest.mark.parametrize("dtype", [torch.cfloat, torch.float8_e4m3fn])
def test_copies_of_other_float_types(dtype, device):
    ids = torch.tensor([1, 1, -1], device=device)
    src = torch.ones(3, device=device).to(dtype).requires_grad_()
    upstream = torch.tensor([1.0, 2, 4], device=device).to(dtype)
    for result, want in [
        (gather(src, ids), [0, 3, 0]),
        (scatter(src, ids, 0, 3, "assign"), [0, 2, 0]),
    ]:
        assert torch.autograd.grad(result, src, upstream)[0].tolist() == want


def test_product_that_underflows_keeps_its_gradient(device):
    src = torch.tensor([1e-30, 1e-30], device=device, requires_grad=True)
    scatter(src, torch.tensor([0, 0], device=device), reduce="prod").backward()
    assert_same(src.grad, src.detach())


def test_old_value_wins_a_tie(device):
    old, src = (torch.ones(1, device=device, requires_grad=True) for _ in range(2))
    scatter_(old.clone(), src, torch.tensor([0], device=device), reduce="max").backward()
    assert (old.grad.item(), src.grad.item()) == (1, 0)


def test_gradient_that_is_a_lazy_zero(device):
    src = doubles(7, device=device)
    scatter(src, torch.tensor(IDS, device=device)).sgn().sum().backward()
    assert_same(src.grad, torch.zeros_like(src))


@pytest.mark.parametrize("operation", [gather, scatter])
def test_gradient_that_is_sparse(operation, device):
    src, ids = doubles(2, 2, device=device), torch.tensor([1, 0], device=device)
    torch.nn.functional.embedding(ids[:1], operation(src, ids), sparse=True).sum().backward()
    assert src.grad.tolist() == [[1, 1], [0, 0]]


def test_arg_has_no_gradient(device):
    values, arg = scatter_max(doubles(7, device=device), torch.tensor(IDS, device=device))
    assert (values.requires_grad, arg.requires_grad) == (True, False)


def test_later_writes_are_noticed(device):
    ids, src = torch.tensor(IDS, device=device), doubles(7, device=device)
    result = scatter(src, ids)
    ids.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    for write in (lambda out: scatter_(out, src, ids), lambda out: gather(src, ids, out=out)):
        saved = src.exp()
        with torch.no_grad():
            write(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.sum().backward()
