"""Times the calls of a training step beside PyTorch's, by the host's clock, over a grid of sizes.

Small calls are bound by Python and by launches, which the kernels' own times do not show.
"""

import argparse
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm

import scatterops
from benchmarks.rows import Inputs, K, M
from benchmarks.wall_time import wall_microseconds

LENGTHS, WIDTHS, SPREADS = (20 * K, 500 * K, 8 * M), (1, 3, 16, 64), ("uniform", "skewed")
ENTRIES_PER_GROUP = 16
BATCHES = 400  # of different sizes: more than any of the library's caches of shapes holds
LOOP_SECONDS = 0.008

Cell = dict[str, Any]


@dataclass
class Batch:
    """The inputs of a call, with everything that a peer could prepare beforehand."""

    rows: Tensor  # [length, width]
    table: Tensor  # [size, width]
    index: Tensor

    def __post_init__(self) -> None:
        self.shape, self.size = tuple(self.table.shape), len(self.table)
        self.expanded = self.index[:, None].expand_as(self.rows)


def plain_sum(batch: Batch, rows: Tensor) -> Tensor:
    return rows.new_zeros(*batch.shape).scatter_add_(0, batch.expanded, rows)


def plain_mean(batch: Batch, rows: Tensor) -> Tensor:
    ones = rows.new_ones(len(batch.index))
    counts = rows.new_zeros(batch.size).scatter_add_(0, batch.index, ones)
    return plain_sum(batch, rows) / counts.clamp_(min=1)[:, None]


def plain_reduce(reduce: str, batch: Batch, rows: Tensor) -> Tensor:
    zeros = rows.new_zeros(*batch.shape)
    return zeros.scatter_reduce_(0, batch.expanded, rows, reduce, include_self=False)


# For each operation, ours and then the peers. Each takes a batch, and its rows or its table.
WAYS: dict[str, dict[str, Callable[[Batch, Tensor], Tensor]]] = {
    "sum": {
        "ours": lambda b, rows: scatterops.scatter(rows, b.index, 0, b.size),
        "scatter_add_": lambda b, rows: rows.new_zeros(*b.shape).scatter_add_(0, b.expanded, rows),
        "index_add_": lambda b, rows: rows.new_zeros(*b.shape).index_add_(0, b.index, rows),
    },
    "gather": {
        "ours": lambda b, table: scatterops.gather(table, b.index),
        "index_select": lambda b, table: table.index_select(0, b.index),
        "gather": lambda b, table: table.gather(0, b.expanded),
        "embedding": lambda b, table: torch.embedding(table, b.index),
    },
    "mean": {
        "ours": lambda b, rows: scatterops.scatter(rows, b.index, 0, b.size, "mean"),
        "scatter_add_ twice": plain_mean,
        "scatter_reduce_": partial(plain_reduce, "mean"),
    },
    "max": {
        "ours": lambda b, rows: scatterops.scatter(rows, b.index, 0, b.size, "max"),
        "scatter_reduce_": partial(plain_reduce, "amax"),
    },
    "assign": {
        "ours": lambda b, rows: scatterops.scatter(rows, b.index, 0, b.size, "assign"),
        "index_copy_": lambda b, rows: rows.new_zeros(*b.shape).index_copy_(0, b.index, rows),
    },
    "scatter_": {
        "ours": lambda b, rows: scatterops.scatter_(b.table, rows, b.index),
        "scatter_add_": lambda b, rows: b.table.scatter_add_(0, b.expanded, rows),
        "index_add_": lambda b, rows: b.table.index_add_(0, b.index, rows),
    },
}
TRAINING, CHANGING, FORWARD = (
    "forward and backward",
    "forward and backward, changing sizes",
    "forward only",
)
PANELS = [
    *itertools.product(["sum", "gather", "mean", "max"], [TRAINING]),
    *itertools.product(["sum", "gather"], [CHANGING]),
    *itertools.product(["sum", "gather", "mean", "max", "assign", "scatter_"], [FORWARD]),
]


def make_batch(inputs: Inputs, length: int, width: int, spread: str) -> Batch:
    index = inputs.ids(length, length // ENTRIES_PER_GROUP, spread)
    # No column repeats a value or holds a 0, as PyTorch shares the gradient of a tied maximum.
    order = torch.randperm(len(index), device=inputs.device)[:, None]
    ranks = (order + 7919 * torch.arange(width, device=inputs.device)) % len(index)
    rows = (ranks + 1) / len(index)
    return Batch(rows, inputs.values(length // ENTRIES_PER_GROUP, width), index)


def calls(operation: str, mode: str, whole: Batch) -> dict[str, Callable[[], Any]]:
    batches = [whole]
    if mode == CHANGING:
        lengths = [max(len(whole.index) - less, 1) for less in range(BATCHES)]
        batches = [Batch(whole.rows[:n], whole.table, whole.index[:n]) for n in lengths]
    steps = []
    for batch in batches:
        source, grad = batch.rows, batch.table
        if operation == "gather":
            source, grad = grad, source
        steps.append((batch, source.detach().requires_grad_(mode != FORWARD), grad))

    def call_of(way: Callable[[Batch, Tensor], Tensor]) -> Callable[[], Any]:
        if mode == FORWARD:
            return partial(way, *steps[0][:2])
        turns = itertools.cycle(steps)

        def step() -> Any:
            batch, source, grad = next(turns)
            return torch.autograd.grad(way(batch, source), source, grad)

        return step

    return {name: call_of(way) for name, way in WAYS[operation].items()}


def check(operation: str, functions: dict[str, Callable[[], Any]], batch: Batch) -> None:
    """Against the first peer. That lets any duplicate win an assignment, so there the reference
    stands in for it."""
    if operation == "assign":
        wanted = scatterops.reference.scatter(batch.rows, batch.index, 0, batch.size, "assign")
        torch.testing.assert_close(functions["ours"](), wanted)
        return
    results = []
    for function in list(functions.values())[:2]:
        if operation == "scatter_":
            batch.table.zero_()
        result = function()
        results.append(result.clone() if operation == "scatter_" else result)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def measure(inputs: Inputs, lengths: list[int]) -> list[Cell]:
    torch.manual_seed(0)
    cells = []
    for length, width, spread in tqdm(
        list(itertools.product(lengths, WIDTHS, SPREADS)), unit="cell"
    ):
        batch = make_batch(inputs, length, width, spread)
        for operation, mode in PANELS:
            functions = calls(operation, mode, batch)
            check(operation, functions, batch)
            times = wall_microseconds(functions, inputs.device, loop_seconds=LOOP_SECONDS)
            ours, (peer, best) = times.pop("ours"), min(times.items(), key=lambda one: one[1])
            place = {"length": length, "width": width, "ids": spread}
            figures = {"ours_us": round(ours, 1), "peer_us": round(best, 1), "peer": peer}
            cells.append({"operation": operation, "mode": mode, **place, **figures})
    return cells


def speed_ups(cells: list[Cell], operation: str, mode: str) -> Tensor:
    """By width, and then by length and ids."""
    own = [cell for cell in cells if (cell["operation"], cell["mode"]) == (operation, mode)]
    own.sort(key=lambda cell: (cell["width"], cell["length"]))
    return torch.tensor([cell["peer_us"] / cell["ours_us"] for cell in own]).view(len(WIDTHS), -1)


def plot(results: dict[str, Any], path: Path) -> None:
    cells = results["cells"]
    lengths = sorted({cell["length"] for cell in cells})
    names = [f"{length // M}M" if length >= M else f"{length // K}k" for length in lengths]
    figure = Figure(figsize=(13, 12), layout="constrained")
    panels = figure.subplots(4, 3, sharex=True, sharey=True)
    for axes, (operation, mode) in zip(panels.flat, PANELS, strict=True):
        ratios = speed_ups(cells, operation, mode)
        image = axes.imshow(ratios.numpy(), cmap="RdBu", norm=LogNorm(0.25, 4), aspect="auto")
        for y, x in itertools.product(*map(range, ratios.shape)):
            ink = "white" if ratios[y, x] > 2.5 else "black"
            axes.text(x, y, f"{ratios[y, x]:.2f}", ha="center", va="center", c=ink)
        axes.set_title(f"{operation}: {mode}", size=10)
        axes.set_xticks(range(ratios.shape[1]), map("\n".join, itertools.product(names, SPREADS)))
        axes.set_yticks(range(len(WIDTHS)), WIDTHS)
    figure.supxlabel(f"entries, {ENTRIES_PER_GROUP} to a group, and their ids")
    figure.supylabel("width of a row")
    figure.suptitle(f"Speed-up in wall time over PyTorch {results['torch']}, {results['device']}")
    figure.colorbar(
        image, ax=panels, shrink=0.5, ticks=[0.25, 0.5, 1, 2, 4], format="%gx"
    ).minorticks_off()
    figure.savefig(path, dpi=90)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("output", type=Path, help="the JSON file to write; the .png goes beside it")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument(
        "--lengths", type=int, nargs="+", default=LENGTHS, help="numbers of entries"
    )
    options = parser.parse_args(argv)
    name = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    about = {"device": name, "torch": torch.__version__}
    cells = measure(Inputs(torch.device(options.device)), options.lengths)
    lines = ",\n".join(map(json.dumps, cells))
    options.output.write_text(f'{json.dumps(about)[:-1]}, "cells": [\n{lines}\n]}}\n')
    plot({**about, "cells": cells}, options.output.with_suffix(".png"))
    for operation, mode in PANELS:
        ratios = speed_ups(cells, operation, mode)
        print(f"{operation}, {mode}: least {ratios.min():.2f}x, median {ratios.median():.2f}x")


if __name__ == "__main__":
    main()
