/* Row copies: gather, assignment, and the gradient of min and max. */
#include <string.h>

#include "cpu/cpu.h"
#include "cpu/strip.h"

/* One stretch of `inner` elements: `from` is a row of src, or -1 for zeros, and `to` one of out. */
typedef struct copy {
    int64_t outer, from, to;
} copy;

static void scale_row(const so_move_job *job, copy row) {
    for (int64_t inner = 0; inner < job->out.inner; inner += SO_STRIP_WIDTH) {
        const so_columns src = so_columns_of(&job->src, row.outer, inner, &job->alpha);
        const so_columns out = so_columns_of(&job->out, row.outer, inner, NULL);
        so_strip strip;
        strip.width = (int)so_min(SO_STRIP_WIDTH, job->out.inner - inner);
        so_loops[job->src.dtype].load(&strip, &src, row.from);
        so_loops[job->out.dtype].store(&out, row.to, &strip);
    }
}

/* Inlined with `bytes` a constant, so that an element is one load and one store. */
static inline __attribute__((always_inline)) void copy_row(const so_move_job *job, copy row,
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

static inline __attribute__((always_inline)) void move_places(const so_move_job *job, int64_t first,
                                                              int64_t last, int64_t bytes) {
    const so_entries entries = job->entries;
    for (int64_t outer = 0; outer < job->out.outer; ++outer)
        for (int64_t place = first; place < last; ++place) {
            const int64_t group = so_safe_group(so_get(entries.group, place), entries.size);
            const int64_t entry = so_safe_entry(so_get(entries.entry, place), entries.length);
            if (job->assign && (group < 0 || (place + 1 < entries.length &&
                                              so_get(entries.group, place + 1) == group)))
                continue;
            const copy row =
                job->assign ? (copy){outer, entry, group} : (copy){outer, group, entry};
            if (job->scales && row.from >= 0)
                scale_row(job, row);
            else
                copy_row(job, row, bytes);
        }
}

static void move_task(int64_t first, int64_t last, void *state) {
    const so_move_job job = *(const so_move_job *)state; /* a copy, which no store can alias */
#define MOVE(bytes)                                                                                \
    if (so_element_bytes(job.out.dtype) == (bytes))                                                \
        move_places(&job, first, last, bytes);
    SO_WIDTHS(MOVE)
#undef MOVE
}

scatterops_status so_cpu_move(so_call *call, const so_move_job *job) {
    const so_entries *entries = &job->entries;
    if (call->sizing)
        return SCATTEROPS_OK;
    if (!job->assign)
        SO_TRY(so_cpu_check_ids(call, entries));
    if (!job->out.data)
        return SCATTEROPS_OK;
    return so_cpu_for_rows(call, entries->length, &job->out, move_task, job);
}
