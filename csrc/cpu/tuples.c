/* Tuples of coordinates to ids. */
#include "cpu/cpu.h"

enum { TUPLES_PER_TASK = SO_ELEMENTS_PER_TASK / 4 };

static inline int64_t place_of(const so_tuples *tuples, int64_t tuple) {
    int64_t place = 0;
    for (int64_t dim = 0; dim < tuples->coords.inner; ++dim)
        place = so_take_coord(tuples, place, dim, so_get(so_row_of(&tuples->coords, tuple), dim));
    return place;
}

typedef struct tuple_check {
    const so_tuples *tuples;
    bool bad;
} tuple_check;

static void check_task(int64_t first, int64_t last, void *state) {
    tuple_check *check = state;
    const so_tuples tuples = *check->tuples;
    for (int64_t tuple = first; tuple < last; ++tuple)
        if (place_of(&tuples, tuple) < 0 && so_judge_tuple(&tuples, tuple).kind)
            __atomic_store_n(&check->bad, true, __ATOMIC_RELAXED);
}

static inline void ravel(const so_ravel_job *job, int64_t tuple) {
    so_set(job->out, tuple, so_named_row(&job->tuples, tuple, place_of(&job->tuples, tuple)));
}

SO_CPU_TASK(ravel_task, so_ravel_job, ravel)

scatterops_status so_cpu_ravel(so_call *call, const so_ravel_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    const int64_t length = job->tuples.coords.rows;
    tuple_check check = {&job->tuples, false};
    SO_TRY(so_cpu_for(call, length, TUPLES_PER_TASK, check_task, &check));
    for (int64_t tuple = 0; check.bad && tuple < length; ++tuple)
        if (so_judge_tuple(&job->tuples, tuple).kind)
            return so_fail_finding(call->label, so_judge_tuple(&job->tuples, tuple));
    return so_cpu_for(call, length, TUPLES_PER_TASK, ravel_task, job);
}
