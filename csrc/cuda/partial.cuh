/* A partial result of the tile kernel: the reduction of part of a run, for one pack of each row. */
#ifndef SO_CUDA_PARTIAL_CUH
#define SO_CUDA_PARTIAL_CUH

#include "cuda/rows.cuh"

/* One struct for each reduction. `merge` combines `later` into `value`, or copies it if it
 * `is_first`. It returns whether `later` was selected. */
#define SO_ARITHMETIC(NAME, op, identity, ...)                                                     \
    struct so_reducer_##NAME {                                                                     \
        static constexpr bool selects = false;                                                     \
        static constexpr int empty_value = identity;                                               \
        template <typename A>                                                                      \
        static __device__ bool merge(A &value, A later, bool is_first) {                           \
            value = is_first ? later : value op later;                                             \
            return false;                                                                          \
        }                                                                                          \
    };
#define SO_SELECTING(NAME, stays, ...)                                                             \
    struct so_reducer_##NAME {                                                                     \
        static constexpr bool selects = true;                                                      \
        static constexpr int empty_value = 0;                                                      \
        template <typename A>                                                                      \
        static __device__ bool merge(A &value, A later, bool is_first) {                           \
            const bool wins = is_first | SO_LATER_WINS(value, stays, later);                       \
            value = wins ? later : value;                                                          \
            return wins;                                                                           \
        }                                                                                          \
    };
SO_ARITHMETIC_REDUCTIONS(SO_ARITHMETIC, )
SO_SELECTING_REDUCTIONS(SO_SELECTING, )
#undef SO_ARITHMETIC
#undef SO_SELECTING

/* Partial results in memory, without their counts. */
struct so_slots {
    void *values, *args;
};

template <typename Number, typename Reducer, int V>
struct so_partial {
    typedef Number number;
    typedef so_values<Number, V> value_pack;
    typedef so_pack<int32_t, V> arg_pack;
    static constexpr int vector = V, widest = Number::vector;
    static constexpr bool selects = Reducer::selects, can_fill_empty = true;
    static constexpr bool needs_more_registers = selects && sizeof(value_pack) > SO_VECTOR_BYTES;

    value_pack values;
    arg_pack args;  /* only for min and max */
    uint32_t count; /* the number of entries; if it is 0, the other fields are undefined */

    /* A block's slots, one for each thread. */
    struct shared {
        value_pack values[SO_BLOCK];
        arg_pack args[selects ? SO_BLOCK : 1];
        __device__ so_slots slots() {
            return {values, args};
        }
    };

    static __device__ __forceinline__ so_partial of_entry(value_pack values, int32_t entry) {
        so_partial partial = {values, {}, 1};
#pragma unroll
        for (int at = 0; at < V; ++at)
            partial.args.at[at] = entry;
        return partial;
    }

    /* The result of a group that has no entries. Its count of 1 leaves a mean at 0. */
    static __device__ __forceinline__ so_partial of_empty_group() {
        return of_entry(so_repeated<typename Number::accumulator, V>(Reducer::empty_value), -1);
    }

    static __device__ __forceinline__ so_partial load(so_slots slots, int64_t slot,
                                                      uint32_t count) {
        return {((const value_pack *)slots.values)[slot],
                selects ? ((const arg_pack *)slots.args)[slot] : arg_pack(), count};
    }

    __device__ __forceinline__ void store(so_slots slots, int64_t slot) const {
        ((value_pack *)slots.values)[slot] = values;
        if (selects)
            ((arg_pack *)slots.args)[slot] = args;
    }

    __device__ __forceinline__ void append(const so_partial &later) {
#pragma unroll
        for (int at = 0; at < V; ++at)
            if (Reducer::merge(values.at[at], later.values.at[at], count == 0))
                args.at[at] = later.args.at[at];
        count += later.count;
    }

    /* Turns a sum into a mean. */
    __device__ __forceinline__ void divide_by_count() {
#pragma unroll
        for (int at = 0; at < V; ++at)
            values.at[at] = Number::mean(values.at[at], count);
    }

    __device__ __forceinline__ so_pack<int64_t, V> wide_args() const {
        so_pack<int64_t, V> wide;
#pragma unroll
        for (int at = 0; at < V; ++at)
            wide.at[at] = args.at[at];
        return wide;
    }
};

#endif
