/* The tile kernel's Loader for every pass of attention. See common/attention.h for the passes.
 *
 * A head's columns are spread over a power of two of threads, one vector each, which add up its dot
 * products by shuffles. A team is one head, or a few narrow ones. The heads go one after the other,
 * as slabs. A head that is wider than a warp is cut into chunks, and each chunk's team computes the
 * whole dot products for itself.
 *
 * A batch of edges never spans two runs. So a team holds one row of the run's own node, and the
 * online softmax rescales once a batch. */
#ifndef SO_CUDA_ATTENTION_CUH
#define SO_CUDA_ATTENTION_CUH

#include "cuda/heads.cuh"
#include "cuda/scores.cuh"
#include "cuda/tiles.cuh"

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
    int head_lanes; /* the threads of a team that share a head */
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
};

struct attention_inputs {
    head_layout layout;
    so_head_rows value, key, query, vector, bias, features;
    so_head_rows grad, grad_weights, normalizers;
    so_head_rows terms; /* of target_terms */
    double factor;
    so_dropout dropout;
};

/* One edge and head, as a pass gets it. */
template <typename A, int V>
struct scored_edge {
    edge_column<A> columns[V];
    edge_score<A> score;
    A dropout;     /* what dropout multiplies the weight by */
    A weight_grad; /* this and the terms are only in a backward pass */
    target_terms<A> terms;
    uint32_t number; /* in the caller's order */
    bool is_left_out;
};

/* The rows of N sources. */
template <typename Number, int N>
struct source_rows {
    so_stored<Number, Number::vector> value[N], key[N];
    typename Number::accumulator key_number[N]; /* under GAT */
};

template <typename Number, int N>
struct target_rows {
    so_stored<Number, Number::vector> query[N], grad[N];
    target_terms<typename Number::accumulator> terms[N];
};

/* A Pass is the tile kernel's Writer, and also adds the edges to a partial result:
 * - `start()`: the partial result of no edges;
 * - `add_batch(run, self, count, edge_at)`: adds the edges `edge_at(0)` to `edge_at(count - 1)`.
 *
 * Without GENERAL, every row is in aligned vectors, a head fits a warp, and there is no input or
 * output by edge. Both forms give the same bits. */
template <typename Pass, bool GENERAL>
struct attended_edges {
    typedef typename Pass::partial partial;
    typedef tile_index<true, SO_ATTENTION_ENTRIES> index;
    typedef typename Pass::score Score;
    typedef typename Pass::number Number;
    typedef typename Number::accumulator A;
    static constexpr int V = Number::vector, BATCH = SO_ATTENTION_BATCH;
    static constexpr int SOURCES = Pass::by_source ? 1 : BATCH,
                         TARGETS = Pass::by_source ? BATCH : 1;
    static constexpr int blocks_per_sm = GENERAL           ? 2
                                         : Number::is_half ? SO_ATTENTION_HALF_BLOCKS_PER_SM
                                                           : SO_ATTENTION_BLOCKS_PER_SM;
    static constexpr bool has_dots = Score::scores_rows || Pass::is_backward;

    attention_inputs in;

    struct shared {
        uint8_t kept[SO_ATTENTION_ENTRIES]; /* by dropout: a bit for each head of a team */
    };
    static_assert(SO_ATTENTION_LANES <= 8, "a team's heads must fit the bits of `kept`");

    /* Everything that a batch of edges reads. */
    struct batch {
        int count;
        bool ends_run;
        int32_t node; /* of the run; -1 for an edge that is left out */
        uint32_t own[1], neighbours[BATCH], edges[BATCH];
        source_rows<Number, SOURCES> sources;
        target_rows<Number, TARGETS> targets;
        so_stored<Number, V> features[BATCH];
        so_values<Number, V> vector[1];
        A bias[BATCH], grad_weights[BATCH];
    };

    /* Each edge's random bits are made once, and not by every thread of its team. */
    __device__ __forceinline__ void prepare(shared &prepared, const thread_position &self,
                                            const index &tile, int count) const {
        if (!in.dropout.seed)
            return;
        const int64_t seed = *in.dropout.seed;
        const int64_t first_head = self.outer - self.lane / in.layout.head_lanes;
        for (int at = threadIdx.x; at < count; at += SO_BLOCK) {
            const int64_t first = (int64_t)tile.edges[at] * in.layout.heads + first_head;
            uint32_t kept = 0;
#pragma unroll 1
            for (int head = 0; head < in.layout.team_heads; ++head)
                kept |= so_dropout_keeps(&in.dropout, seed, first + head) << head;
            prepared.kept[at] = kept;
        }
        __syncthreads();
    }

    /* Takes up to BATCH edges of one run from position `first` on, or none if that is `last`. Spare
     * slots repeat the first edge's row. */
    static __device__ __forceinline__ void choose_edges(batch &rows, const index &tile, int first,
                                                        int last) {
        rows.count = 0;
        rows.ends_run = false;
#pragma unroll
        for (int at = 0; at < BATCH; ++at) {
            const bool is_taken = !rows.ends_run && first + at < last;
            const uint32_t marked = first + at < last ? tile.rows_to_read[first + at] : 0;
            rows.neighbours[at] = is_taken || at == 0 ? marked & ~ENDS_RUN : rows.neighbours[0];
            rows.edges[at] = GENERAL && is_taken ? tile.edges[first + at] : 0;
            rows.count += is_taken;
            rows.ends_run |= marked & ENDS_RUN;
        }
        rows.node = first < last ? tile.id(first) : -1;
        rows.own[0] = max(rows.node, 0);
    }

    template <int N>
    __device__ __forceinline__ void read(source_rows<Number, N> &rows, so_pack_place place,
                                         const uint32_t (&nodes)[N]) const {
        so_read_packs<SO_READ_AGAIN, !GENERAL>(rows.value, in.value, place, nodes);
        if constexpr (!Score::scores_rows) {
#pragma unroll
            for (int at = 0; at < N; ++at)
                rows.key_number[at] = so_load<A>(so_address(in.key, place.head, nodes[at]));
        } else if constexpr (!Score::has_vector) {
            so_read_packs<SO_READ_AGAIN, !GENERAL>(rows.key, in.key, place, nodes);
        }
    }

    template <int N>
    __device__ __forceinline__ void read(target_rows<Number, N> &rows, so_pack_place place,
                                         const uint32_t (&nodes)[N]) const {
        if (Score::scores_rows)
            so_read_packs<SO_READ_AGAIN, !GENERAL>(rows.query, in.query, place, nodes);
        if (Pass::is_backward)
            so_read_packs<SO_READ_AGAIN, !GENERAL>(rows.grad, in.grad, place, nodes);
#pragma unroll
        for (int at = 0; at < N; ++at) {
            target_terms<A> &terms = rows.terms[at];
            if (Pass::by_source) {
                terms = so_load<target_terms<A>>(so_address(in.terms, place.head, nodes[at]));
                continue;
            }
            if (!Score::scores_rows)
                terms.query = so_load<A>(so_address(in.query, place.head, nodes[at]));
            if (Pass::is_backward) {
                terms.largest = so_load<A>(so_address(in.normalizers, place.head, nodes[at], 0));
                terms.reciprocal = so_load<A>(so_address(in.normalizers, place.head, nodes[at], 1));
            }
        }
    }

    /* Reads the batch's rows at `place`. Those of the run's own node are kept unless `with_own`. */
    __device__ __forceinline__ void read_rows(batch &rows, so_pack_place place,
                                              bool with_own) const {
        if constexpr (Pass::by_source) {
            read(rows.targets, place, rows.neighbours);
            if (with_own)
                read(rows.sources, place, rows.own);
        } else {
            read(rows.sources, place, rows.neighbours);
            if (with_own)
                read(rows.targets, place, rows.own);
        }
        if (GENERAL && Score::scores_rows && in.features.data)
            so_read_packs<SO_READ_ONCE>(rows.features, in.features, place, rows.edges);
        if (GENERAL)
            read_vector(rows, place);
    }

    __device__ __forceinline__ void read_vector(batch &rows, so_pack_place place) const {
        const uint32_t only_row[] = {0};
        if (Score::has_vector)
            so_read_packs(rows.vector, in.vector, place, only_row);
    }

    __device__ __forceinline__ void read_numbers_by_edge(batch &rows, int head) const {
#pragma unroll
        for (int at = 0; at < BATCH; ++at) {
            if (in.bias.data)
                rows.bias[at] = so_load<A>(so_address(in.bias, head, rows.edges[at]));
            if (Pass::is_backward && in.grad_weights.data)
                rows.grad_weights[at] =
                    so_load<A>(so_address(in.grad_weights, head, rows.edges[at]));
        }
    }

    /* Adding -0 changes no number, so the compiler drops the addition of an absent input. */
    static __device__ __forceinline__ A by_edge(A value) {
        return GENERAL ? value : (A)-0.0;
    }

    __device__ __forceinline__ edge_column<A> column_of(const batch &rows, int at,
                                                        int column) const {
        const int source = at % SOURCES, target = at % TARGETS;
        return {.value = Number::widen(rows.sources.value[source].at[column]),
                .key = Number::widen(rows.sources.key[source].at[column]),
                .query = Number::widen(rows.targets.query[target].at[column]),
                .features = by_edge(Number::widen(rows.features[at].at[column])),
                .vector = rows.vector[0].at[column],
                .grad = Number::widen(rows.targets.grad[target].at[column]),
                .factor = (A)in.factor};
    }

    /* The dot products of a batch: those in its scores, and those of gradient and message. */
    struct dots {
        A scores[BATCH], grads[BATCH];
    };

    __device__ __forceinline__ void add_dots(dots &sums, const batch &rows,
                                             bool has_columns) const {
#pragma unroll
        for (int at = 0; at < BATCH; ++at) {
            A score = sums.scores[at], grad = sums.grads[at];
#pragma unroll
            for (int column = 0; column < V; ++column) {
                const edge_column<A> values = column_of(rows, at, column);
                if constexpr (Score::scores_rows)
                    score = Score::add_term(score, values);
                if (Pass::is_backward)
                    grad = fma(values.grad, Score::message(values), grad);
            }
            sums.scores[at] = has_columns ? score : sums.scores[at];
            sums.grads[at] = has_columns ? grad : sums.grads[at];
        }
    }

    /* Reads a batch, and gives every thread of a head its whole dot products. The whole warp calls
     * this. */
    __device__ __forceinline__ dots read_and_multiply(batch &rows, const thread_position &self,
                                                      so_pack_place own_place,
                                                      bool starts_run) const {
        dots sums = {};
        if constexpr (GENERAL) {
            /* A wide head takes a turn for each chunk, and one to read the thread's own again. */
            const int chunks = has_dots && in.layout.chunks > 1 ? in.layout.chunks : 0;
            read_numbers_by_edge(rows, own_place.head);
#pragma unroll 1
            for (int turn = 0; turn <= chunks; ++turn) {
                const so_pack_place place =
                    turn == chunks ? own_place
                                   : so_place_of<V>(self.outer, turn * SO_WARP + self.lane,
                                                    in.layout.heads, in.layout.width);
                read_rows(rows, place, true);
                if (turn < chunks || chunks == 0)
                    add_dots(sums, rows, place.count > 0);
            }
        } else {
            read_rows(rows, own_place, starts_run);
            add_dots(sums, rows, own_place.count > 0);
        }
#pragma unroll 1
        for (int distance = in.layout.head_lanes / 2; has_dots && distance > 0; distance /= 2) {
#pragma unroll
            for (int at = 0; at < BATCH; ++at) {
                if (Score::scores_rows)
                    sums.scores[at] += __shfl_xor_sync(UINT32_MAX, sums.scores[at], distance);
                if (Pass::is_backward)
                    sums.grads[at] += __shfl_xor_sync(UINT32_MAX, sums.grads[at], distance);
            }
        }
        return sums;
    }

    template <typename Team>
    __device__ __forceinline__ void reduce(Team &team, const shared &prepared) const {
        const so_pack_place place = in.layout.template place_of<V>(team.self);
        const int last = min(team.last, team.tile.length);
        const uint32_t head_bit = 1 << team.self.lane / in.layout.head_lanes;
        batch rows = {};
        read_vector(rows, place);
        team.run = Pass::start();
        /* A team that has finished stays in the loop, as the shuffles need its whole warp. */
        bool starts_run = true;
#pragma unroll 1
        for (int first = team.first; __any_sync(UINT32_MAX, first < last); first += rows.count) {
            choose_edges(rows, team.tile, first, last);
            const dots sums = read_and_multiply(rows, team.self, place, starts_run);
            A dropout[BATCH];
#pragma unroll
            for (int at = 0; at < BATCH; ++at)
                dropout[at] =
                    in.dropout.seed && at < rows.count && !(prepared.kept[first + at] & head_bit)
                        ? 0
                        : (A)in.dropout.scale;
            team.writer.template add_batch<GENERAL>(team.run, team.self, rows.count, [&](int at) {
                scored_edge<A, V> edge;
#pragma unroll
                for (int column = 0; column < V; ++column)
                    edge.columns[column] = column_of(rows, at, column);
                edge.terms = rows.targets.terms[at % TARGETS];
                const A sum = Score::scores_rows
                                  ? sums.scores[at]
                                  : rows.sources.key_number[at % SOURCES] + edge.terms.query;
                edge.score = Score::finish(sum, by_edge(rows.bias[at]), (A)in.factor);
                edge.dropout = dropout[at];
                edge.weight_grad = fma(dropout[at], sums.grads[at], by_edge(rows.grad_weights[at]));
                edge.number = rows.edges[at];
                edge.is_left_out = rows.node < 0;
                return edge;
            });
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
