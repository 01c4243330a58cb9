/* CUDA's steps, and what they share. See common/backend.h for their contracts. */
#ifndef SO_CUDA_CUDA_CUH
#define SO_CUDA_CUDA_CUH

#include <cuda_runtime.h>

#include "common/backend.h"
#include "cuda/tuning.h"

#define SO_STEP(name, ...) scatterops_status so_cuda_##name(so_call *call, __VA_ARGS__);
SO_STEPS(SO_STEP)
#undef SO_STEP

scatterops_status so_cuda_status(const char *label, cudaError_t error);

enum { SO_WARP = 32, SO_MAX_GRID_Y = 65535 };

/* The threads that a processor holds. */
#if __CUDA_ARCH__ == 750
#define SO_MOST_THREADS 1024
#elif __CUDA_ARCH__ == 800 || __CUDA_ARCH__ / 100 == 9 || __CUDA_ARCH__ / 100 == 10
#define SO_MOST_THREADS 2048
#else
#define SO_MOST_THREADS 1536
#endif

/* Caps a kernel's registers so that a processor holds so many blocks, or as many as it can. */
#define SO_RESIDENT(threads, blocks)                                                               \
    __launch_bounds__(                                                                             \
        threads, (blocks) * (threads) <= SO_MOST_THREADS ? (blocks) : SO_MOST_THREADS / (threads))

static inline cudaStream_t so_stream(const so_call *call) {
    return (cudaStream_t)call->context->stream;
}

static inline unsigned so_blocks(int64_t items, int64_t per_block) {
    return (unsigned)so_ceil_div(items, per_block);
}

static inline scatterops_status so_ask_device(so_call *call, cudaDeviceAttr question, int *answer) {
    return so_cuda_status(call->label,
                          cudaDeviceGetAttribute(answer, question, call->context->device));
}

struct so_block {
    dim3 threads;
    size_t shared_bytes; /* that the kernel does not declare itself */
    so_block(dim3 threads, size_t shared_bytes = 0)
        : threads(threads), shared_bytes(shared_bytes) {}
    so_block(unsigned threads) : so_block(dim3(threads)) {}
};

/* Does nothing while sizing, or for an empty grid. */
template <typename... Parameters>
static scatterops_status so_launch(so_call *call, void (*kernel)(Parameters...), dim3 grid,
                                   so_block block, Parameters... parameters) {
    if (call->sizing || grid.x == 0)
        return SCATTEROPS_OK;
    void *pointers[] = {&parameters...};
    return so_cuda_status(call->label,
                          cudaLaunchKernel((const void *)kernel, grid, block.threads, pointers,
                                           block.shared_bytes, so_stream(call)));
}

/* Likewise while sizing, or for no memory. */
static inline scatterops_status so_clear(so_call *call, void *memory, int64_t bytes) {
    if (call->sizing || !memory || bytes == 0)
        return SCATTEROPS_OK;
    return so_cuda_status(call->label, cudaMemsetAsync(memory, 0, bytes, so_stream(call)));
}

/* The thread's number in a grid of blocks of SO_BLOCK. */
static __device__ __forceinline__ int64_t so_thread() {
    return (int64_t)blockIdx.x * SO_BLOCK + threadIdx.x;
}

/* Where a kernel reports a bad id. */
struct so_recorder {
    scatterops_fault *fault;
    const char *label; /* a host address, which is only stored */
};

static inline so_recorder so_recorder_of(const so_call *call) {
    return {call->context->fault, call->label};
}

/* Returns whether the finding is a fault. The first fault to claim the record is written to it. */
static __device__ __forceinline__ bool so_record(so_recorder recorder, so_finding finding) {
    if (!finding.kind)
        return false;
    scatterops_fault *fault = recorder.fault;
    /* The record is across the bus, so only one of a warp's threads goes on to the atomic. */
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
    if (!fault || thread % SO_WARP + 1 != __ffs(__activemask()) ||
        *(volatile int32_t *)&fault->claimed || atomicCAS(&fault->claimed, 0, 1))
        return true;
    fault->label = recorder.label;
    fault->finding = finding;
    __threadfence_system();
    *(volatile int32_t *)&fault->ready = 1;
    return true;
}

#endif
