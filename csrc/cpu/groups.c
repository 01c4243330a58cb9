/* Checks and copies ids and offsets, and converts each to the other. */
#include "cpu/cpu.h"

typedef struct id_check {
    so_entries entries;
    bool bad;
} id_check;

SO_VECTORISED static void check_task(int64_t first, int64_t last, void *state) {
    id_check *check = state;
    const so_entries entries = check->entries;
    int64_t bad = 0;
    for (int64_t at = first; at < last; ++at) {
        const int64_t id = so_get(entries.group, at);
        bad |= (id < -1) | (id >= entries.size);
    }
    if (bad)
        __atomic_store_n(&check->bad, true, __ATOMIC_RELAXED);
}

scatterops_status so_cpu_check_ids_as(so_call *call, const so_entries *entries,
                                      so_fault_kind kind) {
    id_check check = {*entries, false};
    SO_TRY(so_cpu_for(call, entries->length, SO_ELEMENTS_PER_TASK, check_task, &check));
    for (int64_t at = 0; check.bad && at < entries->length; ++at) {
        const so_index_error error = so_check_id(so_get(entries->group, at), at, entries->size);
        if (error.kind)
            return so_fail_index(call->label, so_error_as(kind, error));
    }
    return SCATTEROPS_OK;
}

void so_cpu_copy_ids(so_ids to, so_ids from, int64_t length) {
    for (int64_t at = 0; at < length; ++at)
        so_set(to, at, so_get(from, at));
}

scatterops_status so_cpu_copy_sorted(so_call *call, const so_entries *runs, so_ids ids) {
    if (call->sizing)
        return SCATTEROPS_OK;
    for (int64_t at = 0; at < runs->length; ++at) {
        const so_index_error error = so_check_sorted_id(ids, at, runs->size);
        if (error.kind)
            return so_fail_index(call->label, error);
    }
    so_cpu_copy_ids(runs->group, ids, runs->length);
    return SCATTEROPS_OK;
}

scatterops_status so_cpu_copy_offsets(so_call *call, const so_entries *runs, so_offsets offsets) {
    if (call->sizing)
        return SCATTEROPS_OK;
    for (int64_t at = 0; at <= runs->size; ++at) {
        const so_index_error error = so_check_offset(offsets, at, runs);
        if (error.kind)
            return so_fail_index(call->label, error);
    }
    for (int64_t at = 0; at <= runs->size; ++at)
        runs->offsets[at] = (int32_t)so_check_offset(offsets, at, runs).value;
    return SCATTEROPS_OK;
}

static void find_task(int64_t first, int64_t last, void *state) {
    const so_entries runs = *(const so_entries *)state;
    int64_t place = so_search(runs.group, 0, runs.length, first);
    for (int64_t group = first; group < last; ++group) {
        while (place < runs.length && so_within(so_get(runs.group, place), group))
            ++place;
        runs.offsets[group] = (int32_t)place;
    }
}

scatterops_status so_cpu_find_offsets(so_call *call, const so_entries *runs) {
    if (call->sizing)
        return SCATTEROPS_OK;
    return so_cpu_for(call, runs->size + 1, SO_ELEMENTS_PER_TASK, find_task, runs);
}

scatterops_status so_cpu_count_runs(so_call *call, const so_entries *runs, int32_t *counts) {
    for (int64_t group = 0, place = 0; !call->sizing && group < runs->size; ++group) {
        const int64_t start = place;
        while (!runs->offsets && place < runs->length && so_get(runs->group, place) == group)
            ++place;
        counts[group] =
            (int32_t)(runs->offsets ? (int64_t)runs->offsets[group + 1] - runs->offsets[group]
                                    : place - start);
    }
    return SCATTEROPS_OK;
}

scatterops_status so_cpu_expand_offsets(so_call *call, const so_entries *runs) {
    if (call->sizing)
        return SCATTEROPS_OK;
    const so_ids offsets = so_ids_at(runs->offsets, false);
    int64_t next = 0; /* the first offset past the place */
    for (int64_t place = 0; place < runs->length; ++place) {
        if (next <= runs->size && runs->offsets[next] <= place)
            next = so_search(offsets, next + 1, runs->size + 1, place + 1);
        so_set(runs->group, place, so_safe_group(next - 1, runs->size));
    }
    return SCATTEROPS_OK;
}
