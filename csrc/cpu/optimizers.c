/* An optimizer's step. A row is taken in segments, as contiguous values of the accumulator's type.
 */
#define SO_VECTOR_LOOPS
#include "cpu/doubles.h"
#include "cpu/row_loops.h"

enum { LANES = 8 }; /* partial sums, fixed so that every instruction set adds in the same order */

static inline double sum_of_squares(const scatterops_array *grad, int64_t row) {
    double sums[LANES] = {0};
    for (int64_t first = 0; first < grad->inner; first += SO_MAX_ACCUMULATORS) {
        double values[SO_MAX_ACCUMULATORS + LANES];
        const int64_t count = so_min(SO_MAX_ACCUMULATORS, grad->inner - first);
        so_read_segment(values, grad, row, (so_segment){0, first, count});
        memset(values + count, 0, LANES * sizeof *values);
        for (int64_t at = 0; at < count; at += LANES)
            for (int lane = 0; lane < LANES; ++lane)
                sums[lane] += values[at + lane] * values[at + lane];
    }
    double total = 0;
    for (int lane = 0; lane < LANES; ++lane)
        total += sums[lane];
    return total;
}

/* For each column of a segment, the number that decides which way it is rounded. */
static inline void draw_uniforms(float *uniforms, const so_optimizer_job *job, int64_t row,
                                 so_segment columns) {
    for (int64_t at = 0; at < columns.count; at += SO_COLUMNS_PER_DRAW) {
        const uint64_t draw =
            so_draw(job->seed ? *job->seed : 0, row, job->table.inner, columns.first + at);
        for (int part = 0; part < SO_COLUMNS_PER_DRAW; ++part)
            uniforms[at + part] = job->seed ? so_uniform(draw, part) : 1;
    }
}

/* The first element of a segment, in an array that may be absent. */
static inline void *start_of(const scatterops_array *array, int64_t row, so_segment columns) {
    return array->data ? so_address(array, 0, row, columns.first) : NULL;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types */

/* `optimizer` and `is_contiguous` are constants where this is inlined, so its loop vectorises. */
#define NUMBER(NAME, name, T, A, widen, ...)                                                       \
    static inline void step_segment_##name(const so_optimizer_job *job, int32_t optimizer,         \
                                           bool is_contiguous, int64_t place, int64_t row,         \
                                           so_segment columns, A row_square) {                     \
        so_accumulators grads;                                                                     \
        grads.width = (int)columns.count;                                                          \
        const so_columns grad = so_columns_of(&job->grad, 0, columns.first, &so_one);              \
        so_loops[job->grad.dtype].load(&grads, &grad, place);                                      \
        float uniforms[SO_MAX_ACCUMULATORS];                                                       \
        if (sizeof(T) < sizeof(A))                                                                 \
            draw_uniforms(uniforms, job, row, columns);                                            \
        T *restrict values = start_of(&job->table, row, columns);                                  \
        A *restrict squares =                                                                      \
            SO_HAS_SQUARES(optimizer) ? start_of(&job->squares, row, columns) : NULL;              \
        A *restrict means = start_of(&job->means, row, columns);                                   \
        const int64_t value_step = is_contiguous ? 1 : job->table.inner_stride;                    \
        const int64_t square_step = is_contiguous ? 1 : job->squares.inner_stride;                 \
        const int64_t mean_step = is_contiguous ? 1 : job->means.inner_stride;                     \
        const so_step_constants constants = job->constants;                                        \
        for (int64_t at = 0; at < columns.count; ++at) {                                           \
            const A value = so_stepped_##A(                                                        \
                optimizer, &constants, widen(values[at * value_step]), grads.values.as_##A[at],    \
                SO_HAS_SQUARES(optimizer) ? &squares[at * square_step] : &row_square,              \
                SO_HAS_MEANS(optimizer) ? &means[at * mean_step] : NULL);                          \
            values[at * value_step] = so_round_randomly_##name(value, uniforms[at]);               \
        }                                                                                          \
    }                                                                                              \
                                                                                                   \
    static inline void step_row_##name(const so_optimizer_job *job, int32_t optimizer,             \
                                       int64_t place, int64_t row) {                               \
        const int64_t width = job->table.inner;                                                    \
        const bool is_contiguous = job->table.inner_stride == 1 &&                                 \
                                   job->squares.inner_stride <= 1 && job->means.inner_stride <= 1; \
        A row_square = 0;                                                                          \
        if (optimizer == SCATTEROPS_ROWWISE_ADAGRAD) {                                             \
            A *state = (A *)so_address(&job->squares, 0, row, 0);                                  \
            row_square = *state = so_row_square_##A(&job->constants, *state,                       \
                                                    sum_of_squares(&job->grad, place), width);     \
        }                                                                                          \
        for (int64_t first = 0; first < width; first += SO_MAX_ACCUMULATORS) {                     \
            const so_segment columns = {0, first, so_min(SO_MAX_ACCUMULATORS, width - first)};     \
            if (is_contiguous)                                                                     \
                step_segment_##name(job, optimizer, true, place, row, columns, row_square);        \
            else                                                                                   \
                step_segment_##name(job, optimizer, false, place, row, columns, row_square);       \
        }                                                                                          \
    }
SO_FLOATS(NUMBER)
#undef NUMBER

/* NOLINTEND(bugprone-macro-parentheses) */

SO_CPU_VECTORISED_TASK step_task(int64_t first, int64_t last, void *state) {
    const so_optimizer_job job = *(const so_optimizer_job *)state;
    const int64_t ahead =
        so_rows_ahead(so_min(so_max(so_row_bytes(&job.table), 1), SO_PREFETCH_BYTES));
    for (int64_t place = first; place < last; ++place) {
        const int64_t row = so_get(job.rows.group, place);
        if (row < 0)
            break;
        const int64_t soon = so_max(so_get(job.rows.group, so_min(place + ahead, last - 1)), 0);
        so_prefetch_row(&job.table, soon);
        so_prefetch_row(&job.squares, soon);
        so_prefetch_row(&job.means, soon);
#define OPTIMIZER(OPTIMIZER_NAME, NAME, name)                                                      \
    if (job.table.dtype == SCATTEROPS_##NAME && job.optimizer == SCATTEROPS_##OPTIMIZER_NAME)      \
        step_row_##name(&job, SCATTEROPS_##OPTIMIZER_NAME, place, row);
#define NUMBER(NAME, name, ...) SO_OPTIMIZERS(OPTIMIZER, NAME, name)
        SO_FLOATS(NUMBER)
#undef NUMBER
#undef OPTIMIZER
    }
}

scatterops_status so_cpu_optimizer_step(so_call *call, const so_optimizer_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    const so_entries *rows = &job->rows;
    for (int64_t place = 0; rows->group.data && place < rows->length; ++place) {
        const so_index_error error = so_check_rising_id(rows->group, place, rows->size);
        if (error.kind)
            return so_fail_index(call->label, error);
    }
    return so_cpu_for_rows(call, rows->length, &job->grad, step_task, job);
}
