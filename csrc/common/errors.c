/* The thread's last error message. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "common/call.h"

static _Thread_local char message[512];

const char *scatterops_last_error(void) {
    return message;
}

scatterops_status so_fail(const char *label, scatterops_status status, const char *format, ...) {
    const size_t start = (size_t)snprintf(message, sizeof message, "%.100s: ", label);
    va_list values;
    va_start(values, format);
    (void)vsnprintf(message + start, sizeof message - start, format, values);
    va_end(values);
    return status;
}

static scatterops_status fail_search(const char *label, so_index_error error) {
    switch (error.kind) {
    case SO_CELL_SINGULAR:
        return so_fail(label, SCATTEROPS_ERROR_VALUE,
                       "the cell of cloud %" PRId64 " is singular or not finite, but its periodic "
                       "vectors need to be independent; pass pbc=False for an axis that has none",
                       error.position);
    case SO_TOO_MANY_IMAGES:
        return so_fail(label, SCATTEROPS_ERROR_VALUE,
                       "the radius reaches more images of the cell of cloud %" PRId64
                       " than the limit of %" PRId64 "; check that both have the same unit",
                       error.position, error.bound);
    case SO_TOO_MANY_PAIRS:
        return so_fail(label, SCATTEROPS_ERROR_INDEX,
                       "there are %s%" PRId64 " pairs, but capacity is %" PRId64,
                       error.value > SCATTEROPS_MAX_LENGTH ? "over " : "",
                       so_min(error.value, SCATTEROPS_MAX_LENGTH), error.bound);
    default:
        return so_fail(
            label, SCATTEROPS_ERROR_VALUE,
            "row %" PRId64 " of %s lies past the limit of %" PRId64 " cells from the origin",
            error.position, error.kind == SO_POINT_TOO_FAR ? "points" : "queries", error.bound);
    }
}

scatterops_status so_fail_index(const char *label, so_index_error error) {
    static const struct {
        const char *argument, *complaint, *need;
    } texts[] = {
        [SO_ID_OUT_OF_RANGE] = {"index", "out of range for size", "-1 or from 0 to size - 1"},
        [SO_ID_UNSORTED] = {"index", "after", "sorted, with any -1 last"},
        [SO_ID_NOT_RISING] = {"rows", "after", "distinct and sorted, with any -1 last"},
        [SO_BAG_ID_OUT_OF_RANGE] = {"ids", "out of range for size", "-1 or from 0 to size - 1"},
        [SO_OFFSET_OUT_OF_RANGE] = {"offsets", "out of range for length", "from 0 to length"},
        [SO_OFFSET_FALLS] = {"offsets", "after", "sorted"},
        [SO_COORD_OUT_OF_RANGE] = {"coords", "out of range for size", "below their size in shape"},
        [SO_TUPLE_OUT_OF_RANGE] = {"indices", "out of range for size", "from -size to size - 1"},
        [SO_SRC_OUT_OF_RANGE] = {"src_index", "out of range for size", "-1 or from 0 to size - 1"},
        [SO_DST_OUT_OF_RANGE] = {"dst_index", "out of range for size", "-1 or from 0 to size - 1"},
        [SO_BATCH_OUT_OF_RANGE] = {"batch", "out of range for size", "-1 or from 0 to size - 1"},
        [SO_BATCH_UNSORTED] = {"batch", "after", "sorted, with any -1 last"},
        [SO_QUERY_BATCH_OUT_OF_RANGE] = {"query_batch", "out of range for size",
                                         "-1 or from 0 to size - 1"},
        [SO_QUERY_BATCH_UNSORTED] = {"query_batch", "after", "sorted, with any -1 last"},
        [SO_START_OUTSIDE] = {"start", "which is no row of cloud",
                              "-1 or a row of their own cloud"},
    };
    if (error.kind == SO_EDGE_FALLS)
        return so_fail(label, SCATTEROPS_ERROR_INDEX,
                       "edges falls, or holds NaN, after position %" PRId64
                       ", but needs to be sorted",
                       error.position);
    if (error.kind >= SO_CELL_SINGULAR)
        return fail_search(label, error);
    return so_fail(
        label, SCATTEROPS_ERROR_INDEX,
        "%s holds %" PRId64 " at position %" PRId64 ", %s %" PRId64 "; values must be %s",
        texts[error.kind].argument, error.value, error.position, texts[error.kind].complaint,
        error.bound == SO_UNBOUNDED ? INT64_MAX : error.bound, texts[error.kind].need);
}
