"""`radius_search` and `knn_search`, against the reference, SciPy and vesin."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import scatterops
from clouds import real_frame
from scatterops import Edges, Groups, knn_search, radius_search, reference
from scatterops._debug.check import compare
from searches import CUBE, TRICLINIC, Scene, crystal_arguments, each_crystal, each_scene

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def checked(function, **arguments):
    found = function(**arguments)
    compare(function.__name__, found, arguments)
    assert (found.dst[found.dst >= 0].diff() >= 0).all()
    return found


def on_a_line(xs, device):
    return torch.tensor(xs, dtype=torch.float32, device=device)[:, None]


def as_set(found):
    columns = [one.tolist() for one in found if one is not None]
    return {(src, dst, *map(tuple, rest)) for src, dst, *rest in zip(*columns, strict=True)}


# ---- The table ----


@each_scene
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_the_table_of_scenes(scene, dtype, device):
    arguments = scene.arguments(device, dtype)
    checked(radius_search, radius=scene.radius, **arguments)
    checked(radius_search, radius=scene.radius, max_neighbors=5, **arguments)
    checked(knn_search, k=33 if dtype == torch.float32 else 3, **arguments)


@each_scene
def test_the_portable_form(scene, device):
    arguments = Scene(
        "", tuple(min(size, 99) for size in scene.sizes), 0, scene.dims, scene.spread, scene.queries
    ).arguments(device, torch.float64)
    with scatterops.portable():
        results = radius_search(radius=scene.radius, **arguments), knn_search(k=4, **arguments)
    assert_close(results[0], reference.radius_search(radius=scene.radius, **arguments))
    assert_close(results[1], reference.knn_search(k=4, **arguments))


@pytest.mark.parametrize("dims", [3, 5])
@pytest.mark.parametrize("k", [0, 1, 32, 64, 65, 199, 200, 2**40])
def test_any_k(k, dims, device):
    points = Scene("", (200,), 0, dims, "lattice").arguments(device)["points"]
    found = knn_search(points, k)
    assert len(found.src) == 200 * min(k, 199)
    compare("knn_search", found, {"points": points, "k": k})


@settings(max_examples=40)
@given(
    sizes=st.lists(st.integers(0, 300), min_size=2, max_size=5),
    dims=st.integers(1, 5),
    spread=st.sampled_from(["uniform", "lattice", "scan", "equal", "not finite"]),
    radius=st.floats(0, 6),
    cap=st.none() | st.integers(0, 70),
    dtype=st.sampled_from(DTYPES),
)
def test_random_scenes(sizes, dims, spread, radius, cap, dtype, device):
    arguments = Scene("", tuple(sizes), radius, dims, spread).arguments(device, dtype)
    checked(radius_search, radius=radius, max_neighbors=cap, **arguments)


# ---- Known results ----


def test_a_cap_keeps_the_nearest(device):
    found = radius_search(on_a_line([0, 1, 3, 7], device), 10, max_neighbors=1)
    assert (found.src.tolist(), found.dst.tolist()) == ([1, 0, 1, 2], [0, 1, 2, 3])


def test_a_cap_of_0_keeps_nothing(device):
    points = torch.ones(50, 3, device=device)  # all at a distance of 0
    assert knn_search(points, 0).src.tolist() == []
    assert radius_search(points, 1, max_neighbors=0, capacity=2).src.tolist() == [-1, -1]


def test_a_radius_may_be_a_tensor(device):
    points, radius = on_a_line([0, 1, 3], device), torch.tensor(1.5, device=device)
    assert radius_search(points, radius).src.tolist() == [1, 0]
    assert torch.compile(radius_search, backend="eager")(points, radius).src.tolist() == [1, 0]
    refused = partial(
        pytest.raises, TypeError, match="radius is a tensor, but needs to be a Python"
    )
    with scatterops.portable(), refused():
        radius_search(points, radius)

    class Search(torch.nn.Module):
        def forward(self, points, radius):
            return radius_search(points, radius, capacity=4).src

    with refused():
        torch.export.export(Search(), (points, radius), strict=False)


def test_equal_points_are_neighbors_and_the_lowest_win(device):
    found = knn_search(torch.ones(4, 3, device=device), 2)
    assert found.src.view(4, 2).tolist() == [[1, 2], [0, 2], [0, 1], [0, 1]]


def test_an_atom_meets_images_beyond_the_adjacent_cells(device):
    cell = torch.eye(3, device=device)
    shifts = radius_search(cell[:1] / 3, 2.1, cell=cell).shifts
    lengths = shifts.square().sum(1).bincount()
    assert lengths.tolist() == [0, 6, 12, 8, 6]
    assert len(shifts.unique(dim=0)) == 32


def test_a_pair_at_the_radius_is_left_out(device):
    points = on_a_line([0, 2, 2], device)
    assert as_set(radius_search(points, 2)) == {(1, 2), (2, 1)}
    assert len(radius_search(points, math.nextafter(2, 3)).src) == 6
    assert len(radius_search(points, 1e-200).src) == 2


def test_distances_that_overflow_still_give_k(device):
    found = knn_search(on_a_line([0, 3e38, -3e38], device), 2)
    assert found.src.tolist() == [1, 2, 0, 2, 0, 1]


# ---- Periodic cells ----


@each_crystal
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_crystals(crystal, dtype, device):
    arguments = crystal_arguments(crystal, device, dtype)
    pairs = as_set(checked(radius_search, **arguments))
    assert pairs == {(dst, src, (-x, -y, -z)) for src, dst, (x, y, z) in pairs}
    assert as_set(checked(radius_search, max_neighbors=40, **arguments)) <= pairs
    checked(radius_search, queries=arguments["points"][:4] * 3, **arguments)


@each_crystal
@pytest.mark.parametrize("atoms", [None, 42_000])
def test_crystals_against_vesin(crystal, atoms, device):
    vesin = pytest.importorskip("vesin")
    arguments = crystal_arguments(crystal, device, torch.float64)
    if atoms:
        arguments["points"] = torch.randn(atoms, 3, dtype=torch.float64, device=device) * 70
        arguments["cell"] = arguments["cell"] * 60
    search = vesin.NeighborList(cutoff=arguments["radius"], full_list=True)
    points, cell = (arguments[name].cpu().numpy() for name in ("points", "cell"))
    dst, src, shifts = search.compute(points, cell, arguments["pbc"], "ijS")
    assert as_set(radius_search(**arguments)) == as_set((src, dst, shifts))


def test_an_extremely_skewed_cell_gives_the_pairs_of_its_lattice(device):
    points, cube = torch.rand(30, 3, device=device).double() * 10, torch.tensor(CUBE).double()
    mixing = torch.tensor([[1, 0, 0], [3000, 1, 0], [-700, 3000, 1]]).double()
    found = radius_search(points, 7, cell=(mixing @ cube).to(device))
    in_cube = found._replace(shifts=(found.shifts.cpu().double() @ mixing).int())
    assert as_set(in_cube) == as_set(reference.radius_search(points, 7, cell=cube.to(device)))


def test_a_molecule_in_a_huge_cell_keeps_its_digits(device):
    points = torch.randn(300, 3, device=device) * 3
    found = radius_search(points, 2, cell=torch.eye(3, device=device) * 1e8)
    assert as_set(found[:2]) == as_set(reference.radius_search(points, 2))


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("spread", ["not finite", "far apart"])
@pytest.mark.parametrize("is_periodic", [False, True])
def test_many_points_agree_with_themselves_as_queries(is_periodic, spread, dtype, device):
    """CUDA then takes a leaf of queries at a time, which may span clouds."""
    sizes = (5, 0, 40, 38_000, 1, 1, 33, 3300, 7)
    given = Scene("", sizes, 0, spread=spread).arguments(device, dtype)
    if is_periodic:
        scales = torch.tensor([0.1, 1, 0.2, 1.2, 0.02, 1, 1, 2, 1], device=device)[:, None, None]
        given["cell"] = torch.tensor(TRICLINIC, device=device) * scales
    given["batch"][-3:] = -1

    def rows(found):
        return torch.column_stack([one for one in found if one is not None]).unique(dim=0)

    found = radius_search(radius=0.25, **given)
    wanted = rows(
        radius_search(radius=0.25, queries=given["points"], query_batch=given["batch"], **given)
    )
    wanted = wanted[(wanted[:, 0] != wanted[:, 1]) | wanted[:, 2:].any(1)]
    assert len(found.src) == len(wanted)
    assert_close(rows(found), wanted)


def test_long_lists_of_many_points_end_at_the_capacity(cuda):
    points = torch.rand(42_000, 3, device=cuda)
    whole = radius_search(points, 0.1)
    assert_close(whole.dst.bincount().cpu(), radius_search(points.cpu(), 0.1).dst.bincount())
    assert (points[whole.src] - points[whole.dst]).norm(dim=1).max() < 0.10001
    assert len((whole.dst * len(points) + whole.src).unique()) == len(whole.src)
    part = radius_search(points, 0.1, capacity=100_001)
    with pytest.raises(IndexError, match="capacity is 100001"):
        scatterops.check()
    assert_close(part[:2], [one[:100_001] for one in whole[:2]])


@pytest.mark.parametrize("shares", ["nothing", "cell", "pbc"])
def test_a_cell_for_each_cloud(shares, device):
    arguments = Scene("", (20, 0, 300, 7), 0, queries=(3, 2, 30, 7)).arguments(device)
    cell = (
        torch.tensor([CUBE, CUBE, TRICLINIC, TRICLINIC], device=device)
        * torch.rand(1).add(1).item()
    )
    pbc = [[True] * 3, [True] * 3, [True, False, True], [False, True, False]]
    cell, pbc = cell[2] if shares == "cell" else cell, np.array(pbc[2]) if shares == "pbc" else pbc
    assert checked(radius_search, radius=4, cell=cell, pbc=pbc, **arguments).shifts.any()


# ---- Real frames ----


@pytest.mark.parametrize("at", [0, 2])
def test_real_frames_against_scipy(at, data, device):
    tree_of = pytest.importorskip("scipy.spatial").cKDTree
    points = real_frame(data, at, device)[0][:, :3].float()
    exact, size = points.cpu().double().numpy(), len(points)
    tree = tree_of(exact)

    nearest = knn_search(points, 8).src.view(size, 8).cpu().numpy()
    distances = np.linalg.norm(exact[nearest] - exact[:, None], axis=2)
    np.testing.assert_allclose(distances, tree.query(exact, 9)[0][:, 1:], rtol=1e-6)
    assert (np.diff(np.sort(nearest)) > 0).all()

    radius, queries = 0.2, slice(0, None, 23)
    src, dst, _ = radius_search(points, radius, points[queries])
    pairs = tree_of(exact[queries]).sparse_distance_matrix(
        tree, radius * 1.001, output_type="ndarray"
    )
    ours, keys = (dst * size + src).cpu().numpy(), pairs["i"] * size + pairs["j"]
    is_found = np.isin(keys, ours)
    assert is_found.sum() == len(ours)
    is_clear = abs(pairs["v"] / radius - 1) > 1e-6
    assert (is_found == (pairs["v"] < radius))[is_clear].all()


# ---- Inputs as they come ----


@pytest.mark.parametrize("dims", [3, 6])
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_layout_and_dtype(dims, dtype, device):
    wide = torch.rand(dims + 2, 801, device=device).to(dtype).requires_grad_()
    points, queries = wide[1:-1, 1::2].t(), torch.rand(1, dims, device=device).expand(9, -1)
    batch = (torch.arange(800, device=device) // 300).int()[::2]
    found = checked(knn_search, points=points, k=4, batch=batch)
    assert not found.src.requires_grad
    checked(radius_search, points=points, radius=0.5, queries=queries)


def test_every_form_of_a_batch(device):
    points = torch.rand(700, 3, device=device)
    ids = torch.tensor([0] * 400 + [2] * 280 + [-1] * 20, device=device)
    wanted = reference.knn_search(points, 3, batch=ids)
    counts = torch.tensor([400, 0, 280], device=device)
    forms = ids, Groups(ids), Groups.from_sorted(ids), Groups.from_counts(counts, 700)
    for batch in (*forms, ids.where(ids < 0, ids * 2**50)):
        assert_close(knn_search(points, 3, batch=batch), wanted)
    late = Groups.from_offsets(torch.tensor([270, 600, 690], device=device), 700)
    checked(knn_search, points=points, k=3, batch=late)


def test_each_run_and_both_devices_give_the_same(cuda):
    points = Scene("", (40_000,), 0, spread="scan").arguments("cpu")["points"]
    for options in ({}, {"cell": torch.tensor(TRICLINIC) * 9.0}):
        on_gpu = {name: value.to(cuda) for name, value in options.items()}
        capped = partial(radius_search, radius=0.5, max_neighbors=9)
        assert_close(
            capped(points.to(cuda), **on_gpu), capped(points, **options), check_device=False
        )
        found = radius_search(points.to(cuda), 0.002, **on_gpu)
        assert_close(radius_search(points.to(cuda), 0.002, **on_gpu), found)
        assert as_set(found) == as_set(radius_search(points, 0.002, **options))


# ---- A fixed capacity ----


@pytest.mark.parametrize("options", [{}, {"max_neighbors": 3}])
def test_a_capacity_pads(options, device):
    arguments = crystal_arguments("cube", device) | options
    exact = radius_search(**arguments)
    for spare in (0, 40_000):
        padded = radius_search(**arguments, capacity=len(exact.src) + spare)
        for got, want, fill in zip(padded, exact, (-1, -1, 0), strict=True):
            assert_close(got, torch.cat([want, want.new_full((spare, *want.shape[1:]), fill)]))


@pytest.mark.parametrize("cap", [None, 40])
@pytest.mark.parametrize("dims", [3, 4])
def test_too_many_pairs_are_a_fault(cap, dims, device):
    points, count = torch.rand(50, dims, device=device), 50 * (cap or 49)
    search = partial(radius_search, points, 9, max_neighbors=cap)
    with pytest.raises(IndexError, match=f"there are {count} pairs, but capacity is 77"):  # noqa: PT012
        found = search(capacity=77)
        scatterops.check()
    if device.type == "cuda":
        assert_close(found[:2], [one[:77] for one in search()[:2]])


def test_a_graph_replay_follows_the_points(cuda):
    points, cell = torch.rand(7000, 3, device=cuda) * 10, torch.tensor(TRICLINIC, device=cuda) * 1.0
    search = partial(
        radius_search, points, 0.5, cell=cell, pbc=[True, True, False], capacity=90_000
    )
    search()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = search()
    points.uniform_(0, 10)
    graph.replay()
    assert_close(found, search())


def test_compiled_without_a_capacity(device):
    def degrees(points):
        return scatterops.bincount(radius_search(points, 0.3).dst, len(points))

    points = torch.rand(60, 3, device=device)
    wanted = (torch.cdist(points, points) < 0.3).sum(1) - 1
    torch.compiler.reset()
    assert_close(torch.compile(degrees, backend="aot_eager")(points), wanted)


def test_edges_take_the_result_without_sorting_it(device):
    src, dst, _ = radius_search(torch.rand(900, 3, device=device), 0.15, capacity=20_000)
    assert_close(Edges.from_sorted(src, dst, 900)._sides, Edges(src, dst, 900)._sides)
    assert Edges.from_sorted(src[:0], dst[:0], (3, 4)).dst.offsets.tolist() == [0] * 5
    with pytest.raises(IndexError, match=r"Edges.from_sorted: .* sorted"):  # noqa: PT012
        Edges.from_sorted(dst, src, 900)
        scatterops.check()


# ---- Bad input ----


def ids(*values):
    return torch.tensor(values)


EYE = torch.eye(3)
REFUSALS = [
    ({"radius": -1}, ValueError, "radius is -1.0, but needs to be finite, and 0 or more"),
    ({"radius": math.nan}, ValueError, "radius is nan"),
    ({"radius": math.inf}, ValueError, "radius is inf"),
    ({"radius": "1"}, TypeError, "radius is '1'"),
    ({"points": torch.ones(1, 3, 3)}, ValueError, "concatenate them and pass a batch"),
    ({"points": EYE.long()}, TypeError, "points is torch.int64"),
    ({"queries": EYE[:, :2]}, ValueError, "queries has shape .* needs 3 columns"),
    ({"queries": EYE, "batch": ids(0, 0, 0)}, ValueError, "both batch and query_batch"),
    ({"query_batch": ids(0, 0, 0)}, ValueError, "queries is not"),
    ({"batch": ids(0, 0)}, ValueError, "batch has 2 entries"),
    ({"batch": ids(0, 1, 0)}, IndexError, ": batch holds 0 at position 2, after 1; .* sorted"),
    ({"batch": ids(-2, 0, 0)}, IndexError, ": batch holds -2"),
    (
        {"queries": EYE, "batch": ids(0, 0, 1), "query_batch": ids(1, 0, 1)},
        IndexError,
        "query_batch holds 0 at position 1",
    ),
    ({"max_neighbors": -1}, ValueError, "max_neighbors is -1"),
    ({"capacity": 2**31}, ValueError, "capacity is 2147483648"),
    ({"pbc": [True] * 3}, ValueError, "pbc is given, but cell is not"),
    ({"cell": EYE[:2]}, ValueError, "cell has shape"),
    ({"cell": EYE, "points": EYE[:, :2]}, ValueError, "a cell needs 3"),
    ({"cell": EYE, "pbc": [True, False]}, ValueError, "pbc has shape"),
    ({"cell": EYE, "pbc": "xy"}, TypeError, "pbc is 'xy'"),
    ({"cell": EYE.expand(2, 3, 3)}, ValueError, "2 clouds, which needs a batch"),
    ({"cell": EYE.expand(2, 3, 3), "batch": ids(0, 1, 2)}, IndexError, "out of range for size 2"),
    ({"cell": EYE * 0}, ValueError, "cell of cloud 0 is singular"),
    ({"cell": torch.arange(9.0).view(3, 3) / 7}, ValueError, "singular"),
    ({"cell": EYE * math.nan}, ValueError, "singular or not finite"),
    ({"cell": EYE / 1000}, ValueError, "images of the cell of cloud 0 than the limit of 1048576"),
    ({"cell": EYE, "points": EYE * 1e12}, ValueError, "of points lies past the limit"),
]


@pytest.mark.parametrize(("changes", "error", "message"), REFUSALS)
def test_refusals(changes, error, message, device):
    arguments = {"points": EYE, "radius": 1.5} | changes
    moved = {name: one.to(device) for name, one in arguments.items() if torch.is_tensor(one)}
    with pytest.raises(error, match=f"radius_search.*{message}"):
        radius_search(**arguments | moved)


def test_too_many_pairs_are_refused_before_they_are_counted_or_allocated(device):
    with pytest.raises(ValueError, match="more pairs than the limit of 2147483647"):
        radius_search(torch.rand(1_000_000, 3, device=device), 9)


def test_a_periodic_search_has_no_portable_form():
    with scatterops.portable(), pytest.raises(RuntimeError, match="radius_search: a periodic"):
        radius_search(EYE, 1, cell=EYE)
