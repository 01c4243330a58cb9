/* Histograms. One block on each SM streams samples, counts them in shared memory, and adds its
 * counts to the result at the end. If the bins do not all fit there, it caches only the frequent
 * ones, or leaves many samples to bucket_histogram.cu. */
#include <cub/block/block_reduce.cuh>

#include "cuda/histogram.cuh"
#include "cuda/repeats.cuh"
#include "cuda/samples.cuh"

/* ---- From a sample to its bin, or -1 ---- */

#define EDGE_TYPE(E, ...)                                                                          \
    struct by_##E {                                                                                \
        typedef E edge;                                                                            \
        so_binning_##E binning;                                                                    \
        __device__ explicit by_##E(const so_bin_plan &plan)                                        \
            : binning(                                                                             \
                  so_binning_of_##E(&plan.job.bins, so_spacing_of(&plan.job.bins, plan.found))) {} \
        __device__ __forceinline__ int32_t bin(const so_bin_plan &, E x, int64_t) const {          \
            return so_is_inside_##E(&binning, x)                                                   \
                       ? so_search_bin_##E(&binning, x, so_candidate_bins_##E(&binning, x))        \
                       : -1;                                                                       \
        }                                                                                          \
    };
SO_EDGE_TYPES(EDGE_TYPE)
#undef EDGE_TYPE

struct by_id {
    __device__ explicit by_id(const so_bin_plan &) {}
    __device__ __forceinline__ int32_t bin(const so_bin_plan &plan, int64_t id,
                                           int64_t position) const {
        if (so_within(id, plan.job.bins.count))
            return (int32_t)id;
        so_record_fault(plan.recorder, so_check_id(id, position, plan.job.bins.count));
        return -1;
    }
};

/* ---- Counters in shared memory ---- */

extern __shared__ __align__(8) uint32_t counters[];

struct all_bins {
    static __device__ void start(const so_bin_plan &plan) {
        for (int bin = threadIdx.x; bin < plan.job.bins.count; bin += SO_BIN_THREADS)
            counters[bin] = 0;
    }
    static __device__ __forceinline__ void add(const so_bin_plan &, int32_t bin) {
        if (bin >= 0)
            atomicAdd(&counters[bin], 1);
    }
    static __device__ void finish(const so_bin_plan &plan) {
        for (int bin = threadIdx.x; bin < plan.job.bins.count; bin += SO_BIN_THREADS)
            so_add_to_bin(plan, bin, counters[bin]);
    }
};

/* A cache of frequent bins: first each slot's bin, and then each slot's count. */
struct hot_bins {
    static __device__ void start(const so_bin_plan &plan) {
        for (int at = threadIdx.x; at < 2 << plan.slot_bits; at += SO_BIN_THREADS)
            counters[at] = at >> plan.slot_bits ? 0 : SO_NO_KEY;
    }
    static __device__ __forceinline__ void add(const so_bin_plan &plan, int32_t bin) {
        const unsigned lanes = __activemask();
        int same;
        /* sorted samples would otherwise use up the slots */
        __match_all_sync(lanes, bin, &same);
        if (bin < 0 || (same && threadIdx.x % SO_WARP + 1 != __ffs(lanes)))
            return;
        const uint32_t count = same ? __popc(lanes) : 1;
        const uint32_t slot = so_block_hash(bin + 1u) >> (32 - plan.slot_bits);
        if (so_claim_slot(&counters[slot], bin))
            atomicAdd(&counters[(1 << plan.slot_bits) + slot], count);
        else
            so_add_to_bin(plan, bin, count);
    }
    static __device__ void finish(const so_bin_plan &plan) {
        for (int slot = threadIdx.x; slot < 1 << plan.slot_bits; slot += SO_BIN_THREADS)
            so_add_to_bin(plan, counters[slot], counters[(1 << plan.slot_bits) + slot]);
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
    find_extremes(const __grid_constant__ so_bin_plan plan) {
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

static __global__ void prepare_bins(const __grid_constant__ so_bin_plan plan) {
    const scatterops_bins &bins = plan.job.bins;
    if (plan.job.counts && so_thread() < bins.count)
        plan.job.counts[so_thread()] = 0;
    if (!bins.edges || so_thread() > bins.count)
        return;
    const so_spacing spacing = so_spacing_of(&bins, plan.found);
    so_record_fault(plan.recorder, so_write_or_check_edge(&bins, &spacing, so_thread()));
}

template <typename Sample, typename Counter, typename Finder>
static __device__ __forceinline__ void count_by(const so_bin_plan &plan, const Finder &finder) {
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
    count_samples(const __grid_constant__ so_bin_plan plan) {
    count_by<Sample, Counter>(plan, Finder(plan));
}

/* For even bins that are much wider than the rounding error. A sample's bin then either starts or
 * ends at its nearest edge, which takes no search. Samples outside the range, and NaN, go to a
 * spare counter at either end. */
template <typename Sample, typename Finder>
static __global__ void SO_LAUNCH_BOUNDS(SO_BIN_THREADS, 1)
    count_evenly(const __grid_constant__ so_bin_plan plan) {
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
        so_add_to_bin(plan, bin, counts[bin]);
}

template <typename Sample, typename Finder>
static __global__ void SO_LAUNCH_BOUNDS(SO_BIN_THREADS, 2)
    write_bins(const __grid_constant__ so_bin_plan plan) {
    const Finder finder(plan);
    so_each_sample<Sample, false>(plan.job.samples, [&](auto x, int64_t position) {
        plan.job.ids[position] = finder.bin(plan, x, position);
    });
}

/* ---- Launchers ---- */

typedef void (*bin_kernel)(so_bin_plan);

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
                                      so_bin_plan plan) {
    const int64_t length = plan.job.samples.rows, count = plan.job.bins.count;
    if (plan.job.ids)
        return so_launch(call, kernels.ids, 2 * blocks, SO_BIN_THREADS, plan);
    const int room = so_cuda_shared_bytes(call);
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

scatterops_status so_cuda_bin_samples(so_call *call, const so_bin_job *job) {
    const bool finds = job->bins.spacing == SCATTEROPS_FOUND_RANGE;
    const so_bin_plan plan = {
        .job = *job,
        .found = finds ? (so_extremes *)so_take_workspace(call, sizeof(so_extremes)) : nullptr,
        .recorder = so_fault_recorder_of(call)};
    if (call->sizing)
        return so_counts_by_buckets(job) ? so_count_by_buckets(call, plan) : SCATTEROPS_OK;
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
    if (so_counts_by_buckets(job))
        return so_count_by_buckets(call, plan);
    return blocks ? launch_count(call, kernels, blocks, plan) : SCATTEROPS_OK;
}
