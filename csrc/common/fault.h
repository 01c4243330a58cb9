/* What makes an id or an offset bad, and the record that describes one. */
#ifndef SO_COMMON_FAULT_H
#define SO_COMMON_FAULT_H

#include "common/index.h"

typedef enum so_fault_kind {
    SO_NO_FAULT,
    SO_ID_OUT_OF_RANGE,
    SO_ID_UNSORTED,
    SO_OFFSET_OUT_OF_RANGE,
    SO_OFFSET_FALLS,
    SO_COORD_OUT_OF_RANGE,
    SO_TUPLE_OUT_OF_RANGE,
    SO_EDGE_FALLS
} so_fault_kind;

typedef struct so_finding {
    so_fault_kind kind;
    int64_t position, value;
    int64_t bound; /* the size or length; for disorder, the value before */
} so_finding;

struct scatterops_fault {
    int32_t claimed; /* set by the one thread that goes on to write the record */
    int32_t ready;   /* set last */
    const char *label;
    so_finding finding;
};

SO_INLINE so_finding so_judge_id(int64_t id, int64_t position, int64_t size) {
    const bool good = id == -1 || so_within(id, size);
    const so_finding finding = {good ? SO_NO_FAULT : SO_ID_OUT_OF_RANGE, position, id, size};
    return finding;
}

SO_INLINE so_finding so_judge_sorted_id(so_ids ids, int64_t position, int64_t size) {
    so_finding finding = so_judge_id(so_get(ids, position), position, size);
    const int64_t before = position > 0 ? so_get(ids, position - 1) : 0;
    /* After an id that is out of range, that id is the fault to report. */
    if (!finding.kind && so_within(finding.value, before) && !so_judge_id(before, 0, size).kind) {
        finding.kind = SO_ID_UNSORTED;
        finding.bound = before;
    }
    return finding;
}

SO_INLINE so_finding so_judge_offset(so_ids offsets, int64_t position, int64_t length) {
    so_finding finding = {SO_NO_FAULT, position, so_get(offsets, position), length};
    const int64_t before = position > 0 ? so_get(offsets, position - 1) : 0;
    if (!so_within(finding.value, length + 1)) {
        finding.kind = SO_OFFSET_OUT_OF_RANGE;
    } else if (finding.value < before && before <= length) {
        finding.kind = SO_OFFSET_FALLS;
        finding.bound = before;
    }
    return finding;
}

#endif
