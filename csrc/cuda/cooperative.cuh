/* Cooperative launches: all blocks of the kernel are resident at once, so they can synchronise
 * between stages. A grid-wide barrier takes a third of the time that the host needs for another
 * launch.
 *
 * If a process has only a part of the GPU, as in a green context, such a launch may be refused or
 * never finish. So each of these kernels can also run as one ordinary launch for each stage. */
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

/* Clears workspace, which is padded to whole vectors. */
static __device__ __forceinline__ void so_clear_vectors(void *memory, int64_t bytes) {
    const int64_t vectors = so_ceil_div(bytes, sizeof(uint4));
    so_grid_stride_loop(vectors, [&](int64_t at) {
        if (at < vectors)
            ((uint4 *)memory)[at] = uint4();
    });
}

enum { SO_ALL_STAGES = -1 };

/* The body of a kernel for so_launch_stages. It runs the stage whose number is `chosen`, or all of
 * them with barriers between. */
template <typename... Stages>
static __device__ __forceinline__ void so_run_stages(int chosen, Stages... stages) {
    int number = 0;
    const auto run = [&](auto stage) {
        if (chosen == SO_ALL_STAGES && number > 0)
            so_grid_sync();
        if (chosen == SO_ALL_STAGES || chosen == number)
            stage();
        ++number;
    };
    (run(stages), ...);
}

/* Clears *launched, and launches nothing, unless all the blocks are sure to be resident at once. */
template <typename... Parameters>
static scatterops_status so_try_cooperative(so_call *call, bool *launched,
                                            void (*kernel)(Parameters...), unsigned blocks,
                                            unsigned threads, Parameters... parameters) {
    *launched = so_has_whole_gpu(call);
    if (!*launched)
        return SCATTEROPS_OK;
    void *pointers[] = {&parameters...};
    const cudaError_t error = cudaLaunchCooperativeKernel((const void *)kernel, blocks, threads,
                                                          pointers, 0, so_stream(call));
    *launched = error != cudaErrorCooperativeLaunchTooLarge && error != cudaErrorNotSupported;
    if (*launched)
        return so_cuda_status(call->label, error);
    (void)cudaGetLastError(); /* or CUB would report it */
    return SCATTEROPS_OK;
}

/* Launches a kernel whose `stages` use so_grid_stride_loop: with a thread for each item, or as many
 * as fit on the device. */
template <typename Plan>
static scatterops_status so_launch_stages(so_call *call, void (*kernel)(Plan, int), int stages,
                                          int64_t items, Plan plan) {
    if (call->sizing)
        return SCATTEROPS_OK;
    int sm_count = 0, each = 0;
    SO_TRY(so_device_attribute(call, cudaDevAttrMultiProcessorCount, &sm_count));
    SO_TRY(so_cuda_status(call->label, cudaOccupancyMaxActiveBlocksPerMultiprocessor(
                                           &each, kernel, SO_COOPERATIVE_THREADS, 0)));
    const unsigned blocks = min(so_blocks(items, SO_COOPERATIVE_THREADS), sm_count * each);
    bool launched = false;
    SO_TRY(so_try_cooperative(call, &launched, kernel, blocks, SO_COOPERATIVE_THREADS, plan,
                              (int)SO_ALL_STAGES));
    for (int stage = 0; !launched && stage < stages; ++stage)
        SO_TRY(so_launch(call, kernel, blocks, SO_COOPERATIVE_THREADS, plan, stage));
    return SCATTEROPS_OK;
}

#endif
