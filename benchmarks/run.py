"""Checks and times benchmark rows beside their peers and the copy rate, and writes JSON."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

import scatterops
from benchmarks import (
    attention,
    bags,
    drop_ins,
    edges,
    gather,
    groups,
    histogram,
    indexing,
    neighbors,
    networks,
    padding,
    pairs,
    report,
    scatter,
    statistics,
    voxels,
)
from benchmarks.options import add_common_options
from benchmarks.rows import Case, Inputs, M, Row, extra_bytes
from benchmarks.wall_time import wall_microseconds
from scatterops._debug.check import before_call, compare
from scatterops._debug.timing import median_microseconds

FAMILIES = {
    "Graph networks": networks,
    "Gather": gather,
    "Scatter": scatter,
    "Groups": groups,
    "Edges": edges,
    "Attention and messages": attention,
    "Embedding tables": bags,
    "Statistics": statistics,
    "Padding": padding,
    "Voxels": voxels,
    "Neighbors": neighbors,
    "ONNX indexing": indexing,
    "Histograms": histogram,
    "Many tensors": pairs,
    "Drop-ins": drop_ins,
}
ROWS = {row.name: row for family in FAMILIES.values() for row in family.ROWS}
FAMILY_OF = {row.name: title for title, family in FAMILIES.items() for row in family.ROWS}


def copy_rate(inputs: Inputs) -> float:
    """Bytes read and written in a microsecond, by a copy of 2 GiB."""
    src = inputs.values(4 * M, 128)
    copy = partial(torch.empty_like(src).copy_, src)
    return 2 * src.nbytes / median_microseconds(copy, inputs.device)


def check(case: Case, ours: Callable[[], Any]) -> None:
    if case.check:
        case.check()
        return
    before = dict(before_call(case.operation, case.arguments))
    if "deterministic" in before:
        before["deterministic"] = True  # holds atomics too to the tighter bound
    compare(case.operation, ours(), before)
    scatterops.check()


def measure(row: Row, inputs: Inputs, rate: float) -> dict[str, Any]:
    torch.manual_seed(0)
    case = row.build(inputs)
    ours, device = case.call(), inputs.device
    with case.setting():
        check(case, ours)
        extra = extra_bytes(ours) if device.type == "cuda" else None
        calls = {"ours": ours, **case.peers}
        if row.wall:
            times = wall_microseconds(calls, device)
        else:
            times = {name: median_microseconds(call, device) for name, call in calls.items()}
    return {
        "name": row.name,
        "family": FAMILY_OF.get(row.name),
        "workload": row.workload,
        "in_manual": row.in_manual,
        "wall_time": row.wall,
        "ours_us": round(times.pop("ours"), 1),
        "peers_us": {name: round(time, 1) for name, time in times.items()},
        "floor_us": round(case.moved_bytes / rate, 1),
        "extra_bytes": extra,
        "limit_bytes": case.memory_limit,
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument(
        "rows",
        nargs="*",
        help=f"of {' '.join(ROWS)}; default: all, or on the CPU a selection",
    )
    add_common_options(parser)
    parser.add_argument("--shrink", type=int, help="divides the sizes (default: 16 on the CPU)")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"no row is called {', '.join(unknown)}")

    on_cuda = options.device == "cuda"
    inputs = Inputs(
        torch.device(options.device), options.shrink or (1 if on_cuda else 16), options.data
    )
    rate = copy_rate(inputs)
    results: dict[str, Any] = {
        "device": torch.cuda.get_device_name()
        if on_cuda
        else f"CPU, {torch.get_num_threads()} threads",
        "torch": torch.__version__,
        "build": scatterops.build_info(),
        "shrink": inputs.shrink,
        "real_data": options.data is not None,
        "copy_gb_per_s": round(rate / 1e3, 1),
        "rows": [],
    }
    usual = [name for name, row in ROWS.items() if on_cuda or row.on_cpu]
    for name in (progress := tqdm(options.rows or usual, unit="row")):
        progress.set_description(name)
        results["rows"].append(measure(ROWS[name], inputs, rate))
        if options.output:  # after each row, so that an interrupted run keeps what it has
            options.output.write_text(json.dumps(results, indent=1) + "\n")
    print(report.table(results["rows"]))


if __name__ == "__main__":
    main()
