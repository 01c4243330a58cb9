/* Min, max and assignment by a plain index, without a sort.
 *
 * Each entry has a "bid": an integer that is highest for the entry that must win. For a min or max
 * it packs (value, position), with the value in the high bits; for an assignment it is the
 * position. A table keeps each group's highest bid by an atomic maximum, whose result does not
 * depend on the order. The winners are then read from src. */
#include "common/divider.h"
#include "cuda/atomic.cuh"
#include "cuda/cooperative.cuh"
#include "cuda/index.cuh"
#include "cuda/repeats.cuh"

/* An outer x rows x columns array, whose items are numbered in that order. */
struct shape {
    uint32_t items;
    so_divider rows, columns;

    struct position {
        uint32_t outer, row, column;
    };
    __device__ __forceinline__ position position_of(uint32_t item) const {
        const so_division in_row = so_divide(item, columns),
                          in_outer = so_divide(in_row.quotient, rows);
        return {in_outer.quotient, in_outer.remainder, in_row.remainder};
    }
};

static shape shape_of(int64_t outer, int64_t rows, int64_t columns) {
    return {(uint32_t)(outer * rows * columns), so_divider_of(rows), so_divider_of(columns)};
}

struct select_plan {
    so_rows out, src, arg;
    so_ids ids;
    /* A min or max has a bid for each element of src, and a cell of the table for each of `out`. An
     * assignment has one for each entry and each group. */
    shape bids, results;
    void *table; /* 0 where no entry has bid */
    uint32_t cells;
    bool is_min, with_old, keeps_empty, widens;
    so_fault_recorder recorder;
};

/* ---- Policies: what an entry bids, and how a result is loaded and stored ---- */

template <typename Word>
struct assigning {
    typedef uint32_t bid;
    typedef Word loaded;
    /* Late entries go first, so that most others find a higher bid and need no atomic. */
    static constexpr bool backwards = true;

    static __device__ bid bid_of(const select_plan &, shape::position entry) {
        return entry.row + 1;
    }
    static __device__ uint32_t cell_of(uint32_t, shape::position result) {
        return result.row;
    }
    static __device__ int32_t entry_of(bid highest) {
        return (int32_t)highest - 1;
    }
    static __device__ void store(const select_plan &plan, shape::position at, Word value, int32_t) {
        so_store(so_address(plan.out, at.outer, at.row, at.column), value);
    }
};

/* Integers that sort as the values do, or in reverse for a min. The two zeros tie, and all NaNs tie
 * for the top. */

static __device__ __forceinline__ uint32_t order_of(float value, bool is_min) {
    const uint32_t bits = __float_as_uint((is_min ? -value : value) + 0.0f);
    return value != value ? UINT32_MAX : bits >> 31 ? ~bits : bits | 1U << 31;
}

static __device__ __forceinline__ uint32_t order_of(int64_t value, bool is_min) {
    return (uint32_t)(is_min ? ~value : value) ^ 1U << 31;
}

template <typename Number>
struct comparing {
    typedef unsigned long long bid;
    typedef typename Number::stored loaded;
    static constexpr bool backwards = false;

    static __device__ bid bid_of(const select_plan &plan, shape::position at) {
        const auto value = Number::widen(
            so_load<loaded, SO_READ_ONCE>(so_address(plan.src, at.outer, at.row, at.column)));
        return (bid)order_of(value, plan.is_min) << 32 | ~at.row;
    }
    static __device__ uint32_t cell_of(uint32_t result, shape::position) {
        return result;
    }
    static __device__ int32_t entry_of(bid highest) {
        return (int32_t) ~(uint32_t)highest;
    }
    static __device__ void store(const select_plan &plan, shape::position at, loaded value,
                                 int32_t entry) {
        char *to = so_address(plan.out, at.outer, at.row, at.column);
        so_values<Number, 1> result = {Number::widen(value)};
        if (plan.with_old) {
            const auto old = so_read_out<Number, 1>(to, plan.widens);
            if (order_of(old.at[0], plan.is_min) >= order_of(result.at[0], plan.is_min))
                result = old, entry = -1;
        }
        so_write_out<Number, 1>(to, result, plan.widens);
        if (plan.arg.data)
            *(int64_t *)so_address(plan.arg, at.outer, at.row, at.column) = entry;
    }
};

/* ---- Kernel ---- */

/* Calls `visit(first)` for each of a thread's batches of items. Item `at` of a batch is
 * `first + at * SO_COOPERATIVE_THREADS`, and may be past the end. */
template <typename Visit>
static __device__ __forceinline__ void each_batch(uint32_t items, Visit visit) {
    constexpr uint32_t IN_BLOCK = SO_COOPERATIVE_THREADS * SO_SELECT_BATCH;
#pragma unroll 1
    for (uint32_t first = blockIdx.x * IN_BLOCK; first < items; first += gridDim.x * IN_BLOCK)
        visit(first + threadIdx.x);
}

/* Sends a batch of bids to the table. Most lose to one that is there, which a load finds out faster
 * than an atomic. */
template <typename Bid, int N>
static __device__ __forceinline__ void raise_table(Bid *table, const uint32_t (&cells)[N],
                                                   const Bid (&bids)[N]) {
    Bid highest[N];
#pragma unroll
    for (int at = 0; at < N; ++at)
        highest[at] = cells[at] == SO_NO_KEY ? ~Bid() : __ldcg(table + cells[at]);
#pragma unroll
    for (int at = 0; at < N; ++at)
        if (bids[at] > highest[at])
            so_raise(table + cells[at], bids[at]);
}

template <typename Policy>
static __device__ __forceinline__ void place_bids(const select_plan &plan) {
    typedef typename Policy::bid Bid;
    constexpr int SLOTS = SO_COOPERATIVE_THREADS * SO_SELECT_BATCH;
    /* The block's cache of frequent cells. */
    __shared__ uint32_t owners[SLOTS];
    __shared__ Bid cached[SLOTS];
    for (int slot = threadIdx.x; slot < SLOTS; slot += SO_COOPERATIVE_THREADS)
        owners[slot] = SO_NO_KEY, cached[slot] = 0;
    __syncthreads();

    const uint32_t items = plan.bids.items, columns = plan.bids.columns.divisor;
    const uint32_t size = plan.results.rows.divisor;
    uint32_t cells[SO_SELECT_BATCH];
    Bid bids[SO_SELECT_BATCH];
    each_batch(items, [&](uint32_t first) {
        int32_t entries[SO_SELECT_BATCH];
        int64_t ids[SO_SELECT_BATCH];
#pragma unroll
        for (int at = 0; at < SO_SELECT_BATCH; ++at) {
            /* A thread past the end bids for the last item again, which changes nothing. */
            const uint32_t item = min(first + at * SO_COOPERATIVE_THREADS, items - 1);
            const auto from = plan.bids.position_of(Policy::backwards ? items - 1 - item : item);
            entries[at] = (int32_t)from.row;
            cells[at] = from.outer * size * columns + from.column;
            bids[at] = Policy::bid_of(plan, from);
        }
        so_get_many(ids, plan.ids, entries);
#pragma unroll
        for (int at = 0; at < SO_SELECT_BATCH; ++at) {
            const bool good = so_within(ids[at], size);
            if (!good)
                so_record_fault(plan.recorder, so_check_id(ids[at], entries[at], size));
            cells[at] = good ? cells[at] + (uint32_t)ids[at] * columns : SO_NO_KEY;
            if (columns < SO_WARP)
                so_merge_neighbours(cells[at], columns, [&](int step, bool takes) {
                    const Bid other = __shfl_down_sync(UINT32_MAX, bids[at], step);
                    bids[at] = takes && other > bids[at] ? other : bids[at];
                });
            const uint32_t slot = __umulhi(so_block_hash(cells[at]), SLOTS);
            if (cells[at] != SO_NO_KEY && so_claim_slot(&owners[slot], cells[at])) {
                if (bids[at] > *(volatile Bid *)&cached[slot])
                    atomicMax(&cached[slot], bids[at]);
                cells[at] = SO_NO_KEY;
            }
        }
        raise_table((Bid *)plan.table, cells, bids);
    });
    __syncthreads();
#pragma unroll
    for (int at = 0; at < SO_SELECT_BATCH; ++at) {
        cells[at] = owners[at * SO_COOPERATIVE_THREADS + threadIdx.x];
        bids[at] = cached[at * SO_COOPERATIVE_THREADS + threadIdx.x];
    }
    raise_table((Bid *)plan.table, cells, bids);
}

template <typename Policy>
static __device__ __forceinline__ void write_winners(const select_plan &plan) {
    typedef typename Policy::loaded Value;
    const shape &results = plan.results;
    each_batch(results.items, [&](uint32_t first) {
        shape::position places[SO_SELECT_BATCH];
        int32_t entries[SO_SELECT_BATCH];
        Value values[SO_SELECT_BATCH] = {};
#pragma unroll
        for (int at = 0; at < SO_SELECT_BATCH; ++at) {
            const uint32_t item = min(first + at * SO_COOPERATIVE_THREADS, results.items - 1);
            places[at] = results.position_of(item);
            entries[at] = Policy::entry_of(__ldcg((const typename Policy::bid *)plan.table +
                                                  Policy::cell_of(item, places[at])));
        }
#pragma unroll
        for (int at = 0; at < SO_SELECT_BATCH; ++at)
            if (entries[at] >= 0)
                values[at] = so_load<Value>(
                    so_address(plan.src, places[at].outer, entries[at], places[at].column));
#pragma unroll
        for (int at = 0; at < SO_SELECT_BATCH; ++at)
            if (first + at * SO_COOPERATIVE_THREADS < results.items &&
                (entries[at] >= 0 || !plan.keeps_empty))
                Policy::store(plan, places[at], values[at], entries[at]);
    });
}

enum { SELECT_STAGES = 3 };

template <typename Policy>
static __global__ void SO_LAUNCH_BOUNDS(SO_COOPERATIVE_THREADS, SO_SELECT_BLOCKS_PER_SM)
    select_winners(const __grid_constant__ select_plan plan, int stage) {
    so_run_stages(
        stage, [&] { so_clear_vectors(plan.table, plan.cells * sizeof(typename Policy::bid)); },
        [&] { place_bids<Policy>(plan); }, [&] { write_winners<Policy>(plan); });
}

/* ---- Launchers ---- */

/* `pack` is the number of elements that the policy loads and stores as one. */
template <typename Policy>
static scatterops_status launch_selection(so_call *call, const so_unsorted_reduce_job *job,
                                          int64_t pack) {
    const scatterops_array &out = job->out;
    const bool by_rows = job->reduce == SCATTEROPS_ASSIGN;
    const int64_t outer = by_rows ? 1 : out.outer, columns = by_rows ? 1 : out.inner;
    const int64_t cells = outer * out.rows * columns;
    const select_plan plan = {.out = so_rows_of(out, pack),
                              .src = so_rows_of(job->src, pack),
                              .arg = so_rows_of(job->arg, pack),
                              .ids = job->entries.group,
                              .bids = shape_of(outer, job->src.rows, columns),
                              .results = shape_of(out.outer, out.rows, out.inner / pack),
                              .table =
                                  so_take_workspace(call, cells * sizeof(typename Policy::bid)),
                              .cells = (uint32_t)cells,
                              .is_min = job->reduce == SCATTEROPS_MIN,
                              .with_old = job->with_old,
                              .keeps_empty = job->keeps_empty,
                              .widens = out.dtype != job->src.dtype,
                              .recorder = so_fault_recorder_of(call)};
    const int64_t items = so_max(plan.bids.items, plan.results.items);
    return so_launch_stages(call, select_winners<Policy>, SELECT_STAGES,
                            so_ceil_div(items, SO_SELECT_BATCH), plan);
}

scatterops_status so_cuda_select(so_call *call, const so_unsorted_reduce_job *job) {
    const int bytes = so_element_bytes(job->src.dtype);
#define WIDTH(width)                                                                               \
    if (job->reduce == SCATTEROPS_ASSIGN && width >= bytes &&                                      \
        so_can_vectorize(job->out, width / bytes) && so_can_vectorize(job->src, width / bytes))    \
        return launch_selection<assigning<so_word<width>::type>>(call, job, width / bytes);
    SO_WIDTHS(WIDTH)
#undef WIDTH
#define NUMBER(NAME, name, T, ...)                                                                 \
    if constexpr (sizeof(T) <= 4)                                                                  \
        if (job->src.dtype == SCATTEROPS_##NAME)                                                   \
            return launch_selection<comparing<so_##name>>(call, job, 1);
    SO_NUMBERS(NUMBER)
#undef NUMBER
    __builtin_unreachable(); /* a bid has no room for a wider type, which paths.c sorts */
}
