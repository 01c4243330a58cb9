/* The CUDA back end's table, its errors, and the device and pinned memory. */
#include <dlfcn.h>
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

/* What the runtime does not offer. */
struct driver_api {
    /* The runtime has loaded this library by now. The functions return 0 on success. */
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    int (*get_context)(void **) = (int (*)(void **))dlsym(library, "cuCtxGetCurrent");
    int (*set_context)(void *) = (int (*)(void *))dlsym(library, "cuCtxSetCurrent");
    /* Null in a driver that is too old to have green contexts. */
    int (*get_green_context)(void *,
                             void **) = (int (*)(void *, void **))dlsym(library,
                                                                        "cuStreamGetGreenCtx");
};

static const driver_api &driver() {
    static const driver_api api = {};
    return api;
}

bool so_has_whole_gpu(const so_call *call) {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusActive;
    (void)cudaStreamIsCapturing(so_stream(call), &capture); /* a launch reports any error again */
    if (capture != cudaStreamCaptureStatusNone)
        return false;
    void *green = nullptr;
    return !driver().get_green_context ||
           (!driver().get_green_context(so_stream(call), &green) && !green);
}

int so_cuda_shared_bytes(const so_call *call) {
    int bytes = 0; /* a launch reports any error again */
    (void)cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                                 call->context->device);
    return bytes;
}

/* The runtime can only make a device current by starting a context on it. A thread that has used no
 * GPU reports device 0, so going back to that would take memory on a GPU that the process may never
 * use. The driver can restore a thread exactly, also to no context, or to a green one. */
static scatterops_status enter(so_call *call, so_previous_device *previous) {
    int current = 0;
    SO_TRY(so_cuda_status(call->label, cudaGetDevice(&current)));
    SO_TRY(so_cuda_status(call->label, (cudaError_t)driver().get_context(&previous->context)));
    previous->switched = !previous->context || current != call->context->device;
    return so_cuda_status(call->label,
                          previous->switched ? cudaSetDevice(call->context->device) : cudaSuccess);
}

static scatterops_status leave(so_call *call, so_previous_device previous) {
    if (!previous.switched)
        return SCATTEROPS_OK;
    return so_cuda_status(call->label, (cudaError_t)driver().set_context(previous.context));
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
