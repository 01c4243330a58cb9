"""Bags, and the optimizers that train their tables."""

from functools import partial

import torch

from scatterops import optim

BAG_REDUCTIONS = ["sum", "mean", "max"]
OPTIMIZERS = {
    "SGD": optim.SGD,
    "Adagrad": optim.Adagrad,
    "rowwise": partial(optim.Adagrad, rowwise=True),
    "SparseAdam": optim.SparseAdam,
}


def random_offsets(length, bags, device):
    """Of bags of any lengths. Some ids at either end may be in none."""
    return torch.randint(length + 1, (bags + 1,)).sort().values.to(device)


def rows_and_values(grad):
    """Of a sparse gradient, which must have each row once, and say so."""
    rows = grad.indices()[0]
    assert (rows.diff() > 0).all()
    return rows, grad.values()
