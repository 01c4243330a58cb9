"""Estimates a training step of a sharded table on many GPUs, from what one GPU can measure.

Each rank has a shard and a batch of the size of the large benchmark table's. The script counts the
rows that one rank's batch needs from the others, and times an Adagrad step through a one-rank
`Exchange` that fetches as many distinct rows. It adds the time of the transfers at assumed rates.
"""

import argparse

import torch
from torch import Tensor, distributed

import scatterops
from benchmarks.bags import LARGE
from benchmarks.rows import Inputs
from benchmarks.wall_time import wall_microseconds
from scatterops.distributed import Exchange

GPUS_IN_A_NODE = 8


def step_microseconds(table: Tensor, ids: Tensor) -> float:
    optimizer = scatterops.optim.Adagrad([table])
    grad = torch.randn(len(ids), table.size(1), device=table.device)

    def step() -> None:
        optimizer.zero_grad()
        exchange = Exchange(ids, [len(table)])
        rows = exchange.fetch(table, sparse_grad=True)
        scatterops.embedding_bag(rows, exchange.index).backward(grad)
        optimizer.step()

    return wall_microseconds({"step": step}, table.device)["step"]


def estimate(inputs: Inputs, table: Tensor, ranks: int, spread: str, rates: list[float]) -> str:
    """A line of the result, for rank 0. `rates` are in GB/s: within its node, and beyond."""
    length = inputs.count(LARGE.bags) * LARGE.bag_length
    ids = inputs.ids(length * inputs.shrink, LARGE.rows * ranks, spread)
    distinct, numbers = ids.unique(return_inverse=True)
    owners = distinct // len(table)
    counts = (
        int(((owners > 0) & (owners < GPUS_IN_A_NODE)).sum()),
        int((owners >= GPUS_IN_A_NODE).sum()),
    )
    row_bytes = ids.itemsize + 2 * table[0].nbytes  # its id, its values and its gradient
    transfers = sum(
        count * row_bytes / (rate * 1e3) for count, rate in zip(counts, rates, strict=True)
    )
    same_pattern = torch.randperm(len(table), device=table.device)[numbers]
    local = step_microseconds(table, same_pattern.view(-1, LARGE.bag_length))
    numbers = (f"{one:,.0f}" for one in (len(distinct), *counts, local, local + transfers))
    return f"| {ranks} | {spread} | {' | '.join(numbers)} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exchange", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divides the sizes")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64])
    parser.add_argument(
        "--rates",
        type=float,
        nargs=2,
        default=[300, 40],
        help="GB/s that a GPU sends within its node, and to other nodes",
    )
    options = parser.parse_args(argv)
    torch.manual_seed(0)
    inputs, backend = (
        Inputs(torch.device(options.device), options.shrink),
        "gloo" if options.device == "cpu" else "nccl",
    )
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    table = inputs.values(LARGE.rows, LARGE.width).requires_grad_()
    print(
        "| GPUs | Ids | Distinct rows | From the same node | From other nodes "
        "| Step without transfers | Estimated step |"
    )
    print("| --- " * 7 + "|")
    for ranks in options.ranks:
        for spread in ("uniform", "Zipf"):
            print(estimate(inputs, table, ranks, spread, options.rates), flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
