/* Sums by atomics, in no fixed order.
 *
 * Atomics on one address queue up. So each block keeps a cache of sums in shared memory, and adds
 * it to the output when it ends. A slot belongs to the first id that asks for it, and a hot id
 * nearly always asks first. Neighbours with one id, as in a sorted index, are added in registers.
 */
#include <cooperative_groups.h>

#include "cuda/atomic.cuh"
#include "cuda/index.cuh"

struct sum_plan {
    so_rows sums, src;
    so_entries entries;
    uint32_t *counts; /* by group; null unless for a mean */
    scatterops_scalar alpha;
    int64_t rows;     /* outer x length */
    int64_t packs;    /* in a row */
    int lanes, teams; /* threads across a row, and such teams in a block */
    int slot_bits;
    int copy_bits; /* a few ids have several slots each, which teams take in turn */
    so_recorder recorder;

    /* Where the sums and the counts start at zero, they are dense, and so is `out`. */
    int64_t elements, inner;
    void *out; /* null, or where to divide and round the sums to; may be the sums themselves */
    bool widens;
    bool one_launch; /* the adding kernel also clears and finishes */
};

/* A key numbers a row of the output, across its outer dimension too. */
enum : uint32_t { NO_KEY = UINT32_MAX };

template <typename T, int V>
struct term {
    so_pack<T, V> value;
    uint32_t count;
};

/* ---- Adding ---- */

template <typename T, int V>
static __device__ __forceinline__ void add_to_output(const sum_plan &plan, uint32_t key,
                                                     int64_t pack, term<T, V> sum) {
    const uint32_t size = (uint32_t)plan.entries.size;
    const uint32_t outer = key < size ? 0 : key / size;
    T *to = (T *)so_address(plan.sums, outer, key - outer * size, pack);
    if (plan.counts && pack == 0 && outer == 0)
        so_add(plan.counts + key, sum.count);
    so_add(to, sum.value);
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
        return plan.lanes * V * sizeof *values + sizeof *keys + (plan.counts ? sizeof *counts : 0);
    }

    __device__ cache(const sum_plan &plan, void *memory) {
        const int slots = 1 << plan.slot_bits;
        values = (T *)memory;
        plane = slots * plan.lanes;
        keys = (uint32_t *)(values + V * plane);
        counts = keys + slots;
        for (int at = threadIdx.x; at < V * plane; at += SO_SUM_THREADS)
            values[at] = 0;
        for (int slot = threadIdx.x; slot < slots; slot += SO_SUM_THREADS) {
            keys[slot] = NO_KEY;
            if (plan.counts)
                counts[slot] = 0;
        }
    }

    /* Returns whether the key has a slot. Keys that collide in one block do not in the next. */
    __device__ __forceinline__ bool add(const sum_plan &plan, uint32_t key, int team, int lane,
                                        term<T, V> sum) {
        const uint32_t hash = (key >> plan.slot_bits) * ((blockIdx.x * 2 + 1) * 0x9e3779b1U);
        const uint32_t copy = team & ((1 << plan.copy_bits) - 1);
        const uint32_t slot =
            ((key << plan.copy_bits) + copy + (hash >> 16)) & ((1 << plan.slot_bits) - 1);
        uint32_t owner = *(volatile uint32_t *)&keys[slot];
        if (owner == NO_KEY)
            owner = atomicCAS(&keys[slot], NO_KEY, key);
        if (owner != key && owner != NO_KEY)
            return false;
#pragma unroll
        for (int at = 0; at < V; ++at)
            atomicAdd(&values[at * plane + slot * plan.lanes + lane], sum.value.at[at]);
        if (plan.counts && lane == 0)
            atomicAdd(&counts[slot], sum.count);
        return true;
    }

    __device__ __forceinline__ void flush(const sum_plan &plan, int team, int lane, int64_t pack) {
        const int copies = 1 << plan.copy_bits;
        for (int first = team * copies; first < 1 << plan.slot_bits; first += plan.teams * copies) {
            uint32_t key = NO_KEY;
            term<T, V> sum = {};
            for (int slot = first; slot < first + copies; ++slot) {
                key = min(key, keys[slot]);
                sum.count += plan.counts ? counts[slot] : 0;
#pragma unroll
                for (int at = 0; at < V; ++at)
                    sum.value.at[at] += values[at * plane + slot * plan.lanes + lane];
            }
            if (key != NO_KEY)
                add_to_output(plan, key, pack, sum);
        }
    }
};

/* Divides and rounds every `step`th sum. */
template <typename Number>
static __device__ __forceinline__ void finish(const sum_plan &plan, int64_t first, int64_t step) {
    typedef typename Number::accumulator A;
    const int64_t bytes = plan.widens ? sizeof(float) : sizeof(typename Number::stored);
    for (int64_t at = first; at < plan.elements; at += step) {
        A sum = __ldcg((const A *)plan.sums.data + at);
        if (plan.counts) {
            const uint32_t id = (uint32_t)(at / plan.inner) % (uint32_t)plan.entries.size;
            sum = Number::mean(sum, max(__ldcg(plan.counts + id), 1U));
        }
        so_write_out<Number, 1>((char *)plan.out + at * bytes, {sum}, plan.widens);
    }
}

/* ---- Kernels ---- */

template <typename Number, int V>
static __global__ void SO_RESIDENT(SO_SUM_THREADS, SO_SUM_BLOCKS_PER_SM)
    add_rows(const __grid_constant__ sum_plan plan) {
    typedef so_sum_type<Number> T;
    __shared__ uint4 memory[SO_SUM_CACHE_BYTES / sizeof(uint4)];
    cache<T, V> hot(plan, memory);
    const so_entries &entries = plan.entries;
    const int lane = threadIdx.x % plan.lanes, team = threadIdx.x / plan.lanes;
    const int64_t pack = (int64_t)blockIdx.y * plan.lanes + lane;
    const bool active = team < plan.teams && pack < plan.packs;
    const auto alpha = Number::scalar(plan.alpha);
    const int batch = plan.teams * SO_SUM_BATCH;
    const int thread = blockIdx.x * SO_SUM_THREADS + threadIdx.x;
    const int threads = gridDim.x * SO_SUM_THREADS;
    if (plan.one_launch) {
        for (int at = thread; at < plan.elements; at += threads)
            ((T *)plan.sums.data)[at] = 0;
        for (int id = thread; plan.counts && id < entries.size; id += threads)
            plan.counts[id] = 0;
        cooperative_groups::this_grid().sync();
    }
    __syncthreads();

#pragma unroll 1
    for (int64_t first = (int64_t)blockIdx.x * batch; first < plan.rows;
         first += gridDim.x * batch) {
        int32_t places[SO_SUM_BATCH];
        uint32_t keys[SO_SUM_BATCH];
        int64_t ids[SO_SUM_BATCH];
        so_stored<Number, V> rows[SO_SUM_BATCH];
#pragma unroll
        for (int at = 0; at < SO_SUM_BATCH; ++at) {
            const int64_t row = so_min(first + at * plan.teams + team, plan.rows - 1);
            const int64_t outer = row < entries.length ? 0 : row / entries.length;
            places[at] = (int32_t)(row - outer * entries.length);
            keys[at] = (uint32_t)(outer * entries.size);
            rows[at] = so_load<so_stored<Number, V>, SO_READ_ONCE>(
                so_address(plan.src, outer, places[at], active ? pack : 0));
        }
        so_get_many(ids, entries.group, places);
#pragma unroll
        for (int at = 0; at < SO_SUM_BATCH; ++at) {
            const bool good = so_within(ids[at], entries.size);
            if (!good)
                so_record(plan.recorder, so_judge_id(ids[at], places[at], entries.size));
            const bool present = active && first + at * plan.teams + team < plan.rows;
            uint32_t key = good && present ? keys[at] + (uint32_t)ids[at] : NO_KEY;
            term<T, V> sum = {.count = 1};
#pragma unroll
            for (int element = 0; element < V; ++element)
                sum.value.at[element] = (T)(alpha * Number::widen(rows[at].at[element]));
            if (plan.lanes < SO_WARP)
                merge_neighbours(key, sum, plan.lanes);
            if (key != NO_KEY && !hot.add(plan, key, team, lane, sum))
                add_to_output(plan, key, pack, sum);
        }
    }
    __syncthreads();
    if (active)
        hot.flush(plan, team, lane, pack);
    if (plan.one_launch && plan.out) {
        cooperative_groups::this_grid().sync();
        finish<Number>(plan, thread, threads);
    }
}

template <typename Number>
static __global__ void finish_sums(const __grid_constant__ sum_plan plan) {
    finish<Number>(plan, so_thread(), plan.elements);
}

/* ---- Launchers ---- */

/* Sets the teams and the cache, and returns the grid. */
template <typename Cache>
static dim3 choose_blocks(sum_plan *plan, int64_t keys, int processors) {
    plan->lanes = so_lanes(plan->packs, SO_SUM_THREADS);
    plan->teams = SO_SUM_THREADS / plan->lanes;
    const unsigned chunks = so_blocks(plan->packs, plan->lanes);
    const int64_t batches = so_ceil_div(plan->rows, plan->teams * SO_SUM_BATCH);
    const int64_t blocks = so_min(batches, so_ceil_div(processors * SO_SUM_BLOCKS_PER_SM, chunks));
    /* A slot is cleared and flushed whether or not it is used. */
    const int64_t slots = so_min(SO_SUM_CACHE_BYTES / Cache::slot_bytes(*plan),
                                 plan->rows / blocks / SO_SUM_ROWS_PER_SLOT);
    while (2 << plan->slot_bits <= slots)
        ++plan->slot_bits;
    while (2 << plan->copy_bits <= so_min(plan->teams, SO_SUM_COPIES) &&
           keys * (2 << plan->copy_bits) <= 1 << plan->slot_bits)
        ++plan->copy_bits;
    return dim3((unsigned)blocks, chunks);
}

template <typename Number, int V>
static scatterops_status launch_sums(so_call *call, const so_accumulate_job *job,
                                     const scatterops_array &sums, sum_plan plan) {
    typedef so_sum_type<Number> T;
    plan.sums = so_rows_of(sums, V);
    plan.src = so_rows_of(job->src, V);
    plan.packs = job->src.inner / V;
    int processors = 0;
    SO_TRY(so_ask_device(call, cudaDevAttrMultiProcessorCount, &processors));
    dim3 grid = choose_blocks<cache<T, V>>(&plan, sums.outer * sums.rows, processors);
    if (job->with_old)
        return so_launch(call, add_rows<Number, V>, grid, SO_SUM_THREADS, plan);

    const int64_t clearing = so_ceil_div(plan.elements, SO_SUM_THREADS * SO_SUM_CLEARS);
    if (grid.y == 1 && so_max(grid.x, clearing) <= processors) {
        grid.x = (unsigned)so_max(grid.x, clearing);
        plan.one_launch = true;
        void *parameters[] = {&plan};
        return so_cuda_status(call->label, cudaLaunchCooperativeKernel(
                                               (const void *)add_rows<Number, V>, grid,
                                               SO_SUM_THREADS, parameters, 0, so_stream(call)));
    }
    SO_TRY(so_clear(call, sums.data, plan.elements * sizeof(T)));
    SO_TRY(so_clear(call, plan.counts, sums.rows * sizeof *plan.counts));
    SO_TRY(so_launch(call, add_rows<Number, V>, grid, SO_SUM_THREADS, plan));
    return so_launch(call, finish_sums<Number>, plan.out ? so_blocks(plan.elements, SO_BLOCK) : 0,
                     SO_BLOCK, plan);
}

template <typename Number>
static scatterops_status accumulate(so_call *call, const so_accumulate_job *job) {
    typedef so_sum_type<Number> T;
    scatterops_array sums = job->out;
    const bool rounds = so_element_bytes(sums.dtype) < (int)sizeof(T);
    sum_plan plan = {.entries = job->entries,
                     .alpha = job->alpha,
                     .rows = job->src.outer * job->src.rows,
                     .recorder = so_recorder_of(call),
                     .elements = sums.outer * sums.rows * sums.inner,
                     .inner = sums.inner,
                     .out = rounds || job->mean ? sums.data : nullptr,
                     .widens = sums.dtype != job->src.dtype};
    if (rounds) {
        sums.dtype = SCATTEROPS_FLOAT32;
        sums.data = so_take(call, plan.elements * sizeof(T));
    }
    if (job->mean)
        plan.counts = (uint32_t *)so_take(call, sums.rows * sizeof *plan.counts);
    if (call->sizing)
        return SCATTEROPS_OK;
    constexpr int V = std::is_same_v<T, float> ? 4 : 1;
    const bool packs = so_packs(sums, V) && so_packs(job->src, V);
    return (packs ? launch_sums<Number, V> : launch_sums<Number, 1>)(call, job, sums, plan);
}

scatterops_status so_cuda_accumulate(so_call *call, const so_accumulate_job *job) {
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->src.dtype == SCATTEROPS_##NAME)                                                       \
        return accumulate<so_##name>(call, job);
    SO_NUMBERS(NUMBER)
#undef NUMBER
    __builtin_unreachable(); /* the API layer checked it */
}
