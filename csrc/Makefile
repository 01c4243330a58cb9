# Builds $(BUILD)/libscatterops.so, with CUDA kernels if NVCC names a compiler.
#
#   make -C csrc -j TORCH_CUDA_ARCH_LIST="8.0 9.0+PTX"
#   make -C csrc -j NVCC=

BUILD ?= ../build/native
INCLUDE = ../include
# The toolkit is looked for where PyTorch looks for it.
NVCC ?= $(firstword $(wildcard $(CUDA_HOME:%=%/bin/nvcc) $(CUDA_PATH:%=%/bin/nvcc)) \
    $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))

# The architectures to build for if there is neither a list nor a GPU, as in `docker build`.
NO_GPU_ARCH_LIST ?= 7.0 7.5 8.0 9.0+PTX

ifneq ($(NVCC),)
targets := $(shell sh cuda-targets.sh "$(NVCC)" "$(TORCH_CUDA_ARCH_LIST)" "$(NO_GPU_ARCH_LIST)")
$(if $(targets),,$(error scatterops: cannot build for CUDA; set NVCC= to build for the CPU only))
endif

# Products are never fused with sums, so that every kernel and both back ends round alike.
# Nothing reads the exception flags or errno, and keeping them would stop loops from vectorising.
includes := -I$(INCLUDE) -I.
compile_c := $(CC) -std=c11 -O3 -fPIC -fwrapv -ffp-contract=off -fno-trapping-math \
    -fno-math-errno -Wall -Wextra $(includes) $(CFLAGS)
compile_cu := $(NVCC) -std=c++17 -O3 -Xcompiler=-fPIC,-Wall --fmad=false -Xfatbin=-compress-all \
    $(targets) $(includes) $(NVCCFLAGS)
link_flags := --version-script=exports.map -z defs -soname libscatterops.so

sources := $(wildcard api/*.c common/*.c cpu/*.c)
ifeq ($(NVCC),)
sources += cuda/absent.c
link := $(CC) $(CFLAGS) $(LDFLAGS)
else
sources := $(wildcard cuda/*.cu) $(sources)
link := $(NVCC) $(targets) --cudart=static
endif
objects := $(sources:%=$(BUILD)/%.o)

all: $(BUILD)/libscatterops.so
	@echo "scatterops: built $(if $(NVCC),with CUDA,without nvcc and so for the CPU only)"

objects: $(objects)

$(BUILD)/libscatterops.so: $(objects) exports.map $(BUILD)/link.command
	$(link) -shared $(link_flags:%=-Xlinker %) -o $@ $(objects) -lm -ldl

$(BUILD)/%.c.o: %.c $(BUILD)/compile_c.command
	@mkdir -p $(@D)
	$(compile_c) -MMD -MP -c -o $@ $<

$(BUILD)/%.cu.o: %.cu $(BUILD)/compile_cu.command
	@mkdir -p $(@D)
	$(compile_cu) -MMD -MP -c -o $@ $<

# These files change when a command does, which rebuilds what it made.
$(BUILD)/%.command: FORCE
	@mkdir -p $(@D)
	@echo '$($*)' | cmp -s - $@ || echo '$($*)' > $@

.PHONY: all objects FORCE
.PRECIOUS: $(BUILD)/%.command
-include $(objects:.o=.d)
