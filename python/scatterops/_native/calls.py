"""A C call's context, workspace and status."""

import functools
import os
from typing import Any

import torch
from torch import Tensor

from scatterops import _faults, _torch_private
from scatterops._capi import ffi, lib
from scatterops._library import raise_for
from scatterops._native.structs import NULL

_CONTEXT_BYTES = ffi.sizeof("scatterops_context")


@functools.cache
def _label(label: str) -> Any:
    """Cached for good, as a fault record points to it."""
    return ffi.new("char[]", label.encode()) if label else NULL


@functools.cache
def _parallel_for() -> Any:
    """PyTorch's own thread pool, as a second one would hang forked workers. Null before 2.10."""
    handle = lib.dlopen(os.fsencode(_torch_private.EXTENSION_PATH), os.RTLD_NOLOAD | os.RTLD_NOW)
    return ffi.cast("scatterops_parallel_for", lib.dlsym(handle, b"torch_parallel_for"))


@functools.lru_cache(maxsize=256)
def _context(label: str, device: int, stream_or_threads: int) -> tuple[Any, Any]:
    """A context without workspace, which threads may share, and its fault record."""
    context = ffi.new("scatterops_context *", (_CONTEXT_BYTES, device))
    context.label = _label(label)
    if device < 0:
        context.parallel_for, context.threads = _parallel_for(), stream_or_threads
        return context, None
    context.stream = stream_or_threads
    if not label:
        return context, None
    context.fault = _faults.record_for(device)
    return context, context.fault


def call(
    function: Any, label: str, beside: Tensor, *arguments: Any, guess: int = 0, lent: Any = None
) -> Any:
    """Tries with a `guess` at the bytes of workspace, and then with what C says that it needs.

    Returns the context and its workspace, which the operation's next call may be `lent`.
    """
    device = beside.get_device()
    where = torch.get_num_threads() if device < 0 else _torch_private.current_stream(device)
    (context, fault), workspace = _context(label, device, where), None
    if fault is not None and lib.scatterops_fault_pending(fault):
        _faults.raise_unless_capturing(device)
    if lent is not None:
        context, workspace = lent
        lent.clear()  # so that a workspace that is too small is freed
    while True:
        if guess:
            workspace = beside.new_empty(guess, dtype=torch.uint8)
            context = ffi.new("scatterops_context *", context[0])
            context.workspace, context.workspace_bytes = workspace.data_ptr(), guess
        status = function(context, *arguments)
        if status != lib.SCATTEROPS_ERROR_WORKSPACE:
            break
        guess, workspace = lib.scatterops_last_workspace(), None
    if status:
        raise_for(status)
    return [context, workspace]
