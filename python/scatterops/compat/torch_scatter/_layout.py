"""torch_scatter's indices, of any shape, as one index over rows."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from scatterops import Groups, bincount
from scatterops._ops.indexing import tuple_ids_op
from scatterops._runtime import checks
from scatterops.compat.torch_scatter.utils import expanded


class Layout:
    """Merges the dimensions `dims`, along which an index varies, into one at position `at`, so that
    one vector of ids serves. A source of [B, N, C] with an index of [B, N] becomes B * N rows of C,
    in B * size groups.

    `shape` is that of the source, and `size` the number of groups along its `dim`. In the merged
    form, each sample's groups have `margin` spare ones at both ends.
    """

    index: Tensor | Groups

    def __init__(
        self, shape: Sequence[int], dim: int, dims: list[int], size: int, margin: int = 0
    ) -> None:
        self.shape, self.dim, self.dims, self.size, self.margin = shape, dim, dims, size, margin
        self.at, self.merges = dims[0], len(dims) > 1
        self.groups = math.prod(self.sizes(size + 2 * margin))

    def sizes(self, along_dim: int) -> list[int]:
        return [along_dim if dim == self.dim else self.shape[dim] for dim in self.dims]

    def merged(self, tensor: Tensor) -> Tensor:
        if not self.merges:
            return tensor
        # Not `flatten`, which autograd's batched gradients cannot follow.
        moved, end = tensor.movedim(self.dims, self._places()), self.at + len(self.dims)
        sizes = [*moved.shape]
        return moved.reshape([*sizes[: self.at], math.prod(sizes[self.at : end]), *sizes[end:]])

    def merged_groups(self, tensor: Tensor) -> Tensor:
        if self.margin:
            later = [0, 0] * (tensor.dim() - self.dim - 1)
            tensor = torch.nn.functional.pad(tensor, [*later, self.margin, self.margin])
        return self.merged(tensor)

    def split(self, rows: Tensor) -> Tensor:
        return self._unmerged(rows, self.shape[self.dim]).contiguous()

    def split_groups(self, rows: Tensor) -> Tensor:
        if not self.merges:
            return rows
        tensor = self._unmerged(rows, self.size + 2 * self.margin)
        return tensor.narrow(self.dim, self.margin, self.size).contiguous()

    def along(self, vector: Tensor) -> Tensor:
        """A value for each merged row, in the shape that broadcasts over them."""
        return vector.view(vector.shape[0], *[1] * (len(self.shape) - len(self.dims) - self.at))

    def counts(self) -> Tensor:
        return self.along(bincount(self.index, self.groups))

    def positions(self, arg: Tensor) -> Tensor:
        """Merged entries as places along `dim`, and -1 as the first place past them."""
        length = self.shape[self.dim]
        step = math.prod([self.shape[dim] for dim in self.dims if dim > self.dim])
        places = arg // max(step, 1) % max(length, 1) if self.merges else arg
        return places.where(arg >= 0, length)

    def _places(self) -> list[int]:
        return list(range(self.at, self.at + len(self.dims)))

    def _unmerged(self, rows: Tensor, along_dim: int) -> Tensor:
        if not self.merges:
            return rows
        sizes = [*rows.shape[: self.at], *self.sizes(along_dim), *rows.shape[self.at + 1 :]]
        return rows.reshape(sizes).movedim(self._places(), self.dims)


def _unexpanded(
    name: str, index: Tensor, shape: Sequence[int], dim: int
) -> tuple[Tensor, list[int]]:
    """The index without the dimensions that it is only expanded along, and those that are left."""
    if index.dim() == 1 and index.shape[0] == shape[dim]:
        return index, [dim]
    try:
        index = expanded(index, list(shape), dim)
    except RuntimeError:
        need = f"one that broadcasts to {list(shape)}"
        raise checks.wrong_shape(name, "the index", index, need) from None
    repeats = [
        at != dim and size > 0 and (size == 1 or index.stride(at) == 0)
        for at, size in enumerate(shape)
    ]
    kept = tuple([0 if repeat else slice(None) for repeat in repeats])
    return index[kept], [at for at, repeat in enumerate(repeats) if not repeat]


def by_ids(
    name: str, shape: Sequence[int], index: Tensor, dim: int, size: int | None, is_sorted: bool
) -> Layout:
    index, dims = _unexpanded(name, index, shape, dim)
    ids = checks.integers(name, "index", index, index.numel())
    size = checks.size_of(name, ids) if size is None else checks.count(name, "dim_size", size)
    layout = Layout(shape, dim, dims, size)
    if layout.merges:
        cells = tuple_ids_op(ids.unsqueeze(-1), layout.sizes(size), dims.index(dim), name)
        ids = cells.view(ids.shape).where(ids >= 0, ids).flatten()  # tuples wrap negative ids
    layout.index = Groups.from_sorted(ids, layout.groups) if is_sorted else ids
    return layout


def by_offsets(name: str, shape: Sequence[int], indptr: Tensor) -> Layout:
    dim = indptr.dim() - 1
    if indptr.shape[dim] == 0:
        indptr = indptr.new_zeros(1).expand(*indptr.shape[:dim], 1)
    size, length = indptr.shape[dim] - 1, shape[dim]
    offsets, dims = _unexpanded(name, indptr, [*shape[:dim], size + 1], dim)
    if len(dims) == 1:
        layout = Layout(shape, dim, dims, size)
        layout.index = Groups.from_offsets(offsets, length)
        return layout
    # One vector of offsets, whose margins take the entries before and after each sample's groups.
    layout, lines = Layout(shape, dim, list(range(dim + 1)), size, 1), math.prod(shape[:dim])
    starts = torch.arange(lines + 1, device=indptr.device)[:, None] * length
    within = indptr.expand(*shape[:dim], size + 1).reshape(lines, size + 1) + starts[:-1]
    offsets = torch.cat([torch.cat([starts[:-1], within], 1).flatten(), starts[-1]])
    layout.index = Groups.from_offsets(offsets, lines * length)
    return layout
