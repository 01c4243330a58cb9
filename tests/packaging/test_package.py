"""What an installed package offers: a light import, its C files, and programs in C and C++."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import scatterops
from cases import run_python

ROOT = Path(__file__).parents[2]


def test_the_import_loads_little_and_does_not_start_cuda():
    program = """
import sys, torch
before = set(sys.modules)
import scatterops
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
print(torch.cuda.is_initialized(), "/dev/nvidia" in open("/proc/self/maps").read())
"""
    packages, started = run_python("-c", program).stdout.splitlines()
    assert set(packages.split()) == {"scatterops", "_cffi_backend"}
    assert started == "False False"


def test_the_package_holds_the_header():
    header = Path(scatterops.get_include(), "scatterops.h")
    assert header.read_text() == (ROOT / "include" / "scatterops.h").read_text()


def test_c_example_in_the_docs(tmp_path):
    source, program = tmp_path / "example.c", tmp_path / "example"
    source.write_text(re.search(r"```c\n(.*?)```", (ROOT / "docs/c-abi.md").read_text(), re.S)[1])
    library = scatterops.get_library_dir()
    flags = [
        f"-I{scatterops.get_include()}",
        f"-L{library}",
        "-lscatterops",
        f"-Wl,-rpath,{library}",
    ]
    subprocess.run(["cc", source, "-o", program, *flags], check=True)
    assert subprocess.check_output([program], text=True) == "5 2\n"


def run_example(name, folder, **environment):
    if not (shutil.which("nvcc") and torch.version.cuda and "CUDA" in scatterops.build_info()):
        pytest.skip("needs the CUDA toolkit, and CUDA builds")
    settings = [f"PYTHON={sys.executable}", f"BUILD={folder}"]
    subprocess.run(["make", "-C", ROOT / "examples", *settings, folder / name], check=True)
    return subprocess.run(
        [folder / name], env=os.environ | environment, capture_output=True, text=True
    )


@pytest.mark.slow
def test_the_c_program(tmp_path, cuda):
    *sums, fault = run_example("sum_rows", tmp_path).stdout.splitlines()
    assert sums == ["5 50", "0 0", "2 20"]
    assert re.match("skipped: scatter.* 7", fault)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a driver")
def test_a_missing_driver_is_explained(tmp_path):
    result = run_example("sum_rows", tmp_path)
    assert result.returncode == 1
    assert re.search(r"install an NVIDIA driver for CUDA 1\d\.\d|no CUDA-capable", result.stderr)


@pytest.mark.slow
def test_a_gpu_without_kernels_is_explained(tmp_path, cuda):
    """The driver is made to pass over machine code, and then over PTX."""
    result = run_example("sum_rows", tmp_path, CUDA_FORCE_PTX_JIT="1", CUDA_DISABLE_PTX_JIT="1")
    assert result.returncode == 1
    assert "TORCH_CUDA_ARCH_LIST" in result.stderr


@pytest.mark.slow
def test_the_cpp_program(tmp_path, device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device.type == "cpu" else {}
    printed = run_example("sum_tensors", tmp_path, **hidden).stdout
    assert printed == f"{device.type}: equal to index_add_\n"
