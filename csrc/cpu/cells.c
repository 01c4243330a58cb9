/* Points to cells. */
#include "cpu/cpu.h"

enum { ROWS_PER_TASK = SO_ELEMENTS_PER_TASK / 4 };

SO_CPU_TASK(locate_task, so_locate_job, so_locate_point)

scatterops_status so_cpu_locate_points(so_call *call, const so_locate_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    return so_cpu_for(call, job->out.rows, ROWS_PER_TASK, locate_task, job);
}
