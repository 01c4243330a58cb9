"""Molecular dynamics of an argon crystal, with a Lennard-Jones potential in a periodic cell.

    python examples/potential.py --repeats 6 --steps 500

It prints the total energy, which the integration should conserve. Units are eV, Å and atomic mass.
"""

import argparse

import torch
from torch import Tensor

import scatterops

EPSILON, SIGMA, MASS, LATTICE_CONSTANT = 0.0104, 3.4, 39.95, 5.26
CUTOFF = 8.5
TIME_STEP = 0.5  # about 5 fs
THERMAL_ENERGY = 0.005  # kT at about 58 K


def crystal(repeats: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The positions and the cell of a face-centred cubic crystal."""
    basis = torch.tensor([[0, 0, 0], [0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]])
    corners = torch.cartesian_prod(*[torch.arange(repeats)] * 3)
    positions = (corners[:, None] + basis).flatten(0, 1).to(device, torch.float64)
    cell = torch.eye(3, dtype=torch.float64, device=device) * repeats
    return positions * LATTICE_CONSTANT, cell * LATTICE_CONSTANT


def pair_energy(distance: Tensor | float) -> Tensor | float:
    attraction = (SIGMA / distance) ** 6
    return 4 * EPSILON * (attraction**2 - attraction)


def energy_and_forces(positions: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    positions = positions.detach().requires_grad_()
    src, dst, shifts = scatterops.radius_search(positions, CUTOFF, cell=cell)
    vectors = positions[src] + shifts.to(cell.dtype) @ cell - positions[dst]
    # Each pair comes twice. The constant makes its energy 0 where it leaves the list.
    energy = (pair_energy(vectors.norm(dim=1)) - pair_energy(CUTOFF)).sum() / 2
    return energy.detach(), -torch.autograd.grad(energy, positions)[0]


def simulate(repeats: int, steps: int, device: torch.device) -> Tensor:
    """Gives the potential and the kinetic energy of an atom, after each step of velocity Verlet."""
    torch.manual_seed(0)
    positions, cell = crystal(repeats, device)
    velocities = torch.randn_like(positions) * (THERMAL_ENERGY / MASS) ** 0.5
    _, forces = energy_and_forces(positions, cell)
    energies = []
    for step in range(steps):
        velocities += forces * (TIME_STEP / 2 / MASS)
        positions += velocities * TIME_STEP  # atoms may leave the cell
        potential, forces = energy_and_forces(positions, cell)
        velocities += forces * (TIME_STEP / 2 / MASS)
        kinetic = MASS / 2 * velocities.square().sum()
        energies.append(torch.stack([potential, kinetic]) / len(positions))
        if step % 50 == 0:
            print(f"step {step}: {energies[-1].sum():.6f} eV an atom")
    return torch.stack(energies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=4, help="unit cells along each side")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.repeats < 1 or options.steps < 1:
        parser.error("--repeats and --steps need to be 1 or more")
    simulate(options.repeats, options.steps, torch.device(options.device))


if __name__ == "__main__":
    main()
