# Each target sets up .venv, and builds what has changed.

PYTHON ?= python3
VENV ?= .venv
PYTEST_FLAGS ?= -n auto --maxprocesses 8 --dist worksteal

bin := $(VENV)/bin
library_sources := $(wildcard include/*.h csrc/*/*) csrc/Makefile csrc/exports.map
c_tests := $(wildcard tests/c/*.c)
c_files := $(filter %.c %.h,$(library_sources)) $(wildcard tests/c/*.[ch])
sanitizers := -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all

.PHONY: demo test test-c test-c-cuda memcheck lint benchmarks

demo: $(VENV)/.installed
	$(bin)/python -m scatterops

test: $(VENV)/.installed test-c
	$(bin)/python -m pytest -q $(PYTEST_FLAGS)

# The C ABI, in a build without CUDA, under AddressSanitizer and UndefinedBehaviorSanitizer.
test-c:
	$(MAKE) -s -C csrc BUILD=../build/sanitized NVCC= CFLAGS="$(sanitizers)"
	$(CC) -std=c11 -Wall -Wextra $(sanitizers) -Iinclude $(c_tests) -o build/sanitized/test_abi \
	    -Lbuild/sanitized -lscatterops -lm
	LD_LIBRARY_PATH=build/sanitized build/sanitized/test_abi

# The same program on the GPU.
test-c-cuda: $(VENV)/.installed
	nvcc -O2 -DWITH_CUDA -Iinclude $(c_tests) -o build/test_abi_cuda -Lpython/scatterops -lscatterops
	LD_LIBRARY_PATH=python/scatterops:$$LD_LIBRARY_PATH build/test_abi_cuda

# A slice of the tests that reaches every kernel. Without PyTorch's cache, each tensor is an
# allocation whose bounds the sanitizer knows.
memcheck_slice := cuda and (width_64 or width_33 or several_long or last_dimension \
    or many_pairs or into_float32 or damaged_contents or 31_rows or disorder or every_byte_width \
    or every_path or (many_tiles and 512 and masked) or (long_narrow and 8-hot) \
    or (every_cloud and crowded) or (dynamic_voxels and batch) or any_dtype or test_ravel \
    or every_integer_type or (every_dtype and 150001) or (every_spread and hot) \
    or (test_pairs and (round or layouts)) or (test_indexing and (columns or rows_of)) \
    or test_heads or test_even_groups) \
    and not (against_the_reference or test_in_place)
memcheck: $(VENV)/.installed
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
	    $(bin)/python -m pytest -q -k "$(memcheck_slice)"

lint: $(VENV)/.installed
	$(bin)/ruff check .
	$(bin)/ruff format --check .
	$(bin)/mypy
	clang-format --dry-run --Werror $(c_files) $(wildcard csrc/cuda/*.cu csrc/cuda/*.cuh)
	printf '%s\n' $(c_files) | xargs -I{} clang-tidy --quiet {} -- -x c -std=c11 -Iinclude -Icsrc

# Measures every row, and rewrites the table and the plot in docs/.
benchmarks: $(VENV)/.installed
	$(bin)/python -m benchmarks.run --output docs/benchmarks.json
	$(bin)/python -m benchmarks.report docs/benchmarks.json

$(VENV)/.installed: pyproject.toml setup.py $(library_sources) | $(bin)/python
	$(bin)/python -m pip install --editable ".[test,lint]"
	touch $@

$(bin)/python:
	$(PYTHON) -m venv $(VENV)
