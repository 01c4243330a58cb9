/* The CUDA back end's table, its errors, and the device and pinned memory. */
#include <stdio.h>

#include "cuda/cuda.cuh"

const char *scatterops_build_info(void) {
    static thread_local char text[256];
    int length = snprintf(text, sizeof text, "CPU and CUDA %d.%d for", CUDART_VERSION / 1000,
                          CUDART_VERSION % 1000 / 10);
    const int architectures[] = {__CUDA_ARCH_LIST__};
    static_assert(SO_COUNT(architectures) < 30, "the text must fit");
    for (const int architecture : architectures)
        length += snprintf(text + length, sizeof text - length, " sm_%d", architecture / 10);
    return text;
}

#define TEXT(value) #value
#define VERSION(major, minor) TEXT(major) "." TEXT(minor)
#define OWN_CUDA VERSION(__CUDACC_VER_MAJOR__, __CUDACC_VER_MINOR__)

/* What to install, where the build and the machine do not go together. */
static const char *advice_for(cudaError_t error) {
    switch (error) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
    case cudaErrorJitCompilationDisabled:
        return "; it has no kernels for this GPU, so install scatterops from source on this "
               "machine, or with the GPU's architecture in TORCH_CUDA_ARCH_LIST";
    case cudaErrorInsufficientDriver:
    case cudaErrorCallRequiresNewerDriver:
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorJitCompilerNotFound:
        return "; install an NVIDIA driver for CUDA " OWN_CUDA " or later, or install scatterops "
               "from source with the nvcc of the CUDA version that nvidia-smi shows";
    default:
        return "";
    }
}

scatterops_status so_cuda_status(const char *label, cudaError_t error) {
    if (error == cudaSuccess)
        return SCATTEROPS_OK;
    (void)cudaGetLastError(); /* or CUB would report it again in the next call */
    return so_fail(label, SCATTEROPS_ERROR_CUDA, "CUDA failed: %s (this build is %s)%s",
                   cudaGetErrorString(error), scatterops_build_info(), advice_for(error));
}

static scatterops_status switch_device(so_call *call, int from, int to) {
    return from == to ? SCATTEROPS_OK : so_cuda_status(call->label, cudaSetDevice(to));
}

static scatterops_status enter(so_call *call, int *previous) {
    SO_TRY(so_cuda_status(call->label, cudaGetDevice(previous)));
    return switch_device(call, *previous, call->context->device);
}

static scatterops_status leave(so_call *call, int previous) {
    return switch_device(call, call->context->device, previous);
}

scatterops_status so_cuda_pin(so_call *call, void **memory, size_t bytes) {
    /* A graph capture forbids allocation, except to a thread in relaxed mode. */
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    SO_TRY(so_cuda_status(call->label, cudaThreadExchangeStreamCaptureMode(&mode)));
    const cudaError_t error =
        cudaHostAlloc(memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
    SO_TRY(so_cuda_status(call->label, cudaThreadExchangeStreamCaptureMode(&mode)));
    return so_cuda_status(call->label, error);
}

scatterops_status so_cuda_unpin(const char *label, void *memory) {
    return so_cuda_status(label, cudaFreeHost(memory));
}

scatterops_status so_cuda_copy_bytes(so_call *call, void *to, const void *from, int64_t bytes) {
    if (call->sizing)
        return SCATTEROPS_OK;
    return so_cuda_status(call->label,
                          cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, so_stream(call)));
}

#define STEP(name, ...) .name = so_cuda_##name,
const so_backend so_cuda_backend = {.enter = enter, .leave = leave, SO_STEPS(STEP)};
