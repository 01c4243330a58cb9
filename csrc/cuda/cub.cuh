/* CUB's algorithms as steps, and its ranking of a block's entries. */
#ifndef SO_CUDA_CUB_CUH
#define SO_CUDA_CUB_CUH

#include <cub/block/block_radix_rank.cuh>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include "cuda/index.cuh"

/* Calls a CUB algorithm to size its scratch memory and then, unless sizing, to run. */
template <typename Algorithm>
static scatterops_status so_run_cub(so_call *call, Algorithm algorithm) {
    size_t bytes = 0;
    SO_TRY(so_cuda_status(call->label, algorithm(nullptr, bytes)));
    void *scratch = so_take_workspace(call, (int64_t)bytes);
    return call->sizing ? SCATTEROPS_OK : so_cuda_status(call->label, algorithm(scratch, bytes));
}

/* An input for CUB that is computed as it is read: function(0), function(1), ... */
template <typename Function>
static auto so_values_of(Function function) {
    return thrust::make_transform_iterator(thrust::counting_iterator<int64_t>(0), function);
}

/* A tile of entries, prepared for CUB's block-wide radix rank. blockIdx.x selects the tile, and
 * blockIdx.y a window of ids. Each id in the window has its own digit; all lower ids share the
 * first digit, and all higher ones the last. Entries in no group count as having the id `size`. */
template <int THREADS, int BITS>
struct so_digit_tile {
    enum {
        threads = THREADS,
        items = SO_DIGIT_BATCH,
        entries = THREADS * items,
        digit_count = 1 << BITS,
        window = digit_count - 2
    };
    typedef cub::BlockRadixRankMatch<THREADS, BITS, false> ranker;
    struct as_is {
        __device__ uint32_t Digit(uint32_t digit) const {
            return digit;
        }
    };

    uint32_t digits[items];

    static dim3 grid(const so_entries &of) {
        return dim3(so_blocks(of.length, entries), so_blocks(of.size + 1, window));
    }

    /* The entry that a thread's item stands for. The ranker is stable if each warp has consecutive
     * entries. */
    static __device__ uint32_t place(int item) {
        const uint32_t lane = threadIdx.x % SO_WARP;
        return blockIdx.x * entries + (threadIdx.x - lane) * items + item * SO_WARP + lane;
    }
    static __device__ bool in_window(uint32_t digit) {
        return digit - 1 < window;
    }
    static __device__ int32_t id_of(uint32_t digit) {
        return blockIdx.y * window + digit - 1;
    }

    __device__ __forceinline__ void load(const so_entries &from, so_fault_recorder recorder) {
        int32_t places[items];
        int64_t ids[items];
#pragma unroll
        for (int at = 0; at < items; ++at)
            places[at] = min(place(at), (uint32_t)from.length - 1);
        so_get_many(ids, from.group, places);
        int bad = -1;
#pragma unroll
        for (int at = items - 1; at >= 0; --at) {
            bad = so_check_id(ids[at], 0, from.size).kind ? places[at] : bad;
            const int32_t id = (int32_t)(so_within(ids[at], from.size) ? ids[at] : from.size);
            const int32_t digit = min(max(id - id_of(0), 0), digit_count - 1);
            digits[at] = place(at) < (uint32_t)from.length ? digit : digit_count - 1;
        }
        if (bad >= 0 && blockIdx.y == 0)
            so_record_fault(recorder, so_check_id(so_get(from.group, bad), bad, from.size));
    }
};

#endif
