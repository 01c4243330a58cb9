/* Tuples of coordinates to ids, or straight to the words that they name. */
#include "cuda/rows.cuh"
#include "cuda/tuples.cuh"

/* ---- Kernels ---- */

/* A thread's tuples and their rows. Past the last tuple, it takes that one again. */
struct batch {
    uint32_t tuples[SO_TUPLE_BATCH];
    int64_t rows[SO_TUPLE_BATCH];

    __device__ __forceinline__ batch(const so_tuples &of, so_recorder recorder) {
        const uint32_t first = blockIdx.x * SO_BLOCK * SO_TUPLE_BATCH + threadIdx.x;
#pragma unroll
        for (int at = 0; at < SO_TUPLE_BATCH; ++at)
            tuples[at] = min(first + at * SO_BLOCK, (uint32_t)of.coords.rows - 1);
        so_find_places(rows, of, tuples, recorder);
#pragma unroll
        for (int at = 0; at < SO_TUPLE_BATCH; ++at)
            rows[at] = so_named_row(&of, tuples[at], rows[at]);
    }
};

static __global__ void __launch_bounds__(SO_BLOCK, SO_TUPLE_BLOCKS_PER_SM)
    ravel(const __grid_constant__ so_ravel_job job, so_recorder recorder) {
    const batch own(job.tuples, recorder);
#pragma unroll
    for (int at = 0; at < SO_TUPLE_BATCH; ++at)
        so_set(job.out, own.tuples[at], own.rows[at]);
}

template <typename Word>
static __global__ void __launch_bounds__(SO_BLOCK, SO_TUPLE_BLOCKS_PER_SM)
    look_up(so_rows out, so_rows src, const __grid_constant__ so_tuples tuples,
            so_recorder recorder) {
    const batch own(tuples, recorder);
    Word words[SO_TUPLE_BATCH];
#pragma unroll
    for (int at = 0; at < SO_TUPLE_BATCH; ++at)
        words[at] = own.rows[at] < 0 ? Word() : so_load<Word>(so_address(src, 0, own.rows[at], 0));
#pragma unroll
    for (int at = 0; at < SO_TUPLE_BATCH; ++at)
        so_store(so_address(out, 0, own.tuples[at], 0), words[at]);
}

/* ---- Launchers ---- */

static unsigned blocks_for(const so_tuples &tuples) {
    return so_blocks(tuples.coords.rows, SO_BLOCK * SO_TUPLE_BATCH);
}

scatterops_status so_cuda_ravel(so_call *call, const so_ravel_job *job) {
    return so_launch(call, ravel, blocks_for(job->tuples), SO_BLOCK, *job, so_recorder_of(call));
}

scatterops_status so_cuda_look_up(so_call *call, const so_look_up_job *job) {
#define WIDTH(width)                                                                               \
    if (so_row_bytes(&job->src) == width)                                                          \
        return so_launch(call, look_up<so_word<width>::type>, blocks_for(job->tuples), SO_BLOCK,   \
                         so_rows_of(job->out, 1), so_rows_of(job->src, 1), job->tuples,            \
                         so_recorder_of(call));
    SO_WIDTHS(WIDTH)
#undef WIDTH
    __builtin_unreachable(); /* the API layer checked it */
}
