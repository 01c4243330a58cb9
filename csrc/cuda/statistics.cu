/* Softmax, logsumexp and std, as common/statistics.h describes. The tile kernel makes the
 * summaries, and leaves each group's terms in a table. The second pass reads that, in the caller's
 * order of entries. */
#include "cuda/reduce.cuh"

/* The formulas of common/statistics.h, selected by the summary's type. */
#define FORMULAS(S)                                                                                \
    template <>                                                                                    \
    struct formulas<S> {                                                                           \
        typedef so_summary_##S summary;                                                            \
        template <typename... All>                                                                 \
        static __device__ summary of(All... all) {                                                 \
            return so_summary_of_##S(all...);                                                      \
        }                                                                                          \
        template <typename... All>                                                                 \
        static __device__ summary merge(All... all) {                                              \
            return so_merge_##S(all...);                                                           \
        }                                                                                          \
        template <typename... All>                                                                 \
        static __device__ summary finalize(All... all) {                                           \
            return so_finalize_##S(all...);                                                        \
        }                                                                                          \
        template <typename... All>                                                                 \
        static __device__ S entry_result(All... all) {                                             \
            return so_entry_result_##S(all...);                                                    \
        }                                                                                          \
    };
template <typename S>
struct formulas;
FORMULAS(float)
FORMULAS(double)
#undef FORMULAS

/* A partial result of the tile kernel, with the interface of so_partial. Moments are float64, as
 * float32 would lose small deviations from a large mean. */
template <typename Number, so_summary_kind KIND, int V>
struct summarizing {
    typedef Number number;
    typedef std::conditional_t<KIND == SO_MOMENTS, double, typename Number::accumulator> S;
    typedef formulas<S> math;
    typedef so_pack<typename math::summary, V> value_pack;
    static constexpr int vector = V, widest = Number::vector < 4 ? Number::vector : 4;
    static constexpr bool selects = false, can_fill_empty = false,
                          needs_more_registers = KIND == SO_MOMENTS;
    static constexpr bool single_precision = sizeof(S) == sizeof(float);
    static constexpr bool with_grad = KIND == SO_PRODUCTS || KIND == SO_GRADIENTS;

    value_pack values;
    uint32_t count;

    struct row {
        so_stored<Number, V> x, grad;
    };
    struct shared {
        value_pack values[SO_BLOCK];
        __device__ so_slots slots() {
            return {values};
        }
    };

    /* Tells the compiler which formulas a statistic with this summary can have. */
    static __device__ __forceinline__ so_statistic narrowed(so_statistic statistic) {
        __builtin_assume(so_summary_for(statistic) == KIND);
        return statistic;
    }

    static __device__ __forceinline__ row read(const char *address, int64_t grad_offset) {
        typedef so_stored<Number, V> pack;
        return {so_load<pack>(address), with_grad ? so_load<pack>(address + grad_offset) : pack()};
    }

    static __device__ __forceinline__ summarizing of_row(row given) {
        summarizing part = {.count = 1};
#pragma unroll
        for (int at = 0; at < V; ++at)
            part.values.at[at] =
                math::of(KIND, Number::widen(given.x.at[at]), Number::widen(given.grad.at[at]));
        return part;
    }

    static __device__ __forceinline__ summarizing load(so_slots slots, int64_t slot,
                                                       uint32_t count) {
        return {((const value_pack *)slots.values)[slot], count};
    }

    __device__ __forceinline__ void store(so_slots slots, int64_t slot) const {
        ((value_pack *)slots.values)[slot] = values;
    }

    __device__ __forceinline__ void append(const summarizing &later) {
        const S later_fraction = KIND == SO_MOMENTS ? (S)later.count / (count + later.count) : 0;
#pragma unroll
        for (int at = 0; at < V; ++at) {
            const auto both = math::merge(KIND, values.at[at], later.values.at[at], (S)count,
                                          later_fraction, single_precision);
            values.at[at] = count ? both : later.values.at[at];
        }
        count += later.count;
    }
};

/* The Loader of summaries. In a backward pass, a gradient by entry lies `grad_offset` bytes from
 * the source. */
template <typename Partial>
struct summarized_rows : unprepared_loader {
    typedef Partial partial;
    typedef tile_index<false> index;
    static constexpr int blocks_per_sm = SO_TILE_BLOCKS_PER_SM - Partial::needs_more_registers;
    static constexpr bool can_use_slabs = false;

    so_rows src;
    int64_t grad_offset;

    template <typename Team>
    __device__ __forceinline__ void reduce(Team &team, const shared &) const {
        const char *column = so_address(src, team.self.outer, 0, team.self.pack);
        typename Partial::row given[SO_TILE_BATCH];
        const auto load = [&](int, row_batch rows) {
#pragma unroll
            for (int at = 0; at < SO_TILE_BATCH; ++at)
                given[at] = Partial::read(column + rows.at[at] * src.row_stride, grad_offset);
        };
        reduce_entry_by_entry(team, load,
                              [&](int, int at, uint32_t) { return Partial::of_row(given[at]); });
    }
};

/* The Writer of a group's result, or of its terms for the second pass. */
struct summary_writer : overwriting_writer {
    so_rows out, grad; /* `grad` is read where it has a row for each group */
    so_statistic statistic;

    template <typename Number, so_summary_kind KIND, int V>
    __device__ __forceinline__ void write(const thread_position &self, int64_t id,
                                          summarizing<Number, KIND, V> run) const {
        typedef decltype(run) Partial;
        const so_statistic known = Partial::narrowed(statistic);
        so_stored<Number, V> grads = {};
        if (!Partial::with_grad && known.backward)
            grads = so_load<so_stored<Number, V>>(so_address(grad, self.outer, id, self.pack));
        so_values<Number, V> results;
#pragma unroll
        for (int at = 0; at < V; ++at) {
            run.values.at[at] = Partial::math::finalize(known, run.values.at[at], run.count,
                                                        Number::widen(grads.at[at]));
            results.at[at] = run.values.at[at].first;
        }
        char *address = so_address(out, self.outer, id, self.pack);
        if (so_has_result_per_entry(known))
            *(typename Partial::value_pack *)address = run.values;
        else
            so_write_out<Number, V>(address, results, false);
    }
};

/* ---- The second pass ---- */

struct entry_plan {
    so_rows out, src, terms;
    so_entries entries;
    so_statistic statistic;
    int64_t grad_offset, packs, total;
};

template <typename Partial>
static __global__ void __launch_bounds__(SO_BLOCK)
    write_entry_results(const __grid_constant__ entry_plan plan) {
    typedef typename Partial::number Number;
    if (so_thread() >= plan.total)
        return;
    const int64_t row = (uint64_t)so_thread() / plan.packs, pack = so_thread() - row * plan.packs;
    const int64_t outer = row < plan.entries.length ? 0 : row / plan.entries.length;
    const int64_t entry = row - outer * plan.entries.length;
    const auto given = Partial::read(so_address(plan.src, outer, entry, pack), plan.grad_offset);
    const int64_t id = so_get(plan.entries.group, entry);
    const bool grouped = so_within(id, plan.entries.size);
    typename Partial::value_pack terms = {};
    if (grouped)
        terms = so_load<decltype(terms)>(so_address(plan.terms, outer, id, pack));
    so_values<Number, Partial::vector> results;
#pragma unroll
    for (int at = 0; at < Partial::vector; ++at)
        results.at[at] = grouped ? Partial::math::entry_result(
                                       Partial::narrowed(plan.statistic), terms.at[at],
                                       Number::widen(given.x.at[at]),
                                       Number::widen(given.grad.at[at]), Partial::single_precision)
                                 : so_ungrouped_value(plan.statistic);
    so_write_out<Number, Partial::vector>(so_address(plan.out, outer, entry, pack), results, false);
}

/* ---- Launchers ---- */

template <typename Partial>
static scatterops_status launch_passes(so_call *call, const so_statistic_job *job) {
    constexpr int V = Partial::vector;
    const scatterops_array &src = job->src;
    const int64_t grad_offset =
        Partial::with_grad ? (intptr_t)job->grad.data - (intptr_t)src.data : 0;
    const auto summarize_into = [&](const scatterops_array &out) {
        const so_reduce_job rows = {.src = src, .runs = job->runs};
        return launch_row_tiles(
            call, &rows, summarized_rows<Partial>{{}, so_rows_of(src, V), grad_offset},
            summary_writer{{}, so_rows_of(out, V), so_rows_of(job->grad, V), job->statistic});
    };
    if (!so_has_result_per_entry(job->statistic))
        return summarize_into(job->out);

    const int64_t size = job->runs.size, bytes = sizeof(typename Partial::math::summary);
    const scatterops_array terms = {so_take_workspace(call, src.outer * size * src.inner * bytes),
                                    Partial::single_precision ? SCATTEROPS_BYTES8
                                                              : SCATTEROPS_BYTES16,
                                    src.outer,
                                    size,
                                    src.inner,
                                    size * src.inner,
                                    src.inner,
                                    1};
    SO_TRY(summarize_into(terms));
    const entry_plan plan = {so_rows_of(job->out, V), so_rows_of(src, V),
                             so_rows_of(terms, V),    job->entries,
                             job->statistic,          grad_offset,
                             src.inner / V,           src.outer * src.rows * src.inner / V};
    return so_launch(call, write_entry_results<Partial>, so_blocks(plan.total, SO_BLOCK), SO_BLOCK,
                     plan);
}

template <typename Number, so_summary_kind KIND>
static scatterops_status launch_summary(so_call *call, const so_statistic_job *job) {
    constexpr int V = summarizing<Number, KIND, 1>::widest;
    return so_can_vectorize(job->out, V) && so_can_vectorize(job->src, V) &&
                   so_can_vectorize(job->grad, V)
               ? launch_passes<summarizing<Number, KIND, V>>(call, job)
               : launch_passes<summarizing<Number, KIND, 1>>(call, job);
}

template <typename Number>
static scatterops_status launch_statistic(so_call *call, const so_statistic_job *job) {
    static constexpr decltype(&so_cuda_statistic) by_kind[] = {
        launch_summary<Number, SO_EXPONENTIALS>, launch_summary<Number, SO_MOMENTS>,
        launch_summary<Number, SO_PRODUCTS>, launch_summary<Number, SO_GRADIENTS>};
    return by_kind[so_summary_for(job->statistic)](call, job);
}

scatterops_status so_cuda_statistic(so_call *call, const so_statistic_job *job) {
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->src.dtype == SCATTEROPS_##NAME)                                                       \
        return launch_statistic<so_##name>(call, job);
    SO_FLOATS(NUMBER)
#undef NUMBER
    __builtin_unreachable(); /* the API layer checked it */
}
