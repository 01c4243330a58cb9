"""Checked tensors in, C calls out. The only module that hands C the address of a tensor.

`label` is the operation's name in messages. A backward pass gives "", and then no fault is recorded
or raised: its forward pass has reported the same index.

A struct is passed as a list that holds the tuple of its fields, which CFFI builds on the stack.
"""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scatterops import _faults, _torch_private
from scatterops._capi import ffi, lib
from scatterops._library import MAX_LENGTH, raise_for

NUMBER_TYPES = {
    torch.float32: lib.SCATTEROPS_FLOAT32,
    torch.float64: lib.SCATTEROPS_FLOAT64,
    torch.float16: lib.SCATTEROPS_FLOAT16,
    torch.bfloat16: lib.SCATTEROPS_BFLOAT16,
    torch.int32: lib.SCATTEROPS_INT32,
    torch.int64: lib.SCATTEROPS_INT64,
}
REDUCTIONS = {
    name: getattr(lib, f"SCATTEROPS_{name.upper()}")
    for name in ("sum", "mean", "prod", "min", "max", "assign")
}
FILL: int = lib.SCATTEROPS_FILL
REPLACE: int = lib.SCATTEROPS_REPLACE
UPDATE: int = lib.SCATTEROPS_UPDATE

_INDEX_BYTES = ffi.sizeof("scatterops_index")
_CONTEXT_BYTES = ffi.sizeof("scatterops_context")
_OPTIONS_BYTES = ffi.sizeof("scatterops_scatter_options")
_KEY_OPTIONS_BYTES = ffi.sizeof("scatterops_key_options")
_CLOUD_BYTES = ffi.sizeof("scatterops_cloud")
_VOXELS_BYTES = ffi.sizeof("scatterops_voxels")
_NULL = ffi.NULL
_SHORT = 1 << 16  # up to so many entries, asking C for the size of the workspace is a cost
_SHORT_KEYS = 1 << 19  # likewise for keys, points and the sort of a Groups
_SHORT_BYTES = 1 << 25  # and for rows by a Groups
_ID_TYPES = {dtype: NUMBER_TYPES[dtype] for dtype in (torch.int32, torch.int64)}
_OPAQUE_TYPES = {size: getattr(lib, f"SCATTEROPS_BYTES{size}") for size in (1, 2, 4, 8, 16)}

# For `common_call`: by reduction, and then by whether it is deterministic.
FILL_OPTIONS = {
    name: [
        ffi.new("scatterops_scatter_options *", (_OPTIONS_BYTES, reduce, FILL, deterministic))
        for deterministic in (False, True)
    ]
    for name, reduce in REDUCTIONS.items()
}

# The ids, offsets, sorted_ids and order of a scatterops_index. A plain index has only the first,
# and one that came sorted the first two. Beside bare offsets, ids has the shape [length, 0].
Index = tuple[Any, ...]

Struct = list[tuple[Any, ...]]


def _addressable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its memory is misaligned or does not hold its values."""
    if tensor.is_neg() or tensor.is_conj() or tensor.data_ptr() % tensor.itemsize:
        return tensor.clone()
    return tensor


def _dtype(tensor: Tensor) -> int:
    number: int | None = NUMBER_TYPES.get(tensor.dtype)
    return _OPAQUE_TYPES[tensor.itemsize] if number is None else number


def _dense(tensor: Tensor, outer: int, rows: int, inner: int) -> Struct:
    return [(tensor.data_ptr(), _dtype(tensor), outer, rows, inner, rows * inner, inner, 1)]


def _fold(tensor: Tensor, outer: int, rows: int, inner: int) -> tuple[Tensor, Struct]:
    """The tensor as outer x rows x inner, and the view or copy that the struct points to."""
    tensor = _addressable(tensor)
    if tensor.is_contiguous():
        return tensor, _dense(tensor, outer, rows, inner)
    tensor = tensor.reshape(outer, rows, inner)
    return tensor, [(tensor.data_ptr(), _dtype(tensor), outer, rows, inner, *tensor.stride())]


def _matrix(tensor: Tensor) -> tuple[Tensor, Struct]:
    """Likewise, for a tensor whose rows are along dimension 0."""
    rows, *rest = tensor.shape
    return _fold(tensor, 1, rows, math.prod(rest))


def _new(tensor: Tensor) -> Struct:
    """The struct of such a tensor that has just been allocated."""
    rows, *rest = tensor.shape
    inner = math.prod(rest)
    return [(tensor.data_ptr(), _dtype(tensor), 1, rows, inner, 0, inner, 1)]


def _optional(tensor: Tensor | None) -> tuple[Tensor | None, Any]:
    """As `_matrix`, with a pointer that can be a field of another struct."""
    if tensor is None:
        return None, _NULL
    tensor, struct = _matrix(tensor)
    return tensor, ffi.new("scatterops_array[]", struct)


def _write_back(out: Tensor, folded: Tensor) -> None:
    if folded.data_ptr() != out.data_ptr():
        out.copy_(folded.view(out.shape))
    torch.autograd.graph.increment_version(out)


def _around(shape: list[int], dim: int) -> tuple[int, int]:
    return math.prod(shape[:dim]) if dim else 1, math.prod(shape[dim + 1 :])


def _index(index: Index, size: int) -> tuple[Any, Struct]:
    """What the struct points to, and the struct."""
    ids, offsets, sorted_ids, order = index
    if offsets is None:
        ids = _addressable(ids)
        return ids, [(_INDEX_BYTES, ids.numel(), size, ids.data_ptr(), _dtype(ids), *ids.stride())]
    length = ids.shape[0]
    address = _buffer(ids, length) if ids.dim() == 1 else 0
    sorting = (
        (address, 0) if order is None else (_buffer(sorted_ids, length), _buffer(order, length))
    )
    plain = (_INDEX_BYTES, length, size, address, lib.SCATTEROPS_INT32, 1)
    return index, [(*plain, *sorting, _buffer(offsets, size + 1))]


def _buffer(tensor: Tensor, length: int) -> int:
    """A part of a `Groups` may have been through a `tree_map`. Kernels check its contents."""
    if tensor.dtype is not torch.int32 or tensor.numel() != length or not tensor.is_contiguous():
        raise ValueError("Groups: a buffer is damaged; build the Groups again")
    return tensor.data_ptr()


def _scalar(alpha: float, factor: Tensor | None) -> Any:
    """`factor`, where given, takes the place of `alpha`, and has the accumulator's dtype."""
    if factor is not None:
        if not factor.is_cpu:
            return ffi.new("scatterops_scalar *", {"data": factor.data_ptr()})
        alpha = factor.item()
    if alpha == 1:
        return _NULL
    return ffi.new("scatterops_scalar *", (alpha, alpha if isinstance(alpha, int) else 0))


@functools.cache
def _label(label: str) -> Any:
    """Cached for good, as a fault record points to it."""
    return ffi.new("char[]", label.encode()) if label else _NULL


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


def _call(
    function: Any, label: str, beside: Tensor, *arguments: Any, guess: int = 0, lent: Any = None
) -> Any:
    """Tries with a `guess` at the bytes of workspace, and then with what C says that it needs.

    Returns the context and its workspace, which the operation's next call may be `lent`.
    """
    if lent is None:
        device = beside.get_device()
        where = torch.get_num_threads() if device < 0 else _torch_private.current_stream(device)
        (context, fault), workspace = _context(label, device, where), None
        if fault is not None and lib.scatterops_fault_pending(fault):
            _faults.raise_unless_capturing(device)
    else:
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


def _tile_guess(src: Tensor) -> int:
    """Bytes that let a short call reduce runs."""
    return src.nbytes // 10 + 4096 if src.is_cuda and src.nbytes <= _SHORT_BYTES else 0


def common_call(
    src: Any, ids: Any, size: int, options: Any, groups: Index | None = None
) -> Tensor | None:
    """A scatter with `options`, or else a gather, along dimension 0 of ordinary dense tensors.

    Gives None for any other arguments, valid or not. The general way gives the same result, but
    its checks and layers take longer than a small kernel does. `groups` is the rest of the index.
    """
    if type(src) is not Tensor or type(ids) is not Tensor:
        return None
    try:
        (length,), (rows, *rest) = ids.shape, src.shape
        src_at, ids_at = src.data_ptr(), ids.data_ptr()
        dtype, id_type = NUMBER_TYPES[src.dtype], _ID_TYPES[ids.dtype]
    except (KeyError, RuntimeError, ValueError):
        return None
    if (
        not (src_at and ids_at and src.is_contiguous() and ids.is_contiguous())
        or not ((src.is_cuda or src.is_cpu) and src.device == ids.device)
        or (src.requires_grad and torch.is_grad_enabled())
        or src_at % src.itemsize
        or ids_at % ids.itemsize
        or src.is_neg()
        or ids.is_neg()
        or length > MAX_LENGTH
    ):
        return None
    if options is None:
        function, label, size, out_rows = lib.scatterops_gather, "gather", rows, length
    elif rows == length:
        function, label, out_rows = lib.scatterops_scatter, "scatter", size
    else:
        return None
    out, inner = src.new_empty(out_rows, *rest), math.prod(rest)
    target = [(out.data_ptr(), dtype, 1, out_rows, inner, 0, inner, 1)]
    source = [(src_at, dtype, 1, rows, inner, 0, inner, 1)]
    if groups is None:
        entries = [(_INDEX_BYTES, length, size, ids_at, id_type, 1)]
        sorts = options and options.deterministic and length <= _SHORT
        guess = 16 * length + src.nbytes // 10 + 4096 if sorts else 0
    else:
        entries, guess = _index(groups, size)[1], _tile_guess(src)
    _call(function, label, src, target, source, entries, options or _NULL, guess=guess)
    return out


def _guess(length: int, size: int) -> int:
    """Bytes that let a short call number so many keys, or put so many entries in groups."""
    return 21 * length + 12 * size + 8192 if length <= _SHORT_KEYS else 0


@functools.lru_cache(maxsize=256)
def _grid(*values: float) -> Any:
    return ffi.new("scatterops_grid *", (values[:3], values[3:6], values[6:]))


def _cloud(points: Tensor, grid: Sequence[float], offsets: Tensor | None) -> tuple[Any, Struct]:
    """`grid` is the voxel size and then the range."""
    (points, (array,)), frames = _fold(points, 1, *points.shape), _optional(offsets)
    return (points, frames), [(_CLOUD_BYTES, array, _grid(*grid)[0], frames[1])]


@_torch_private.constant_in_graphs
def grid_shape(*values: float) -> tuple[int, int, int]:
    shape = ffi.new("int32_t[3]")
    raise_for(lib.scatterops_grid_shape(_grid(*values), shape))
    return shape[0], shape[1], shape[2]


def overlaps(tensor: Tensor, other: Tensor | None = None) -> bool:
    """Whether `tensor` shares memory with `other`, a view of its storage, or else with itself."""
    if other is not None and not _torch_private.share_storage(tensor, other):
        return False

    def layout(of: Tensor) -> Struct:
        vectors = ffi.new("int64_t[]", tuple(of.shape)), ffi.new("int64_t[]", of.stride())
        return [(of.data_ptr(), of.itemsize, of.dim(), *vectors)]

    shared = ffi.new("int32_t *")
    second = _NULL if other is None else layout(other)
    raise_for(lib.scatterops_overlap(layout(tensor), second, shared))
    return bool(shared[0])


# Below, a name that starts with an underscore keeps memory alive until the call has been made.


def group(label: str, groups: Index, ids: Tensor, size: int) -> None:
    sorts = groups[3] is not None
    function = lib.scatterops_group if sorts else lib.scatterops_group_sorted
    _ids, plain = _index((ids, None, None, None), size)
    guess = _guess(ids.numel(), 0) if sorts else 0
    _call(function, label, ids, _index(groups, size)[1], plain, guess=guess)


def group_offsets(label: str, groups: Index, offsets: Tensor) -> None:
    _offsets, given = _matrix(offsets)
    _call(
        lib.scatterops_group_offsets, label, offsets, _index(groups, offsets.numel() - 1)[1], given
    )


def group_rank(label: str, out: Tensor, index: Index, size: int) -> None:
    _ids, entries = _index(index, size)
    _call(lib.scatterops_group_rank, label, out, _new(out), entries)


def gather(
    label: str,
    out: Tensor | None,
    src: Tensor,
    index: Index,
    dim: int,
    alpha: float,
    factor: Tensor | None,
) -> Tensor:
    """Into `out`, or else a new tensor."""
    shape = list(src.shape)
    size, (outer, inner) = shape[dim], _around(shape, dim)
    length = shape[dim] = index[0].shape[0]
    _src, source = _fold(src, outer, size, inner)
    _ids, entries = _index(index, size)
    if out is None:
        result = src.new_empty(*shape)
        target = _dense(result, outer, length, inner)
    else:
        result, target = _fold(out, outer, length, inner)
    _call(lib.scatterops_gather, label, src, target, source, entries, _scalar(alpha, factor))
    if out is not None:
        _write_back(out, result)
    return result


def gather_winners(src: Tensor, arg: Tensor, index: Index, dim: int) -> Tensor:
    shape = list(src.shape)
    size, (outer, inner) = shape[dim], _around(shape, dim)
    length = shape[dim] = index[0].shape[0]
    _src, source = _fold(src, outer, size, inner)
    _arg, args = _fold(arg, outer, size, inner)
    _ids, entries = _index(index, size)
    out = src.new_empty(*shape)
    target = _dense(out, outer, length, inner)
    _call(lib.scatterops_gather_winners, "", src, target, source, entries, args)
    return out


def scatter(
    src: Tensor,
    out: Tensor | None,
    dim: int,
    size: int,
    reduce: str,
    with_old: bool,
    deterministic: bool | None,
    alpha: float,
    factor: Tensor | None,
    label: str,
    *index: Any,
    arg: Tensor | None = None,
) -> Tensor:
    """Into `out`, or else a new tensor. `arg` is contiguous."""
    shape = list(src.shape)
    outer, inner = _around(shape, dim)
    _src, source = _fold(src, outer, shape[dim], inner)
    _ids, entries = _index(index, size)
    if out is None:
        shape[dim] = size
        result, mode = src.new_empty(*shape), FILL
        target = _dense(result, outer, size, inner)
    else:
        result, target = _fold(out, outer, size, inner)
        mode = UPDATE if with_old else REPLACE
    if deterministic is None:
        deterministic = index[1] is not None or torch.are_deterministic_algorithms_enabled()
    args = _NULL if arg is None else ffi.new("scatterops_array[]", _dense(arg, outer, size, inner))
    options = [
        (_OPTIONS_BYTES, REDUCTIONS[reduce], mode, deterministic, _scalar(alpha, factor), args)
    ]
    guess = 0 if index[1] is None else _tile_guess(src)
    _call(lib.scatterops_scatter, label, src, target, source, entries, options, guess=guess)
    if out is not None:
        _write_back(out, result)
    return result


def number_keys(
    label: str, results: Sequence[Tensor], keys: Tensor, mask: Tensor | None, *flags: bool
) -> None:
    """`results` are ids, distinct and count; `flags` are sorted and skips_negative."""
    ids, distinct, count = results
    (_keys, given), (_mask, masking) = _matrix(keys), _optional(mask)
    outputs = _new(ids), _new(distinct), ffi.cast("int64_t *", count.data_ptr())
    options = [(_KEY_OPTIONS_BYTES, *flags, masking)]
    guess = _guess(keys.shape[0], 0)
    _call(lib.scatterops_number_keys, label, keys, *outputs, given, options, guess=guess)


def ravel_index(out: Tensor, coords: Tensor, shape: Sequence[int]) -> None:
    _coords, given = _matrix(coords)
    _call(lib.scatterops_ravel_index, "ravel_index", out, _new(out), given, list(shape))


def to_padded(
    label: str, padded: Tensor, counts: Tensor, src: Tensor, index: Index, fill: complex
) -> None:
    size, capacity, *rest = padded.shape
    (_src, source), (_ids, entries) = _matrix(src), _index(index, size)
    outputs = _dense(padded, size, capacity, math.prod(rest)), _new(counts)
    zero = type(fill) is int and fill == 0
    value = None if zero else torch.full((), fill, dtype=src.dtype, device="cpu")
    element = _NULL if value is None else ffi.cast("void *", value.data_ptr())
    _call(lib.scatterops_to_padded, label, src, *outputs, source, entries, element)


def from_padded(label: str, out: Tensor, padded: Tensor, index: Index) -> None:
    size, capacity, *rest = padded.shape
    _padded, source = _fold(padded, size, capacity, math.prod(rest))
    _ids, entries = _index(index, size)
    _call(lib.scatterops_from_padded, label, out, _new(out), source, entries)


# Below, `cloud` is the points, the grid's values, and the frames' offsets or None.


def voxel_coords(coords: Tensor, *cloud: Any) -> None:
    _points, given = _cloud(*cloud)
    _call(lib.scatterops_voxel_coords, "voxel_coords", coords, _new(coords), given)


def number_voxels(inverse: Tensor, bounds: Tensor, max_voxels: int, *cloud: Any) -> None:
    _points, given = _cloud(*cloud)
    voxels = [(_VOXELS_BYTES, max_voxels, inverse.data_ptr(), bounds.data_ptr())]
    guess = _guess(inverse.numel(), 0)
    _call(lib.scatterops_number_voxels, "voxelize", inverse, voxels, given, guess=guess)


def fill_voxels(
    results: Sequence[Tensor], inverse: Tensor, bounds: Tensor, max_points: int, *cloud: Any
) -> None:
    """`results` are features, coords, counts and slot."""
    _points, given = _cloud(*cloud)
    inverse, bounds = inverse.contiguous(), bounds.contiguous()
    size, mean = results[2].numel(), results[0].dim() == 2
    numbers = (_VOXELS_BYTES, 0, inverse.data_ptr(), bounds.data_ptr())
    voxels = [(*numbers, max_points, size, mean, *map(Tensor.data_ptr, results))]
    guess = _guess(inverse.numel(), size)
    _call(lib.scatterops_fill_voxels, "voxelize", inverse, voxels, given, guess=guess)


def common_voxelize(
    max_points: int, max_voxels: int, mean: bool, *cloud: Any
) -> tuple[Tensor, ...]:
    """`number_voxels` and then `fill_voxels`, which give the parts of `Voxels`.

    As `common_call` does, this spares the general way's layers. Its two calls share a workspace.
    """
    points, _, offsets = cloud
    (length, width), frames = points.shape, 1 if offsets is None else offsets.numel() - 1
    _points, (fields,) = _cloud(*cloud)
    given = ffi.new("scatterops_cloud *", fields)
    inverse = points.new_empty(length, dtype=torch.int64)
    bounds = inverse.new_empty(frames + 1)
    numbers = (_VOXELS_BYTES, max_voxels, inverse.data_ptr(), bounds.data_ptr())
    guess = _guess(length, min(length, frames * max_voxels))
    lent = _call(lib.scatterops_number_voxels, "voxelize", points, [numbers], given, guess=guess)
    slot, last = inverse.new_empty(length), bounds[frames]  # while the device works
    size = int(last.item())
    features = points.new_empty(size, width) if mean else points.new_empty(size, max_points, width)
    coords = points.new_empty(size, 3 if offsets is None else 4, dtype=torch.int32)
    results = features, coords, coords.new_empty(size), slot
    voxels = [(*numbers, max_points, size, mean, *map(Tensor.data_ptr, results))]
    _call(lib.scatterops_fill_voxels, "voxelize", points, voxels, given, lent=lent)
    return *results[:3], inverse, slot, bounds
