/* Joins the ends of edges, reduces across them by the tile kernel, and takes dot products. */
#include "cuda/tiles.cuh"

struct dot_plan {
    so_rows out, own, x;
    so_entries runs;
    const int32_t *neighbours;
    int64_t x_rows, heads, packs; /* in a head */
    int lane_bits;                /* of the threads that share a product */
};

/* ---- Kernels ---- */

static __global__ void join(const __grid_constant__ so_join_job job, so_recorder recorder) {
    if (so_thread() < job.ends[0].length)
        so_record(recorder, so_join(&job, so_thread()));
}

/* Edges go in sorted order, so that one of their two rows is in the cache. */
template <typename Number, int V>
static __global__ void __launch_bounds__(SO_BLOCK) dot(const __grid_constant__ dot_plan plan) {
    typedef so_stored<Number, V> pack;
    const int lanes = 1 << plan.lane_bits, lane = threadIdx.x & (lanes - 1);
    const uint64_t item = so_thread() >> plan.lane_bits;
    const int64_t place = item / plan.heads, head = item - place * plan.heads;
    const bool exists = place < plan.runs.length;
    const int32_t group = exists ? ((const int32_t *)plan.runs.group.data)[place] : -1;
    const int32_t row = exists ? plan.neighbours[place] : -1;
    const int32_t edge = exists ? ((const int32_t *)plan.runs.entry.data)[place] : -1;
    const int64_t packs =
        so_within(group, plan.runs.size) && so_within(row, plan.x_rows) ? plan.packs : 0;
    const char *own = so_address(plan.own, 0, group, head * plan.packs);
    const char *x = so_address(plan.x, 0, row, head * plan.packs);
    typename Number::accumulator sum = 0;
#pragma unroll 1
    for (int64_t first = lane; first < packs; first += lanes * SO_DOT_BATCH) {
        pack a[SO_DOT_BATCH] = {}, b[SO_DOT_BATCH] = {};
#pragma unroll
        for (int at = 0; at < SO_DOT_BATCH; ++at) {
            if (first + at * lanes < packs) {
                a[at] = so_load<pack>(own + (first + at * lanes) * plan.own.pack_stride);
                b[at] = so_load<pack>(x + (first + at * lanes) * plan.x.pack_stride);
            }
        }
#pragma unroll
        for (int at = 0; at < SO_DOT_BATCH * V; ++at)
            sum += Number::widen(a[at / V].at[at % V]) * Number::widen(b[at / V].at[at % V]);
    }
    for (int distance = lanes / 2; distance > 0; distance /= 2)
        sum += __shfl_xor_sync(UINT32_MAX, sum, distance);
    if (lane == 0 && so_within(edge, plan.runs.length))
        *(decltype(sum) *)so_address(plan.out, 0, edge, head) = sum;
}

/* ---- Launchers ---- */

scatterops_status so_cuda_join(so_call *call, const so_join_job *job) {
    return so_launch(call, join, so_blocks(job->ends[0].length, SO_BLOCK), SO_BLOCK, *job,
                     so_recorder_of(call));
}

scatterops_status so_cuda_reduce_linked(so_call *call, const so_reduce_job *job) {
#define REDUCER(REDUCE, unused, NAME, name)                                                        \
    if (job->src.dtype == SCATTEROPS_##NAME && job->reduce == SCATTEROPS_##REDUCE)                 \
        return launch_packed<so_##name, so_reducer_##REDUCE, true>(call, job);
#define NUMBER(NAME, name, ...) REDUCER(SUM, , NAME, name) SO_CHOICES(REDUCER, NAME, name)
    SO_NUMBERS(NUMBER)
#undef NUMBER
#undef REDUCER
    __builtin_unreachable(); /* the API layer checked both */
}

template <typename Number, int V>
static scatterops_status launch_dot(so_call *call, const so_dot_job *job) {
    dot_plan plan = {so_rows_of(job->out, 1), so_rows_of(job->own, V),
                     so_rows_of(job->x, V),   job->runs,
                     job->neighbours,         job->x.rows,
                     job->out.inner,          job->x.inner / job->out.inner / V};
    while (2 << plan.lane_bits <= SO_WARP && SO_DOT_BATCH << plan.lane_bits < plan.packs)
        ++plan.lane_bits;
    return so_launch(call, dot<Number, V>,
                     so_blocks(job->runs.length * plan.heads << plan.lane_bits, SO_BLOCK), SO_BLOCK,
                     plan);
}

template <typename Number>
static scatterops_status launch_packed_dot(so_call *call, const so_dot_job *job) {
    constexpr int V = Number::vector;
    const bool packs =
        so_packs(job->own, V) && so_packs(job->x, V) && job->x.inner / job->out.inner % V == 0;
    return (packs ? launch_dot<Number, V> : launch_dot<Number, 1>)(call, job);
}

scatterops_status so_cuda_dot(so_call *call, const so_dot_job *job) {
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->x.dtype == SCATTEROPS_##NAME)                                                         \
        return launch_packed_dot<so_##name>(call, job);
    SO_FLOATS(NUMBER)
#undef NUMBER
    __builtin_unreachable(); /* the API layer checked it */
}
