"""The programs that are stored beside this file, which between them name every released operator.

With a release installed, `python tests/released/programs.py FOLDER` stores them. The tests load
them, and compare their results with what these functions give for `scatterops.reference`.
"""

import io
import sys
import zipfile
from pathlib import Path

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import scatterops
from scatterops.compat import torch_scatter

SIZE = 4


def inputs():
    ids = torch.tensor([2, -1, 0, 2, 2, 0, 1])
    return torch.randn(len(ids), 3, dtype=torch.float64), ids


def by_groups(ops, src, ids):
    groups = ops.Groups(ids, SIZE)
    by_ids = ops.Groups.from_sorted(ids[groups.order], SIZE)
    by_offsets = ops.Groups.from_offsets(groups.offsets, len(ids))
    by_keys = ops.Groups.from_keys(ids, SIZE)
    return [
        ops.gather(ops.scatter(src, ids, 0, SIZE, "mean"), groups, alpha=2),
        ops.scatter_max(src, by_ids)[0] + ops.scatter(src, by_offsets),
        ops.scatter_softmax(src, by_keys) * ops.group_rank(ids)[:, None],
        ops.from_padded(ops.to_padded(src, ids, SIZE, 2)[0], groups),
        ops.scatter_(torch.ones(SIZE, 3, dtype=src.dtype), src.detach(), ids, alpha=0.5),
    ]


def by_coordinates(ops, src, ids):
    grid, table = ops.VoxelGrid((2, 2, 4), (-2, -2, -2, 2, 2, 2)), src[:SIZE].cos()
    return [
        ops.voxelize(src, grid, 2, SIZE, static=True).features,
        ops.ravel_index(ops.voxel_coords(src, grid), (1, 2, 2)),
        ops.gather_nd(ops.scatter_nd(table, ids[:, None], src, "max"), ids[:, None]),
        ops.scatter_nd_(table.detach().clone(), ids[:, None], src.detach(), "add"),
        ops.histogram(src, SIZE, (-2, 2))[0] + ops.bincount(ids, SIZE),
    ]


def by_edges_and_pairs(ops, src, ids):
    edges, total = ops.Edges(ids.flip(0), ids, SIZE), torch.zeros_like(src)
    ops.copy_many_([total], [src.detach()])
    ops.add_many_([total], [src.detach().sin()], alpha=2)
    reduced = [ops.gather_scatter(src[:SIZE], edges, how, weight=src) for how in ("mean", "max")]
    return [*reduced, total]


def step(ops, src, ids):
    """Results of every family, and the gradient of their sum."""
    src = src.detach().requires_grad_()
    parts = (by_groups, by_coordinates, by_edges_and_pairs)
    results = torch.cat([result.flatten() for part in parts for result in part(ops, src, ids)])
    return results.detach(), torch.autograd.grad(results.sin().sum(), src)[0]


class Planned(torch.nn.Module):
    """Takes a `Groups` and an `Edges`, and returns a `Groups`."""

    def __init__(self, ops):
        super().__init__()
        self.ops = ops

    def forward(self, src, groups, edges):
        totals = self.ops.gather_scatter(self.ops.scatter(src, groups), edges)
        return totals, self.ops.Groups(groups.index.flip(0), SIZE)


def plans(ops, ids):
    return ops.Groups(ids, SIZE), ops.Edges(ids.flip(0), ids, SIZE)


def drop_ins(src: Tensor, ids: Tensor):
    values, arg = torch_scatter.scatter_max(src, ids, 0)
    rows = torch_scatter.gather_coo(torch_scatter.scatter_mean(src, ids, 0), ids)
    return values, arg, rows, torch_scatter.scatter_softmax(src, ids, 0)


def store_exported(path, module, arguments, dynamic_shapes=None):
    program = torch.export.export(module, arguments, dynamic_shapes=dynamic_shapes, strict=False)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of this machine
    torch.export.save(program, path)


def store_scripted(path, function):
    whole = zipfile.ZipFile(io.BytesIO(torch.jit.script(function).save_to_buffer()))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as stored:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):  # these hold the paths of this machine
                stored.writestr(name, whole.read(name))


if __name__ == "__main__":
    folder, (src, ids) = Path(sys.argv[1]), inputs()
    version = ".".join(torch.__version__.split(".")[:2])
    traced = make_fx(lambda src, ids: step(scatterops, src, ids))(src, ids)
    store_exported(folder / f"step-torch{version}.pt2", traced, (src, ids))
    arguments = (src, *plans(scatterops, ids))
    # With dynamic sizes, a program also stores guards, which name attributes of its inputs.
    shapes = torch.export.ShapesCollection()
    for tensor in filter(torch.is_tensor, tree_leaves(arguments)):
        shapes[tensor] = {0: torch.export.Dim.AUTO}
    store_exported(folder / f"planned-torch{version}.pt2", Planned(scatterops), arguments, shapes)
    store_scripted(folder / "drop-ins.pt", drop_ins)
