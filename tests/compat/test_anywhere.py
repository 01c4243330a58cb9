"""The drop-ins where our kernels do not go: in shipped programs, and on other devices."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import benchmarks  # noqa: F401 (lets PyG be imported without TorchScript)
import scatterops
import shipping
from clouds import GRID
from scatter_calls import each_call, with_gradient
from scatterops import reference
from scatterops.compat import mmcv, patch_pyg, spconv
from scatterops.compat import torch_scatter as ts
from shipping import each_way

SETTINGS = list(GRID.voxel_size), list(GRID.point_range)


@each_call()
def test_the_portable_form(call, device):
    src, index, old = call.inputs(torch.float64, device)
    for given in (None, old)[: 1 + call.takes_out]:
        with scatterops.portable():
            got, out = with_gradient(partial(call.run, ts), src, index, given)
        assert_close(got, with_gradient(call.by_loops, src, index, given)[0])
        assert given is None or call.how == "std" or got[0] is out


def every_function(src, ids, indptr):
    """The sizes come from a shape, from the data and from an `out`."""
    results = [
        ts.scatter_sum(src, ids, 0, dim_size=src.shape[0]),
        ts.scatter_mean(src, ids, 0, out=torch.ones_like(src)),
        ts.segment_max_coo(src, ids),
        ts.segment_min_csr(src, indptr),
        ts.gather_csr(ts.segment_mean_csr(src, indptr), indptr),
        ts.gather_coo(src, ids),
    ]
    names = ("mul", "softmax", "log_softmax", "logsumexp", "std")
    return results + [getattr(ts, f"scatter_{name}")(src, ids, 0) for name in names]


def sorted_inputs(length):
    ids = torch.randint(length, (length,)).sort().values
    return torch.randn(length, 2), ids, torch.searchsorted(ids, torch.arange(length + 2))


@each_way
def test_torch_scatter_at_other_sizes(ship):
    if ship is shipping.exported and torch.__version__ < "2.9":
        pytest.skip("its export asks whether a size is 0")
    run = ship(every_function, sorted_inputs(5))
    for given in map(sorted_inputs, (3, 20)):
        assert_close(run(*given), shipping.Module(every_function)(*given))


@shipping.needs_torchscript
def test_a_batch_of_one_does_not_stand_for_all():
    run = shipping.traced(ts.scatter_sum, (torch.ones(1, 4), torch.zeros(1, 4).long()))
    assert run(torch.ones(2, 2), torch.tensor([[0, 0], [1, 0]]))[0].tolist() == [[2, 0], [1, 1]]


def voxel_layers(points):
    coords = mmcv.Voxelization(*SETTINGS, -1)(points)
    voxels = spconv.PointToVoxel(*SETTINGS, 3, 40, 2, points.device).generate_voxel_with_id(points)
    return [
        mmcv.voxelization(points, *SETTINGS, 2, 40),
        mmcv.dynamic_scatter(points, coords, "mean"),
        voxels,
        spconv.gather_features_by_pc_voxel_id(voxels[0], voxels[3]),
    ]


@shipping.needs_torchscript
def test_voxel_layers_are_traced():
    points = torch.randn(90, 3)
    run = shipping.traced(voxel_layers, (torch.randn(9, 3),))
    assert_close(run(points), shipping.Module(voxel_layers)(points))


def test_a_build_without_kernels_for_the_device(monkeypatch, device):
    """As a CPU-only build on a GPU, or any build on ROCm."""
    given = [one.to(device) for one in sorted_inputs(9)]
    points = torch.randn(90, 3, device=device)
    want = every_function(*given), voxel_layers(points)
    monkeypatch.setattr("scatterops._runtime.portable.HAS_CUDA_KERNELS", False)
    if device.type == "cpu":
        for module in ("_devices", "_pyg"):
            monkeypatch.setattr(f"scatterops.compat.{module}.has_kernels", lambda _: False)
    monkeypatch.delattr("scatterops._runtime.ffi._context")  # which every call into C needs
    assert_close((every_function(*given), voxel_layers(points)), want)
    pyg = pytest.importorskip("torch_geometric")
    with patch_pyg():
        assert_close(pyg.utils.scatter(*given[:2], 0, 9), reference.scatter(*given[:2], 0, 9))


def test_another_kind_of_device():
    """Fake tensors stand in for Apple's GPU."""
    with torch._subclasses.FakeTensorMode():
        src, ids = torch.ones(4, 2, device="mps"), torch.zeros(4, dtype=torch.int64, device="mps")
        with pytest.raises(ValueError, match=r"src is on mps.*scatterops\.portable"):
            scatterops.scatter(src, ids, 0, 3)
        with scatterops.portable():
            own = scatterops.scatter(src, ids, 0, 3)
        for result in (own, ts.scatter_mean(src, ids, 0, dim_size=3)):
            assert (result.device.type, result.shape) == ("mps", (3, 2))


@pytest.mark.parametrize("scripted", [False, pytest.param(True, marks=shipping.needs_torchscript)])
def test_the_portable_form_checks_its_arguments(scripted):
    src, ids = torch.ones(3, 2), torch.tensor([0, 2, 0])
    total, by_offsets, gather = (
        torch.jit.script(one) if scripted else scatterops.portable()(one)
        for one in (ts.scatter_sum, ts.segment_sum_csr, ts.gather_csr)
    )
    for message, call in [
        ("within the dimensions", lambda: total(src, ids[:2], -3)),
        ("shape of src", lambda: total(src[:, :1], ids, 0, src.clone())),
        ("dtype of src", lambda: total(src, ids, 0, src.long())),
        ("integer type", lambda: total(src, ids > 0, 0)),
        ("one more offset", lambda: gather(src, torch.tensor([0, 1, 3]))),
    ]:
        with pytest.raises((TypeError, ValueError, torch.jit.Error), match=message):
            call()
    assert by_offsets(src, ids[:0]).shape == (0, 2)
