"""`scatterops.nn`, against `torch.nn`."""

import pickle
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import scatterops
from bags import BAG_REDUCTIONS, rows_and_values
from shipping import each_way, needs_torchscript

ROWS, WIDTH = 30, 5
OPTIONS = [{}, {"padding_idx": 3}, {"padding_idx": -1}, {"max_norm": 1.5, "norm_type": 4}]


def both(name, device, **options):
    """Ours and PyTorch's, with the same weights, of which the padding row is not zeros."""
    ours, theirs = (
        getattr(library.nn, name)(ROWS, WIDTH, **options, device=device, dtype=torch.float64)
        for library in (scatterops, torch)
    )
    torch.nn.init.normal_(theirs.weight)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def assert_train_alike(ours, theirs, make_batch):
    for _ in range(20):
        batch = make_batch()
        results = [module(*batch) for module in (ours, theirs)]
        assert_close(*results)
        for module, result in zip((ours, theirs), results, strict=True):
            module.zero_grad()
            result.sin().sum().backward()
            with torch.no_grad():
                module.weight -= 0.1 * module.weight.grad.to_dense()
        assert ours.weight.grad.is_sparse == ours.sparse
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    "options", [*OPTIONS, {"scale_grad_by_freq": True, "padding_idx": 0}], ids=str
)
@pytest.mark.parametrize("sparse", [False, True])
def test_embedding(options, sparse, device):
    ours, theirs = both("Embedding", device, **options)
    ours.sparse = sparse  # which PyTorch lacks beside some of the options
    assert_train_alike(ours, theirs, lambda: [torch.randint(ROWS, (4, 2, 7), device=device)])


@pytest.mark.parametrize("options", [*OPTIONS, {"include_last_offset": True}], ids=str)
@pytest.mark.parametrize("mode", BAG_REDUCTIONS)
@pytest.mark.parametrize("sparse", [False, True])
def test_embedding_bag(options, mode, sparse, device):
    ours, theirs = both("EmbeddingBag", device, mode=mode, **options)
    ours.sparse = sparse
    offsets = torch.tensor([0, 3, 3, 20, 40][: 4 + ours.include_last_offset], device=device)

    def ragged():
        weights = [torch.randn(40, dtype=torch.float64, device=device)] * (mode == "sum")
        return torch.randint(ROWS, (40,), device=device), offsets, *weights

    assert_train_alike(ours, theirs, ragged)
    theirs.include_last_offset = False  # with it, PyTorch 2.6 loses the last row of a matrix
    assert_train_alike(ours, theirs, lambda: [torch.randint(ROWS, (6, 4), device=device)])


def test_bags_scale_their_gradient_by_frequency(device):
    bags = scatterops.nn.EmbeddingBag(4, 1, mode="sum", scale_grad_by_freq=True, sparse=True)
    out = bags.to(device)(torch.tensor([[1, 1, 3], [1, -1, 1]], device=device))
    out.backward(out.new_tensor([[2], [10]]))
    rows, values = rows_and_values(bags.weight.grad)
    assert (rows.tolist(), values.tolist()) == ([1, 3], [[(2 + 2 + 10 + 10) / 4], [2]])


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_pretrained_pickled_and_compiled(name, device):
    table, ids = torch.randn(ROWS, WIDTH, device=device), torch.randint(ROWS, (3, 4), device=device)
    ours, theirs = (
        getattr(library.nn, name).from_pretrained(table, padding_idx=int(ids[0, 0]), sparse=True)
        for library in (scatterops, torch)
    )
    loaded = pickle.loads(pickle.dumps(ours))
    assert type(loaded) is getattr(scatterops.nn, name)
    torch.compiler.reset()
    assert_close(torch.compile(loaded, fullgraph=True, backend="aot_eager")(ids), theirs(ids))


@pytest.mark.parametrize("options", [{"padding_idx": 0}, {"scale_grad_by_freq": True}], ids=str)
def test_options_do_not_hide_bad_ids(options):
    embedding = scatterops.nn.Embedding(5, 1, **options)
    for ids in (torch.tensor([1.9]), torch.tensor([True]), [1]):
        with pytest.raises(TypeError, match="Embedding: input is"):
            embedding(ids)
    with pytest.raises(IndexError, match="holds 9 at position 3"):
        embedding(torch.tensor([1, 1, 1, 9, 2]))


def test_short_ids_do_not_wrap_onto_the_padding_row():
    embedding = scatterops.nn.Embedding(300, 1, padding_idx=257)
    assert_close(embedding(torch.tensor([1], dtype=torch.uint8)), embedding.weight[1:2])


def test_options_leave_out_ids_in_no_bag(device):
    table = torch.tensor([[9.0], [-2], [-torch.inf], [9]], device=device)
    ids, offsets = (torch.tensor(one, device=device) for one in ([1, 2, 1, 3, 99], [0, 1, 2]))
    make = partial(
        scatterops.nn.EmbeddingBag.from_pretrained, freeze=False, include_last_offset=True
    )
    by_frequency = make(table, scale_grad_by_freq=True)
    out = by_frequency(ids, offsets)
    out[0].backward()
    assert (out.tolist(), by_frequency.weight.grad[1].item()) == ([[-2], [-torch.inf]], 1)
    make(table, max_norm=1)(ids, offsets[:2])
    assert table.flatten().tolist() == pytest.approx([9, -1, -torch.inf, 9])


@needs_torchscript
def test_torchscript_refuses_a_module_by_name():
    with pytest.raises(RuntimeError, match="EmbeddingBag: TorchScript cannot compile it"):
        torch.jit.script(scatterops.nn.EmbeddingBag(3, 1))


@each_way
def test_the_modules_ship(ship):
    ours, theirs = both("EmbeddingBag", "cpu", padding_idx=3, sparse=True)
    ours.float().requires_grad_(False)
    example, other = (torch.randint(ROWS, (bags, 4)) for bags in (5, 9))
    assert_close(ship(ours, (example,))(other)[0], theirs(other).float())
