/* Row copies: gather, assignment, and the gradients of scatter. */
#include <string.h>

#include "cpu/cpu.h"
#include "cpu/row_loops.h"

/* One row to copy. `from` is a row of src, or -1 for zeros, and `to` is a row of out. */
typedef struct copy {
    int64_t outer, from, to;
} copy;

static void scale_row(const so_copy_rows_job *job, copy row) {
    for (int64_t inner = 0; inner < job->out.inner; inner += SO_MAX_ACCUMULATORS) {
        const so_columns src =
            so_columns_of(&job->src, row.outer, inner, job->scales ? &job->alpha : &so_one);
        const so_columns out = so_columns_of(&job->out, row.outer, inner, NULL);
        so_accumulators accumulators;
        accumulators.width = (int)so_min(SO_MAX_ACCUMULATORS, job->out.inner - inner);
        so_loops[job->src.dtype].load(&accumulators, &src, row.from);
        if (so_has_sizes(job->divisors))
            so_loops[job->src.dtype].divide(&accumulators,
                                            so_mean_divisor(job->divisors, row.from));
        so_loops[job->out.dtype].store(&out, row.to, &accumulators);
    }
}

/* Inlined with `bytes` a constant, so that an element is one load and one store. */
static inline __attribute__((always_inline)) void copy_row(const so_copy_rows_job *job, copy row,
                                                           int64_t bytes) {
    const scatterops_array *out = &job->out;
    const scatterops_array *src = &job->src;
    char *to =
        (char *)out->data + (row.outer * out->outer_stride + row.to * out->row_stride) * bytes;
    if (row.from < 0) {
        for (int64_t at = 0; at < out->inner; ++at)
            memset(to + at * out->inner_stride * bytes, 0, (size_t)bytes);
        return;
    }
    const char *from =
        (char *)src->data + (row.outer * src->outer_stride + row.from * src->row_stride) * bytes;
    if (out->inner > 1 && out->inner_stride == 1 && src->inner_stride == 1)
        memcpy(to, from, (size_t)(out->inner * bytes));
    else
        for (int64_t at = 0; at < out->inner; ++at)
            memcpy(to + at * out->inner_stride * bytes, from + at * src->inner_stride * bytes,
                   (size_t)bytes);
    if (!job->arg.data)
        return;
    const int64_t *args = (const int64_t *)so_address(&job->arg, row.outer, row.from, 0);
    for (int64_t at = 0; at < out->inner; ++at)
        if (args[at * job->arg.inner_stride] != row.to)
            memset(to + at * out->inner_stride * bytes, 0, (size_t)bytes);
}

/* Prefetches the source and target rows of an assignment. */
SO_PREFETCHER prefetch_ahead(const so_copy_rows_job *job, int64_t outer, int64_t place,
                             int64_t bytes) {
    const so_entries *entries = &job->entries;
    const int64_t group = so_safe_group(so_get(entries->group, place), entries->size);
    const int64_t entry = so_safe_entry(so_get(entries->entry, place), entries->length);
    so_prefetch(so_address(&job->src, outer, entry, 0), bytes);
    so_prefetch(so_address(&job->out, outer, so_max(group, 0), 0), bytes);
}

static inline __attribute__((always_inline)) void
copy_places(const so_copy_rows_job *job, int64_t first, int64_t last, int64_t bytes) {
    const so_entries entries = job->entries;
    const int64_t fetched =
        so_min(job->out.inner_stride == 1 ? job->out.inner * bytes : 1, SO_PREFETCH_BYTES);
    const int64_t ahead = so_rows_ahead(2 * fetched);
    for (int64_t outer = 0; outer < job->out.outer; ++outer)
        for (int64_t place = first; place < last; ++place) {
            if (job->assign && place + ahead < last)
                prefetch_ahead(job, outer, place + ahead, fetched);
            const int64_t group = so_safe_group(so_get(entries.group, place), entries.size);
            const int64_t entry = so_safe_entry(so_get(entries.entry, place), entries.length);
            const bool overwritten =
                (job->assign || job->last_only) && !so_ends_run(&entries, place, group);
            if (job->assign && (group < 0 || overwritten))
                continue;
            const copy row = job->assign ? (copy){outer, entry, group}
                                         : (copy){outer, overwritten ? -1 : group, entry};
            if ((job->scales || so_has_sizes(job->divisors)) && row.from >= 0)
                scale_row(job, row);
            else
                copy_row(job, row, bytes);
        }
}

/* A gather in the caller's order, of contiguous rows of `bytes`. It is inlined with `is_int64` as a
 * constant, and for narrow rows `bytes` too. */
static inline __attribute__((always_inline)) void gather_rows(const so_copy_rows_job *job,
                                                              int64_t first, int64_t last,
                                                              bool is_int64, int64_t bytes) {
    const so_ids ids = {job->entries.group.data, job->entries.group.stride, is_int64};
    const int64_t size = job->entries.size;
    const int64_t element = so_element_bytes(job->out.dtype);
    const int64_t src_step = job->src.row_stride * element;
    const int64_t out_step = job->out.row_stride * element;
    const int64_t fetched = so_min(bytes, SO_PREFETCH_BYTES);
    const int64_t ahead = so_rows_ahead(fetched);
    for (int64_t outer = 0; ids.data && outer < job->out.outer; ++outer) {
        const char *from = so_address(&job->src, outer, 0, 0);
        char *to = so_address(&job->out, outer, first, 0);
        for (int64_t place = first; place < last; ++place, to += out_step) {
            if (place + ahead < last)
                so_prefetch(from + so_get(ids, place + ahead) * src_step, fetched);
            const int64_t id = so_get(ids, place);
            if (__builtin_expect(so_within(id, size), 1))
                memcpy(to, from + id * src_step, (size_t)bytes);
            else
                memset(to, 0, (size_t)bytes);
        }
    }
}

static inline __attribute__((always_inline)) void
gather_by_width(const so_copy_rows_job *job, int64_t first, int64_t last, bool is_int64) {
    switch (so_row_bytes(&job->out)) {
#define WIDTH(bytes)                                                                               \
    case bytes:                                                                                    \
        gather_rows(job, first, last, is_int64, bytes);                                            \
        break;
        SO_WIDTHS(WIDTH)
#undef WIDTH
    default:
        gather_rows(job, first, last, is_int64, so_row_bytes(&job->out));
    }
}

static void gather_task(int64_t first, int64_t last, void *state) {
    const so_copy_rows_job job = *(const so_copy_rows_job *)state;
    if (job.entries.group.is_int64)
        gather_by_width(&job, first, last, true);
    else
        gather_by_width(&job, first, last, false);
}

static bool is_plain_gather(const so_copy_rows_job *job) {
    return !job->assign && !job->last_only && !so_has_sizes(job->divisors) && !job->scales &&
           !job->arg.data && !job->entries.entry.data && job->src.data &&
           job->out.inner_stride == 1 && job->src.inner_stride == 1;
}

static void copy_rows_task(int64_t first, int64_t last, void *state) {
    const so_copy_rows_job job =
        *(const so_copy_rows_job *)state; /* a copy, which no store can alias */
#define WIDTH(bytes)                                                                               \
    if (so_element_bytes(job.out.dtype) == (bytes))                                                \
        copy_places(&job, first, last, bytes);
    SO_WIDTHS(WIDTH)
#undef WIDTH
}

scatterops_status so_cpu_copy_rows(so_call *call, const so_copy_rows_job *job) {
    const so_entries *entries = &job->entries;
    if (call->sizing)
        return SCATTEROPS_OK;
    if (!job->assign)
        SO_TRY(so_cpu_check_ids(call, entries));
    if (!job->out.data)
        return SCATTEROPS_OK;
    if (!job->assign)
        so_cpu_will_fill(&job->out);
    return so_cpu_for_rows(call, entries->length, &job->out,
                           is_plain_gather(job) ? gather_task : copy_rows_task, job);
}

typedef struct byte_copy {
    char *to;
    const char *from;
} byte_copy;

static void copy_task(int64_t first, int64_t last, void *state) {
    const byte_copy *job = state;
    memcpy(job->to + first, job->from + first, (size_t)(last - first));
}

scatterops_status so_cpu_copy_bytes(so_call *call, void *to, const void *from, int64_t bytes) {
    if (call->sizing)
        return SCATTEROPS_OK;
    so_cpu_will_fill(&(scatterops_array){to, SCATTEROPS_BYTES1, 1, 1, bytes, 0, 0, 1});
    return so_cpu_for(call, bytes, SO_ELEMENTS_PER_TASK * sizeof(float), copy_task,
                      &(byte_copy){to, from});
}
