/* Row copies: gather, assignment, and the gradients of scatter. A block first puts the source and
 * target addresses of its rows in shared memory. Then threadIdx.x runs across a row, and each
 * thread has several rows in flight. */
#include "cuda/index.cuh"
#include "cuda/rows.cuh"

struct copy_plan {
    so_rows out, src, arg;
    so_entries entries;
    int64_t rows;  /* outer x length */
    int64_t packs; /* in a row */
    int block_rows;
    scatterops_scalar alpha;
    so_group_sizes divisors;
    bool assign, last_only, widens;
    so_fault_recorder recorder;
};

/* One row to copy. If `from` is null, zeros are written. If `to` is null, the row is skipped. */
struct alignas(16) row_addresses {
    const char *from;
    char *to;
};

/* ---- Policies: how a pack is loaded and stored ---- */

template <typename Pack>
struct copying {
    typedef Pack pack;
    __device__ void remember_row(const copy_plan &, int, int64_t, int64_t, int64_t) {}
    __device__ pack load(const copy_plan &plan, int, row_addresses row, int64_t column) const {
        return so_load<pack>(row.from + column * plan.src.pack_stride);
    }
    __device__ void store(const copy_plan &plan, int, row_addresses row, int64_t column,
                          pack value) const {
        so_store(row.to + column * plan.out.pack_stride, value);
    }
};

/* `Out` is the source's number type or, where float32 goes into a half type, that type. */
template <typename Number, int V, typename Out = Number>
struct scaling : copying<so_stored<Number, V>> {
    __device__ void store(const copy_plan &plan, int, row_addresses row, int64_t column,
                          so_stored<Number, V> value) const {
        /* Zeros stay zeros, even beside an infinite alpha. */
        const auto alpha = row.from ? Number::scalar(plan.alpha) : 1;
        so_write_out<Out, V>(row.to + column * plan.out.pack_stride,
                             so_scale<Number, V>(value, alpha), plan.widens);
    }
};

template <typename Number, int V>
struct dividing : copying<so_stored<Number, V>> {
    int32_t divisors[SO_COPY_ROWS];

    __device__ void remember_row(const copy_plan &plan, int slot, int64_t, int64_t group, int64_t) {
        divisors[slot] = group < 0 ? 1 : (int32_t)so_mean_divisor(plan.divisors, group);
    }
    __device__ void store(const copy_plan &plan, int slot, row_addresses row, int64_t column,
                          so_stored<Number, V> value) const {
#pragma unroll
        for (int at = 0; at < V; ++at)
            value.at[at] =
                Number::narrow(Number::mean(Number::widen(value.at[at]), divisors[slot]));
        so_store(row.to + column * plan.out.pack_stride, value);
    }
};

template <typename T, int V>
struct masking_by_arg : copying<so_pack<T, V>> {
    const char *args[SO_COPY_ROWS];
    int32_t entries[SO_COPY_ROWS];

    __device__ void remember_row(const copy_plan &plan, int slot, int64_t outer, int64_t group,
                                 int64_t entry) {
        args[slot] = so_address(plan.arg, outer, so_max(group, 0), 0);
        entries[slot] = (int32_t)entry;
    }
    __device__ so_pack<T, V> load(const copy_plan &plan, int slot, row_addresses row,
                                  int64_t column) const {
        so_pack<T, V> value = copying<so_pack<T, V>>::load(plan, slot, row, column);
        const auto arg = so_load<so_pack<int64_t, V>>(args[slot] + column * plan.arg.pack_stride);
#pragma unroll
        for (int at = 0; at < V; ++at)
            value.at[at] = arg.at[at] == entries[slot] ? value.at[at] : T();
        return value;
    }
};

/* ---- Kernels ---- */

/* Finds the addresses of a batch of the block's rows: slot `first`, and every `step`th after it. */
template <typename Policy>
static __device__ __forceinline__ void find_addresses(row_addresses *addresses, Policy &policy,
                                                      const copy_plan &plan, int first, int step) {
    const so_entries &entries = plan.entries;
    const int64_t start = (int64_t)blockIdx.x * plan.block_rows;
    int64_t outers[SO_COPY_BATCH], ids[SO_COPY_BATCH], at_places[SO_COPY_BATCH];
    int32_t places[SO_COPY_BATCH];
#pragma unroll
    for (int at = 0; at < SO_COPY_BATCH; ++at) {
        const int64_t row = so_min(start + min(first + at * step, plan.block_rows), plan.rows - 1);
        outers[at] = row < entries.length ? 0 : row / entries.length;
        places[at] = (int32_t)(row - outers[at] * entries.length);
    }
    so_get_many(ids, entries.group, places);
    so_get_many(at_places, entries.entry, places);
#pragma unroll
    for (int at = 0; at < SO_COPY_BATCH; ++at) {
        const int slot = first + at * step;
        if (slot >= plan.block_rows)
            break;
        const int64_t outer = outers[at];
        const int64_t entry = so_safe_entry(at_places[at], entries.length);
        const int64_t group = so_safe_group(ids[at], entries.size);
        row_addresses row = {};
        if (start + slot < plan.rows && !plan.assign) {
            so_record_fault(plan.recorder, so_check_id(ids[at], entry, entries.size));
            policy.remember_row(plan, slot, outer, group, entry);
            const bool zeros =
                group < 0 || (plan.last_only && !so_ends_run(&entries, places[at], group));
            row = {zeros ? nullptr : so_address(plan.src, outer, group, 0),
                   so_address(plan.out, outer, entry, 0)};
        } else if (start + slot < plan.rows && group >= 0 &&
                   so_ends_run(&entries, places[at], group)) {
            row = {so_address(plan.src, outer, entry, 0), so_address(plan.out, outer, group, 0)};
        }
        addresses[slot] = row;
    }
}

template <typename Policy>
static __global__ void SO_LAUNCH_BOUNDS(SO_BLOCK, SO_COPY_BLOCKS_PER_SM)
    copy_rows(const __grid_constant__ copy_plan plan) {
    __shared__ row_addresses addresses[SO_COPY_ROWS];
    __shared__ Policy policy;
    const int threads = blockDim.x * blockDim.y;
#pragma unroll 1
    for (int slot = threadIdx.y * blockDim.x + threadIdx.x; slot < plan.block_rows;
         slot += threads * SO_COPY_BATCH)
        find_addresses(addresses, policy, plan, slot, threads);
    __syncthreads();
#pragma unroll 1
    for (int64_t column = blockIdx.y * blockDim.x + threadIdx.x; column < plan.packs;
         column += gridDim.y * blockDim.x) {
#pragma unroll 1
        for (int first = threadIdx.y; first < plan.block_rows;
             first += SO_COPY_BATCH * blockDim.y) {
            typename Policy::pack values[SO_COPY_BATCH] = {};
#pragma unroll
            for (int at = 0; at < SO_COPY_BATCH; ++at) {
                const int slot = first + at * blockDim.y;
                if (addresses[slot].from)
                    values[at] = policy.load(plan, slot, addresses[slot], column);
            }
#pragma unroll
            for (int at = 0; at < SO_COPY_BATCH; ++at) {
                const row_addresses row = addresses[first + at * blockDim.y];
                if (row.to)
                    policy.store(plan, first + at * blockDim.y, row, column, values[at]);
            }
        }
    }
}

/* A gather of rows that are one word each. One thread copies a whole row, so its addresses need no
 * shared memory. */
template <typename Word>
static __global__ void SO_LAUNCH_BOUNDS(SO_BLOCK, SO_COPY_BLOCKS_PER_SM)
    gather_words(so_rows out, so_rows src, so_entries entries, so_fault_recorder recorder) {
    const int64_t first = (int64_t)blockIdx.x * SO_BLOCK * SO_COPY_BATCH + threadIdx.x;
    int32_t places[SO_COPY_BATCH];
    int64_t ids[SO_COPY_BATCH];
    Word words[SO_COPY_BATCH] = {};
#pragma unroll
    for (int at = 0; at < SO_COPY_BATCH; ++at)
        places[at] = (int32_t)so_min(first + at * SO_BLOCK, entries.length - 1);
    so_get_many(ids, entries.group, places);
#pragma unroll
    for (int at = 0; at < SO_COPY_BATCH; ++at)
        if (so_within(ids[at], entries.size))
            words[at] = so_load<Word>(so_address(src, 0, ids[at], 0));
            /* A thread past the last entry repeats that entry. */
#pragma unroll
    for (int at = 0; at < SO_COPY_BATCH; ++at)
        so_store(so_address(out, 0, places[at], 0), words[at]);
#pragma unroll
    for (int at = 0; at < SO_COPY_BATCH; ++at)
        so_record_fault(recorder, so_check_id(ids[at], places[at], entries.size));
}

/* ---- Launchers ---- */

template <typename Policy>
static scatterops_status launch_copy_rows(so_call *call, const so_copy_rows_job *job,
                                          int64_t elements) {
    /* With nothing to write, the ids are still checked. */
    copy_plan plan = {.out = so_rows_of(job->out, elements),
                      .src = so_rows_of(job->src, elements),
                      .arg = so_rows_of(job->arg, elements),
                      .entries = job->entries,
                      .rows = (job->out.data ? job->out.outer : 1) * job->entries.length,
                      .packs = job->out.data ? job->out.inner / elements : 0,
                      .alpha = job->alpha,
                      .divisors = job->divisors,
                      .assign = job->assign,
                      .last_only = job->last_only,
                      .widens = so_widens(job->out.dtype, job->src.dtype),
                      .recorder = so_fault_recorder_of(call)};
    /* Wide rows are copied in slabs of columns, all rows of one slab before the next. A source row
     * that is read again is then more likely to be still in the cache. */
    const int slab = SO_COPY_SLAB_BYTES / SO_VECTOR_BYTES;
    const bool in_slabs = !job->assign && sizeof(typename Policy::pack) == SO_VECTOR_BYTES &&
                          plan.packs % slab == 0 &&
                          job->src.rows * so_row_bytes(&job->src) > SO_CACHE_BYTES;
    const int lanes = so_lanes(plan.packs, in_slabs ? slab : SO_BLOCK);
    const int teams = (int)so_min(SO_BLOCK / lanes, SO_COPY_ROWS / SO_COPY_BATCH);
    const int64_t chunks = so_max(1, so_min(so_ceil_div(plan.packs, lanes), SO_MAX_GRID_Y));
    const int batch = teams * SO_COPY_BATCH;
    const int64_t batches = so_min(plan.rows * chunks / batch / SO_COPY_MIN_BLOCKS,
                                   so_min(SO_COPY_ROWS / batch, SO_COPY_MAX_BATCHES));
    plan.block_rows = batch * (int)so_max(batches, 1);
    return so_launch(call, copy_rows<Policy>,
                     dim3(so_blocks(plan.rows, plan.block_rows), (unsigned)chunks),
                     dim3(lanes, teams), plan);
}

static bool packs(const so_copy_rows_job *job, int64_t elements) {
    return so_can_vectorize(job->out, elements) && so_can_vectorize(job->src, elements) &&
           so_can_vectorize(job->arg, elements);
}

template <typename Number, int V>
static scatterops_status launch_typed(so_call *call, const so_copy_rows_job *job) {
    typedef typename so_word<sizeof(typename Number::stored)>::type T;
    if constexpr (std::is_floating_point_v<typename Number::accumulator>)
        if (so_has_sizes(job->divisors))
            return launch_copy_rows<dividing<Number, V>>(call, job, V);
    if constexpr (std::is_same_v<Number, so_float32>)
        if (so_narrows(job->out.dtype, job->src.dtype))
            return job->out.dtype == SCATTEROPS_FLOAT16
                       ? launch_copy_rows<scaling<Number, V, so_float16>>(call, job, V)
                       : launch_copy_rows<scaling<Number, V, so_bfloat16>>(call, job, V);
    return job->scales ? launch_copy_rows<scaling<Number, V>>(call, job, V)
                       : launch_copy_rows<masking_by_arg<T, V>>(call, job, V);
}

template <typename Word>
static scatterops_status launch_copy(so_call *call, const so_copy_rows_job *job, int64_t elements) {
    const scatterops_array &out = job->out;
    if (job->assign || job->last_only || job->entries.entry.data || out.outer != 1 ||
        out.inner != elements)
        return launch_copy_rows<copying<Word>>(call, job, elements);
    return so_launch(call, gather_words<Word>,
                     so_blocks(job->entries.length, SO_BLOCK * SO_COPY_BATCH), SO_BLOCK,
                     so_rows_of(out, elements), so_rows_of(job->src, elements), job->entries,
                     so_fault_recorder_of(call));
}

/* The gradient of a mean in two launches: divides each group's row once, and gathers the quotients.
 * For narrow rows, that halves the random reads. */
static scatterops_status divide_and_gather(so_call *call, const so_copy_rows_job *job) {
    const scatterops_array &src = job->src;
    void *memory = so_take_workspace(call, src.rows * so_row_bytes(&src));
    const scatterops_array quotients = {memory, src.dtype, 1, src.rows, src.inner, 0, src.inner, 1};
    so_copy_rows_job divide = *job, gather = *job;
    divide.out = gather.src = quotients;
    divide.entries = so_entries{.length = src.rows, .size = src.rows}; /* each group, in order */
    gather.divisors = {};
    SO_TRY(so_cuda_copy_rows(call, &divide));
    return so_cuda_copy_rows(call, &gather);
}

scatterops_status so_cuda_copy_rows(so_call *call, const so_copy_rows_job *job) {
    if (so_has_sizes(job->divisors) && job->src.data && job->src.outer == 1 &&
        so_row_bytes(&job->src) <= SO_VECTOR_BYTES &&
        job->entries.length >=
            so_max(SO_DIVIDE_FIRST_ENTRIES, job->src.rows * SO_DIVIDE_FIRST_GROUP_SIZE))
        return divide_and_gather(call, job);
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->src.dtype == SCATTEROPS_##NAME &&                                                     \
        (job->scales || job->arg.data || so_has_sizes(job->divisors)))                             \
        return packs(job, so_##name::vector)                                                       \
                   ? launch_typed<so_##name, so_##name::vector>(call, job)                         \
                   : launch_typed<so_##name, 1>(call, job);
    SO_NUMBERS(NUMBER)
#undef NUMBER
    const int bytes = so_element_bytes(job->src.dtype);
#define WIDTH(width)                                                                               \
    if (packs(job, width / bytes))                                                                 \
        return launch_copy<so_word<width>::type>(call, job, width / bytes);
    SO_WIDTHS(WIDTH)
#undef WIDTH
    __builtin_unreachable(); /* a pack of one element always fits */
}
