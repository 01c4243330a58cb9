/* Cooperative launches: all blocks of the kernel are resident at once, so they can synchronise
 * between stages. A grid-wide barrier takes a third of the time that the host needs for another
 * launch. */
#ifndef SO_CUDA_COOPERATIVE_CUH
#define SO_CUDA_COOPERATIVE_CUH

#include <cooperative_groups.h>

#include "cuda/cuda.cuh"

#define SO_COOPERATIVE_BOUNDS SO_LAUNCH_BOUNDS(SO_COOPERATIVE_THREADS, SO_COOPERATIVE_BLOCKS_PER_SM)

static __device__ __forceinline__ void so_grid_sync() {
    cooperative_groups::this_grid().sync();
}

/* Calls `visit` for items 0 to count - 1, and for more up to a whole block, so that all threads of
 * a block take part. `visit` must check its bound. */
template <typename Visit>
static __device__ __forceinline__ void so_grid_stride_loop(int64_t count, Visit visit) {
#pragma unroll 1
    for (int64_t first = (int64_t)blockIdx.x * SO_COOPERATIVE_THREADS; first < count;
         first += gridDim.x * SO_COOPERATIVE_THREADS)
        visit(first + threadIdx.x);
}

/* Clears workspace, which is padded to whole vectors, and waits for the whole grid. */
static __device__ __forceinline__ void so_clear_and_sync(void *memory, int64_t bytes) {
    const int64_t vectors = so_ceil_div(bytes, sizeof(uint4));
    so_grid_stride_loop(vectors, [&](int64_t at) {
        if (at < vectors)
            ((uint4 *)memory)[at] = uint4();
    });
    so_grid_sync();
}

/* All the blocks must fit on the device at once. */
template <typename Plan>
static scatterops_status so_launch_cooperative(so_call *call, void (*kernel)(Plan), unsigned blocks,
                                               unsigned threads, Plan plan) {
    void *parameters[] = {&plan};
    return so_cuda_status(call->label,
                          cudaLaunchCooperativeKernel((const void *)kernel, blocks, threads,
                                                      parameters, 0, so_stream(call)));
}

/* Launches a kernel that uses so_grid_stride_loop: with a thread for each item, or as many as fit
 * on the device. */
template <typename Plan>
static scatterops_status so_launch_cooperative_loop(so_call *call, void (*kernel)(Plan),
                                                    int64_t items, Plan plan) {
    if (call->sizing)
        return SCATTEROPS_OK;
    int sm_count = 0, each = 0;
    SO_TRY(so_device_attribute(call, cudaDevAttrMultiProcessorCount, &sm_count));
    SO_TRY(so_cuda_status(call->label, cudaOccupancyMaxActiveBlocksPerMultiprocessor(
                                           &each, kernel, SO_COOPERATIVE_THREADS, 0)));
    const unsigned blocks = min(so_blocks(items, SO_COOPERATIVE_THREADS), sm_count * each);
    return so_launch_cooperative(call, kernel, blocks, SO_COOPERATIVE_THREADS, plan);
}

#endif
