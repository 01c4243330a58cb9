"""What the notebooks share: inputs that suit the machine, and plots of measured cases."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from matplotlib import pyplot

from benchmarks.rows import Case, Inputs, Row
from benchmarks.run import copy_rate, measure

Builds = Mapping[Any, Callable[[Inputs], Case]]

CPU_SHRINK = 256


class Bench:
    """Measures at full size on a GPU, and otherwise on the CPU at a small one."""

    def __init__(self) -> None:
        on_cuda, data = torch.cuda.is_available(), os.environ.get("SCATTEROPS_DATA")
        device = torch.device("cuda" if on_cuda else "cpu")
        self.inputs = Inputs(device, 1 if on_cuda else CPU_SHRINK, Path(data) if data else None)
        self.rate = copy_rate(self.inputs)
        self.name = (
            torch.cuda.get_device_name() if on_cuda else f"CPU, sizes divided by {CPU_SHRINK}"
        )

    def __repr__(self) -> str:
        return f"{self.name}; PyTorch {torch.__version__}; copies {self.rate / 1e3:,.0f} GB/s"

    def plot(self, across: str, panels: Mapping[str, Builds], wall: bool = False) -> None:
        """Checks and times each case. Numbers along `across` make curves, and names make dots."""
        figure, row = pyplot.subplots(
            1, len(panels), figsize=(1 + 4.5 * len(panels), 4), sharey=True, squeeze=False
        )
        for axes, (title, builds) in zip(row[0], panels.items(), strict=True):
            rows = [Row(title, across, build, wall=wall) for build in builds.values()]
            results = [measure(one, self.inputs, self.rate) for one in rows]
            places, named = list(builds), isinstance(next(iter(builds)), str)
            line = "" if named else "-"
            axes.plot(places, [one["ours_us"] for one in results], f"o{line}", label="scatterops")
            for peer in dict.fromkeys(name for one in results for name in one["peers_us"]):
                times = [one["peers_us"].get(peer, torch.nan) for one in results]
                axes.plot(places, times, f"s{line}", fillstyle="none", label=peer)
            floors = [one["floor_us"] for one in results]
            axes.plot(places, floors, "k_" if named else "k:", markersize=16, label="floor")
            axes.set(title=title, xlabel=across, yscale="log")
            if not named:
                axes.set_xscale("log", base=2)
            axes.grid(alpha=0.2)
            axes.legend(fontsize="small")
        row[0, 0].set_ylabel("microseconds (less is better)")
        figure.suptitle(self.name)
        figure.tight_layout()
        pyplot.show()
