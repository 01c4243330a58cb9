#include "cpu/tables.h"

enum { MAX_TABLES = 32, ENTRIES_PER_CELL = 8, CACHE_LINE_CELLS = 8 };

static so_table_tasks tasks_for(const so_unsorted_reduce_job *job, int32_t dtype) {
    return so_is_selecting(job->reduce) ? so_min_max_tasks[dtype][job->reduce]
                                        : so_sum_tasks[dtype];
}

scatterops_status so_cpu_reduce_unsorted(so_call *call, const so_unsorted_reduce_job *job) {
    const so_table_tasks of_src = tasks_for(job, job->src.dtype);
    so_tables all = {.job = *job, .width = job->src.outer * job->src.inner + job->mean};
    all.cells = so_ceil_div(job->entries.size * all.width, CACHE_LINE_CELLS) * CACHE_LINE_CELLS;
    const int64_t fewest_entries =
        so_max(all.cells * ENTRIES_PER_CELL / all.width, so_max(all.cells, SO_ELEMENTS_PER_TASK));
    all.count = so_max(1, so_min(job->entries.length / fewest_entries, MAX_TABLES));
    while (all.count & (all.count - 1)) /* a power of two splits evenly among most pools */
        --all.count;
    all.memory = so_take_workspace(call, all.count * all.cells * of_src.cell_bytes);
    if (call->sizing)
        return SCATTEROPS_OK;
    SO_TRY(so_cpu_for(call, all.count, 1, of_src.reduce_chunks, &all));
    if (all.bad_id)
        return so_cpu_check_ids(call, &job->entries);
    return so_cpu_for_rows(call, job->entries.size, &job->out,
                           tasks_for(job, job->out.dtype).finish, &all);
}
