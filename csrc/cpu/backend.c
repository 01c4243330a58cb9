#include "cpu/cpu.h"

scatterops_status so_cpu_for(so_call *call, int64_t count, int64_t grain, scatterops_task task,
                             const void *job) {
    const scatterops_context *context = call->context;
    if (!context->parallel_for || context->threads < 2 || count <= grain) {
        task(0, count, (void *)job);
        return SCATTEROPS_OK;
    }
    const int32_t result = context->parallel_for(0, count, grain, task, (void *)job);
    return result == 0 ? SCATTEROPS_OK
                       : so_fail(call->label, SCATTEROPS_ERROR_VALUE,
                                 "parallel_for returned %d, but needs to return 0", result);
}

scatterops_status so_cpu_for_rows(so_call *call, int64_t count, const scatterops_array *rows,
                                  scatterops_task task, const void *job) {
    return so_cpu_for(call, count, so_ceil_div(SO_ELEMENTS_PER_TASK, rows->outer * rows->inner),
                      task, job);
}

#define STEP(name, ...) .name = so_cpu_##name,
const so_backend so_cpu_backend = {SO_STEPS(STEP)};
