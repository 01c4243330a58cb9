"""Random shapes, layouts and real values, on seeded draws."""

import itertools
from dataclasses import replace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import scatterops
from cases import FLOATS, NUMBERS, REDUCTIONS, Case, assert_same, index_forms, layouts
from clouds import Cloud
from scatterops._debug.check import compare
from scatterops._runtime.structs import overlaps

cases = st.builds(
    Case,
    name=st.just("drawn"),
    length=st.integers(0, 40) | st.integers(100, 3000),
    size=st.integers(1, 12) | st.integers(1, 600),
    inner=st.tuples() | st.tuples(st.integers(1, 70) | st.sampled_from([8, 16, 64, 136])),
    outer=st.tuples() | st.tuples(st.integers(1, 3)),
    spread=st.sampled_from(["uniform", "hot", "equal", "masked"]),
)
seeds = st.integers(0, 2**31)


@settings(max_examples=200)
@given(cases, st.sampled_from(NUMBERS), st.sampled_from(REDUCTIONS), seeds, st.data())
def test_agrees_with_the_reference(device, case, dtype, reduce, seed, data):
    torch.manual_seed(seed)

    def any_of(choices):
        return choices[data.draw(st.integers(0, len(choices) - 1))]

    def values(rows):
        drawn = (torch.randn(*case.outer, rows, *case.inner, device=device) * 3).to(dtype)
        return any_of([drawn, *layouts(drawn)])

    src, table = values(case.length), values(case.size)
    shared = {"index": any_of(index_forms(case.ids(device), case.size)), "dim": case.dim}
    alpha = any_of([1, -0.7] if dtype.is_floating_point else [1, -3])
    in_place = {"out": table, "alpha": alpha, "include_self": any_of([True, False])}
    for name, arguments in {
        "gather": {"src": table, "alpha": alpha},
        "scatter": {"src": src, "dim_size": case.size, "reduce": reduce},
        "scatter_min": {"src": src, "dim_size": case.size},
        "scatter_": {"src": src, "reduce": reduce, **in_place},
    }.items():
        before = {"out": table.clone()} if "out" in arguments else {}
        result = getattr(scatterops, name)(**shared, **arguments)
        compare(name, result, shared | arguments | before)


@settings(max_examples=50)
@given(cases, seeds)
def test_gather_and_sum_are_adjoint(device, case, seed):
    torch.manual_seed(seed)
    ids, src, table = (
        case.ids(device),
        case.src(torch.int64, device),
        case.table(torch.int64, device),
    )
    assert_same(
        (scatterops.gather(table, ids, case.dim) * src).sum(),
        (scatterops.scatter(src, ids, case.dim, case.size) * table).sum(),
    )


views = st.tuples(
    st.integers(0, 20), st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), max_size=4)
)


@settings(max_examples=500)
@given(views, views)
def test_aliasing_agrees_with_enumeration(first, second):
    buffer = torch.empty(256)

    def build(offset, dims):
        sizes, strides = [size for size, _ in dims], [stride for _, stride in dims]
        steps = itertools.product(*([stride * at for at in range(size)] for size, stride in dims))
        return buffer.as_strided(sizes, strides, offset), [offset + sum(step) for step in steps]

    (a, in_a), (b, in_b) = build(*first), build(*second)
    assert overlaps(a) == (len(set(in_a)) < len(in_a))
    assert overlaps(a, b) == bool(set(in_a) & set(in_b))


clouds = st.builds(
    Cloud,
    name=st.just("drawn"),
    length=st.integers(0, 70) | st.integers(100, 6000),
    max_points=st.integers(1, 80),
    max_voxels=st.integers(0, 12) | st.integers(1, 900),
    columns=st.integers(3, 9),
    spread=st.sampled_from(["normal", "crowded", "sweeps", "on borders"]),
)


@settings(max_examples=100)
@given(clouds, st.sampled_from(FLOATS), st.sampled_from([None, "mean"]), seeds, st.data())
def test_voxels_agree_with_the_reference(device, cloud, dtype, reduce, seed, data):
    torch.manual_seed(seed)
    ends = data.draw(st.lists(st.integers(0, cloud.length), max_size=5))
    arguments = replace(cloud, frames=tuple(sorted(ends)) or None).options(device)
    arguments |= {"points": cloud.points(device, dtype), "reduce": reduce, "static": seed % 2 == 0}
    compare("voxelize", scatterops.voxelize(**arguments), arguments)
