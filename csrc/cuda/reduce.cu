/* The tile kernel for each type and reducer. */
#include "cuda/reduce.cuh"

/* The Loader of rows that are all scaled by one factor. */
template <typename Partial>
struct scaled_rows : unprepared_loader {
    typedef Partial partial;
    typedef tile_index<false> index;
    typedef typename Partial::number Number;
    static constexpr int V = Partial::vector;
    static constexpr int blocks_per_sm = SO_TILE_BLOCKS_PER_SM - Partial::needs_more_registers;
    static constexpr bool can_use_slabs = true;

    so_rows src;
    scatterops_scalar alpha;

    scaled_rows(const so_reduce_job *job) : src(so_rows_of(job->src, V)), alpha(job->alpha) {}

    template <typename Team>
    __device__ __forceinline__ void reduce(Team &team, const shared &) const {
        const auto factor = Number::scalar(alpha);
        const char *column = so_address(src, team.self.outer, 0, team.self.pack);
        so_stored<Number, V> packs[SO_TILE_BATCH];
        const auto load = [&](int, row_batch rows) {
#pragma unroll
            for (int at = 0; at < SO_TILE_BATCH; ++at)
                packs[at] = so_load<so_stored<Number, V>>(column + rows.at[at] * src.row_stride);
        };
        reduce_entry_by_entry(team, load, [&](int, int at, uint32_t row) {
            return Partial::of_entry(so_scale<Number, V>(packs[at], factor), row);
        });
    }
};

template <typename Number, typename Out = Number>
static scatterops_status launch_reducer(so_call *call, const so_reduce_job *job) {
#define REDUCER(REDUCE, ...)                                                                       \
    if (job->reduce == SCATTEROPS_##REDUCE)                                                        \
        return launch_reduction<scaled_rows, Number, so_reducer_##REDUCE, Out>(call, job);
    SO_ARITHMETIC_REDUCTIONS(REDUCER, )
    SO_SELECTING_REDUCTIONS(REDUCER, )
#undef REDUCER
    __builtin_unreachable(); /* the API layer checked it */
}

scatterops_status so_cuda_reduce_runs(so_call *call, const so_reduce_job *job) {
    if (job->spmm.neighbours &&
        (job->spmm.weights.data || so_has_sizes(job->spmm.divisors) || job->arg.data))
        return so_cuda_spmm_by_edge(call, job);
    if (so_narrows(job->out.dtype, job->src.dtype))
        return job->out.dtype == SCATTEROPS_FLOAT16
                   ? launch_reducer<so_float32, so_float16>(call, job)
                   : launch_reducer<so_float32, so_bfloat16>(call, job);
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->src.dtype == SCATTEROPS_##NAME)                                                       \
        return launch_reducer<so_##name>(call, job);
    SO_NUMBERS(NUMBER)
#undef NUMBER
    __builtin_unreachable(); /* the API layer checked it */
}
