/* The tile kernel's Loader for every pass of attention. See common/attention.h for the passes.
 *
 * A head's columns are spread over a power of two of threads, one vector each, which add up its dot
 * products by shuffles. A team is one head, or a few narrow ones. The heads go one after the other,
 * as slabs. A head that is wider than a warp is cut into chunks, and each chunk's team computes the
 * whole dot products for itself.
 *
 * A batch is up to four edges of one run. So a team holds one row of the run's own node, and the
 * online softmax rescales once a batch. Every thread works on its columns of all four edges. But
 * what an edge has only one of, such as its score and weight, is computed by one thread, and
 * passed to the others by shuffles. In this family, a `slot` is an edge's position in its batch. */
#ifndef SO_CUDA_ATTENTION_CUH
#define SO_CUDA_ATTENTION_CUH

#include "cuda/heads.cuh"
#include "cuda/scores.cuh"
#include "cuda/tiles.cuh"

enum { BATCH = 4 };

/* ---- Among the four threads that share a batch. The whole warp calls these. ---- */

static __device__ __forceinline__ int own_slot() {
    return threadIdx.x % BATCH;
}

template <typename T>
static __device__ __forceinline__ T from_slot(T value, int slot) {
    return __shfl_sync(UINT32_MAX, value, slot, BATCH);
}

template <typename A>
static __device__ __forceinline__ A sum_of_slots(A value) {
    value += __shfl_xor_sync(UINT32_MAX, value, 1);
    return value + __shfl_xor_sync(UINT32_MAX, value, 2);
}

template <typename A>
static __device__ __forceinline__ A max_of_slots(A value) {
    value = fmax(value, __shfl_xor_sync(UINT32_MAX, value, 1));
    return fmax(value, __shfl_xor_sync(UINT32_MAX, value, 2));
}

/* Gives each thread the sum of the four threads' `parts[own_slot()]`. At each step a thread hands
 * over the half of its sums that its partner keeps, so three shuffles do for all four sums. */
template <typename A>
static __device__ __forceinline__ A sum_for_own_slot(const A (&parts)[BATCH]) {
    const auto exchange = [](A even, A odd, int bit) {
        const bool is_odd = threadIdx.x & bit;
        return (is_odd ? odd : even) + __shfl_xor_sync(UINT32_MAX, is_odd ? even : odd, bit);
    };
    const A low = exchange(parts[0], parts[1], 1), high = exchange(parts[2], parts[3], 1);
    return exchange(low, high, 2);
}

/* ---- The Loader ---- */

/* What the backward pass by target leaves for that by source, for each head and target. It is one
 * load. */
template <typename A>
struct alignas(SO_VECTOR_BYTES) target_terms {
    A largest, reciprocal; /* the normalizers */
    A mean_grad;
    A query; /* under GAT */
};

/* How heads are spread over threads. */
struct head_layout {
    int heads, width;
    int head_lanes; /* the threads of a team that share a head: at least BATCH */
    int team_heads;
    int chunks; /* of one head: 1 unless it is wider than a warp */

    template <int V>
    __device__ so_pack_place place_of(const thread_position &self) const {
        return so_place_of<V>(self.outer, self.pack, heads, width);
    }
    /* Whether this thread writes what a head has only one of. */
    __device__ bool leads(const thread_position &self) const {
        return self.pack == 0 && self.outer < heads;
    }
    /* Whether it writes what its slot's edge has one of for each head. */
    __device__ bool leads_slot(const thread_position &self) const {
        return self.pack < BATCH && self.outer < heads;
    }
};

template <typename A>
struct attention_inputs {
    head_layout layout;
    so_head_rows value, key, query, vector, bias, features;
    so_head_rows grad, grad_weights, normalizers;
    so_head_rows terms; /* of target_terms */
    so_dropout dropout;
    A factor, dropout_scale;
};

/* The edge in a thread's slot, for the thread's head. */
template <typename A>
struct slot_edge {
    bool exists; /* false in the spare slots of a short batch, where the rest means nothing */
    bool is_left_out;
    uint32_t number; /* in the caller's order */
    edge_score<A> score;
    A dropout;     /* what dropout multiplies the weight by */
    A weight_grad; /* this and the terms are only in a backward pass */
    target_terms<A> terms;
};

/* What a thread has read for a batch. The run's own node has one row, and the other end BATCH. */
template <typename Number, bool BY_SOURCE, bool PLAIN>
struct edge_batch {
    typedef typename Number::accumulator A;
    static constexpr int V = Number::vector;
    static constexpr bool plain = PLAIN;
    static constexpr int SOURCES = BY_SOURCE ? 1 : BATCH, TARGETS = BY_SOURCE ? BATCH : 1;

    int count;
    bool ends_run;
    int32_t node; /* of the run; -1 for an edge that is left out */
    uint32_t sources[SOURCES], targets[TARGETS], edges[BATCH];

    so_held_pack<Number, V> value[SOURCES], key[SOURCES], query[TARGETS], grad[TARGETS],
        features[BATCH];
    so_values<Number, V> vector[1];
    A factor;

    /* Of the edge in the thread's slot. */
    uint32_t source, target, edge;
    A key_number; /* under GAT */
    target_terms<A> terms;
    A bias, grad_weight;

    /* Adding -0 changes no number, so the compiler drops the addition of an absent input. */
    static __device__ __forceinline__ A by_edge(A value) {
        return PLAIN ? (A)-0.0 : value;
    }

    __device__ __forceinline__ edge_column<A> column(int slot, int at) const {
        return {.value = value[slot % SOURCES][at],
                .key = key[slot % SOURCES][at],
                .query = query[slot % TARGETS][at],
                .features = by_edge(features[slot][at]),
                .vector = vector[0].at[at],
                .grad = grad[slot % TARGETS][at],
                .factor = factor};
    }

    /* Takes the edges from position `first` on, up to the end of their run or to `last`. Spare
     * slots read row 0, which stays in the cache. The whole warp calls this. */
    template <typename Tile>
    __device__ __forceinline__ void choose(const Tile &tile, int first, int last) {
        const int at = first + own_slot();
        const uint32_t marked = at < last ? tile.rows_to_read[at] : 0;
        const uint32_t ends =
            __ballot_sync(UINT32_MAX, marked & ENDS_RUN) >> (threadIdx.x % SO_WARP - own_slot()) &
            ((1 << BATCH) - 1);
        ends_run = ends;
        const int up_to_end = __popc(ends ^ (ends - 1)); /* 32 if there is no end */
        count = min(up_to_end, min(max(last - first, 0), BATCH));
        node = first < last ? tile.id(first) : -1;
        const uint32_t own = max(node, 0), neighbour = own_slot() < count ? marked & ~ENDS_RUN : 0;
        source = BY_SOURCE ? own : neighbour;
        target = BY_SOURCE ? neighbour : own;
        edge = own_slot() < count ? tile.edges[at] : 0;
        (BY_SOURCE ? sources[0] : targets[0]) = own;
#pragma unroll
        for (int slot = 0; slot < BATCH; ++slot) {
            (BY_SOURCE ? targets[slot % TARGETS] : sources[slot % SOURCES]) =
                from_slot(neighbour, slot);
            if (!PLAIN)
                edges[slot] = from_slot(edge, slot);
        }
    }
};

/* A Pass is the tile kernel's Writer, and also adds the edges to a partial result:
 * - `start()`: the partial result of no edges;
 * - `add_batch(run, self, batch, edge)`: adds a batch, given the slot_edge of the calling thread.
 *
 * With PLAIN, so_are_plain holds, a head fits a warp, and there is no input or output
 * by edge. Both forms give the same bits. */
template <typename Pass, bool PLAIN>
struct attended_edges : unprepared_loader {
    typedef typename Pass::partial partial;
    typedef tile_index<true, SO_ATTENTION_ENTRIES> index;
    typedef typename Pass::score Score;
    typedef typename Pass::number Number;
    typedef typename Number::accumulator A;
    typedef edge_batch<Number, Pass::by_source, PLAIN> batch;
    static constexpr int V = Number::vector;
    static constexpr int blocks_per_sm = PLAIN ? Pass::blocks_per_sm : 2;
    static constexpr bool can_use_slabs = true;
    static constexpr bool has_dots = Score::scores_rows || Pass::is_backward;

    attention_inputs<A> in;

    template <typename T = A>
    static __device__ __forceinline__ T read_one(const so_head_rows &array, uint32_t head,
                                                 uint32_t row, uint32_t element = 0) {
        return so_load<T>(so_row_address<PLAIN>(array, head, row, element));
    }

    __device__ __forceinline__ void read_sources(batch &rows, so_pack_place place) const {
        so_read_packs<PLAIN>(rows.value, in.value, place, rows.sources);
        if (!Score::scores_rows)
            rows.key_number = read_one(in.key, place.head, rows.source);
        else if (!Score::has_vector)
            so_read_packs<PLAIN>(rows.key, in.key, place, rows.sources);
    }

    __device__ __forceinline__ void read_targets(batch &rows, so_pack_place place) const {
        if (Score::scores_rows)
            so_read_packs<PLAIN>(rows.query, in.query, place, rows.targets);
        if (Pass::is_backward) {
            so_read_packs<PLAIN>(rows.grad, in.grad, place, rows.targets);
            rows.terms = read_one<target_terms<A>>(in.terms, place.head, rows.target);
        } else if (!Score::scores_rows) {
            rows.terms.query = read_one(in.query, place.head, rows.target);
        }
    }

    __device__ __forceinline__ void read_vector(batch &rows, so_pack_place place) const {
        const uint32_t only_row[] = {0};
        if (Score::has_vector)
            so_read_packs<false>(rows.vector, in.vector, place, only_row);
    }

    /* A thread's parts of a batch's dot products: those in the scores, and those of gradient and
     * message. */
    struct dots {
        A scores[BATCH], grads[BATCH];
    };

    __device__ __forceinline__ void add_dots(dots &sums, const batch &rows,
                                             bool has_columns) const {
#pragma unroll
        for (int slot = 0; slot < BATCH; ++slot) {
            A score = sums.scores[slot], grad = sums.grads[slot];
#pragma unroll
            for (int at = 0; at < V; ++at) {
                const edge_column<A> column = rows.column(slot, at);
                if constexpr (Score::scores_rows)
                    score = Score::add_term(score, column);
                if (Pass::is_backward)
                    grad = fma(column.grad, Score::message(column), grad);
            }
            sums.scores[slot] = has_columns ? score : sums.scores[slot];
            sums.grads[slot] = has_columns ? grad : sums.grads[slot];
        }
    }

    /* The rows of the run's own node are kept from its first batch. */
    __device__ __forceinline__ dots read_plain(batch &rows, so_pack_place place,
                                               bool starts_run) const {
        if (starts_run || !Pass::by_source)
            read_sources(rows, place);
        if (starts_run || Pass::by_source)
            read_targets(rows, place);
        dots sums = {};
        add_dots(sums, rows, place.count > 0);
        return sums;
    }

    /* A wide head takes a turn for each chunk, and one more to read the thread's own columns. */
    __device__ __forceinline__ dots read_any(batch &rows, const thread_position &self,
                                             so_pack_place own_place) const {
        const head_layout &layout = in.layout;
        if (in.bias.data)
            rows.bias = read_one(in.bias, own_place.head, rows.edge);
        if (Pass::is_backward && in.grad_weights.data)
            rows.grad_weight = read_one(in.grad_weights, own_place.head, rows.edge);
        const int chunks = has_dots && layout.chunks > 1 ? layout.chunks : 0;
        dots sums = {};
#pragma unroll 1
        for (int turn = 0; turn <= chunks; ++turn) {
            const so_pack_place place = turn == chunks
                                            ? own_place
                                            : so_place_of<V>(self.outer, turn * SO_WARP + self.lane,
                                                             layout.heads, layout.width);
            read_sources(rows, place);
            read_targets(rows, place);
            read_vector(rows, place);
            if (Score::scores_rows && in.features.data)
                so_read_packs<false, SO_READ_ONCE>(rows.features, in.features, place, rows.edges);
            if (turn < chunks || chunks == 0)
                add_dots(sums, rows, place.count > 0);
        }
        return sums;
    }

    /* Completes the dot products of the thread's slot, and scores it. The whole warp calls this. */
    __device__ __forceinline__ slot_edge<A> score_slot(const batch &rows, const dots &parts,
                                                       uint32_t head, int64_t seed) const {
        A sum = Score::scores_rows ? sum_for_own_slot(parts.scores)
                                   : rows.key_number + rows.terms.query;
        A grad = Pass::is_backward ? sum_for_own_slot(parts.grads) : 0;
#pragma unroll 1
        for (int distance = BATCH; has_dots && distance < in.layout.head_lanes; distance *= 2) {
            if (Score::scores_rows)
                sum += __shfl_xor_sync(UINT32_MAX, sum, distance);
            if (Pass::is_backward)
                grad += __shfl_xor_sync(UINT32_MAX, grad, distance);
        }
        A dropout = 1;
        if (in.dropout.seed) {
            const int64_t number = (int64_t)rows.edge * (uint32_t)in.layout.heads + head;
            dropout = so_dropout_keeps(&in.dropout, seed, number) ? in.dropout_scale : 0;
        }
        return {.exists = own_slot() < rows.count,
                .is_left_out = rows.node < 0,
                .number = rows.edge,
                .score = Score::finish(sum, batch::by_edge(rows.bias), in.factor),
                .dropout = dropout,
                .weight_grad = fma(dropout, grad, batch::by_edge(rows.grad_weight)),
                .terms = rows.terms};
    }

    template <typename Team>
    __device__ __forceinline__ void reduce(Team &team, const shared &) const {
        const so_pack_place place = in.layout.template place_of<V>(team.self);
        const int last = min(team.last, team.tile.length);
        const int64_t seed = in.dropout.seed ? *in.dropout.seed : 0;
        batch rows = {};
        rows.factor = in.factor;
        read_vector(rows, place);
        team.run = Pass::start();
        bool starts_run = true;
        /* A team that has finished stays in the loop, as the shuffles need its whole warp. */
#pragma unroll 1
        for (int first = team.first; __any_sync(UINT32_MAX, first < last); first += rows.count) {
            rows.choose(team.tile, first, last);
            const dots parts =
                PLAIN ? read_plain(rows, place, starts_run) : read_any(rows, team.self, place);
            team.writer.add_batch(team.run, team.self, rows,
                                  score_slot(rows, parts, place.head, seed));
            team.run.count += rows.count;
            starts_run = rows.ends_run;
            if (rows.ends_run) {
                team.end_run(first + rows.count - 1);
                team.run = Pass::start();
            }
        }
    }
};

#endif
