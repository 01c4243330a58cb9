/* Message passing: copying the edges, the tile kernel for weighted SpMM, and SDDMM. */
#include "cuda/reduce.cuh"

/* The Loader of an SpMM that needs to know its edges: for their weights, for the gradient of a
 * mean, or to name the winners of a min or max. */
template <typename Partial>
struct weighted_rows {
    typedef Partial partial;
    typedef tile_index<true> index;
    typedef typename Partial::number Number;
    typedef typename Number::accumulator A;
    static constexpr int V = Partial::vector;
    static constexpr int blocks_per_sm = SO_TILE_BLOCKS_PER_SM - Partial::needs_more_registers;
    static constexpr bool can_use_slabs = true;
    static constexpr bool can_divide = !Partial::selects && std::is_floating_point_v<A>;

    so_rows src, weights; /* the weights are optional */
    int64_t head_packs;
    so_group_sizes divisors; /* optional */

    weighted_rows(const so_reduce_job *job)
        : src(so_rows_of(job->src, V)), weights(so_rows_of(job->spmm.weights, 1)),
          head_packs(so_head_width(&job->spmm, &job->src) / V), divisors(job->spmm.divisors) {}

    struct shared {
        A reciprocals[can_divide ? SO_TILE_ENTRIES : 1];
    };

    __device__ __forceinline__ bool divides() const {
        return can_divide && so_has_sizes(divisors);
    }

    __device__ __forceinline__ void prepare(shared &prepared, const thread_position &,
                                            const index &tile, int count) const {
        if (divides())
            load_reciprocals(prepared.reciprocals, divisors, tile, count);
    }

    template <typename Team>
    __device__ __forceinline__ void reduce(Team &team, const shared &prepared) const {
        const char *column = so_address(src, 0, 0, team.self.pack);
        const char *head =
            weights.data ? so_address(weights, 0, 0, team.self.pack / head_packs) : nullptr;
        const uint32_t *edges = team.tile.edges;
        so_stored<Number, V> packs[SO_TILE_BATCH];
        A factors[SO_TILE_BATCH];
        const auto load = [&](int first, row_batch rows) {
#pragma unroll
            for (int at = 0; at < SO_TILE_BATCH; ++at) {
                packs[at] = so_load<so_stored<Number, V>>(column + rows.at[at] * src.row_stride);
                factors[at] = head ? so_load<A>(head + edges[first + at] * weights.row_stride) : 1;
            }
            if (divides()) {
#pragma unroll
                for (int at = 0; at < SO_TILE_BATCH; ++at)
                    factors[at] *= prepared.reciprocals[first + at];
            }
        };
        reduce_entry_by_entry(team, load, [&](int first, int at, uint32_t) {
            return Partial::of_entry(so_scale<Number, V>(packs[at], factors[at]),
                                     edges[first + at]);
        });
    }
};

struct sddmm_plan {
    so_rows out, at_dst, x;
    so_entries runs;
    const int32_t *neighbours;
    int64_t x_rows, heads, packs; /* `packs` is those of one head */
    so_group_sizes divisors;      /* optional, by target */
    int lane_bits;                /* log2 of the threads that share one dot product */
};

/* ---- Kernels ---- */

static __global__ void copy_edges(const __grid_constant__ so_copy_edges_job job,
                                  so_fault_recorder recorder) {
    if (so_thread() < job.ends[0].length)
        so_record_fault(recorder, so_copy_edge(&job, so_thread()));
}

/* Edges are visited in order of their targets, so that the target's row is usually in the cache. */
template <typename Number, int V, bool IN_BLOCKS>
static __global__ void __launch_bounds__(SO_BLOCK) sddmm(const __grid_constant__ sddmm_plan plan) {
    typedef so_stored<Number, V> pack;
    const int lanes = 1 << plan.lane_bits, lane = threadIdx.x & (lanes - 1);
    const uint64_t item = so_thread() >> plan.lane_bits;
    const int64_t place = item / plan.heads, head = item - place * plan.heads;
    const bool exists = place < plan.runs.length;
    const int32_t group = exists ? ((const int32_t *)plan.runs.group.data)[place] : -1;
    const int32_t row = exists ? plan.neighbours[place] : -1;
    const int32_t *order = (const int32_t *)plan.runs.entry.data;
    const int32_t edge = !exists ? -1 : order ? order[place] : (int32_t)place;
    const int64_t packs =
        so_within(group, plan.runs.size) && so_within(row, plan.x_rows) ? plan.packs : 0;
    const char *at_dst = so_address(plan.at_dst, 0, group, head * plan.packs);
    const char *x = so_address(plan.x, 0, row, head * plan.packs);
    typename Number::accumulator sum = 0;
    double earlier_blocks = 0;
#pragma unroll 1
    for (int64_t first = lane, turn = 1; first < packs; first += lanes * SO_SDDMM_BATCH, ++turn) {
        pack a[SO_SDDMM_BATCH] = {}, b[SO_SDDMM_BATCH] = {};
#pragma unroll
        for (int at = 0; at < SO_SDDMM_BATCH; ++at) {
            if (first + at * lanes < packs) {
                a[at] = so_load<pack>(at_dst + (first + at * lanes) * plan.at_dst.pack_stride);
                b[at] = so_load<pack>(x + (first + at * lanes) * plan.x.pack_stride);
            }
        }
#pragma unroll
        for (int at = 0; at < SO_SDDMM_BATCH * V; ++at)
            sum += Number::widen(a[at / V].at[at % V]) * Number::widen(b[at / V].at[at % V]);
        if (IN_BLOCKS && turn % (SO_DOT_BLOCK / (SO_SDDMM_BATCH * V)) == 0) {
            earlier_blocks += sum;
            sum = 0;
        }
    }
    if (IN_BLOCKS)
        sum += (decltype(sum))earlier_blocks;
    sum = so_sum_of_lanes(sum, lanes);
    if (so_has_sizes(plan.divisors) && packs > 0)
        sum = Number::mean(sum, so_mean_divisor(plan.divisors, group));
    if (lane == 0 && so_within(edge, plan.runs.length))
        *(decltype(sum) *)so_address(plan.out, 0, edge, head) = sum;
}

/* ---- Launchers ---- */

scatterops_status so_cuda_copy_edges(so_call *call, const so_copy_edges_job *job) {
    return so_launch(call, copy_edges, so_blocks(job->ends[0].length, SO_BLOCK), SO_BLOCK, *job,
                     so_fault_recorder_of(call));
}

scatterops_status so_cuda_spmm_by_edge(so_call *call, const so_reduce_job *job) {
#define REDUCER(REDUCE, unused, NAME, name)                                                        \
    if (job->src.dtype == SCATTEROPS_##NAME && job->reduce == SCATTEROPS_##REDUCE)                 \
        return launch_reduction<weighted_rows, so_##name, so_reducer_##REDUCE>(call, job);
#define NUMBER(NAME, name, ...)                                                                    \
    REDUCER(SUM, , NAME, name) SO_SELECTING_REDUCTIONS(REDUCER, NAME, name)
    SO_NUMBERS(NUMBER)
#undef NUMBER
#undef REDUCER
    __builtin_unreachable(); /* the API layer checked both */
}

template <typename Number, int V>
static scatterops_status launch_sddmm(so_call *call, const so_sddmm_job *job) {
    sddmm_plan plan = {so_rows_of(job->out, 1), so_rows_of(job->at_dst, V),
                       so_rows_of(job->x, V),   job->runs,
                       job->neighbours,         job->x.rows,
                       job->out.inner,          job->x.inner / job->out.inner / V};
    plan.divisors = job->divisors;
    while (2 << plan.lane_bits <= SO_WARP && SO_SDDMM_BATCH << plan.lane_bits < plan.packs)
        ++plan.lane_bits;
    /* Blocks take registers, which short rows need for more threads. */
    const bool is_long = plan.packs * V > SO_WARP * SO_DOT_BLOCK;
    return so_launch(call, is_long ? sddmm<Number, V, true> : sddmm<Number, V, false>,
                     so_blocks(job->runs.length * plan.heads << plan.lane_bits, SO_BLOCK), SO_BLOCK,
                     plan);
}

template <typename Number>
static scatterops_status launch_vectorized_sddmm(so_call *call, const so_sddmm_job *job) {
    constexpr int V = Number::vector;
    const bool packs = so_can_vectorize(job->at_dst, V) && so_can_vectorize(job->x, V) &&
                       job->x.inner / job->out.inner % V == 0;
    return (packs ? launch_sddmm<Number, V> : launch_sddmm<Number, 1>)(call, job);
}

scatterops_status so_cuda_sddmm(so_call *call, const so_sddmm_job *job) {
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->x.dtype == SCATTEROPS_##NAME)                                                         \
        return launch_vectorized_sddmm<so_##name>(call, job);
    SO_FLOATS(NUMBER)
#undef NUMBER
    __builtin_unreachable(); /* the API layer checked it */
}
