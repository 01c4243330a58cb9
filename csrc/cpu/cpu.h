/* The CPU's steps, and what they share. See common/backend.h for their contracts. */
#ifndef SO_CPU_CPU_H
#define SO_CPU_CPU_H

#include "common/backend.h"
#include "common/types.h"

scatterops_status so_cpu_sort(so_call *call, const so_entries *runs, so_ids copy, so_ids ids);
scatterops_status so_cpu_copy_sorted(so_call *call, const so_entries *runs, so_ids ids);
scatterops_status so_cpu_copy_offsets(so_call *call, const so_entries *runs, so_ids offsets);
scatterops_status so_cpu_find_offsets(so_call *call, const so_entries *runs);
scatterops_status so_cpu_expand_offsets(so_call *call, const so_entries *runs);
scatterops_status so_cpu_move(so_call *call, const so_move_job *job);
scatterops_status so_cpu_fill(so_call *call, const so_fill_job *job);
scatterops_status so_cpu_reduce(so_call *call, const so_reduce_job *job);

/* Fails at the first id that is out of range. */
scatterops_status so_cpu_check_ids(so_call *call, so_ids ids, int64_t length, int64_t size);

/* Runs `task` over `count` rows of the shape of `rows`, on the caller's threads if it pays. */
scatterops_status so_cpu_for_rows(so_call *call, int64_t count, const scatterops_array *rows,
                                  scatterops_task task, const void *job);

static inline char *so_address(const scatterops_array *array, int64_t outer, int64_t row,
                               int64_t inner) {
    const int64_t offset =
        outer * array->outer_stride + row * array->row_stride + inner * array->inner_stride;
    return (char *)array->data + offset * so_element_bytes(array->dtype);
}

#endif
