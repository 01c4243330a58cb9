"""`scatterops.optim`, against `torch.optim`."""

import copy
import io
import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import scatterops
from bags import OPTIMIZERS
from cases import FLOATS, assert_same, layouts
from scatterops import embedding_bag, gather, optim

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

HALVES = [torch.float16, torch.bfloat16]
SETTINGS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": torch.tensor(0.25), "maximize": True}),
    ("Adagrad", {"lr": 0.1}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.01, "maximize": True}),
    ("SparseAdam", {"lr": 0.1}),
    ("SparseAdam", {"betas": (0.5, 0.8), "eps": 0.01, "maximize": True}),
]
each_setting = pytest.mark.parametrize(("name", "options"), SETTINGS, ids=str)
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def pair(name, options, device, shape=(40, 6)):
    """Our optimizer and PyTorch's, each with its own copy of one table."""
    table = torch.randn(shape, dtype=torch.float64, device=device)
    return [
        getattr(library.optim, name)([table.clone().requires_grad_()], **options)
        for library in (scatterops, torch)
    ]


def table_of(optimizer):
    return optimizer.param_groups[0]["params"][0]


def sparse(rows, values, table, **options):
    indices = torch.as_tensor(rows, device=table.device).view(1, -1)
    values = torch.as_tensor(values, dtype=table.dtype, device=table.device)
    return torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=False, **options)


def train(optimizers, lookups, steps=30, backward_passes=1):
    """Each optimizer looks up the same ids in its own way."""
    for _ in range(steps):
        first = table_of(optimizers[0])
        batches = torch.randint(len(first), (backward_passes, 5, 4), device=first.device)
        for optimizer, lookup in zip(optimizers, lookups, strict=True):
            optimizer.zero_grad()
            for ids in batches:
                lookup(table_of(optimizer), ids).sin().sum().backward()
            optimizer.step()


def our_bags(table, ids):
    return embedding_bag(table, ids, sparse_grad=True)


def their_bags(table, ids):
    return functional.embedding_bag(ids, table, mode="sum", sparse=True)


def assert_alike(ours, theirs):
    assert_close(table_of(ours), table_of(theirs))
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


# ---- Formulas ----


@each_setting
@pytest.mark.parametrize("lookup", [our_bags, their_bags])
@pytest.mark.parametrize("backward_passes", [1, 2])
def test_follows_pytorch(name, options, lookup, backward_passes, device):
    optimizers = pair(name, options, device)
    train(optimizers, [lookup, their_bags], 30, backward_passes)
    assert_alike(*optimizers)


@each_setting
@pytest.mark.parametrize("shape", [(), (7,), (256,), (3, 300), (4, 2, 16), (0, 3)])
def test_dense_gradients(name, options, shape, device):
    ours, theirs = pair(name, options, device, shape)
    for _ in range(5):
        grad = table_of(ours).grad = torch.randn_like(table_of(ours))
        table_of(theirs).grad = grad.to_sparse() if name == "SparseAdam" else grad
        ours.step()
        theirs.step()
    assert_alike(ours, theirs)


@each_setting
def test_a_gradient_with_two_sparse_dimensions(name, options, device):
    optimizers = pair(name, options, device)
    train(optimizers, [lambda table, ids: table.gather(0, ids, sparse_grad=True)] * 2, 5)
    assert_alike(*optimizers)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [1, 3, 8, 100, 1032])
def test_rowwise_adagrad(dtype, width, device):
    table = torch.randn(20, width, device=device).to(dtype).requires_grad_()
    optimizer = optim.Adagrad([table], 0.5, initial_accumulator_value=0.25, rowwise=True)
    sums = torch.full((20,), 0.25, dtype=torch.float64, device=device)
    for _ in range(5):
        table.grad = sparse(torch.randint(20, (15,)), torch.randint(-4, 5, (15, width)), table)
        grad = table.grad.double().to_dense()
        sums += grad.square().mean(1)
        want = table.detach() - 0.5 * grad / (sums.sqrt() + 1e-10)[:, None]
        optimizer.step()
        eps = torch.finfo(dtype).eps
        assert_close(table.detach().double(), want, rtol=eps, atol=4 * min(eps, 1e-7))
    assert_close(optimizer.state[table]["sum"], sums.to(torch.promote_types(dtype, torch.float32)))


@each_setting
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [3, 264])
def test_every_type_is_within_one_rounding(name, options, dtype, width, device):
    table = torch.randn(20, width, device=device).to(dtype).requires_grad_()
    exact = table.detach().double().requires_grad_()
    table.grad = sparse(torch.randint(20, (15,)), torch.randint(-4, 5, (15, width)), table)
    exact.grad = table.grad.double()
    getattr(optim, name)([table], **options).step()
    getattr(torch.optim, name)([exact], **options).step()
    eps = torch.finfo(dtype).eps
    assert_close(table.detach().double(), exact.detach(), rtol=eps, atol=8 * min(eps, 1e-7))


def test_repeats_merge_before_adagrad(device):
    table = torch.zeros(2, 1, device=device, requires_grad=True)
    table.grad, optimizer = sparse([0, 0], [[3], [1]], table), optim.Adagrad([table], 1)
    optimizer.step()
    assert (optimizer.state[table]["sum"].tolist(), table.tolist()) == ([[16], [0]], [[-1], [0]])


@each_optimizer
def test_any_layout_gives_the_same_bits(make, device):
    start, values = torch.randn(30, 8, device=device), torch.randn(20, 8, device=device)
    rows = torch.randint(30, (20,))

    def stepped(table, values):
        table.grad = sparse(rows, values, table)
        make([table], lr=0.1).step()
        return table

    want = stepped(start.clone(), values)
    for table, other in zip(layouts(start), layouts(values), strict=True):
        assert_same(stepped(table, other), want)


@each_optimizer
def test_a_step_without_rows_or_without_a_gradient(make, device):
    tables = [torch.ones(3, 2, device=device, requires_grad=True) for _ in range(2)]
    gather(tables[0], torch.tensor([-1], device=device), sparse_grad=True).sum().backward()
    assert make(tables).step(lambda: 7) == 7
    assert all(table.eq(1).all() for table in tables)


# ---- Half tables ----


@pytest.mark.parametrize("dtype", HALVES)
def test_small_steps_do_not_vanish(dtype, device):
    """Rounded to nearest, a bfloat16 row would stay at 1."""
    table = torch.ones(8, 256, dtype=dtype, device=device, requires_grad=True)
    table.grad = sparse(range(8), torch.ones(8, 256), table, is_coalesced=True)
    optimizer = optim.SGD([table], 0.001)
    for _ in range(1000):
        optimizer.step()
    assert abs(table.double().mean().item()) < 0.005
    assert table.double().std() < 0.1


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("start", [0, 1, -1, 2**-20, -3000])
@pytest.mark.parametrize("share", [-0.3, 0.05, 0.3, 0.7])
@pytest.mark.parametrize("width", [255, 256])
def test_rounding_picks_a_neighbour_without_bias(dtype, start, share, width, device):
    table = torch.full((200, width), start, dtype=dtype, device=device)
    toward = torch.tensor(math.copysign(math.inf, share), dtype=dtype)
    old, neighbour = table[0, 0].item(), table[0, 0].cpu().nextafter(toward).item()
    table.grad = sparse(range(200), torch.full_like(table, -math.copysign(1, share)), table)
    optim.SGD([table], abs(share * (neighbour - old))).step()
    moved = table == neighbour
    assert (moved | (table == old)).all()
    assert moved.double().mean().item() == pytest.approx(abs(share), abs=0.01)
    # Neither rows nor columns share their draws.
    assert max(moved.double().mean(dim).std() for dim in (0, 1)) < 0.05


@pytest.mark.parametrize("dtype", HALVES)
def test_rounding_keeps_special_values(dtype, device):
    start = torch.tensor([math.inf, -math.inf, math.nan, 0, -0.0, torch.finfo(dtype).max] * 50)
    table = start.to(device, dtype)
    table.grad = torch.zeros_like(table)
    optim.SGD([table]).step()
    assert_same(table, start.to(device, dtype))


def test_the_eps_of_adam_does_not_underflow(device):
    table = torch.full((1, 1), 0.5, dtype=torch.float16, device=device, requires_grad=True)
    table.grad = sparse([0], [[0]], table)
    optim.SparseAdam([table]).step()
    assert table.item() == 0.5


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_steps_repeat_their_bits_and_follow_the_seed(make, dtype, device):
    start = torch.randn(60, 8, device=device).to(dtype)
    ids = torch.randint(60, (3000, 4), device=device)

    def trained(seed):
        torch.manual_seed(seed)
        optimizer = make([table := start.clone().requires_grad_()])
        for _ in range(3):
            optimizer.zero_grad()
            our_bags(table, ids).sin().sum().backward()
            optimizer.step()
        return table.detach()

    assert_same(trained(1), trained(1))
    assert trained(1).equal(trained(2)) == (dtype == torch.float32)


# ---- Within PyTorch ----


def saved_and_loaded(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


@each_setting
def test_state_dicts_go_both_ways(name, options, device):
    optimizers = pair(name, options, device)
    train(optimizers, [our_bags, their_bags], 5)
    fresh = [type(one)([table_of(one)]) for one in optimizers]
    for new, old in zip(fresh, reversed(optimizers), strict=True):
        new.load_state_dict(saved_and_loaded(old.state_dict()))
    train(fresh, [our_bags, their_bags], 5)
    assert_alike(*fresh)
    assert all(fresh[0].param_groups[0][key] == value for key, value in options.items())


@each_optimizer
def test_a_half_table_keeps_float32_state(make, device):
    optimizer = make([table := torch.randn(40, 6, device=device).bfloat16().requires_grad_()])
    train([optimizer], [our_bags], 3)
    loaded = make([table])
    loaded.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    for other in (loaded, copy.deepcopy(optimizer)):
        assert_same(other.state_dict()["state"], optimizer.state_dict()["state"])
    tensors = [one for one in loaded.state[table].values() if torch.is_tensor(one)]
    assert all(one.dtype == torch.float32 for one in tensors)


@each_setting
def test_a_scheduler(name, options, device):
    optimizers = [*pair(name, copy.deepcopy(options) | {"lr": 0.1}, device)]
    schedulers = [torch.optim.lr_scheduler.StepLR(one, 2, 0.5) for one in optimizers]
    for _ in range(6):
        train(optimizers, [our_bags, their_bags], 1)
        for scheduler in schedulers:
            scheduler.step()
    assert_alike(*optimizers)


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_grad_scaler(make, dtype, device):
    """It skips the step that overflows, and the others are as without it."""
    ids, tables = torch.tensor([[0, 2, 2]], device=device), []
    for enabled, factors in ((True, [1, math.inf, 2]), (False, [1, 2])):
        torch.manual_seed(0)
        tables.append(table := torch.ones(3, 8, dtype=dtype, device=device, requires_grad=True))
        optimizer = make([table], lr=0.1)
        scaler = torch.amp.GradScaler(device.type, 1024, enabled=enabled)
        for factor in factors:
            optimizer.zero_grad()
            scaler.scale(our_bags(table, ids).float().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    assert_close(*tables)
    assert (tables[0][2] < 0.9).all()


def test_groups_and_a_compiled_step(device):
    first, second = (torch.zeros(2, 1, device=device, requires_grad=True) for _ in range(2))
    optimizer = optim.Adagrad([first], 1)
    optimizer.add_param_group({"params": second, "lr": 3, "rowwise": True})
    first.grad, second.grad = sparse([0], [[5]], first), sparse([1], [[5]], second)
    torch.compile(optimizer.step, backend="aot_eager")()
    assert (first.tolist(), second.tolist()) == ([[-1], [0]], [[0], [-3]])


def test_autograd_notices_a_step(device):
    table = torch.ones(2, 1, device=device, requires_grad=True)
    squares, table.grad = table.square(), sparse([0], [[1]], table)
    optim.SGD([table]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        squares.sum().backward()


def test_a_graph_replays_a_step_unless_it_counts_steps(cuda):
    table = torch.zeros(4, 8, device=cuda)
    table.grad, graph = torch.ones_like(table), torch.cuda.CUDAGraph()
    sgd, adam = optim.SGD([table], 1), optim.SparseAdam([table])
    with torch.cuda.graph(graph):
        sgd.step()
        with pytest.raises(RuntimeError, match=r"SparseAdam: .* outside the graph"):
            adam.step()
    graph.replay()
    graph.replay()
    assert table.eq(-2).all()


# ---- Bad input ----


@each_optimizer
@pytest.mark.parametrize("is_coalesced", [False, True])
@pytest.mark.parametrize("bad", [3, 2**32 + 1])
def test_a_bad_id_changes_no_other_row(make, is_coalesced, bad, device):
    memory = torch.zeros(5, 2, device=device)
    table = memory[:3].detach()
    table.grad = sparse([0, bad], torch.ones(2, 2), table, is_coalesced=is_coalesced)
    with pytest.raises(IndexError, match=f"holds {bad} at position 1"):  # noqa: PT012
        make([table]).step()
        scatterops.check()
    assert not memory[1:].any()
    assert device.type == "cuda" or not memory.any()


def test_a_gradient_that_is_wrongly_marked_as_coalesced(device):
    table = torch.zeros(3, 1, device=device)
    table.grad = sparse([1, 1], [[1], [1]], table, is_coalesced=True)
    with pytest.raises(IndexError, match="SGD: rows holds 1 at position 1, after 1"):  # noqa: PT012
        optim.SGD([table]).step()
        scatterops.check()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"dampening": 0.1}),
        ("SGD", {"nesterov": True}),
        ("SGD", {"weight_decay": 0.1}),
        ("SGD", {"lr": -1}),
        ("Adagrad", {"weight_decay": 0.1}),
        ("Adagrad", {"differentiable": True}),
        ("Adagrad", {"eps": math.nan}),
        ("SparseAdam", {"betas": (0.9, 1)}),
    ],
    ids=str,
)
def test_an_argument_is_refused_by_name(name, options):
    """Whether it is given, loaded or set later."""
    make, table = getattr(optim, name), torch.zeros(2, 1)
    message = f"{name}: {next(iter(options))} is"
    with pytest.raises(ValueError, match=message):
        make([table], **options)
    optimizer = make([table])
    state = optimizer.state_dict()
    state["param_groups"][0] |= options
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state)
    optimizer.step()
    optimizer.param_groups[0] |= options
    with pytest.raises(ValueError, match=message):
        optimizer.step()


def test_state_of_another_shape_is_refused():
    table = torch.zeros(3, 2)
    optimizer = optim.Adagrad([table], rowwise=True)
    with pytest.raises(ValueError, match=r"'sum' has shape \[3, 2\], .* \[3\] with rowwise=True"):
        optimizer.load_state_dict(torch.optim.Adagrad([table]).state_dict())
    assert optimizer.state[table]["sum"].shape == (3,)


def test_a_refused_step_changes_no_parameter():
    good, bad = torch.zeros(2), torch.zeros(2, dtype=torch.cfloat)
    good.grad, bad.grad = torch.ones_like(good), torch.ones_like(bad)
    with pytest.raises(TypeError, match=r"SGD: a parameter is torch\.complex64"):
        optim.SGD([good, bad]).step()
    with scatterops.portable(), pytest.raises(RuntimeError, match="SGD: it has no portable form"):
        optim.SGD([good]).step()
    assert not good.any()


def test_state_that_a_moved_model_has_left_behind_is_refused():
    model = torch.nn.Linear(2, 2)
    optimizer = optim.Adagrad(model.parameters())
    optimizer.share_memory()
    assert optimizer.state[model.weight]["sum"].is_shared()
    model.double()(torch.ones(2).double()).sum().backward()
    with pytest.raises(ValueError, match=r"the state 'sum' is torch\.float32 on cpu, but needs"):
        optimizer.step()
