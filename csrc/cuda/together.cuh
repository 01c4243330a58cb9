/* Kernels whose blocks all run at once, and so can wait for each other between stages. That takes a
 * third of the time that the host needs for a launch. */
#ifndef SO_CUDA_TOGETHER_CUH
#define SO_CUDA_TOGETHER_CUH

#include <cooperative_groups.h>

#include "cuda/cuda.cuh"

#define SO_TOGETHER SO_RESIDENT(SO_TOGETHER_THREADS, SO_TOGETHER_BLOCKS_PER_SM)

static __device__ __forceinline__ void so_wait_for_grid() {
    cooperative_groups::this_grid().sync();
}

/* Visits the items from 0 to `count`, rounded up so that whole blocks take part. */
template <typename Visit>
static __device__ __forceinline__ void so_each_item(int64_t count, Visit visit) {
#pragma unroll 1
    for (int64_t first = (int64_t)blockIdx.x * SO_TOGETHER_THREADS; first < count;
         first += gridDim.x * SO_TOGETHER_THREADS)
        visit(first + threadIdx.x);
}

/* For memory that so_take gave, which is padded to whole vectors. */
static __device__ __forceinline__ void so_clear_together(void *memory, int64_t bytes) {
    const int64_t vectors = so_ceil_div(bytes, sizeof(uint4));
    so_each_item(vectors, [&](int64_t at) {
        if (at < vectors)
            ((uint4 *)memory)[at] = uint4();
    });
    so_wait_for_grid();
}

/* The device must hold all the blocks. */
template <typename Plan>
static scatterops_status so_launch_at_once(so_call *call, void (*kernel)(Plan), unsigned blocks,
                                           unsigned threads, Plan plan) {
    void *parameters[] = {&plan};
    return so_cuda_status(call->label,
                          cudaLaunchCooperativeKernel((const void *)kernel, blocks, threads,
                                                      parameters, 0, so_stream(call)));
}

/* With a thread for each item, or as many as the device holds. */
template <typename Plan>
static scatterops_status so_launch_together(so_call *call, void (*kernel)(Plan), int64_t items,
                                            Plan plan) {
    if (call->sizing)
        return SCATTEROPS_OK;
    int processors = 0, each = 0;
    SO_TRY(so_ask_device(call, cudaDevAttrMultiProcessorCount, &processors));
    SO_TRY(so_cuda_status(call->label, cudaOccupancyMaxActiveBlocksPerMultiprocessor(
                                           &each, kernel, SO_TOGETHER_THREADS, 0)));
    const unsigned blocks = min(so_blocks(items, SO_TOGETHER_THREADS), processors * each);
    return so_launch_at_once(call, kernel, blocks, SO_TOGETHER_THREADS, plan);
}

#endif
