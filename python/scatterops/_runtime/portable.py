"""When an operation takes its portable form, which is made of ATen operators alone."""

import contextlib
import sys
import threading
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from scatterops._runtime.library import HAS_CUDA_KERNELS


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.open_blocks = 0  # of `with portable()`


this_thread = _ThisThread()


class portable(contextlib.ContextDecorator):
    """In this `with` block and this thread, operations are made of ATen operators alone.

    They can then be exported to run without scatterops, and they run on any device. It also
    decorates functions.
    """

    __module__ = "scatterops"

    def __enter__(self) -> None:
        this_thread.open_blocks += 1

    def __exit__(self, *_: Any) -> None:
        this_thread.open_blocks -= 1


def in_onnx_export() -> bool:
    """Does not import `torch.onnx`, which is slow."""
    return (
        not is_dynamo_compiling() and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
    )


def is_portable() -> bool:
    return this_thread.open_blocks > 0 or torch.jit.is_tracing() or in_onnx_export()  # type: ignore[attr-defined]


def has_kernels(tensor: Tensor) -> bool:
    """Whether this build serves the tensor's device."""
    return HAS_CUDA_KERNELS if tensor.is_cuda else tensor.is_cpu or tensor.is_meta
