"""The drop-ins beside the real torch_scatter and spconv, where those are installed."""

import inspect
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map

from clouds import each_cloud, real_frame
from scatter_calls import STATISTICS, each_call, with_gradient
from scatterops.compat import spconv
from scatterops.compat import torch_scatter as ours


@pytest.fixture
def theirs():
    return pytest.importorskip("torch_scatter")


def test_signatures(theirs):
    def parameters(function):
        return [(one.name, one.default) for one in inspect.signature(function).parameters.values()]

    assert ours.__version__ == theirs.__version__
    for name in set(theirs.__all__) - {"torch_scatter", "__version__"}:
        assert parameters(getattr(ours, name)) == parameters(getattr(theirs, name))
    assert parameters(ours.utils.broadcast) == parameters(theirs.utils.broadcast)


def is_comparable(call):
    """Theirs crashes on an empty coo index, gives 0 for a product of nothing, and cannot count by
    one id for each row."""
    if 0 in call.shapes.src:
        return call.form != "coo" and call.how not in ("mul", "gather")
    if call.name == "gather_coo" and "shared" in call.shapes.name:
        return False
    return call.shapes.name != "one id a row" or call.how not in ("mean", "std")


def run_theirs(call, theirs, src, index, out):
    """Integers go to the CPU. On the GPU any tie wins, and a negative int8 spoils others."""
    has_kernels = not src.is_cuda or torch.ops.torch_scatter.cuda_version() != -1
    place = src.device if src.is_floating_point() and has_kernels else "cpu"
    there = None if out is None else out.to(place)
    results = call.run(theirs, src.to(place), index.to(place), there)
    if there is not out:
        out.copy_(there.detach())
    return tree_map(lambda result: result.to(src.device), results)


@each_call(is_comparable)
def test_torch_scatter(call, theirs, device):
    # Theirs has no gradient there.
    slopes = call.how != "logsumexp" and not (call.form == "coo" and "shared" in call.shapes.name)
    for dtype in (torch.float64, torch.int32, torch.int8)[: 1 if call.how in STATISTICS else 3]:
        src, index, old = call.inputs(dtype, device)
        if call.form == "coo":  # their CPU kernel starts from the old value of group 0
            index[..., :1] = 0
        for given in (None, old)[: 1 + call.takes_out]:
            got, got_out = with_gradient(partial(call.run, ours), src, index, given, slopes)
            want, want_out = with_gradient(
                partial(run_theirs, call, theirs), src, index, given, slopes
            )
            if given is not None:
                mend_theirs(call, want, src, index, given)
            if call.how == "std":
                want[1] = want[1].where(want[1].isfinite(), 0)
                torch.testing.assert_close(got_out, want_out)
            torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-7)


def mend_theirs(call, want, src, index, old):
    """Where docs/moving.md lists a difference with `out`, expects what that page promises."""
    if call.how == "logsumexp":  # an empty group keeps its old value
        counts = replace(call, how="sum").by_loops(torch.ones_like(src), index, None)
        want[0] = want[0].where(counts > 0, old)
    elif call.form == "csr" and 0 in call.shapes.src:  # every group is empty, and gets 0
        want[0] = torch.zeros_like(old)
    elif call.form == "coo" and call.how in ("min", "max"):  # the arg, and so the gradient
        has_gradient = len(want) == 3
        want[1:] = with_gradient(call.by_loops, src, index, old, has_gradient)[0][1:]


def assert_as_spconv(points, voxel_size, point_range, *limits):
    theirs = pytest.importorskip("spconv.pytorch.utils")
    settings = list(voxel_size), list(point_range), points.shape[1], *limits
    generators = [package.PointToVoxel(*settings) for package in (spconv, theirs)]
    got, want = (generator.generate_voxel_with_id(points) for generator in generators)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    for name in ("vsize", "coors_range", "grid_size", "grid_stride"):
        assert getattr(generators[0], name) == pytest.approx(getattr(generators[1], name))
    rows = [
        package.gather_features_by_pc_voxel_id(got[1], got[3], -1) for package in (spconv, theirs)
    ]
    assert torch.equal(*rows)


@each_cloud
def test_spconv(cloud):
    if "55" in cloud.name or not cloud.max_voxels:
        pytest.skip("spconv needs a table of all cells, and a voxel")
    grid, limits = cloud.grid, (cloud.max_voxels, cloud.max_points)
    assert_as_spconv(cloud.points("cpu"), grid.voxel_size, grid.point_range, *limits)


@pytest.mark.parametrize("at", range(4))
def test_spconv_on_real_frames(at, data):
    points, setting = real_frame(data, at, "cpu")
    names = "voxel_size", "point_range", "max_voxels", "max_points"
    assert_as_spconv(points.float(), *[setting[name] for name in names])
