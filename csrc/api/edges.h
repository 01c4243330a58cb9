/* What the operations along edges share. */
#ifndef SO_API_EDGES_H
#define SO_API_EDGES_H

#include "api/arguments.h"

/* A checked scatterops_edges. */
typedef struct so_grouped_edges {
    const scatterops_index *groups;
    int32_t *neighbours;
} so_grouped_edges;

scatterops_status so_check_edges(so_arguments *arguments, const char *name,
                                 const scatterops_edges *given, so_grouped_edges *checked);

/* Checks the two groupings of one graph. */
scatterops_status so_check_graph(so_arguments *arguments, const scatterops_edges *given_by_src,
                                 const scatterops_edges *given_by_dst, so_grouped_edges *by_src,
                                 so_grouped_edges *by_dst);

/* Checks an array of floats with a row for each node. */
scatterops_status so_check_node_rows(so_arguments *arguments, const char *name,
                                     const scatterops_array *given, scatterops_array *checked);

/* The edges as kernels read them, where their neighbours are among `other_nodes`. */
so_adjacency so_adjacency_of(so_grouped_edges edges, int64_t other_nodes);

#endif
