"""What a release has promised: programs that were written against it keep working.

`python tests/packaging/test_interface.py` records the interface in the folder of the package's
version. The record of a version that has been released never changes.
"""

import inspect
import json
import re
from pathlib import Path

import cffi
import pytest
import torch

import scatterops
from scatterops import compat, distributed, nn, optim, reference
from scatterops._capi import ffi, lib

RELEASED = Path(__file__).parents[1] / "released"
RECORDS = sorted(RELEASED.glob("*/interface.json"))
NEWEST = RELEASED / scatterops.__version__.rpartition(".")[0] / "interface.json"
LIBRARY = Path(scatterops.get_library_dir(), "libscatterops.so")


def c_abi():
    """A struct's size is part of it only where the struct cannot grow."""
    header = Path(scatterops.get_include(), "scatterops.h").read_text()
    # The compiled module has lost the types of some parameters, so they come from the header.
    declared = cffi.FFI()
    declared.cdef(re.sub(r"(?s:#ifdef __cplusplus.*?#endif)|(?m:^#.*)", "", header))
    found = {}
    for name in filter(lambda name: name.lower().startswith("scatterops_"), dir(lib)):
        value = getattr(lib, name)
        if not isinstance(value, int):
            value = declared.typeof(getattr(declared.dlopen(str(LIBRARY)), name)).cname
        found[name] = value
    for name in re.findall(r"typedef struct (\w+) {", header):
        fields = dict(ffi.typeof(name).fields)
        found |= {f"{name}.{one}": f"{it.type.cname} at {it.offset}" for one, it in fields.items()}
        if "struct_size" not in fields:
            found[f"sizeof({name})"] = ffi.sizeof(name)
    return found


def parameters(function):
    """Each as its kind, its name and any default."""
    return [
        f"{one.kind.name} {one.replace(annotation=one.empty)}"
        for one in inspect.signature(function).parameters.values()
    ]


def python_api():
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (
            scatterops,
            distributed,
            nn,
            optim,
            reference,
            compat,
            compat.torch_scatter,
            compat.torch_cluster,
            compat.mmcv,
            compat.spconv,
        )
        for name in module.__all__
    }
    for name, owner in list(public.items()):
        classes = owner.__mro__ if isinstance(owner, type) else ()
        members = [
            one for it in classes if it.__module__.startswith("scatterops") for one in vars(it)
        ]
        public |= {f"{name}.{one}": getattr(owner, one) for one in members if one[0] != "_"}
        attributes = inspect.get_annotations(owner) if classes else ()
        public |= {f"{name}.{one}": None for one in attributes if one[0] != "_"}
        if hasattr(owner, "_fields"):  # programs unpack it, so it cannot gain a field
            public[f"{name}[:{len(owner._fields)}]"] = None
    return {name: parameters(value) if callable(value) else [] for name, value in public.items()}


def operators():
    """Exported and scripted models hold these."""
    schemas = torch._C._jit_get_all_schemas()
    return {one.name: str(one) for one in schemas if one.name.startswith("scatterops::")}


def still_callable(old, new):
    """A function may only gain parameters with defaults, and only after its positional ones."""
    positional = [one for one in old if one.startswith("POSITIONAL")]
    return (
        new[: len(positional)] == positional
        and set(old) <= set(new)
        and all("=" in one for one in set(new) - set(old))
    )


def still_loadable(old, new):
    return torch._C.parse_schema(new).is_backward_compatible_with(torch._C.parse_schema(old))


def same_in_c(old, new):
    """CFFI spells a type with or without its tag."""
    return re.sub("struct |enum ", "", str(old)) == re.sub("struct |enum ", "", str(new))


PARTS = {c_abi: same_in_c, python_api: still_callable, operators: still_loadable}


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.parent.name)
def test_nothing_released_is_broken(record, part):
    released, current = json.loads(record.read_text())[part.__name__], part()
    assert released.keys() - current.keys() == set()
    assert [name for name in released if not PARTS[part](released[name], current[name])] == []


@pytest.mark.parametrize("part", PARTS)
def test_nothing_is_unrecorded(part):
    """The comparison is reversed, so a new parameter counts too."""
    recorded, current = json.loads(NEWEST.read_text())[part.__name__], part()
    assert current.keys() - recorded.keys() == set()
    assert [name for name in current if not PARTS[part](current[name], recorded[name])] == []


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        (lambda a, b=1, d=0, *, e=0, c=2: 0, True),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, b=0, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_what_counts_as_a_break(new, compatible):
    assert still_callable(parameters(lambda a, b=1, *, c=2: 0), parameters(new)) == compatible


if __name__ == "__main__":
    sections = (
        f'"{part.__name__}": {{\n'
        + ",\n".join(json.dumps({name: value})[1:-1] for name, value in sorted(part().items()))
        + "\n}"
        for part in PARTS
    )
    NEWEST.parent.mkdir(exist_ok=True)
    NEWEST.write_text("{\n" + ",\n".join(sections) + "\n}\n")
