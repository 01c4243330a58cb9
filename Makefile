# Each target sets up .venv, and builds what has changed.

PYTHON ?= python3
VENV ?= .venv
FUZZ_SECONDS ?= 600
PYTEST_FLAGS ?= -n auto --maxprocesses 8 --dist worksteal

# This build stays on this machine, so without a GPU one architecture is enough to check the sources.
export NO_GPU_ARCH_LIST = 9.0

bin := $(VENV)/bin
library_sources := $(wildcard include/*.h csrc/*/*) csrc/Makefile csrc/cuda-targets.sh csrc/exports.map
c_tests := $(wildcard tests/c/*.c)
releases := $(patsubst tests/released/%/scatterops.h,%,$(wildcard tests/released/*/scatterops.h))
c_files := $(filter %.c %.h,$(library_sources)) $(wildcard tests/*/*.[ch] examples/*.c)
tidy_targets := $(c_files:%=tidy/%)
cuda_headers = $(dir $(realpath $(shell command -v nvcc)))../include
address := -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all
thread := -O1 -g -fsanitize=thread

.PHONY: demo test test-c test-c-address test-c-thread test-c-released test-c-cuda test-wheel \
    sanitize fuzz lint $(tidy_targets) benchmarks

demo: $(VENV)/.package
	$(bin)/python -m scatterops

test: $(VENV)/.installed test-c
	$(bin)/python -m pytest -q $(PYTEST_FLAGS)

# The C ABI, in builds without CUDA: under ASan and UBSan, and under TSan.
test-c: test-c-address test-c-thread test-c-released

test-c-address test-c-thread: test-c-%:
	$(MAKE) -s -C csrc BUILD=../build/$* NVCC= CFLAGS="$($*)"
	$(CC) -std=c11 -Wall -Wextra $($*) -Iinclude $(c_tests) -o build/$*/test_abi \
	    -Lbuild/$* -lscatterops -lm -pthread
	LD_LIBRARY_PATH=build/$* build/$*/test_abi

# The same program, compiled with the header of each release. It runs on today's library, and on one
# in which every struct that can grow has gained a field.
test-c-released: test-c-address
	mkdir -p build/grown
	sed '/struct_size;/,/^}/ s/^}/    int64_t added_later;\n}/' include/scatterops.h > build/grown/scatterops.h
	$(MAKE) -s -C csrc BUILD=../build/grown INCLUDE=../build/grown NVCC= \
	    CFLAGS="$(address) -O0 -Wno-missing-field-initializers"
	for release in $(releases); do \
	    $(CC) -std=c11 $(address) -DRELEASE_$$(echo $$release | tr . _) -Itests/released/$$release \
	        $(c_tests) -o build/grown/test_abi -Lbuild/address -lscatterops -lm -pthread && \
	    LD_LIBRARY_PATH=build/address build/grown/test_abi && \
	    LD_LIBRARY_PATH=build/grown build/grown/test_abi || exit; \
	done

# The same program on the GPU.
test-c-cuda: $(VENV)/.installed
	nvcc -O2 -DWITH_CUDA -Iinclude $(c_tests) -o build/test_abi_cuda -Lpython/scatterops -lscatterops
	LD_LIBRARY_PATH=python/scatterops:$$LD_LIBRARY_PATH build/test_abi_cuda

# A wheel of this build, installed and run outside the checkout.
test-wheel: $(VENV)/.installed
	rm -rf build/wheel build/lib.*
	$(bin)/python -m pip wheel --quiet --no-deps -w build/wheel .
	PYTHON=$(bin)/python scripts/check-install build/wheel/*.whl \
	    "$$($(bin)/python -c 'import scatterops; print(scatterops.build_info())')"

# Without PyTorch's cache, each tensor is an allocation whose bounds and contents the sanitizer knows.
sanitize: $(VENV)/.installed
	for tool in memcheck racecheck initcheck; do \
	    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
	        $(bin)/python -m pytest -q tests/robustness/test_every_kernel.py -k agrees || exit; \
	done

# Needs clang and its libFuzzer. The corpus, and any input that fails, stay in build/fuzz.
# TSan only replays the corpus, as threads race on the counters that guide the search.
fuzz: build/fuzz/address/operations build/fuzz/thread/operations
	cd build/fuzz && mkdir -p corpus && address/operations corpus -max_len=256 -len_control=0 \
	    -entropic_scale_per_exec_time=1 -timeout=20 -max_total_time=$(FUZZ_SECONDS)
	cd build/fuzz && find corpus -type f -exec thread/operations {} +

build/fuzz/address/operations: coverage := -fsanitize=fuzzer-no-link
build/fuzz/%/operations: $(library_sources) $(wildcard tests/fuzz/* tests/c/*.h)
	$(MAKE) -s -C csrc BUILD=../$(@D) NVCC= CC=clang CFLAGS="$($*) $(coverage)" objects
	cd $(@D) && clang -std=c11 -Wall -Wextra $($*) $(coverage) -I$(CURDIR)/include -I$(CURDIR)/csrc \
	    -c $(abspath $(wildcard tests/fuzz/*.c))
	clang $($*) -fsanitize=fuzzer $(@D)/*.o $(@D)/*/*.o -lm -o $@

lint: $(VENV)/.installed $(tidy_targets)
	$(bin)/ruff check .
	$(bin)/ruff format --check .
	$(bin)/mypy
	clang-format --dry-run --Werror $(c_files) $(wildcard csrc/cuda/*.cu csrc/cuda/*.cuh examples/*.cpp)

# One target for each file, so that `make -j` checks several at once.
$(tidy_targets): tidy/%:
	clang-tidy --quiet $* -- -x c -std=c11 -Iinclude -Icsrc -isystem $(cuda_headers)

# Measures every row, and rewrites the table and the plots in docs/.
benchmarks: $(VENV)/.installed
	$(bin)/python -m benchmarks.run --output docs/benchmarks.json
	$(bin)/python -m benchmarks.report docs/benchmarks.json
	$(bin)/python -m benchmarks.pyg_models --output docs/pyg-models.json --jobs 8
	$(bin)/python -m benchmarks.training docs/training.json
	$(bin)/python -m benchmarks.sweep docs/sweep.json
	$(bin)/python -m benchmarks.scaling
	$(bin)/python -m benchmarks.bags
	$(bin)/python -m benchmarks.exchange

# The package with NumPy, without which PyTorch warns; and with all that tests and linters need.
$(VENV)/.package: pyproject.toml setup.py $(library_sources) | $(bin)/python
	$(bin)/python -m pip install --editable . numpy
	touch $@

$(VENV)/.installed: pyproject.toml setup.py $(library_sources) | $(bin)/python
	$(bin)/python -m pip install --editable ".[test,lint]"
	touch $@ $(VENV)/.package

$(bin)/python:
	$(PYTHON) -m venv $(VENV)
