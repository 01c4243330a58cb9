/* Sums with atomics, in no fixed order.
 *
 * Each block caches the sums of frequent ids in shared memory, and adds them to the output when it
 * ends. Adjacent entries with the same id are added in registers. See repeats.cuh.
 *
 * A key is the number of an output row, counted across the outer dimension: outer * size + id. */
#include "cuda/cooperative.cuh"
#include "cuda/index.cuh"
#include "cuda/repeats.cuh"
#include "cuda/sum_buffer.cuh"
#include "cuda/tuples.cuh"

/* How a row is split among threads. SHIFTED is for rows that are not a whole number of vectors:
 * each thread takes one of the aligned output vectors that the row overlaps, and adds zeros to the
 * elements that belong to neighbouring rows. */
enum packing { SCALARS, VECTORS, SHIFTED };

struct sum_plan {
    so_sum_buffer sums;
    so_rows to, src; /* `to` is the sum buffer */
    so_entries entries;
    scatterops_scalar alpha;
    int64_t rows;     /* outer x length */
    int64_t packs;    /* in a row */
    int lanes, teams; /* threads across a row, and such teams in a block */
    int batch;        /* the rows that a block takes at a time */
    int slots;        /* of the cache: a power of two, or 0 */
    int slot_bits;
    int copy_bits; /* With few ids, each gets 2^copy_bits slots, so that teams contend less. */
    so_fault_recorder recorder;
    uint32_t first_key, keys; /* for half types, the range of keys that this launch adds */
    /* a cooperative launch, in which the kernel also clears and finishes the sums */
    bool cooperative;

    __device__ __forceinline__ void load_ids(int64_t (&ids)[SO_SUM_BATCH],
                                             const int32_t (&places)[SO_SUM_BATCH]) const {
        so_get_many(ids, entries.group, places);
    }
};

/* Finds the ids from tuples of coordinates. */
struct tuple_sum_plan : sum_plan {
    so_tuples tuples;

    __device__ __forceinline__ void load_ids(int64_t (&ids)[SO_SUM_BATCH],
                                             const int32_t (&places)[SO_SUM_BATCH]) const {
        so_ravel_coordinates(ids, tuples, places, recorder);
#pragma unroll
        for (int at = 0; at < SO_SUM_BATCH; ++at)
            ids[at] = so_tuple_row(&tuples, places[at], ids[at]);
    }
};

template <typename T, int V>
struct term {
    so_pack<T, V> value;
    uint32_t count;
};

/* ---- Adding ---- */

/* The column of a row at which a thread's vector starts, which may be outside the row. */
template <int V>
static __device__ __forceinline__ int shifted_column(const sum_plan &plan, uint32_t key,
                                                     uint32_t pack) {
    return (int)pack * V - (int)(key * (uint32_t)plan.sums.inner % V);
}

template <typename Number, int V>
static __device__ __forceinline__ so_stored<Number, V> load_columns(const sum_plan &plan,
                                                                    const char *row, int first) {
    so_stored<Number, V> pack = {};
#pragma unroll
    for (int at = 0; at < V; ++at)
        if ((uint32_t)(first + at) < (uint32_t)plan.sums.inner)
            pack.at[at] =
                so_load<typename Number::stored>(row + (first + at) * plan.src.pack_stride);
    return pack;
}

template <packing PACKING, typename T, int V>
static __device__ __forceinline__ void add_to_output(const sum_plan &plan, uint32_t key,
                                                     uint32_t pack, term<T, V> sum) {
    const so_sum_buffer &sums = plan.sums;
    const uint32_t size = (uint32_t)plan.entries.size;
    if (sums.counts && pack == 0 && key < size)
        so_add(sums.counts + key, sum.count);
    if (PACKING != SHIFTED) {
        char *to = so_address(plan.to, 0, 0, pack);
        if (key >= size) {
            to += key / size * plan.to.outer_stride;
            key %= size;
        }
        return so_add((T *)(to + key * plan.to.row_stride), sum.value);
    }
    const int column = shifted_column<V>(plan, key, pack);
    const int64_t first = key * sums.inner + column;
    if (column >= sums.inner)
        return;
    if (first + V <= sums.elements)
        return so_add((T *)sums.data + first, sum.value);
#pragma unroll
    for (int at = 0; at < V - 1; ++at)
        if (first + at < sums.elements)
            so_add((T *)sums.data + first + at, sum.value.at[at]);
}

template <typename T, int V>
static __device__ __forceinline__ void merge_neighbours(uint32_t &key, term<T, V> &sum, int lanes) {
    so_merge_neighbours(key, lanes, [&](int step, bool adds) {
#pragma unroll
        for (int at = 0; at < V; ++at) {
            const T other = __shfl_down_sync(UINT32_MAX, sum.value.at[at], step);
            sum.value.at[at] += adds ? other : 0;
        }
        const uint32_t other = __shfl_down_sync(UINT32_MAX, sum.count, step);
        sum.count += adds ? other : 0;
    });
}

template <typename T, int V>
struct cache {
    T *values; /* indexed by element of a pack, slot and lane, which avoids bank conflicts */
    int plane;
    uint32_t *keys, *counts;

    static int slot_bytes(const sum_plan &plan) {
        return plan.lanes * V * sizeof *values + sizeof *keys +
               (plan.sums.counts ? sizeof *counts : 0);
    }

    __device__ cache(const sum_plan &plan, void *memory) {
        const int slots = plan.slots;
        values = (T *)memory;
        plane = slots * plan.lanes;
        keys = (uint32_t *)(values + V * plane);
        counts = keys + slots;
        for (int at = threadIdx.x; at < V * plane; at += SO_SUM_THREADS)
            values[at] = 0;
        for (int slot = threadIdx.x; slot < slots; slot += SO_SUM_THREADS) {
            keys[slot] = SO_NO_KEY;
            if (plan.sums.counts)
                counts[slot] = 0;
        }
    }

    /* Adds to the key's slot, and returns false if another key owns it. */
    __device__ __forceinline__ bool add(const sum_plan &plan, uint32_t key, int team, int lane,
                                        term<T, V> sum) {
        const uint32_t hash = so_block_hash(key >> plan.slot_bits);
        const uint32_t copy = team & ((1 << plan.copy_bits) - 1);
        const uint32_t slot = ((key << plan.copy_bits) + copy + (hash >> 16)) & (plan.slots - 1);
        if (!so_claim_slot(&keys[slot], key))
            return false;
#pragma unroll
        for (int at = 0; at < V; ++at)
            atomicAdd(&values[at * plane + slot * plan.lanes + lane], sum.value.at[at]);
        if (plan.sums.counts && lane == 0)
            atomicAdd(&counts[slot], sum.count);
        return true;
    }

    template <packing PACKING>
    __device__ __forceinline__ void flush(const sum_plan &plan, int team, int lane, uint32_t pack) {
        const int copies = 1 << plan.copy_bits;
        for (int first = team * copies; first < plan.slots; first += plan.teams * copies) {
            uint32_t key = SO_NO_KEY;
            term<T, V> sum = {};
            for (int slot = first; slot < first + copies; ++slot) {
                key = min(key, keys[slot]);
                sum.count += plan.sums.counts ? counts[slot] : 0;
#pragma unroll
                for (int at = 0; at < V; ++at)
                    sum.value.at[at] += values[at * plane + slot * plan.lanes + lane];
            }
            if (key != SO_NO_KEY)
                add_to_output<PACKING>(plan, key, pack, sum);
        }
    }
};

/* ---- Kernel ---- */

template <typename Number, packing PACKING>
struct widths {
    static constexpr int added = PACKING == SCALARS ? 1 : so_sum_vector<Number>;
    /* a pack size that divides the row's width */
    static constexpr int whole = PACKING == VECTORS ? added : 1;
};

template <typename Number, packing PACKING, typename Plan>
static __global__ void SO_LAUNCH_BOUNDS(SO_SUM_THREADS, SO_SUM_BLOCKS_PER_SM)
    add_rows(const __grid_constant__ Plan plan) {
    typedef so_sum_type<Number> T;
    constexpr int V = widths<Number, PACKING>::added, WHOLE = widths<Number, PACKING>::whole;
    __shared__ uint4 memory[SO_SUM_CACHE_BYTES / sizeof(uint4)];
    cache<T, V> hot_ids(plan, memory);
    const so_entries &entries = plan.entries;
    const int lane = threadIdx.x % plan.lanes, team = threadIdx.x / plan.lanes;
    const uint32_t pack = blockIdx.y * plan.lanes + lane;
    const bool active = team < plan.teams && pack < plan.packs;
    const char *column = so_address(plan.src, 0, 0, active && PACKING != SHIFTED ? pack : 0);
    const auto alpha = Number::scalar(plan.alpha);
    const int thread = blockIdx.x * SO_SUM_THREADS + threadIdx.x;
    const int threads = gridDim.x * SO_SUM_THREADS;
    if (plan.cooperative) {
        so_stage_sums<SO_CLEAR_SUMS, Number, WHOLE>(plan.sums, entries, thread, threads);
        for (int id = thread; plan.sums.counts && id < entries.size; id += threads)
            plan.sums.counts[id] = 0;
        if (Number::is_half && plan.sums.named_packs)
            so_stage_sums<SO_CLEAR_OUT, Number, WHOLE>(plan.sums, entries, thread, threads);
        so_grid_sync();
    }
    __syncthreads();

#pragma unroll 1
    for (int64_t first = (int64_t)blockIdx.x * plan.batch; first < plan.rows;
         first += gridDim.x * plan.batch) {
        const int count = (int)so_min(plan.batch, plan.rows - first);
        int32_t places[SO_SUM_BATCH];
        uint32_t keys[SO_SUM_BATCH];
        int64_t ids[SO_SUM_BATCH];
        const char *starts[SO_SUM_BATCH];
        so_stored<Number, V> rows[SO_SUM_BATCH];
#pragma unroll
        for (int at = 0; at < SO_SUM_BATCH; ++at) {
            int64_t row = first + min(at * plan.teams + team, count - 1);
            keys[at] = 0;
            starts[at] = column;
            if (row >= entries.length) {
                const int64_t outer = row / entries.length;
                row -= outer * entries.length;
                keys[at] = (uint32_t)(outer * entries.size);
                starts[at] += outer * plan.src.outer_stride;
            }
            places[at] = (int32_t)row;
            starts[at] += (uint32_t)row * plan.src.row_stride;
            if (PACKING != SHIFTED)
                rows[at] = so_load<so_stored<Number, V>, SO_READ_ONCE>(starts[at]);
        }
        plan.load_ids(ids, places);
#pragma unroll
        for (int at = 0; PACKING == SHIFTED && at < SO_SUM_BATCH; ++at)
            rows[at] = load_columns<Number, V>(
                plan, starts[at], shifted_column<V>(plan, keys[at] + (uint32_t)ids[at], pack));
#pragma unroll
        for (int at = 0; at < SO_SUM_BATCH; ++at) {
            const bool good = so_within(ids[at], entries.size);
            if (!good)
                so_record_fault(plan.recorder, so_check_id(ids[at], places[at], entries.size));
            const bool present = active && at * plan.teams + team < count;
            uint32_t key = good && present ? keys[at] + (uint32_t)ids[at] : SO_NO_KEY;
            if (Number::is_half && key - plan.first_key >= plan.keys)
                key = SO_NO_KEY;
            term<T, V> sum = {.count = 1};
#pragma unroll
            for (int element = 0; element < V; ++element)
                sum.value.at[element] = (T)(alpha * Number::widen(rows[at].at[element]));
            if (plan.lanes < SO_WARP)
                merge_neighbours(key, sum, plan.lanes);
            if (key != SO_NO_KEY && !(plan.slots && hot_ids.add(plan, key, team, lane, sum)))
                add_to_output<PACKING>(plan, key, pack, sum);
        }
    }
    __syncthreads();
    if (active)
        hot_ids.template flush<PACKING>(plan, team, lane, pack);
    if (plan.cooperative && plan.sums.out) {
        so_grid_sync();
        so_stage_sums<SO_FINISH_SUMS, Number, WHOLE>(plan.sums, entries, thread, threads);
    }
}

/* ---- Launchers ---- */

/* Sets the teams and the cache, and returns the grid. */
template <typename Cache>
static dim3 choose_blocks(sum_plan *plan, int64_t keys, int sm_count) {
    plan->lanes = so_lanes(plan->packs, SO_SUM_THREADS);
    plan->teams = SO_SUM_THREADS / plan->lanes;
    const unsigned chunks = so_blocks(plan->packs, plan->lanes);
    /* With few rows, smaller batches spread the work over all SMs. */
    const int64_t turns = so_ceil_div(plan->rows * chunks, plan->teams * sm_count);
    plan->batch = plan->teams * (int)so_min(turns, SO_SUM_BATCH);
    const int64_t batches = so_ceil_div(plan->rows, plan->batch);
    const int64_t blocks = so_min(batches, so_ceil_div(sm_count * SO_SUM_BLOCKS_PER_SM, chunks));
    if (plan->rows <= SO_SUM_FEW_ROWS)
        return dim3((unsigned)blocks, chunks);
    /* A slot is cleared and flushed whether or not it is used. */
    const int64_t slots = so_min(SO_SUM_CACHE_BYTES / Cache::slot_bytes(*plan),
                                 plan->rows / blocks / SO_SUM_ROWS_PER_SLOT);
    while (2 << plan->slot_bits <= slots)
        ++plan->slot_bits;
    plan->slots = 1 << plan->slot_bits;
    while (2 << plan->copy_bits <= so_min(plan->teams, SO_SUM_COPIES) &&
           keys * (2 << plan->copy_bits) <= plan->slots)
        ++plan->copy_bits;
    return dim3((unsigned)blocks, chunks);
}

template <typename Number, packing PACKING, typename Plan>
static scatterops_status launch_sums(so_call *call, const so_unsorted_reduce_job *job,
                                     const scatterops_array &to, Plan plan, bool sparse) {
    typedef so_sum_type<Number> T;
    constexpr int V = widths<Number, PACKING>::added, WHOLE = widths<Number, PACKING>::whole;
    const auto kernel = add_rows<Number, PACKING, Plan>;
    so_sum_buffer &sums = plan.sums;
    const int64_t most_shift = PACKING != SHIFTED ? 0 : to.inner % 2 ? V - 1 : to.inner % V;
    plan.to = so_rows_of(to, WHOLE);
    plan.src = so_rows_of(job->src, WHOLE);
    plan.packs = so_ceil_div(to.inner + most_shift, V);
    int sm_count = 0;
    SO_TRY(so_device_attribute(call, cudaDevAttrMultiProcessorCount, &sm_count));
    const dim3 grid = choose_blocks<cache<T, V>>(&plan, to.outer * to.rows, sm_count);
    if (job->with_old)
        return so_launch(call, kernel, grid, SO_SUM_THREADS, plan);

    sums.named_packs = sparse ? (uint32_t)(plan.rows * plan.packs) : 0;
    const int64_t items = so_max(so_stage_items<Number>(sums), sums.counts ? to.rows : 0);
    const int64_t most = (int64_t)sm_count * SO_SUM_THREADS * SO_SUM_CLEARS;
    plan.cooperative = grid.y == 1 && grid.x <= (unsigned)sm_count && items <= most;
    if (plan.cooperative) {
        const int64_t work = so_max(items, sparse ? sums.vectors / SO_SUM_CLEARS : 0);
        const int64_t blocks = so_min(so_ceil_div(work, SO_SUM_THREADS), sm_count);
        SO_TRY(so_try_cooperative(call, &plan.cooperative, kernel, (unsigned)so_max(grid.x, blocks),
                                  SO_SUM_THREADS, plan));
        if (plan.cooperative)
            return SCATTEROPS_OK;
    }
    if (sparse) {
        SO_TRY(so_clear(call, sums.out, sums.elements * sizeof(typename Number::stored)));
        SO_TRY((so_launch_stage<SO_CLEAR_SUMS, Number, WHOLE>(call, sums, plan.entries)));
    } else {
        SO_TRY(so_clear(call, sums.data, sums.elements * sizeof(T)));
    }
    SO_TRY(so_clear(call, sums.counts, to.rows * sizeof *sums.counts));
    /* If the sums are too large for the L2 cache but half of them fit, two launches add half of the
     * groups each. Reading narrow rows twice costs less than the cache misses. */
    const int64_t bytes = sums.elements * sizeof(T);
    if (Number::is_half && to.inner <= 2 && job->src.rows >= SO_SUM_HALVES * to.rows &&
        bytes > SO_CACHE_BYTES && bytes <= 2 * SO_CACHE_BYTES) {
        plan.keys -= plan.keys / 2;
        SO_TRY(so_launch(call, kernel, grid, SO_SUM_THREADS, plan));
        plan.first_key = plan.keys;
    }
    SO_TRY(so_launch(call, kernel, grid, SO_SUM_THREADS, plan));
    return sums.out ? so_launch_stage<SO_FINISH_SUMS, Number, WHOLE>(call, sums, plan.entries)
                    : SCATTEROPS_OK;
}

/* Whether it costs less to clear and finish only the rows that entries name than all rows. */
static bool is_sparse(const scatterops_array &sums, const scatterops_array &src) {
    const int64_t row_bytes = so_row_bytes(&sums);
    return src.outer * src.rows * src.inner <= INT32_MAX &&
           sums.outer * sums.rows * row_bytes > SO_SUM_SMALL_BYTES &&
           src.rows * (2 * row_bytes + SO_SUM_ENTRY_BYTES) < sums.rows * row_bytes;
}

template <typename Number>
static scatterops_status sum_with_atomics(so_call *call, const so_unsorted_reduce_job *job) {
    typedef so_sum_type<Number> T;
    constexpr int V = so_sum_vector<Number>;
    const scatterops_array &out = job->out;
    const bool rounds = so_element_bytes(out.dtype) < (int)sizeof(T);
    const bool aligned = (uintptr_t)out.data % (V * so_element_bytes(out.dtype)) == 0;
    const int64_t elements = out.outer * out.rows * out.inner;
    scatterops_array to = out;
    if (rounds) {
        to.dtype = SCATTEROPS_FLOAT32;
        to.data = so_take_workspace(call, elements * sizeof(T));
    }
    uint32_t *counts = (uint32_t *)job->counts;
    if (job->mean && !counts)
        counts = (uint32_t *)so_take_workspace(call, out.rows * sizeof *counts);
    const sum_plan plan = {.sums = {.data = to.data,
                                    .counts = counts,
                                    .out = rounds || job->mean ? out.data : nullptr,
                                    .widens = out.dtype != job->src.dtype,
                                    .elements = elements,
                                    .inner = out.inner,
                                    .vectors = aligned ? elements / V : 0},
                           .entries = job->entries,
                           .alpha = job->alpha,
                           .rows = job->src.outer * job->src.rows,
                           .recorder = so_fault_recorder_of(call),
                           .keys = (uint32_t)(out.outer * out.rows)};
    if (call->sizing)
        return SCATTEROPS_OK;
    if constexpr (!Number::is_half)
        if (job->tuples)
            return launch_sums<Number, SCALARS>(call, job, to, tuple_sum_plan{plan, *job->tuples},
                                                false);
    const bool sparse = rounds && is_sparse(to, job->src);
    if constexpr (V > 1) {
        if (so_can_vectorize(out, V) && so_can_vectorize(job->src, V))
            return launch_sums<Number, VECTORS>(call, job, to, plan, sparse);
        /* SHIFTED adds zeros to neighbouring rows. That is harmless only if all sums start at zero,
         * and no alpha can turn the zeros into NaN. */
        const bool starts_at_zero =
            !job->with_old && !sparse && !job->alpha.data && job->alpha.real == 1;
        if (starts_at_zero && aligned &&
            out.inner >= (plan.rows < SO_SUM_MANY_ROWS ? SO_SUM_SHIFTED : 3))
            return launch_sums<Number, SHIFTED>(call, job, to, plan, sparse);
    }
    return launch_sums<Number, SCALARS>(call, job, to, plan, sparse);
}

scatterops_status so_cuda_sum_by_atomics(so_call *call, const so_unsorted_reduce_job *job) {
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->src.dtype == SCATTEROPS_##NAME)                                                       \
        return sum_with_atomics<so_##name>(call, job);
    SO_NUMBERS(NUMBER)
#undef NUMBER
    __builtin_unreachable(); /* the API layer checked it */
}
