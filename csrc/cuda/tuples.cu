/* Turns tuples of coordinates into ids, or gathers by them directly. */
#include "cuda/rows.cuh"
#include "cuda/tuples.cuh"

/* ---- Kernels ---- */

template <int N>
constexpr int blocks_per_sm = N > 1 ? SO_TUPLE_BLOCKS_PER_SM : SO_COPY_BLOCKS_PER_SM;

/* A thread's tuples, and the rows that they name. A thread past the last tuple repeats that one. */
template <int N>
struct batch {
    uint32_t tuples[N];
    int64_t rows[N];

    __device__ __forceinline__ batch(const so_tuples &of, so_fault_recorder recorder) {
        const uint32_t first = blockIdx.x * SO_BLOCK * N + threadIdx.x;
#pragma unroll
        for (int at = 0; at < N; ++at)
            tuples[at] = min(first + at * SO_BLOCK, (uint32_t)of.length - 1);
        so_ravel_coordinates(rows, of, tuples, recorder);
#pragma unroll
        for (int at = 0; at < N; ++at)
            rows[at] = so_tuple_row(&of, tuples[at], rows[at]);
    }
};

template <int N>
static __global__ void SO_LAUNCH_BOUNDS(SO_BLOCK, blocks_per_sm<N>)
    ravel(const __grid_constant__ so_ravel_job job, so_fault_recorder recorder) {
    const batch<N> own(job.tuples, recorder);
#pragma unroll
    for (int at = 0; at < N; ++at)
        so_set(job.out, own.tuples[at], own.rows[at]);
}

template <typename Word, int N>
static __global__ void SO_LAUNCH_BOUNDS(SO_BLOCK, blocks_per_sm<N>)
    gather_by_tuples(so_rows out, so_rows src, const __grid_constant__ so_tuples tuples,
                     so_fault_recorder recorder) {
    const batch<N> own(tuples, recorder);
    Word words[N];
#pragma unroll
    for (int at = 0; at < N; ++at)
        words[at] = own.rows[at] < 0 ? Word() : so_load<Word>(so_address(src, 0, own.rows[at], 0));
#pragma unroll
    for (int at = 0; at < N; ++at)
        so_store(so_address(out, 0, own.tuples[at], 0), words[at]);
}

/* ---- Launchers ---- */

/* Each thread has several coordinates in flight: those of one tuple or, where tuples have only one
 * coordinate, of several. */
template <typename... Parameters>
static scatterops_status launch(so_call *call, const so_tuples &tuples,
                                void (*for_one)(Parameters...), void (*for_batch)(Parameters...),
                                Parameters... parameters) {
    const int each = tuples.coords.inner > 1 ? 1 : SO_TUPLE_BATCH;
    return so_launch(call, each == 1 ? for_one : for_batch,
                     so_blocks(tuples.length, SO_BLOCK * each), SO_BLOCK, parameters...);
}

scatterops_status so_cuda_ravel_tuples(so_call *call, const so_ravel_job *job) {
    return launch(call, job->tuples, ravel<1>, ravel<SO_TUPLE_BATCH>, *job,
                  so_fault_recorder_of(call));
}

scatterops_status so_cuda_gather_by_tuples(so_call *call, const so_tuple_gather_job *job) {
#define WIDTH(width)                                                                               \
    if (so_row_bytes(&job->src) == width)                                                          \
        return launch(call, job->tuples, gather_by_tuples<so_word<width>::type, 1>,                \
                      gather_by_tuples<so_word<width>::type, SO_TUPLE_BATCH>,                      \
                      so_rows_of(job->out, 1), so_rows_of(job->src, 1), job->tuples,               \
                      so_fault_recorder_of(call));
    SO_WIDTHS(WIDTH)
#undef WIDTH
    __builtin_unreachable(); /* the API layer checked it */
}
