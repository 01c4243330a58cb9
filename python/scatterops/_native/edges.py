"""Message passing. A `side` is the `Index` of one end of the edges, and then its neighbours."""

from typing import Any

from torch import Tensor

from scatterops._capi import ffi, lib
from scatterops._native.calls import call
from scatterops._native.rows import FILL, runs_guess
from scatterops._native.structs import (
    NULL,
    OPTIONS_BYTES,
    REDUCTIONS,
    Index,
    Struct,
    buffer,
    fresh,
    index_struct,
    matrix,
)

_EDGES_BYTES = ffi.sizeof("scatterops_edges")


def _side(side: Index) -> Struct:
    (groups,) = index_struct(side[:4], side[1].numel() - 1)[1]
    return [(_EDGES_BYTES, buffer(side[4], groups[1]), groups)]


def group_edges(sides: Index, src: Tensor, dst: Tensor, sources: int, targets: int) -> None:
    """`sides` is that of the sources, and then that of the targets."""
    _src, starts = index_struct((src, None, None, None), sources)
    _dst, ends = index_struct((dst, None, None, None), targets)
    call(lib.scatterops_group_edges, "Edges", src, _side(sides[:5]), _side(sides[5:]), starts, ends)


def gather_scatter(
    out: Tensor,
    arg: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    reduce: str,
    label: str,
    side: Index,
) -> None:
    (_x, rows), (_weight, weights) = matrix(x), (None, NULL) if weight is None else matrix(weight)
    args: Any = NULL if arg is None else ffi.new("scatterops_array[]", fresh(arg))
    options = [(OPTIONS_BYTES, REDUCTIONS[reduce], FILL, True, NULL, args)]
    arguments = fresh(out), rows, _side(side), weights, options
    call(lib.scatterops_gather_scatter, label, x, *arguments, guess=runs_guess(x, side[4].numel()))


def edge_dots(out: Tensor, own: Tensor, x: Tensor, side: Index) -> None:
    (_own, first), (_x, second) = matrix(own), matrix(x)
    call(lib.scatterops_edge_dots, "", x, fresh(out), first, second, _side(side))
