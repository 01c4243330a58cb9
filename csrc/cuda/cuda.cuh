/* CUDA's steps, and what they share. See common/backend.h for their contracts. */
#ifndef SO_CUDA_CUDA_CUH
#define SO_CUDA_CUDA_CUH

#include <cuda_runtime.h>

#include "common/backend.h"
#include "cuda/tuning.h"

#define SO_STEP(name, ...) scatterops_status so_cuda_##name(so_call *call, __VA_ARGS__);
SO_STEPS(SO_STEP)
#undef SO_STEP

/* The algorithms that some of those steps choose among. */
scatterops_status so_cuda_select(so_call *call, const so_unsorted_reduce_job *job);
scatterops_status so_cuda_sum_by_atomics(so_call *call, const so_unsorted_reduce_job *job);
scatterops_status so_cuda_sum_by_buckets(so_call *call, const so_unsorted_reduce_job *job);
scatterops_status so_cuda_rank_by_buckets(so_call *call, const so_rank_job *job);
scatterops_status so_cuda_sort_by_buckets(so_call *call, so_sort_job *job);

scatterops_status so_cuda_status(const char *label, cudaError_t error);

/* False if the call's stream has only a part of the GPU, or is being captured in a graph, which may
 * be replayed on a part. */
bool so_has_whole_gpu(const so_call *call);

enum { SO_WARP = 32, SO_MAX_GRID_Y = 65535 };

/* The most threads that are resident on one SM. */
#if __CUDA_ARCH__ == 750
#define SO_MAX_THREADS_PER_SM 1024
#elif __CUDA_ARCH__ <= 800 || __CUDA_ARCH__ / 100 == 9 || __CUDA_ARCH__ / 100 == 10
#define SO_MAX_THREADS_PER_SM 2048
#else
#define SO_MAX_THREADS_PER_SM 1536
#endif

/* Caps a kernel's registers so that `blocks` blocks fit on an SM, or as many as it has threads
 * for. */
#define SO_LAUNCH_BOUNDS(threads, blocks)                                                          \
    __launch_bounds__(threads, (blocks) * (threads) <= SO_MAX_THREADS_PER_SM                       \
                                   ? (blocks)                                                      \
                                   : SO_MAX_THREADS_PER_SM / (threads))

static inline cudaStream_t so_stream(const so_call *call) {
    return (cudaStream_t)call->context->stream;
}

static inline unsigned so_blocks(int64_t items, int64_t per_block) {
    return (unsigned)so_ceil_div(items, per_block);
}

static inline scatterops_status so_device_attribute(so_call *call, cudaDeviceAttr question,
                                                    int *answer) {
    return so_cuda_status(call->label,
                          cudaDeviceGetAttribute(answer, question, call->context->device));
}

struct so_block {
    dim3 threads;
    size_t shared_bytes; /* dynamic shared memory */
    so_block(dim3 threads, size_t shared_bytes = 0)
        : threads(threads), shared_bytes(shared_bytes) {}
    so_block(unsigned threads) : so_block(dim3(threads)) {}
};

/* Launches a kernel on the call's stream. Does nothing while sizing, or for an empty grid. */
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

/* Lets a kernel have more than the usual 48 KiB of dynamic shared memory. Threads share this
 * setting, so `most_bytes` must be the same in every call on a device. */
template <typename Kernel>
static scatterops_status so_allow_shared(so_call *call, Kernel kernel, size_t most_bytes) {
    if (call->sizing)
        return SCATTEROPS_OK;
    return so_cuda_status(
        call->label,
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)most_bytes));
}

/* Sets memory to zero. Does nothing while sizing, or for null. */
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
struct so_fault_recorder {
    scatterops_fault *fault;
    const char *label; /* a host address, which is only stored */
};

static inline so_fault_recorder so_fault_recorder_of(const so_call *call) {
    return {call->context->fault, call->label};
}

/* Returns whether there is an error. The first error to claim the fault record is written to it. */
static __device__ __forceinline__ bool so_record_fault(so_fault_recorder recorder,
                                                       so_index_error error) {
    if (!error.kind)
        return false;
    scatterops_fault *fault = recorder.fault;
    /* The record is in host memory, where atomics are slow. So only one thread of a warp tries. */
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
    if (!fault || thread % SO_WARP + 1 != __ffs(__activemask()) ||
        *(volatile int32_t *)&fault->claimed || atomicCAS(&fault->claimed, 0, 1))
        return true;
    fault->label = recorder.label;
    fault->error = error;
    __threadfence_system();
    *(volatile int32_t *)&fault->ready = 1;
    return true;
}

#endif
