/* Stands in for the .cu files in a build without nvcc. No call gets past `enter`. */
#include "common/backend.h"

const char *scatterops_build_info(void) {
    return "CPU only";
}

static scatterops_status refuse(const char *label) {
    return so_fail(
        label, SCATTEROPS_ERROR_CUDA,
        "this build of scatterops has no CUDA kernels; install the CUDA toolkit, put its nvcc on "
        "PATH and install scatterops again, or else call under scatterops.portable()");
}

static scatterops_status enter(so_call *call, so_previous_device *previous) {
    (void)previous;
    return refuse(call->label);
}

int so_cuda_shared_bytes(const so_call *call) {
    (void)call;
    return 0;
}

scatterops_status so_cuda_pin(so_call *call, void **memory, size_t bytes) {
    (void)memory;
    (void)bytes;
    return refuse(call->label);
}

scatterops_status so_cuda_unpin(const char *label, void *memory) {
    (void)memory;
    return refuse(label);
}

const so_backend so_cuda_backend = {.enter = enter};
