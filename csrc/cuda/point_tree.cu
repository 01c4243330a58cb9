/* Builds the tree of common/point_tree.h. */
#include "common/curve.h"
#include "cuda/point_tree.cuh"

enum { NODE_PLACES = SO_FANOUT * SO_FANOUT }; /* under a node of height 1 */

/* ---- Kernels ---- */

static __global__ void prepare_lattices(const __grid_constant__ so_lattice_job job,
                                        so_fault_recorder recorder) {
    if (so_thread() < job.count)
        so_record_fault(recorder, so_prepare_lattice(&job, so_thread()));
}

static __global__ void curve_keys(const __grid_constant__ so_tree_job job) {
    const so_entries *batch = &job.tree.points.batch;
    const int64_t row = so_thread();
    if (row >= batch->length)
        return;
    const so_range range = so_range_of(batch, so_cloud_of(batch, row));
    double centre[3] = {};
    if (range.end - range.start >= SO_SMALL_CLOUD)
        so_find_centre(&job.tree, range, centre);
    job.keys[row] = so_curve_key(&job, row, range, centre);
}

/* A warp writes the box of `child` to its parent, which has `height`. The child's own children have
 * been written. A child past the last has an empty box. */
template <typename T>
static __device__ __forceinline__ void bound(const so_point_tree &tree, int height,
                                             uint32_t child) {
    const int64_t length = tree.points.rows.rows;
    const uint32_t below = child * SO_FANOUT + so_lane();
    so_box<T> box = so_box<T>::empty();
    if (below < so_nodes_at(length, height - 2))
        box.add(so_box<T>::of(tree, height - 1, below));
    so_node<T> &parent = ((so_node<T> *)tree.levels[height])[child / SO_FANOUT];
    const uint32_t lowest = so_warp_min(box.lowest);
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
        const T low = so_warp_min(box.low[axis]), high = -so_warp_min(-box.high[axis]);
        if (so_lane() == 0) {
            parent.low[axis][child % SO_FANOUT] = low;
            parent.high[axis][child % SO_FANOUT] = high;
            parent.lowest[child % SO_FANOUT] = lowest;
        }
    }
}

/* A block fills one node of height 1 and its leaves, and prepares as many queries. */
template <typename T>
static __global__ void __launch_bounds__(NODE_PLACES)
    place_points(const __grid_constant__ so_tree_job job, so_fault_recorder recorder) {
    const so_point_tree &tree = job.tree;
    const int64_t item = (int64_t)blockIdx.x * NODE_PLACES + threadIdx.x;
    if (item == 0 && tree.crowded_sum)
        *tree.crowded_sum = 0;
    if (item / SO_FANOUT < so_nodes_at(tree.points.rows.rows, 0))
        so_record_fault(recorder, so_place_point(&job, item));
    if (item < tree.queries.rows.rows)
        so_record_fault(recorder, so_prepare_query(&job, item));
    if (blockIdx.x >= so_nodes_at(tree.points.rows.rows, 1))
        return;
    bound<T>(tree, 1, item / SO_FANOUT);
    __syncthreads();
    if (threadIdx.x < SO_WARP && tree.height > 1)
        bound<T>(tree, 2, blockIdx.x);
}

/* One block fills the few higher nodes. */
template <typename T>
static __global__ void __launch_bounds__(NODE_PLACES)
    bound_upper_nodes(const __grid_constant__ so_point_tree tree) {
    for (int height = 3; height <= tree.height; ++height) {
        const int64_t children = so_nodes_at(tree.points.rows.rows, height - 1);
        for (uint32_t child = threadIdx.x / SO_WARP; child < children; child += SO_FANOUT)
            bound<T>(tree, height, child);
        __syncthreads();
    }
}

/* ---- Launchers ---- */

scatterops_status so_cuda_prepare_lattices(so_call *call, const so_lattice_job *job) {
    return so_launch(call, prepare_lattices, so_blocks(job->count, SO_BLOCK), SO_BLOCK, *job,
                     so_fault_recorder_of(call));
}

scatterops_status so_cuda_curve_keys(so_call *call, const so_tree_job *job) {
    return so_launch(call, curve_keys, so_blocks(job->tree.points.rows.rows, SO_BLOCK), SO_BLOCK,
                     *job);
}

template <typename T>
static scatterops_status build(so_call *call, const so_tree_job *job) {
    const so_point_tree &tree = job->tree;
    const int64_t items = so_max(tree.points.rows.rows, tree.queries.rows.rows);
    SO_TRY(so_launch(call, place_points<T>, so_blocks(items, NODE_PLACES), NODE_PLACES, *job,
                     so_fault_recorder_of(call)));
    return so_launch(call, bound_upper_nodes<T>, tree.height > 2, NODE_PLACES, tree);
}

scatterops_status so_cuda_build_point_tree(so_call *call, const so_tree_job *job) {
    return so_is_double(&job->tree) ? build<double>(call, job) : build<float>(call, job);
}
