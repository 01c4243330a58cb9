"""`Edges`, a graph that is sorted once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from scatterops._capi import lib
from scatterops._ops import public
from scatterops._ops.buffers import (
    checked_once,
    is_consistent_csr,
    is_well_formed_csr,
    load_buffers,
    move_buffers,
    new_buffers,
)
from scatterops._ops.groups import Groups
from scatterops._portable import edges as portable_form
from scatterops._runtime import checks, structs, torch_private
from scatterops._runtime.dispatch import needs_dispatcher, operator
from scatterops._runtime.ffi import call
from scatterops._runtime.index import CSR, checked_buffers
from scatterops._runtime.library import MAX_LENGTH
from scatterops._runtime.structs import pack_index
from scatterops._runtime.torch_private import is_fake

_FORMAT = 1  # of the pickled state


class Adjacency(NamedTuple):
    """A graph's edges, grouped by one end: a `CSR`, with the other end as its column indices."""

    ids: Tensor
    offsets: Tensor
    sorted_ids: Tensor
    order: Tensor
    neighbours: Tensor  # the other end of each edge, in sorted order

    def nodes(self) -> int:  # PyTorch 2.6 cannot compile a property of a named tuple
        return self.offsets.shape[0] - 1

    def csr(self) -> CSR:
        return CSR(self.ids, self.offsets, self.sorted_ids, self.order)


class Graph(NamedTuple):
    by_src: Adjacency
    by_dst: Adjacency

    @property
    def offsets(self) -> Tensor:
        """`dispatch` looks at this tensor to decide how a call is routed."""
        return self.by_dst.offsets

    def checked(self) -> "Graph":
        *by_src, _ = checked_buffers(*self.by_src, self.by_dst.ids)
        return Graph(Adjacency(*by_src), Adjacency(*checked_buffers(*self.by_dst)))

    def length(self) -> int:
        return self.by_dst.ids.shape[0]

    def reversed(self) -> "Graph":
        return Graph(self.by_dst, self.by_src)


def _graph_of(buffers: Sequence[Tensor]) -> Graph:
    return Graph(Adjacency(*buffers[:5]), Adjacency(*buffers[5:]))


_BUFFER_NAMES = [f"{end}_{field}" for end in ("src", "dst") for field in Adjacency._fields]
GRAPH = ", ".join(f"Tensor {name}" for name in _BUFFER_NAMES)


class Edges:
    """A snapshot of the edges from `src_index` to `dst_index`, sorted by either end.

    `size` is the number of sources and of targets, or one number for both. An edge with -1 at
    either end is left out.
    """

    __module__ = "scatterops"  # the name that pickles store
    # The tensors of `_graph`. Exported programs store this attribute's name, and need it flat.
    _sides: tuple[Tensor, ...]
    _checked: Graph | None = None

    @public
    def __init__(self, src_index: Tensor, dst_index: Tensor, size: int | Sequence[int]) -> None:
        self._set(_group_edges_op(*_checked_ends("Edges", src_index, dst_index, size)))

    @classmethod
    @public
    def from_sorted(
        cls, src_index: Tensor, dst_index: Tensor, size: int | Sequence[int]
    ) -> "Edges":
        """Takes edges that are sorted by target already, as those of `radius_search` are, and so
        sorts only once. Any edges with -1 come last."""
        ends = _checked_ends("Edges.from_sorted", src_index, dst_index, size)
        edges = object.__new__(cls)
        edges._set(_group_sorted_edges_op(*ends))
        return edges

    def _set(self, buffers: tuple[Tensor, ...]) -> None:
        self._sides = buffers
        if not needs_dispatcher(self._sides[1]):  # the kernel has just made them
            self._checked = _graph_of(self._sides)

    @classmethod
    def _of(cls, buffers: tuple[Tensor, ...]) -> "Edges":
        edges = object.__new__(cls)
        edges._sides = buffers
        return edges

    @property
    def _graph(self) -> Graph:
        if is_dynamo_compiling() or self._checked is None:
            return checked_once(self, _graph_of(self._sides))
        return self._checked

    @property
    def src(self) -> Groups:
        """The edges, grouped by source."""
        return self._groups(self._graph.by_src)

    @property
    def dst(self) -> Groups:
        """The edges, grouped by target."""
        return self._groups(self._graph.by_dst)

    def _groups(self, edges: Adjacency) -> Groups:
        by_end = Groups._of((edges.ids, edges.offsets, edges.sorted_ids, edges.order))
        if not is_dynamo_compiling() and self._checked is not None:
            by_end._checked = CSR(*by_end._parts)
        return by_end

    @property
    def size(self) -> tuple[int, int]:
        """The number of sources, and of targets."""
        by_src, by_dst = self._graph
        return by_src.nodes(), by_dst.nodes()

    @property
    def device(self) -> torch.device:
        return self._graph.by_dst.offsets.device

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Edges":
        """The same edges on `device`."""
        return self._of(move_buffers(self._sides, device, non_blocking))

    def __repr__(self) -> str:
        return f"Edges(length={self._graph.length()}, size={self.size}, device='{self.device}')"

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _FORMAT, **dict(zip(_BUFFER_NAMES, self._sides, strict=True))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._sides = load_buffers(
            "Edges", state, _FORMAT, _BUFFER_NAMES, _is_well_formed, _is_consistent
        )
        self._checked = None


def reversed_edges(edges: Edges) -> Edges:
    """The same edges, from their targets to their sources."""
    by_src, by_dst = edges._graph
    return Edges._of((*by_dst, *by_src))


def _checked_ends(
    name: str, src_index: Tensor, dst_index: Tensor, size: int | Sequence[int]
) -> tuple[Tensor, Tensor, int, int]:
    src = checks.ids(name, "src_index", src_index)
    dst = checks.ids(name, "dst_index", dst_index, src.device)
    if checks.differ(dst.shape, src.shape):
        raise checks.wrong_shape(name, "dst_index", dst, f"that of src_index, {list(src.shape)}")
    sizes = size if isinstance(size, (tuple, list)) else (size, size)
    if len(sizes) != 2:
        raise ValueError(f"{name}: size is {size}, but needs to be (sources, targets)")
    sources, targets = [checks.count(name, "size", one, MAX_LENGTH) for one in sizes]
    return src, dst, sources, targets


def _is_well_formed(*buffers: Any) -> bool:
    by_src, by_dst = _graph_of(buffers)
    return is_well_formed_csr(*by_src) and is_well_formed_csr(*by_dst, by_src.ids)


def _is_consistent(*buffers: Any) -> bool:
    graph = _graph_of(buffers)
    return (graph.by_src.ids < 0).equal(graph.by_dst.ids < 0) and all(
        is_consistent_csr(own.csr()) and other.ids.index_select(0, own.order).equal(own.neighbours)
        for own, other in (graph, graph.reversed())
    )


def checked_graph(operation: str, edges: object, device: torch.device) -> Graph:
    """Checks an operation's `edges` argument."""
    if not isinstance(edges, Edges):
        raise TypeError(
            f"{operation}: edges is {type(edges).__name__}, but needs to be an Edges; for an "
            "edge_index among n nodes, pass Edges(*edge_index, n)"
        )
    graph = edges._graph
    if graph.by_dst.offsets.device != device:
        raise checks.wrong_device(operation, "edges", edges.device, device)
    return graph


_INT32 = lib.SCATTEROPS_INT32
_pack_edges = structs.packer("scatterops_edges")


def edges_struct(edges: Sequence[Tensor]) -> bytes:
    """Takes the fields of an `Adjacency`."""
    ids, offsets, sorted_ids, order, neighbours = edges
    sorting = sorted_ids.data_ptr(), order.data_ptr(), offsets.data_ptr()
    groups = pack_index(ids.numel(), offsets.numel() - 1, ids.data_ptr(), _INT32, 1, *sorting)
    return _pack_edges(neighbours.data_ptr(), groups)


_GROUPING = (
    "(Tensor src, Tensor dst, SymInt sources, SymInt targets) -> "
    f"({', '.join(['Tensor'] * len(_BUFFER_NAMES))})"
)


@operator(f"group_edges{_GROUPING}", portable_form.group_edges)
def _group_edges_op(src: Tensor, dst: Tensor, sources: int, targets: int) -> tuple[Tensor, ...]:
    return _group(lib.scatterops_group_edges, "Edges", src, dst, sources, targets)


@operator(f"group_sorted_edges{_GROUPING}", portable_form.group_edges)
def _group_sorted_edges_op(
    src: Tensor, dst: Tensor, sources: int, targets: int
) -> tuple[Tensor, ...]:
    function = lib.scatterops_group_sorted_edges
    return _group(function, "Edges.from_sorted", src, dst, sources, targets)


def _group(
    function: Any, label: str, src: Tensor, dst: Tensor, sources: int, targets: int
) -> tuple[Tensor, ...]:
    edges = src.shape[0]
    sorting = edges, edges, edges
    buffers = new_buffers(src, edges, sources + 1, *sorting, edges, targets + 1, *sorting)
    if not is_fake(src):
        _src, _, starts = structs.index(src, sources)
        _dst, _, ends = structs.index(dst, targets)
        by_src, by_dst = edges_struct(buffers[:5]), edges_struct(buffers[5:])
        call(function, label, src.get_device(), by_src, by_dst, starts, ends)
    return buffers


torch.serialization.add_safe_globals([Edges])
torch_private.register_container(Edges, ("_sides",), Edges._of)
