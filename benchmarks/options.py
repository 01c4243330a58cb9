"""The command-line options that benchmarks share."""

import argparse
import os
from pathlib import Path

import torch


def add_common_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, help="the JSON file to write")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("SCATTEROPS_DATA"),
        help="has lidar/ and graphs/ (default: SCATTEROPS_DATA; without it, data is made up)",
    )
