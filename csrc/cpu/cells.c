/* Points to cells, and cells to places. */
#include "cpu/cpu.h"

enum { ROWS_PER_TASK = SO_ELEMENTS_PER_TASK / 4 };

SO_CPU_TASK(locate_task, so_locate_job, so_locate)

scatterops_status so_cpu_locate(so_call *call, const so_locate_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    return so_cpu_for(call, job->out.rows, ROWS_PER_TASK, locate_task, job);
}

typedef struct ravel_check {
    const so_ravel_job *job;
    bool bad;
} ravel_check;

static void check_task(int64_t first, int64_t last, void *state) {
    ravel_check *check = state;
    for (int64_t row = first; row < last; ++row)
        if (so_ravel(check->job, row).kind)
            __atomic_store_n(&check->bad, true, __ATOMIC_RELAXED);
}

static inline void ravel(const so_ravel_job *job, int64_t row) {
    so_set(job->out, row, so_ravel(job, row).value);
}

SO_CPU_TASK(ravel_task, so_ravel_job, ravel)

scatterops_status so_cpu_ravel(so_call *call, const so_ravel_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    ravel_check check = {job, false};
    SO_TRY(so_cpu_for(call, job->coords.rows, ROWS_PER_TASK, check_task, &check));
    for (int64_t row = 0; check.bad && row < job->coords.rows; ++row)
        if (so_ravel(job, row).kind)
            return so_fail_finding(call->label, so_ravel(job, row));
    return so_cpu_for(call, job->coords.rows, ROWS_PER_TASK, ravel_task, job);
}
