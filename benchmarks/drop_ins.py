"""Rows that sum through `compat.torch_scatter`, whose original calls `scatter_add_` for that."""

from functools import partial

import torch
from torch import Tensor

from benchmarks.rows import Case, Inputs, K, M, Row, memory_limit
from scatterops.compat.torch_scatter import scatter_sum
from scatterops.compat.torch_scatter.utils import broadcast

BATCHES = 16


def batched(inputs: Inputs, width: int, by_element: bool = False) -> Case:
    length, size = inputs.count(256 * K), inputs.count(M // 64)
    src = torch.randn(BATCHES, length, width, device=inputs.device)
    shape = src.shape[: 2 + by_element]
    index = Inputs(inputs.device).ids(shape.numel(), size).view(shape)

    def peer() -> Tensor:
        return src.new_zeros(BATCHES, size, width).scatter_add_(1, broadcast(index, src, 1), src)

    ours = partial(scatter_sum, src, index, 1, dim_size=size)
    return Case(
        "scatter_sum",
        {},
        {"scatter_add_": peer},
        src.nbytes + index.nbytes + BATCHES * size * width * 4,
        memory_limit(index.numel(), BATCHES * size, src),
        ours,
        lambda: torch.testing.assert_close(ours(), peer(), atol=0.01, rtol=1e-4),
    )


def channels_first(inputs: Inputs, batches: int, channels: int, length: int) -> Case:
    """Forward and backward, as in pooling the points of each cloud into cells."""
    length, size = inputs.count(length), inputs.count(length // 16)
    src = torch.randn(batches, channels, length, device=inputs.device, requires_grad=True)
    index = torch.randint(size, (batches, 1, length), device=inputs.device)
    grad, expanded = src.new_empty(batches, channels, size).normal_(), index.expand_as(src)

    def ours() -> tuple[Tensor, ...]:
        total = scatter_sum(src, index, -1, dim_size=size)
        return total, *torch.autograd.grad(total, src, grad)

    def peer() -> tuple[Tensor, ...]:
        total = src.new_zeros(batches, channels, size).scatter_add_(2, expanded, src)
        return total, *torch.autograd.grad(total, src, grad)

    return Case(
        "scatter_sum",
        {},
        {"scatter_add_": peer},
        2 * (src.nbytes + index.nbytes + grad.nbytes),
        memory_limit(index.numel(), batches * size, src),
        ours,
        lambda: torch.testing.assert_close(ours(), peer(), atol=0.01, rtol=1e-4),
    )


ROWS = [
    Row(
        "drop-in-broadcast",
        "torch_scatter's sum of [16, 64, 50k] by a [16, 1, 50k] index, forward and backward",
        partial(channels_first, batches=16, channels=64, length=50 * K),
        wall=True,
        in_manual=True,
    ),
    Row(
        "drop-in-broadcast-small",
        "torch_scatter's sum of [8, 32, 4k] by an [8, 1, 4k] index, forward and backward",
        partial(channels_first, batches=8, channels=32, length=4 * K),
        wall=True,
    ),
    Row(
        "drop-in",
        "torch_scatter's sum of [16, 256k, 64], an id for each row",
        partial(batched, width=64),
    ),
    Row(
        "drop-in-elements",
        "torch_scatter's sum of [16, 256k, 4], an id for each element",
        partial(batched, width=4, by_element=True),
        in_manual=True,
    ),
]
