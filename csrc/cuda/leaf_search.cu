/* The search for all pairs among many points. The queries are then the points of a leaf, which lie
 * close together. So a warp takes them down the tree as one group, with a query in each lane, and
 * shows each nearby point to all of them at once. */
#include "cuda/search.cuh"

enum { BATCH = 4 }; /* points that are compared between two tests for a full list */

template <typename T, bool LISTS>
struct warp_memory {
    /* The points of one leaf that are near the group. NaNs fill the last batch. */
    struct alignas(16) {
        T at[3];
        int32_t number;
    } nearby[SO_FANOUT + BATCH];
    /* For each query, the points that wait to be written. The padding avoids bank conflicts. */
    int32_t found[LISTS ? SO_WARP : 1][SO_WARP + 1];
};

/* The lanes whose queries are in one cloud. */
template <typename T, bool PERIODIC, bool LISTS>
struct group {
    const so_search_job &job;
    warp_memory<T, LISTS> &memory;
    so_range range;
    int top; /* the height of the lowest node that holds the whole cloud */
    so_box<T> box;
    T limit;

    /* Of the lane's own query. Its coordinates are NaN if it is not in the group. */
    so_probe<T, PERIODIC> probe;
    int32_t number, skipped;
    int32_t shift[3]; /* the image's, plus the query's wraps */
    uint32_t count;   /* of the pairs that it has found, and not yet written */
    uint32_t next, end;

    __device__ __forceinline__ bool is_near_box(const so_box<T> &other) const {
        T gaps[3];
#pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            const T offset = PERIODIC ? probe.offset[axis] : -(T)0; /* adding -0 changes nothing */
            gaps[axis] = fmax(fmax(other.low[axis] - box.high[axis] + offset,
                                   -(other.high[axis] - box.low[axis] + offset)),
                              (T)0);
        }
        return gaps[0] * gaps[0] + gaps[1] * gaps[1] + gaps[2] * gaps[2] <= limit;
    }

    /* The whole warp writes the list of each query that has more than `most` pairs waiting. */
    __device__ __forceinline__ void write_lists(uint32_t most) {
        uint32_t left = __ballot_sync(UINT32_MAX, count > most);
        if (!left)
            return;
        __syncwarp();
        const uint32_t kept = min(count, end - next);
#pragma unroll 1
        for (; left; left &= left - 1) {
            const int lane = __ffs(left) - 1;
            const uint32_t pair = __shfl_sync(UINT32_MAX, next, lane) + so_lane();
            const int32_t dst = __shfl_sync(UINT32_MAX, number, lane);
            int32_t theirs[3];
#pragma unroll
            for (int axis = 0; PERIODIC && axis < 3; ++axis)
                theirs[axis] = __shfl_sync(UINT32_MAX, shift[axis], lane);
            if (so_lane() < __shfl_sync(UINT32_MAX, kept, lane))
                so_write_pair(&job, pair, memory.found[lane][so_lane()], dst,
                              PERIODIC ? theirs : nullptr);
        }
        __syncwarp();
        if (count > most)
            next += kept, count = 0;
    }

    __device__ __forceinline__ void compare(const so_box<T> &point, bool is_near) {
        const uint32_t near = __ballot_sync(UINT32_MAX, is_near);
        const int size = __popc(near);
        if (is_near)
            memory.nearby[__popc(near & ((1U << so_lane()) - 1))] = {
                {point.low[0], point.low[1], point.low[2]}, (int32_t)point.lowest};
        if (so_lane() < BATCH)
            memory.nearby[size + so_lane()] = {{NAN, NAN, NAN}, 0};
        __syncwarp();
#pragma unroll 1
        for (int first = 0; first < size; first += BATCH) {
            std::remove_reference_t<decltype(*memory.nearby)> others[BATCH];
#pragma unroll
            for (int at = 0; at < BATCH; ++at)
                others[at] = memory.nearby[first + at];
#pragma unroll
            for (const auto &other : others) {
                const bool is_pair = probe.square_to(other.at) <= limit & other.number != skipped;
                if (LISTS && is_pair)
                    memory.found[so_lane()][count] = other.number;
                count += is_pair;
            }
            if (LISTS)
                write_lists(SO_WARP - BATCH);
        }
        __syncwarp();
    }

    template <int HEIGHT>
    __device__ __forceinline__ void visit(uint32_t node) {
        const uint32_t child = node * SO_FANOUT + so_lane();
        bool is_near = so_holds_some_of(range, HEIGHT, child);
        so_box<T> own = {};
        if (is_near && HEIGHT <= top) {
            own = so_box<T>::of(job.tree, HEIGHT, child);
            is_near = is_near_box(own);
        }
        if constexpr (HEIGHT == 0) {
            compare(own, is_near);
        } else {
#pragma unroll 1
            for (uint32_t left = __ballot_sync(UINT32_MAX, is_near); left; left &= left - 1) {
                const uint32_t next_child = node * SO_FANOUT + __ffs(left) - 1;
                /* The group's box is mostly empty where the curve jumps, so each query tests too.
                 */
                if (HEIGHT > top ||
                    __any_sync(UINT32_MAX, !isnan(probe.at[0]) &
                                               probe.square_to(so_box<T>::of(job.tree, HEIGHT,
                                                                             next_child)) <= limit))
                    visit<HEIGHT - 1>(next_child);
            }
        }
    }

    /* Searches for the queries of the lanes that are `in_group`, and returns the lane's count. */
    __device__ __forceinline__ int64_t search(bool in_group, const so_box<T> &query) {
        const so_lattice *lattice = PERIODIC ? so_lattice_of(&job.tree, range.cloud) : nullptr;
        const double wrapped[3] = {query.low[0], query.low[1], query.low[2]};
        so_images images = so_images_near(lattice, wrapped);
        images.count = 1;
#pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            probe.at[axis] = in_group ? query.low[axis] : NAN;
            box.low[axis] = so_warp_min(in_group ? query.low[axis] : (T)INFINITY);
            box.high[axis] = -so_warp_min(in_group ? -query.low[axis] : (T)INFINITY);
            if (PERIODIC) { /* the images that any of the queries needs */
                const int32_t past = images.first[axis] + images.sizes[axis];
                images.first[axis] = so_warp_min(in_group ? images.first[axis] : INT32_MAX);
                images.sizes[axis] =
                    -so_warp_min(in_group ? -past : INT32_MAX) - images.first[axis];
                images.count *= images.sizes[axis];
            }
        }
        top = so_common_height(range);
        int64_t total = 0;
#pragma unroll 1
        for (int32_t at = 0; at < images.count; ++at) {
            const so_image image = so_image_at(lattice, &images, at);
#pragma unroll
            for (int axis = 0; PERIODIC && axis < 3; ++axis) {
                probe.offset[axis] = (T)image.offset[axis];
                shift[axis] =
                    LISTS && in_group ? image.shift[axis] + job.tree.wraps[number][axis] : 0;
            }
            skipped = image.is_own && job.skips_self ? number : -1;
            count = 0;
            visit<SO_MAX_HEIGHT>(0);
            total += count;
            if (LISTS)
                write_lists(0);
        }
        return total;
    }
};

template <typename T, bool PERIODIC, bool LISTS>
static __global__ void SO_LAUNCH_BOUNDS(SO_LEAF_SEARCH_THREADS,
                                        SO_LEAF_SEARCH_BLOCKS_PER_SM * 4 / (sizeof(T) + PERIODIC))
    search_by_leaves(const __grid_constant__ so_search_job job, so_fault_recorder recorder) {
    __shared__ warp_memory<T, LISTS> memory[SO_LEAF_SEARCH_THREADS / SO_WARP];
    so_finish_result<LISTS>(job, recorder);
    const int64_t place = (int64_t)blockIdx.x * SO_LEAF_SEARCH_THREADS + threadIdx.x;
    const int64_t length = job.tree.points.rows.rows;
    if (place - so_lane() >= length)
        return;
    const so_box<T> query = so_box<T>::of(job.tree, 0, place);
    const so_range range = place < length ? job.tree.ranges[place] : so_range{};
    group<T, PERIODIC, LISTS> own = {job, memory[threadIdx.x / SO_WARP]};
    own.limit = (T)job.limit;
    own.number = so_number_at(&job.tree, place);
    const so_pair_range pairs = LISTS ? so_pairs_of(&job, own.number) : so_pair_range{};
    own.next = pairs.next, own.end = so_max(pairs.next, pairs.end);
    const bool searches =
        range.start < range.end && (LISTS ? pairs.next < pairs.end : !so_has_too_many_pairs(job));
    int64_t total = 0;
#pragma unroll 1
    for (uint32_t left = __ballot_sync(UINT32_MAX, searches); left;) {
        const int lane = __ffs(left) - 1;
        own.range = so_range{__shfl_sync(UINT32_MAX, range.cloud, lane),
                             __shfl_sync(UINT32_MAX, range.start, lane),
                             __shfl_sync(UINT32_MAX, range.end, lane)};
        const bool in_group = searches && range.cloud == own.range.cloud &&
                              range.start == own.range.start && range.end == own.range.end;
        total += own.search(in_group, query);
        left &= ~__ballot_sync(UINT32_MAX, in_group);
    }
    if (!LISTS && place < length)
        so_write_count(job, own.number, total);
}

template <typename T, bool LISTS>
static scatterops_status launch(so_call *call, const so_search_job *job) {
    return so_launch_search(call,
                            job->tree.wraps ? search_by_leaves<T, true, LISTS>
                                            : search_by_leaves<T, false, LISTS>,
                            SO_LEAF_SEARCH_THREADS, SO_LEAF_SEARCH_THREADS, job);
}

scatterops_status so_search_by_leaves(so_call *call, const so_search_job *job, bool lists) {
    if (so_is_double(&job->tree))
        return lists ? launch<double, true>(call, job) : launch<double, false>(call, job);
    return lists ? launch<float, true>(call, job) : launch<float, false>(call, job);
}
