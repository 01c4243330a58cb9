"""Small uses of every operation, which each PyTorch mode runs.

A model takes `scatterops` or its reference, rows of shape [length, 3], their ids, and the number of
groups. Add one here for a new operation, and all modes are tested on it.
"""

import pytest
import torch

import scatterops
from cases import REDUCTIONS
from clouds import GRID


def _fresh(reduce):
    return lambda ops, src, ids, size: ops.scatter(src, ids, 0, size, reduce)


def _in_place(reduce, include_self):
    def model(ops, src, ids, size):
        out = src[:size].cos()
        ops.scatter_(out, src, ids, 0, reduce, alpha=0.5, include_self=include_self)
        return out

    return model


def _into_a_view(ops, src, ids, size):
    table = src.cos()
    ops.scatter_(table[1 : size + 1, 1], src[:, 0], ids, alpha=ids.new_full((), 2))
    return table


def _gather(ops, src, ids, size):
    return ops.gather(src[:size].t(), torch.stack([ids, ids]), -1, alpha=3)


def _extremes(ops, src, ids, size):
    (low, first), (high, second) = (
        choose(src, ids, 0, size) for choose in (ops.scatter_min, ops.scatter_max)
    )
    return low * first + high * second


def _filled(ops, src, ids, size):
    means = ops.scatter(src, ids, 0, size, "mean", fill=2)
    return means * ops.scatter_max(src, ids, 0, size, fill=-3)[0]


def _planned(ops, src, ids, size):
    groups = ops.Groups(ids, size)
    return ops.gather(ops.scatter(src, groups, reduce="mean"), groups) * groups.rank[:, None]


def _in_order(ops, src, ids, size):
    groups = ops.Groups(ids, size)
    by_ids = ops.Groups.from_sorted(ids[groups.order], size)
    by_offsets = ops.Groups.from_offsets(groups.offsets, ids.shape[0])
    by_counts = ops.Groups.from_counts(groups.counts, ids.shape[0])
    means = ops.scatter(src, by_counts, reduce="mean")
    return ops.scatter(src, by_ids) * ops.scatter(src, by_offsets, reduce="max") + means


def _ranked(ops, src, ids, size):
    return src * (ops.group_rank(ids) + 2 * ops.group_rank(ids, size))[:, None]


def _padded(ops, src, ids, size):
    padded, counts = ops.to_padded(src, ids, size, 2, fill=0.5)
    return ops.from_padded(padded.cumsum(1).sin() * counts[:, None, None], ops.Groups(ids, size))


def _keyed(ops, src, ids, size):
    keys = torch.stack([ids % 2, ids], 1)
    by_value = ops.Groups.from_keys(keys, size, mask=ids >= 0)
    by_first = ops.Groups.from_keys(ids, size, order="first")
    places = ops.ravel_index(by_value.keys, (2, size)) % 7  # a large factor would magnify rounding
    return ops.scatter(src, by_value) * places[:, None] + ops.scatter(src, by_first).sin()


def _grid(ops):
    return ops.VoxelGrid((2, 2, 4), (-2, -2, -2, 2, 2, 2))


def _voxelized(ops, src, ids, size):
    voxels = ops.voxelize(src, _grid(ops), 2, size, static=True)
    rows = ops.gather(voxels.features.sum(1) * voxels.coords, voxels.inverse)
    return rows * (voxels.slot[:, None] + ops.voxel_coords(src, _grid(ops)))


def _voxel_means(ops, src, ids, size):
    voxels = ops.voxelize([src, src[2:].cos()], _grid(ops), 3, 3, reduce="mean", static=True)
    return voxels.features * voxels.counts[:, None] ** 2 + voxels.offsets


def _by_tuples(ops, src, ids, size):
    tuples = torch.stack([ids, ids % 3], 1)
    table = ops.scatter_nd(src[:size].cos(), ids[:, None], src, "add")
    ops.scatter_nd_(table, tuples, src[:, 0], "max")
    return ops.gather_nd(table, ids[:, None]) * ops.gather_nd(src, tuples[:, 1:], 1)[:, None]


def _by_elements(ops, src, ids, size):
    indices = torch.stack([ids, ids.div(2, rounding_mode="floor"), -ids], 1)
    table = ops.scatter_elements(src[:size].cos(), indices, src)
    table = table + ops.scatter_elements(src[:size], indices, src.sin(), 0, "mul")
    return ops.gather_elements(table, ids[:, None].expand(-1, 3)) * ops.gather_elements(
        src, indices % 3, 1
    )


def _binned(ops, src, ids, size):
    even, edges = ops.histogram(src, size, (-2, 2), weight=src.cos(), density=True)
    uneven = ops.histogram(ids, edges**3, closed=False)[0] + ops.histogram(src, size)[0]
    return even * uneven + ops.bincount(ids, size) * ops.bincount(ids, size, weight=src[:, 0])


def _paired(ops, src, ids, size):
    first, second = src.detach().tanh(), torch.zeros_like(src[:, 0])
    ops.copy_many_([second], [src[:, 1]])
    ops.add_many_([first, second, first], [src, src[:, 2], src.sin()], alpha=0.5)
    return src * first * second[:, None]


def _messages(ops, src, ids, size):
    edges = ops.Edges(ids.flip(0), ids, (size, size + 1))
    x = src[:size, :, None] * src[:size, None, :2]
    total = ops.gather_scatter(x, edges, weight=src) + ops.gather_scatter(x, edges, "mean")
    return total + ops.gather_scatter(x, edges, "max", weight=src[:, 0].cos())


def _by_feature(ops, src, ids, size):
    edges, x = ops.Edges(ids.flip(0), ids, size), src[:size, :, None] * src[:size, None, :2]
    dots = ops.edge_dot(x, x.cos(), edges)
    total = ops.gather_scatter(
        x, edges, "mean", weight=src[:, None, :2], bias=dots, activation="relu"
    )
    rows = ops.gather_scatter(src[:size], edges, weight=src.sin())
    return total + rows[..., None] + ops.gather_scatter(x, edges, "min", bias=src)


def _attention(ops, src, ids, size):
    edges, features = ops.Edges(ids.flip(0), ids, size), src[:, :, None] * src[:, None, :2]
    x, scores = features[:size].sin(), src[:size]
    x = x + ops.gat_attention(x, scores, scores.cos(), edges, bias=src)
    x = x + ops.gat_attention(x, features[1:2], features[2:3], edges)
    x = x + ops.gatv2_attention(x, x.cos(), features[0], edges, edge_features=features)
    out, weights = ops.dot_attention(
        x.sin(), x.cos(), x, edges, bias=src, edge_features=features, return_weights=True
    )
    return out * weights[:size, :, None]


def _statistics(ops, src, ids, size):
    by_group = ops.scatter_logsumexp(src, ids, 0, size).exp() + ops.scatter_std(src, ids, 0, size)
    shares = ops.scatter_softmax(src, ops.Groups(ids, size)) * ops.gather(by_group, ids)
    return shares + ops.scatter_log_softmax(src.t(), ids, 1, size).t().clamp(min=-9)


def _searched(ops, src, ids, size):
    """Searches among only a few points, as the reference compares all pairs."""
    length, count = src.shape[0], 3
    centres = ops.gather(src, ops.farthest_points(src, count)[0])
    within = ops.radius_search(centres, 3.5, src, max_neighbors=2, capacity=2 * length)
    edges = ops.Edges.from_sorted(within.src, within.dst, (count, length))
    nearest = ops.knn_search(centres, 1, capacity=count).src
    return ops.gather_scatter(centres * ops.gather(centres, nearest), edges)


def _bagged(ops, src, ids, size):
    """The first id is in no bag, and the second of the three bags is empty."""
    table, offsets = src[:size].cos(), (torch.arange(4, device=ids.device) + 1) // 2 * 2 + 1
    pairs = torch.stack([ids, ids.flip(0)], 1)
    means = ops.embedding_bag(table, ids, offsets, "mean", weight=src[:, 0])
    highest = ops.embedding_bag(table, pairs, reduce="max", weight=src[:, 1:])
    rest = ops.embedding_bag(src, ids, offsets[:3], "mean", include_last_offset=False)
    return highest[:, :, None] * (means + rest).sum(0)


MODELS = {
    **{reduce: _fresh(reduce) for reduce in REDUCTIONS},
    **{f"{reduce}_in_place": _in_place(reduce, True) for reduce in ("sum", "prod", "max")},
    "mean_without_self": _in_place("mean", False),
    "into_a_view": _into_a_view,
    "gather": _gather,
    "extremes": _extremes,
    "filled": _filled,
    "planned": _planned,
    "in_order": _in_order,
    "ranked": _ranked,
    "padded": _padded,
    "keyed": _keyed,
    "voxelized": _voxelized,
    "voxel_means": _voxel_means,
    "by_tuples": _by_tuples,
    "by_elements": _by_elements,
    "binned": _binned,
    "paired": _paired,
    "messages": _messages,
    "by_feature": _by_feature,
    "attention": _attention,
    "statistics": _statistics,
    "searched": _searched,
    "bagged": _bagged,
}
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def inputs(device, length=11, size=5):
    """The last group is empty, and the first entry is in none."""
    ids = torch.randint(size - 1, (length,), device=device)
    ids[0] = -1
    return torch.randn(length, 3, dtype=torch.float64, device=device), ids, size


def everything(src, ids, size):
    """Results of the core on rows of any width and dtype."""
    groups = scatterops.Groups(ids, size)
    return [
        *(
            scatterops.scatter(src, index, 0, size, how)
            for how in REDUCTIONS
            for index in (ids, groups)
        ),
        *scatterops.scatter_max(src, ids, 0, size),
        scatterops.scatter_(src.new_ones(size, src.size(1)), src, ids, alpha=0.1),
        scatterops.gather(src, ids),
        scatterops.group_rank(ids, size),
        scatterops.group_rank(ids),
        groups.order,
        *scatterops.to_padded(src, ids, size, 2),
        scatterops.Groups.from_keys(ids * 7, order="first").index,
        *scatterops.voxelize(src[:, :1] * src.new_tensor([1, 2, 0.1]), GRID, 5, 70, reduce="mean"),
    ]


def with_gradient(function, src, *rest):
    src = src.detach().requires_grad_()
    result = function(src, *rest)
    result.sin().sum().backward()
    return result.detach().clone(), src.grad.clone()
