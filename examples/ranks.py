"""What the distributed examples share: their options, and joining and leaving the process group."""

import argparse
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import NoReturn

import torch
from torch import distributed

import scatterops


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


def run(
    train: Callable[[argparse.Namespace, torch.device], None], options: argparse.Namespace
) -> NoReturn:
    """Joins the ranks that torchrun has started, or else is the only one. Trains, and exits."""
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
    train(options, device)
    leave()


def leave() -> NoReturn:
    """Exits without Python's shutdown. Gloo's threads outlive their group, and abort the process
    if they free a tensor during that shutdown."""
    scatterops.check()
    if distributed.get_backend() == "gloo":
        distributed.barrier()  # or a rank that is still receiving would lose its connection
    distributed.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)


def total(value: torch.Tensor) -> float:
    """The sum over all ranks."""
    value = value.detach().clone()
    distributed.all_reduce(value)
    return value.item()


def say(text: str) -> None:
    if distributed.get_rank() == 0:
        print(text, flush=True)
