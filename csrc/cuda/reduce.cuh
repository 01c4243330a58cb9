/* What the tile kernel's reductions of plain rows share: their plan, and how they write. */
#ifndef SO_CUDA_REDUCE_CUH
#define SO_CUDA_REDUCE_CUH

#include "cuda/tiles.cuh"

/* The Writer for an so_reduce_job. `Out` is the number type of its source or, where float32 goes
 * into a half type, that type. */
template <typename Out>
struct reduction_writer {
    so_rows out, arg;
    bool mean, with_old, widens;

    reduction_writer(const so_reduce_job *job, int vector)
        : out(so_rows_of(job->out, vector)), arg(so_rows_of(job->arg, vector)), mean(job->mean),
          with_old(job->with_old), widens(so_widens(job->out.dtype, job->src.dtype)) {}

    __device__ bool reads_old() const {
        return with_old;
    }

    __device__ __forceinline__ void prefetch(const thread_position &self, int64_t id) const {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(so_address(out, self.outer, id, self.pack)));
    }

    template <typename Number, typename Reducer, int V>
    __device__ __forceinline__ void write(const thread_position &self, int64_t id,
                                          so_partial<Number, Reducer, V> run) const {
        typedef decltype(run) Partial;
        char *address = so_address(out, self.outer, id, self.pack);
        if (with_old) {
            Partial old = Partial::of_entry(so_read_out<Out, V>(address, widens), -1);
            old.append(run);
            run = old;
        }
        if (!Partial::selects && mean)
            run.divide_by_count();
        so_write_out<Out, V>(address, run.values, widens);
        if (Partial::selects && arg.data)
            so_store(so_address(arg, self.outer, id, self.pack), run.wide_args());
    }
};

/* For the gradient of a mean: 1 over the divisor of the row that each entry of a tile reads. The
 * whole block calls this. */
template <typename A, typename Tile>
static __device__ __forceinline__ void load_reciprocals(A *reciprocals, so_group_sizes divisors,
                                                        const Tile &tile, int count) {
    for (int at = threadIdx.x; at < count; at += SO_BLOCK)
        reciprocals[at] = 1 / (A)so_mean_divisor(divisors, tile.rows_to_read[at] & ~ENDS_RUN);
    __syncthreads();
}

/* The threads across a row of an SpMM's source, if it pays to read that in slabs, and otherwise 0.
 * A slab has at least `narrowest` bytes of a row, and more if those stay in the cache. */
static inline int slab_lanes(const scatterops_array &src, int64_t edges, int pack_bytes,
                             int narrowest) {
    const int64_t row_bytes = src.outer * so_row_bytes(&src);
    if (row_bytes % SO_SLAB_BYTES || row_bytes <= narrowest ||
        src.rows * row_bytes <= SO_CACHE_BYTES || !so_slabs_pay(src.rows, edges, narrowest))
        return 0;
    int bytes = narrowest;
    while (2 * bytes * src.rows <= SO_CACHE_BYTES && row_bytes % (2 * bytes) == 0)
        bytes *= 2;
    return (int)so_min(bytes / pack_bytes, SO_TILE_LANES);
}

/* Completes a plan with the columns of `src`, and runs it. `slab` is from slab_lanes, or 0. */
template <typename Loader, typename Writer>
static scatterops_status launch_tiles_across(so_call *call, tile_plan plan,
                                             const scatterops_array &src, int slab,
                                             const Loader &loader, const Writer &writer) {
    constexpr int V = Loader::partial::vector, widest = Loader::partial::widest;
    const int64_t elements = src.outer * src.inner;
    const int64_t aligned_columns = src.inner % widest ? elements : elements / widest;
    plan.packs = src.inner / V;
    plan.columns = elements / V;
    plan.lanes = slab ? slab : so_lanes(aligned_columns, SO_TILE_LANES);
    plan.in_slabs = slab && V == widest;
    return launch_tiles(call, plan, aligned_columns, loader, writer);
}

/* Reduces the runs of a job, of which only `src`, `runs`, `spmm` and `fills_empty` are read. */
template <typename Loader, typename Writer>
static scatterops_status launch_row_tiles(so_call *call, const so_reduce_job *job,
                                          const Loader &loader, const Writer &writer) {
    int32_t *neighbours = job->spmm.neighbours;
    const int slab =
        neighbours ? slab_lanes(job->src, job->runs.length, SO_VECTOR_BYTES, SO_SLAB_BYTES) : 0;
    const tile_plan plan = {.runs = job->runs,
                            .sources = neighbours ? so_ids_at(neighbours, false) : job->runs.entry,
                            .source_rows = job->src.rows,
                            .fills_empty = job->fills_empty};
    return launch_tiles_across(call, plan, job->src, slab, loader, writer);
}

/* Runs a job with a Loader that is made from it, in vectors if its arrays allow. */
template <template <typename> class Loader, typename Number, typename Reducer,
          typename Out = Number>
static scatterops_status launch_reduction(so_call *call, const so_reduce_job *job) {
    constexpr int V = Number::vector;
    if (so_can_vectorize(job->out, V) && so_can_vectorize(job->src, V) &&
        so_can_vectorize(job->arg, V) && so_head_width(&job->spmm, &job->src) % V == 0)
        return launch_row_tiles(call, job, Loader<so_partial<Number, Reducer, V>>(job),
                                reduction_writer<Out>(job, V));
    return launch_row_tiles(call, job, Loader<so_partial<Number, Reducer, 1>>(job),
                            reduction_writer<Out>(job, 1));
}

/* An SpMM with a weight, a divisor or an arg for each edge. */
scatterops_status so_cuda_spmm_by_edge(so_call *call, const so_reduce_job *job);

#endif
