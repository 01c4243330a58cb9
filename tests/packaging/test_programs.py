"""The demo, the benchmarks and the examples."""

import json
import re
from pathlib import Path

import pytest
import torch

import scatterops.__main__
from benchmarks import bags, pyg_models, report, run, scaling, sweep, training, wall_time
from cases import run_python
from examples import distributed, graphsage, pillars, potential

ROOT = Path(__file__).parents[2]


def test_demo(capsys):
    scatterops.__main__.main()
    printed = capsys.readouterr().out
    assert scatterops.build_info() in printed
    assert printed.count(" equal ") == 5


@pytest.mark.slow
def test_benchmarks_from_run_to_page(tmp_path, monkeypatch, device):
    monkeypatch.delenv("SCATTEROPS_DATA", raising=False)
    monkeypatch.setattr(wall_time, "ROUNDS", 1)
    monkeypatch.setattr(wall_time, "MOST_CALLS", 2)
    results, page = tmp_path / "results.json", tmp_path / "results.md"
    run.main([*run.ROWS, "--shrink", "8192", "--device", device.type, "--output", str(results)])
    assert [row["name"] for row in json.loads(results.read_text())["rows"]] == list(run.ROWS)
    page.write_text(f"before\n{report.START}stale\n{report.END}after\n")
    report.main([str(results)])
    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1], "stale" in lines) == ("before", "after", False)
    shown = [row.workload for row in run.ROWS.values() if row.in_manual]
    assert [line.split(" | ")[0][2:] for line in lines if line.endswith("x |")] == shown


def test_training_grid(tmp_path, monkeypatch, device):
    monkeypatch.setattr(wall_time, "ROUNDS", 1)
    monkeypatch.setattr(wall_time, "MOST_CALLS", 2)
    output = tmp_path / "training.json"
    training.main([str(output), "--device", device.type, "--lengths", "64"])
    cells = json.loads(output.read_text())["cells"]
    assert len(cells) == len(training.PANELS) * len(training.WIDTHS) * len(training.SPREADS)
    assert output.with_suffix(".png").stat().st_size > 0


def test_pyg_models(tmp_path, monkeypatch, capsys, device):
    monkeypatch.setattr(wall_time, "ROUNDS", 1)
    monkeypatch.setattr(wall_time, "MOST_CALLS", 2)
    output, chosen = tmp_path / "models.json", ["--layers", "GIN", "Edge", "--graphs", "hubs"]
    options = "--eager", "--shrink", "4096", "--device", device.type, "--output", str(output)
    pyg_models.main([*chosen, *options])
    assert [list(cell["us"]) for cell in json.loads(output.read_text())["cells"]] == [
        ["patched", "PyG", "PyG, sparse"],
        ["patched", "PyG"],
    ]
    assert "| GIN | " in capsys.readouterr().out


def test_benchmarks_refuse_a_wrong_result(monkeypatch):
    monkeypatch.setattr(scatterops, "gather", lambda src, index, alpha: src[index] + 1)
    with pytest.raises(RuntimeError, match="differs from the reference"):
        run.main(["gather", "--shrink", "8192", "--device", "cpu"])


def test_sweep(tmp_path, monkeypatch, capsys, device):
    monkeypatch.setattr(sweep, "WIDTHS", (1, 3))
    output = tmp_path / "sweep.json"
    sweep.main([str(output), "--device", device.type, "--shrink", "100000"])
    cells = json.loads(output.read_text())["cells"]
    assert len(cells) == 4 * 2 * len(sweep.LENGTHS) * len(sweep.IDS)
    assert f" of {len(cells)} results" in capsys.readouterr().out
    assert output.with_suffix(".png").stat().st_size > 0


def test_growth_of_tables(capsys, monkeypatch):
    monkeypatch.setattr(wall_time, "ROUNDS", 1)
    bags.main(["--device", "cpu", "--shrink", "8192"])
    assert capsys.readouterr().out.count("x\n") == 3 * len(bags.ROW_MOVES)


def test_scaling(capsys, cuda):
    scaling.main(["--shrink", "8192"])
    rows = capsys.readouterr().out.splitlines()[2:]
    assert tuple(row.split()[1] for row in rows) == scaling.NAMES


@pytest.mark.parametrize("name", ["scatter", "voxels", "histograms", "models"])
def test_notebook(name, monkeypatch):
    nbclient, nbformat = map(pytest.importorskip, ["nbclient", "nbformat"])
    monkeypatch.delenv("SCATTEROPS_DATA", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # at full size, they need the GPU to themselves
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    path = ROOT / "benchmarks" / f"{name}.ipynb"
    executed = nbclient.execute(nbformat.read(path, 4), cwd=path.parent)
    outputs = [output for cell in executed.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2


@pytest.mark.slow
def test_two_processes_have_the_gradients_of_one(tmp_path, monkeypatch, device):
    monkeypatch.chdir(ROOT)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    options = "--steps", 3, "--device", device.type, "--output", tmp_path / "gradients.pt"
    run_python(
        *torchrun,
        "--nproc-per-node=2",
        "-m",
        distributed.__name__,
        *options,
        GLOO_SOCKET_IFNAME="lo",
    )
    _, wanted = distributed.train(
        distributed.Classifier().to(device), distributed.share(0, 1, device), 3
    )
    torch.testing.assert_close(torch.load(tmp_path / "gradients.pt"), wanted)


@pytest.mark.parametrize("repeats", [1, 3])
def test_molecular_dynamics_conserves_energy(repeats, device):
    energies = potential.simulate(repeats, 60, device)
    assert energies.sum(1).std() < energies[:, 1].std() / 100


def test_roc_auc_counts_ties_as_halves():
    assert graphsage.roc_auc(torch.tensor([1.0, 2, 2, 3]), torch.tensor([0, 0, 1, 1])) == 0.875


def assert_learns_as_plain_pytorch(graph, least, *settings):
    ours = graphsage.train(graph, graphsage.neighbour_mean(graph), *settings)
    plain = graphsage.train(graph, graphsage.plain_neighbour_mean(graph), *settings)
    assert ours.roc_auc > least
    assert ours.roc_auc == pytest.approx(plain.roc_auc, abs=0.005)


def test_graphsage_on_a_synthetic_graph(device):
    assert_learns_as_plain_pytorch(graphsage.load(None, device), 0.9, 80, 32, 0)


def losses_in(mode, device):
    graph = graphsage.load(None, device)
    return graphsage.train(graph, graphsage.neighbour_mean(graph), 15, 32, 0, mode).losses


def test_graphsage_compiles_whole_with_the_same_losses(device):
    torch.testing.assert_close(losses_in("compiled", device), losses_in("eager", device))


def test_graphsage_as_a_cuda_graph_has_the_same_losses(cuda):
    assert torch.equal(losses_in("CUDA graph", cuda), losses_in("eager", cuda))


def test_neighbour_mean_on_tolokers(data, device):
    graph = graphsage.load(data / "graphs" / "tolokers.npz", device)
    x = graph.features.double().requires_grad_()
    results = []
    for build in (graphsage.neighbour_mean, graphsage.plain_neighbour_mean):
        mean = build(graph)(x)
        results.append((mean, torch.autograd.grad(mean, x, x)))
    torch.testing.assert_close(*results)


def test_graphsage_on_tolokers(data, cuda):
    graph = graphsage.load(data / "graphs" / "tolokers.npz", cuda)
    assert_learns_as_plain_pytorch(graph, 0.78, 200, 64, 0)


@pytest.mark.slow(45)
def test_graphsage_is_reproducible(device):
    printed = run_python(graphsage.__file__, "--steps", 5, "--device", device.type).stdout
    assert "the same weights, bit for bit" in printed


def run_pillars(tmp_path, device, *arguments):
    picture = tmp_path / "view.png"
    pillars.main([*map(str, arguments), "--device", device.type, "--output", str(picture)])
    assert picture.stat().st_size > 50_000


def test_pillars_on_a_synthetic_frame(tmp_path, capsys, device):
    run_pillars(tmp_path, device)
    reached, kept = re.search(r"reached (\S+) of the (\S+) kept", capsys.readouterr().out).groups()
    assert 0 < int(reached.replace(",", "")) <= int(kept.replace(",", ""))


@pytest.mark.parametrize(
    ("file", "options", "totals"),
    [
        ("kitti_000002_full.bin", [], "5,035 pillars keep 34,316"),
        (
            "nuscenes_10sweep_f16.bin",
            ["--sensor=nuscenes", "--half"],
            "22,286 pillars keep 195,171",
        ),
    ],
)
def test_pillars_on_real_frames(file, options, totals, data, tmp_path, capsys, device):
    run_pillars(tmp_path, device, data / "lidar" / file, *options)
    assert totals in capsys.readouterr().out


@pytest.mark.parametrize("content", [None, b"", b"1234567", bytes(20)])
def test_pillars_refuses_a_file_that_is_no_frame(content, tmp_path, capsys):
    if content is not None:
        (tmp_path / "frame.bin").write_bytes(content)
    with pytest.raises(SystemExit):
        pillars.main([str(tmp_path / "frame.bin")])
    assert "frame.bin" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("header", "columns", "dtype", "options", "cause"),
    [
        (b"", 5, torch.float32, [], "try --sensor nuscenes\n"),
        (b"", 5, torch.float16, [], "try --sensor nuscenes --half"),
        (b"", 4, torch.float32, ["--sensor=nuscenes"], "try --sensor kitti\n"),
        (b"", 4, torch.float32, ["--half"], "try --sensor kitti\n"),
        (b"", 3, torch.float32, [], "do not read as points of 4 float32"),
        (b"ply\nend_header \n", 4, torch.float32, [], "is a PLY file"),
    ],
)
def test_pillars_names_the_cause_of_a_misreading(
    header, columns, dtype, options, cause, tmp_path, capsys
):
    """The size of each file would also fit the points that were asked for."""
    frame = pillars.synthetic_frame(2000, columns).to(dtype)
    (tmp_path / "frame.bin").write_bytes(header + frame.numpy().tobytes())
    with pytest.raises(SystemExit):
        pillars.main([str(tmp_path / "frame.bin"), *options])
    assert cause in capsys.readouterr().err


def test_pillars_notices_a_real_frame_of_another_sensor(data, tmp_path, capsys):
    frame = pillars.read_frame(data / "lidar" / "nuscenes_10sweep_f16.bin", 5, half=True)
    (tmp_path / "frame.bin").write_bytes(frame.numpy().tobytes())
    with pytest.raises(SystemExit):
        pillars.main([str(tmp_path / "frame.bin")])
    assert "try --sensor nuscenes\n" in capsys.readouterr().err
