/* Message passing: copying the edges, and SDDMM. */
#define SO_VECTOR_LOOPS
#include "cpu/row_loops.h"

SO_CPU_TASK(copy_edge_task, so_copy_edges_job, so_copy_edge)

scatterops_status so_cpu_copy_edges(so_call *call, const so_copy_edges_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    SO_TRY(so_cpu_check_ids_as(call, &job->ends[0], SO_SRC_OUT_OF_RANGE));
    SO_TRY(so_cpu_check_ids_as(call, &job->ends[1], SO_DST_OUT_OF_RANGE));
    return so_cpu_for(call, job->ends[0].length, SO_ELEMENTS_PER_TASK, copy_edge_task, job);
}

/* partial sums, fixed so that every instruction set adds in the same order */
enum { LANES = 8, BLOCK = LANES * SO_DOT_BLOCK };

#define NUMBER(NAME, name, T, A, widen, ...)                                                       \
    static inline __attribute__((always_inline))                                                   \
    A block_dot_##name(const T *a, int64_t a_step, const T *b, int64_t b_step, int64_t count) {    \
        A sums[LANES] = {0};                                                                       \
        int64_t at = 0;                                                                            \
        for (; at + LANES <= count; at += LANES)                                                   \
            for (int lane = 0; lane < LANES; ++lane)                                               \
                sums[lane] += (A)widen(a[(at + lane) * a_step]) * widen(b[(at + lane) * b_step]);  \
        A total = 0;                                                                               \
        for (; at < count; ++at)                                                                   \
            total += (A)widen(a[at * a_step]) * widen(b[at * b_step]);                             \
        for (int lane = 0; lane < LANES; ++lane)                                                   \
            total += sums[lane];                                                                   \
        return total;                                                                              \
    }                                                                                              \
                                                                                                   \
    static inline __attribute__((always_inline))                                                   \
    A dot_##name(const T *a, int64_t a_step, const T *b, int64_t b_step, int64_t count) {          \
        double total = 0;                                                                          \
        for (int64_t at = 0; at < count; at += BLOCK)                                              \
            total += block_dot_##name(a + at * a_step, a_step, b + at * b_step, b_step,            \
                                      so_min(count - at, BLOCK));                                  \
        return (A)total;                                                                           \
    }                                                                                              \
                                                                                                   \
    SO_VECTORISED static void dots_##name(const so_sddmm_job *job, int64_t edge, int64_t group,    \
                                          int64_t row) {                                           \
        const int64_t width = group < 0 ? 0 : job->x.inner / job->out.inner;                       \
        const int64_t a_step = job->at_dst.inner_stride;                                           \
        const int64_t b_step = job->x.inner_stride;                                                \
        for (int64_t head = 0; head < job->out.inner; ++head) {                                    \
            const T *a =                                                                           \
                width ? (const T *)so_address(&job->at_dst, 0, group, head * width) : NULL;        \
            const T *b = width ? (const T *)so_address(&job->x, 0, row, head * width) : NULL;      \
            const A product = a_step == 1 && b_step == 1                                           \
                                  ? dot_##name(a, 1, b, 1, width)                                  \
                                  : dot_##name(a, a_step, b, b_step, width);                       \
            *(A *)so_address(&job->out, 0, edge, head) =                                           \
                so_mean_##A(product, so_sddmm_divisor(job, group));                                \
        }                                                                                          \
    }
SO_FLOATS(NUMBER) /* NOLINT(bugprone-macro-parentheses) */
#undef NUMBER

static void sddmm_task(int64_t first, int64_t last, void *state) {
    const so_sddmm_job *job = state;
    const int64_t fetched = so_min(so_row_bytes(&job->x), SO_PREFETCH_BYTES);
    const int64_t ahead = job->x.data ? so_rows_ahead(so_max(fetched, 1)) : last;
    for (int64_t place = first; place < last; ++place) {
        const int64_t row = so_safe_group(job->neighbours[place], job->x.rows);
        const int64_t group = so_safe_group(so_get(job->runs.group, place), job->runs.size);
        if (place + ahead < last)
            so_prefetch(so_address(&job->x, 0,
                                   so_safe_entry(job->neighbours[place + ahead], job->x.rows), 0),
                        fetched);
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->x.dtype == SCATTEROPS_##NAME)                                                         \
        dots_##name(job, so_row_at(&job->runs, place), row < 0 ? -1 : group, row);
        SO_FLOATS(NUMBER)
#undef NUMBER
    }
}

scatterops_status so_cpu_sddmm(so_call *call, const so_sddmm_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    return so_cpu_for(call, job->runs.length, so_ceil_div(SO_ELEMENTS_PER_TASK, job->x.inner + 1),
                      sddmm_task, job);
}
