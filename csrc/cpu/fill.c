/* Fills the rows of empty groups. */
/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): for madvise */
#define _DEFAULT_SOURCE
#include <string.h>
#include <sys/mman.h>

#include "cpu/cpu.h"

/* malloc often maps a block of FRESH_BYTES or more anew. With small pages, its page faults then
 * take longer than the operation itself. */
enum { FRESH_BYTES = 8 << 20, HUGE_PAGE_BYTES = 2 << 20 };

void so_cpu_will_write(void *start, int64_t bytes) {
    if (bytes < FRESH_BYTES)
        return;
    const int64_t skipped = (int64_t)(-(uintptr_t)start % HUGE_PAGE_BYTES);
    const int64_t length = (bytes - skipped) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    (void)madvise((char *)start + skipped, (size_t)length, MADV_HUGEPAGE); /* only advice */
}

void so_cpu_will_fill(const scatterops_array *out) {
    const bool is_dense_by_heads = out->inner_stride == 1 && out->outer_stride == out->inner &&
                                   out->row_stride == out->outer * out->inner;
    if (so_is_dense(out) || is_dense_by_heads)
        so_cpu_will_write(out->data, out->outer * out->rows * so_row_bytes(out));
}

static void fill_rows(const so_fill_job *job, int64_t first, int64_t last) {
    const scatterops_array *out = &job->out;
    const int64_t bytes = so_element_bytes(out->dtype);
    const uint64_t element[2] = {job->pattern, job->pattern};
    const bool one_byte = job->pattern == 0 || job->pattern == UINT64_MAX;
    const bool dense = out->inner_stride == 1 && out->row_stride == out->inner;
    const int64_t rows = dense ? last - first : 1; /* that are contiguous in memory */
    for (int64_t outer = 0; outer < out->outer; ++outer)
        for (int64_t row = first; row < last; row += rows) {
            char *to = so_address(out, outer, row, 0);
            if (one_byte && out->inner_stride == 1)
                memset(to, (int)(job->pattern & 0xff), (size_t)(rows * out->inner * bytes));
            else
                for (int64_t at = 0; at < rows * out->inner; ++at)
                    memcpy(to + at * out->inner_stride * bytes, element, (size_t)bytes);
        }
}

void so_cpu_clear_row(const scatterops_array *out, int64_t row) {
    if (out->data)
        fill_rows(&(so_fill_job){.out = *out}, row, row + 1);
}

static void fill_between_offsets(int64_t first, int64_t last, void *state) {
    const so_fill_job *job = state;
    for (int64_t group = first; group < last; ++group)
        if (job->runs.offsets[group] != job->runs.offsets[group + 1]) {
            fill_rows(job, first, group);
            first = group + 1;
        }
    fill_rows(job, first, last);
}

static void fill_between_ids(int64_t first, int64_t last, void *state) {
    const so_fill_job *job = state;
    const so_entries *runs = &job->runs;
    for (int64_t place = so_search(runs->group, 0, runs->length, first); place < runs->length;
         ++place) {
        const int64_t group = so_get(runs->group, place);
        if (!so_within(group, last))
            break;
        if (group > first)
            fill_rows(job, first, group);
        first = group + 1;
    }
    fill_rows(job, first, last);
}

scatterops_status so_cpu_fill_empty_groups(so_call *call, const so_fill_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    so_cpu_will_fill(&job->out);
    return so_cpu_for_rows(call, job->runs.size, &job->out,
                           job->runs.offsets ? fill_between_offsets : fill_between_ids, job);
}
