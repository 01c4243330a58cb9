/* Lists the entries of each group by a counting sort. */
#include "cpu/cpu.h"

typedef struct listing {
    so_entry_list_job job;
    so_entries runs;
    int32_t *ranks;
} listing;

static inline void list_entry(const listing *list, int64_t entry) {
    const so_entry_list_job *job = &list->job;
    const int64_t id = so_get(job->entries.group, entry);
    const int64_t rank = list->ranks[entry];
    /* Entries in no group go last, so that no store depends on a branch. */
    const int64_t start = list->runs.offsets[id < 0 ? list->runs.size : id];
    ((int32_t *)list->runs.entry.data)[start + rank] = (int32_t)entry;
    if (job->ranks)
        job->ranks[entry] = rank | -(int64_t)((id < 0) | (rank >= job->limit));
}

SO_CPU_TASK(list_task, listing, list_entry)

scatterops_status so_cpu_list_entries(so_call *call, const so_entry_list_job *job,
                                      so_entry_lists *lists) {
    const so_entries entries = job->entries;
    so_entries runs = {.length = entries.length, .size = entries.size};
    runs.entry = so_take_ids(call, entries.length, false);
    runs.offsets = so_take_ids(call, entries.size + 1, false).data;
    const listing list = {*job, runs, so_take_ids(call, entries.length, false).data};
    *lists = so_entry_lists_of(runs);
    if (call->sizing)
        return SCATTEROPS_OK;
    SO_TRY(so_cpu_check_ids(call, &entries));
    int32_t *counts = runs.offsets; /* by id + 1 */
    memset(counts, 0, (size_t)(entries.size + 1) * sizeof *counts);
    for (int64_t entry = 0; entry < entries.length; ++entry)
        list.ranks[entry] = counts[so_get(entries.group, entry) + 1]++;
    counts[0] = 0;
    for (int64_t group = 0; group < entries.size; ++group)
        counts[group + 1] += counts[group];
    return so_cpu_for(call, entries.length, SO_ELEMENTS_PER_TASK, list_task, &list);
}
