/* Histograms of more bins than fit in shared memory. The samples are split into buckets of bins
 * that do fit. */
#include "cuda/bucket_parts.cuh"
#include "cuda/bucket_split.cuh"
#include "cuda/histogram.cuh"

/* ---- Sources of a split into buckets, whose keys are the bins ---- */

struct split_bins {
    typedef so_any_order order;
    typedef so_no_payload payload;
    static constexpr int blocks_per_sm = SO_BIN_SPLIT_BLOCKS_PER_SM;
    so_bin_plan plan;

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
            so_add_to_bin(plan, bins[0], SO_TILE_SLOTS);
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
    so_binning_float *prepared; /* computed once, as the split's blocks are short-lived */

    static __device__ __noinline__ uint32_t searched_bin(const so_binning_float &binning, float x) {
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
        const so_binning_float binning = *prepared;
        const so_spacing &spacing = binning.spacing;
        /* If an edge is rounded by well under half a bin, a sample's bin either starts or ends at
         * its nearest edge, which takes no search. */
        const double magnitude = fmax(fabs(spacing.low), fabs(spacing.high)) + FLT_MIN;
        if (!(magnitude < FLT_MAX && FLT_EPSILON * magnitude < 0.8 * spacing.step)) {
#pragma unroll
            for (int at = 0; at < SO_SPLIT_ITEMS; ++at)
                keys[at] = searched_bin(*prepared, xs[at]);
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

static __global__ void prepare_binning(const __grid_constant__ so_bin_plan plan,
                                       so_binning_float *binning) {
    *binning = so_binning_of_float(&plan.job.bins, so_spacing_of(&plan.job.bins, plan.found));
}

static __global__ void SO_LAUNCH_BOUNDS(SO_BUCKET_THREADS, SO_COUNT_BLOCKS_PER_SM)
    count_buckets(const __grid_constant__ so_buckets buckets,
                  const __grid_constant__ so_bin_plan plan) {
    const so_part part(buckets, SO_CUT_ANYWHERE);
    if (part.exists)
        so_count_part(buckets, part, [&](uint32_t cell, uint32_t count) {
            so_add_to_bin(plan, part.of.bucket * buckets.cells.divisor + cell, count);
        });
}

/* ---- Launchers ---- */

enum { MOST_BUCKET_BINS = SO_BUCKET_SHARED_BYTES / sizeof(uint32_t) };

/* For even float32 bins, and for ids. */
bool so_counts_by_buckets(const so_bin_job *job) {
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

scatterops_status so_count_by_buckets(so_call *call, const so_bin_plan &plan) {
    const int64_t bins = plan.job.bins.count;
    const int64_t cells = so_min(so_ceil_div(bins, SO_BIN_BUCKETS), MOST_BUCKET_BINS);
    const so_buckets buckets =
        so_take_buckets(call, plan.job.samples.rows, bins, cells, cells * SO_BIN_PART_SAMPLES, 0);
    if (plan.job.bins.edges) {
        auto *binning = (so_binning_float *)so_take_workspace(call, sizeof(so_binning_float));
        SO_TRY(so_launch(call, prepare_binning, 1, 1, plan, binning));
        SO_TRY(so_split(call, buckets, split_floats{{plan}, binning}));
    } else {
        SO_TRY(so_split(call, buckets, split_ids{{plan}}));
    }
    SO_TRY(so_allow_shared(call, count_buckets, SO_BUCKET_SHARED_BYTES));
    return so_launch(call, count_buckets, buckets.blocks(),
                     so_block(SO_BUCKET_THREADS, cells * sizeof(uint32_t)), buckets, plan);
}
