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

const so_backend so_cpu_backend = {
    .sort = so_cpu_sort,
    .copy_sorted = so_cpu_copy_sorted,
    .copy_offsets = so_cpu_copy_offsets,
    .find_offsets = so_cpu_find_offsets,
    .expand_offsets = so_cpu_expand_offsets,
    .rank_by_counting = so_cpu_rank_by_counting,
    .rank_runs = so_cpu_rank_runs,
    .list = so_cpu_list,
    .number = so_cpu_number,
    .ravel = so_cpu_ravel,
    .locate = so_cpu_locate,
    .place = so_cpu_place,
    .pad = so_cpu_pad,
    .move = so_cpu_move,
    .fill = so_cpu_fill,
    .reduce = so_cpu_reduce,
    .accumulate = so_cpu_accumulate,
    .copy = so_cpu_copy,
    .bin = so_cpu_bin,
    .transfer = so_cpu_transfer,
    .join = so_cpu_join,
    .dot = so_cpu_dot,
    .statistic = so_cpu_statistic,
    .look_up = so_cpu_look_up,
    .scatter_lines = so_cpu_scatter_lines,
};
