/* Neighbor search. A warp takes one query down the tree, with a child in each lane. With more than
 * three dimensions, a block takes a tile of queries past all the points of their clouds. */
#include <cub/device/device_scan.cuh>

#include "cuda/collectors.cuh"
#include "cuda/cub.cuh"

enum { WARPS = SO_SEARCH_THREADS / SO_WARP };

/* ---- Up to three dimensions ---- */

/* One query's way through the tree, for one image. */
template <typename T, bool PERIODIC, typename Collector>
struct descent {
    const so_search_job &job;
    const so_query &query;
    Collector &collector;
    int32_t image_number;
    so_image image;
    so_probe<T, PERIODIC> probe;
    T limit;
    int top; /* the height of the lowest node that holds the whole cloud */

    /* Each height is inlined once into the one above. */
    template <int HEIGHT>
    __device__ __forceinline__ void visit(uint32_t node) {
        constexpr int SHIFT = SO_FANOUT_BITS * HEIGHT;
        const uint32_t child = node * SO_FANOUT + so_lane(), first = query.range.start >> SHIFT;
        const bool in_cloud = so_holds_some_of(query.range, HEIGHT, child);
        if constexpr (HEIGHT == 0) {
            const so_box<T> point = so_box<T>::of(job.tree, 0, child);
            const T square = probe.square_to(point.low);
            const bool is_self = child == query.place & image.is_own & job.skips_self;
            collector.take(job, query, in_cloud & square <= limit & !is_self, square, point.lowest,
                           image_number, image);
        } else {
            T square = 0;
            int32_t lowest = 0;
            float cost = 0;
            if (HEIGHT <= top && in_cloud) {
                const so_box<T> box = so_box<T>::of(job.tree, HEIGHT, child);
                square = probe.square_to(box), lowest = box.lowest;
                if (child != query.place >> SHIFT)
                    cost = square + SO_BOX_SIZE_WEIGHT * box.squared_diagonal();
            }
            uint32_t pending = __ballot_sync(UINT32_MAX, in_cloud & square <= limit);
            int next = HEIGHT > top ? first % SO_FANOUT
                                    : collector.first_child(job, pending, square, lowest, cost);
#pragma unroll 1
            while (next >= 0) {
                visit<HEIGHT - 1>(node * SO_FANOUT + next);
                pending &= ~(1U << next);
                next = HEIGHT > top ? -1 : collector.next_child(job, pending, square, lowest);
            }
        }
    }
};

template <typename T, bool PERIODIC, typename Collector>
static __global__ void SO_LAUNCH_BOUNDS(SO_SEARCH_THREADS, PERIODIC || sizeof(T) == 8
                                                               ? SO_WIDE_SEARCH_BLOCKS_PER_SM
                                                               : SO_SEARCH_BLOCKS_PER_SM)
    search_space(const __grid_constant__ so_search_job job, so_fault_recorder recorder) {
    __shared__ int32_t waiting[WARPS][so_lister::WAITING];
    so_finish_result<Collector::lists>(job, recorder);
    const int64_t item = (int64_t)blockIdx.x * WARPS + threadIdx.x / SO_WARP;
    if (item >= job.tree.queries.rows.rows)
        return;
    const so_query query = so_query_at(&job, item, PERIODIC);
    Collector collector;
    collector.begin(job, query, waiting[threadIdx.x / SO_WARP]);
    descent<T, PERIODIC, Collector> way = {job, query, collector};
    way.limit = (T)job.limit;
    way.top = so_common_height(query.range);
#pragma unroll 1
    while (query.range.start < query.range.end && collector.wants_more()) {
        collector.begin_round();
#pragma unroll 1
        for (way.image_number = 0; way.image_number < query.images.count; ++way.image_number) {
            way.image = so_image_at(query.lattice, &query.images, way.image_number);
#pragma unroll
            for (int axis = 0; axis < 3; ++axis) {
                way.probe.at[axis] = (T)query.point.at[axis];
                way.probe.offset[axis] = (T)way.image.offset[axis];
            }
            way.template visit<SO_MAX_HEIGHT>(0);
            collector.end_image(job, query, way.image);
        }
        collector.end_round(job, query);
    }
    collector.end(job, query);
}

/* ---- More dimensions. The points are not sorted, so a place is a number. ---- */

enum {
    TILE_QUERIES = WARPS * SO_FEATURE_QUERIES,
    TILE_POINTS = SO_WARP * SO_FEATURE_LEAVES,
};

/* Some dimensions of a tile's points and queries. The padding avoids bank conflicts. */
template <typename T>
struct feature_tile {
    enum { AXES = 128 / sizeof(T) };
    T points[AXES][TILE_POINTS + 1];
    alignas(16) T queries[AXES][TILE_QUERIES + 4];

    /* Rows past the last repeat it, and missing dimensions are 0. */
    template <int ROWS, int PADDED>
    static __device__ __forceinline__ void load(T (&to)[AXES][PADDED], const scatterops_array &from,
                                                int64_t first_row, int64_t first_axis) {
        const int axis = threadIdx.x % AXES;
        const bool exists = first_axis + axis < from.inner;
#pragma unroll 8
        for (int row = threadIdx.x / AXES; row < ROWS; row += SO_SEARCH_THREADS / AXES)
            to[axis][row] = exists
                                ? so_coordinate_as<T>(from, so_min(first_row + row, from.rows - 1),
                                                      first_axis + axis)
                                : 0;
    }

    /* Each lane gets the squared distances from its warp's queries to one point of each leaf. */
    __device__ __forceinline__ void measure(T (&squares)[SO_FEATURE_QUERIES][SO_FEATURE_LEAVES],
                                            const so_point_tree &tree, int64_t first_point) {
        const int first_query = threadIdx.x / SO_WARP * SO_FEATURE_QUERIES;
#pragma unroll 1
        for (int64_t first_axis = 0; first_axis < tree.points.rows.inner; first_axis += AXES) {
            __syncthreads();
            load<TILE_POINTS>(points, tree.points.rows, first_point, first_axis);
            load<TILE_QUERIES>(queries, tree.queries.rows, (int64_t)blockIdx.x * TILE_QUERIES,
                               first_axis);
            __syncthreads();
            const int axes = (int)so_min(AXES, tree.points.rows.inner - first_axis);
#pragma unroll 4
            for (int axis = 0; axis < axes; ++axis)
#pragma unroll
                for (int query = 0; query < SO_FEATURE_QUERIES; ++query)
#pragma unroll
                    for (int leaf = 0; leaf < SO_FEATURE_LEAVES; ++leaf) {
                        const T difference = points[axis][leaf * SO_WARP + so_lane()] -
                                             queries[axis][first_query + query];
                        squares[query][leaf] += difference * difference;
                    }
        }
    }
};

template <typename T, typename Collector>
static __global__ void SO_LAUNCH_BOUNDS(SO_SEARCH_THREADS, SO_FEATURE_BLOCKS_PER_SM)
    search_features(const __grid_constant__ so_search_job job, so_fault_recorder recorder) {
    __shared__ feature_tile<T> tile;
    __shared__ int32_t waiting[TILE_QUERIES][so_lister::WAITING];
    __shared__ int32_t needed[WARPS];
    so_finish_result<Collector::lists>(job, recorder);
    const int64_t count = job.tree.queries.rows.rows;
    if ((int64_t)blockIdx.x * TILE_QUERIES >= count)
        return;
    const int warp = threadIdx.x / SO_WARP;
    const int64_t first_item = (int64_t)blockIdx.x * TILE_QUERIES + warp * SO_FEATURE_QUERIES;
    const so_image image = so_image_at(nullptr, nullptr, 0);
    so_query queries[SO_FEATURE_QUERIES];
    Collector collectors[SO_FEATURE_QUERIES];
    const auto each_query = [&](auto visit) {
#pragma unroll
        for (int at = 0; at < SO_FEATURE_QUERIES; ++at)
            if (first_item + at < count)
                visit(queries[at], collectors[at], at);
    };
    /* The first point from `from` on that any query of the block needs, or INT32_MAX. */
    const auto next_needed = [&](int64_t from) {
        int32_t own = INT32_MAX;
        each_query([&](const so_query &query, Collector &collector, int) {
            if (collector.wants_more() && so_max(from, query.range.start) < query.range.end)
                own = min(own, (int32_t)so_max(from, query.range.start));
        });
        __syncthreads();
        if (so_lane() == 0)
            needed[warp] = own;
        __syncthreads();
        return so_warp_min(needed[so_lane() % WARPS]);
    };

    each_query([&](so_query &query, Collector &collector, int at) {
        query = so_query_at(&job, first_item + at, false);
        collector.begin(job, query, waiting[warp * SO_FEATURE_QUERIES + at]);
    });
    for (int64_t first = next_needed(0); first < INT32_MAX; first = next_needed(0)) {
        each_query([&](const so_query &, Collector &collector, int) { collector.begin_round(); });
        for (; first < INT32_MAX; first = next_needed(first + TILE_POINTS)) {
            T squares[SO_FEATURE_QUERIES][SO_FEATURE_LEAVES] = {};
            tile.measure(squares, job.tree, first);
#pragma unroll
            for (int leaf = 0; leaf < SO_FEATURE_LEAVES; ++leaf) {
                const uint32_t place = first + leaf * SO_WARP + so_lane();
                const bool is_valid = place < job.tree.points.rows.rows &&
                                      so_box<T>::of(job.tree, 0, place).lowest == place;
                each_query([&](const so_query &query, Collector &collector, int at) {
                    const bool is_found = is_valid & place >= query.range.start &
                                          place < query.range.end &
                                          (place != query.place | !job.skips_self) &
                                          squares[at][leaf] <= (T)job.limit;
                    if (collector.wants_more())
                        collector.take(job, query, is_found, squares[at][leaf], place, 0, image);
                });
            }
        }
        each_query([&](const so_query &query, Collector &collector, int) {
            collector.end_image(job, query, image);
            collector.end_round(job, query);
        });
    }
    each_query(
        [&](const so_query &query, Collector &collector, int) { collector.end(job, query); });
}

/* ---- Launchers ---- */

template <typename T, typename Collector, typename PeriodicCollector = Collector>
static scatterops_status launch_search(so_call *call, const so_search_job *job) {
    if (job->by_leaves)
        return so_search_by_leaves(call, job, Collector::lists);
    const so_point_tree &tree = job->tree;
    const bool is_spatial = so_is_spatial(&tree);
    const auto kernel = !is_spatial  ? search_features<T, Collector>
                        : tree.wraps ? search_space<T, true, PeriodicCollector>
                                     : search_space<T, false, Collector>;
    return so_launch_search(call, kernel, SO_SEARCH_THREADS, is_spatial ? (int)WARPS : TILE_QUERIES,
                            job);
}

scatterops_status so_cuda_count_neighbors(so_call *call, const so_search_job *job) {
    SO_TRY((so_is_double(&job->tree) ? launch_search<double, so_counter>(call, job)
                                     : launch_search<float, so_counter>(call, job)));
    return so_run_cub(call, [&](void *scratch, size_t &bytes) {
        return cub::DeviceScan::ExclusiveSum(scratch, bytes, job->offsets, job->offsets,
                                             (uint32_t)job->tree.queries.rows.rows + 1,
                                             so_stream(call));
    });
}

template <typename T>
static scatterops_status list(so_call *call, const so_search_job *job) {
    if (job->max_neighbors == SO_NO_CAP)
        return launch_search<T, so_lister>(call, job);
    return launch_search<T, so_selector<T, false>, so_selector<T, true>>(call, job);
}

scatterops_status so_cuda_list_neighbors(so_call *call, const so_search_job *job) {
    return so_is_double(&job->tree) ? list<double>(call, job) : list<float>(call, job);
}
