/* The three passes of attention, as common/attention.h describes them. Each is a Pass of
 * attention.cuh: it adds edges to a node's partial result, and writes that result. */
#include <cfloat>

#include "cuda/attention.cuh"

/* exp, for an argument of at most 0. There the hardware's form is accurate enough, and it does no
 * harm that it flushes subnormal results. */
static __device__ __forceinline__ float fast_exp(float exponent) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent * (float)M_LOG2E));
    return result;
}

static __device__ __forceinline__ double fast_exp(double exponent) {
    return exp(exponent);
}

template <typename A>
static __device__ __forceinline__ A weight_of(const slot_edge<A> &edge) {
    return fast_exp(edge.score.value - edge.terms.largest) * edge.terms.reciprocal;
}

/* ---- Forward ---- */

/* An online softmax, with the interface of so_partial. */
template <typename A, int V>
struct softmax_partial {
    static constexpr int vector = V;
    static constexpr bool selects = false, can_fill_empty = true;

    struct value_pack {
        so_pack<A, V> sums; /* of exp(score - largest) times the message */
        A largest, total;   /* the total is that of exp(score - largest) */
    } values;
    uint32_t count;

    struct shared {
        value_pack values[SO_BLOCK];
        __device__ so_slots slots() {
            return {values};
        }
    };

    /* The largest score starts as a finite number, as -inf minus -inf would be NaN. */
    static __device__ __forceinline__ softmax_partial of_empty_group() {
        return {{{}, (A)(sizeof(A) == sizeof(float) ? -FLT_MAX : -DBL_MAX), 0}, 0};
    }

    static __device__ __forceinline__ softmax_partial load(so_slots slots, int64_t slot,
                                                           uint32_t count) {
        return {((const value_pack *)slots.values)[slot], count};
    }

    __device__ __forceinline__ void store(so_slots slots, int64_t slot) const {
        ((value_pack *)slots.values)[slot] = values;
    }

    /* Makes `score` the largest, if it is larger. */
    __device__ __forceinline__ void raise_to(A score) {
        const A largest = fmax(values.largest, score), rescale = fast_exp(values.largest - largest);
        values.largest = largest;
        values.total *= rescale;
#pragma unroll
        for (int column = 0; column < V; ++column)
            values.sums.at[column] *= rescale;
    }

    __device__ __forceinline__ void append(softmax_partial later) {
        if (count == 0) {
            *this = later;
            return;
        }
        raise_to(later.values.largest);
        later.raise_to(values.largest);
        values.total += later.values.total;
#pragma unroll
        for (int column = 0; column < V; ++column)
            values.sums.at[column] += later.values.sums.at[column];
        count += later.count;
    }
};

/* What the passes have in common. */
template <typename Score, typename Number, bool IS_BACKWARD, bool BY_SOURCE>
struct attention_pass : overwriting_writer {
    typedef Score score;
    typedef Number number;
    static constexpr bool is_backward = IS_BACKWARD, by_source = BY_SOURCE;
    /* These passes hold the most rows and sums, and would spill registers. */
    static constexpr bool is_heavy =
        IS_BACKWARD && Score::scores_rows && (BY_SOURCE || Number::is_half || !Score::has_vector);
    static constexpr int blocks_per_sm = SO_ATTENTION_BLOCKS_PER_SM - is_heavy;
};

template <typename Score, typename Number>
struct forward_pass : attention_pass<Score, Number, false, false> {
    typedef typename Number::accumulator A;
    static constexpr int V = Number::vector;
    typedef softmax_partial<A, V> partial;

    head_layout layout;
    so_head_rows out, normalizers;
    so_head_rows scores; /* optional, by edge */

    static __device__ __forceinline__ partial start() {
        return partial::of_empty_group();
    }

    template <typename Batch>
    __device__ __forceinline__ void add_batch(partial &run, const thread_position &self,
                                              const Batch &rows, const slot_edge<A> &edge) const {
        if (!Batch::plain && scores.data && edge.exists && layout.leads_slot(self))
            *(A *)so_address(scores, self.outer, edge.number) = edge.score.value;
        run.raise_to(max_of_slots(edge.exists ? edge.score.value : run.values.largest));
        const A term = edge.exists ? fast_exp(edge.score.value - run.values.largest) : 0;
        run.values.total += sum_of_slots(term);
        A *sums = run.values.sums.at;
#pragma unroll
        for (int slot = 0; slot < BATCH; ++slot) {
            const A kept = from_slot(term * edge.dropout, slot);
#pragma unroll
            for (int at = 0; at < V; ++at)
                if (slot < rows.count)
                    sums[at] = fma(kept, Score::message(rows.column(slot, at)), sums[at]);
        }
    }

    __device__ __forceinline__ void write(const thread_position &self, int64_t id,
                                          partial run) const {
        const bool has_weights = run.values.total != 0; /* not if all scores are -inf */
        const A reciprocal = has_weights ? 1 / run.values.total : 0;
#pragma unroll
        for (int column = 0; column < V; ++column)
            run.values.sums.at[column] *= reciprocal;
        so_write_pack(out, layout.template place_of<V>(self), id,
                      so_narrow<Number, V>(run.values.sums));
        if (layout.leads(self)) {
            *(A *)so_address(normalizers, self.outer, id, 0) = has_weights ? run.values.largest : 0;
            *(A *)so_address(normalizers, self.outer, id, 1) = reciprocal;
        }
    }
};

struct weight_plan {
    so_head_rows weights, normalizers;
    const int32_t *targets;
    int64_t edges, heads, target_count;
};

/* Turns the scores that the forward pass has left in `weights` into weights. */
template <typename A>
static __global__ void __launch_bounds__(SO_BLOCK)
    normalize_weights(const __grid_constant__ weight_plan plan) {
    const int64_t edge = so_thread() / plan.heads, head = so_thread() - edge * plan.heads;
    if (edge >= plan.edges)
        return;
    const int64_t target = so_safe_group(plan.targets[edge], plan.target_count);
    A *weight = (A *)so_address(plan.weights, head, edge);
    const auto normalizer = [&](int which) {
        return so_load<A>(so_address(plan.normalizers, head, target, which));
    };
    *weight = target < 0 ? 0 : fast_exp(*weight - normalizer(0)) * normalizer(1);
}

/* ---- Backward ---- */

/* COUNT sums, padded so that they make a pack. */
template <typename Number, int COUNT>
using sums_of = so_partial<Number, so_reducer_SUM, (COUNT < 4 ? 4 : COUNT)>;

/* Writes the V sums from `first` on as a pack of a row, or else the one sum there. */
template <bool IS_ROW, typename Stored, int V, typename Partial>
static __device__ __forceinline__ void write_sums(const so_head_rows &out, head_layout layout,
                                                  const thread_position &self, int64_t id,
                                                  const Partial &run, int first) {
    if constexpr (IS_ROW) {
        so_values<Stored, V> pack;
#pragma unroll
        for (int column = 0; column < V; ++column)
            pack.at[column] = run.values.at[first + column];
        so_write_pack(out, layout.place_of<V>(self), id, so_narrow<Stored, V>(pack));
    } else if (out.data && layout.leads(self)) {
        *(typename Stored::accumulator *)so_address(out, self.outer, id) = run.values.at[first];
    }
}

template <typename Score, typename Number>
struct pass_by_target : attention_pass<Score, Number, true, false> {
    typedef typename Number::accumulator A;
    static constexpr int V = Number::vector, QUERY = Score::scores_rows ? V : 1;
    /* The two parts of the query's gradient, and then mean_grad. */
    static constexpr int SECOND = QUERY, MEAN_GRAD = 2 * QUERY;
    typedef sums_of<Number, MEAN_GRAD + 1> partial;

    head_layout layout;
    so_head_rows grad_query, mean_grads;

    static __device__ __forceinline__ partial start() {
        return {};
    }

    template <typename Batch>
    __device__ __forceinline__ void add_batch(partial &run, const thread_position &,
                                              const Batch &rows, const slot_edge<A> &edge) const {
        A *sums = run.values.at;
        const A weight = weight_of(edge);
        const A second = edge.exists ? weight * edge.score.slope : 0;
        const A first = edge.exists ? second * edge.weight_grad : 0;
        sums[MEAN_GRAD] += sum_of_slots(edge.exists ? weight * edge.weight_grad : 0);
        if constexpr (Score::scores_rows) {
#pragma unroll
            for (int slot = 0; slot < BATCH; ++slot) {
                const A first_factor = from_slot(first, slot),
                        second_factor = from_slot(second, slot);
#pragma unroll
                for (int at = 0; at < V; ++at) {
                    const A query_derivative = Score::query_derivative(rows.column(slot, at));
                    if (slot < rows.count) {
                        sums[at] = fma(first_factor, query_derivative, sums[at]);
                        sums[SECOND + at] = fma(second_factor, query_derivative, sums[SECOND + at]);
                    }
                }
            }
        } else {
            sums[0] += sum_of_slots(first);
            sums[SECOND] += sum_of_slots(second);
        }
    }

    __device__ __forceinline__ void write(const thread_position &self, int64_t id,
                                          partial run) const {
        A *sums = run.values.at;
#pragma unroll
        for (int column = 0; column < QUERY; ++column)
            sums[column] -= sums[MEAN_GRAD] * sums[SECOND + column];
        write_sums<Score::scores_rows, Number, V>(grad_query, layout, self, id, run, 0);
        if (layout.leads(self))
            *(A *)so_address(mean_grads, self.outer, id) = sums[MEAN_GRAD];
    }
};

template <typename Score, typename Number>
struct pass_by_source : attention_pass<Score, Number, true, true> {
    typedef typename Number::accumulator A;
    static constexpr int V = Number::vector, KEY = Score::scores_rows ? V : 1;
    /* The gradient of the value, and then that of the key or of the vector. */
    typedef sums_of<Number, V + KEY> partial;

    head_layout layout;
    so_head_rows grad_value, grad_key_or_vector, grad_bias, grad_features;

    static __device__ __forceinline__ partial start() {
        return {};
    }

    template <typename Batch>
    __device__ __forceinline__ void add_batch(partial &run, const thread_position &self,
                                              const Batch &rows, const slot_edge<A> &edge) const {
        A *sums = run.values.at;
        const A weight = weight_of(edge);
        const A to_score = weight * (edge.weight_grad - edge.terms.mean_grad);
        const A to_key = to_score * edge.score.slope;
        if (!Batch::plain && grad_bias.data && edge.exists && layout.leads_slot(self))
            *(A *)so_address(grad_bias, self.outer, edge.number) =
                edge.is_left_out ? 0 : to_score * edge.score.bias_derivative;
        if (!Score::scores_rows)
            sums[V] += sum_of_slots(edge.exists ? to_key : 0);
#pragma unroll
        for (int slot = 0; slot < BATCH; ++slot) {
            const A kept = from_slot(weight * edge.dropout, slot);
            const A factor = Score::scores_rows ? from_slot(to_key, slot) : 0;
            if (slot >= rows.count)
                continue;
            so_values<Number, V> to_features = {};
#pragma unroll
            for (int at = 0; at < V; ++at) {
                const edge_column<A> column = rows.column(slot, at);
                sums[at] = fma(kept, column.grad, sums[at]);
                if constexpr (Score::has_vector) {
                    const A sloped = Score::times_slope(factor, column);
                    sums[at] = fma(sloped, column.vector, sums[at]);
                    sums[V + at] = fma(sloped, Score::summed(column), sums[V + at]);
                    to_features.at[at] = sloped * column.vector;
                } else if constexpr (Score::scores_rows) {
                    sums[V + at] = fma(factor, Score::key_derivative(column), sums[V + at]);
                    to_features.at[at] =
                        fma(factor, Score::key_derivative(column), kept * column.grad);
                }
            }
            if (!Batch::plain && Score::scores_rows)
                so_write_pack(grad_features, layout.template place_of<V>(self), rows.edges[slot],
                              edge.is_left_out ? so_stored<Number, V>()
                                               : so_narrow<Number, V>(to_features));
        }
    }

    __device__ __forceinline__ void write(const thread_position &self, int64_t id,
                                          partial run) const {
        typedef std::conditional_t<Number::is_half && Score::has_vector, so_float32, Number> Second;
        write_sums<true, Number, V>(grad_value, layout, self, id, run, 0);
        write_sums<Score::scores_rows, Second, V>(grad_key_or_vector, layout, self, id, run, V);
    }
};

/* Puts what the pass by source needs of each target and head into one load. */
template <typename A>
static __global__ void __launch_bounds__(SO_BLOCK)
    start_target_terms(const __grid_constant__ attention_inputs<A> in, int64_t targets,
                       bool with_query) {
    const int64_t target = so_thread() / in.layout.heads,
                  head = so_thread() - target * in.layout.heads;
    if (target >= targets)
        return;
    *(target_terms<A> *)so_address(in.terms, head, target) = {
        so_load<A>(so_address(in.normalizers, head, target, 0)),
        so_load<A>(so_address(in.normalizers, head, target, 1)), 0,
        with_query ? so_load<A>(so_address(in.query, head, target)) : 0};
}

/* ---- Launchers ---- */

/* A team's heads are a slab. It takes as many as stay in the cache together, or as many as fit a
 * warp if slabs do not pay. */
static int heads_of_a_team(const so_attention &attention, int head_lanes) {
    const scatterops_array &value = attention.inputs.value;
    const int64_t nodes = so_max(value.rows, attention.inputs.query.rows);
    const int64_t head_bytes =
        nodes * so_row_bytes(&value) * (attention.score == SCATTEROPS_DOT ? 2 : 1);
    const int64_t most = so_power_of_two_lanes(value.outer, SO_WARP / head_lanes);
    if (!so_slabs_pay(nodes, attention.by_dst.runs.length, SO_SLAB_BYTES))
        return (int)most;
    int64_t heads = so_max(1, SO_SLAB_BYTES / SO_VECTOR_BYTES / head_lanes);
    while (heads < most && 2 * heads * head_bytes <= SO_CACHE_BYTES)
        heads *= 2;
    return (int)so_min(heads, most);
}

template <typename Number, typename A = typename Number::accumulator>
static attention_inputs<A> inputs_of(const so_attention &attention) {
    constexpr int vector = Number::vector;
    const scatterops_attention_arrays &arrays = attention.inputs;
    const int64_t packs = so_max(so_ceil_div(arrays.value.inner, vector), BATCH);
    const int key_vector = attention.score == SCATTEROPS_GAT ? 1 : vector;
    const int head_lanes = so_power_of_two_lanes(packs, SO_WARP);
    return {.layout = {.heads = (int)arrays.value.outer,
                       .width = (int)arrays.value.inner,
                       .head_lanes = head_lanes,
                       .team_heads = heads_of_a_team(attention, head_lanes),
                       .chunks = (int)so_ceil_div(packs, head_lanes)},
            .value = so_head_rows_of(arrays.value, vector),
            .key = so_head_rows_of(arrays.key, key_vector),
            .query = so_head_rows_of(arrays.query, key_vector),
            .vector = so_head_rows_of(arrays.vector, vector),
            .bias = so_head_rows_of(arrays.bias),
            .features = so_head_rows_of(arrays.edge_features, vector),
            .normalizers = so_head_rows_of(attention.normalizers),
            .dropout = attention.dropout,
            .factor = (A)attention.factor,
            .dropout_scale = (A)attention.dropout.scale};
}

template <typename Pass>
static scatterops_status launch_pass(so_call *call, const attention_inputs<typename Pass::A> &in,
                                     const so_adjacency &edges, const Pass &pass,
                                     bool writes_edges) {
    const head_layout &layout = in.layout;
    const int lanes = layout.team_heads * layout.head_lanes;
    const int64_t packs = (int64_t)layout.chunks * layout.head_lanes;
    /* The columns are padded, so that every thread takes part in the shuffles. */
    tile_plan plan = {.runs = edges.runs,
                      .sources = so_ids_at(edges.neighbours, false),
                      .source_rows = edges.other_nodes,
                      .packs = packs,
                      .columns = so_ceil_div(layout.heads * packs, lanes) * lanes,
                      .lanes = lanes,
                      .fills_empty = true,
                      .in_slabs = true};
    const bool has_edge_arrays =
        writes_edges || in.bias.data || in.features.data || in.grad_weights.data;
    if (!has_edge_arrays && !in.dropout.seed)
        plan.runs.entry.data = nullptr; /* the edges' numbers need not be read */
    /* float64 has no plain form, which shortens the build. */
    if constexpr (sizeof(typename Pass::A) == sizeof(float))
        if (!has_edge_arrays && layout.width > 0 && layout.chunks == 1 &&
            so_are_plain({in.value, in.key, in.query, in.grad}))
            return launch_tiles(call, plan, plan.columns, attended_edges<Pass, true>{{}, in}, pass);
    return launch_tiles(call, plan, plan.columns, attended_edges<Pass, false>{{}, in}, pass);
}

template <typename Score, typename Number>
static scatterops_status launch(so_call *call, const so_attention_job *job) {
    const so_adjacency &by_dst = job->attention.by_dst;
    const auto in = inputs_of<Number>(job->attention);
    const forward_pass<Score, Number> pass = {{},
                                              in.layout,
                                              so_head_rows_of(job->out, Number::vector),
                                              in.normalizers,
                                              so_head_rows_of(job->weights)};
    SO_TRY(launch_pass(call, in, by_dst, pass, pass.scores.data));
    if (!pass.scores.data)
        return SCATTEROPS_OK;
    const weight_plan plan = {pass.scores,        in.normalizers,  job->targets,
                              by_dst.runs.length, in.layout.heads, by_dst.runs.size};
    return so_launch(call, normalize_weights<typename Number::accumulator>,
                     so_blocks(plan.edges * plan.heads, SO_BLOCK), SO_BLOCK, plan);
}

template <typename Score, typename Number>
static scatterops_status launch(so_call *call, const so_attention_gradient_job *job) {
    typedef typename Number::accumulator A;
    constexpr int V = Number::vector;
    constexpr int64_t term_bytes = sizeof(target_terms<A>);
    const scatterops_attention_arrays &grads = job->grads;
    const int64_t targets = job->attention.by_dst.runs.size;
    auto in = inputs_of<Number>(job->attention);
    in.grad = so_head_rows_of(job->grad, V);
    in.grad_weights = so_head_rows_of(job->grad_weights);
    in.terms = so_head_rows{
        .data = (char *)so_take_workspace(call, in.layout.heads * targets * term_bytes),
        .head_stride = targets * term_bytes,
        .row_stride = term_bytes,
        .narrow_row_stride = term_bytes};
    SO_TRY(so_launch(call, start_target_terms<A>, so_blocks(in.layout.heads * targets, SO_BLOCK),
                     SO_BLOCK, in, targets, !Score::scores_rows));

    pass_by_target<Score, Number> by_target = {
        {}, in.layout, so_head_rows_of(grads.query, V), in.terms};
    by_target.mean_grads.data += offsetof(target_terms<A>, mean_grad);
    const int64_t workspace_used = call->workspace_used;
    SO_TRY(launch_pass(call, in, job->attention.by_dst, by_target, false));
    so_release_workspace(call, workspace_used);

    const pass_by_source<Score, Number> by_source = {
        {},
        in.layout,
        so_head_rows_of(grads.value, V),
        so_head_rows_of(Score::has_vector ? grads.vector : grads.key, V),
        so_head_rows_of(grads.bias),
        so_head_rows_of(grads.edge_features, V)};
    return launch_pass(call, in, job->by_src, by_source,
                       grads.bias.data || grads.edge_features.data);
}

template <typename Job>
static scatterops_status launch_for_score_and_type(so_call *call, const Job *job) {
    const int32_t score = job->attention.score;
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->attention.inputs.value.dtype == SCATTEROPS_##NAME)                                    \
        return score == SCATTEROPS_GAT     ? launch<gat_score, so_##name>(call, job)               \
               : score == SCATTEROPS_GATV2 ? launch<gatv2_score, so_##name>(call, job)             \
                                           : launch<dot_score, so_##name>(call, job);
    SO_FLOATS(NUMBER)
#undef NUMBER
    __builtin_unreachable(); /* the API layer checked it */
}

scatterops_status so_cuda_attention(so_call *call, const so_attention_job *job) {
    return launch_for_score_and_type(call, job);
}

scatterops_status so_cuda_attention_gradients(so_call *call, const so_attention_gradient_job *job) {
    return launch_for_score_and_type(call, job);
}
