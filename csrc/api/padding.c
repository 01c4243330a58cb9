#include "api/padding.h"

#include <string.h>

#include "api/arguments.h"
#include "api/groups.h"
#include "api/paths.h"
#include "api/rank.h"

static scatterops_status list_by_sorting(so_call *call, const so_entry_list_job *job,
                                         const scatterops_index *index, so_entry_lists *lists) {
    so_entries runs;
    SO_TRY(so_runs_of(call, index, &runs, NULL));
    if (!runs.offsets) {
        runs.offsets = so_take_ids(call, runs.size + 1, false).data;
        SO_TRY(call->backend->find_offsets(call, &runs));
    }
    *lists = so_entry_lists_of(runs);
    if (!job->ranks)
        return SCATTEROPS_OK;
    const so_rank_job rank = {.out = so_ids_at(job->ranks, true), .entries = runs};
    const so_ranks_to_rows_job cap = {job->ranks, job->entries, job->limit, 0, 1};
    SO_TRY(call->backend->rank_runs(call, &rank));
    return call->backend->ranks_to_rows(call, &cap);
}

scatterops_status so_padding_steps(so_call *call, const void *state) {
    const so_padding *job = state;
    so_pad_job pad = job->pad;
    const so_entry_list_job list = {so_entries_of(job->index), pad.capacity, job->slots};
    SO_TRY(so_pads_by_lists(call, job->index, job->frames)
               ? call->backend->list_entries(call, &list, &pad.lists)
               : list_by_sorting(call, &list, job->index, &pad.lists));
    return call->backend->pad(call, &pad);
}

/* Checks the arguments that both directions have. `pads` tells that `padded` is the output. */
static scatterops_status check_both(so_arguments *arguments, bool pads,
                                    const scatterops_index **given_index,
                                    const scatterops_array *given_padded, scatterops_array *padded,
                                    const scatterops_array *given_rows, scatterops_array *rows) {
    so_call *call = arguments->call;
    SO_TRY(so_check_array(arguments, "padded", pads ? SO_WRITE : SO_READ, given_padded, padded));
    SO_TRY(so_check_array(arguments, "rows", pads ? SO_READ : SO_WRITE, given_rows, rows));
    SO_TRY(so_check_index(arguments, "index", SO_READ, given_index));
    const scatterops_index *index = *given_index;
    SO_TRY(so_check_count(call, "the size", index->size, 0));
    SO_TRY(so_check_count(call, "the capacity", padded->rows, 0));
    SO_REQUIRE(call, padded->dtype == rows->dtype, TYPE, "padded needs the dtype of rows");
    SO_TRY(so_check_shape(call, "rows", rows, 1, index->length, rows->inner));
    return so_check_shape(call, "padded", padded, index->size, padded->rows, rows->inner);
}

static scatterops_status to_padded(const scatterops_context *context,
                                   const scatterops_array *padded, const scatterops_array *given,
                                   const scatterops_array *rows, const scatterops_index *index,
                                   const void *fill, so_request request) {
    so_call call;
    so_arguments arguments;
    scatterops_array counts = {0};
    so_padding job = {.index = index};
    so_pad_job *pad = &job.pad;
    SO_TRY(so_begin_checks(&arguments, &call, context, "to_padded"));
    SO_TRY(check_both(&arguments, true, &job.index, padded, &pad->out, rows, &pad->src));
    SO_REQUIRE(&call, !pad->out.data || so_is_dense(&pad->out), VALUE,
               "padded has gaps or is transposed, but needs to be dense");
    if (given)
        SO_TRY(
            so_check_integers(&arguments, "counts", SO_WRITE, given, job.index->size, 1, &counts));
    pad->counts = so_first_column(&counts);
    pad->capacity = pad->out.rows;
    const size_t bytes = (size_t)so_element_bytes(pad->out.dtype);
    for (size_t at = 0; fill && at < sizeof pad->pattern; at += bytes)
        memcpy((char *)pad->pattern + at, fill, bytes);
    return so_finish(&call, request, so_padding_steps, &job);
}

typedef struct unpad_job {
    scatterops_array rows, padded;
    const scatterops_index *index;
} unpad_job;

/* A gather from `padded`, viewed as one array of rows whose stride divides both of its strides. */
static scatterops_status unpad_steps(so_call *call, const void *state) {
    const unpad_job *job = state;
    const scatterops_array *padded = &job->padded;
    const int64_t step = so_max(so_gcd(padded->outer_stride, padded->row_stride), 1);
    const so_ids places = so_take_ids(call, job->index->length, true);
    so_ranks_to_rows_job place = {places.data, so_entries_of(job->index), padded->rows,
                                  padded->outer_stride / step, padded->row_stride / step};
    SO_TRY(so_rank(call, places, job->index));
    SO_TRY(so_ensure_ids(call, &place.entries));
    SO_TRY(call->backend->ranks_to_rows(call, &place));
    const int64_t size =
        (padded->outer - 1) * place.id_step + (padded->rows - 1) * place.rank_step + 1;
    const so_copy_rows_job copy = {
        .out = job->rows,
        .src = {padded->data, padded->dtype, 1, size, padded->inner, 0, step, padded->inner_stride},
        .entries = {.length = job->index->length, .size = size, .group = places}};
    return call->backend->copy_rows(call, &copy);
}

static scatterops_status from_padded(const scatterops_context *context,
                                     const scatterops_array *rows, const scatterops_array *padded,
                                     const scatterops_index *index, so_request request) {
    so_call call;
    so_arguments arguments;
    unpad_job job = {.index = index};
    SO_TRY(so_begin_checks(&arguments, &call, context, "from_padded"));
    SO_TRY(check_both(&arguments, false, &job.index, padded, &job.padded, rows, &job.rows));
    return so_finish(&call, request, unpad_steps, &job);
}

scatterops_status scatterops_to_padded(const scatterops_context *context,
                                       const scatterops_array *padded,
                                       const scatterops_array *counts, const scatterops_array *rows,
                                       const scatterops_index *index, const void *fill) {
    return to_padded(context, padded, counts, rows, index, fill, SO_RUN);
}

scatterops_status
scatterops_to_padded_workspace(const scatterops_context *context, const scatterops_array *padded,
                               const scatterops_array *counts, const scatterops_array *rows,
                               const scatterops_index *index, const void *fill, int64_t *bytes) {
    return to_padded(context, padded, counts, rows, index, fill, SO_QUERY(bytes));
}

scatterops_status scatterops_from_padded(const scatterops_context *context,
                                         const scatterops_array *rows,
                                         const scatterops_array *padded,
                                         const scatterops_index *index) {
    return from_padded(context, rows, padded, index, SO_RUN);
}

scatterops_status scatterops_from_padded_workspace(const scatterops_context *context,
                                                   const scatterops_array *rows,
                                                   const scatterops_array *padded,
                                                   const scatterops_index *index, int64_t *bytes) {
    return from_padded(context, rows, padded, index, SO_QUERY(bytes));
}
