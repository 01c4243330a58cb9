"""Makes the table and the plot of docs/benchmarks.md from a run's JSON."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

START, END = "<!-- results -->\n", "<!-- end of results -->\n"
COLUMNS = ["Row", "Workload", "Ours", "Fastest peer", "Speed-up", "Floors", "Target", "Memory"]


def fastest_peer(row: dict[str, Any]) -> tuple[str, float]:
    return min(row["peers_us"].items(), key=lambda peer: peer[1])


def cells(row: dict[str, Any]) -> list[str]:
    ours, (peer_name, peer) = row["ours_us"], fastest_peer(row)
    speedup, floors = peer / ours, ours / max(row["floor_us"], 0.1)
    target = memory = ""
    if least := row["target_speedup"]:
        target = f"{least:.3g}x" + ("" if speedup >= least else ", **missed**")
    elif most := row["target_floors"]:
        target = f"{most} floors" + ("" if floors <= most else ", **missed**")
    elif most := row["target_us"]:
        target = f"{most} us" + ("" if ours <= most else ", **missed**")
    if row["extra_bytes"] is not None:
        share = row["extra_bytes"] / row["limit_bytes"]
        memory = f"{share:.0%}" + ("" if share <= 1 else ", **missed**")
    figures = [f"{ours:,.0f}", f"{peer:,.0f} `{peer_name}`", f"{speedup:.2f}x", f"{floors:.2f}"]
    return [row["name"], row["workload"], *figures, target, memory]


def table(results: dict[str, Any]) -> str:
    sizes = f", sizes divided by {results['shrink']}" if results["shrink"] > 1 else ""
    caption = (
        f"{results['device']}, PyTorch {results['torch']}{sizes}. "
        f"Copy rate {results['copy_gb_per_s']:,.0f} GB/s. Times are in microseconds."
    )
    lines = [COLUMNS, ["---"] * len(COLUMNS), *map(cells, results["rows"])]
    return caption + "\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot(results: dict[str, Any], path: Path) -> None:
    rows = results["rows"][::-1]
    places = range(len(rows))
    ours = [row["ours_us"] for row in rows]
    peers = [fastest_peer(row)[1] for row in rows]
    figure = Figure(figsize=(9, 1.2 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.hlines(places, ours, peers, color="lightgray", zorder=1)
    axes.scatter(ours, places, color="tab:blue", label="scatterops", zorder=3)
    axes.scatter(peers, places, color="tab:orange", marker="s", label="fastest PyTorch peer")
    axes.scatter([row["floor_us"] for row in rows], places, c="black", marker="|", label="floor")
    axes.set_yticks(places, [f"{row['name']}: {row['workload']}" for row in rows])
    axes.set(xscale="log", xlabel="microseconds (less is better)", title=results["device"])
    axes.grid(axis="x", which="both", alpha=0.2)
    figure.legend(loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, help="JSON; the .md and .png beside it are written")
    path = parser.parse_args(argv).results
    results, page = json.loads(path.read_text()), path.with_suffix(".md")
    before, _, rest = (page.read_text() if page.exists() else "").partition(START)
    page.write_text(before + START + table(results) + END + rest.partition(END)[2])
    plot(results, path.with_suffix(".png"))


if __name__ == "__main__":
    main()
