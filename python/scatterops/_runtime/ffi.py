"""Calls a C function of the library, with its context and its workspace."""

import functools
import threading
from typing import Any

import torch
from torch import Tensor, get_num_threads

from scatterops._capi import ffi, lib
from scatterops._runtime import faults, torch_private
from scatterops._runtime.library import HAS_CUDA_KERNELS, raise_for
from scatterops._runtime.structs import array, array_at, contiguous_layout, packer, split_shape
from scatterops._runtime.torch_private import current_stream, empty_strided

# A call's label is its operation's name in messages. With this label, a CUDA kernel skips a bad id
# without recording a fault. Derivatives use it, as their forward pass has reported the same index.
NO_FAULTS = ""

_PENDING_FAULT = lib.SCATTEROPS_ERROR_PENDING_FAULT
_result_layout = functools.lru_cache(maxsize=256)(contiguous_layout)
_pack_context = packer("scatterops_context")


class _CurrentCall(threading.local):
    workspace: Tensor | None = None
    error: BaseException | None = None  # that allocating the workspace raised


_current = _CurrentCall()


def _keep_error(_: Any, error: BaseException, __: Any) -> None:
    _current.error = error


@ffi.def_extern(onerror=_keep_error)  # type: ignore[misc,untyped-decorator]
def allocate_workspace(device: int, size: int, _: int) -> Any:
    """C calls this once it knows how many bytes it needs."""
    workspace = _current.workspace = empty_strided((size,), (1,), torch.uint8, device)
    return workspace.data_ptr()


def _address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


@functools.cache
def _c_string(label: str) -> Any:
    """Cached for good, as a fault record points to it."""
    return ffi.new("char[]", label.encode())


@functools.cache
def _parallel_for() -> int:
    """PyTorch's own thread pool, as a second one would hang forked workers. Null before 2.10."""
    return _address(torch_private.c_function("torch_parallel_for"))


@functools.lru_cache(maxsize=256)
def _context(label: str, device: int, stream_or_threads: int, stops_at_fault: bool = True) -> bytes:
    records_faults = label != NO_FAULTS
    stream = fault = parallel_for = threads = 0
    if device < 0:
        parallel_for, threads = _parallel_for(), stream_or_threads
    else:
        stream = stream_or_threads
        if records_faults and HAS_CUDA_KERNELS:  # without them, C refuses the call by its name
            fault = _address(faults.record_for(device))
    name = _address(_c_string(label)) if records_faults else 0
    allocate = _address(lib.allocate_workspace)
    return _pack_context(
        device, stream, 0, 0, fault, parallel_for, threads, name, stops_at_fault, allocate, 0
    )


def call(function: Any, label: str, device: int, *arguments: Any) -> Tensor | None:
    """Calls `function(context, *arguments)` on a GPU's current stream, or on the CPU for device -1.

    Returns the workspace that it used, which is freed unless the caller keeps it.
    """
    where = get_num_threads() if device < 0 else current_stream(device)
    status = function(_context(label, device, where), *arguments)
    if status == _PENDING_FAULT:
        faults.raise_unless_capturing(device)
        status = function(_context(label, device, where, False), *arguments)
    workspace = _current.workspace
    if workspace is not None:
        _current.workspace = None
    if status:
        _raise(status)
    return workspace


def _raise(status: int) -> None:
    try:
        if _current.error is not None:
            raise _current.error
    finally:
        _current.error = None
    raise_for(status)


def call_with_result(
    function: Any, label: str, src: Tensor, dim: int, result_rows: int, *rest: Any
) -> Tensor:
    """Calls `function(context, out, src, *rest)`, and returns `out`: a new tensor that is like
    `src`, but has `result_rows` along `dim`."""
    shape, dtype, device = src.shape, src.dtype, src.get_device()
    result_shape, strides, layout = _result_layout(shape, dtype, dim, result_rows)
    _src, source = array(src, *split_shape(shape, dim))
    out: Tensor = empty_strided(result_shape, strides, dtype, device)
    call(function, label, device, array_at(out.data_ptr(), layout), source, *rest)
    return out
