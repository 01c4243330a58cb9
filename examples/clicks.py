"""Trains a click model. Its one embedding table holds all features, and is split among the ranks;
its dense layers are replicated, under DistributedDataParallel.

    python -m examples.clicks --checkpoints runs/clicks --steps 100
    torchrun --standalone --nproc-per-node 2 -m examples.clicks --checkpoints runs/clicks

The second command resumes the first. The data is an .npz file with `ids` [examples, features,
length], where each feature numbers its values from 0 and -1 is padding, and binary `labels`.
Without a file, synthetic clicks are used.
"""

import argparse
import shutil
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.distributed import checkpoint, tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import scatterops
from examples import ranks
from scatterops.distributed import Exchange

KEPT_CHECKPOINTS = 2


class ShardedBags(nn.Module):
    """Sums bags of rows, from a table of which each rank holds a part."""

    def __init__(self, rows: int, width: int, device: torch.device) -> None:
        super().__init__()
        mesh = tensor.DeviceMesh.from_group(distributed.group.WORLD, device.type)
        self.weight = nn.Parameter(
            tensor.zeros(rows, width, device_mesh=mesh, placements=[tensor.Shard(0)])
        )

    def forward(self, ids: Tensor) -> Tensor:
        exchange = Exchange(ids, len(self.weight))
        rows = exchange.fetch(self.weight, sparse_grad=True)
        return scatterops.embedding_bag(rows, exchange.index)


class ClickModel(nn.Module):
    def __init__(self, values: Tensor, width: int, device: torch.device) -> None:
        """`values` has the number of values of each feature."""
        super().__init__()
        self.first_rows = (values.cumsum(0) - values).to(device)[:, None]
        self.table = ShardedBags(int(values.sum()), width, device)
        layers = nn.Linear(len(values) * width, 64), nn.SiLU(), nn.Linear(64, 1)
        self.dense = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))

    def forward(self, ids: Tensor) -> Tensor:
        rows = torch.where(ids < 0, ids, ids + self.first_rows)
        pooled = self.table(rows.flatten(0, 1))
        if pooled.requires_grad:
            # DDP averages the ranks' gradients, but a row's owner adds them.
            pooled.register_hook(lambda grad: grad / distributed.get_world_size())
        return self.dense(pooled.unflatten(0, ids.shape[:2]).flatten(1)).squeeze(1)


def synthetic_arrays(examples: int = 200_000, length: int = 3) -> dict[str, np.ndarray]:
    """Values are Zipf-distributed, and each one makes a click more or less likely."""
    random, columns, logits = np.random.default_rng(0), [], np.zeros(examples)
    for values in (10, 100, 1000, 10_000, 100_000, 1_000_000):
        ids = random.permutation(values)[(values ** random.random((examples, length))).astype(int)]
        ids[:, 1:][random.random((examples, length - 1)) < 0.5] = -1
        logits += np.where(ids < 0, 0, random.normal(size=values)[ids]).sum(1)
        columns.append(ids)
    return {"ids": np.stack(columns, 1), "labels": logits > random.logistic(size=examples)}


def load(path: Path | None) -> tuple[Tensor, Tensor]:
    arrays = synthetic_arrays() if path is None else np.load(path)
    ids, labels = (arrays.get(name, np.empty(0)) for name in ("ids", "labels"))
    if ids.ndim != 3 or ids.dtype.kind not in "iu" or not ids.size or labels.shape != ids.shape[:1]:
        raise SystemExit(f"{path} needs integer ids [examples, features, length] and their labels")
    return torch.as_tensor(ids.astype(np.int64)), torch.as_tensor(labels).float()


# ---- Checkpoints: a folder for each, named by its step ----

Optimizers = list[torch.optim.Optimizer]


def saved_steps(folder: Path) -> list[int]:
    """The complete ones. torch.distributed.checkpoint writes this file last."""
    return sorted(int(path.parent.name[5:]) for path in folder.glob("step-*[0-9]/.metadata"))


def save(folder: Path, step: int, model: nn.Module, optimizers: Optimizers) -> None:
    weights, state = get_state_dict(model, optimizers)
    checkpoint.save({"model": weights, "optimizers": state}, checkpoint_id=folder / f"step-{step}")
    if distributed.get_rank() == 0:
        for old in saved_steps(folder)[:-KEPT_CHECKPOINTS]:
            shutil.rmtree(folder / f"step-{old}")


def resume(folder: Path, model: nn.Module, optimizers: Optimizers) -> int:
    """Loads the last checkpoint, which any number of ranks may have saved. Gives its step, or 0."""
    step = max(saved_steps(folder), default=0)
    if step:
        weights, state = get_state_dict(model, optimizers)
        loaded = {"model": weights, "optimizers": state}
        checkpoint.load(loaded, checkpoint_id=folder / f"step-{step}")
        set_state_dict(
            model, optimizers, model_state_dict=weights, optim_state_dict=loaded["optimizers"]
        )
        ranks.say(f"resumed after step {step}")
    return step


def train(options: argparse.Namespace, device: torch.device) -> None:
    ids, labels = load(options.data)
    rank, world = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)
    model = ClickModel(ids.amax((0, 2)).clamp(min=0) + 1, options.width, device)
    optimizers = [
        scatterops.optim.Adagrad(model.table.parameters(), 0.1, eps=1e-6, rowwise=True),
        torch.optim.Adam(model.dense.parameters(), 3e-3),
    ]
    ranks.say(
        f"{len(ids):,} examples; {len(model.table.weight):,} rows; {world} ranks on {device.type}"
    )
    done = resume(options.checkpoints, model, optimizers) if options.checkpoints else 0
    start = time.perf_counter()
    for step in range(done + 1, options.steps + 1):
        # All ranks share one batch, so that their number does not change the result.
        batch = torch.arange((step - 1) * options.batch, step * options.batch) % len(ids)
        own = batch.tensor_split(world)[rank]
        scores, wanted = model(ids[own].to(device)), labels[own].to(device)
        losses = nn.functional.binary_cross_entropy_with_logits(scores, wanted, reduction="sum")
        (losses * world / options.batch).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        is_last = step == options.steps
        if step % 10 == 0 or is_last:
            loss, seconds = ranks.total(losses) / options.batch, time.perf_counter() - start
            pace = f"{seconds / (step - done) * 1e3:.1f} ms a step"
            ranks.say(f"step {step} of {options.steps}: loss {loss:.6f}, {pace}")
        if options.checkpoints and (step % options.save_every == 0 or is_last):
            save(options.checkpoints, step, model, optimizers)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--batch", type=ranks.positive, default=1024, help="of all ranks together")
    parser.add_argument("--width", type=ranks.positive, default=16)
    parser.add_argument("--checkpoints", type=Path, help="a folder to save in, and to resume from")
    parser.add_argument("--save-every", type=ranks.positive, default=50, metavar="STEPS")
    ranks.add_options(parser, steps=200)
    ranks.run(train, parser.parse_args())


if __name__ == "__main__":
    main()
