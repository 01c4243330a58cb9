/* Histograms. One block on each SM streams samples, counts them in shared memory, and adds its
 * counts to the result at the end. If the bins do not all fit there, it caches only the frequent
 * ones; many samples are instead split into buckets of bins that do fit. */
#include <cub/block/block_reduce.cuh>

#include "cuda/atomic.cuh"
#include "cuda/bucket_parts.cuh"
#include "cuda/bucket_split.cuh"
#include "cuda/samples.cuh"

struct bin_plan {
    so_bin_job job;
    so_extremes *found;        /* null unless the range is to be found */
    so_binning_float *binning; /* for a split of floats, whose short-lived blocks share it */
    int slot_bits;             /* log2 of the slots in the cache of frequent bins */
    so_fault_recorder recorder;
};

/* ---- From a sample to its bin, or -1 ---- */

#define EDGE_TYPE(E, ...)                                                                          \
    struct by_##E {                                                                                \
        typedef E edge;                                                                            \
        so_binning_##E binning;                                                                    \
        __device__ explicit by_##E(const bin_plan &plan)                                           \
            : binning(                                                                             \
                  so_binning_of_##E(&plan.job.bins, so_spacing_of(&plan.job.bins, plan.found))) {} \
        __device__ __forceinline__ int32_t bin(const bin_plan &, E x, int64_t) const {             \
            return so_is_inside_##E(&binning, x)                                                   \
                       ? so_search_bin_##E(&binning, x, so_candidate_bins_##E(&binning, x))        \
                       : -1;                                                                       \
        }                                                                                          \
    };
SO_EDGE_TYPES(EDGE_TYPE)
#undef EDGE_TYPE

struct by_id {
    __device__ explicit by_id(const bin_plan &) {}
    __device__ __forceinline__ int32_t bin(const bin_plan &plan, int64_t id,
                                           int64_t position) const {
        if (so_within(id, plan.job.bins.count))
            return (int32_t)id;
        so_record_fault(plan.recorder, so_check_id(id, position, plan.job.bins.count));
        return -1;
    }
};

/* ---- Counters in shared memory ---- */

extern __shared__ __align__(8) uint32_t counters[];

static __device__ __forceinline__ void add_to_result(const bin_plan &plan, uint32_t bin,
                                                     uint32_t count) {
    if (count)
        so_add((unsigned long long *)plan.job.counts + bin, (unsigned long long)count);
}

struct all_bins {
    static __device__ void start(const bin_plan &plan) {
        for (int bin = threadIdx.x; bin < plan.job.bins.count; bin += SO_BIN_THREADS)
            counters[bin] = 0;
    }
    static __device__ __forceinline__ void add(const bin_plan &, int32_t bin) {
        if (bin >= 0)
            atomicAdd(&counters[bin], 1);
    }
    static __device__ void finish(const bin_plan &plan) {
        for (int bin = threadIdx.x; bin < plan.job.bins.count; bin += SO_BIN_THREADS)
            add_to_result(plan, bin, counters[bin]);
    }
};

/* A cache of frequent bins. Each slot has a key, which is its bin plus 1 or 0 while it is free, and
 * a count. A slot belongs to the first bin that asks for it. */
struct hot_bins {
    static __device__ void start(const bin_plan &plan) {
        for (int at = threadIdx.x; at < 2 << plan.slot_bits; at += SO_BIN_THREADS)
            counters[at] = 0;
    }
    static __device__ __forceinline__ void add(const bin_plan &plan, int32_t bin) {
        const unsigned lanes = __activemask();
        int same;
        /* sorted samples would otherwise use up the slots */
        __match_all_sync(lanes, bin, &same);
        if (bin < 0 || (same && threadIdx.x % SO_WARP + 1 != __ffs(lanes)))
            return;
        const uint32_t count = same ? __popc(lanes) : 1, key = bin + 1u;
        const uint32_t slot = so_block_hash(key) >> (32 - plan.slot_bits);
        uint32_t owner = *(volatile uint32_t *)&counters[slot];
        if (!owner)
            owner = atomicCAS(&counters[slot], 0, key);
        if (!owner || owner == key)
            atomicAdd(&counters[(1 << plan.slot_bits) + slot], count);
        else
            add_to_result(plan, bin, count);
    }
    static __device__ void finish(const bin_plan &plan) {
        for (int slot = threadIdx.x; slot < 1 << plan.slot_bits; slot += SO_BIN_THREADS)
            add_to_result(plan, counters[slot] - 1, counters[(1 << plan.slot_bits) + slot]);
    }
};

/* ---- Sources of a split into buckets, whose keys are the bins ---- */

struct split_bins {
    typedef so_any_order order;
    typedef so_no_payload payload;
    static constexpr int blocks_per_sm = SO_BIN_SPLIT_BLOCKS_PER_SM;
    bin_plan plan;

    /* Whether the tile must be split. If it is all in one bin, as padding is, this counts it. */
    __device__ __forceinline__ bool needs_split(const uint32_t (&bins)[SO_SPLIT_ITEMS]) const {
        __shared__ uint32_t first_bin;
        if (threadIdx.x == 0)
            first_bin = bins[0];
        uint32_t differences = 0;
#pragma unroll
        for (int at = 1; at < SO_SPLIT_ITEMS; ++at)
            differences |= bins[at] ^ bins[0];
        if (__syncthreads_or(differences) || __syncthreads_or(bins[0] != first_bin))
            return true;
        if (threadIdx.x == 0 && bins[0] != SO_NO_KEY)
            add_to_result(plan, bins[0], SO_TILE_SLOTS);
        return false;
    }
};

struct split_ids : split_bins {
    __device__ __forceinline__ bool load_keys(uint32_t (&keys)[SO_SPLIT_ITEMS], uint32_t first,
                                              uint32_t length) const {
        const scatterops_array &ids = plan.job.samples;
        const so_entries entries = {length, plan.job.bins.count, so_first_column(&ids)};
        so_load_ids(keys, entries, first, length, SO_NO_KEY, plan.recorder,
                    [](uint32_t item) { return item; });
        return needs_split(keys);
    }
};

struct split_floats : split_bins {
    static __device__ __noinline__ uint32_t searched_bin(const bin_plan &plan, float x) {
        const so_binning_float &binning = *plan.binning;
        return so_is_inside_float(&binning, x)
                   ? so_search_bin_float(&binning, x, so_candidate_bins_float(&binning, x))
                   : SO_NO_KEY;
    }

    __device__ __forceinline__ bool load_keys(uint32_t (&keys)[SO_SPLIT_ITEMS], uint32_t first,
                                              uint32_t length) const {
        const scatterops_array &samples = plan.job.samples;
        float xs[SO_SPLIT_ITEMS];
#pragma unroll
        for (int at = 0; at < SO_SPLIT_ITEMS; ++at) {
            const uint32_t sample = first + at * SO_WARP;
            xs[at] = sample < length
                         ? __ldcs((const float *)samples.data + sample * samples.row_stride)
                         : NAN;
        }
        const so_binning_float binning = *plan.binning;
        const so_spacing &spacing = binning.spacing;
        /* If an edge is rounded by well under half a bin, a sample's bin either starts or ends at
         * its nearest edge, which takes no search. */
        const double magnitude = fmax(fabs(spacing.low), fabs(spacing.high)) + FLT_MIN;
        if (!(magnitude < FLT_MAX && FLT_EPSILON * magnitude < 0.8 * spacing.step)) {
#pragma unroll
            for (int at = 0; at < SO_SPLIT_ITEMS; ++at)
                keys[at] = searched_bin(plan, xs[at]);
            return needs_split(keys);
        }
        constexpr double ROUNDER = 0x1.8p52; /* adding this leaves an integer in the low bits */
        const double scale = 1 / spacing.step;
#pragma unroll
        for (int at = 0; at < SO_SPLIT_ITEMS; ++at) {
            const int32_t nearest = __double2loint(fma(xs[at] - spacing.low, scale, ROUNDER));
            const int32_t bin = nearest - (xs[at] < (float)so_even_edge(&spacing, nearest));
            keys[at] =
                so_is_inside_float(&binning, xs[at]) ? min(bin, binning.count - 1) : SO_NO_KEY;
        }
        return needs_split(keys);
    }
};

/* ---- Kernels ---- */

struct merge_extremes {
    __device__ so_extremes operator()(so_extremes a, so_extremes b) const {
        return {max(a.low, b.low), max(a.high, b.high)};
    }
};

template <typename Sample>
static __global__ void SO_LAUNCH_BOUNDS(SO_BIN_THREADS, 1)
    find_extremes(const __grid_constant__ bin_plan plan) {
    typedef std::conditional_t<std::is_same_v<typename Sample::value, float>, float, double> E;
    typedef cub::BlockReduce<so_extremes, SO_BIN_THREADS> reducer;
    __shared__ reducer::TempStorage storage;
    E low = INFINITY, high = -INFINITY;
    so_each_sample<Sample>(plan.job.samples, [&](E x, int64_t) {
        low = isfinite(x) ? min(low, x) : low;
        high = isfinite(x) ? max(high, x) : high;
    });
    const so_extremes all = reducer(storage).Reduce(so_extremes_of(low, high), merge_extremes());
    if (threadIdx.x == 0) {
        atomicMax((unsigned long long *)&plan.found->low, all.low);
        atomicMax((unsigned long long *)&plan.found->high, all.high);
    }
}

static __global__ void prepare_bins(const __grid_constant__ bin_plan plan) {
    const scatterops_bins &bins = plan.job.bins;
    if (plan.job.counts && so_thread() < bins.count)
        plan.job.counts[so_thread()] = 0;
    if (!bins.edges || so_thread() > bins.count)
        return;
    const so_spacing spacing = so_spacing_of(&bins, plan.found);
    so_record_fault(plan.recorder, so_write_or_check_edge(&bins, &spacing, so_thread()));
}

static __global__ void prepare_binning(const __grid_constant__ bin_plan plan) {
    *plan.binning = by_float(plan).binning;
}

static __global__ void SO_LAUNCH_BOUNDS(SO_BUCKET_THREADS, SO_COUNT_BLOCKS_PER_SM)
    count_buckets(const __grid_constant__ so_buckets buckets,
                  const __grid_constant__ bin_plan plan) {
    const so_part part(buckets, SO_CUT_ANYWHERE);
    if (part.exists)
        so_count_part(buckets, part, [&](uint32_t cell, uint32_t count) {
            add_to_result(plan, part.of.bucket * buckets.cells.divisor + cell, count);
        });
}

template <typename Sample, typename Counter, typename Finder>
static __device__ __forceinline__ void count_by(const bin_plan &plan, const Finder &finder) {
    Counter::start(plan);
    __syncthreads();
    so_each_sample<Sample>(plan.job.samples, [&](auto x, int64_t position) {
        Counter::add(plan, finder.bin(plan, x, position));
    });
    __syncthreads();
    Counter::finish(plan);
}

template <typename Sample, typename Finder, typename Counter>
static __global__ void SO_LAUNCH_BOUNDS(SO_BIN_THREADS, 1)
    count_samples(const __grid_constant__ bin_plan plan) {
    count_by<Sample, Counter>(plan, Finder(plan));
}

/* For even bins that are much wider than the rounding error. A sample's bin then either starts or
 * ends at its nearest edge, which takes no search. Samples outside the range, and NaN, go to a
 * spare counter at either end. */
template <typename Sample, typename Finder>
static __global__ void SO_LAUNCH_BOUNDS(SO_BIN_THREADS, 1)
    count_evenly(const __grid_constant__ bin_plan plan) {
    typedef typename Finder::edge E;
    const Finder finder(plan);
    const auto &binning = finder.binning;
    const int count = binning.count;
    const float margin = (float)binning.margin + 2 * FLT_EPSILON * count;
    const E end = binning.closed ? nextafter(binning.last, (E)INFINITY) : binning.last;
    if (!(margin < 0.49f && isfinite(end)))
        return count_by<Sample, all_bins>(plan, finder);

    E *edges = (E *)counters;
    uint32_t *counts = (uint32_t *)(edges + count + 1) + 1; /* from -1 to `count` */
    for (int at = threadIdx.x; at <= count; at += SO_BIN_THREADS) {
        edges[at] = at < count ? binning.edges[at] : end;
        counts[at] = 0;
    }
    __syncthreads();
    constexpr float ROUNDER = 1 << 23; /* adding this leaves the nearest integer in the low bits */
    const E share = 1 / (binning.last - binning.first);
    const float bins = count;
    so_each_sample<Sample>(plan.job.samples, [&](E x, int64_t) {
        const float fraction = __saturatef((float)((x - binning.first) * share));
        const float rounded = __fmaf_rn(fraction, bins, ROUNDER);
        const float beyond = __fmaf_rn(fraction, bins, ROUNDER - rounded);
        const int nearest = __float_as_int(rounded) - __float_as_int(ROUNDER);
        const bool below = fabsf(beyond) > margin ? beyond < 0 : !(x >= edges[nearest]);
        atomicAdd(&counts[nearest - below], 1);
    });
    __syncthreads();
    for (int bin = threadIdx.x; bin < count; bin += SO_BIN_THREADS)
        add_to_result(plan, bin, counts[bin]);
}

template <typename Sample, typename Finder>
static __global__ void SO_LAUNCH_BOUNDS(SO_BIN_THREADS, 2)
    write_bins(const __grid_constant__ bin_plan plan) {
    const Finder finder(plan);
    so_each_sample<Sample, false>(plan.job.samples, [&](auto x, int64_t position) {
        plan.job.ids[position] = finder.bin(plan, x, position);
    });
}

/* ---- Launchers ---- */

typedef void (*bin_kernel)(bin_plan);

struct bin_kernels {
    bin_kernel extremes, all, hot, ids, even;
};

template <typename Sample, typename Finder>
static bin_kernels kernels_with() {
    bin_kernels kernels = {find_extremes<Sample>, count_samples<Sample, Finder, all_bins>,
                           count_samples<Sample, Finder, hot_bins>};
    if constexpr (!std::is_same_v<Finder, by_id>)
        kernels.ids = write_bins<Sample, Finder>;
    if constexpr (std::is_same_v<Finder, by_float> || std::is_same_v<Finder, by_double>)
        kernels.even = count_evenly<Sample, Finder>;
    return kernels;
}

template <typename Sample>
static bin_kernels kernels_for(const scatterops_bins &bins) {
    if constexpr (std::is_same_v<typename Sample::value, int64_t>)
        if (!bins.edges)
            return kernels_with<Sample, by_id>();
    if constexpr (std::is_same_v<typename Sample::stored, int64_t>)
        if (bins.dtype == SCATTEROPS_INT64)
            return kernels_with<Sample, by_int64_t>();
    if constexpr (std::is_same_v<typename Sample::value, float>)
        if (bins.dtype == SCATTEROPS_FLOAT32)
            return kernels_with<Sample, by_float>();
    return kernels_with<Sample, by_double>();
}

static scatterops_status launch_count(so_call *call, const bin_kernels &kernels, unsigned blocks,
                                      bin_plan plan) {
    const int64_t length = plan.job.samples.rows, count = plan.job.bins.count;
    if (plan.job.ids)
        return so_launch(call, kernels.ids, 2 * blocks, SO_BIN_THREADS, plan);
    const int room = call->shared_bytes;
    const int64_t words = room / sizeof(uint32_t);
    const bool all = count <= words && count <= so_max(SO_BIN_FEW, length / SO_BIN_SAMPLES);
    const int64_t even_bytes =
        (count + 2) * (sizeof(uint32_t) + so_element_bytes(plan.job.bins.dtype));
    const bool even = all && plan.job.bins.spacing != SCATTEROPS_GIVEN_EDGES && even_bytes <= room;
    plan.slot_bits = 1;
    while (4 << plan.slot_bits <= so_min(words, length / blocks))
        ++plan.slot_bits;
    const bin_kernel kernel = even ? kernels.even : all ? kernels.all : kernels.hot;
    const size_t bytes = even ? even_bytes : (all ? count : 2 << plan.slot_bits) * sizeof(uint32_t);
    SO_TRY(so_allow_shared(call, kernel, room));
    return so_launch(call, kernel, blocks, so_block(SO_BIN_THREADS, bytes), plan);
}

enum { MOST_BUCKET_BINS = SO_BUCKET_SHARED_BYTES / sizeof(uint32_t) };

/* For even float32 bins, and for ids. */
static bool counts_by_buckets(const so_bin_job *job) {
    const scatterops_bins &bins = job->bins;
    const int32_t dtype = job->samples.dtype;
    const int64_t length = job->samples.rows;
    const bool has_source = bins.edges ? dtype == SCATTEROPS_FLOAT32 && bins.dtype == dtype &&
                                             bins.spacing != SCATTEROPS_GIVEN_EDGES
                                       : dtype == SCATTEROPS_INT32 || dtype == SCATTEROPS_INT64;
    return has_source && job->counts && bins.count > SO_BIN_SHARED_BINS &&
           bins.count <= (int64_t)SO_MAX_BUCKETS * MOST_BUCKET_BINS && length <= INT32_MAX &&
           length >= so_max(SO_BIN_BUCKET_LENGTH, bins.count * SO_BIN_BUCKET_SAMPLES);
}

static scatterops_status split_and_count(so_call *call, bin_plan plan) {
    const int64_t bins = plan.job.bins.count;
    const int64_t cells = so_min(so_ceil_div(bins, SO_BIN_BUCKETS), MOST_BUCKET_BINS);
    const so_buckets buckets =
        so_take_buckets(call, plan.job.samples.rows, bins, cells, cells * SO_BIN_PART_SAMPLES, 0);
    if (plan.job.bins.edges) {
        plan.binning = (so_binning_float *)so_take_workspace(call, sizeof *plan.binning);
        SO_TRY(so_launch(call, prepare_binning, 1, 1, plan));
        SO_TRY(so_split(call, buckets, split_floats{{plan}}));
    } else {
        SO_TRY(so_split(call, buckets, split_ids{{plan}}));
    }
    SO_TRY(so_allow_shared(call, count_buckets, SO_BUCKET_SHARED_BYTES));
    return so_launch(call, count_buckets, buckets.blocks(),
                     so_block(SO_BUCKET_THREADS, cells * sizeof(uint32_t)), buckets, plan);
}

scatterops_status so_cuda_bin_samples(so_call *call, const so_bin_job *job) {
    const bool finds = job->bins.spacing == SCATTEROPS_FOUND_RANGE;
    const bin_plan plan = {
        .job = *job,
        .found = finds ? (so_extremes *)so_take_workspace(call, sizeof(so_extremes)) : nullptr,
        .recorder = so_fault_recorder_of(call)};
    if (call->sizing)
        return counts_by_buckets(job) ? split_and_count(call, plan) : SCATTEROPS_OK;
    bin_kernels kernels = {};
#define SAMPLE(NAME, name, ...)                                                                    \
    if (job->samples.dtype == SCATTEROPS_##NAME)                                                   \
        kernels = kernels_for<so_sample_##name>(job->bins);
    SO_SAMPLES(SAMPLE)
#undef SAMPLE
    int sm_count = 0;
    SO_TRY(so_device_attribute(call, cudaDevAttrMultiProcessorCount, &sm_count));
    /* A block's counters have 32 bits. */
    const int64_t length = job->samples.rows;
    const unsigned blocks =
        (unsigned)so_max(so_min(sm_count, so_ceil_div(length, SO_BIN_THREADS * SO_BIN_BATCH)),
                         so_ceil_div(length, INT32_MAX));
    if (finds) {
        SO_TRY(so_clear(call, plan.found, sizeof *plan.found));
        SO_TRY(so_launch(call, kernels.extremes, blocks, SO_BIN_THREADS, plan));
    }
    SO_TRY(so_launch(call, prepare_bins, so_blocks(job->bins.count + 1, SO_BLOCK), SO_BLOCK, plan));
    if (counts_by_buckets(job))
        return split_and_count(call, plan);
    return blocks ? launch_count(call, kernels, blocks, plan) : SCATTEROPS_OK;
}
