"""Times a training step of unchanged PyG models under `patch_pyg`, beside PyG's own best ways."""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric import nn as pyg
from torch_geometric.utils import add_self_loops, remove_self_loops, to_torch_csr_tensor

from benchmarks.networks import CLASSES, HEADS, WIDTH, step
from benchmarks.options import add_common_options
from benchmarks.rows import Inputs, K, M
from benchmarks.wall_time import wall_microseconds
from scatterops.compat import patch_pyg

EDGE_WIDTH = 16  # of GINE's edge features
WARM_UP_SECONDS = 0.02
OURS, OURS_COMPILED = "patched", "patched, compiled"
EAGER, COMPILED, SPARSE = "PyG", "PyG, compiled", "PyG, sparse"


# ---- Models ----


def perceptron(inputs: int = WIDTH) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))


FUSED_LAYERS: dict[str, Callable[..., nn.Module]] = {
    "GCN": partial(pyg.GCNConv, WIDTH, WIDTH),
    "GraphSAGE": partial(pyg.SAGEConv, WIDTH, WIDTH),
    "GIN": lambda: pyg.GINConv(perceptron()),
    "GINE": lambda: pyg.GINEConv(perceptron(), edge_dim=EDGE_WIDTH),
    "GAT": partial(pyg.GATConv, WIDTH, WIDTH // HEADS, HEADS),
    "GATv2": partial(pyg.GATv2Conv, WIDTH, WIDTH // HEADS, HEADS),
    "Transformer": partial(pyg.TransformerConv, WIDTH, WIDTH // HEADS, HEADS),
}
# These show what the patch does to a layer that it does not fuse.
OTHER_LAYERS: dict[str, Callable[..., nn.Module]] = {
    "ResGated": partial(pyg.ResGatedGraphConv, WIDTH, WIDTH),
    "TAG": partial(pyg.TAGConv, WIDTH, WIDTH, 1),
    "Edge": lambda: pyg.EdgeConv(nn.Linear(2 * WIDTH, WIDTH)),
}
LAYERS = FUSED_LAYERS | OTHER_LAYERS
WITH_SPARSE_PRODUCT = ("GCN", "GraphSAGE", "GIN")
WITH_LOOPS = ("GAT", "GATv2")


class Network(nn.Module):
    def __init__(self, kind: str, **options: Any) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([LAYERS[kind](**options) for _ in range(3)])

    def forward(self, x: Tensor, *edges: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = layer(x, *edges).relu()
        return self.layers[-1](x, *edges)


# ---- Graphs ----

# The nodes and edges of each graph. Without real data, random edges stand in for two of them.
SIZES = {"cora": (2_708, 10_556), "tolokers": (11_758, 1_038_000), "hubs": (128 * K, 4 * M)}
GRAPHS = ["molecules", *SIZES]


def molecules(count: int) -> tuple[int, Tensor]:
    """Each is a tree of 15 to 35 atoms, with two more bonds that close rings."""
    bonds, first = [], 0
    for atoms in torch.randint(15, 36, (count,)).tolist():
        later = torch.arange(1, atoms)
        earlier = (later - torch.randint(1, 4, later.shape)).clamp(min=0)
        bonds += [torch.stack([later, earlier]) + first, torch.tensor([[0, 6], [5, 11]]) + first]
        first += atoms
    ends = torch.cat(bonds, 1)
    return first, torch.cat([ends, ends.flip(0)], 1)


def graphs(name: str, inputs: Inputs) -> list[tuple[int, Tensor]]:
    """The nodes and the edge_index of each batch."""
    if name == "molecules":
        return [molecules(inputs.count(128)) for _ in range(16)]
    nodes, length = SIZES[name]
    if name != "hubs" and inputs.data is not None and inputs.shrink == 1:
        file = np.load(inputs.data / "graphs" / f"{name}.npz")
        return [(nodes, torch.from_numpy(file["edge_index"]).long())]
    spread = "hubs" if name == "hubs" else "uniform"
    return [(inputs.count(nodes), torch.stack([inputs.ids(length, nodes, spread) for _ in "sd"]))]


class Batch(NamedTuple):
    x: Tensor
    edge_index: Tensor
    edge_attr: tuple[Tensor, ...]  # one tensor, or none
    labels: Tensor


def batches(kind: str, graph: str, inputs: Inputs) -> list[Batch]:
    torch.manual_seed(0)
    normal = partial(torch.randn, device=inputs.device)
    return [
        Batch(
            normal(nodes, WIDTH),
            ends.to(inputs.device),
            (normal(ends.shape[1], EDGE_WIDTH),) if kind == "GINE" else (),
            torch.randint(CLASSES, (nodes,), device=inputs.device),
        )
        for nodes, ends in graphs(graph, inputs)
    ]


# ---- The ways to take a step ----


def as_given(batch: Batch) -> Tensor:
    return batch.edge_index.detach()  # a new tensor, so that no grouping of it is kept yet


def with_loops(batch: Batch) -> Tensor:
    return add_self_loops(remove_self_loops(batch.edge_index)[0], num_nodes=len(batch.x))[0]


def as_matrix(batch: Batch) -> Tensor:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that sparse tensors are in beta
        return to_torch_csr_tensor(batch.edge_index.flip(0), size=len(batch.x))


def stepper(network: Any, data: list[Batch], form: Callable[[Batch], Tensor]) -> Callable[[], Any]:
    """A single graph is brought into its `form` once, and a mini-batch in each step."""
    turns, fixed = itertools.cycle(data), form(data[0]) if len(data) == 1 else None

    def take_step() -> Any:
        batch = next(turns)
        edges = form(batch) if fixed is None else fixed
        return step(network, batch.x, (edges, *batch.edge_attr), batch.labels)

    return take_step


def ways(kind: str, graph: str, inputs: Inputs, compiles: bool) -> dict[str, Callable[[], Any]]:
    """The eager model has PyG's defaults. The others are helped as a user could help them: GCN
    caches its weights on a fixed graph, and GAT's self loops are added once for all layers."""
    data = batches(kind, graph, inputs)
    options = {"cached": len(data) == 1} if kind == "GCN" else {}
    options |= {"add_self_loops": False} if kind in WITH_LOOPS else {}
    form = with_loops if kind in WITH_LOOPS else as_given
    eager = Network(kind).to(inputs.device)
    steps = {name: stepper(eager, data, as_given) for name in (OURS, EAGER)}
    if kind in WITH_SPARSE_PRODUCT:
        steps[SPARSE] = stepper(Network(kind, **options).to(inputs.device), data, as_matrix)
    if compiles:
        helped = Network(kind, **options).to(inputs.device)
        with patch_pyg():
            stepper(helped, data, form)()  # fills GCN's cache, which the compiler would trace
        compiled = torch.compile(helped, dynamic=len(data) > 1)
        steps |= {name: stepper(compiled, data, form) for name in (OURS_COMPILED, COMPILED)}
    return steps


# ---- Measuring ----


@contextlib.contextmanager
def warmed_up(way: str, take_step: Callable[[], Any], device: torch.device) -> Iterator[None]:
    """Every way takes untimed steps first. Removing the patch has freed its groupings, and the
    previous way has filled the processor's caches, which slows the next few steps."""
    with patch_pyg() if way in (OURS, OURS_COMPILED) else contextlib.nullcontext():
        end = time.perf_counter() + WARM_UP_SECONDS
        while time.perf_counter() < end:
            take_step()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        yield


def peak_bytes(take_step: Callable[[], Any]) -> tuple[Any, int]:
    """A step's results, and its peak of GPU memory beyond the model and its inputs."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return take_step(), torch.cuda.max_memory_allocated() - before


def assert_agree(got: tuple[Tensor, ...], wanted: tuple[Tensor, ...]) -> None:
    """The outputs, and all gradients as one vector."""
    for ours, exact in zip(
        *[(out, torch.cat([one.flatten() for one in grads])) for out, *grads in (got, wanted)],
        strict=True,
    ):
        assert (ours - exact).norm() < 2e-3 * exact.norm()


def measure(kind: str, graph: str, inputs: Inputs, compiles: bool, turns: Any = None) -> Any:
    """`turns` is a barrier and a lock, with which processes compile together but time alone."""
    all_ready, alone = turns or (None, contextlib.nullcontext())
    on_cuda, firsts = inputs.device.type == "cuda", {}
    try:
        steps = ways(kind, graph, inputs, compiles)
        for name, setting in ((COMPILED, contextlib.nullcontext), (OURS_COMPILED, patch_pyg)):
            if name in steps:
                with setting():
                    firsts[name] = steps[name]()
                    for _ in range(16 if graph == "molecules" else 0):  # any size may recompile
                        steps[name]()
                torch.cuda.empty_cache()
    finally:
        if all_ready:
            all_ready.wait()
    with alone:
        first_step = peak_bytes if on_cuda else lambda take_step: (take_step(), None)
        wanted, their_bytes = first_step(steps[EAGER])
        with patch_pyg():
            firsts[OURS], our_bytes = first_step(steps[OURS])
        for got in firsts.values():
            assert_agree(got, wanted)
        settings = {name: partial(warmed_up, name, steps[name], inputs.device) for name in steps}
        times = wall_microseconds(steps, inputs.device, settings)
        torch.cuda.empty_cache()
    return {
        "layer": kind,
        "graph": graph,
        "us": {name: round(us) for name, us in times.items()},
        "peak_bytes": {OURS: our_bytes, EAGER: their_bytes},
    }


def measure_compiled(cells: list[Any], inputs: Inputs, jobs: int) -> Iterator[Any]:
    """Each cell has a process of its own, so that no model's compilation affects another's."""
    context = multiprocessing.get_context("spawn")
    for first in range(0, len(cells), jobs):
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        together = cells[first : first + jobs]
        with context.Manager() as manager:
            turns = manager.Barrier(len(together)), manager.Lock()
            with ProcessPoolExecutor(len(together), context) as pool:
                futures = [pool.submit(measure, *one, inputs, True, turns) for one in together]
                yield from (one.result() for one in as_completed(futures) if not one.exception())
                for future in futures:  # a failure is raised last, so that the others are kept
                    future.result()


# ---- Results ----


def speed_up(cell: dict[str, Any], ours: str = OURS, peers: Any = (EAGER, COMPILED, SPARSE)) -> Any:
    return min(cell["us"][name] for name in peers if name in cell["us"]) / cell["us"][ours]


def table(cells: list[dict[str, Any]]) -> str:
    """Speed-ups over eager PyG, over its best way and, if compiled, over compiled PyG."""
    names = list(dict.fromkeys(cell["graph"] for cell in cells))
    lines = [["Layer", *names], ["---"] * (len(names) + 1)]
    for kind, own in itertools.groupby(cells, lambda cell: cell["layer"]):
        lines.append([kind, *[" / ".join(f"{one:.2f}" for one in ratios(cell)) for cell in own]])
    fused = [cell for cell in cells if cell["layer"] in FUSED_LAYERS]
    by_graph = [_means([cell for cell in fused if cell["graph"] == name]) for name in lines[0][1:]]
    lines.append(["**Fused layers, geometric mean**", *by_graph])
    rows = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"{rows}\nOver all graphs, those means are {_means(fused)}.\n" if fused else rows


def _means(cells: list[dict[str, Any]]) -> str:
    columns = zip(*map(ratios, cells), strict=True)
    return " / ".join(f"{statistics.geometric_mean(column):.2f}" for column in columns)


def plot(cells: list[dict[str, Any]]) -> Any:
    """A figure with a panel for each graph, and in it the time of each way for each layer."""
    from matplotlib import pyplot

    names = list(dict.fromkeys(cell["graph"] for cell in cells))
    size = 1 + 3.5 * len(names), 4
    figure, (row,) = pyplot.subplots(1, len(names), figsize=size, sharey=True, squeeze=False)
    for axes, name in zip(row, names, strict=True):
        own = [cell for cell in cells if cell["graph"] == name]
        for way in dict.fromkeys(way for cell in cells for way in cell["us"]):
            times = [cell["us"].get(way, torch.nan) for cell in own]
            style = {"marker": "o"} if OURS in way else {"marker": "s", "fillstyle": "none"}
            axes.plot([cell["layer"] for cell in own], times, linestyle="", label=way, **style)
        axes.set(title=name, yscale="log")
        axes.tick_params("x", rotation=60)
        axes.grid(alpha=0.2)
    row[0].set_ylabel("microseconds a step (less is better)")
    row[0].legend(fontsize="small")
    figure.tight_layout()
    return figure


def ratios(cell: dict[str, Any]) -> list[float]:
    found = [speed_up(cell, OURS, [EAGER])]
    if cell["layer"] in FUSED_LAYERS:
        found.append(speed_up(cell))
    if COMPILED in cell["us"]:
        found.append(speed_up(cell, OURS_COMPILED, [COMPILED]))
    return found


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pyg_models", description=__doc__)
    add_common_options(parser)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--graphs", nargs="+", choices=GRAPHS, default=GRAPHS)
    parser.add_argument("--shrink", type=int, default=1, help="divides the sizes")
    parser.add_argument("--eager", action="store_true", help="compile nothing")
    parser.add_argument("--jobs", type=int, default=1, help="models that compile at once")
    options = parser.parse_args(argv)
    inputs = Inputs(torch.device(options.device), options.shrink, options.data)
    cells = list(itertools.product(options.layers, options.graphs))
    compiled = [] if options.eager else [cell for cell in cells if cell[0] in FUSED_LAYERS]
    measured = itertools.chain(
        measure_compiled(compiled, inputs, options.jobs),
        (measure(*cell, inputs, False) for cell in cells if cell not in compiled),
    )
    on_cuda = options.device == "cuda"
    results: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if on_cuda else f"{torch.get_num_threads()} threads",
        "torch": torch.__version__,
        "shrink": options.shrink,
        "real_data": options.data is not None,
        "cells": [],
    }
    for cell in measured:
        print(cell["layer"], cell["graph"], cell["us"], flush=True)
        results["cells"].append(cell)
        results["cells"].sort(key=lambda one: cells.index((one["layer"], one["graph"])))
        if options.output:  # after each cell, so that an interrupted run keeps what it has
            options.output.write_text(json.dumps(results, indent=1) + "\n")
    print(table(results["cells"]))


if __name__ == "__main__":
    main()
