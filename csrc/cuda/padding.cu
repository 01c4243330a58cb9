/* Pads each group's rows to one capacity, or takes their mean. Either kernel also
 * writes the groups' counts and coordinates, which saves a launch. */
#include "cuda/rows.cuh"

struct pad_plan {
    so_pad_job job;
    so_rows src;
    int64_t packs; /* in a row */
    int64_t total; /* packs in the output */
    /* groups whose counts a block writes, as a fixed-point number with 32 fraction bits */
    uint64_t groups_per_block;
    int lanes; /* threads that share one element of a mean: a power of two */
};

/* ---- Kernels ---- */

/* A block takes roughly the groups whose rows it has just written, as their points are in the
 * cache. */
static __device__ __forceinline__ void write_counts_and_coords(const pad_plan &plan) {
    const auto border = [&](uint64_t block) {
        return (uint32_t)(block * plan.groups_per_block >> 32);
    };
    const uint32_t end = min(border(blockIdx.x + 1), (uint32_t)plan.job.lists.size);
#pragma unroll 1
    for (uint32_t group = border(blockIdx.x) + threadIdx.x; group < end; group += SO_BLOCK)
        so_write_count_and_coords(&plan.job, group);
}

/* The words of the output that a block writes, as vectors of V. */
template <int V>
struct pad_tile {
    static constexpr int batch =
        V * SO_PAD_VECTORS < SO_PAD_WORDS ? SO_PAD_VECTORS : SO_PAD_WORDS / V;
    static constexpr uint32_t words = SO_BLOCK * batch * V;
};

/* For each row of the output that a tile reaches, its row of src, or null. */
extern __shared__ const char *sources[];

/* Fills `sources` for `rows` rows from `first`. The address of the first is advanced by `shift`
 * words. The whole block calls this. */
static __device__ __forceinline__ void find_sources(const pad_plan &plan, uint64_t first,
                                                    uint32_t rows, int64_t shift) {
    const so_pad_job &job = plan.job;
    const int32_t *listed = (const int32_t *)job.lists.entry.data;
    const uint32_t capacity = (uint32_t)job.capacity, length = (uint32_t)job.lists.length;
    const uint32_t first_group = (uint32_t)(first / capacity);
    const uint32_t skipped = (uint32_t)first - first_group * capacity;
#pragma unroll 1
    for (uint32_t start = threadIdx.x; start < rows; start += SO_BLOCK * SO_PAD_BATCH) {
        int32_t entries[SO_PAD_BATCH];
#pragma unroll
        for (int at = 0; at < SO_PAD_BATCH; ++at) {
            const uint32_t row = skipped + start + at * SO_BLOCK,
                           group = first_group + row / capacity;
            const so_span span = so_span_of(&job, min(group, (uint32_t)job.lists.size - 1));
            const int32_t slot = row % capacity;
            entries[at] = slot < span.count ? span.start + slot : -1;
        }
#pragma unroll
        for (int at = 0; at < SO_PAD_BATCH; ++at)
            if (entries[at] >= 0 && listed)
                entries[at] = listed[entries[at]];
#pragma unroll
        for (int at = 0; at < SO_PAD_BATCH; ++at) {
            const uint32_t entry = entries[at], row = start + at * SO_BLOCK;
            if (row < rows)
                sources[row] =
                    entry < length ? so_address(plan.src, 0, entry, row ? 0 : shift) : nullptr;
        }
    }
    __syncthreads();
}

/* A vector holds V consecutive words of the output, which may belong to several rows, so narrow
 * rows too are stored in whole vectors. Offsets within a tile fit 32 bits, as a row that is wider
 * than a tile is treated as one tile wide. */
template <typename Word, int V>
static __device__ __forceinline__ void write_tile(const pad_plan &plan) {
    typedef pad_tile<V> tile;
    const uint64_t first = (uint64_t)blockIdx.x * tile::words;
    const uint64_t first_row = first / plan.packs, first_column = first - first_row * plan.packs;
    const uint32_t words = (uint32_t)so_min(plan.total - first, tile::words);
    const uint32_t width = (uint32_t)so_min(plan.packs, tile::words);
    const uint32_t lead = width - (uint32_t)so_min(plan.packs - first_column, width);
    find_sources(plan, first_row, (lead + tile::words - 1) / width + 1, first_column - lead);

    so_pack<Word, V> vectors[tile::batch];
#pragma unroll
    for (int vector = 0; vector < tile::batch; ++vector) {
        const uint32_t start = lead + (vector * SO_BLOCK + threadIdx.x) * V;
        const char *const *source = &sources[start / width];
        uint32_t column = start % width;
        memcpy(&vectors[vector], plan.job.pattern, sizeof *vectors);
#pragma unroll
        for (int at = 0; at < V; ++at) {
            if (*source)
                vectors[vector].at[at] = so_load<Word>(*source + column * plan.src.pack_stride);
            if (++column == width)
                column = 0, ++source;
        }
    }
#pragma unroll
    for (int vector = 0; vector < tile::batch; ++vector) {
        const uint32_t start = (vector * SO_BLOCK + threadIdx.x) * V;
        Word *to = (Word *)plan.job.out.data + first + start;
        if (start + V <= words) {
            so_store((char *)to, vectors[vector]);
            continue;
        }
#pragma unroll
        for (int at = 0; at < V; ++at)
            if (start + at < words)
                to[at] = vectors[vector].at[at];
    }
}

/* If the output is empty, the blocks write only the counts and coordinates. */
template <typename Word, int V>
static __global__ void SO_LAUNCH_BOUNDS(SO_BLOCK, SO_PAD_BLOCKS_PER_SM)
    pad(const __grid_constant__ pad_plan plan) {
    if (plan.total > 0)
        write_tile<Word, V>(plan);
    write_counts_and_coords(plan);
}

template <typename Number>
static __global__ void __launch_bounds__(SO_BLOCK) average(const __grid_constant__ pad_plan plan) {
    typedef typename Number::stored T;
    const so_pad_job &job = plan.job;
    const uint64_t element = (uint64_t)so_thread() / plan.lanes;
    const int64_t group = element / plan.packs, column = element % plan.packs;
    const int lane = threadIdx.x % plan.lanes;
    const so_span span = group < job.lists.size ? so_span_of(&job, group) : so_span{};
    typename Number::accumulator sum = 0;
#pragma unroll 4
    for (int64_t slot = lane; slot < span.count; slot += plan.lanes)
        sum += Number::widen(
            so_load<T>(so_address(plan.src, 0, so_listed_entry(&job, span, slot), column)));
    sum = so_sum_of_lanes(sum, plan.lanes);
    if (lane == 0 && group < job.lists.size)
        ((T *)job.out.data)[element] = Number::narrow(Number::mean(sum, max(span.count, 1)));
    write_counts_and_coords(plan);
}

static __global__ void ranks_to_rows(const __grid_constant__ so_ranks_to_rows_job job) {
    if (so_thread() < job.entries.length)
        so_rank_to_row(&job, so_thread());
}

/* ---- Launchers ---- */

static pad_plan plan_for(const so_pad_job *job, int64_t elements) {
    const int64_t packs = job->src.inner / elements;
    return {.job = *job,
            .src = so_rows_of(job->src, elements),
            .packs = packs,
            .total = job->out.outer * job->out.rows * packs,
            .lanes = 1};
}

static scatterops_status launch(so_call *call, void (*kernel)(pad_plan), unsigned blocks,
                                size_t shared_bytes, pad_plan plan) {
    plan.groups_per_block = so_ceil_div(plan.job.lists.size << 32, so_max(blocks, 1));
    return so_launch(call, kernel, blocks, so_block(SO_BLOCK, shared_bytes), plan);
}

template <typename Word>
static scatterops_status launch_pad(so_call *call, const so_pad_job *job, int64_t elements) {
    constexpr int V = SO_VECTOR_BYTES / sizeof(Word);
    const pad_plan plan = plan_for(job, elements);
    const bool aligned = (uintptr_t)job->out.data % SO_VECTOR_BYTES == 0;
    const int64_t words = aligned ? pad_tile<V>::words : pad_tile<1>::words;
    const unsigned tiles = so_blocks(plan.total, words);
    return launch(call, aligned ? pad<Word, V> : pad<Word, 1>,
                  tiles ? tiles : so_blocks(job->lists.size, SO_BLOCK),
                  (words / so_max(plan.packs, 1) + 2) * sizeof *sources, plan);
}

template <typename Number>
static scatterops_status launch_average(so_call *call, const so_pad_job *job) {
    pad_plan plan = plan_for(job, 1);
    while (plan.lanes < SO_WARP && plan.lanes * SO_MEAN_ROWS < job->capacity)
        plan.lanes *= 2;
    return launch(call, average<Number>, so_blocks(plan.total * plan.lanes, SO_BLOCK), 0, plan);
}

scatterops_status so_cuda_pad(so_call *call, const so_pad_job *job) {
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->mean && job->src.dtype == SCATTEROPS_##NAME)                                          \
        return launch_average<so_##name>(call, job);
    SO_FLOATS(NUMBER)
#undef NUMBER
    const int bytes = so_element_bytes(job->src.dtype);
#define WIDTH(width)                                                                               \
    if (so_can_vectorize(job->src, width / bytes) && so_can_vectorize(job->out, width / bytes))    \
        return launch_pad<so_word<width>::type>(call, job, width / bytes);
    SO_WIDTHS(WIDTH)
#undef WIDTH
    __builtin_unreachable(); /* a pack of one element always fits */
}

scatterops_status so_cuda_ranks_to_rows(so_call *call, const so_ranks_to_rows_job *job) {
    return so_launch(call, ranks_to_rows, so_blocks(job->entries.length, SO_BLOCK), SO_BLOCK, *job);
}
