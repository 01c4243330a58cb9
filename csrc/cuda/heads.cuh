/* Arrays of heads x rows x width with any strides. A thread always takes the same pack of a row,
 * whether or not that can be loaded as one word, so alignment does not change a result's bits. */
#ifndef SO_CUDA_HEADS_CUH
#define SO_CUDA_HEADS_CUH

#include "cuda/rows.cuh"

struct so_head_rows {
    char *data;                                      /* null if the array is absent */
    int64_t head_stride, row_stride, element_stride; /* in bytes */
    bool is_packed;                                  /* each pack is contiguous and aligned */
};

static inline so_head_rows so_head_rows_of(const scatterops_array &array, int pack_elements = 1) {
    const so_rows rows = so_rows_of(array, 1);
    return {rows.data, rows.outer_stride, rows.row_stride, rows.pack_stride,
            array.data && so_can_vectorize(array, pack_elements)};
}

/* The elements that a thread takes of each row: `count` of them, from `first` on, in one head. A
 * thread that has none still has a valid head and first element. */
struct so_pack_place {
    int head, first, count;
};

template <int V>
static __device__ __forceinline__ so_pack_place so_place_of(int64_t head, int64_t pack, int heads,
                                                            int width) {
    if (head >= heads || pack * V >= width)
        return {head < heads ? (int)head : 0, 0, 0};
    return {(int)head, (int)pack * V, min(V, width - (int)pack * V)};
}

static __device__ __forceinline__ char *so_address(const so_head_rows &array, int head,
                                                   uint32_t row, int element = 0) {
    return array.data + head * array.head_stride + element * array.element_stride +
           row * array.row_stride;
}

/* Loads a thread's pack from each of N rows. A pack that is cut short ends in zeros. PACKED says
 * that the array is known to be. */
template <so_reuse REUSE = SO_READ_AGAIN, bool PACKED = false, typename T, int V, int N>
static __device__ __forceinline__ void so_read_packs(so_pack<T, V> (&packs)[N],
                                                     const so_head_rows &array, so_pack_place place,
                                                     const uint32_t (&rows)[N]) {
    const char *column = so_address(array, place.head, 0, place.first);
    if (PACKED || array.is_packed) {
#pragma unroll
        for (int at = 0; at < N; ++at)
            packs[at] = so_load<so_pack<T, V>, REUSE>(column + rows[at] * array.row_stride);
    } else {
#pragma unroll
        for (int at = 0; at < N; ++at) {
            const char *start = column + rows[at] * array.row_stride;
#pragma unroll
            for (int element = 0; element < V; ++element)
                packs[at].at[element] =
                    element < place.count ? so_load<T>(start + element * array.element_stride) : 0;
        }
    }
}

/* Stores a thread's pack of one row. Does nothing for an absent array. */
template <typename T, int V>
static __device__ __forceinline__ void so_write_pack(const so_head_rows &array, so_pack_place place,
                                                     uint32_t row, so_pack<T, V> pack) {
    if (!array.data || place.count == 0)
        return;
    char *start = so_address(array, place.head, row, place.first);
    if (array.is_packed)
        return so_store(start, pack);
#pragma unroll
    for (int element = 0; element < V; ++element)
        if (element < place.count)
            *(T *)(start + element * array.element_stride) = pack.at[element];
}

#endif
