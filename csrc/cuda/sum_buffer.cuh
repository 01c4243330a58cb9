/* The buffer that atomic sums go into: how it is cleared before, and divided and rounded after. */
#ifndef SO_CUDA_SUM_BUFFER_CUH
#define SO_CUDA_SUM_BUFFER_CUH

#include "cuda/atomic.cuh"

/* Unless the sums are added to old values, `data` and `out` are both dense. */
struct so_sum_buffer {
    void *data;
    uint32_t *counts; /* the number of entries in each group; only for a mean */
    void *out;        /* null, or where to divide and round the sums to; may be `data` */
    bool widens;
    int64_t elements, inner;
    int64_t vectors; /* the number of whole vectors at the start of `data` and `out` */
    /* Set for a half type with far fewer entries than groups, and otherwise 0. Then `out` is
     * cleared whole, but only the rows of `data` that entries name are cleared and finished. This
     * is the number of packs in those rows. */
    uint32_t named_packs;
};

/* How many elements one atomic instruction adds. */
template <typename Number>
constexpr int so_sum_vector = std::is_same_v<so_sum_type<Number>, float> ? 4 : 1;

enum so_sum_stage { SO_CLEAR_SUMS, SO_CLEAR_OUT, SO_FINISH_SUMS };

/* Clears or finishes V sums, from element `first`. */
template <so_sum_stage STAGE, typename Number, int V>
static __device__ __forceinline__ void so_stage_pack(const so_sum_buffer &sums, uint32_t size,
                                                     int64_t first) {
    typedef so_sum_type<Number> T;
    typedef typename Number::stored Stored;
    if constexpr (STAGE == SO_CLEAR_SUMS) {
        *(so_pack<T, V> *)((T *)sums.data + first) = {};
    } else if constexpr (STAGE == SO_CLEAR_OUT) {
        *(so_pack<Stored, V> *)((Stored *)sums.out + first) = {};
    } else if constexpr (std::is_floating_point_v<T>) {
        typedef typename so_word<sizeof(T) * V>::type word;
        const word bits = __ldcg((const word *)((const T *)sums.data + first));
        so_pack<T, V> pack;
        memcpy(&pack, &bits, sizeof pack);
        if (sums.counts) {
            const int64_t row = first / sums.inner;
            int64_t column = first - row * sums.inner;
            uint32_t id = (uint32_t)row % size;
#pragma unroll
            for (int at = 0; at < V; ++at) {
                pack.at[at] = Number::mean(pack.at[at], max(__ldcg(sums.counts + id), 1U));
                if (++column == sums.inner)
                    column = 0, id = id + 1 < size ? id + 1 : 0;
            }
        }
        const int64_t bytes = sums.widens ? sizeof(float) : sizeof(Stored);
        so_write_out<Number, V>((char *)sums.out + first * bytes, pack, sums.widens);
    }
}

/* Clears or finishes every `step`th pack from `first`. With `named_packs`, packs have V
 * elements. */
template <so_sum_stage STAGE, typename Number, int V>
static __device__ __forceinline__ void
so_stage_sums(const so_sum_buffer &sums, const so_entries &entries, int64_t first, int64_t step) {
    const uint32_t size = (uint32_t)entries.size, length = (uint32_t)entries.length;
    if (Number::is_half && STAGE != SO_CLEAR_OUT && sums.named_packs) {
        const uint32_t packs = (uint32_t)sums.inner / V;
#pragma unroll 1
        for (uint32_t item = (uint32_t)first; item < sums.named_packs; item += (uint32_t)step) {
            const uint32_t row = item / packs, outer = row / length;
            const int64_t id = so_get(entries.group, row - outer * length);
            if (so_within(id, size))
                so_stage_pack<STAGE, Number, V>(
                    sums, size, (outer * size + id) * sums.inner + (item - row * packs) * V);
        }
        return;
    }
    constexpr int W = so_sum_vector<Number>;
#pragma unroll 1
    for (int64_t at = first; at < sums.vectors; at += step)
        so_stage_pack<STAGE, Number, W>(sums, size, at * W);
#pragma unroll 1
    for (int64_t at = sums.vectors * W + first; W > 1 && at < sums.elements; at += step)
        so_stage_pack<STAGE, Number, 1>(sums, size, at);
}

template <so_sum_stage STAGE, typename Number, int V>
static __global__ void stage_sums(so_sum_buffer sums, so_entries entries) {
    so_stage_sums<STAGE, Number, V>(sums, entries, so_thread(), (int64_t)gridDim.x * SO_BLOCK);
}

/* The number of packs that a stage processes. */
template <typename Number>
static int64_t so_stage_items(const so_sum_buffer &sums) {
    return sums.named_packs ? sums.named_packs : so_ceil_div(sums.elements, so_sum_vector<Number>);
}

template <so_sum_stage STAGE, typename Number, int V>
static scatterops_status so_launch_stage(so_call *call, const so_sum_buffer &sums,
                                         const so_entries &entries) {
    return so_launch(call, stage_sums<STAGE, Number, V>,
                     so_blocks(so_stage_items<Number>(sums), SO_BLOCK), SO_BLOCK, sums, entries);
}

#endif
