/* Checks of one id or offset, and the record in which a CUDA kernel reports a bad one. */
#ifndef SO_COMMON_FAULT_H
#define SO_COMMON_FAULT_H

#include "common/index.h"

typedef enum so_fault_kind {
    SO_NO_FAULT,
    SO_ID_OUT_OF_RANGE,
    SO_ID_UNSORTED,
    SO_ID_NOT_RISING,
    SO_BAG_ID_OUT_OF_RANGE,
    SO_OFFSET_OUT_OF_RANGE,
    SO_OFFSET_FALLS,
    SO_COORD_OUT_OF_RANGE,
    SO_TUPLE_OUT_OF_RANGE,
    SO_EDGE_FALLS,
    SO_SRC_OUT_OF_RANGE, /* the two ends of a graph's edges */
    SO_DST_OUT_OF_RANGE,
    SO_BATCH_OUT_OF_RANGE, /* from here on, those of neighbor search */
    SO_BATCH_UNSORTED,
    SO_QUERY_BATCH_OUT_OF_RANGE,
    SO_QUERY_BATCH_UNSORTED,
    SO_START_OUTSIDE,
    SO_CELL_SINGULAR,
    SO_TOO_MANY_IMAGES,
    SO_POINT_TOO_FAR,
    SO_QUERY_TOO_FAR,
    SO_TOO_MANY_PAIRS
} so_fault_kind;

typedef struct so_index_error {
    so_fault_kind kind;
    int64_t position, value;
    /* The size or length that was exceeded. For unsorted input, the previous value. */
    int64_t bound;
} so_index_error;

struct scatterops_fault {
    int32_t claimed; /* set by the one thread that may write the record */
    int32_t ready;   /* set once the record is complete */
    int32_t device;
    const char *label;
    so_index_error error;
};

SO_INLINE so_index_error so_check_id(int64_t id, int64_t position, int64_t size) {
    const bool good = id == -1 || so_within(id, size);
    const so_index_error error = {good ? SO_NO_FAULT : SO_ID_OUT_OF_RANGE, position, id, size};
    return error;
}

/* The same error, if there is one, reported as another kind. */
SO_INLINE so_index_error so_error_as(so_fault_kind kind, so_index_error error) {
    error.kind = error.kind ? kind : SO_NO_FAULT;
    return error;
}

SO_INLINE so_index_error so_check_sorted_id(so_ids ids, int64_t position, int64_t size) {
    so_index_error error = so_check_id(so_get(ids, position), position, size);
    const int64_t before = position > 0 ? so_get(ids, position - 1) : 0;
    /* If the previous id is out of range, that is the error to report, and not the order. */
    if (!error.kind && so_within(error.value, before) && !so_check_id(before, 0, size).kind) {
        error.kind = SO_ID_UNSORTED;
        error.bound = before;
    }
    return error;
}

/* The bounds of consecutive groups, as a caller gives them. */
typedef struct so_offsets {
    so_ids given;    /* without data, the groups share the entries equally */
    bool lacks_last; /* the last group ends with the entries */
} so_offsets;

/* Reads and checks one of the offsets that `runs` is to have. */
SO_INLINE so_index_error so_check_offset(so_offsets offsets, int64_t position,
                                         const so_entries *runs) {
    const int64_t length = runs->length;
    so_index_error error = {SO_NO_FAULT, position, length, length};
    if (!offsets.given.data)
        error.value = position * (length / so_max(runs->size, 1));
    if (!offsets.given.data || (offsets.lacks_last && position == runs->size))
        return error;
    error.value = so_get(offsets.given, position);
    const int64_t before = position > 0 ? so_get(offsets.given, position - 1) : 0;
    if (!so_within(error.value, length + 1)) {
        error.kind = SO_OFFSET_OUT_OF_RANGE;
    } else if (error.value < before && before <= length) {
        error.kind = SO_OFFSET_FALLS;
        error.bound = before;
    }
    return error;
}

#endif
