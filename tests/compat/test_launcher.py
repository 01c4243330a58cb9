"""python -m scatterops.compat"""

import subprocess

import pytest

import shipping
from cases import run_python

SCRIPT = """
import atexit, multiprocessing, pickle, subprocess, sys
import beside, torch_scatter

def report():
    print(torch_scatter.__name__, flush=True)

if __name__ == "__main__":
    print(beside.NAME, *sys.argv[1:], flush=True)
    report()
    worker = multiprocessing.get_context("spawn").Process(target=report)
    worker.start()
    worker.join()
    subprocess.run([sys.executable, "-c", "from torch_scatter.utils import broadcast"], check=True)
    atexit.register(lambda: pickle.loads(pickle.dumps(report))())
"""


def launch(*arguments, **environment):
    return run_python("-m", "scatterops.compat", *arguments, **environment).stdout.splitlines()


def test_a_script_and_its_children_get_the_drop_in(tmp_path):
    (tmp_path / "beside.py").write_text("NAME = 'beside'")
    (tmp_path / "train.py").write_text(SCRIPT)
    printed = launch(tmp_path / "train.py", "--help", "-m", "--", "a b")
    assert printed == ["beside --help -m -- a b", *["scatterops.compat.torch_scatter"] * 3]


@pytest.mark.skipif(not shipping.HAS_TORCHSCRIPT, reason="PyG needs TorchScript")
def test_pyg_is_patched_and_the_exit_status_is_kept(tmp_path):
    pytest.importorskip("torch_geometric")
    script = "from torch_geometric.utils import scatter; print(scatter.__module__); exit(3)"
    (tmp_path / "train.py").write_text(script)
    with pytest.raises(subprocess.CalledProcessError) as failed:
        launch(tmp_path / "train.py")
    assert (failed.value.returncode, failed.value.stdout) == (3, "scatterops.compat._pyg\n")


def test_a_module():
    assert launch("-m", "calendar", 2001, 2)[0].strip() == "February 2001"


def test_a_missing_script(tmp_path):
    with pytest.raises(subprocess.CalledProcessError) as failed:
        launch(tmp_path / "absent.py")
    assert "there is no file" in failed.value.stderr
