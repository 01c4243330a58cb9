"""`torch.func`, forward mode and activation checkpointing."""

from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import scatterops
from models import each_model, inputs, with_gradient
from scatterops import gather, reference, scatter


def both(model, device):
    """Rows, and the model as a function of them alone: ours, and then the reference's."""
    src, ids, size = inputs(device, 7, 4)
    return src, *(partial(model, ops, ids=ids, size=size) for ops in (scatterops, reference))


def loss_of(function):
    return lambda *arguments: function(*arguments).sin().sum()


def samples(device):
    src, ids, sizes = zip(*(inputs(device) for _ in range(3)), strict=True)
    return torch.stack(src), torch.stack(ids), sizes[0]


@each_model
@pytest.mark.parametrize("dims", [(0, None), (2, None), (0, 0), (1, 1), (None, 0)], ids=str)
def test_vmap(model, dims, device):
    *batches, size = samples(device)
    pairs = list(zip(batches, dims, strict=True))
    given = [batch[0] if dim is None else batch.movedim(0, dim) for batch, dim in pairs]

    def sample(ops, src, ids):
        # An update needs a target that is batched if its index is.
        src = src + 0 * ids[:, None]
        return model(ops, src, ids, size)

    want = [
        with_gradient(partial(sample, reference), *(b[0 if d is None else at] for b, d in pairs))
        for at in range(3)
    ]
    values, grads = map(torch.stack, zip(*want, strict=True))
    ours = partial(sample, scatterops)
    grad = grads.sum(0) if dims[0] is None else grads.movedim(0, dims[0])
    assert_close(with_gradient(torch.vmap(ours, dims), *given), (values, grad))
    assert_close(torch.vmap(func.grad(loss_of(ours)), dims)(*given), grads)


def test_vmap_shares_rows_among_indices(device):
    (src, *_), ids, size = samples(device)

    def sample(ops, ids):
        return ops.gather(src[:size], ids) + ops.gather(ops.scatter(src, ids, 0, size), ids)

    want = torch.stack([sample(reference, one) for one in ids])
    assert_close(torch.vmap(partial(sample, scatterops))(ids), want)


@pytest.mark.parametrize("bad", [2, -2])
@pytest.mark.parametrize("call", [gather, partial(scatter, dim_size=2)], ids=["gather", "scatter"])
def test_a_bad_id_does_not_reach_the_next_sample(call, bad, device):
    ids = torch.tensor([[0, bad], [0, 1]], device=device)
    with pytest.raises(IndexError, match="index holds"):  # noqa: PT012
        torch.vmap(call)(torch.ones(2, 2, device=device), ids)
        scatterops.check()


@each_model
def test_first_derivatives(model, device):
    src, ours, theirs = both(model, device)
    want, tangent = jacobian(theirs, src), torch.randn_like(src)
    along = (theirs(src), (want * tangent).sum((-2, -1)))
    assert_close(func.jacrev(ours)(src), want)
    assert_close(func.jacfwd(ours)(src), want)
    assert_close(func.jvp(ours, (src,), (tangent,)), along)
    with forward_ad.dual_level():
        dual = ours(forward_ad.make_dual(src, tangent))
        assert_close(tuple(forward_ad.unpack_dual(dual)), along)


@each_model
def test_second_derivatives(model, device):
    src, ours, theirs = both(model, device)
    want = hessian(loss_of(theirs), src)
    for outer in (func.jacrev, func.jacfwd):
        for inner in (func.jacrev, func.jacfwd):
            assert_close(outer(inner(loss_of(ours)))(src), want)


@each_model
def test_batched_backward(model, device):
    src, ours, theirs = both(model, device)
    assert_close(jacobian(ours, src, vectorize=True), jacobian(theirs, src))


@each_model
def test_functionalize(model, device):
    src, ours, theirs = both(model, device)
    assert_close(func.functionalize(ours)(src), theirs(src))


@each_model
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(model, reentrant, device):
    src, ours, theirs = both(model, device)
    saving = partial(checkpoint, ours, use_reentrant=reentrant)
    assert_close(with_gradient(saving, src), with_gradient(theirs, src))


@each_model
def test_autocast_and_inference_mode(model, device):
    src, ours, theirs = both(model, device)
    want = with_gradient(theirs, src := src.float())
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(with_gradient(ours, src), want)
    with torch.inference_mode():
        assert_close(ours(src.clone()), want[0])


@each_model
def test_vmap_of_no_samples(model, device):
    src, ids, size = inputs(device)
    batch = src.expand(0, -1, -1)
    got = torch.vmap(lambda src: model(scatterops, src, ids, size))(batch)
    assert got.shape == (0, *model(reference, src, ids, size).shape)


@each_model
@pytest.mark.parametrize("compiles", [False, True])
def test_a_hook_may_hand_back_strided_copies(model, compiles, device):
    """A compiled graph saves a `Groups`' buffers too."""

    def strided(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    function, arguments = partial(model, scatterops), inputs(device)
    if compiles:
        torch.compiler.reset()
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), strided):
        got = with_gradient(function, *arguments)
    assert_close(got, with_gradient(partial(model, reference), *arguments))
