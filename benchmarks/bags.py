"""Rows that look up bags in an embedding table, and that train it."""

import argparse
import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import scatterops
from benchmarks.rows import Case, Inputs, K, M, Row
from benchmarks.wall_time import wall_microseconds

BYTES_PER_ID = 48
BATCHES = 4  # that calls take in turn
# How often each step must move a row that it touches: the table's, and its state's.
ROW_MOVES = {None: 1, "SGD": 3, "Adagrad": 5, "SparseAdam": 7}


@dataclass(frozen=True)
class Shape:
    rows: int
    width: int
    bags: int
    bag_length: int


LARGE, SMALL = Shape(10 * M, 128, 64 * K, 32), Shape(M, 64, 4 * K, 8)


def stepper(
    library: Any, optimizer: str | None, table: Tensor, batches: list[Tensor], grad: Tensor
) -> Callable[[], Tensor]:
    """A forward pass without a gradient or, with an optimizer, a whole training step. `library` is
    torch or scatterops."""
    bags = library.nn.EmbeddingBag.from_pretrained(
        table, optimizer is None, mode="sum", sparse=True
    )
    length = len(batches[0])
    offsets = torch.arange(0, length, length // len(grad), device=table.device)
    turns = itertools.cycle(batches)
    if optimizer is None:
        return lambda: bags(next(turns), offsets)
    updater = getattr(library.optim, optimizer)(bags.parameters(), lr=1 / 64)

    def step() -> Tensor:
        updater.zero_grad()
        out = bags(next(turns), offsets)
        out.backward(grad)
        updater.step()
        return out.detach()

    return step


def batches_and_grad(inputs: Inputs, shape: Shape, spread: str) -> tuple[list[Tensor], Tensor]:
    """The gradient holds integers, whose sums are the same in any order."""
    length = inputs.count(shape.bags) * shape.bag_length
    ids = inputs.ids(BATCHES * length * inputs.shrink, shape.rows, spread)
    return [*ids.view(BATCHES, length)], inputs.values(shape.bags, shape.width).round()


def table_case(inputs: Inputs, shape: Shape, spread: str, optimizer: str | None) -> Case:
    if shape is SMALL and inputs.shrink == 16:  # the CPU takes it whole
        inputs = replace(inputs, shrink=1)
    warnings.filterwarnings("ignore", "Sparse invariant checks")  # from torch.optim
    table, (batches, grad) = (
        inputs.values(shape.rows, shape.width),
        batches_and_grad(inputs, shape, spread),
    )
    tables = table, table.clone()
    ours, theirs = (
        stepper(library, optimizer, own, batches, grad)
        for library, own in zip((scatterops, torch), tables, strict=True)
    )
    touched = batches[0].unique()

    def check() -> None:
        torch.testing.assert_close(ours(), theirs(), atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(*(own[touched] for own in tables), atol=1e-3, rtol=1e-3)

    moved = ROW_MOVES[optimizer] * len(touched) * table[0].nbytes
    moved += (batches[0].nbytes + grad.nbytes) * (1 if optimizer is None else 2)
    peers = {"EmbeddingBag" if optimizer is None else "sparse EmbeddingBag": theirs}
    return Case("embedding_bag", {}, peers, moved, BYTES_PER_ID * len(batches[0]), ours, check)


def row(shape: Shape, spread: str, optimizer: str | None) -> Row:
    name = f"table-{(optimizer or 'forward').lower()}"
    name += "-small" if shape is SMALL else "-zipf" * (spread == "Zipf")
    workload = (
        f"{f'{optimizer} step' if optimizer else 'Lookup'}: {shape.bags // K}k bags of "
        f"{shape.bag_length} in {shape.rows // M}M x {shape.width}, {spread} ids"
    )
    build = partial(table_case, shape=shape, spread=spread, optimizer=optimizer)
    return Row(name, workload, build, wall=True, in_manual=True, on_cpu=True)


ROWS = [
    *(row(LARGE, spread, optimizer) for optimizer in ROW_MOVES for spread in ("uniform", "Zipf")),
    *(row(SMALL, "Zipf", optimizer) for optimizer in (None, "SGD", "Adagrad")),
]


def growth(inputs: Inputs, shape: Shape, spread: str, optimizer: str | None) -> float:
    """How many times longer a call takes on a table of ten times the rows."""
    times = []
    for sized in (shape, replace(shape, rows=10 * shape.rows)):
        batches, grad = batches_and_grad(inputs, sized, spread)
        call = stepper(scatterops, optimizer, inputs.values(sized.rows, sized.width), batches, grad)
        times.append(wall_microseconds({"call": call}, inputs.device)["call"])
        del call
    return times[1] / times[0]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bags", description=growth.__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divides the sizes")
    options = parser.parse_args(argv)
    inputs = Inputs(torch.device(options.device), options.shrink)
    for optimizer in ROW_MOVES:
        # With the state, only narrower rows fit in 80 GiB.
        large = LARGE if optimizer in (None, "SGD") else replace(LARGE, width=32)
        for shape, spread in ((large, "uniform"), (large, "Zipf"), (SMALL, "Zipf")):
            ratio = growth(inputs, shape, spread, optimizer)
            print(f"{row(shape, spread, optimizer).workload}: {ratio:.2f}x", flush=True)


if __name__ == "__main__":
    main()
