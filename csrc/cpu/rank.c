/* Ranks entries within their groups: by a counter for each id, or by places in sorted runs. */
#include "cpu/digits.h"

typedef struct counting {
    so_digits digits; /* the digit is the whole id */
    so_ids out;
} counting;

/* Replaces each chunk's count by the total of the earlier chunks. */
static void total_task(int64_t first, int64_t last, void *state) {
    const so_digits *digits = state;
    for (int64_t id = first; id < last; ++id) {
        int32_t earlier = 0;
        for (int64_t chunk = 0; chunk < digits->chunks; ++chunk) {
            const int32_t count = so_counts_of(digits, chunk)[id];
            so_counts_of(digits, chunk)[id] = earlier;
            earlier += count;
        }
    }
}

static void count_on_task(int64_t first, int64_t last, void *state) {
    const counting job = *(const counting *)state;
    for (int64_t chunk = first; chunk < last; ++chunk) {
        int32_t *counts = so_counts_of(&job.digits, chunk);
        const int64_t end = so_chunk_start(&job.digits, chunk + 1);
        for (int64_t at = so_chunk_start(&job.digits, chunk); at < end; ++at) {
            const int64_t id = so_get(job.digits.from.group, at);
            so_set(job.out, at, id < 0 ? -1 : counts[id]++);
        }
    }
}

scatterops_status so_cpu_rank_by_counting(so_call *call, const so_rank_job *job) {
    const so_entries *entries = &job->entries;
    const counting count = {so_take_digits(call, *entries, so_id_bits(entries->size, true)),
                            job->out};
    if (call->sizing)
        return SCATTEROPS_OK;
    SO_TRY(so_cpu_check_ids(call, entries));
    SO_TRY(so_count_digits(call, &count.digits));
    SO_TRY(so_cpu_for(call, entries->size, SO_ELEMENTS_PER_TASK, total_task, &count.digits));
    return so_cpu_for(call, count.digits.chunks, 1, count_on_task, &count);
}

static void runs_task(int64_t first, int64_t last, void *state) {
    const so_rank_job job = *(const so_rank_job *)state;
    const so_entries *runs = &job.entries;
    int64_t group = -1;
    int64_t start = 0;
    for (int64_t place = first; place < last; ++place) {
        const int64_t id = so_safe_group(so_get(runs->group, place), runs->size);
        if (id != group && id >= 0)
            start = runs->offsets    ? runs->offsets[id]
                    : place == first ? so_search(runs->group, 0, first, id)
                                     : place;
        group = id;
        so_set(job.out, so_safe_entry(so_get(runs->entry, place), runs->length),
               id < 0 ? -1 : place - start);
    }
}

scatterops_status so_cpu_rank_runs(so_call *call, const so_rank_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    return so_cpu_for(call, job->entries.length, SO_ELEMENTS_PER_TASK, runs_task, job);
}
