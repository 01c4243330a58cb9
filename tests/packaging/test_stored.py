"""What users stored with each release still opens, and gives the right results."""

import json
import pickle
import re
import zipfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import programs
import scatterops
from scatterops import Edges, Groups, VoxelGrid, reference

RELEASED = Path(__file__).parents[1] / "released"

each_release = pytest.mark.parametrize("release", programs.PARTS)
each_exporter = pytest.mark.parametrize("version", ["2.6", "2.11"])


def test_objects_of_0_1(device):
    stored = torch.load(RELEASED / "0.1/objects.pt", map_location=device, weights_only=True)
    src = torch.tensor([1.0, 2.0, 4.0, 8.0], device=device)
    sums = {"plain": [5, 0, 2], "sorted": [3, 0, 4], "offsets": [2, 0, 12], "keys": [2, 5, 8]}
    for name, wanted in sums.items():
        assert isinstance(stored[name], Groups)
        assert scatterops.scatter(src, stored[name]).tolist() == wanted
    assert stored["keys"].keys.tolist() == [-3, 7, 9]
    assert isinstance(stored["edges"], Edges)
    assert scatterops.gather_scatter(src, stored["edges"]).tolist() == [8, 3]
    assert stored["grid"] == VoxelGrid((1, 1, 2), (0, 0, 0, 4, 4, 4))
    assert stored["voxels"].coords.tolist() == [[1, 2, 1]]


def test_objects_of_0_2(device):
    stored = torch.load(RELEASED / "0.2/objects.pt", map_location=device, weights_only=True)
    src = torch.tensor([1.0, 2.0, 4.0, 8.0], device=device)
    assert scatterops.scatter(src, stored["counts"]).tolist() == [3, 0, 4]
    assert scatterops.gather_scatter(src, stored["edges"]).tolist() == [8, 3, 0, 0]
    pairs = stored["neighbors"]
    assert (pairs.src.tolist(), pairs.dst.tolist(), pairs.shifts) == ([1, 0], [0, 1], None)


@pytest.mark.parametrize(
    ("name", "wanted"), [("SGD", -2), ("rowwise", -1 - 0.5**0.5), ("SparseAdam", -2)]
)
def test_training_goes_on_from_a_table_of_0_2(name, wanted, device):
    stored = torch.load(RELEASED / "0.2/tables.pt", map_location=device, weights_only=False)
    table, optimizer = stored[name]
    optimizer.load_state_dict(optimizer.state_dict())
    programs.train(table, optimizer)
    rows = torch.tensor([[0.0], [wanted], [0.0]], device=device).expand(3, 2)
    assert_close(table.weight.float(), rows, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("module", "name"),
    [("_scatter", "scatter_max"), ("_edges", "gather_scatter"), ("_grid", "voxel_coords")],
)
def test_a_pickled_function(module, name):
    """A model that holds a function stores the module in which the release defined it."""
    function = getattr(scatterops, name)
    assert pickle.loads(f"cscatterops.{module}\n{name}\n.".encode()) is function
    assert pickle.loads(pickle.dumps(function)) is function


def test_new_pickles_name_no_private_module():
    for name in set(scatterops.__all__) - {"reference"}:
        assert getattr(scatterops, name).__module__ == "scatterops", name


def load_exported(release, name, version):
    if torch.__version__ < version:
        pytest.skip("PyTorch loads no program of a later release")
    return torch.export.load(RELEASED / release / f"{name}-torch{version}.pt2").module()


@each_release
@each_exporter
def test_an_exported_step(release, version):
    program, inputs = load_exported(release, "step", version), programs.inputs()
    assert_close(program(*inputs), programs.step(release, reference, *inputs))


@each_release
@each_exporter
def test_an_exported_program_that_takes_groups_and_edges(release, version):
    src, ids = programs.inputs()
    totals, groups = load_exported(release, "planned", version)(
        src, *programs.plans(scatterops, ids)
    )
    wanted, wanted_groups = programs.Planned(reference)(src, *programs.plans(reference, ids))
    assert_close((totals, groups.order), (wanted, wanted_groups.order))


@pytest.mark.skipif(not hasattr(torch.jit, "load"), reason="needs TorchScript")
def test_a_scripted_program(device):
    """Scripted drop-ins of 0.1 name our operators. Later ones are portable."""
    src, ids = torch.tensor([1.0, 4, 2], device=device), torch.tensor([0, 0, 1], device=device)
    values, arg, rows, softmax = torch.jit.load(RELEASED / "0.1/drop-ins.pt")(src, ids)
    assert (values.tolist(), arg.tolist(), rows.tolist()) == ([4, 2], [1, 2], [2.5, 2.5, 2])
    assert_close(softmax, torch.cat([src[:2].softmax(0), src.new_ones(1)]))


@each_release
def test_the_stored_programs_name_every_operator(release):
    named = set()
    for path in RELEASED.glob("*/*.pt*"):
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                named.update(re.findall(rb"ops\.scatterops\.(\w+)", archive.read(member)))
    record = json.loads((RELEASED / release / "interface.json").read_text())
    assert {name.partition("::")[2].encode() for name in record["operators"]} - named == set()
