"""Builds libscatterops.so with make, and the CFFI module that finds it in its own folder."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import cffi
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

HEADER = Path("include/scatterops.h")
# Not setuptools' temporary folder, which is new each time and so would rebuild everything.
NATIVE = Path("build/native")
LIBRARY = NATIVE / "libscatterops.so"
WRAPPER = NATIVE / "capi.c"
# Free-threaded Python has no stable ABI, so there the module serves only the Python that built it.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")
# C that speeds up the Python layer, and so belongs to this module and not to the library.
STORAGES, TENSORS = Path("csrc/python/storages.h"), Path("csrc/python/tensors.h")


def write_wrapper() -> None:
    """Makes CFFI's declarations from the header, with two changes that make calls cheaper."""
    # A field that holds a tensor's address becomes an integer of the same size, which saves a cast.
    field = r"^    (?:const )?(?:void|int32_t|int64_t) \*(\w+;)"
    header = re.sub(field, r"    uintptr_t \1", HEADER.read_text(), flags=re.M)
    # A parameter that points to a constant struct becomes untyped, and so accepts packed bytes.
    header = re.sub(r"const scatterops_\w+ \*(\w+[,)])", r"const void *\1", header)
    declarations = re.sub(r"#ifdef __cplusplus.*?#endif", "", header, flags=re.S)
    declarations = re.sub(r"^#(?!define \w+ ).*$", "", declarations, flags=re.M)
    declarations = re.sub(r"^(#define \w+) .*$", r"\1 ...", declarations, flags=re.M)
    ffi = cffi.FFI()
    ffi.cdef(declarations)
    # To find PyTorch's thread pool without linking to it.
    ffi.cdef("void *dlopen(const char *, int); void *dlsym(void *, const char *);")
    # A scatterops_allocate, which _runtime/ffi.py defines.
    ffi.cdef('extern "Python" uintptr_t allocate_workspace(int32_t, int64_t, uintptr_t);')
    ffi.cdef("int hold_addresses(uintptr_t[], uintptr_t[], int64_t);")
    tensors = TENSORS.read_text()
    _, declared, _ = re.split(r"/\* ---- .* to CFFI ---- \*/", tensors)
    ffi.cdef(declared.replace("static inline ", ""))
    source = "#include <dlfcn.h>\n" + header + STORAGES.read_text() + tensors
    ffi.set_source("scatterops._capi", source)
    ffi.emit_c_code(str(WRAPPER))


class BuildNative(build_ext):
    def build_extension(self, extension: Extension) -> None:
        jobs = os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0))
        subprocess.run(["make", "-C", "csrc", f"-j{jobs}", f"BUILD=../{NATIVE}"], check=True)
        write_wrapper()
        # Some Pythons link every module with a path of their own, which a wheel must not hold.
        self.compiler.linker_so = [part for part in self.compiler.linker_so if "-rpath" not in part]
        super().build_extension(extension)
        self.copy_c_files()

    def copy_extensions_to_source(self) -> None:
        super().copy_extensions_to_source()
        self.copy_c_files()

    def copy_c_files(self) -> None:
        package = Path(self.get_ext_fullpath("scatterops._capi")).parent
        self.mkpath(str(package / "include"))
        self.copy_file(str(LIBRARY), str(package))
        self.copy_file(str(HEADER), str(package / "include"))


setup(
    ext_modules=[
        Extension(
            "scatterops._capi",
            sources=[str(WRAPPER)],
            library_dirs=[str(NATIVE)],
            libraries=["scatterops", "dl"],
            runtime_library_dirs=["$ORIGIN"],
            py_limited_api=STABLE_ABI,
        )
    ],
    cmdclass={"build_ext": BuildNative},
    options={"bdist_wheel": {"py_limited_api": "cp310"} if STABLE_ABI else {}},
)
