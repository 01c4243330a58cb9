"""Runs an unchanged script on the drop-ins: install() and, where PyG is installed, patch_pyg()."""

import argparse
import importlib.util
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType

from scatterops import compat


def _run_as_main(script: Path) -> None:
    """As `runpy.run_path`, but the script stays `__main__` for its threads and exit handlers."""
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = str(script)
    exec(compile(script.read_bytes(), script, "exec"), vars(module))


def main() -> None:
    parser = argparse.ArgumentParser("python -m scatterops.compat", description=__doc__)
    parser.add_argument("-m", action="store_true", help="SCRIPT names a module, as for python -m")
    parser.add_argument("command", metavar="SCRIPT [ARGS ...]", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command:
        parser.error("give the script to run")
    script = options.command[0]
    if not options.m:
        if not Path(script).is_file():
            parser.error(f"there is no file {script}")
        sys.path[0] = str(Path(script).resolve().parent)  # as Python does for a script

    # Spawned workers inherit sys.path, and other child processes the environment.
    for_children = str(Path(__file__).with_name("_path"))
    sys.path.insert(1, for_children)
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [for_children, os.getenv("PYTHONPATH")])
    )

    compat.install()
    if importlib.util.find_spec("torch_geometric"):
        try:
            compat.patch_pyg()
        except Exception as error:  # a broken PyG must not stop a script that does not use it
            print(f"scatterops: PyG is left alone, as it fails: {error!r}", file=sys.stderr)
    sys.argv = options.command
    if options.m:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        _run_as_main(Path(script).absolute())


if __name__ == "__main__":
    main()
