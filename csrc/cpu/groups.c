/* Grouping: a radix sort, whose cost does not depend on the number of groups, and offsets. */
#include <string.h>

#include "cpu/cpu.h"

enum { MAX_DIGIT_BITS = 11 };

scatterops_status so_cpu_check_ids(so_call *call, so_ids ids, int64_t length, int64_t size) {
    for (int64_t at = 0; at < length; ++at) {
        const so_finding finding = so_judge_id(so_get(ids, at), at, size);
        if (finding.kind)
            return so_fail_finding(call->label, finding);
    }
    return SCATTEROPS_OK;
}

static void copy_ids(so_ids to, so_ids from, int64_t length) {
    for (int64_t at = 0; at < length; ++at)
        so_set(to, at, so_get(from, at));
}

static void sort_by_digit(so_entries to, so_entries from, int shift, int bits) {
    const uint64_t mask = (UINT64_C(1) << bits) - 1;
    int32_t next[1 << MAX_DIGIT_BITS];
    memset(next, 0, sizeof *next << bits);
    for (int64_t at = 0; at < from.length; ++at)
        ++next[(uint64_t)so_get(from.group, at) >> shift & mask];
    int32_t start = 0;
    for (uint64_t digit = 0; digit <= mask; ++digit) {
        const int32_t count = next[digit];
        next[digit] = start;
        start += count;
    }
    for (int64_t at = 0; at < from.length; ++at) {
        const int64_t id = so_get(from.group, at);
        const int32_t place = next[(uint64_t)id >> shift & mask]++;
        so_set(to.group, place, id);
        so_set(to.entry, place, so_get(from.entry, at));
    }
}

scatterops_status so_cpu_sort(so_call *call, const so_entries *runs, so_ids copy, so_ids ids) {
    const int bits = so_id_bits(runs->size);
    const int passes = (int)so_ceil_div(bits, MAX_DIGIT_BITS);
    const int digit_bits = (int)so_ceil_div(bits, passes);
    so_entries spare = *runs;
    if (passes > 1) {
        spare.group.data = so_take(call, runs->length * so_id_bytes(runs->group));
        spare.entry.data = so_take(call, runs->length * so_id_bytes(runs->entry));
    }
    if (call->sizing)
        return SCATTEROPS_OK;
    SO_TRY(so_cpu_check_ids(call, ids, runs->length, runs->size));
    copy_ids(copy, ids, runs->length);
    so_entries from = {.length = runs->length, .group = copy};
    for (int pass = 0; pass < passes; ++pass) {
        const so_entries to = (passes - pass) % 2 ? *runs : spare; /* the last pass fills runs */
        sort_by_digit(to, from, pass * digit_bits, digit_bits);
        from = to;
    }
    return SCATTEROPS_OK;
}

static scatterops_status copy_judged(so_call *call, so_ids to, so_ids from, int64_t count,
                                     so_finding judge(so_ids, int64_t, int64_t), int64_t bound) {
    if (call->sizing)
        return SCATTEROPS_OK;
    for (int64_t at = 0; at < count; ++at) {
        const so_finding finding = judge(from, at, bound);
        if (finding.kind)
            return so_fail_finding(call->label, finding);
    }
    copy_ids(to, from, count);
    return SCATTEROPS_OK;
}

scatterops_status so_cpu_copy_sorted(so_call *call, const so_entries *runs, so_ids ids) {
    return copy_judged(call, runs->group, ids, runs->length, so_judge_sorted_id, runs->size);
}

scatterops_status so_cpu_copy_offsets(so_call *call, const so_entries *runs, so_ids offsets) {
    return copy_judged(call, so_ids_at(runs->offsets, false), offsets, runs->size + 1,
                       so_judge_offset, runs->length);
}

scatterops_status so_cpu_find_offsets(so_call *call, const so_entries *runs) {
    if (call->sizing)
        return SCATTEROPS_OK;
    int64_t place = 0;
    for (int64_t group = 0; group <= runs->size; ++group) {
        while (place < runs->length && so_within(so_get(runs->group, place), group))
            ++place;
        runs->offsets[group] = (int32_t)place;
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
