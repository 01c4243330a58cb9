/* Embedding bags, as policies of the tile kernel. A skipped entry stays in its run, as the tile
 * kernel needs runs without gaps. So the partial results here know which entries were skipped. */
#include "cuda/reduce.cuh"

/* ---- Partial results ---- */

/* A sum, and the number of its entries that were not skipped. */
template <typename Number, int V>
struct bag_sum {
    typedef Number number;
    static constexpr int vector = V, widest = Number::vector;
    static constexpr bool selects = false, can_fill_empty = true, needs_more_registers = false;

    struct value_pack {
        so_values<Number, V> sums;
        uint32_t kept;
    } values;
    uint32_t count; /* of all entries; if it is 0, the values are undefined */

    struct shared {
        value_pack values[SO_BLOCK];
        __device__ so_slots slots() {
            return {values};
        }
    };

    /* `entry` is -1 if it is skipped, and then its terms are 0. */
    static __device__ __forceinline__ bag_sum of_entry(so_values<Number, V> terms, int32_t entry) {
        return {{terms, entry >= 0}, 1};
    }
    static __device__ __forceinline__ bag_sum of_empty_group() {
        return of_entry({}, -1);
    }
    static __device__ __forceinline__ bag_sum load(so_slots slots, int64_t slot, uint32_t count) {
        return {((const value_pack *)slots.values)[slot], count};
    }
    __device__ __forceinline__ void store(so_slots slots, int64_t slot) const {
        ((value_pack *)slots.values)[slot] = values;
    }
    __device__ __forceinline__ void append(const bag_sum &later) {
#pragma unroll
        for (int at = 0; at < V; ++at)
            so_reducer_SUM::merge(values.sums.at[at], later.values.sums.at[at], count == 0);
        so_reducer_SUM::merge(values.kept, later.values.kept, count == 0);
        count += later.count;
    }
};

/* A max in which a skipped entry, whose arg is -1, loses to any other. */
template <typename Number, int V>
struct bag_max : so_partial<Number, so_reducer_MAX, V> {
    typedef so_partial<Number, so_reducer_MAX, V> plain;

    bag_max() = default;
    __device__ bag_max(const plain &partial) : plain(partial) {}

    __device__ __forceinline__ void append(const plain &later) {
        const uint32_t total = this->count + later.count;
        if (this->count == 0 || this->args.at[0] < 0)
            *this = later;
        else if (later.args.at[0] >= 0)
            plain::append(later);
        this->count = total;
    }
};

/* ---- Policies ---- */

/* The Loader. With WINNERS, an element counts only for the entry that won it. */
template <typename Partial, bool WINNERS>
struct bag_rows {
    typedef Partial partial;
    typedef tile_index<false> index; /* whose `rows_to_read` are entries, and not yet rows */
    typedef typename Partial::number Number;
    typedef typename Number::accumulator A;
    static constexpr int V = Partial::vector;
    static constexpr int blocks_per_sm =
        SO_TILE_BLOCKS_PER_SM - (Partial::needs_more_registers || WINNERS);
    static constexpr bool can_use_slabs = true;

    so_rows src, weights, winners;
    so_ids sources;
    int64_t source_rows;
    so_group_sizes divisors;
    so_fault_recorder recorder;

    /* For each entry of the tile: its row of src, or -1, and what that is multiplied by. */
    struct shared {
        alignas(SO_VECTOR_BYTES) int32_t rows[SO_TILE_ENTRIES];
        alignas(SO_VECTOR_BYTES) A factors[SO_TILE_ENTRIES];
    };

    __device__ __forceinline__ void prepare(shared &prepared, const thread_position &,
                                            const index &tile, int count) const {
        constexpr int N = SO_TILE_ENTRIES / SO_BLOCK;
        int32_t entries[N];
        int64_t rows[N];
#pragma unroll
        for (int turn = 0; turn < N; ++turn)
            entries[turn] =
                tile.rows_to_read[min(turn * SO_BLOCK + (int)threadIdx.x, count - 1)] & ~ENDS_RUN;
        so_get_many(rows, sources, entries);
#pragma unroll
        for (int turn = 0; turn < N; ++turn) {
            const int at = turn * SO_BLOCK + threadIdx.x;
            if (at >= count)
                break;
            const int64_t given = tile.id(at) < 0 ? -1 : rows[turn];
            so_record_fault(recorder, so_check_bag_id(given, entries[turn], source_rows));
            const int64_t row = so_safe_group(given, source_rows);
            A factor = row >= 0;
            if (row >= 0 && weights.data)
                factor = so_load<A>(so_address(weights, 0, entries[turn], 0));
            if (row >= 0 && so_has_sizes(divisors))
                factor = Number::mean(factor, so_mean_divisor(divisors, row));
            prepared.rows[at] = (int32_t)row;
            prepared.factors[at] = factor;
        }
        __syncthreads();
    }

    template <typename Team>
    __device__ __forceinline__ void reduce(Team &team, const shared &prepared) const {
        const char *column = so_address(src, 0, 0, team.self.pack);
        so_pack<int32_t, SO_TILE_BATCH> rows;
        so_stored<Number, V> packs[SO_TILE_BATCH];
        const auto load = [&](int first, row_batch) {
            rows = *(const decltype(rows) *)&prepared.rows[first];
#pragma unroll
            for (int at = 0; at < SO_TILE_BATCH; ++at) {
                packs[at] = {};
                if (rows.at[at] >= 0)
                    packs[at] =
                        so_load<so_stored<Number, V>>(column + rows.at[at] * src.row_stride);
            }
        };
        reduce_entry_by_entry(team, load, [&](int first, int at, uint32_t entry) {
            auto terms = so_scale<Number, V>(packs[at], prepared.factors[first + at]);
            if (WINNERS && rows.at[at] >= 0) {
                const auto won = so_load<so_pack<int64_t, V>>(
                    so_address(winners, 0, rows.at[at], team.self.pack));
#pragma unroll
                for (int element = 0; element < V; ++element)
                    terms.at[element] = won.at[element] == entry ? terms.at[element] : 0;
            }
            return Partial::of_entry(terms, rows.at[at] >= 0 ? (int32_t)entry : -1);
        });
    }
};

struct bag_writer : overwriting_writer {
    so_rows out, arg;
    int32_t *counts;
    bool mean, widens;

    template <typename Number, int V>
    __device__ __forceinline__ void write(const thread_position &self, int64_t id,
                                          bag_sum<Number, V> run) const {
        auto &[sums, kept] = run.values;
        if (mean && kept > 1) {
#pragma unroll
            for (int at = 0; at < V; ++at)
                sums.at[at] = Number::mean(sums.at[at], kept);
        }
        so_write_out<Number, V>(so_address(out, 0, id, self.pack), sums, widens);
        if (counts && self.column == 0)
            counts[id] = (int32_t)kept;
    }

    template <typename Number, int V>
    __device__ __forceinline__ void write(const thread_position &self, int64_t id,
                                          so_partial<Number, so_reducer_MAX, V> run) const {
        so_store(so_address(out, 0, id, self.pack), so_narrow<Number, V>(run.values));
        if (arg.data)
            so_store(so_address(arg, 0, id, self.pack), run.wide_args());
    }
};

/* ---- Launchers ---- */

template <typename Partial, bool WINNERS>
static scatterops_status launch_bags(so_call *call, const so_bag_job *job) {
    constexpr int V = Partial::vector;
    const bag_rows<Partial, WINNERS> loader = {so_rows_of(job->src, V),
                                               so_rows_of(job->weights, 1),
                                               so_rows_of(job->winners, V),
                                               job->sources,
                                               job->src.rows,
                                               job->divisors,
                                               so_fault_recorder_of(call)};
    const bag_writer writer = {
        {},          so_rows_of(job->out, V),        so_rows_of(job->arg, V),
        job->counts, job->reduce == SCATTEROPS_MEAN, so_widens(job->out.dtype, job->src.dtype)};
    const tile_plan plan = {.runs = job->runs,
                            .sources = job->runs.entry,
                            .source_rows = job->runs.length,
                            .fills_empty = !job->runs.group.data};
    const int slab = slab_lanes(job->src, job->runs.length, SO_VECTOR_BYTES, SO_BAG_SLAB_BYTES);
    return launch_tiles_across(call, plan, job->src, slab, loader, writer);
}

template <typename Number, int V>
static scatterops_status launch_reducer(so_call *call, const so_bag_job *job) {
    if (job->reduce == SCATTEROPS_MAX)
        return launch_bags<bag_max<Number, V>, false>(call, job);
    return job->winners.data ? launch_bags<bag_sum<Number, V>, true>(call, job)
                             : launch_bags<bag_sum<Number, V>, false>(call, job);
}

scatterops_status so_cuda_reduce_bags(so_call *call, const so_bag_job *job) {
    const auto packs = [&](int vector) {
        return so_can_vectorize(job->out, vector) && so_can_vectorize(job->src, vector) &&
               so_can_vectorize(job->arg, vector) && so_can_vectorize(job->winners, vector);
    };
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->src.dtype == SCATTEROPS_##NAME)                                                       \
        return packs(so_##name::vector) ? launch_reducer<so_##name, so_##name::vector>(call, job)  \
                                        : launch_reducer<so_##name, 1>(call, job);
    SO_FLOATS(NUMBER)
#undef NUMBER
    __builtin_unreachable(); /* the API layer checked it */
}
