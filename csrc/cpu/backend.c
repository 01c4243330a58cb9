#include "cpu/cpu.h"

/* Less work than this is not worth waking a thread for. */
enum { ELEMENTS_PER_TASK = 1 << 15 };

scatterops_status so_cpu_for_rows(so_call *call, int64_t count, const scatterops_array *rows,
                                  scatterops_task task, const void *job) {
    const scatterops_context *context = call->context;
    const int64_t grain = so_ceil_div(ELEMENTS_PER_TASK, rows->outer * rows->inner);
    if (!context->parallel_for || context->threads < 2 || count <= grain) {
        task(0, count, (void *)job);
        return SCATTEROPS_OK;
    }
    const int32_t result = context->parallel_for(0, count, grain, task, (void *)job);
    return result == 0 ? SCATTEROPS_OK
                       : so_fail(call->label, SCATTEROPS_ERROR_VALUE,
                                 "parallel_for returned %d, but needs to return 0", result);
}

const so_backend so_cpu_backend = {
    .sort = so_cpu_sort,
    .copy_sorted = so_cpu_copy_sorted,
    .copy_offsets = so_cpu_copy_offsets,
    .find_offsets = so_cpu_find_offsets,
    .expand_offsets = so_cpu_expand_offsets,
    .move = so_cpu_move,
    .fill = so_cpu_fill,
    .reduce = so_cpu_reduce,
};
