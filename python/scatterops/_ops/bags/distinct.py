"""The distinct ids of a batch, and sums of rows by them. No cost depends on the size of the table.

Their sizes depend on the data, so they are not registered as operators, and run only eagerly.
"""

from collections import defaultdict, deque
from typing import Any

import torch
from torch import Tensor

from scatterops._capi import lib
from scatterops._runtime import structs
from scatterops._runtime.ffi import NO_FAULTS, call
from scatterops._runtime.structs import C_TYPES, NULL, pack_array
from scatterops._runtime.torch_private import empty_strided

_pack_distinct = structs.packer("scatterops_distinct")


class _HostCount:
    """A number in pinned memory that a kernel writes, and the event that follows that kernel.

    Making either takes longer than a launch, so they are pooled. None is ever freed, as its kernel
    might not have run yet.
    """

    _unused: defaultdict[int, deque["_HostCount"]] = defaultdict(deque)  # noqa: RUF012

    def __init__(self, device: int) -> None:
        self.value = torch.empty((), dtype=torch.int64, device="cpu", pin_memory=True)
        self.written = torch.Event(torch.device("cuda", device))
        self._pool = self._unused[device]

    @classmethod
    def take(cls, device: int) -> "_HostCount":
        try:
            oldest = cls._unused[device].popleft()
        except IndexError:
            return cls(device)
        if oldest.written.query():
            return oldest
        oldest.give_back()
        return cls(device)

    def give_back(self) -> None:
        self._pool.append(self)


class DistinctIds:
    """Starts to sort ids, of a vector or of any contiguous tensor. If `offsets` is given, with
    the number of its `bags`, ids outside those bags are dropped.

    On CUDA, the sort writes their number straight to the host. So `count` waits only for the sort,
    and not for what was launched after it.
    """

    _on_host: _HostCount | None = None

    def __init__(
        self, label: str, ids: Tensor, size: int, offsets: Any = None, bags: int = 0
    ) -> None:
        _ids, length, index = structs.index(ids, size)
        self._length, self._device = length, (device := ids.get_device())
        if device < 0:
            self._count = empty_strided((1,), (1,), torch.int64, device)
        elif torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a sparse gradient's size depends on the data, so a CUDA graph cannot capture it; "
                "do the lookup and the step outside the graph, or use a dense gradient"
            )
        else:
            self._on_host = _HostCount.take(device)
            self._count = self._on_host.value
        # One allocation holds the distinct ids, and then the int32 order and numbers.
        self._memory = empty_strided((2 * length,), (1,), torch.int64, device)
        start = self._memory.data_ptr()
        self._struct = _pack_distinct(
            self._count.data_ptr(), start, start + 8 * length, start + 12 * length
        )
        _offsets, bounds = (
            (None, NULL) if offsets is None else structs.array(offsets, 1, offsets.numel(), 1)
        )
        call(lib.scatterops_distinct_ids, label, device, self._struct, index, bounds, bags)
        if self._on_host is not None:
            self._on_host.written.record(torch.accelerator.current_stream(device))

    def __del__(self) -> None:
        if self._on_host is not None:
            self._on_host.give_back()

    def count(self) -> int:
        if self._on_host is not None:
            self._on_host.written.synchronize()
        return self._count.item()  # type: ignore[no-any-return]

    def indices(self, count: int) -> Tensor:
        """The distinct ids in rising order, as the [1, count] indices of a COO tensor."""
        return self._memory.as_strided((1, count), (count, 1))  # type: ignore[no-any-return]

    def inverse(self) -> Tensor:
        """For each entry, the place of its id among the distinct ones, or -1."""
        order, numbers = self._memory[self._length :].view(torch.int32).view(2, self._length)
        return torch.empty_like(numbers).index_put_((order,), numbers)

    def sums(self, grad: Tensor, count: int, dtype: torch.dtype, options: bytes) -> Tensor:
        """For each distinct id, the sum of the rows of the matrix `grad` that its entries name.
        `options` is a scatterops_bag_options."""
        rows, width = grad.shape
        values: Tensor = empty_strided((count, width), (width, 1), dtype, self._device)
        _grad, source = structs.array(grad, 1, rows, width)
        target = pack_array(values.data_ptr(), C_TYPES[dtype], 1, count, width, 0, width, 1)
        arguments = target, source, self._struct, self._length, options
        call(lib.scatterops_embedding_bag_sparse_backward, NO_FAULTS, self._device, *arguments)
        return values
