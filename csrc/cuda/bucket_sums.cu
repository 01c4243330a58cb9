/* Reproducible sums and means of narrow rows, by buckets. Each element of src is an entry, and its
 * key is the element of `out` that it goes to.
 *
 * Floats round differently in each order, but integers do not. So a block goes through its part
 * twice: it finds the largest term of each cell, and then adds the terms in 64-bit fixed point, in
 * units that follow from that term. Each cell thus keeps 47 bits, whatever the others hold. The
 * parts of a bucket are added in order, in float64. */
#include <cooperative_groups/reduce.h>

#include "cuda/bucket_parts.cuh"
#include "cuda/bucket_split.cuh"
#include "cuda/rows.cuh"

namespace cg = cooperative_groups;

/* ---- The split ---- */

template <typename Number>
struct terms {
    typedef so_any_order order;
    typedef float payload;
    static constexpr int blocks_per_sm = SO_SPLIT_BLOCKS_PER_SM;

    so_entries entries;
    so_rows src;
    so_divider width;
    scatterops_scalar alpha;
    so_fault_recorder recorder;

    __device__ __forceinline__ bool load_keys(uint32_t (&keys)[SO_SPLIT_ITEMS], uint32_t first,
                                              uint32_t length) const {
        if (width.divisor == 1) {
            so_load_ids(keys, entries, first, length, SO_NO_KEY, recorder,
                        [](uint32_t item) { return item; });
            return true;
        }
        so_load_ids(keys, entries, first, length, SO_NO_KEY, recorder,
                    [&](uint32_t item) { return so_divide(item, width).quotient; });
#pragma unroll
        for (int at = 0; at < SO_SPLIT_ITEMS; ++at)
            if (keys[at] != SO_NO_KEY)
                keys[at] =
                    keys[at] * width.divisor + so_divide(first + at * SO_WARP, width).remainder;
        return true;
    }

    __device__ __forceinline__ float payload_of(uint32_t item, uint32_t length) const {
        const so_division at = so_divide(min(item, length - 1), width);
        const char *address = so_address(src, 0, at.quotient, at.remainder);
        return Number::scalar(alpha) *
               Number::widen(so_load<typename Number::stored, SO_READ_ONCE>(address));
    }
};

/* ---- Fixed point ---- */

/* A "magnitude" sorts as a term's absolute value does. It is 0 for no term, and 1 for -0, as a sum
 * of those alone is -0. NaN counts as infinity. */
enum : uint32_t { MINUS_ZERO = 1, INFINITE = 0xff000002 };

static __device__ __forceinline__ uint32_t magnitude_of(float term) {
    const uint32_t bits = __float_as_uint(term);
    return min(2 * bits, INFINITE - 2) + (bits == 1U << 31 ? 1 : 2);
}

/* The biased exponent of the term, in which a subnormal counts as the smallest normal. */
static __device__ __forceinline__ uint32_t exponent_of(uint32_t magnitude) {
    return max((max(magnitude, 2U) - 2) >> 24, 1U);
}

/* A cell's unit is this many bits below the last place of its largest term. A term is therefore
 * under 2^47 units, and the fewer than 2^16 terms of a part add up to less than 2^63. */
enum { EXTRA_BITS = 23, MANTISSA_BITS = 23, EXPONENT_BIAS = 127 };
static_assert(SO_FIXED_POINT_PART_LENGTH + SO_TILE_SLOTS <= 1 << 16,
              "a part's sum must not overflow");

/* If the largest term is infinite, the lower half of the sum counts the terms that are +inf and the
 * upper half those that are -inf. NaN counts as both. */
static __device__ __forceinline__ uint64_t to_fixed(float term, uint32_t largest) {
    if (largest == INFINITE)
        return (uint64_t) !(term > -INFINITY) << 32 | !(term < INFINITY);
    const uint32_t bits = __float_as_uint(term) & INT32_MAX;
    const uint32_t exponent = max(bits >> MANTISSA_BITS, 1U);
    const uint64_t mantissa = bits - ((exponent - 1) << MANTISSA_BITS);
    const uint64_t units = mantissa << EXTRA_BITS >> min(exponent_of(largest) - exponent, 63U);
    return term < 0 ? -units : units;
}

static __device__ __forceinline__ double from_fixed(uint32_t low, uint32_t high, uint32_t largest) {
    if (largest == INFINITE)
        return low && high ? NAN : low ? INFINITY : -INFINITY;
    if (largest <= MINUS_ZERO)
        return -0.0; /* which changes nothing that it is added to */
    const int unit = (int)exponent_of(largest) - EXPONENT_BIAS - MANTISSA_BITS - EXTRA_BITS;
    return scalbn((double)(int64_t)((uint64_t)high << 32 | low), unit);
}

/* ---- Kernels ---- */

/* Of some terms of one key. Except in a mean, the count only tells whether there are any. */
struct total {
    double sum;
    uint32_t count;
};

struct sum_plan {
    so_buckets buckets;
    /* The totals of the parts of crowded buckets. */
    double *partial_sums;
    uint16_t *partial_counts;
    so_rows out;
    int32_t out_dtype;
    so_divider width;
    uint32_t keys;
    int32_t *counts; /* optional */
    bool mean, with_old;
};

#define FLOAT32_SUMS(X) X(FLOAT32, float32) X(FLOAT16, float16) X(BFLOAT16, bfloat16)

template <typename Number>
static __device__ __forceinline__ void write_element(const sum_plan &plan, char *address,
                                                     total all) {
    auto *to = (typename Number::stored *)address;
    if (plan.with_old && all.count)
        *to = Number::narrow((float)(Number::widen(*to) + all.sum));
    else if (!plan.with_old)
        *to = Number::narrow(all.count ? (float)(plan.mean ? all.sum / all.count : all.sum) : 0.0f);
}

static __device__ __forceinline__ void write_total(const sum_plan &plan, uint32_t key, total all) {
    if (key >= plan.keys)
        return;
    const so_division element = so_divide(key, plan.width);
    if (plan.counts && element.remainder == 0)
        plan.counts[element.quotient] = (int32_t)all.count;
    char *address = so_address(plan.out, 0, element.quotient, element.remainder);
#define WRITE(NAME, name)                                                                          \
    if (plan.out_dtype == SCATTEROPS_##NAME)                                                       \
        write_element<so_##name>(plan, address, all);
    FLOAT32_SUMS(WRITE)
#undef WRITE
}

/* Calls `visit(cell, term)` for each entry of the part, after a barrier. All lanes of a warp call
 * it together, and those without an entry have SO_NO_KEY. */
template <typename Visit>
static __device__ __forceinline__ void each_term(const so_buckets &buckets, const so_part &part,
                                                 Visit visit) {
    __syncthreads();
    so_each_batch_of(buckets, part, [&](const auto &slots) {
        uint32_t cells[SO_BUCKET_BATCH];
        float terms[SO_BUCKET_BATCH];
        so_load_by_slot(cells, buckets.cell_by_slot, slots, (uint32_t)SO_NO_KEY);
        so_load_by_slot(terms, (const float *)buckets.payload_by_slot, slots, 0.0f);
#pragma unroll
        for (int at = 0; at < SO_BUCKET_BATCH; ++at)
            visit(cells[at], terms[at]);
    });
}

static __device__ __forceinline__ auto whole_warp() {
    return cg::tiled_partition<SO_WARP>(cg::this_thread_block());
}

/* In two halves of 24 bits, as a warp adds 32-bit integers in one instruction. */
static __device__ __forceinline__ uint64_t warp_sum(uint64_t units) {
    const int32_t low = cg::reduce(whole_warp(), (int32_t)(units & 0xffffff), cg::plus<int32_t>());
    const int32_t high = cg::reduce(whole_warp(), (int32_t)(units >> 24), cg::plus<int32_t>());
    return ((uint64_t)(int64_t)high << 24) + low;
}

static __global__ void SO_LAUNCH_BOUNDS(SO_BUCKET_THREADS, SO_BUCKET_BLOCKS_PER_SM)
    sum_parts(const __grid_constant__ sum_plan plan) {
    const so_part part(plan.buckets, SO_CUT_BETWEEN_SEGMENTS);
    if (!part.exists)
        return;
    /* Shared memory has no 64-bit atomic addition, so a sum is kept as two halves. */
    const uint32_t cells = part.of.cells;
    uint32_t *largest = so_shared_memory<uint32_t>(), *lows = largest + cells;
    uint32_t *highs = lows + cells, *counts = highs + cells;
    for (uint32_t at = threadIdx.x; at < (3 + plan.mean) * cells; at += SO_BUCKET_THREADS)
        largest[at] = 0;
    each_term(plan.buckets, part, [&](uint32_t cell, float term) {
        if (plan.mean && cell != SO_NO_KEY)
            atomicAdd(&counts[cell], 1);
        uint32_t magnitude = magnitude_of(term);
        so_merge_frequent(cell, [&](bool takes_part) {
            const uint32_t most =
                cg::reduce(whole_warp(), takes_part ? magnitude : 0, cg::greater<uint32_t>());
            magnitude = takes_part ? most : magnitude;
        });
        if (cell != SO_NO_KEY)
            atomicMax(&largest[cell], magnitude);
    });
    each_term(plan.buckets, part, [&](uint32_t cell, float term) {
        uint64_t units = cell == SO_NO_KEY ? 0 : to_fixed(term, largest[cell]);
        so_merge_frequent(cell, [&](bool takes_part) {
            const uint64_t sum = warp_sum(takes_part ? units : 0);
            units = takes_part ? sum : units;
        });
        if (cell == SO_NO_KEY)
            return;
        const uint32_t low = (uint32_t)units, before = atomicAdd(&lows[cell], low);
        atomicAdd(&highs[cell], (uint32_t)(units >> 32) + (before + low < low));
    });
    __syncthreads();
    for (uint32_t cell = threadIdx.x; cell < cells; cell += SO_BUCKET_THREADS) {
        const total own = {from_fixed(lows[cell], highs[cell], largest[cell]),
                           plan.mean ? counts[cell] : largest[cell] != 0};
        if (part.of.count == 1) {
            write_total(plan, part.of.bucket * cells + cell, own);
        } else {
            plan.partial_sums[part.of.partial(part.index, cell)] = own.sum;
            plan.partial_counts[part.of.partial(part.index, cell)] = (uint16_t)own.count;
        }
    }
}

static __global__ void merge_part_sums(const __grid_constant__ sum_plan plan) {
    so_merge_parts(
        plan.buckets, total{-0.0, 0},
        [&](uint32_t at) {
            return total{plan.partial_sums[at], plan.partial_counts[at]};
        },
        [](total &all, total part, uint32_t) { all.sum += part.sum, all.count += part.count; },
        [&](total all, uint32_t key) { write_total(plan, key, all); });
}

/* ---- Launchers ---- */

scatterops_status so_cuda_sum_by_buckets(so_call *call, const so_unsorted_reduce_job *job) {
    const scatterops_array &out = job->out, &src = job->src;
    const int64_t keys = out.rows * out.inner;
    const int64_t cells =
        so_max(so_min(so_ceil_div(keys, SO_FIXED_POINT_BUCKETS), SO_FIXED_POINT_CELLS),
               so_min(keys, SO_FIXED_POINT_MIN_CELLS));
    const so_buckets buckets = so_take_buckets(call, src.rows * src.inner, keys, cells,
                                               SO_FIXED_POINT_PART_LENGTH, sizeof(float));
    const int64_t partials = buckets.partial_cells();
    const sum_plan plan = {
        .buckets = buckets,
        .partial_sums = (double *)so_take_workspace(call, partials * sizeof(double)),
        .partial_counts = (uint16_t *)so_take_workspace(call, partials * sizeof(uint16_t)),
        .out = so_rows_of(out, 1),
        .out_dtype = out.dtype,
        .width = so_divider_of(out.inner),
        .keys = (uint32_t)keys,
        .counts = job->counts,
        .mean = job->mean,
        .with_old = job->with_old};
#define SPLIT(NAME, name)                                                                          \
    if (src.dtype == SCATTEROPS_##NAME)                                                            \
        SO_TRY(so_split(call, buckets,                                                             \
                        terms<so_##name>{job->entries, so_rows_of(src, 1), plan.width, job->alpha, \
                                         so_fault_recorder_of(call)}));
    FLOAT32_SUMS(SPLIT)
#undef SPLIT
    const so_block block(SO_BUCKET_THREADS, (3 + job->mean) * cells * sizeof(uint32_t));
    SO_TRY(so_allow_shared(call, sum_parts, SO_BUCKET_SHARED_BYTES));
    SO_TRY(so_launch(call, sum_parts, buckets.blocks(), block, plan));
    return so_launch(call, merge_part_sums, so_merge_grid(buckets), SO_BLOCK, plan);
}
