/* Pads each group's rows to one capacity, or takes their mean. The first blocks of either kernel
 * write the groups' counts and coordinates, which saves a launch. */
#include "cuda/rows.cuh"

struct pad_plan {
    so_pad_job job;
    so_rows src;
    int64_t packs;      /* in a row */
    int64_t total;      /* packs in the output */
    int64_t describers; /* threads */
    int lanes;          /* threads that share one element of a mean: a power of two */
};

/* ---- Kernels ---- */

static __device__ __forceinline__ void describe(const pad_plan &plan) {
    if (so_thread() < plan.job.runs.size)
        so_describe(&plan.job, so_thread());
}

/* A thread writes V words in a row, whatever rows they are of, so that narrow rows too are stored
 * in whole vectors. Each stage of its loads is in flight together. */
template <typename Word, int V>
static __global__ void __launch_bounds__(SO_BLOCK) pad(const __grid_constant__ pad_plan plan) {
    if (so_thread() < plan.describers)
        return describe(plan);
    const so_pad_job &job = plan.job;
    const int64_t first = (so_thread() - plan.describers) * V;
    if (first >= plan.total)
        return;
    const uint64_t row = (uint64_t)first / plan.packs;
    int32_t group = (int32_t)(row / job.capacity);
    int32_t slot = (int32_t)(row - group * job.capacity);
    int64_t column = first - row * plan.packs;
    so_span span = so_span_of(&job, group);
    int32_t entries[V];
    int64_t columns[V];
#pragma unroll
    for (int at = 0; at < V; ++at) {
        entries[at] = slot < span.count ? (int32_t)so_member(&job, span, slot) : -1;
        columns[at] = column;
        if (at + 1 < V && ++column == plan.packs) {
            column = 0;
            if (++slot == job.capacity) {
                slot = 0;
                span = ++group < job.runs.size ? so_span_of(&job, group) : so_span{};
            }
        }
    }
    so_pack<Word, V> words;
    memcpy(&words, job.pattern, sizeof words);
#pragma unroll
    for (int at = 0; at < V; ++at)
        if (entries[at] >= 0)
            words.at[at] = so_load<Word>(so_address(plan.src, 0, entries[at], columns[at]));
    Word *to = (Word *)job.out.data + first;
    if (first + V <= plan.total)
        return so_store((char *)to, words);
#pragma unroll
    for (int at = 0; at < V; ++at)
        if (first + at < plan.total)
            to[at] = words.at[at];
}

template <typename Number>
static __global__ void __launch_bounds__(SO_BLOCK) average(const __grid_constant__ pad_plan plan) {
    typedef typename Number::stored T;
    if (so_thread() < plan.describers)
        return describe(plan);
    const so_pad_job &job = plan.job;
    const uint64_t element = (uint64_t)(so_thread() - plan.describers) / plan.lanes;
    const int64_t group = element / plan.packs, column = element % plan.packs;
    const int lane = threadIdx.x % plan.lanes;
    const so_span span = group < job.runs.size ? so_span_of(&job, group) : so_span{};
    typename Number::accumulator sum = 0;
#pragma unroll 4
    for (int64_t slot = lane; slot < span.count; slot += plan.lanes)
        sum +=
            Number::widen(so_load<T>(so_address(plan.src, 0, so_member(&job, span, slot), column)));
    for (int distance = plan.lanes / 2; distance > 0; distance /= 2)
        sum += __shfl_xor_sync(UINT32_MAX, sum, distance);
    if (lane == 0 && group < job.runs.size)
        ((T *)job.out.data)[element] = Number::narrow(Number::mean(sum, max(span.count, 1)));
}

static __global__ void place(const __grid_constant__ so_place_job job) {
    if (so_thread() < job.entries.length)
        so_place(&job, so_thread());
}

/* ---- Launchers ---- */

static pad_plan plan_for(const so_pad_job *job, int64_t elements) {
    const int64_t packs = job->src.inner / elements;
    return {.job = *job,
            .src = so_rows_of(job->src, elements),
            .packs = packs,
            .total = job->out.outer * job->out.rows * packs,
            .describers = so_ceil_div(job->runs.size, SO_BLOCK) * SO_BLOCK,
            .lanes = 1};
}

template <typename Word>
static scatterops_status launch_pad(so_call *call, const so_pad_job *job, int64_t elements) {
    constexpr int V = SO_VECTOR_BYTES / sizeof(Word);
    const pad_plan plan = plan_for(job, elements);
    const bool aligned = (uintptr_t)job->out.data % SO_VECTOR_BYTES == 0;
    const int64_t threads = plan.describers + so_ceil_div(plan.total, aligned ? V : 1);
    return so_launch(call, aligned ? pad<Word, V> : pad<Word, 1>, so_blocks(threads, SO_BLOCK),
                     SO_BLOCK, plan);
}

template <typename Number>
static scatterops_status launch_average(so_call *call, const so_pad_job *job) {
    pad_plan plan = plan_for(job, 1);
    while (plan.lanes < SO_WARP && plan.lanes * SO_MEAN_ROWS < job->capacity)
        plan.lanes *= 2;
    return so_launch(call, average<Number>,
                     so_blocks(plan.describers + plan.total * plan.lanes, SO_BLOCK), SO_BLOCK,
                     plan);
}

scatterops_status so_cuda_pad(so_call *call, const so_pad_job *job) {
#define NUMBER(NAME, name, ...)                                                                    \
    if constexpr (std::is_floating_point_v<so_##name::accumulator>)                                \
        if (job->mean && job->src.dtype == SCATTEROPS_##NAME)                                      \
            return launch_average<so_##name>(call, job);
    SO_NUMBERS(NUMBER)
#undef NUMBER
    const int bytes = so_element_bytes(job->src.dtype);
#define WIDTH(width)                                                                               \
    if (so_packs(job->src, width / bytes) && so_packs(job->out, width / bytes))                    \
        return launch_pad<so_word<width>::type>(call, job, width / bytes);
    SO_WIDTHS(WIDTH)
#undef WIDTH
    __builtin_unreachable(); /* one element always packs */
}

scatterops_status so_cuda_place(so_call *call, const so_place_job *job) {
    return so_launch(call, place, so_blocks(job->entries.length, SO_BLOCK), SO_BLOCK, *job);
}
