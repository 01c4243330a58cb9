/* What becomes of the pairs that a warp finds for one query: they are counted, all listed, or the
 * best are selected. The whole warp calls each function of a collector:
 *
 * - wants_more() tells whether to search, or to go on searching.
 * - begin_round() and end_round() enclose a search of all images, and end_image() follows each.
 * - take(is_found, square, number, image_number, image) gives it one point in each lane.
 * - next_child(pending, square, lowest) picks which of a node's pending boxes to visit, or gives
 * -1. Each lane has the squared distance and the lowest number of its own box.
 * - first_child() does so on entering a node. It also has a cost, which is low for a near and small
 *   box: boxes overlap, and a selection that begins in the wrong one has a poor bound for long. */
#ifndef SO_CUDA_COLLECTORS_CUH
#define SO_CUDA_COLLECTORS_CUH

#include "cuda/search.cuh"

struct so_collector {
    so_pair_range pairs;

    __device__ __forceinline__ bool wants_more() const {
        return pairs.next < pairs.end;
    }
    __device__ __forceinline__ void begin_round() {}
    __device__ __forceinline__ void end_image(const so_search_job &, const so_query &,
                                              const so_image &) {}
    __device__ __forceinline__ void end_round(const so_search_job &, const so_query &) {
        pairs.end = pairs.next;
    }
    template <typename T>
    __device__ __forceinline__ int first_child(const so_search_job &, uint32_t &pending, T, int32_t,
                                               float) {
        return __ffs(pending) - 1;
    }
    template <typename T>
    __device__ __forceinline__ int next_child(const so_search_job &, uint32_t &pending, T,
                                              int32_t) {
        return __ffs(pending) - 1;
    }
};

/* A count goes from 0 to the cap. Within one image, 32 bits hold it. */
struct so_counter : so_collector {
    static constexpr bool lists = false;
    uint32_t found, room;

    __device__ __forceinline__ void begin(const so_search_job &job, const so_query &, int32_t *) {
        pairs = so_pair_range{0, job.max_neighbors};
        if (so_has_too_many_pairs(job))
            pairs.end = 0;
        pairs.end = __shfl_sync(UINT32_MAX, pairs.end, 0);
        found = 0, room = (uint32_t)so_min(pairs.end, UINT32_MAX);
    }
    template <typename T>
    __device__ __forceinline__ int next_child(const so_search_job &, uint32_t &pending, T,
                                              int32_t) {
        return found < room ? __ffs(pending) - 1 : -1;
    }
    __device__ __forceinline__ bool wants_more() const {
        return found < room;
    }
    template <typename T>
    __device__ __forceinline__ void take(const so_search_job &, const so_query &, bool is_found, T,
                                         int32_t, int32_t, const so_image &) {
        found += __popc(__ballot_sync(UINT32_MAX, is_found));
    }
    __device__ __forceinline__ void end_image(const so_search_job &, const so_query &,
                                              const so_image &) {
        pairs.next += min(found, room);
        found = 0, room = (uint32_t)so_min(pairs.end - pairs.next, UINT32_MAX);
    }
    __device__ __forceinline__ void end_round(const so_search_job &, const so_query &) {
        room = 0;
    }
    __device__ __forceinline__ void end(const so_search_job &job, const so_query &query) {
        if (so_lane() == 0)
            so_write_count(job, query.number, pairs.next);
    }
};

/* A leaf has only a few pairs. So they wait in shared memory, until a whole warp can write
 * them side by side. */
struct so_lister : so_collector {
    static constexpr bool lists = true;
    enum { WAITING = 2 * SO_WARP };
    int32_t *numbers;
    int waiting;

    __device__ __forceinline__ void begin(const so_search_job &job, const so_query &query,
                                          int32_t *shared) {
        pairs = so_pairs_of(&job, query.number);
        numbers = shared, waiting = 0;
    }
    template <typename T>
    __device__ __forceinline__ void take(const so_search_job &job, const so_query &query,
                                         bool is_found, T, int32_t number, int32_t,
                                         const so_image &image) {
        const uint32_t found = __ballot_sync(UINT32_MAX, is_found);
        if (is_found)
            numbers[waiting + __popc(found & ((1U << so_lane()) - 1))] = number;
        waiting += __popc(found);
        if (waiting >= SO_WARP)
            end_image(job, query, image);
    }
    /* Writes up to 32 pairs, and keeps the rest waiting. */
    __device__ __forceinline__ void end_image(const so_search_job &job, const so_query &query,
                                              const so_image &image) {
        __syncwarp();
        const int count = min(waiting, SO_WARP), lane = so_lane();
        if (lane < count && pairs.next + lane < pairs.end)
            so_write_neighbor(&job, &query, pairs.next + lane, numbers[lane], &image);
        pairs.next += count, waiting -= count;
        if (lane < waiting)
            numbers[lane] = numbers[SO_WARP + lane];
        __syncwarp();
    }
    __device__ __forceinline__ void end(const so_search_job &, const so_query &) {}
};

/* Ordered by its fields in turn. `square` is 0 if the lowest numbers are kept. */
template <typename T, bool PERIODIC>
struct so_candidate {
    decltype(so_ordered(T())) square;
    int32_t number, image;

    __device__ __forceinline__ bool operator<(const so_candidate &other) const {
        const bool by_image = PERIODIC && image < other.image;
        if constexpr (std::is_same_v<T, float>) {
            const int64_t own = (int64_t)square << 32 | (uint32_t)number;
            const int64_t theirs = (int64_t)other.square << 32 | (uint32_t)other.number;
            return own < theirs | (own == theirs & by_image);
        }
        return square < other.square |
               (square == other.square &
                (number < other.number | (number == other.number & by_image)));
    }
    __device__ __forceinline__ so_candidate of_lane(int lane) const {
        return {__shfl_sync(UINT32_MAX, square, lane), __shfl_sync(UINT32_MAX, number, lane),
                PERIODIC ? __shfl_sync(UINT32_MAX, image, lane) : 0};
    }
};

/* Lane i holds the i-th best pair so far. For more than 32 pairs, each further round searches for
 * the best ones beyond the last of the round before. */
template <typename T, bool PERIODIC>
struct so_selector : so_collector {
    static constexpr bool lists = true;
    typedef so_candidate<T, PERIODIC> candidate;
    candidate own, worst, floor;
    int wanted;

    static __device__ __forceinline__ candidate none() {
        return {so_ordered((T)INFINITY), INT32_MAX, 0};
    }
    __device__ __forceinline__ void begin(const so_search_job &job, const so_query &query,
                                          int32_t *) {
        pairs = so_pairs_of(&job, query.number);
        floor = candidate{-1, 0, 0};
    }
    __device__ __forceinline__ void begin_round() {
        own = worst = none();
        wanted = (int)so_min(pairs.end - pairs.next, SO_WARP);
    }
    __device__ __forceinline__ int next_child(const so_search_job &job, uint32_t &pending, T square,
                                              int32_t lowest) {
        return first_child(job, pending, square, lowest, square);
    }
    __device__ __forceinline__ int first_child(const so_search_job &job, uint32_t &pending,
                                               T square, int32_t lowest, float cost) {
        const candidate bound = {job.keeps_lowest ? 0 : so_ordered(square), lowest, -1};
        pending &= __ballot_sync(UINT32_MAX, bound < worst);
        if (!pending)
            return -1;
        const uint32_t promise = job.keeps_lowest ? lowest : so_ordered(cost);
        const uint32_t key = pending >> so_lane() & 1 ? promise : UINT32_MAX;
        return __ffs(__ballot_sync(UINT32_MAX, key == so_warp_min(key))) - 1;
    }
    __device__ __forceinline__ void take(const so_search_job &job, const so_query &, bool is_found,
                                         T square, int32_t number, int32_t image,
                                         const so_image &) {
        const candidate offered = {job.keeps_lowest ? 0 : so_ordered(square), number, image};
        uint32_t left = __ballot_sync(UINT32_MAX, is_found & offered < worst & floor < offered);
        if (!left)
            return;
#pragma unroll 1
        for (; left; left &= left - 1) {
            const candidate next = offered.of_lane(__ffs(left) - 1);
            const candidate before = own.of_lane(so_lane() - 1);
            if (next < own)
                own = so_lane() > 0 && next < before ? before : next;
        }
        worst = own.of_lane(wanted - 1);
    }
    __device__ __forceinline__ void end_round(const so_search_job &job, const so_query &query) {
        if (so_lane() < wanted && own < none())
            so_write_selected(&job, &query, pairs.next + so_lane(), own.number, own.image);
        pairs.next = worst < none() ? pairs.next + wanted : pairs.end;
        floor = worst;
    }
    __device__ __forceinline__ void end(const so_search_job &, const so_query &) {}
};

#endif
