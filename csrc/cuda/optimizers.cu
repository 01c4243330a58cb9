/* An optimizer's step. A team of threads within a warp takes one row, with its state. */
#include "cuda/rows.cuh"

struct step_plan {
    so_rows table, squares, means, grad;
    so_entries rows;
    int64_t width, packs;
    int lane_bits;      /* log2 of the threads in a team */
    bool has_wide_grad; /* float32, beside a half table */
    so_step_constants constants;
    const int64_t *seed;
    so_fault_recorder recorder;
};

#define NUMBER(NAME, name, T, A, ...)                                                              \
    struct stepping_##name : so_##name {                                                           \
        static constexpr auto stepped = so_stepped_##A;                                            \
        static constexpr auto row_square = so_row_square_##A;                                      \
        static __device__ T round_randomly(A value, float uniform) {                               \
            return so_round_randomly_##name(value, uniform);                                       \
        }                                                                                          \
    };
SO_FLOATS(NUMBER)
#undef NUMBER

/* ---- Kernels ---- */

template <typename Number, int V>
static __device__ __forceinline__ so_values<Number, V> grad_at(const step_plan &plan, int64_t place,
                                                               int64_t pack) {
    return so_read_out<Number, V>(so_address(plan.grad, 0, place, pack), plan.has_wide_grad);
}

/* Updates the state of row-wise Adagrad, and returns it. The whole warp calls this; a team that has
 * no row passes -1. */
template <typename Number, int V>
static __device__ __forceinline__ auto step_row_square(const step_plan &plan, int64_t place,
                                                       int64_t row, int lane) {
    typedef typename Number::accumulator A;
    const int lanes = 1 << plan.lane_bits;
    A *state = (A *)so_address(plan.squares, 0, row, 0);
    A square = row >= 0 && lane == 0 ? *state : 0;
    double sum = 0;
    for (int64_t pack = lane; row >= 0 && pack < plan.packs; pack += lanes) {
        const so_values<Number, V> grads = grad_at<Number, V>(plan, place, pack);
#pragma unroll
        for (int at = 0; at < V; ++at)
            sum += (double)grads.at[at] * grads.at[at];
    }
    sum = so_sum_of_lanes(sum, lanes);
    if (row >= 0 && lane == 0)
        *state = square = Number::row_square(&plan.constants, square, sum, plan.width);
    return __shfl_sync(UINT32_MAX, square, 0, lanes);
}

template <typename Number, int V>
static __device__ __forceinline__ so_stored<Number, V>
round_randomly(const step_plan &plan, so_values<Number, V> values, int64_t row, int64_t pack) {
    if (!Number::is_half || !plan.seed)
        return so_narrow<Number, V>(values);
    so_stored<Number, V> stored;
    uint64_t draw = 0;
#pragma unroll
    for (int at = 0; at < V; ++at) {
        if (at % SO_COLUMNS_PER_DRAW == 0)
            draw = so_draw(*plan.seed, row, plan.width, pack * V + at);
        stored.at[at] = Number::round_randomly(values.at[at], so_uniform(draw, V > 1 ? at : pack));
    }
    return stored;
}

template <typename Number, int V, int32_t OPTIMIZER>
static __global__ void __launch_bounds__(SO_BLOCK)
    step_rows(const __grid_constant__ step_plan plan) {
    typedef so_values<Number, V> values_type;
    const int lanes = 1 << plan.lane_bits, lane = threadIdx.x & (lanes - 1);
    const int64_t place = so_thread() >> plan.lane_bits;
    int64_t row = -1;
    if (place < plan.rows.length) {
        const so_index_error error = so_check_rising_id(plan.rows.group, place, plan.rows.size);
        row = so_record_fault(plan.recorder, error) ? -1 : error.value;
    }
    values_type squares = {}, means = {};
    if (OPTIMIZER == SCATTEROPS_ROWWISE_ADAGRAD)
        squares = so_repeated<typename Number::accumulator, V>(
            step_row_square<Number, V>(plan, place, row, lane));
#pragma unroll 1
    for (int64_t pack = lane; row >= 0 && pack < plan.packs; pack += lanes) {
        char *in_table = so_address(plan.table, 0, row, pack);
        char *in_squares = so_address(plan.squares, 0, row, pack);
        char *in_means = so_address(plan.means, 0, row, pack);
        const values_type grads = grad_at<Number, V>(plan, place, pack);
        values_type values = so_read_out<Number, V>(in_table, false);
        if (SO_HAS_SQUARES(OPTIMIZER))
            squares = *(const values_type *)in_squares;
        if (SO_HAS_MEANS(OPTIMIZER))
            means = *(const values_type *)in_means;
#pragma unroll
        for (int at = 0; at < V; ++at)
            values.at[at] = Number::stepped(OPTIMIZER, &plan.constants, values.at[at], grads.at[at],
                                            &squares.at[at], &means.at[at]);
        so_store(in_table, round_randomly<Number, V>(plan, values, row, pack));
        if (SO_HAS_SQUARES(OPTIMIZER))
            so_store(in_squares, squares);
        if (SO_HAS_MEANS(OPTIMIZER))
            so_store(in_means, means);
    }
}

/* ---- Launchers ---- */

template <typename Number, int V>
static scatterops_status launch_step(so_call *call, const so_optimizer_job *job) {
    step_plan plan = {.table = so_rows_of(job->table, V),
                      .squares = so_rows_of(job->squares, V),
                      .means = so_rows_of(job->means, V),
                      .grad = so_rows_of(job->grad, V),
                      .rows = job->rows,
                      .width = job->table.inner,
                      .packs = job->table.inner / V,
                      .has_wide_grad = job->grad.dtype != job->table.dtype,
                      .constants = job->constants,
                      .seed = job->seed,
                      .recorder = so_fault_recorder_of(call)};
    plan.lane_bits = __builtin_ctz(so_power_of_two_lanes(plan.packs, SO_WARP));
    const unsigned blocks = so_blocks(job->rows.length << plan.lane_bits, SO_BLOCK);
#define OPTIMIZER(NAME, ...)                                                                       \
    if (job->optimizer == SCATTEROPS_##NAME)                                                       \
        return so_launch(call, step_rows<Number, V, SCATTEROPS_##NAME>, blocks, SO_BLOCK, plan);
    SO_OPTIMIZERS(OPTIMIZER, )
#undef OPTIMIZER
    __builtin_unreachable(); /* the API layer checked it */
}

scatterops_status so_cuda_optimizer_step(so_call *call, const so_optimizer_job *job) {
    const auto packs = [&](int vector) {
        return so_can_vectorize(job->table, vector) && so_can_vectorize(job->grad, vector) &&
               so_can_vectorize(job->means, vector) &&
               (!SO_HAS_SQUARES(job->optimizer) || so_can_vectorize(job->squares, vector));
    };
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->table.dtype == SCATTEROPS_##NAME)                                                     \
        return packs(so_##name::vector)                                                            \
                   ? launch_step<stepping_##name, so_##name::vector>(call, job)                    \
                   : launch_step<stepping_##name, 1>(call, job);
    SO_FLOATS(NUMBER)
#undef NUMBER
    __builtin_unreachable(); /* the API layer checked it */
}
