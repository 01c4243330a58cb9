#include "arguments.h"

int64_t plus_one(int64_t count) {
    return (int64_t)((uint64_t)count + 1);
}

int64_t times(int64_t a, int64_t b) {
    return (int64_t)((uint64_t)a * (uint64_t)b);
}

scatterops_array *rows_of(shape of, int64_t rows) {
    return any_array(of.dtype, of.outer, rows, of.inner, 100);
}

scatterops_array *integers(int64_t rows, int64_t inner, int64_t bound) {
    return any_array(pick_integers(), 1, rows, inner, bound);
}

scatterops_array *offsets_for(int64_t size, int64_t length) {
    scatterops_array *offsets = integers(plus_one(size), 1, plus_one(length));
    put_in_order(offsets);
    return offsets;
}

/* ---- Indices and options ---- */

scatterops_index *plain_index(shape of, bool sorted) {
    NEW(scatterops_index, index);
    const scatterops_array *ids = integers(of.length, 1, of.size);
    if (sorted)
        put_in_order(ids);
    index->length = ids->rows;
    index->size = mostly(of.size);
    index->ids = ids->outer > 0 && ids->inner > 0 ? ids->data : NULL;
    index->dtype = ids->dtype;
    index->stride = ids->row_stride;
    imaginary |= ids->outer != 1 || ids->inner != 1;
    return index;
}

/* Its contents are any numbers, as those of a damaged file would be. */
scatterops_index *buffers(shape of, bool with_ids, bool with_order) {
    NEW(scatterops_index, groups);
    *groups = (scatterops_index){groups->struct_size,
                                 of.length,
                                 of.size,
                                 NULL,
                                 INT32,
                                 1,
                                 NULL,
                                 NULL,
                                 vector(INT32, plus_one(of.size), plus_one(of.length))};
    groups->ids = groups->sorted_ids = with_ids ? vector(INT32, of.length, of.size) : NULL;
    if (with_order) {
        groups->sorted_ids = vector(INT32, of.length, of.size);
        groups->order = vector(INT32, of.length, of.length);
    }
    return groups;
}

scatterops_index *any_index(shape of) {
    const int form = pick(8);
    if (form < 3)
        return plain_index(of, false);
    damaged = form == 3;
    if (damaged)
        return buffers(of, pick(2), pick(2));
    scatterops_index *groups = buffers(of, form != 4, form > 5);
    if (form == 4) {
        const scatterops_array *offsets = offsets_for(of.size, of.length);
        RUN(group_offsets, groups, offsets);
    } else if (form == 5) {
        const scatterops_index *index = plain_index(of, true);
        RUN(group_sorted, groups, index);
    } else {
        const scatterops_index *index = plain_index(of, false);
        RUN(group, groups, index);
    }
    damaged = !succeeded;
    return groups;
}

scatterops_scalar *any_alpha(int32_t dtype) {
    if (pick(4) < 3)
        return NULL;
    scatterops_scalar *alpha = scratch(sizeof *alpha);
    alpha->real = pick_real();
    alpha->integer = pick_count();
    const bool narrow = dtype != SCATTEROPS_FLOAT64 && dtype < INT32;
    alpha->data = pick(2) ? vector(narrow ? FLOAT32 : SCATTEROPS_FLOAT64, 1, 0) : NULL;
    return alpha;
}

scatterops_scatter_options *any_options(shape of) {
    NEW(scatterops_scatter_options, options);
    options->reduce = (int32_t)mostly(pick(6));
    options->mode = (int32_t)mostly(pick(3));
    options->deterministic = pick(2);
    options->alpha = any_alpha(of.dtype);
    options->arg = pick(4) == 3 ? any_array(INT64, of.outer, of.size, of.inner, 0) : NULL;
    options->counts = pick(8) == 7 ? vector(INT32, of.size, of.length) : NULL;
    return options;
}

scatterops_array *output(shape of, int64_t rows) {
    of.dtype = pick(8) == 7 ? FLOAT32 : of.dtype;
    return rows_of(of, rows);
}
