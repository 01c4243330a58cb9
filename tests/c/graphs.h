/* Small random graphs, and features of small integers. */
#ifndef GRAPHS_H
#define GRAPHS_H

#include "harness.h"

enum { NODES = 9, HEADS = 2, WIDTH = 12, HEAD_WIDTH = WIDTH / HEADS };

static inline scatterops_array numbers(int64_t rows, int64_t inner) {
    const scatterops_array array = guarded_array(SCATTEROPS_FLOAT32, 1, rows, inner);
    for (int64_t at = 0; at < rows * inner; ++at)
        ((float *)array.data)[at] = (float)(draw(7) - 3);
    return array;
}

static inline float at(const scatterops_array *array, int64_t row, int64_t column) {
    return ((const float *)array->data)[row * array->inner + column];
}

static inline scatterops_index make_ends(int64_t length) {
    int32_t *ids = guarded_vector(SCATTEROPS_INT32, length);
    for (int64_t edge = 0; edge < length; ++edge)
        ids[edge] = (int32_t)draw(NODES + 1) - 1;
    return (scatterops_index){sizeof(scatterops_index), length,     NODES, ids,
                              SCATTEROPS_INT32,         .stride = 1};
}

static inline scatterops_edges make_edges(int64_t length) {
    scatterops_edges edges = {sizeof edges, guarded_vector(SCATTEROPS_INT32, length),
                              make_ends(length)};
    edges.groups.sorted_ids = guarded_vector(SCATTEROPS_INT32, length);
    edges.groups.order = guarded_vector(SCATTEROPS_INT32, length);
    edges.groups.offsets = guarded_vector(SCATTEROPS_INT32, NODES + 1);
    return edges;
}

#endif
