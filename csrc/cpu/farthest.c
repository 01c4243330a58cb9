/* Farthest point sampling, with a thread for each cloud. Each leaf remembers its farthest point. A
 * new sample changes a leaf only if it is nearer to the leaf's box than that point's distance. */
#include "cpu/distances.h"

/* `square` is the squared distance to the nearest sample, or -1 if the point cannot be chosen. */
typedef struct farthest {
    double square;
    int32_t number;
} farthest;

typedef struct sampling {
    so_farthest_job job;
    double *squares; /* by place */
    /* A leaf may hold points of two clouds, so this is indexed by the leaf plus the cloud. */
    farthest *by_leaf;
} sampling;

static inline farthest farther(farthest a, farthest b) {
    return a.square > b.square || (a.square == b.square && a.number < b.number) ? a : b;
}

/* Takes a new sample into account, or starts the leaf if `sample` is -1. */
static inline farthest update_leaf(const sampling *all, so_range range, int64_t leaf,
                                   int32_t sample, const so_probe *probe) {
    const so_point_tree *tree = &all->job.tree;
    const int32_t *numbers = so_leaf_numbers(tree, leaf);
    double to_sample[1][SO_FANOUT];
    if (sample >= 0 && so_is_spatial(tree))
        so_measure(tree, 0, leaf, probe, to_sample[0]);
    else if (sample >= 0)
        so_measure_features(tree, leaf, &tree->points.rows, sample, 1, to_sample);
    farthest best = {-1, -1};
    for (uint32_t left = so_children_in(range, 0, leaf); left; left &= left - 1) {
        const int lane = __builtin_ctz(left);
        double *square = &all->squares[leaf * SO_FANOUT + lane];
        if (numbers[lane] < 0 || numbers[lane] == sample)
            *square = -1;
        else if (sample < 0)
            *square = INFINITY;
        else
            *square = to_sample[0][lane] < *square ? to_sample[0][lane] : *square;
        best = farther(best, (farthest){*square, numbers[lane]});
    }
    return best;
}

/* Returns the number of the next sample, or -1 if the cloud has run out. */
static inline int32_t update_cloud(const sampling *all, so_range range, int32_t sample) {
    const so_point_tree *tree = &all->job.tree;
    so_probe probe = {{0}, {0}, 0};
    if (sample >= 0)
        memcpy(probe.at, so_load_point(&tree->points.rows, sample, NULL).at, sizeof probe.at);
    const int64_t first = range.start / SO_FANOUT;
    double to_boxes[SO_FANOUT]; /* a bound in any number of dimensions, as more only add to it */
    farthest best = {-1, -1};
    for (int64_t leaf = first; leaf * SO_FANOUT < range.end; ++leaf) {
        farthest *own = &all->by_leaf[leaf + range.cloud];
        if (leaf == first || leaf % SO_FANOUT == 0)
            so_measure(tree, 1, leaf / SO_FANOUT, &probe, to_boxes);
        /* A leaf whose points are all at distance 0 may still hold the sample. */
        if (sample < 0 || to_boxes[leaf % SO_FANOUT] < own->square || own->number == sample)
            *own = update_leaf(all, range, leaf, sample, &probe);
        best = farther(best, *own);
    }
    return best.square < 0 ? -1 : best.number;
}

SO_CPU_VECTORISED_TASK sample_task(int64_t first, int64_t last, void *state) {
    const sampling all = *(const sampling *)state;
    for (int64_t cloud = first; cloud < last; ++cloud) {
        const so_range range = so_range_of(&all.job.tree.points.batch, cloud);
        const int32_t start = so_first_chosen(&all.job, cloud, range);
        int32_t sample = range.start < range.end ? update_cloud(&all, range, -1) : -1;
        sample = start >= 0 ? start : sample;
        for (int64_t at = 0; at < all.job.out.inner; ++at) {
            so_set(so_row_of(&all.job.out, cloud), at, sample);
            sample = sample < 0 ? -1 : update_cloud(&all, range, sample);
        }
    }
}

scatterops_status so_cpu_farthest_points(so_call *call, const so_farthest_job *job) {
    const so_entries *batch = &job->tree.points.batch;
    const int64_t leaves = so_nodes_at(batch->length, 0) + batch->size;
    const sampling all = {*job, so_take_workspace(call, batch->length * (int64_t)sizeof(double)),
                          so_take_workspace(call, leaves * (int64_t)sizeof(farthest))};
    if (call->sizing || !job->out.data)
        return SCATTEROPS_OK;
    for (int64_t cloud = 0; cloud < batch->size; ++cloud) {
        const so_index_error error = so_check_start(job, cloud, so_range_of(batch, cloud));
        if (error.kind)
            return so_fail_index(call->label, error);
    }
    return so_cpu_for(call, batch->size, 1, sample_task, &all);
}
