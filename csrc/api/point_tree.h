/* Checks points, and builds their search tree. See common/point_tree.h. */
#ifndef SO_API_POINT_TREE_H
#define SO_API_POINT_TREE_H

#include "api/arguments.h"

/* `batch` may be null. */
scatterops_status so_check_points(so_arguments *arguments, const char *name,
                                  const scatterops_array *rows, const char *batch_name,
                                  const scatterops_index *batch, so_points *checked);

/* Reserves the leaves and the nodes from the workspace of `memory`. */
void so_take_point_tree(so_call *memory, so_point_tree *tree);

scatterops_status so_build_point_tree(so_call *call, const so_point_tree *tree, bool sorts);

#endif
