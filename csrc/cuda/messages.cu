/* Messages with a weight or a bias for each feature, as policies of the tile kernel. A thread takes
 * the columns of one byte of the mask, in every type. `Node` is the number type of the arrays by
 * node, and `Edge` that of the arrays by edge. */
#include "cuda/heads.cuh"
#include "cuda/reduce.cuh"

enum { V = SO_MASK_COLUMNS };

struct message_shape {
    int heads, width;

    __device__ so_pack_place place_of(const thread_position &self) const {
        return so_place_of<V>(self.outer, self.pack, heads, width);
    }
};

template <bool PLAIN>
static __device__ __forceinline__ uint8_t *mask_byte(const so_head_rows &mask, so_pack_place place,
                                                     uint32_t edge) {
    return (uint8_t *)so_row_address<PLAIN>(mask, place.head, edge, place.first / V);
}

/* Reads the weights or biases of a batch, or repeats `if_absent`. */
template <typename Edge, bool PLAIN>
static __device__ __forceinline__ void
read_operands(so_stored<Edge, V> (&packs)[SO_TILE_BATCH], bool is_given, const so_head_rows &array,
              so_pack_place place, const row_batch &edges, float if_absent) {
    if (is_given)
        return so_read_packs<PLAIN, SO_READ_ONCE>(packs, array, place, edges.at);
#pragma unroll
    for (int at = 0; at < SO_TILE_BATCH; ++at)
        packs[at] = so_repeated<typename Edge::stored, V>(Edge::narrow(if_absent));
}

template <bool PLAIN>
static __device__ __forceinline__ void read_masks(uint32_t (&bits)[SO_TILE_BATCH], bool is_given,
                                                  const so_head_rows &mask, so_pack_place place,
                                                  const row_batch &edges) {
#pragma unroll
    for (int at = 0; at < SO_TILE_BATCH; ++at)
        bits[at] = is_given ? __ldg(mask_byte<PLAIN>(mask, place, edges.at[at])) : UINT8_MAX;
}

/* ---- Policies ---- */

/* The two commonest kinds of message have kernels of their own, for arrays of which so_are_plain
 * holds. They need fewer registers, and so keep more loads in flight. */
enum message_form {
    WEIGHTED, /* weight * x, as in SchNet */
    BIASED,   /* x + bias, with or without a ReLU, as in GINE */
    GENERAL
};

struct message_inputs {
    message_shape shape;
    so_head_rows x, weight, bias;
    so_head_rows given_mask, relu_mask; /* the one is read, and the other written */
    bool relu, caches_mask;
};

/* The Loader of the forward pass. */
template <typename Node, typename Edge, typename Reducer, message_form FORM>
struct messages : message_inputs, unprepared_loader {
    typedef so_partial<Node, Reducer, V> partial;
    typedef tile_index<true> index;
    static constexpr bool PLAIN = FORM != GENERAL;
    static constexpr int blocks_per_sm = PLAIN ? SO_MESSAGE_BLOCKS_PER_SM : 2;
    static constexpr bool can_use_slabs = true;

    template <typename Team>
    __device__ __forceinline__ void reduce(Team &team, const shared &) const {
        const so_pack_place place = shape.place_of(team.self);
        const int length = team.tile.length;
        row_batch edges;
        so_stored<Node, V> rows[SO_TILE_BATCH];
        so_stored<Edge, V> weights[SO_TILE_BATCH], biases[SO_TILE_BATCH];
        uint32_t masks[SO_TILE_BATCH];
        const auto load = [&](int first, row_batch sources) {
            edges = *(const row_batch *)&team.tile.edges[first];
            read_operands<Edge, PLAIN>(weights, PLAIN ? FORM == WEIGHTED : !!weight.data, weight,
                                       place, edges, 1);
            read_operands<Edge, PLAIN>(biases, PLAIN ? FORM == BIASED : !!bias.data, bias, place,
                                       edges, -0.0f);
            so_read_packs<PLAIN>(rows, x, place, sources.at);
            read_masks<PLAIN>(masks, !PLAIN && given_mask.data, given_mask, place, edges);
        };
        reduce_entry_by_entry(team, load, [&](int first, int at, uint32_t) {
            so_values<Node, V> message;
            uint32_t passed = 0;
#pragma unroll
            for (int column = 0; column < V; ++column) {
                const auto value =
                    fma(Edge::widen(weights[at].at[column]), Node::widen(rows[at].at[column]),
                        Edge::widen(biases[at].at[column]));
                /* A NaN passes the ReLU. */
                const bool passes =
                    FORM != WEIGHTED && relu ? !(value <= 0) : masks[at] >> column & 1;
                message.at[column] = passes ? value : 0;
                passed |= passes << column;
            }
            if (FORM != WEIGHTED && relu_mask.data && first + at < length) {
                const uint32_t columns = team.tile.id(first + at) < 0 ? 0 : (1 << place.count) - 1;
                uint8_t *byte = mask_byte<PLAIN>(relu_mask, place, edges.at[at]);
                if (caches_mask)
                    *byte = passed & columns;
                else
                    so_store((char *)byte, (uint8_t)(passed & columns));
            }
            return partial::of_entry(message, edges.at[at]);
        });
    }
};

struct gradient_arguments {
    message_shape shape;
    so_head_rows grad, x, weight, mask, grad_weight, grad_bias;
    so_group_sizes divisors;
};

/* The Loader of the backward pass, which goes by source. On its way it writes those gradients by
 * edge that have all the heads and columns. */
template <typename Node, typename Edge, message_form FORM>
struct masked_gradients : gradient_arguments {
    typedef so_partial<Node, so_reducer_SUM, V> partial;
    typedef tile_index<true> index;
    typedef typename Node::accumulator A;
    static constexpr bool PLAIN = FORM != GENERAL;
    /* The weighted form holds three rows an edge. */
    static constexpr int blocks_per_sm = PLAIN ? SO_MESSAGE_BLOCKS_PER_SM - (FORM == WEIGHTED) : 2;
    static constexpr bool can_use_slabs = true;

    struct shared {
        A reciprocals[SO_TILE_ENTRIES];
    };

    __device__ __forceinline__ void prepare(shared &prepared, const thread_position &,
                                            const index &tile, int count) const {
        if (so_has_sizes(divisors))
            load_reciprocals(prepared.reciprocals, divisors, tile, count);
    }

    template <typename Team>
    __device__ __forceinline__ void reduce(Team &team, const shared &prepared) const {
        const so_pack_place place = shape.place_of(team.self);
        const int length = team.tile.length;
        row_batch edges;
        so_stored<Node, V> grads[SO_TILE_BATCH], rows[SO_TILE_BATCH] = {};
        so_stored<Edge, V> weights[SO_TILE_BATCH];
        uint32_t masks[SO_TILE_BATCH];
        const auto load = [&](int first, row_batch targets) {
            edges = *(const row_batch *)&team.tile.edges[first];
            read_operands<Edge, PLAIN>(weights, PLAIN ? FORM == WEIGHTED : !!weight.data, weight,
                                       place, edges, 1);
            read_masks<PLAIN>(masks, FORM != WEIGHTED && mask.data, mask, place, edges);
            so_read_packs<PLAIN>(grads, grad, place, targets.at);
            if (FORM != BIASED && grad_weight.data) {
                uint32_t sources[SO_TILE_BATCH];
#pragma unroll
                for (int at = 0; at < SO_TILE_BATCH; ++at)
                    sources[at] = max(team.tile.id(first + at), 0);
                so_read_packs<PLAIN>(rows, x, place, sources);
            }
        };
        reduce_entry_by_entry(team, load, [&](int first, int at, uint32_t) {
            const uint32_t passes = team.tile.id(first + at) < 0 ? 0 : masks[at];
            so_values<Node, V> to_x, to_weight;
            so_values<Node, V> to_bias = so_scale<Node, V>(
                grads[at], so_has_sizes(divisors) ? prepared.reciprocals[first + at] : 1);
#pragma unroll
            for (int column = 0; column < V; ++column) {
                const bool is_kept = passes >> column & 1;
                const A value = to_bias.at[column];
                to_x.at[column] = is_kept ? value * Edge::widen(weights[at].at[column]) : 0;
                to_weight.at[column] = is_kept ? value * Node::widen(rows[at].at[column]) : 0;
                to_bias.at[column] = is_kept ? value : 0;
            }
            if (FORM != BIASED && first + at < length)
                so_write_pack<PLAIN>(grad_weight, place, edges.at[at],
                                     so_narrow<Edge, V>(to_weight));
            if (FORM != WEIGHTED && first + at < length)
                so_write_pack<PLAIN>(grad_bias, place, edges.at[at], so_narrow<Edge, V>(to_bias));
            return partial::of_entry(to_x, 0);
        });
    }
};

/* The Writer of both passes. */
struct message_writer : overwriting_writer {
    message_shape shape;
    so_head_rows out, arg;
    bool mean;

    template <typename Node, typename Reducer>
    __device__ __forceinline__ void write(const thread_position &self, int64_t id,
                                          so_partial<Node, Reducer, V> run) const {
        const so_pack_place place = shape.place_of(self);
        if (!Reducer::selects && mean)
            run.divide_by_count();
        so_write_pack(out, place, id, so_narrow<Node, V>(run.values));
        if (Reducer::selects)
            so_write_pack(arg, place, id, run.wide_args());
    }
};

/* ---- The gradients of narrow weights and biases ---- */

struct edge_order_plan : gradient_arguments {
    const int32_t *sources, *targets;
    uint32_t edges, source_count, target_count;
    uint32_t head_packs, row_packs;
};

/* The pass by source would write these rows at random, which is slow if they are narrow. Here a
 * thread takes one pack of an edge, in the caller's order. */
template <typename Node, typename Edge>
static __global__ void __launch_bounds__(SO_BLOCK)
    write_edge_gradients(const __grid_constant__ edge_order_plan plan) {
    typedef typename Node::accumulator A;
    const uint32_t teams = SO_BLOCK / plan.row_packs, team = threadIdx.x / plan.row_packs;
    const uint32_t pack = threadIdx.x % plan.row_packs;
    const so_pack_place place = so_place_of<V>(pack / plan.head_packs, pack % plan.head_packs,
                                               plan.shape.heads, plan.shape.width);
    const uint32_t first = blockIdx.x * teams * SO_TILE_BATCH + team;
    row_batch edges, sources, targets;
    bool is_kept[SO_TILE_BATCH];
#pragma unroll
    for (int at = 0; at < SO_TILE_BATCH; ++at) {
        edges.at[at] = min(first + at * teams, plan.edges - 1);
        const uint32_t target = __ldcs(plan.targets + edges.at[at]);
        /* An ignored edge has -1 at both ends, so a bias needs only the target. */
        const uint32_t source = plan.grad_weight.data ? __ldcs(plan.sources + edges.at[at]) : 0;
        is_kept[at] = target < plan.target_count && source < plan.source_count;
        targets.at[at] = is_kept[at] ? target : 0;
        sources.at[at] = is_kept[at] ? source : 0;
    }
    so_stored<Node, V> grads[SO_TILE_BATCH], rows[SO_TILE_BATCH] = {};
    uint32_t masks[SO_TILE_BATCH];
    read_masks<false>(masks, plan.mask.data, plan.mask, place, edges);
    so_read_packs<false>(grads, plan.grad, place, targets.at);
    if (plan.grad_weight.data)
        so_read_packs<false>(rows, plan.x, place, sources.at);
#pragma unroll
    for (int at = 0; at < SO_TILE_BATCH; ++at) {
        if (team >= teams || first + at * teams >= plan.edges)
            return;
        const A reciprocal =
            so_has_sizes(plan.divisors) ? 1 / (A)so_mean_divisor(plan.divisors, targets.at[at]) : 1;
        so_values<Node, V> to_weight, to_bias = so_scale<Node, V>(grads[at], reciprocal);
#pragma unroll
        for (int element = 0; element < V; ++element) {
            const bool passes = is_kept[at] && masks[at] >> element & 1;
            const A value = to_bias.at[element];
            to_weight.at[element] = passes ? value * Node::widen(rows[at].at[element]) : 0;
            to_bias.at[element] = passes ? value : 0;
        }
        so_write_pack(plan.grad_weight, place, edges.at[at], so_narrow<Edge, V>(to_weight));
        so_write_pack(plan.grad_bias, place, edges.at[at], so_narrow<Edge, V>(to_bias));
    }
}

/* ---- The gradient of a weight or bias that was broadcast ---- */

struct broadcast_plan {
    message_shape shape, out_shape;
    so_head_rows out, grad, mask;
    so_head_rows x; /* optional: a factor, read at the edge's source */
    so_adjacency by_src;
    so_group_sizes divisors;
    int lanes; /* a power of two */
};

/* A team takes one head of `out` for one edge. */
template <typename Node, typename Edge>
static __global__ void __launch_bounds__(SO_BLOCK)
    sum_broadcast_gradient(const __grid_constant__ broadcast_plan plan) {
    typedef typename Node::accumulator A;
    const auto [heads, width] = plan.shape;
    const int lane = threadIdx.x % plan.lanes;
    const int64_t item = so_thread() / plan.lanes, position = item / plan.out_shape.heads;
    const bool exists = position < plan.by_src.runs.length;
    const int64_t place = exists ? position : 0;
    const int first_head = (int)(item - position * plan.out_shape.heads);
    const int64_t source = so_node_at(&plan.by_src, place);
    const int last_head = source < 0 ? 0 : plan.out_shape.heads == 1 ? heads : first_head + 1;
    const uint32_t edge = so_edge_at(&plan.by_src, place);
    const uint32_t sources[] = {(uint32_t)source},
                   targets[] = {(uint32_t)so_neighbour_at(&plan.by_src, place)};
    const A reciprocal =
        so_has_sizes(plan.divisors) ? 1 / (A)so_mean_divisor(plan.divisors, targets[0]) : 1;
    double total = 0; /* which does not drift on a long row */
    for (int64_t pack = lane; exists && pack * V < width; pack += plan.lanes) {
        so_values<Node, V> sums = {};
        for (int head = first_head; head < last_head; ++head) {
            const so_pack_place at = so_place_of<V>(head, pack, heads, width);
            so_stored<Node, V> grad[1],
                x[1] = {so_repeated<typename Node::stored, V>(Node::narrow(1))};
            so_read_packs<false>(grad, plan.grad, at, targets);
            if (plan.x.data)
                so_read_packs<false>(x, plan.x, at, sources);
            const uint32_t passes =
                plan.mask.data ? *mask_byte<false>(plan.mask, at, edge) : UINT8_MAX;
#pragma unroll
            for (int column = 0; column < V; ++column)
                if (passes >> column & 1)
                    sums.at[column] +=
                        reciprocal * Node::widen(grad[0].at[column]) * Node::widen(x[0].at[column]);
        }
        if (plan.out_shape.width == width)
            so_write_pack(plan.out, so_place_of<V>(first_head, pack, heads, width), edge,
                          so_narrow<Edge, V>(sums));
        total += (sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3]);
    }
    A sum = (A)total;
    sum = so_sum_of_lanes(sum, plan.lanes);
    if (exists && lane == 0 && plan.out_shape.width != width)
        *(typename Edge::stored *)so_address(plan.out, first_head, edge) = Edge::narrow(sum);
}

/* ---- Launchers ---- */

static message_shape shape_of(const scatterops_array &array) {
    return {(int)array.outer, (int)array.inner};
}

template <typename Loader>
static scatterops_status launch_messages(so_call *call, const so_message_job *job,
                                         const Loader &loader) {
    const int64_t packs = so_ceil_div(job->x.inner, V), columns = job->x.outer * packs;
    const int pack_bytes = V * so_element_bytes(job->x.dtype);
    const bool has_mask = job->relu || job->mask.data;
    const int slab = slab_lanes(job->x, job->edges.runs.length, pack_bytes,
                                has_mask ? SO_MASK_SLAB_BYTES * pack_bytes : SO_MESSAGE_SLAB_BYTES);
    const tile_plan plan = {.runs = job->edges.runs,
                            .sources = so_ids_at(job->edges.neighbours, false),
                            .source_rows = job->edges.other_nodes,
                            .packs = packs,
                            .columns = columns,
                            .lanes = slab ? slab : so_lanes(columns, SO_TILE_LANES),
                            .fills_empty = true,
                            .in_slabs = slab > 0};
    const message_writer writer = {{},
                                   loader.shape,
                                   so_head_rows_of(job->out, V),
                                   so_head_rows_of(job->arg, V),
                                   job->reduce == SCATTEROPS_MEAN};
    return launch_tiles(call, plan, columns, loader, writer);
}

/* Writing a part of a sector that is not in the L2 cache makes the GPU read it from DRAM, and the
 * mask is written in sorted order, so at random. If its rows are shorter than a sector, clearing it
 * first brings it into the cache, where it then stays. */
static bool pays_to_cache(const scatterops_array &mask) {
    const int64_t row_bytes = mask.outer * mask.inner, bytes = mask.rows * row_bytes;
    const bool has_no_gaps = mask.row_stride == row_bytes &&
                             (mask.inner == 1 || mask.inner_stride == 1) &&
                             (mask.outer == 1 || mask.outer_stride == mask.inner);
    return has_no_gaps && row_bytes < SO_MASK_SLAB_BYTES && bytes >= SO_MASK_CACHE_MIN_BYTES &&
           bytes <= SO_CACHE_BYTES;
}

template <typename Node, typename Edge>
static scatterops_status launch(so_call *call, const so_message_job *job) {
    const so_head_rows mask = so_head_rows_of(job->mask), absent = {};
    const message_inputs in = {.shape = shape_of(job->x),
                               .x = so_head_rows_of(job->x, V),
                               .weight = so_head_rows_of(job->weight, V),
                               .bias = so_head_rows_of(job->bias, V),
                               .given_mask = job->relu ? absent : mask,
                               .relu_mask = job->relu ? mask : absent,
                               .relu = job->relu,
                               .caches_mask = job->relu && pays_to_cache(job->mask)};
    if (in.caches_mask)
        SO_TRY(so_clear(call, job->mask.data, job->mask.rows * job->mask.row_stride));
#define SELECTING(REDUCE, ...)                                                                     \
    if (job->reduce == SCATTEROPS_##REDUCE)                                                        \
        return launch_messages(call, job, messages<Node, Edge, so_reducer_##REDUCE, GENERAL>{in});
    SO_SELECTING_REDUCTIONS(SELECTING, )
#undef SELECTING
    /* float64 has only the general form, which shortens the build. */
    if constexpr (sizeof(typename Node::stored) <= sizeof(float)) {
        const bool is_plain = so_are_plain({in.x, in.weight, in.bias, mask}) && !in.given_mask.data;
        if (is_plain && in.weight.data && !in.bias.data && !in.relu)
            return launch_messages(call, job, messages<Node, Edge, so_reducer_SUM, WEIGHTED>{in});
        if (is_plain && in.bias.data && !in.weight.data)
            return launch_messages(call, job, messages<Node, Edge, so_reducer_SUM, BIASED>{in});
    }
    return launch_messages(call, job, messages<Node, Edge, so_reducer_SUM, GENERAL>{in});
}

/* Whether the rows by edge are narrow and outgrow the cache, while those by node mostly stay. */
template <typename Edge>
static bool writes_in_edge_order(const so_message_gradient_job *job) {
    const scatterops_array &grad = job->to_x.x;
    const int64_t node_bytes = (grad.rows + job->x.rows) * grad.outer * so_row_bytes(&grad);
    const int64_t edge_row_bytes = grad.outer * grad.inner * sizeof(typename Edge::stored);
    return edge_row_bytes <= SO_EDGE_ORDER_ROW_BYTES && node_bytes <= SO_EDGE_ORDER_NODE_BYTES &&
           job->to_x.edges.runs.length * edge_row_bytes > SO_CACHE_BYTES;
}

template <typename Node, typename Edge>
static scatterops_status launch_in_edge_order(so_call *call, const so_message_gradient_job *job,
                                              const gradient_arguments &arrays) {
    const so_adjacency &by_src = job->to_x.edges;
    edge_order_plan plan = {arrays, job->sources, job->targets};
    plan.edges = by_src.runs.length;
    plan.source_count = by_src.runs.size;
    plan.target_count = by_src.other_nodes;
    plan.head_packs = so_blocks(arrays.shape.width, V);
    plan.row_packs = arrays.shape.heads * plan.head_packs;
    return so_launch(call, write_edge_gradients<Node, Edge>,
                     so_blocks(plan.edges, SO_BLOCK / plan.row_packs * SO_TILE_BATCH), SO_BLOCK,
                     plan);
}

template <typename Node, typename Edge>
static scatterops_status launch(so_call *call, const so_message_gradient_job *job) {
    const so_message_job *to_x = &job->to_x;
    gradient_arguments arrays = {.shape = shape_of(to_x->x),
                                 .grad = so_head_rows_of(to_x->x, V),
                                 .x = so_head_rows_of(job->x, V),
                                 .weight = so_head_rows_of(to_x->weight, V),
                                 .mask = so_head_rows_of(to_x->mask),
                                 .divisors = to_x->divisors};
    for (const bool is_weight : {true, false}) {
        const scatterops_array &out = is_weight ? job->grad_weight : job->grad_bias;
        if (!out.data)
            continue;
        if (out.outer == to_x->x.outer && out.inner == to_x->x.inner) {
            (is_weight ? arrays.grad_weight : arrays.grad_bias) = so_head_rows_of(out, V);
            continue;
        }
        const broadcast_plan plan = {
            .shape = arrays.shape,
            .out_shape = shape_of(out),
            .out = so_head_rows_of(out, V),
            .grad = arrays.grad,
            .mask = arrays.mask,
            .x = is_weight ? arrays.x : so_head_rows(),
            .by_src = to_x->edges,
            .divisors = to_x->divisors,
            .lanes = so_power_of_two_lanes(so_ceil_div(to_x->x.inner, 2 * V), SO_WARP)};
        SO_TRY(so_launch(call, sum_broadcast_gradient<Node, Edge>,
                         so_blocks(out.rows * out.outer * plan.lanes, SO_BLOCK), SO_BLOCK, plan));
    }
    if ((arrays.grad_weight.data || arrays.grad_bias.data) && writes_in_edge_order<Edge>(job)) {
        SO_TRY((launch_in_edge_order<Node, Edge>(call, job, arrays)));
        arrays.grad_weight = arrays.grad_bias = so_head_rows();
    }
    if (!to_x->out.data && !arrays.grad_weight.data && !arrays.grad_bias.data)
        return SCATTEROPS_OK;
    if constexpr (sizeof(typename Node::stored) <= sizeof(float)) {
        const bool is_plain = so_are_plain({arrays.grad, arrays.x, arrays.weight, arrays.mask,
                                            arrays.grad_weight, arrays.grad_bias});
        if (is_plain && arrays.weight.data && !arrays.mask.data && !arrays.grad_bias.data)
            return launch_messages(call, to_x, masked_gradients<Node, Edge, WEIGHTED>{arrays});
        if (is_plain && !arrays.weight.data && !arrays.grad_weight.data)
            return launch_messages(call, to_x, masked_gradients<Node, Edge, BIASED>{arrays});
    }
    return launch_messages(call, to_x, masked_gradients<Node, Edge, GENERAL>{arrays});
}

template <typename Job>
static scatterops_status launch_for_types(so_call *call, const Job *job,
                                          const so_message_job *types) {
#define NUMBER(NAME, name, ...)                                                                    \
    if (types->edge_dtype == SCATTEROPS_##NAME) {                                                  \
        typedef std::conditional_t<so_##name::is_half, so_float32, so_##name> Wide;                \
        if (types->x.dtype != types->edge_dtype)                                                   \
            return launch<Wide, so_##name>(call, job);                                             \
        return launch<so_##name, so_##name>(call, job);                                            \
    }
    SO_FLOATS(NUMBER)
#undef NUMBER
    __builtin_unreachable(); /* the API layer checked both */
}

scatterops_status so_cuda_reduce_messages(so_call *call, const so_message_job *job) {
    return launch_for_types(call, job, job);
}

scatterops_status so_cuda_message_gradients(so_call *call, const so_message_gradient_job *job) {
    return launch_for_types(call, job, &job->to_x);
}
