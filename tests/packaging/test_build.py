"""How the build finds the toolkit and chooses architectures. Small scripts stand in for the tools.

`scripts/release cuda12` compiles with a real CUDA 12.
"""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
KNOWN = {"11.8": "35 70 90", "12.1": "50 52 60 61 70 75 80 86 90", "13.0": "75 80 86 90 100 120"}


def write_tool(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def dry_run(folder, release, gpus="", variable="CUDA_HOME", **environment):
    """With a toolkit that is not on PATH."""
    listing = f"printf 'sm_%s\\n' {KNOWN[release]}"
    version = f"echo Cuda compilation tools, release {release}, V{release}.0"
    write_tool(
        folder / "cuda/bin/nvcc", f'if [ "$1" = --version ]; then {version}; else {listing}; fi'
    )
    write_tool(
        folder / "bin/nvidia-smi", f"printf '%s\\n' {gpus}" if gpus else "echo failed; exit 9"
    )
    environment |= {"PATH": f"{folder}/bin:/usr/bin:/bin", variable: str(folder / "cuda")}
    command = [shutil.which("make"), "-n", "-C", ROOT / "csrc", f"BUILD={folder}/build"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("release", "listed", "gpus", "wanted", "note"),
    [
        ("12.1", "", "", "sm_70 sm_75 sm_80 sm_90 compute_90", "found no GPU"),
        ("13.0", "", "", "sm_75 sm_80 sm_90 compute_90", "found no GPU"),
        ("12.1", "", "8.6 8.6 6.1", "sm_86", "leaving out sm_61"),
        ("12.1", "5.2 6.0 6.1 7.0 8.0 9.0+PTX", "", "sm_70 sm_80 sm_90 compute_90", "out sm_52"),
        ("13.0", "7.0;9.0a", "8.6", "sm_90", "leaving out sm_70"),
        ("12.1", "Ampere", "", "sm_80 sm_86 compute_86", ""),
        ("12.1", "8.0;12.0", "", "sm_80 compute_90", "does not know sm_120"),
    ],
)
def test_architectures(release, listed, gpus, wanted, note, tmp_path):
    result = dry_run(tmp_path, release, gpus, TORCH_CUDA_ARCH_LIST=listed)
    assert set(re.findall(r",code=(\w+)", result.stdout)) == set(wanted.split())
    assert note in result.stderr


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH"])
def test_a_toolkit_off_the_path_is_found(variable, tmp_path):
    assert f"{tmp_path}/cuda/bin/nvcc -std" in dry_run(tmp_path, "12.1", variable=variable).stdout


@pytest.mark.skipif(
    not Path("/usr/local/cuda/bin/nvcc").exists() or Path("/usr/bin/nvcc").exists(),
    reason="needs a toolkit in /usr/local/cuda alone",
)
def test_the_usual_folder_is_found(tmp_path):
    assert "/usr/local/cuda/bin/nvcc -std" in dry_run(tmp_path, "12.1", variable="UNUSED").stdout


@pytest.mark.parametrize(
    ("release", "listed", "cause"), [("11.8", "", "CUDA 12.1 or later"), ("12.1", "8,x", "holds 8")]
)
def test_what_cannot_be_built_stops_at_once(release, listed, cause, tmp_path):
    result = dry_run(tmp_path, release, TORCH_CUDA_ARCH_LIST=listed)
    assert result.returncode != 0
    assert cause in result.stderr
