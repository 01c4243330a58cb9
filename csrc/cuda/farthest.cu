/* Farthest point sampling, with a block for each cloud. A small cloud stays in registers.
 *
 * Of a large cloud, each thread keeps a few "chunks": the box of a run of leaves, and their
 * farthest point. The thread's warp reads those leaves only if a new sample is nearer to the box
 * than that point's distance. That is rare, so one block keeps up, and needs no barrier across the
 * grid. */
#include "cuda/point_tree.cuh"

/* `square` is the squared distance to the nearest sample, or -1 if the point cannot be chosen. */
template <typename T>
struct farthest {
    T square;
    int32_t number;

    __device__ __forceinline__ void add(farthest other) {
        if (other.square > square | (other.square == square & other.number < number))
            *this = other;
    }

    __device__ __forceinline__ farthest of_warp() const {
        const auto own = ~so_ordered(square), best = so_warp_min(own);
        farthest found = {0, so_warp_min(own == best ? number : INT32_MAX)};
        const auto bits = ~best;
        memcpy(&found.square, &bits, sizeof bits);
        return found;
    }
};

/* Both kinds of cloud have `update`, which takes a new sample into account, or starts if that is
 * -1. It gives the thread's farthest point. */

template <typename T>
struct small_cloud {
    T points[SO_SAMPLE_POINTS][3];
    farthest<T> own[SO_SAMPLE_POINTS];
    bool needs_all; /* or half of each thread's points are enough */

    __device__ __forceinline__ small_cloud(const so_point_tree &tree, so_range range, int threads)
        : needs_all(range.end - range.start > threads * SO_SAMPLE_POINTS / 2) {
#pragma unroll
        for (int at = 0; at < SO_SAMPLE_POINTS; ++at) {
            const uint32_t place = (uint32_t)range.start + at * threads + threadIdx.x;
            so_box<T> point = so_box<T>::empty();
            if (place < range.end)
                point.add(so_box<T>::of(tree, 0, place));
            memcpy(points[at], point.low, sizeof point.low);
            own[at] =
                farthest<T>{point.lowest == INT32_MAX ? -1 : (T)INFINITY, (int32_t)point.lowest};
        }
    }

    __device__ __forceinline__ farthest<T> update(int32_t sample, const so_probe<T> &probe) {
        farthest<T> best = {-1, -1};
#pragma unroll
        for (int at = 0; at < SO_SAMPLE_POINTS; ++at) {
            if (at == SO_SAMPLE_POINTS / 2 && !needs_all)
                break;
            /* Before the first sample the probe is NaN, which fmin ignores. */
            const T square = fmin(own[at].square, probe.square_to(points[at]));
            own[at].square = own[at].number == sample ? -1 : square;
            best.add(own[at]);
        }
        return best;
    }
};

template <typename T>
struct large_cloud {
    const so_point_tree &tree;
    T *squares; /* by place */
    so_range range;
    uint32_t chunk_leaves;
    so_box<T> boxes[SO_SAMPLE_CHUNKS];
    farthest<T> bests[SO_SAMPLE_CHUNKS];

    /* Nearby chunks change together, so they go to different warps. */
    __device__ __forceinline__ uint32_t first_leaf(int chunk, int lane) const {
        const uint32_t warps = blockDim.x / SO_WARP;
        return range.start / SO_FANOUT +
               ((chunk * SO_WARP + lane) * warps + threadIdx.x / SO_WARP) * chunk_leaves;
    }

    __device__ __forceinline__ uint32_t end_leaf(uint32_t first) const {
        return min(first + chunk_leaves, (range.end - 1U) / SO_FANOUT + 1);
    }

    __device__ __forceinline__ large_cloud(const so_point_tree &tree, T *squares, so_range range)
        : tree(tree), squares(squares), range(range) {
        const uint32_t chunks = SO_SAMPLE_CHUNKS * blockDim.x;
        const uint32_t leaves = (range.end - 1U) / SO_FANOUT + 1 - range.start / SO_FANOUT;
        chunk_leaves = (leaves + chunks - 1) / chunks;
#pragma unroll
        for (int chunk = 0; chunk < SO_SAMPLE_CHUNKS; ++chunk) {
            so_box<T> &box = boxes[chunk] = so_box<T>::empty();
            const uint32_t first = first_leaf(chunk, so_lane());
            for (uint32_t leaf = first; leaf < end_leaf(first); ++leaf)
                box.add(so_box<T>::of(tree, 1, leaf));
            bests[chunk] = farthest<T>{box.lowest == INT32_MAX ? -1 : (T)INFINITY, -1};
        }
    }

    __device__ __forceinline__ T square_in_features(int32_t number, int32_t sample) const {
        T square = 0;
        for (int64_t axis = 0; axis < tree.points.rows.inner; ++axis) {
            const T difference = so_coordinate_as<T>(tree.points.rows, number, axis) -
                                 so_coordinate_as<T>(tree.points.rows, sample, axis);
            square += difference * difference;
        }
        return square;
    }

    /* The whole warp updates one chunk. */
    __device__ __forceinline__ farthest<T> update_leaves(uint32_t first, int32_t sample,
                                                         const so_probe<T> &probe) const {
        farthest<T> best = {-1, -1};
#pragma unroll 1
        for (uint32_t leaf = first; leaf < end_leaf(first); ++leaf) {
            const uint32_t place = leaf * SO_FANOUT + so_lane();
            if (place < range.start || place >= range.end)
                continue;
            const so_box<T> point = so_box<T>::of(tree, 0, place);
            const int32_t number = point.lowest;
            T square = sample < 0 ? INFINITY : squares[place];
            if (number < 0 || number == sample)
                square = -1;
            else if (sample >= 0)
                square = min(square, so_is_spatial(&tree) ? probe.square_to(point.low)
                                                          : square_in_features(number, sample));
            squares[place] = square;
            best.add({square, number});
        }
        return best.of_warp();
    }

    __device__ __forceinline__ farthest<T> update(int32_t sample, const so_probe<T> &probe) {
        farthest<T> best = {-1, -1};
#pragma unroll
        for (int chunk = 0; chunk < SO_SAMPLE_CHUNKS; ++chunk) {
            farthest<T> &own = bests[chunk];
            /* In more than three dimensions, the box of the first three is still a bound. */
            const bool changes =
                sample < 0 ? own.square >= 0
                           : probe.square_to(boxes[chunk]) < own.square || own.number == sample;
#pragma unroll 1
            for (uint32_t left = __ballot_sync(UINT32_MAX, changes); left; left &= left - 1) {
                const int lane = __ffs(left) - 1;
                const farthest<T> updated = update_leaves(first_leaf(chunk, lane), sample, probe);
                own = lane == so_lane() ? updated : own;
            }
            best.add(own);
        }
        return best;
    }
};

/* The block's first `threads` take part. */
template <typename T, typename Cloud>
static __device__ __forceinline__ void take_samples(const so_farthest_job &job, so_range range,
                                                    Cloud cloud, int threads) {
    __shared__ farthest<T> by_warp[2][SO_WARP]; /* used in turn, which saves a barrier */
    const scatterops_array &points = job.tree.points.rows;
    const int32_t start = so_first_chosen(&job, blockIdx.x, range);
    const so_ids out = so_row_of(&job.out, blockIdx.x);
    so_probe<T> probe = {{NAN, NAN, NAN}};
    int32_t count = 0;
#pragma unroll 1
    for (int32_t sample = -1; count < job.out.inner; ++count) {
        const farthest<T> of_warp = cloud.update(sample, probe).of_warp();
        if (so_lane() == 0)
            by_warp[count % 2][threadIdx.x / SO_WARP] = of_warp;
        asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory"); /* among those threads only */
        const farthest<T> best =
            by_warp[count % 2][min(so_lane(), threads / SO_WARP - 1)].of_warp();
        if (best.square < 0)
            break;
        sample = count == 0 && start >= 0 ? start : best.number;
#pragma unroll
        for (int axis = 0; axis < 3; ++axis)
            probe.at[axis] = axis < points.inner ? so_coordinate_as<T>(points, sample, axis) : 0;
        if (threadIdx.x == 0)
            so_set(out, count, sample);
    }
    for (int64_t at = (int64_t)count + threadIdx.x; at < job.out.inner; at += threads)
        so_set(out, at, -1);
}

template <typename T>
static constexpr int MOST_THREADS = SO_SAMPLE_THREADS * sizeof(float) / sizeof(T);

template <typename T>
static __global__ void __launch_bounds__(MOST_THREADS<T>, 1)
    sample_farthest(const __grid_constant__ so_farthest_job job, T *squares,
                    so_fault_recorder recorder) {
    const so_range range = so_range_of(&job.tree.points.batch, blockIdx.x);
    if (threadIdx.x == 0)
        so_record_fault(recorder, so_check_start(&job, blockIdx.x, range));
    const int size = range.end - range.start;
    if (size > (so_is_spatial(&job.tree) ? SO_SAMPLE_POINTS * blockDim.x : 0))
        return take_samples<T>(job, range, large_cloud<T>(job.tree, squares, range), blockDim.x);
    const int warps = max(size - 1, 0) / (SO_WARP * SO_SAMPLE_POINTS / 2) + 1;
    const int threads = min(warps * SO_WARP, blockDim.x);
    if (threadIdx.x < threads)
        take_samples<T>(job, range, small_cloud<T>(job.tree, range, threads), threads);
}

template <typename T>
static scatterops_status launch_sampling(so_call *call, const so_farthest_job *job) {
    const so_entries &batch = job->tree.points.batch;
    T *squares = (T *)so_take_workspace(call, batch.length * sizeof(T));
    if (!job->out.data)
        return SCATTEROPS_OK;
    /* Any number of threads serves any cloud. Where the clouds must share the SMs, a block is only
     * large enough to hold twice the average one in registers. */
    const int64_t warps = batch.length / batch.size / (SO_WARP * SO_SAMPLE_POINTS / 2) + 1;
    const int64_t threads = batch.size <= SO_SAMPLE_FEW_CLOUDS ? INT32_MAX : warps * SO_WARP;
    return so_launch(call, sample_farthest<T>, (unsigned)batch.size,
                     (unsigned)so_min(threads, MOST_THREADS<T>), *job, squares,
                     so_fault_recorder_of(call));
}

scatterops_status so_cuda_farthest_points(so_call *call, const so_farthest_job *job) {
    return so_is_double(&job->tree) ? launch_sampling<double>(call, job)
                                    : launch_sampling<float>(call, job);
}
