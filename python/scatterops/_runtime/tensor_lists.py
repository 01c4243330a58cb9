"""Checks and describes long lists of tensors in C: see csrc/python/tensors.h."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, strided

from scatterops._capi import ffi, lib
from scatterops._runtime import structs, torch_private
from scatterops._runtime.dispatch import LARGEST_OFFSET, PLAIN_CLASSES, is_plain


class ReadPairs(NamedTuple):
    structs: Any  # a scatterops_pair for each, valid while the tensors keep their shapes
    first_integer: int  # the first pair of int32 or int64, or else the number of pairs


@functools.cache
def _reader() -> Any:
    """None for a PyTorch that lacks one of the functions, or hides its dispatch keys."""
    if (keys_offset := torch_private.dispatch_keys_offset()) is None:
        return None
    reader = ffi.new("tensor_reader *")
    for name, field in ffi.typeof("tensor_reader").fields:
        if field.type.kind == "function":
            if not (function := torch_private.c_function(f"aoti_torch_{name}")):
                return None
            setattr(reader, name, ffi.cast(field.type, function))
    reader.keys_offset, reader.largest_offset = keys_offset, LARGEST_OFFSET
    for dtype, code in structs.C_TYPES.items():
        if function := torch_private.c_function(str(dtype).replace("torch.", "aoti_torch_dtype_")):
            number = ffi.cast("int32_t (*)(void)", function)()
            reader.dtypes[number], reader.itemsizes[number] = code, dtype.itemsize
    return reader


def read_pairs(dsts: Sequence[Tensor], srcs: Sequence[Tensor]) -> ReadPairs | None:
    """For lists of one length, which may hold anything. None unless they are plain tensors that
    match in pairs, are on one device, and can be addressed as they are."""
    if torch_private.is_traced() or not dsts or (reader := _reader()) is None:
        return None
    tensors = [*dsts, *srcs]
    if not {*map(type, tensors)} <= {*PLAIN_CLASSES}:
        return None
    first = tensors[0]  # C compares the others with it
    if not (is_plain(first) and first.layout is strided and structs.is_addressable(first)):
        return None
    if first.is_nested or first.is_quantized or not (first.is_cuda or first.is_cpu):
        return None
    addresses = ffi.new("uintptr_t[]", [*map(torch_private.impl_address_of, tensors)])
    pairs = ffi.new("scatterops_pair[]", len(dsts))
    first_integer = lib.read_pairs(reader, addresses, len(dsts), pairs)
    return None if first_integer < 0 else ReadPairs(pairs, first_integer)
