"""The distinct ids of a batch, and sums of rows by them. No cost depends on the size of the table.

These call C directly, and are no operators: their sizes depend on the data, so they are eager only.
"""

from typing import Any

import torch
from torch import Tensor

from scatterops._capi import lib
from scatterops._ops.bags.operators import count_bags
from scatterops._runtime import structs
from scatterops._runtime.ffi import NO_FAULTS, call
from scatterops._runtime.structs import C_TYPES, NULL, pack_array
from scatterops._runtime.torch_private import empty_strided

_pack_distinct = structs.packer("scatterops_distinct")


class DistinctIds:
    """Starts to sort a vector of ids. With `offsets`, those that are in no bag are left out.

    On CUDA their number is copied to the host as soon as it is known. So `count` waits only for
    the sort, and not for what was launched after it.
    """

    def __init__(
        self, label: str, ids: Tensor, size: int, offsets: Any = None, has_last: bool = True
    ) -> None:
        _ids, length, index = structs.index(ids, size)
        self._length, self._device = length, (device := ids.get_device())
        # One allocation holds the struct's four buffers, of which the last two are int32.
        self._memory = memory = empty_strided((2 * length + 1,), (1,), torch.int64, device)
        start = memory.data_ptr()
        order = start + 8 * (length + 1)
        self._struct = _pack_distinct(start + 8 * length, start, order, order + 4 * length)
        _offsets, bounds, bags = None, NULL, 0
        if offsets is not None:
            _offsets, bounds = structs.array(offsets, 1, offsets.shape[0], 1)
            bags = count_bags(ids, offsets, has_last)
        call(lib.scatterops_distinct_ids, label, device, self._struct, index, bounds, bags)
        self._count, self._copied = memory[length].to("cpu", non_blocking=True), None
        if device >= 0:
            self._copied = torch.Event(ids.device)
            self._copied.record(torch.cuda.current_stream(device))

    def count(self) -> int:
        if self._copied is not None:
            self._copied.synchronize()
        return self._count.item()  # type: ignore[no-any-return]

    def indices(self, count: int) -> Tensor:
        """The distinct ids in rising order, as the [1, count] indices of a COO tensor."""
        return self._memory.as_strided((1, count), (count, 1))  # type: ignore[no-any-return]

    def numbers(self) -> Tensor:
        """For each entry, the place of its id among the distinct ones, or -1."""
        order, numbers = self._memory[self._length + 1 :].view(torch.int32).view(2, self._length)
        return torch.empty_like(numbers).index_put_((order,), numbers)

    def sums(self, grad: Tensor, count: int, dtype: torch.dtype, options: bytes) -> Tensor:
        """For each distinct id, the sum of the rows of the matrix `grad` that its entries name.
        `options` is a scatterops_bag_options."""
        rows, width = grad.shape
        values: Tensor = empty_strided((count, width), (width, 1), dtype, self._device)
        _grad, source = structs.array(grad, 1, rows, width)
        target = pack_array(values.data_ptr(), C_TYPES[dtype], 1, count, width, 0, width, 1)
        arguments = target, source, self._struct, self._length, options
        call(lib.scatterops_sparse_gradient, NO_FAULTS, self._device, *arguments)
        return values
