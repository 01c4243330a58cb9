"""The argument checks that operations share. Each takes the operation's name, for its message."""

import numbers
import operator
from typing import Any

import torch
from torch import Tensor

from scatterops import _native, _torch_private
from scatterops._library import MAX_LENGTH

_PLAIN_CLASSES = (Tensor, torch.nn.Parameter)
_HALF_TYPES = (torch.float16, torch.bfloat16)
_SHORT_ID_TYPES = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.uint32)
_INT64 = range(-(2**63), 2**63)


def tensor(operation: str, name: str, value: object, device: torch.device | None = None) -> Tensor:
    """Checks for a dense tensor, on the `device` of src if there is one."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{operation}: {name} is {type(value).__name__}, but needs to be a tensor")
    if type(value) not in _PLAIN_CLASSES and _torch_private.is_wrapper(value):
        raise TypeError(
            f"{operation}: {name} is the subclass {type(value).__name__}, "
            "but needs to be a tensor with memory of its own"
        )
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise TypeError(
            f"{operation}: {name} is sparse, nested or quantized, but needs to be dense"
        )
    if device is not None:
        same_device(operation, name, value.device, device)
    elif not (value.is_cuda or value.is_cpu):
        raise ValueError(f"{operation}: {name} is on {value.device}, but needs the CPU or CUDA")
    return value


def same_device(operation: str, name: str, device: torch.device, of_src: torch.device) -> None:
    if device != of_src:
        raise ValueError(f"{operation}: {name} is on {device}, but needs to be on {of_src}, as src")


def number_type(operation: str, src: Tensor, purpose: str) -> None:
    if src.dtype not in _native.NUMBER_TYPES:
        types = ", ".join(map(str, _native.NUMBER_TYPES))
        raise TypeError(f"{operation}: src is {src.dtype}, but {purpose} needs one of {types}")


def _integer(operation: str, name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{operation}: {name} is {value!r}, but needs to be an integer") from None


def count(operation: str, name: str, value: object, limit: int = _INT64[-1]) -> int:
    number = _integer(operation, name, value)
    if not 0 <= number <= limit:
        raise ValueError(f"{operation}: {name} is {number}, but needs to be from 0 to {limit}")
    return number


def dim(operation: str, value: object, src: Tensor) -> int:
    """Returns the dimension counted from the front."""
    number, dims = _integer(operation, "dim", value), src.dim()
    if not -dims <= number < dims:
        raise ValueError(f"{operation}: dim is {number}, but src has {dims} dimensions")
    return number % dims


def flag(operation: str, name: str, value: object) -> bool:
    if value not in (True, False):
        raise TypeError(f"{operation}: {name} is {value!r}, but needs to be True or False")
    return bool(value)


def ids(
    operation: str,
    name: str,
    value: object,
    device: torch.device | None = None,
    *,
    any_shape: bool = False,
) -> Tensor:
    """Returns a vector of int32 or int64."""
    given = tensor(operation, name, value, device)
    if given.numel() > MAX_LENGTH:
        raise ValueError(
            f"{operation}: {name} has {given.numel()} entries, but the limit is {MAX_LENGTH}"
        )
    if given.dim() != 1:
        if not any_shape:
            raise ValueError(
                f"{operation}: {name} has shape {list(given.shape)}, but needs one dimension"
            )
        given = given.reshape(-1)
    if given.dtype in (torch.int64, torch.int32):
        return _native.addressable(given)
    if given.dtype in _SHORT_ID_TYPES:
        return given.long()
    raise TypeError(f"{operation}: {name} is {given.dtype}, but needs integers that int64 holds")


def size_of(operation: str, ids: Tensor) -> int:
    """The size that ids need. On CUDA, this waits for the device."""
    size = max(int(ids.max()) + 1, 0) if ids.numel() else 0
    return count(operation, "the size that index needs", size)


def alpha(operation: str, value: object, src: Tensor) -> _native.Alpha:
    if isinstance(value, Tensor):
        return _tensor_alpha(operation, value, src)
    if not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{operation}: alpha is {value!r}, but needs to be a real number")
    if value == 1:
        return None
    number_type(operation, src, "alpha")
    if src.is_floating_point():
        return float(value)
    if value % 1 != 0:
        raise TypeError(
            f"{operation}: alpha is {value}, but src is {src.dtype} and needs an integer"
        )
    whole = int(value)  # type: ignore[arg-type]
    if whole not in _INT64:
        raise ValueError(f"{operation}: alpha is {value}, but needs to fit in int64")
    return whole


def _tensor_alpha(operation: str, value: Tensor, src: Tensor) -> _native.Alpha:
    tensor(operation, "alpha", value, None if value.is_cpu else src.device)
    if value.dim() != 0:
        raise ValueError(f"{operation}: alpha has shape {list(value.shape)}, but needs to be 0-d")
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{operation}: alpha requires a gradient, but gets none; detach it")
    if value.is_cpu:
        return alpha(operation, value.item(), src)
    number_type(operation, src, "alpha")
    if not torch.can_cast(value.dtype, src.dtype):
        raise TypeError(f"{operation}: alpha is {value.dtype}, but src is {src.dtype}")
    wide = torch.promote_types(src.dtype, torch.float32) if src.is_floating_point() else torch.int64
    return _native.addressable(value.detach().to(wide))


def output(operation: str, value: object, src: Tensor, **others: object) -> Tensor:
    """Checks the dtype of a given `out`, and that it shares no memory.

    C refuses aliasing too, but it does not see the originals of arguments that were copied.
    """
    out = tensor(operation, "out", value, src.device)
    if out.dtype != src.dtype and not (out.dtype == torch.float32 and src.dtype in _HALF_TYPES):
        raise TypeError(f"{operation}: out is {out.dtype}, but needs the dtype of src, {src.dtype}")
    if not out.is_contiguous() and _native.overlaps(out):
        raise ValueError(
            f"{operation}: out has elements that share memory with each other, "
            "but needs its own for each"
        )
    for name, other in {"src": src, **others}.items():
        if isinstance(other, Tensor) and _native.overlaps(out, other):
            raise ValueError(
                f"{operation}: out shares memory with {name}, but an output needs its own"
            )
    return out
