"""The C library: what it was built with, where its files are, and its statuses as exceptions."""

from pathlib import Path

import torch

from scatterops._capi import ffi, lib

_ERRORS = {
    lib.SCATTEROPS_ERROR_VALUE: ValueError,
    lib.SCATTEROPS_ERROR_TYPE: TypeError,
    lib.SCATTEROPS_ERROR_INDEX: IndexError,
}

MAX_LENGTH: int = lib.SCATTEROPS_MAX_LENGTH


def raise_for(status: int) -> None:
    if status != lib.SCATTEROPS_OK:
        raise _ERRORS.get(status, RuntimeError)(ffi.string(lib.scatterops_last_error()).decode())


def build_info() -> str:
    """The back ends of this build: "CPU only", or the CUDA version and architectures."""
    return str(ffi.string(lib.scatterops_build_info()).decode())


# A PyTorch for ROCm calls its devices "cuda" too.
HAS_CUDA_KERNELS = "CUDA" in build_info() and torch.version.hip is None


def get_include() -> str:
    """The folder of scatterops.h, for a C or C++ compiler."""
    return str(Path(get_library_dir(), "include"))


def get_library_dir() -> str:
    """The folder of libscatterops.so."""
    return str(Path(__file__).resolve().parents[1])
