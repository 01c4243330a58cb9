#include "api/point_tree.h"

#include <inttypes.h>

#include "api/groups.h"
#include "common/curve.h"

scatterops_status so_check_points(so_arguments *arguments, const char *name,
                                  const scatterops_array *rows, const char *batch_name,
                                  const scatterops_index *batch, so_points *checked) {
    so_call *call = arguments->call;
    SO_TRY(so_check_array(arguments, name, SO_READ, rows, &checked->rows));
    SO_REQUIRE(call, so_is_float(rows->dtype), TYPE, "%s is %s, but needs a float type", name,
               so_dtype_name(rows->dtype));
    SO_TRY(so_check_shape(call, name, rows, 1, rows->rows, rows->inner));
    SO_TRY(so_check_count(call, "the number of points", rows->rows, 0));
    SO_TRY(so_check_count(call, "the number of dimensions", rows->inner, 1));
    checked->batch = (so_entries){.length = rows->rows, .size = 1};
    if (!batch)
        return SCATTEROPS_OK;
    SO_TRY(so_check_index(arguments, batch_name, SO_READ, &batch));
    SO_REQUIRE(call, batch->length == rows->rows, VALUE,
               "%s has %" PRId64 " entries, but needs one for each of the %" PRId64 " %s",
               batch_name, batch->length, rows->rows, name);
    checked->batch = so_entries_of(batch);
    return SCATTEROPS_OK;
}

void so_take_point_tree(so_call *memory, so_point_tree *tree) {
    const int64_t length = tree->points.rows.rows;
    const int64_t leaf_bytes = so_is_double(tree) ? sizeof(so_leaf_double) : sizeof(so_leaf_float);
    const int64_t node_bytes = so_is_double(tree) ? sizeof(so_node_double) : sizeof(so_node_float);
    tree->levels[0] = so_take_workspace(memory, so_nodes_at(length, 0) * leaf_bytes);
    tree->height = 0;
    do {
        ++tree->height;
        tree->levels[tree->height] =
            so_take_workspace(memory, so_nodes_at(length, tree->height) * node_bytes);
    } while (so_nodes_at(length, tree->height) > 1);
}

/* Sets the job's order, which is in workspace. */
static scatterops_status sort_points(so_call *call, so_tree_job *job) {
    enum { KEY_BITS = 62 };
    const so_entries *batch = &job->tree.points.batch;
    const bool is_batched = batch->group.data || batch->offsets;
    const int cloud_bits = is_batched ? so_id_bits(batch->length / SO_SMALL_CLOUD, false) : 0;
    job->cell_bits = (KEY_BITS - cloud_bits - SO_SHELL_BITS) / 3;
    job->keys = so_take_ids(call, batch->length, true).data;
    SO_TRY(call->backend->curve_keys(call, job));
    const int bits = cloud_bits + SO_SHELL_BITS + 3 * job->cell_bits;
    so_sort_job sort = {.ids = so_ids_at(job->keys, true),
                        .runs = {.length = batch->length, .size = (INT64_C(1) << bits) - 1}};
    SO_TRY(call->backend->sort(call, &sort));
    job->order = sort.runs.entry;
    return SCATTEROPS_OK;
}

scatterops_status so_build_point_tree(so_call *call, const so_point_tree *tree, bool sorts) {
    const int64_t workspace_used = call->workspace_used;
    so_tree_job job = {.tree = *tree};
    if (tree->periodic.lattices)
        SO_TRY(call->backend->prepare_lattices(call, &tree->periodic));
    if (sorts && so_is_spatial(tree))
        SO_TRY(sort_points(call, &job));
    SO_TRY(call->backend->build_point_tree(call, &job));
    so_release_workspace(call, workspace_used);
    return SCATTEROPS_OK;
}
