"""Faults: bad indices that CUDA kernels skipped. Each device has one record, raised later."""

import atexit
import os
import sys
import threading
from typing import Any

import torch

from scatterops._capi import ffi, lib
from scatterops._runtime.library import raise_for

# Never freed: a captured graph may write to a record for as long as the process lives.
_records: dict[int, Any] = {}
_creating = threading.Lock()


def _raise_pending(device: int) -> None:
    # Without the wait, a kernel that is still running could report the same call again.
    torch.cuda.synchronize(device)
    raise_for(lib.scatterops_fault_take(_records[device]))


def record_for(device: int) -> Any:
    with _creating:
        if device not in _records:
            created = ffi.new("scatterops_fault **")
            raise_for(lib.scatterops_fault_create(device, created))
            _records[device] = created[0]
        return _records[device]


def raise_unless_capturing(device: int) -> None:
    """Raises the fault that is pending on a device. A graph capture cannot wait for it."""
    if not torch.cuda.is_current_stream_capturing():
        _raise_pending(device)


def check() -> None:
    """Waits for the GPUs in use, and raises `IndexError` if a kernel has skipped a bad index.

    A search also records too many pairs for its capacity, and a bad cell as a `ValueError`.
    """
    for device in list(_records):
        _raise_pending(device)


@atexit.register
def _report_at_exit() -> None:
    try:
        check()
    except (IndexError, ValueError) as error:
        print(f"scatterops skipped a bad index that was never raised: {error}", file=sys.stderr)


# A forked child cannot use CUDA, and does not inherit the pinned memory.
os.register_at_fork(after_in_child=_records.clear)
