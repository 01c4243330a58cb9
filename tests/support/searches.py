"""The table of point sets that both devices search and sample."""

from dataclasses import dataclass

import pytest
import torch


@dataclass(frozen=True)
class Scene:
    name: str
    sizes: tuple  # of its clouds
    radius: float
    dims: int = 3
    spread: str = "uniform"
    queries: tuple | None = None  # the sizes of their clouds

    def _rows(self, sizes, device, dtype):
        rows = torch.rand(sum(sizes), self.dims, dtype=torch.float64) * 10
        if self.spread == "lattice":  # many ties, and equal points
            rows = rows.floor()
        elif self.spread == "scan":  # dense near the origin
            rows = (rows - 5) * torch.rand(len(rows), 1) ** 3 * 20
        elif self.spread == "equal":
            rows[len(rows) // 10 :] = 1
        elif self.spread == "far apart":
            rows[::2] += 3e4
            rows[1] = -6e4
        elif self.spread == "not finite":
            rows[::7, -1], rows[3::50, 0] = torch.nan, -torch.inf
        return rows.to(dtype).to(device)

    def _batch(self, sizes, device):
        if len(self.sizes) == 1:
            return None
        return torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).to(device)

    def arguments(self, device, dtype=torch.float32):
        given = {"points": self._rows(self.sizes, device, dtype)}
        given["batch"] = self._batch(self.sizes, device)
        if self.queries is not None:
            given["queries"] = self._rows(self.queries, device, dtype)
            given["query_batch"] = self._batch(self.queries, device)
        return given


SCENES = [
    Scene("no points", (0,), 1),
    Scene("one point", (1,), 1),
    Scene("no queries", (40,), 3, queries=(0,)),
    Scene("only queries", (0,), 3, queries=(5,)),
    Scene("one leaf", (32,), 5),
    Scene("radius 0", (100,), 0, spread="lattice"),
    Scene("all pairs", (150,), 99),
    Scene("molecules", (3, 0, 31, 33, 1, 70, 0, 20) * 6, 4),
    Scene("a line", (900,), 0.1, 1),
    Scene("a plane", (1100,), 0.7, 2),
    Scene("ties", (1500,), 2, spread="lattice"),
    Scene("equal points", (400,), 1, spread="equal"),
    Scene("not finite", (700, 300), 2, spread="not finite"),
    Scene("far apart", (1200,), 2, spread="far apart"),
    Scene("sorted on both devices", (300, 5, 4200, 255, 256, 0, 1300), 1.5, spread="scan"),
    Scene("queries", (500, 0, 90, 800), 2, queries=(30, 9, 0, 200, 4)),
    Scene("queries in a large cloud", (34_000,), 0.6, queries=(70,)),
    Scene("4 dimensions", (130, 3, 0, 200), 4, 4, "lattice"),
    Scene("70 dimensions", (150, 140), 32, 70, "not finite", (45, 20)),
]
each_scene = pytest.mark.parametrize("scene", SCENES, ids=lambda one: one.name.replace(" ", "_"))

CUBE = [[10, 0, 0], [0, 10, 0], [0, 0, 10]]
TRICLINIC = [[7, 0, 1], [3, 8, 0], [-2, 4, 9]]
# Each has its cell, which axes are periodic, its number of atoms, and a radius.
CRYSTALS = {
    "cube": (CUBE, True, 150, 3),
    "triclinic": (TRICLINIC, True, 100, 4),
    "smaller than the radius": ([[2, 0, 0], [1, 2, 0], [0.5, 0.5, 3]], True, 5, 5.1),
    "skewed": ([[4, 0, 0], [29, 5, 0], [-13, 11, 6]], True, 12, 4),
    "left-handed": ([[0, 6, 0], [6, 0, 1], [1, 0, 6]], True, 40, 4),
    "slab": (TRICLINIC, [True, False, True], 100, 5),
    "slab with no third vector": ([[6, 1, 1], [2, 6, 0], [0, 0, 0]], [True, True, False], 60, 6),
    "wire": (TRICLINIC, [False, False, True], 60, 11),
    "open": (TRICLINIC, False, 60, 9),
}
each_crystal = pytest.mark.parametrize("crystal", CRYSTALS)


def crystal_arguments(name, device, dtype=torch.float32):
    """The atoms are not wrapped into the cell."""
    cell, pbc, atoms, radius = CRYSTALS[name]
    points = (torch.rand(atoms, 3, dtype=torch.float64) * 25 - 12).to(device, dtype)
    return {"points": points, "radius": radius, "cell": points.new_tensor(cell), "pbc": pbc}
