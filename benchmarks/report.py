"""Writes the table of docs/benchmarks.md from a run's JSON."""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

START, END = "<!-- results -->\n", "<!-- end of results -->\n"
COLUMNS = ["Workload", "Timed", "scatterops", "Fastest peer", "Speed-up"]


def cells(row: dict[str, Any]) -> list[str]:
    ours, (name, peer) = row["ours_us"], min(row["peers_us"].items(), key=lambda peer: peer[1])
    timed = "wall" if row["wall_time"] else "kernels"
    return [row["workload"], timed, f"{ours:,.0f}", f"{peer:,.0f} ({name})", f"{peer / ours:.2f}x"]


def table(rows: list[dict[str, Any]]) -> str:
    lines = [COLUMNS, ["---"] * len(COLUMNS)]
    for family, members in itertools.groupby(rows, lambda row: row["family"]):
        lines += [[f"**{family}**", *[""] * (len(COLUMNS) - 1)], *map(cells, members)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, help="JSON; the .md beside it is rewritten")
    path = parser.parse_args(argv).results
    results, page = json.loads(path.read_text()), path.with_suffix(".md")
    sizes = f", sizes divided by {results['shrink']}" if results["shrink"] > 1 else ""
    caption = f"{results['device']}, PyTorch {results['torch']}{sizes}. Times are in microseconds."
    rows = table([row for row in results["rows"] if row["in_manual"]])
    before, _, rest = (page.read_text() if page.exists() else "").partition(START)
    page.write_text(f"{before}{START}{caption}\n\n{rows}{END}{rest.partition(END)[2]}")


if __name__ == "__main__":
    main()
