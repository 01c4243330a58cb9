"""What the distributed examples share: their options, and joining the process group."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import distributed


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def add_options(parser: argparse.ArgumentParser, steps: int) -> None:
    parser.add_argument("--steps", type=positive, default=steps)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument(
        "--backend",
        choices=["gloo", "nccl"],
        help="default: nccl if each rank has a GPU of its own, and otherwise gloo",
    )
    parser.add_argument(
        "--timeout", type=positive, default=120, help="seconds to wait for another rank"
    )


@contextmanager
def process_group(options: argparse.Namespace) -> Iterator[torch.device]:
    """Joins the ranks that torchrun has started, or else is the only one. Gives the device."""
    device, backend = torch.device("cpu"), "gloo"
    if options.device == "cuda":
        gpus = torch.cuda.device_count()
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        torch.cuda.set_device(device)
        backend = "nccl" if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= gpus else "gloo"
    alone = {"store": distributed.HashStore(), "rank": 0, "world_size": 1}
    distributed.init_process_group(
        options.backend or backend,
        timeout=timedelta(seconds=options.timeout),
        **({} if "RANK" in os.environ else alone),
    )
    yield device
    if distributed.get_backend() == "gloo":
        # Its threads can abort a process that exits while they still hold the last call's tensors.
        distributed.barrier()
    distributed.destroy_process_group()


def total(value: torch.Tensor) -> float:
    """The sum over all ranks."""
    value = value.detach().clone()
    distributed.all_reduce(value)
    return value.item()


def say(text: str) -> None:
    if distributed.get_rank() == 0:
        print(text, flush=True)
