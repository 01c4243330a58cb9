/* Sums by atomics, in no fixed order.
 *
 * Atomics on one address queue up. So each block keeps a cache of sums in shared memory, and adds
 * it to the output when it ends. A slot belongs to the first id that asks for it, and a hot id
 * nearly always asks first. Neighbours with one id, as in a sorted index, are added in registers.
 */
#include "cuda/index.cuh"
#include "cuda/sums.cuh"
#include "cuda/together.cuh"

/* How threads share a row. Where rows are not whole vectors, SHIFTED threads take the aligned
 * vectors of the sums that a row reaches into, and add zeros to the neighbours' part of them. */
enum packing { SCALARS, VECTORS, SHIFTED };

struct sum_plan {
    so_sums sums;
    so_rows to, src; /* `to` is the sums */
    so_entries entries;
    scatterops_scalar alpha;
    int64_t rows;     /* outer x length */
    int64_t packs;    /* in a row */
    int lanes, teams; /* threads across a row, and such teams in a block */
    int batch;        /* the rows that a block takes at a time */
    int slots;        /* of the cache: a power of two, or 0 */
    int slot_bits;
    int copy_bits; /* a few ids have several slots each, which teams take in turn */
    so_recorder recorder;
    uint32_t first_key, keys; /* that a half type's launch adds */
    bool one_launch;          /* the adding kernel also clears and finishes the sums */
};

/* A key numbers a row of the output, across its outer dimension too. */
enum : uint32_t { NO_KEY = UINT32_MAX };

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
    const so_sums &sums = plan.sums;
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

/* Where many of a warp's rows have the key of the row before, leaves each stretch's sum in its
 * first row, and no key in the others. The whole warp calls this. */
template <typename T, int V>
static __device__ __forceinline__ void merge_neighbours(uint32_t &key, term<T, V> &sum, int lanes) {
    const int thread = threadIdx.x % SO_WARP;
    const bool follows =
        (__shfl_up_sync(UINT32_MAX, key, lanes) == key) & (thread >= lanes) & (key != NO_KEY);
    const unsigned followers = __ballot_sync(UINT32_MAX, follows);
    if (__popc(followers) < SO_SUM_MIN_FOLLOWERS)
        return;
    unsigned reaches = followers >> lanes; /* the threads whose stretch goes on `step` further */
    for (int step = lanes; reaches; reaches &= reaches >> step, step *= 2) {
        const bool adds = reaches >> thread & 1;
#pragma unroll
        for (int at = 0; at < V; ++at) {
            const T other = __shfl_down_sync(UINT32_MAX, sum.value.at[at], step);
            sum.value.at[at] += adds ? other : 0;
        }
        const uint32_t other = __shfl_down_sync(UINT32_MAX, sum.count, step);
        sum.count += adds ? other : 0;
    }
    key = follows ? NO_KEY : key;
}

template <typename T, int V>
struct cache {
    T *values; /* by element of a pack, slot and lane, which spreads a warp over the banks */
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
            keys[slot] = NO_KEY;
            if (plan.sums.counts)
                counts[slot] = 0;
        }
    }

    /* Returns whether the key has a slot. Keys that collide in one block do not in the next. */
    __device__ __forceinline__ bool add(const sum_plan &plan, uint32_t key, int team, int lane,
                                        term<T, V> sum) {
        const uint32_t hash = (key >> plan.slot_bits) * ((blockIdx.x * 2 + 1) * 0x9e3779b1U);
        const uint32_t copy = team & ((1 << plan.copy_bits) - 1);
        const uint32_t slot = ((key << plan.copy_bits) + copy + (hash >> 16)) & (plan.slots - 1);
        uint32_t owner = *(volatile uint32_t *)&keys[slot];
        if (owner == NO_KEY)
            owner = atomicCAS(&keys[slot], NO_KEY, key);
        if (owner != key && owner != NO_KEY)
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
            uint32_t key = NO_KEY;
            term<T, V> sum = {};
            for (int slot = first; slot < first + copies; ++slot) {
                key = min(key, keys[slot]);
                sum.count += plan.sums.counts ? counts[slot] : 0;
#pragma unroll
                for (int at = 0; at < V; ++at)
                    sum.value.at[at] += values[at * plane + slot * plan.lanes + lane];
            }
            if (key != NO_KEY)
                add_to_output<PACKING>(plan, key, pack, sum);
        }
    }
};

/* ---- Kernel ---- */

template <typename Number, packing PACKING>
struct widths {
    static constexpr int added = PACKING == SCALARS ? 1 : so_sum_vector<Number>;
    static constexpr int whole = PACKING == VECTORS ? added : 1; /* divides a row */
};

template <typename Number, packing PACKING>
static __global__ void SO_RESIDENT(SO_SUM_THREADS, SO_SUM_BLOCKS_PER_SM)
    add_rows(const __grid_constant__ sum_plan plan) {
    typedef so_sum_type<Number> T;
    constexpr int V = widths<Number, PACKING>::added, WHOLE = widths<Number, PACKING>::whole;
    __shared__ uint4 memory[SO_SUM_CACHE_BYTES / sizeof(uint4)];
    cache<T, V> hot(plan, memory);
    const so_entries &entries = plan.entries;
    const int lane = threadIdx.x % plan.lanes, team = threadIdx.x / plan.lanes;
    const uint32_t pack = blockIdx.y * plan.lanes + lane;
    const bool active = team < plan.teams && pack < plan.packs;
    const char *column = so_address(plan.src, 0, 0, active && PACKING != SHIFTED ? pack : 0);
    const auto alpha = Number::scalar(plan.alpha);
    const int thread = blockIdx.x * SO_SUM_THREADS + threadIdx.x;
    const int threads = gridDim.x * SO_SUM_THREADS;
    if (plan.one_launch) {
        so_stage_sums<SO_CLEAR_SUMS, Number, WHOLE>(plan.sums, entries, thread, threads);
        for (int id = thread; plan.sums.counts && id < entries.size; id += threads)
            plan.sums.counts[id] = 0;
        if (Number::is_half && plan.sums.named_packs)
            so_stage_sums<SO_CLEAR_OUT, Number, WHOLE>(plan.sums, entries, thread, threads);
        so_wait_for_grid();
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
        so_get_many(ids, entries.group, places);
#pragma unroll
        for (int at = 0; PACKING == SHIFTED && at < SO_SUM_BATCH; ++at)
            rows[at] = load_columns<Number, V>(
                plan, starts[at], shifted_column<V>(plan, keys[at] + (uint32_t)ids[at], pack));
#pragma unroll
        for (int at = 0; at < SO_SUM_BATCH; ++at) {
            const bool good = so_within(ids[at], entries.size);
            if (!good)
                so_record(plan.recorder, so_judge_id(ids[at], places[at], entries.size));
            const bool present = active && at * plan.teams + team < count;
            uint32_t key = good && present ? keys[at] + (uint32_t)ids[at] : NO_KEY;
            if (Number::is_half && key - plan.first_key >= plan.keys)
                key = NO_KEY;
            term<T, V> sum = {.count = 1};
#pragma unroll
            for (int element = 0; element < V; ++element)
                sum.value.at[element] = (T)(alpha * Number::widen(rows[at].at[element]));
            if (plan.lanes < SO_WARP)
                merge_neighbours(key, sum, plan.lanes);
            if (key != NO_KEY && !(plan.slots && hot.add(plan, key, team, lane, sum)))
                add_to_output<PACKING>(plan, key, pack, sum);
        }
    }
    __syncthreads();
    if (active)
        hot.template flush<PACKING>(plan, team, lane, pack);
    if (plan.one_launch && plan.sums.out) {
        so_wait_for_grid();
        so_stage_sums<SO_FINISH_SUMS, Number, WHOLE>(plan.sums, entries, thread, threads);
    }
}

/* ---- Launchers ---- */

/* Sets the teams and the cache, and returns the grid. */
template <typename Cache>
static dim3 choose_blocks(sum_plan *plan, int64_t keys, int processors) {
    plan->lanes = so_lanes(plan->packs, SO_SUM_THREADS);
    plan->teams = SO_SUM_THREADS / plan->lanes;
    const unsigned chunks = so_blocks(plan->packs, plan->lanes);
    /* A short input is spread over the device. */
    const int64_t turns = so_ceil_div(plan->rows * chunks, plan->teams * processors);
    plan->batch = plan->teams * (int)so_min(turns, SO_SUM_BATCH);
    const int64_t batches = so_ceil_div(plan->rows, plan->batch);
    const int64_t blocks = so_min(batches, so_ceil_div(processors * SO_SUM_BLOCKS_PER_SM, chunks));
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

template <typename Number, packing PACKING>
static scatterops_status launch_sums(so_call *call, const so_accumulate_job *job,
                                     const scatterops_array &to, sum_plan plan, bool sparse) {
    typedef so_sum_type<Number> T;
    constexpr int V = widths<Number, PACKING>::added, WHOLE = widths<Number, PACKING>::whole;
    const auto kernel = add_rows<Number, PACKING>;
    so_sums &sums = plan.sums;
    const int64_t most_shift = PACKING != SHIFTED ? 0 : to.inner % 2 ? V - 1 : to.inner % V;
    plan.to = so_rows_of(to, WHOLE);
    plan.src = so_rows_of(job->src, WHOLE);
    plan.packs = so_ceil_div(to.inner + most_shift, V);
    int processors = 0;
    SO_TRY(so_ask_device(call, cudaDevAttrMultiProcessorCount, &processors));
    const dim3 grid = choose_blocks<cache<T, V>>(&plan, to.outer * to.rows, processors);
    if (job->with_old)
        return so_launch(call, kernel, grid, SO_SUM_THREADS, plan);

    sums.named_packs = sparse ? (uint32_t)(plan.rows * plan.packs) : 0;
    const int64_t items = so_max(so_stage_items<Number>(sums), sums.counts ? to.rows : 0);
    const int64_t most = (int64_t)processors * SO_SUM_THREADS * SO_SUM_CLEARS;
    plan.one_launch = grid.y == 1 && grid.x <= (unsigned)processors && items <= most;
    if (plan.one_launch) {
        const int64_t work = so_max(items, sparse ? sums.vectors / SO_SUM_CLEARS : 0);
        const int64_t blocks = so_min(so_ceil_div(work, SO_SUM_THREADS), processors);
        return so_launch_at_once(call, kernel, (unsigned)so_max(grid.x, blocks), SO_SUM_THREADS,
                                 plan);
    }
    if (sparse) {
        SO_TRY(so_clear(call, sums.out, sums.elements * sizeof(typename Number::stored)));
        SO_TRY((so_launch_stage<SO_CLEAR_SUMS, Number, WHOLE>(call, sums, plan.entries)));
    } else {
        SO_TRY(so_clear(call, sums.data, sums.elements * sizeof(T)));
    }
    SO_TRY(so_clear(call, sums.counts, to.rows * sizeof *sums.counts));
    /* Narrow rows cost less to read twice than sums that do not stay in the cache cost to reach. */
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

/* Whether it costs less to clear and finish the sums by entry than by group. */
static bool is_sparse(const scatterops_array &sums, const scatterops_array &src) {
    const int64_t row_bytes = so_row_bytes(&sums);
    return src.outer * src.rows * src.inner <= INT32_MAX &&
           sums.outer * sums.rows * row_bytes > SO_SUM_SMALL_BYTES &&
           src.rows * (2 * row_bytes + SO_SUM_ENTRY_BYTES) < sums.rows * row_bytes;
}

template <typename Number>
static scatterops_status accumulate(so_call *call, const so_accumulate_job *job) {
    typedef so_sum_type<Number> T;
    constexpr int V = so_sum_vector<Number>;
    const scatterops_array &out = job->out;
    const bool rounds = so_element_bytes(out.dtype) < (int)sizeof(T);
    const bool aligned = (uintptr_t)out.data % (V * so_element_bytes(out.dtype)) == 0;
    const int64_t elements = out.outer * out.rows * out.inner;
    scatterops_array to = out;
    if (rounds) {
        to.dtype = SCATTEROPS_FLOAT32;
        to.data = so_take(call, elements * sizeof(T));
    }
    const sum_plan plan = {
        .sums = {.data = to.data,
                 .counts =
                     job->mean ? (uint32_t *)so_take(call, out.rows * sizeof(uint32_t)) : nullptr,
                 .out = rounds || job->mean ? out.data : nullptr,
                 .widens = out.dtype != job->src.dtype,
                 .elements = elements,
                 .inner = out.inner,
                 .vectors = aligned ? elements / V : 0},
        .entries = job->entries,
        .alpha = job->alpha,
        .rows = job->src.outer * job->src.rows,
        .recorder = so_recorder_of(call),
        .keys = (uint32_t)(out.outer * out.rows)};
    if (call->sizing)
        return SCATTEROPS_OK;
    const bool sparse = rounds && is_sparse(to, job->src);
    if constexpr (V > 1) {
        if (so_packs(out, V) && so_packs(job->src, V))
            return launch_sums<Number, VECTORS>(call, job, to, plan, sparse);
        /* The zeros must be harmless: added to fresh sums, and not scaled by an infinity. */
        const bool fresh = !job->with_old && !sparse && !job->alpha.data && job->alpha.real == 1;
        if (fresh && aligned && out.inner >= (plan.rows < SO_SUM_MANY_ROWS ? SO_SUM_SHIFTED : 3))
            return launch_sums<Number, SHIFTED>(call, job, to, plan, sparse);
    }
    return launch_sums<Number, SCALARS>(call, job, to, plan, sparse);
}

scatterops_status so_cuda_accumulate(so_call *call, const so_accumulate_job *job) {
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->src.dtype == SCATTEROPS_##NAME)                                                       \
        return accumulate<so_##name>(call, job);
    SO_NUMBERS(NUMBER)
#undef NUMBER
    __builtin_unreachable(); /* the API layer checked it */
}
