/* Sums by atomics, in no fixed order.
 *
 * Atomics on one address queue up. So each block keeps a cache of sums in shared memory, and adds
 * it to the output when it ends. A slot belongs to the first id that asks for it, and a hot id
 * nearly always asks first. Neighbours with one id, as in a sorted index, are added in registers.
 */
#include "cuda/index.cuh"
#include "cuda/rows.cuh"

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
};

/* A key numbers a row of the output, across its outer dimension too. */
enum : uint32_t { NO_KEY = UINT32_MAX };

/* Integers are added in their own width, which wraps to the same result. */
template <typename Number>
using sum_type = std::conditional_t<
    std::is_floating_point_v<typename Number::accumulator>, typename Number::accumulator,
    std::conditional_t<sizeof(typename Number::stored) == 4, unsigned, unsigned long long>>;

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
        atomicAdd(plan.counts + key, sum.count);
#if __CUDA_ARCH__ >= 900
    if constexpr (V == 4) {
        const T *at = sum.value.at;
        atomicAdd((float4 *)to, make_float4(at[0], at[1], at[2], at[3]));
    } else
#endif
    {
#pragma unroll
        for (int at = 0; at < V; ++at)
            atomicAdd(to + at, sum.value.at[at]);
    }
}

/* Shared memory has no float addition: each atomicAdd is a loop of its own round a swap. */
template <typename T, int V>
static __device__ __forceinline__ void add_to_cache(so_pack<T, V> *to, so_pack<T, V> value) {
#if __CUDA_ARCH__ >= 900 && !defined(NO_WIDE_SWAP)
    if constexpr (V == 4) {
        so_pack<T, V> seen = *to, expected;
        do {
            expected = seen;
#pragma unroll
            for (int at = 0; at < V; ++at)
                seen.at[at] += value.at[at];
            seen = atomicCAS(to, expected, seen);
        } while (__float_as_uint(seen.at[0]) != __float_as_uint(expected.at[0]) ||
                 __float_as_uint(seen.at[1]) != __float_as_uint(expected.at[1]) ||
                 __float_as_uint(seen.at[2]) != __float_as_uint(expected.at[2]) ||
                 __float_as_uint(seen.at[3]) != __float_as_uint(expected.at[3]));
    } else
#endif
    {
#pragma unroll
        for (int at = 0; at < V; ++at)
            atomicAdd(&to->at[at], value.at[at]);
    }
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
    so_pack<T, V> *values; /* by slot and lane */
    uint32_t *keys, *counts;

    static int slot_bytes(const sum_plan &plan) {
        return plan.lanes * sizeof *values + sizeof *keys + (plan.counts ? sizeof *counts : 0);
    }

    __device__ cache(const sum_plan &plan, void *memory) {
        const int slots = 1 << plan.slot_bits;
        values = (so_pack<T, V> *)memory;
        keys = (uint32_t *)(values + slots * plan.lanes);
        counts = keys + slots;
        for (int at = threadIdx.x; at < slots * plan.lanes; at += SO_SUM_THREADS)
            values[at] = {};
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
        add_to_cache(&values[slot * plan.lanes + lane], sum.value);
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
                    sum.value.at[at] += values[slot * plan.lanes + lane].at[at];
            }
            if (key != NO_KEY)
                add_to_output(plan, key, pack, sum);
        }
    }
};

/* ---- Kernels ---- */

template <typename Number, int V>
static __global__ void __launch_bounds__(SO_SUM_THREADS, SO_SUM_BLOCKS_PER_SM)
    add_rows(const __grid_constant__ sum_plan plan) {
    typedef sum_type<Number> T;
    __shared__ uint4 memory[SO_SUM_CACHE_BYTES / sizeof(uint4)];
    cache<T, V> hot(plan, memory);
    const so_entries &entries = plan.entries;
    const int lane = threadIdx.x % plan.lanes, team = threadIdx.x / plan.lanes;
    const int64_t pack = (int64_t)blockIdx.y * plan.lanes + lane;
    const bool active = team < plan.teams && pack < plan.packs;
    const auto alpha = Number::scalar(plan.alpha);
    const int batch = plan.teams * SO_SUM_BATCH;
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
}

/* Divides and rounds dense sums into a dense output, which may be the sums themselves. */
template <typename Number>
static __global__ void finish_sums(scatterops_array out, const void *sums, const uint32_t *counts,
                                   bool widens) {
    const int64_t at = (int64_t)blockIdx.x * SO_BLOCK + threadIdx.x;
    if (at >= out.outer * out.rows * out.inner)
        return;
    so_values<Number, 1> sum = ((const so_values<Number, 1> *)sums)[at];
    if (counts)
        sum.at[0] = Number::mean(sum.at[0], max(counts[at / out.inner % out.rows], 1U));
    so_write_out<Number, 1>((char *)out.data + at * so_element_bytes(out.dtype), sum, widens);
}

/* ---- Launchers ---- */

template <typename Number, int V>
static scatterops_status launch_add(so_call *call, const so_accumulate_job *job,
                                    const scatterops_array &sums, uint32_t *counts) {
    sum_plan plan = {.sums = so_rows_of(sums, V),
                     .src = so_rows_of(job->src, V),
                     .entries = job->entries,
                     .counts = counts,
                     .alpha = job->alpha,
                     .rows = job->src.outer * job->src.rows,
                     .packs = job->src.inner / V,
                     .recorder = so_recorder_of(call)};
    plan.lanes = so_lanes(plan.packs, SO_SUM_THREADS);
    plan.teams = SO_SUM_THREADS / plan.lanes;

    int processors = 0;
    SO_TRY(so_cuda_status(call->label,
                          cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount,
                                                 call->context->device)));
    const unsigned chunks = so_blocks(plan.packs, plan.lanes);
    const int64_t blocks = so_min(so_ceil_div(plan.rows, plan.teams * SO_SUM_BATCH),
                                  so_ceil_div(processors * SO_SUM_BLOCKS_PER_SM, chunks));
    /* A slot is cleared and flushed whether or not it is used. */
    const int64_t slots = so_min(SO_SUM_CACHE_BYTES / cache<sum_type<Number>, V>::slot_bytes(plan),
                                 plan.rows / blocks / SO_SUM_ROWS_PER_SLOT);
    while (2 << plan.slot_bits <= slots)
        ++plan.slot_bits;
    while (2 << plan.copy_bits <= so_min(plan.teams, SO_SUM_COPIES) &&
           sums.outer * sums.rows * (2 << plan.copy_bits) <= 1 << plan.slot_bits)
        ++plan.copy_bits;
    return so_launch(call, add_rows<Number, V>, dim3((unsigned)blocks, chunks), SO_SUM_THREADS,
                     plan);
}

static scatterops_status clear(so_call *call, void *memory, int64_t bytes) {
    return call->sizing
               ? SCATTEROPS_OK
               : so_cuda_status(call->label, cudaMemsetAsync(memory, 0, bytes, so_stream(call)));
}

template <typename Number>
static scatterops_status accumulate(so_call *call, const so_accumulate_job *job) {
    typedef sum_type<Number> T;
    const scatterops_array &out = job->out;
    const int64_t elements = out.outer * out.rows * out.inner;
    const bool rounds = so_element_bytes(out.dtype) < (int)sizeof(T);
    scatterops_array sums = out;
    uint32_t *counts = nullptr;
    if (rounds) {
        sums.dtype = SCATTEROPS_FLOAT32;
        sums.data = so_take(call, elements * sizeof(T));
    }
    if (!job->with_old)
        SO_TRY(clear(call, sums.data, elements * sizeof(T)));
    if (job->mean) {
        counts = (uint32_t *)so_take(call, out.rows * sizeof *counts);
        SO_TRY(clear(call, counts, out.rows * sizeof *counts));
    }
    constexpr int V = std::is_same_v<T, float> ? 4 : 1;
    const bool packs = so_packs(sums, V) && so_packs(job->src, V);
    SO_TRY((packs ? launch_add<Number, V> : launch_add<Number, 1>)(call, job, sums, counts));
    if (!rounds && !job->mean)
        return SCATTEROPS_OK;
    return so_launch(call, finish_sums<Number>, so_blocks(elements, SO_BLOCK), SO_BLOCK, out,
                     (const void *)sums.data, (const uint32_t *)counts,
                     out.dtype != job->src.dtype);
}

scatterops_status so_cuda_accumulate(so_call *call, const so_accumulate_job *job) {
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->src.dtype == SCATTEROPS_##NAME)                                                       \
        return accumulate<so_##name>(call, job);
    SO_NUMBERS(NUMBER)
#undef NUMBER
    __builtin_unreachable(); /* the API layer checked it */
}
