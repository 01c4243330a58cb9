"""What is stored beside this file, in a folder for each release.

A release's programs name every operator that it added. The tests load them, and compare their
results with what these functions give for `scatterops.reference`. Before a release, run
`python tests/released/programs.py` under the oldest PyTorch and a recent one, to fill its folder.
"""

import shutil
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import scatterops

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


def by_heads(ops, src, ids):
    edges, x = ops.Edges(ids.flip(0), ids, SIZE), src[:SIZE, None]
    return [
        ops.gather_scatter(x, edges, "mean", weight=src[:, 0]),
        ops.gather_scatter(x, edges, weight=src[:, None]),
        ops.gather_scatter(x, edges, bias=src[:, None], activation="relu"),
        ops.gat_attention(x, x[..., 0], x[..., 1], edges, bias=src[:, :1]),
        ops.gat_attention(x, src[None, :1], src[None, 1:2], edges),
        ops.gatv2_attention(x, x.cos(), src[:1], edges, edge_features=src[:, None]),
        *ops.dot_attention(x, x.cos(), x.sin(), edges, return_weights=True),
    ]


def by_neighbors(ops, src, ids):
    length, cell = len(src), 3 * torch.eye(3, dtype=src.dtype)
    nearest = ops.knn_search(src, 2, capacity=2 * length)
    images = ops.radius_search(src, 2.9, max_neighbors=1, cell=cell, capacity=length)
    return [
        ops.gather_scatter(src, ops.Edges.from_sorted(nearest.src, nearest.dst, length)),
        ops.gather(src, images.src) + images.shifts,
        ops.gather(src, ops.farthest_points(src, 3)),
    ]


def by_bags(ops, src, ids):
    counts = ops.bincount(ids, SIZE)
    return [
        ops.scatter(src, ops.Groups.from_counts(counts, len(ids)), reduce="mean", fill=2),
        ops.embedding_bag(src, ids, counts.cumsum(0), "mean", weight=src[:, 0]),
        ops.embedding_bag(src.detach(), ids[None], reduce="max"),
    ]


PARTS = {
    "0.1": (by_groups, by_coordinates, by_edges_and_pairs),
    "0.2": (by_heads, by_neighbors, by_bags),
}


def step(release, ops, src, ids):
    """Results of the release's new operations, and the gradient of their sum."""
    src = src.detach().requires_grad_()
    results = torch.cat([one.flatten() for part in PARTS[release] for one in part(ops, src, ids)])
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


def objects():
    return {
        "counts": scatterops.Groups.from_counts(torch.tensor([2, 0, 1]), 4),
        "edges": scatterops.Edges.from_sorted(torch.tensor([3, 0, 1]), torch.tensor([0, 1, 1]), 4),
        "neighbors": scatterops.radius_search(torch.tensor([[0.0], [1.0], [5.0]]), 2),
    }


def train(table, optimizer):
    """One step, in which row 1 has a gradient of 1, and the others none."""
    optimizer.zero_grad()
    table(torch.tensor([[1]], device=table.weight.device)).sum().backward()
    optimizer.step()


def trained_tables():
    """Whole modules of zeros and their optimizers, after one step at a rate of 1."""
    nn, optim, zeros = scatterops.nn, scatterops.optim, torch.zeros(3, 2)
    tables = [
        kind.from_pretrained(zeros.to(dtype, copy=True), freeze=False, sparse=True)
        for kind, dtype in [(nn.Embedding, torch.float32), *[(nn.EmbeddingBag, torch.bfloat16)] * 2]
    ]
    pairs = {
        "SparseAdam": (tables[0], optim.SparseAdam(tables[0].parameters(), 1)),
        "SGD": (tables[1], optim.SGD(tables[1].parameters(), 1)),
        "rowwise": (tables[2], optim.Adagrad(tables[2].parameters(), 1, rowwise=True)),
    }
    for pair in pairs.values():
        train(*pair)
    return pairs


def store_exported(path, module, arguments, dynamic_shapes=None):
    program = torch.export.export(module, arguments, dynamic_shapes=dynamic_shapes, strict=False)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of this machine
    torch.export.save(program, path)


if __name__ == "__main__":
    release, (src, ids) = scatterops.__version__.rpartition(".")[0], inputs()
    folder = Path(__file__).parent / release
    version = ".".join(torch.__version__.split(".")[:2])
    traced = make_fx(lambda src, ids: step(release, scatterops, src, ids))(src, ids)
    store_exported(folder / f"step-torch{version}.pt2", traced, (src, ids))
    arguments = (src, *plans(scatterops, ids))
    # With dynamic sizes, a program also stores guards, which name attributes of its inputs.
    shapes = torch.export.ShapesCollection()
    for tensor in filter(torch.is_tensor, tree_leaves(arguments)):
        shapes[tensor] = {0: torch.export.Dim.AUTO}
    store_exported(folder / f"planned-torch{version}.pt2", Planned(scatterops), arguments, shapes)
    torch.save(objects(), folder / "objects.pt")
    torch.save(trained_tables(), folder / "tables.pt")
    shutil.copy(Path(scatterops.get_include(), "scatterops.h"), folder)
