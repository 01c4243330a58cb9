/* Fills the rows of empty groups. Each thread tests one group, and its warp writes the rows. */
#include "cuda/index.cuh"
#include "cuda/rows.cuh"

struct fill_plan {
    so_rows out;
    so_entries runs;
    int64_t packs, columns; /* packs in the inner dimension, and in outer x inner */
    int lanes;              /* threads across a row: a power of two */
    uint64_t pattern[2];
};

/* The whole block calls this. */
static __device__ bool is_empty(const so_entries &runs, int64_t group) {
    if (runs.offsets)
        return group < runs.size && runs.offsets[group] == runs.offsets[group + 1];
    const int64_t first = group - threadIdx.x;
    const int64_t place =
        so_find(so_narrow_search(runs.group, runs.length, first, first + SO_BLOCK - 1), group);
    return group < runs.size && (place == runs.length || so_get(runs.group, place) != group);
}

template <typename Word>
static __global__ void fill(fill_plan plan) {
    const int64_t group = so_thread();
    const unsigned empty = __ballot_sync(UINT32_MAX, is_empty(plan.runs, group));
    if (!empty)
        return;
    Word word;
    memcpy(&word, plan.pattern, sizeof word);
    const int thread = threadIdx.x % SO_WARP;
    const int teams = SO_WARP / plan.lanes;
    for (int64_t column = (int64_t)blockIdx.y * plan.lanes + thread % plan.lanes;
         column < plan.columns; column += (int64_t)gridDim.y * plan.lanes) {
        char *rows = so_address(plan.out, column / plan.packs, group - thread, column % plan.packs);
        for (int row = thread / plan.lanes; row < SO_WARP; row += teams)
            if (empty >> row & 1)
                so_store(rows + row * plan.out.row_stride, word);
    }
}

template <typename Word>
static scatterops_status launch_fill(so_call *call, const so_fill_job *job, int64_t elements) {
    fill_plan plan = {.out = so_rows_of(job->out, elements),
                      .runs = job->runs,
                      .packs = job->out.inner / elements,
                      .columns = job->out.outer * job->out.inner / elements,
                      .pattern = {job->pattern, job->pattern}};
    plan.lanes = so_power_of_two_lanes(plan.columns, SO_WARP);
    const dim3 grid(so_blocks(job->runs.size, SO_BLOCK),
                    (unsigned)so_min(so_ceil_div(plan.columns, SO_FILL_COLUMNS), SO_MAX_GRID_Y));
    return so_launch(call, fill<Word>, grid, SO_BLOCK, plan);
}

/* Whether to clear all rows, and not look for the empty ones. */
static bool suits_clearing(const scatterops_array &out, const so_entries &runs) {
    const int64_t row_bytes = so_row_bytes(&out);
    if (runs.size <= SO_FILL_FEW)
        return false;
    if (!runs.offsets && out.outer * row_bytes <= SO_FILL_NARROW_BYTES)
        return true;
    /* The kernel writes rows that are not whole vectors at a third of the speed. */
    return runs.length * (row_bytes % SO_VECTOR_BYTES ? 1 : SO_FILL_SPARSE) <= runs.size;
}

scatterops_status so_cuda_fill_empty_groups(so_call *call, const so_fill_job *job) {
    const int bytes = so_element_bytes(job->out.dtype);
    const scatterops_array &out = job->out;
    if (job->pattern == 0 && so_is_dense(&out) && suits_clearing(out, job->runs))
        return so_clear(call, out.data, out.outer * out.rows * out.inner * bytes);
#define WIDTH(width)                                                                               \
    if (so_can_vectorize(job->out, width / bytes))                                                 \
        return launch_fill<so_word<width>::type>(call, job, width / bytes);
    SO_WIDTHS(WIDTH)
#undef WIDTH
    __builtin_unreachable(); /* a pack of one element always fits */
}
