"""Times `gather` and the sum beside PyTorch over a grid of shapes and ids, and draws a heat map."""

import argparse
import itertools
import json
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm

import scatterops
from benchmarks.rows import Inputs
from scatterops._debug.timing import microseconds

WIDTHS = (1, 3, 16, 33, 100, 1024)
LENGTHS = (10**3, 3 * 10**4, 10**6, 10**7, 10**8)
IDS = [
    (1, "equal"),
    *itertools.product([10**3], ["uniform", "Zipf", "sorted"]),
    *itertools.product([10**5, 10**7], ["uniform", "Zipf", "sorted", "equal"]),
]
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
OPERATIONS = ("gather", "sum")
MAX_BYTES = 8 << 30  # of a cell's rows, groups and ids in float32
# Contended atomics can take a peer minutes. So it first takes these parts of a long index. If
# one takes three times our time for the whole, its time is left at that lower bound.
LONG, PARTS = 10**4, (10_000, 300, 20)

Cell = dict[str, Any]


def widths_for(length: int, size: int) -> list[int]:
    return [width for width in WIDTHS if 4 * width * (length + size) + 8 * length < MAX_BYTES]


def timed(function: Callable[[], Tensor], device: torch.device) -> float:
    """The median of 3 to 9 runs after the first, or the lesser of two that take over 5 ms each."""
    first = microseconds(function, device, 1)[0]
    runs = 1 if first > 5e3 else min(max(int(3e3 / first), 3), 9)
    median = statistics.median(microseconds(function, device, runs))
    return round(min(first, median) if runs == 1 else median, 1)


def peer_time(operation: Callable[[int], Tensor], index: Tensor, ours: float) -> tuple[float, bool]:
    """Of an operation on so many entries, and whether it was cut short."""
    for part in (*(PARTS if len(index) >= LONG else ()), 1):
        time = timed(partial(operation, len(index) // part), index.device)
        if time > 3 * ours:
            break
    return time, part > 1


def measure(index: Tensor, size: int, width: int) -> list[Cell]:
    """Values are -1, 0 and 1, so that float32 sums are exact in any order."""
    device, cells = index.device, []
    values = torch.randint(-1, 2, (len(index), width), dtype=torch.float32, device=device)
    sums = values.new_zeros(size, width).index_add_(0, index, values)
    for name, dtype in DTYPES.items():
        src, table = values.to(dtype), sums.to(dtype)
        for operation, (ours, *peers) in calls(src, table, index).items():
            if not torch.equal(ours(), table if operation == "sum" else table[index]):
                raise RuntimeError(f"{operation} is wrong for {name} {list(src.shape)}, {size}")
            time = timed(ours, device)
            peer, cut_short = min(peer_time(peer, index, time) for peer in peers)
            times = {"ours_us": time, "peer_us": peer, "peer_cut_short": cut_short}
            cells.append({"operation": operation, "dtype": name, "width": width, **times})
    return cells


def calls(src: Tensor, table: Tensor, index: Tensor) -> dict[str, list[Callable[..., Tensor]]]:
    """Ours, and then the peers, which take the first `n` entries."""
    expanded = index[:, None].expand_as(src)
    return {
        "gather": [
            lambda: scatterops.gather(table, index),
            lambda n: table.index_select(0, index[:n]),
        ],
        "sum": [
            lambda: scatterops.scatter(src, index, 0, len(table)),
            lambda n: torch.zeros_like(table).index_add_(0, index[:n], src[:n]),
            lambda n: torch.zeros_like(table).scatter_add_(0, expanded[:n], src[:n]),
        ],
    }


def sweep(inputs: Inputs) -> list[Cell]:
    torch.manual_seed(0)
    cells = []
    for length, (size, spread) in tqdm(list(itertools.product(LENGTHS, IDS)), unit="index"):
        index, place = (
            inputs.ids(length, size, spread),
            {"length": length, "size": size, "ids": spread},
        )
        for width in widths_for(length, size):
            cells += [{**place, **cell} for cell in measure(index, inputs.count(size), width)]
    return cells


def ratio(cell: Cell) -> float:
    return cell["peer_us"] / cell["ours_us"]


def plot(results: dict[str, Any], path: Path) -> None:
    cells = results["cells"]
    rows = sorted({(cell["width"], cell["length"]) for cell in cells})
    figure = Figure(figsize=(13, 15), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    for axes, kind in zip(panels.flat, itertools.product(OPERATIONS, DTYPES), strict=True):
        ratios = torch.full((len(rows), len(IDS)), torch.nan)
        for cell in (one for one in cells if (one["operation"], one["dtype"]) == kind):
            y, x = (
                rows.index((cell["width"], cell["length"])),
                IDS.index((cell["size"], cell["ids"])),
            )
            value = ratios[y, x] = ratio(cell)
            ink = "white" if value > 5 else "black"
            axes.text(
                x,
                y,
                f"{'>' * cell['peer_cut_short']}{value:.{int(value < 10)}f}",
                ha="center",
                va="center",
                size=8,
                c=ink,
            )
        image = axes.imshow(ratios.numpy(), cmap="RdBu", norm=LogNorm(0.1, 10), aspect="auto")
        axes.set_title(", ".join(kind))
        axes.set_xticks(range(len(IDS)), [f"{size:,} {ids}" for size, ids in IDS], rotation=90)
        axes.set_yticks(range(len(rows)), [f"{length:,} x {width}" for width, length in rows])
    figure.supxlabel("groups, and their ids")
    figure.supylabel("entries x width")
    figure.suptitle(f"Speed-up over PyTorch {results['torch']}, {results['device']}")
    figure.colorbar(image, ax=panels, shrink=0.4)
    figure.savefig(path, dpi=90)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("output", type=Path, help="the JSON file to write; the .png goes beside it")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divides the entries and the groups")
    options = parser.parse_args(argv)
    name = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    about = {"device": name, "torch": torch.__version__, "shrink": options.shrink}
    cells = sweep(Inputs(torch.device(options.device), options.shrink))
    lines = ",\n".join(map(json.dumps, cells))
    options.output.write_text(f'{json.dumps(about)[:-1]}, "cells": [\n{lines}\n]}}\n')
    plot({**about, "cells": cells}, options.output.with_suffix(".png"))
    slower = [cell for cell in cells if ratio(cell) < 0.9]
    print(f"{len(slower)} of {len(cells)} results are under 0.9x", *slower, sep="\n")


if __name__ == "__main__":
    main()
