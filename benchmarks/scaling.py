"""Runs a row of each family on the GPU at its size and at ten times that, and prints the growth."""

import argparse
from fractions import Fraction

import torch

from benchmarks.rows import Inputs, Row
from benchmarks.run import ROWS
from scatterops._debug.timing import median_microseconds

NAMES = (
    *("gather-narrow", "sum", "sum-scalars-zipf", "rank", "voxels-batch", "pad", "keys"),
    *("scatter-nd", "histogram-normal", "copy-many-large", "messages", "softmax"),
    *("radius-256k", "radius-256k-periodic"),
)


def costs(row: Row, inputs: Inputs) -> tuple[float, int]:
    """Microseconds, and the peak of memory beyond the inputs."""
    torch.manual_seed(0)
    ours = row.build(inputs).call()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    ours()
    peak = torch.cuda.max_memory_allocated() - before
    return median_microseconds(ours, inputs.device), peak


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, help="divides the sizes")
    sizes = [Fraction(parser.parse_args(argv).shrink, growth) for growth in (1, 10)]
    print("| Row | Microseconds | At ten times | Growth of time | Of memory |")
    print("| --- | --- | --- | --- | --- |")
    for name in NAMES:
        (time, peak), (later, higher) = (
            costs(ROWS[name], Inputs(torch.device("cuda"), shrink)) for shrink in sizes
        )
        memory = f"{higher / peak:.1f}x" if peak else f"{higher} bytes"
        print(f"| {name} | {time:,.0f} | {later:,.0f} | {later / time:.1f}x | {memory} |")


if __name__ == "__main__":
    main()
