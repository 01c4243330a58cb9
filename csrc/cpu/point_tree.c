/* Builds the tree of common/point_tree.h. */
#include "common/curve.h"
#include "cpu/cpu.h"

enum { POINTS_PER_TASK = 2048 };

scatterops_status so_cpu_prepare_lattices(so_call *call, const so_lattice_job *job) {
    for (int64_t number = 0; !call->sizing && number < job->count; ++number) {
        const so_index_error error = so_prepare_lattice(job, number);
        if (error.kind)
            return so_fail_index(call->label, error);
    }
    return SCATTEROPS_OK;
}

static __attribute__((flatten)) void key_task(int64_t first, int64_t last, void *state) {
    const so_tree_job job = *(const so_tree_job *)state;
    const so_entries *batch = &job.tree.points.batch;
    so_range range = {0};
    double centre[3] = {0};
    for (int64_t row = first; row < last; ++row) {
        if (row >= range.end) {
            range = so_range_of(batch, so_cloud_of(batch, row));
            if (range.end - range.start >= SO_SMALL_CLOUD)
                so_find_centre(&job.tree, range, centre);
        }
        job.keys[row] = so_curve_key(&job, row, range, centre);
    }
}

scatterops_status so_cpu_curve_keys(so_call *call, const so_tree_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    return so_cpu_for(call, job->tree.points.rows.rows, POINTS_PER_TASK, key_task, job);
}

/* ---- Leaves and ranges ---- */

typedef struct placing {
    const so_tree_job *job;
    int64_t places, queries;
    bool has_failed;
} placing;

static so_index_error place_item(const placing *all, int64_t item) {
    so_index_error error = {SO_NO_FAULT, 0, 0, 0};
    if (item < all->places)
        error = so_place_point(all->job, item);
    return !error.kind && item < all->queries ? so_prepare_query(all->job, item) : error;
}

static __attribute__((flatten)) void place_task(int64_t first, int64_t last, void *state) {
    placing *all = state;
    for (int64_t item = first; item < last; ++item)
        if (place_item(all, item).kind)
            __atomic_store_n(&all->has_failed, true, __ATOMIC_RELAXED);
}

/* ---- Boxes ---- */

typedef struct level {
    const so_point_tree *tree;
    int height;
} level;

/* Writes the box of `child` to its parent, which has the level's height. A child past the last has
 * an empty box. The comparisons are false for NaN, and so leave it out. */
#define BOUND(T)                                                                                   \
    static void bound_##T(const level *of, int64_t child) {                                        \
        const so_point_tree *tree = of->tree;                                                      \
        const so_leaf_##T *leaves = tree->levels[0];                                               \
        const so_node_##T *nodes = tree->levels[of->height - 1];                                   \
        so_node_##T *parent = (so_node_##T *)tree->levels[of->height] + child / SO_FANOUT;         \
        const bool exists = child < so_nodes_at(tree->points.rows.rows, of->height - 1);           \
        const bool is_leaf = of->height == 1;                                                      \
        for (int axis = 0; axis < 3; ++axis) {                                                     \
            T low = INFINITY;                                                                      \
            T high = -INFINITY;                                                                    \
            for (int at = 0; exists && at < SO_FANOUT; ++at) {                                     \
                const T from = is_leaf ? leaves[child].at[axis][at] : nodes[child].low[axis][at];  \
                const T to = is_leaf ? from : nodes[child].high[axis][at];                         \
                low = from < low ? from : low;                                                     \
                high = to > high ? to : high;                                                      \
            }                                                                                      \
            parent->low[axis][child % SO_FANOUT] = low;                                            \
            parent->high[axis][child % SO_FANOUT] = high;                                          \
        }                                                                                          \
        int64_t lowest = INT32_MAX;                                                                \
        for (int at = 0; exists && at < SO_FANOUT; ++at)                                           \
            lowest = so_min(lowest, (uint32_t)(is_leaf ? leaves[child].numbers[at]                 \
                                                       : nodes[child].lowest[at]));                \
        parent->lowest[child % SO_FANOUT] = (int32_t)lowest;                                       \
    }                                                                                              \
    SO_CPU_TASK(bound_task_##T, level, bound_##T)
BOUND(float)
BOUND(double)
#undef BOUND

scatterops_status so_cpu_build_point_tree(so_call *call, const so_tree_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    const so_point_tree *tree = &job->tree;
    const int64_t length = tree->points.rows.rows;
    placing all = {job, so_nodes_at(length, 0) * SO_FANOUT, tree->queries.rows.rows, false};
    const int64_t items = so_max(all.places, all.queries);
    SO_TRY(so_cpu_for(call, items, POINTS_PER_TASK, place_task, &all));
    for (int64_t item = 0; all.has_failed && item < items; ++item)
        if (place_item(&all, item).kind)
            return so_fail_index(call->label, place_item(&all, item));
    for (level next = {tree, 1}; next.height <= tree->height; ++next.height)
        SO_TRY(so_cpu_for(call, so_nodes_at(length, next.height) * SO_FANOUT, POINTS_PER_TASK,
                          so_is_double(tree) ? bound_task_double : bound_task_float, &next));
    return SCATTEROPS_OK;
}
