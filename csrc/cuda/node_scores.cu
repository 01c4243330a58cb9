/* GAT's scores by node, from its two vectors. See so_node_score_job. */
#include "cuda/heads.cuh"

struct score_plan {
    int heads, width;
    uint32_t nodes;
    int lanes; /* threads in a team: a power of two, within a warp */
    so_head_rows value, vectors[SO_ENDS], scores[SO_ENDS];

    /* Only for the gradients. Each block takes a chunk of the nodes. */
    so_head_rows grad_value, grad_vectors[SO_ENDS];
    int64_t packs; /* in a head */
    uint32_t chunks, chunk_nodes;
    void *parts; /* of the vectors' gradients: [SO_ENDS, heads, width, chunks] */
};

template <typename T, int V>
static __device__ __forceinline__ so_pack<T, V> read_pack(const so_head_rows &array,
                                                          so_pack_place place, uint32_t row) {
    so_pack<T, V> packs[1];
    const uint32_t rows[] = {row};
    so_read_packs<false>(packs, array, place, rows);
    return packs[0];
}

/* ---- Kernels ---- */

/* A team takes one head of one node. */
template <typename Number>
static __global__ void __launch_bounds__(SO_BLOCK)
    score_nodes(const __grid_constant__ score_plan plan) {
    typedef typename Number::accumulator A;
    constexpr int V = Number::vector;
    const int64_t item = so_thread() / plan.lanes, node = item / plan.heads;
    const int head = (int)(item - node * plan.heads), lane = threadIdx.x % plan.lanes;
    A sums[SO_ENDS] = {};
    for (int64_t pack = lane; node < plan.nodes && pack * V < plan.width; pack += plan.lanes) {
        const so_pack_place place = so_place_of<V>(head, pack, plan.heads, plan.width);
        const auto row = read_pack<typename Number::stored, V>(plan.value, place, node);
#pragma unroll
        for (int end = 0; end < SO_ENDS; ++end) {
            const auto vector = read_pack<A, V>(plan.vectors[end], place, 0);
#pragma unroll
            for (int at = 0; at < V; ++at)
                sums[end] = fma(Number::widen(row.at[at]), vector.at[at], sums[end]);
        }
    }
#pragma unroll
    for (int end = 0; end < SO_ENDS; ++end) {
        const A score = so_sum_of_lanes(sums[end], plan.lanes);
        if (lane == 0 && node < plan.nodes)
            *(A *)so_address(plan.scores[end], head, node) = score;
    }
}

/* A block takes a chunk of the nodes, and one pack for each lane. Its teams share the nodes. */
template <typename Number>
static __global__ void __launch_bounds__(SO_BLOCK)
    differentiate_chunks(const __grid_constant__ score_plan plan) {
    typedef typename Number::accumulator A;
    typedef typename Number::stored Stored;
    constexpr int V = Number::vector;
    __shared__ A team_sums[SO_ENDS][V][SO_BLOCK];
    const int lane = threadIdx.x % plan.lanes, team = threadIdx.x / plan.lanes;
    const uint32_t teams = SO_BLOCK / plan.lanes, chunk = blockIdx.x % plan.chunks;
    const int64_t column = (int64_t)(blockIdx.x / plan.chunks) * plan.lanes + lane;
    const so_pack_place place =
        so_place_of<V>(column / plan.packs, column % plan.packs, plan.heads, plan.width);
    so_values<Number, V> vectors[SO_ENDS], sums[SO_ENDS] = {};
#pragma unroll
    for (int end = 0; end < SO_ENDS; ++end)
        vectors[end] = read_pack<A, V>(plan.vectors[end], place, 0);

    const uint32_t last = min((chunk + 1) * plan.chunk_nodes, plan.nodes);
    for (uint32_t node = chunk * plan.chunk_nodes + team; place.count && node < last;
         node += teams) {
        const auto row = read_pack<Stored, V>(plan.value, place, node);
        so_values<Number, V> grad = {};
#pragma unroll
        for (int at = 0; at < V; ++at) /* plain loads, as this kernel writes the array too */
            if (plan.grad_value.data && at < place.count)
                grad.at[at] = Number::widen(
                    *(Stored *)so_address(plan.grad_value, place.head, node, place.first + at));
#pragma unroll
        for (int end = 0; end < SO_ENDS; ++end) {
            const A to_score = so_load<A>(so_address(plan.scores[end], place.head, node));
#pragma unroll
            for (int at = 0; at < V; ++at) {
                grad.at[at] = fma(to_score, vectors[end].at[at], grad.at[at]);
                sums[end].at[at] = fma(to_score, Number::widen(row.at[at]), sums[end].at[at]);
            }
        }
        so_write_pack(plan.grad_value, place, node, so_narrow<Number, V>(grad));
    }

#pragma unroll
    for (int at = 0; at < SO_ENDS * V; ++at)
        team_sums[at / V][at % V][threadIdx.x] = sums[at / V].at[at % V];
    __syncthreads();
    for (int item = team; item < SO_ENDS * place.count; item += teams) {
        const int end = item % SO_ENDS, at = item / SO_ENDS;
        A sum = 0;
        for (int thread = lane; thread < SO_BLOCK; thread += plan.lanes)
            sum += team_sums[end][at][thread];
        const int64_t element = ((int64_t)end * plan.heads + place.head) * plan.width;
        ((A *)plan.parts)[(element + place.first + at) * plan.chunks + chunk] = sum;
    }
}

/* A warp adds up the parts of one element of a vector's gradient. */
template <typename A>
static __global__ void __launch_bounds__(SO_BLOCK)
    add_chunks(const __grid_constant__ score_plan plan) {
    const int64_t element = so_thread() / SO_WARP, row = element / plan.width;
    if (row >= SO_ENDS * (int64_t)plan.heads)
        return;
    const so_head_rows &out = plan.grad_vectors[row / plan.heads];
    A sum = 0;
    for (uint32_t chunk = threadIdx.x % SO_WARP; chunk < plan.chunks; chunk += SO_WARP)
        sum += ((const A *)plan.parts)[element * plan.chunks + chunk];
    sum = so_sum_of_lanes(sum, SO_WARP);
    if (out.data && threadIdx.x % SO_WARP == 0)
        *(A *)so_address(out, row % plan.heads, 0, element % plan.width) = sum;
}

/* ---- Launchers ---- */

template <typename Number>
static scatterops_status launch(so_call *call, const so_node_score_job *job, bool is_backward) {
    typedef typename Number::accumulator A;
    constexpr int V = Number::vector;
    const scatterops_array &value = job->value;
    score_plan plan = {.heads = (int)value.outer,
                       .width = (int)value.inner,
                       .nodes = (uint32_t)value.rows,
                       .value = so_head_rows_of(value, V),
                       .grad_value = so_head_rows_of(job->grad_value, V),
                       .packs = so_ceil_div(value.inner, V)};
    for (int end = 0; end < SO_ENDS; ++end) {
        plan.vectors[end] = so_head_rows_of(job->vectors[end], V);
        plan.scores[end] = so_head_rows_of(job->scores[end]);
        plan.grad_vectors[end] = so_head_rows_of(job->grad_vectors[end]);
    }
    if (!is_backward) {
        plan.lanes = so_power_of_two_lanes(plan.packs, SO_WARP);
        return so_launch(call, score_nodes<Number>,
                         so_blocks(value.rows * value.outer * plan.lanes, SO_BLOCK), SO_BLOCK,
                         plan);
    }
    const int64_t columns = value.outer * plan.packs;
    const int64_t elements = SO_ENDS * value.outer * value.inner;
    plan.lanes = so_power_of_two_lanes(columns, SO_WARP);
    plan.chunk_nodes = (uint32_t)so_score_chunk_nodes(value.rows);
    plan.chunks = so_blocks(value.rows, plan.chunk_nodes);
    plan.parts = so_take_workspace(call, elements * plan.chunks * sizeof(A));
    SO_TRY(so_launch(call, differentiate_chunks<Number>,
                     plan.chunks * so_blocks(columns, plan.lanes), SO_BLOCK, plan));
    return so_launch(call, add_chunks<A>, so_blocks(elements * SO_WARP, SO_BLOCK), SO_BLOCK, plan);
}

static scatterops_status launch_for_type(so_call *call, const so_node_score_job *job,
                                         bool is_backward) {
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->value.dtype == SCATTEROPS_##NAME)                                                     \
        return launch<so_##name>(call, job, is_backward);
    SO_FLOATS(NUMBER)
#undef NUMBER
    __builtin_unreachable(); /* the API layer checked it */
}

scatterops_status so_cuda_score_nodes(so_call *call, const so_node_score_job *job) {
    return launch_for_type(call, job, false);
}

scatterops_status so_cuda_node_score_gradients(so_call *call, const so_node_score_job *job) {
    return launch_for_type(call, job, true);
}
