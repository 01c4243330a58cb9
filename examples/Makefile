# Builds the C and C++ examples against the scatterops and the PyTorch that $(PYTHON) imports.

PYTHON ?= python3
BUILD ?= ../build/examples
CUDA_HOME ?= $(abspath $(dir $(realpath $(shell command -v nvcc)))..)

facts := $(shell $(PYTHON) -c 'import scatterops, torch; print(scatterops.get_include(), \
    scatterops.get_library_dir(), *torch.__path__, int(torch.compiled_with_cxx11_abi()))')
library = -L$(1) -Wl,-rpath,$(1)
scatterops := -I$(word 1,$(facts)) $(call library,$(word 2,$(facts))) -lscatterops
torch := $(word 3,$(facts))

all: $(BUILD)/sum_rows $(BUILD)/sum_tensors

$(BUILD)/sum_rows: sum_rows.c | $(BUILD)
	$(CC) -std=c11 -Wall -o $@ $< $(scatterops) -isystem $(CUDA_HOME)/include \
	    $(call library,$(CUDA_HOME)/lib64) -lcudart

# The program names nothing in torch_cuda, which registers its kernels as it is loaded.
$(BUILD)/sum_tensors: sum_tensors.cpp | $(BUILD)
	$(CXX) -std=c++20 -Wall -D_GLIBCXX_USE_CXX11_ABI=$(word 4,$(facts)) -o $@ $< $(scatterops) \
	    -isystem $(torch)/include -isystem $(CUDA_HOME)/include $(call library,$(torch)/lib) \
	    -Wl,--no-as-needed -ltorch_cpu -ltorch_cuda -lc10 -lc10_cuda

$(BUILD):
	mkdir -p $@

.PHONY: all
