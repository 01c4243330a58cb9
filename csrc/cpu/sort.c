/* A radix sort of ids, whose cost does not depend on the number of groups. */
#include "cpu/digits.h"

enum { MAX_DIGIT_BITS = 11, PLACES_AHEAD = SO_CACHE_LINE_BYTES / sizeof(int32_t) };

typedef struct sort_pass {
    so_digits digits;
    so_entries to;
} sort_pass;

/* Turns each count into the place at which that chunk's entries with that digit start. */
static void find_starts(const so_digits *digits) {
    int32_t start = 0;
    for (int64_t digit = 0; digit < INT64_C(1) << digits->bits; ++digit)
        for (int64_t chunk = 0; chunk < digits->chunks; ++chunk) {
            const int32_t count = so_counts_of(digits, chunk)[digit];
            so_counts_of(digits, chunk)[digit] = start;
            start += count;
        }
}

/* Each digit is a separate stream of writes. They are too many for the hardware prefetcher. */
static void place_task(int64_t first, int64_t last, void *state) {
    const so_digits digits = ((const sort_pass *)state)->digits;
    const so_ids to_ids = ((const sort_pass *)state)->to.group;
    int32_t *to_entries = ((const sort_pass *)state)->to.entry.data;
    const int32_t *entries = digits.from.entry.data;
    const int64_t id_bytes = to_ids.is_int64 ? sizeof(int64_t) : sizeof(int32_t);
    for (int64_t chunk = first; chunk < last; ++chunk) {
        int32_t *next = so_counts_of(&digits, chunk);
        const int64_t end = so_chunk_start(&digits, chunk + 1);
        for (int64_t at = so_chunk_start(&digits, chunk); at < end; ++at) {
            const int64_t id = so_get(digits.from.group, at);
            const int32_t place = next[so_digit_of(&digits, id)]++;
            const int64_t soon = so_min(place + PLACES_AHEAD, digits.from.length - 1);
            __builtin_prefetch((char *)to_ids.data + soon * id_bytes, 1);
            __builtin_prefetch(to_entries + soon, 1);
            so_set(to_ids, place, id);
            to_entries[place] = entries ? entries[at] : (int32_t)at;
        }
    }
}

static void take_buffers(so_call *call, so_entries *runs, bool is_int64) {
    runs->group = so_take_ids(call, runs->length, is_int64);
    runs->entry = so_take_ids(call, runs->length, false);
}

scatterops_status so_cpu_sort(so_call *call, so_sort_job *job) {
    so_entries *runs = &job->runs;
    const bool is_int64 = so_sorts_int64(job);
    const int bits = so_id_bits(runs->size, is_int64);
    const int passes = (int)so_ceil_div(bits, MAX_DIGIT_BITS);
    const so_entries given = {.length = runs->length, .size = runs->size, .group = job->ids};
    sort_pass pass = {.digits = so_take_digits(call, given, (int)so_ceil_div(bits, passes))};
    so_entries spare = *runs;
    if (!runs->offsets)
        take_buffers(call, runs, is_int64);
    if (passes > 1)
        take_buffers(call, &spare, is_int64);
    if (call->sizing)
        return SCATTEROPS_OK;
    SO_TRY(so_cpu_check_ids(call, &given));
    so_cpu_will_write(call->workspace, call->workspace_used);
    if (runs->offsets)
        so_cpu_copy_ids(job->copy, job->ids, runs->length);
    for (int left = passes; left > 0; --left) {
        pass.to = left % 2 ? *runs : spare; /* the last pass fills runs */
        SO_TRY(so_count_digits(call, &pass.digits));
        find_starts(&pass.digits);
        SO_TRY(so_cpu_for(call, pass.digits.chunks, 1, place_task, &pass));
        pass.digits.from = pass.to;
        pass.digits.shift += pass.digits.bits;
    }
    return SCATTEROPS_OK;
}
