"""The argument checks that operations share. Each takes the operation's name, for its message.

These check what C cannot see, and what must be right before a result is allocated or traced.
"""

import math
import numbers
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.jit import is_tracing  # type: ignore[attr-defined]

from scatterops._runtime.dispatch import has_derivative, is_plain, needs_dispatcher
from scatterops._runtime.library import MAX_LENGTH
from scatterops._runtime.portable import is_portable
from scatterops._runtime.structs import NUMBER_TYPES, overlaps
from scatterops._runtime.torch_private import check_at_run_time, is_traced

MAX_SIZE = 2**63 - 1

_HALF_TYPES = (torch.float16, torch.bfloat16)
FLOAT_TYPES = (torch.float32, torch.float64, *_HALF_TYPES)
ID_TYPES = (torch.int64, torch.int32)
_SHORT_ID_TYPES = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.uint32)

# What to write instead, for what is commonly passed in place of a tensor.
_HINTS = {
    "Edges": "; for values by edge, pass edges.dst or edges.src",
    "list": "; convert it with torch.tensor",
    "ndarray": "; convert it with torch.from_numpy",
}

# A scale factor as operators take it: a number `alpha`, and a tensor `factor` that replaces it if
# it is not None. That has the dtype in which the data is accumulated.
Alpha = tuple[float, Tensor | None]


def tensor(operation: str, name: str, value: object, device: torch.device | None = None) -> Tensor:
    """Checks for a dense tensor, on the `device` of the other arguments if there is one."""
    if not isinstance(value, Tensor):
        kind = type(value).__name__
        raise TypeError(
            f"{operation}: {name} is {kind}, but needs to be a tensor{_HINTS.get(kind, '')}"
        )
    if value.layout is not torch.strided or value.is_nested or value.is_quantized:
        raise TypeError(
            f"{operation}: {name} is sparse, nested or quantized, but needs to be dense"
        )
    if device is not None:
        if value.device != device:
            raise wrong_device(operation, name, value.device, device)
    elif not (value.is_cuda or value.is_cpu or value.is_meta or is_portable()):
        raise ValueError(
            f"{operation}: {name} is on {value.device}, but needs the CPU or CUDA; on other "
            "devices, call it under scatterops.portable()"
        )
    return value


def wrong_device(operation: str, name: str, got: torch.device, wanted: torch.device) -> ValueError:
    return ValueError(
        f"{operation}: {name} is on {got}, but needs to be on {wanted}, with the rest"
    )


def number_type(operation: str, src: Tensor, purpose: str, name: str = "src") -> None:
    if src.dtype not in NUMBER_TYPES:
        types = ", ".join(map(str, NUMBER_TYPES))
        raise TypeError(f"{operation}: {name} is {src.dtype}, but {purpose} needs one of {types}")


def float_type(operation: str, name: str, given: Tensor, purpose: str = "") -> None:
    if given.dtype not in FLOAT_TYPES:
        need = f"a float type of 16 bits or more{purpose}"
        raise TypeError(f"{operation}: {name} is {given.dtype}, but needs {need}")


def _integer(operation: str, name: str, value: Any) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{operation}: {name} is {value!r}, but needs to be an integer") from None


def _size(operation: str, name: str, value: Any) -> int:
    """As `_integer`, but a traced program goes on reading a size that is given as a tensor."""
    if not (isinstance(value, Tensor) and is_traced()):
        return _integer(operation, name, value)
    if value.numel() != 1 or value.is_floating_point() or value.is_complex():
        raise TypeError(f"{operation}: {name} is a tensor, but needs to be one integer")
    return value.long().reshape(()) if is_tracing() else value.item()  # type: ignore[return-value]


def is_concrete(number: int) -> bool:
    """Testing a symbolic size would narrow the range of a traced program. C tests it later."""
    return type(number) is int and not is_dynamo_compiling()


def count(operation: str, name: str, value: object, limit: int = MAX_SIZE, least: int = 0) -> int:
    number = value if type(value) is int else _size(operation, name, value)
    if is_concrete(number) and not least <= number <= limit:
        raise ValueError(
            f"{operation}: {name} is {number}, but needs to be from {least} to {limit}"
        )
    return number


def read_count(value: Tensor, plus: int = 0) -> int:
    """Reads a size from a tensor, as 0 if it is negative. On CUDA, this waits for the device."""
    if is_tracing():  # where a size is a tensor, which the trace follows
        return (value.long().reshape(()) + plus).clamp(min=0)  # type: ignore[return-value]
    number: Any = value.item() + plus
    bounded: Any = max(number, 0) if is_concrete(number) else torch.sym_max(number, 0)
    return bounded  # type: ignore[no-any-return]


def differ(got: Any, wanted: Any) -> bool:
    """Compares two sizes, or two shapes. An export cannot compare sizes that depend on the data, so
    those are left for the exported program to check."""
    try:
        if got != wanted:
            return True
    except RuntimeError:
        if isinstance(got, tuple):
            return len(got) != len(wanted) or any(map(differ, got, wanted))
        check_at_run_time(got == wanted)
    return False


def dim(operation: str, value: object, src: Tensor, name: str = "dim", of: str = "src") -> int:
    """Returns the dimension counted from the front."""
    number, dims = value if type(value) is int else _integer(operation, name, value), src.ndim
    if not -dims <= number < dims:
        raise ValueError(f"{operation}: {name} is {number}, but {of} has {dims} dimensions")
    return number % dims


def flag(operation: str, name: str, value: object) -> bool:
    if value not in (True, False):
        raise TypeError(f"{operation}: {name} is {value!r}, but needs to be True or False")
    return bool(value)


def deterministic(operation: str, value: object) -> bool | None:
    return None if value is None else flag(operation, "deterministic", value)


def choice(operation: str, name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{operation}: {name} is {value!r}, but needs to be one of {listed}")


def real(operation: str, name: str, value: object) -> float:
    if not isinstance(value, (int, float, torch.SymInt, torch.SymFloat, numbers.Real)):
        raise TypeError(f"{operation}: {name} is {value!r}, but needs to be a number")
    return float(value)


def reals(operation: str, name: str, value: Any, size: int) -> tuple[float, ...]:
    need = f"{operation}: {name} is {{!r}}, but needs to be {size} numbers"
    if is_tracing() and isinstance(value, Collection) and any(map(torch.is_tensor, value)):
        raise TypeError(f"{operation}: {name} holds tensors, whose values a trace would freeze")
    try:
        given = None if isinstance(value, str) else tuple([float(one) for one in value])
    except (TypeError, ValueError):
        given = None
    if given is None:
        raise TypeError(need.format(value))
    if len(given) != size:
        raise ValueError(need.format(value))
    return given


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
    length(operation, name, given.numel())
    if given.ndim != 1:
        if not any_shape:
            hint = "; pass the vector itself, as an index is not broadcast here"
            raise wrong_shape(operation, name, given, "one dimension" + hint * (name == "index"))
        given = given.reshape(-1)
    return given if given.dtype in ID_TYPES else _as_int64(operation, name, given)


def integer_rows(
    operation: str, name: str, value: object, device: torch.device | None = None
) -> Tensor:
    """Returns a matrix of int32 or int64."""
    given = tensor(operation, name, value, device)
    if given.dim() != 2:
        raise wrong_shape(operation, name, given, "two dimensions")
    return integers(operation, name, given, given.shape[0])


def integers(operation: str, name: str, given: Tensor, entries: int) -> Tensor:
    """Returns int32 or int64."""
    length(operation, name, entries)
    return given if given.dtype in ID_TYPES else _as_int64(operation, name, given)


def points(operation: str, value: object, name: str = "points") -> Tensor:
    given = tensor(operation, name, value)
    shape = given.shape
    if len(shape) != 2 or shape[1] < 3:
        raise wrong_shape(operation, name, given, "a row for each point, of 3 columns or more")
    if given.dtype not in FLOAT_TYPES:
        types = ", ".join(map(str, FLOAT_TYPES))
        raise TypeError(f"{operation}: {name} is {given.dtype}, but needs one of {types}")
    length(operation, name, shape[0])
    return given


def offsets(operation: str, value: object, device: torch.device | None = None) -> Tensor:
    given = ids(operation, "offsets", value, device)
    if given.numel() == 0:
        raise ValueError(f"{operation}: offsets is empty, but needs at least the first start")
    return given


def wrong_shape(operation: str, name: str, given: Tensor, need: str) -> ValueError:
    return ValueError(f"{operation}: {name} has shape {list(given.shape)}, but needs {need}")


def length(operation: str, name: str, entries: int) -> None:
    if is_concrete(entries) and entries > MAX_LENGTH:
        raise ValueError(
            f"{operation}: {name} has {entries} entries, but the limit is {MAX_LENGTH}"
        )


def _as_int64(operation: str, name: str, given: Tensor) -> Tensor:
    if given.dtype in _SHORT_ID_TYPES:
        return given.long()
    raise TypeError(f"{operation}: {name} is {given.dtype}, but needs integers that int64 holds")


def size_of(operation: str, ids: Tensor) -> int:
    """The largest id plus 1. On CUDA, this waits for the device."""
    if is_portable():  # which must go on to serve an index of any length
        ids = torch.cat([ids, ids.new_full((1,), -1)])
    size = read_count(ids.max(), 1) if ids.numel() else 0
    return count(operation, "the size that index needs", size)


def alpha(operation: str, value: object, src: Tensor) -> Alpha:
    if type(value) is int and value == 1:
        return 1, None
    if not isinstance(value, (int, float)) and isinstance(value, Tensor):
        return 1, _factor(operation, value, src)
    if not isinstance(value, (int, float, torch.SymInt, torch.SymFloat, numbers.Real)):
        raise TypeError(f"{operation}: alpha is {value!r}, but needs to be a real number")
    if value == 1:
        return 1, None
    number_type(operation, src, "alpha")
    if src.is_floating_point():
        real: Any = torch.sym_float(value)
        return real, None
    if value % 1 != 0:  # type: ignore[operator]
        raise TypeError(
            f"{operation}: alpha is {value}, but src is {src.dtype} and needs an integer"
        )
    whole = int(value)  # type: ignore[arg-type]
    if not -MAX_SIZE - 1 <= whole <= MAX_SIZE:
        raise ValueError(f"{operation}: alpha is {value}, but needs to fit in int64")
    return whole, None


def _factor(operation: str, value: Tensor, src: Tensor) -> Tensor:
    tensor(operation, "alpha", value, None if value.is_cpu else src.device)
    if value.dim() != 0:
        raise wrong_shape(operation, "alpha", value, "to be 0-d")
    if has_derivative(value):
        raise ValueError(f"{operation}: alpha requires a gradient, but gets none; detach it")
    number_type(operation, src, "alpha")
    if value.is_complex() or (value.is_floating_point() and not src.is_floating_point()):
        raise TypeError(f"{operation}: alpha is {value.dtype}, but src is {src.dtype}")
    real = torch.float64 if src.dtype == torch.float64 else torch.float32
    wide = real if src.is_floating_point() else torch.int64
    return value.detach().to(wide).resolve_neg()


def fill(operation: str, value: object, src: Tensor) -> complex:
    """A number that the dtype of `src` holds, if only by rounding."""
    if not isinstance(value, (int, float, complex, torch.SymInt, torch.SymFloat, numbers.Real)):
        raise TypeError(f"{operation}: fill is {value!r}, but needs to be a number")
    number: Any = value
    if src.is_complex() or (type(value) is int and value == 0):
        return number if isinstance(value, (int, complex)) else float(number)
    if isinstance(value, complex):
        fits = False
    elif src.is_floating_point():
        number = float(number)
        fits = not torch.finfo(src.dtype).max < abs(number) < math.inf
    else:
        info = None if src.dtype == torch.bool else torch.iinfo(src.dtype)
        low, high = (0, 1) if info is None else (info.min, info.max)
        fits = low <= number <= min(high, MAX_SIZE) and number % 1 == 0
        number = int(number) if fits else number
    if not fits:
        also = " and in torch.int64" * (src.dtype == torch.uint64)
        raise ValueError(f"{operation}: fill is {value}, but needs to fit in {src.dtype}{also}")
    return number  # type: ignore[no-any-return]


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Avoids `torch.promote_types`, which PyTorch 2.6 exports as a node that it cannot load."""
    if not dtype.is_floating_point:
        return torch.int64
    return torch.float32 if dtype in _HALF_TYPES else dtype


def promoted(one: torch.dtype, other: torch.dtype) -> torch.dtype:
    """`torch.promote_types` of two float types; see `accumulator`."""
    if one == other:
        return one
    return torch.float64 if torch.float64 in (one, other) else torch.float32


def weighted_dtype(features: torch.dtype, weight: torch.dtype) -> torch.dtype:
    """As `promoted`, but float32 weights leave a half type as it is."""
    return features if weight == torch.float32 else promoted(features, weight)


def converted(given: Tensor, dtype: torch.dtype) -> Tensor:
    """`given.to(dtype)`, but faster where that does nothing."""
    return given if given.dtype == dtype else given.to(dtype)


def output_accepts(out: torch.dtype, src: torch.dtype) -> bool:
    """An output has the dtype of its source, or is float32 for a source of a half type."""
    return out == src or (out == torch.float32 and src in _HALF_TYPES)


def output(operation: str, value: object, src: Tensor, *, may_narrow: bool = False) -> Tensor:
    """Checks the type, device and dtype of a given `out`. If it `may_narrow`, it may also have a
    half type beside a float32 `src`."""
    out = tensor(operation, "out", value, src.device)
    narrows = may_narrow and output_accepts(src.dtype, out.dtype)
    if not (narrows or output_accepts(out.dtype, src.dtype)):
        raise TypeError(f"{operation}: out is {out.dtype}, but needs the dtype of src, {src.dtype}")
    return out


def no_overlap(operation: str, name: str, out: Tensor, /, **inputs: object) -> None:
    """Refuses an output that shares memory with itself or with an input. C does that for what it
    is given, so this is needed only where C gets a copy of either."""
    if needs_dispatcher(out):
        return  # there may be no memory to look at
    if not out.is_contiguous() and overlaps(out):
        raise ValueError(
            f"{operation}: {name} has elements that share memory with each other, "
            "but needs its own for each"
        )
    for other_name, other in inputs.items():
        if isinstance(other, Tensor) and is_plain(other) and overlaps(out, other):
            raise ValueError(
                f"{operation}: {name} shares memory with {other_name}, but an output needs its own"
            )


def writable(operation: str, name: str, out: Tensor) -> None:
    if out.requires_grad and torch.is_grad_enabled() and out.is_leaf:
        raise RuntimeError(
            f"{operation}: {name} is a leaf that requires a gradient, so it can be changed only "
            "under torch.no_grad()"
        )
