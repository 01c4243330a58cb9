#include "cpu/digits.h"

#include <string.h>

so_digits so_take_digits(so_call *call, so_entries from, int bits) {
    const int64_t threads = call->context->parallel_for ? call->context->threads : 1;
    const int64_t most = from.length / so_max(SO_ELEMENTS_PER_TASK, INT64_C(1) << bits);
    const int64_t chunks = so_max(1, so_min(threads, most));
    return (so_digits){from, 0, bits, chunks,
                       so_take_workspace(call, (chunks << bits) * (int64_t)sizeof(int32_t))};
}

static void count_task(int64_t first, int64_t last, void *state) {
    const so_digits digits = *(const so_digits *)state;
    for (int64_t chunk = first; chunk < last; ++chunk) {
        int32_t *counts = so_counts_of(&digits, chunk);
        memset(counts, 0, sizeof *counts << digits.bits);
        const int64_t end = so_chunk_start(&digits, chunk + 1);
        for (int64_t at = so_chunk_start(&digits, chunk); at < end; ++at)
            ++counts[so_digit_of(&digits, so_get(digits.from.group, at))];
    }
}

scatterops_status so_count_digits(so_call *call, const so_digits *digits) {
    return so_cpu_for(call, digits->chunks, 1, count_task, digits);
}
