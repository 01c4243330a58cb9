/* Arrays of heads x rows x width with any strides. A thread always takes the same pack of a row,
 * whether or not that can be loaded as one word, so alignment does not change a result's bits. */
#ifndef SO_CUDA_HEADS_CUH
#define SO_CUDA_HEADS_CUH

#include <initializer_list>

#include "cuda/rows.cuh"

struct so_head_rows {
    char *data;                                      /* null if the array is absent */
    int64_t head_stride, row_stride, element_stride; /* in bytes */
    bool is_packed;                                  /* each pack is contiguous and aligned */
    uint32_t narrow_row_stride;                      /* the low bits of row_stride */
};

static inline so_head_rows so_head_rows_of(const scatterops_array &array, int pack_elements = 1) {
    const so_rows rows = so_rows_of(array, 1);
    return {rows.data,
            rows.outer_stride,
            rows.row_stride,
            rows.pack_stride,
            array.data && so_can_vectorize(array, pack_elements),
            (uint32_t)rows.row_stride};
}

/* Whether each array is absent, or is packed and has a row stride of 32 bits. A kernel's PLAIN form
 * counts on that, and so needs fewer instructions and registers. */
static inline bool so_are_plain(std::initializer_list<so_head_rows> arrays) {
    for (const so_head_rows &array : arrays)
        if (array.data && !(array.is_packed && array.row_stride <= UINT32_MAX))
            return false;
    return true;
}

/* The elements that a thread takes of each row: `count` of them, from `first` on, in one head. A
 * thread that has none still has a valid head and first element. */
struct so_pack_place {
    uint32_t head, first;
    int count;
};

template <int V>
static __device__ __forceinline__ so_pack_place so_place_of(int64_t head, int64_t pack, int heads,
                                                            int width) {
    if (head >= heads || pack * V >= width)
        return {head < heads ? (uint32_t)head : 0, 0, 0};
    return {(uint32_t)head, (uint32_t)pack * V, min(V, width - (int)pack * V)};
}

static __device__ __forceinline__ char *so_address(const so_head_rows &array, uint32_t head,
                                                   uint32_t row, uint32_t element = 0) {
    return array.data + head * array.head_stride + element * array.element_stride +
           row * array.row_stride;
}

/* so_address for a loop over rows. With a NARROW_STRIDE, of 32 bits, a row costs one instruction.
 */
template <bool NARROW_STRIDE>
static __device__ __forceinline__ char *so_row_address(const so_head_rows &array, uint32_t head,
                                                       uint32_t row, uint32_t element = 0) {
    char *column = so_address(array, head, 0, element);
    if (!NARROW_STRIDE)
        return column + row * array.row_stride;
    asm("" : "+l"(column)); /* or the compiler adds its parts anew for each row */
    return column + (uint64_t)row * array.narrow_row_stride;
}

/* Loads a thread's pack from each of N rows. A pack that is cut short ends in zeros. */
template <bool PLAIN, so_reuse REUSE = SO_READ_AGAIN, typename T, int V, int N>
static __device__ __forceinline__ void so_read_packs(so_pack<T, V> (&packs)[N],
                                                     const so_head_rows &array, so_pack_place place,
                                                     const uint32_t (&rows)[N]) {
    if (PLAIN || array.is_packed) {
#pragma unroll
        for (int at = 0; at < N; ++at)
            packs[at] = so_load<so_pack<T, V>, REUSE>(
                so_row_address<PLAIN>(array, place.head, rows[at], place.first));
    } else {
#pragma unroll
        for (int at = 0; at < N; ++at) {
            const char *address = so_row_address<false>(array, place.head, rows[at], place.first);
#pragma unroll
            for (int element = 0; element < V; ++element, address += array.element_stride)
                packs[at].at[element] = element < place.count ? so_load<T>(address) : 0;
        }
    }
}

/* A pack that stays in registers for a while. Half types are kept two to a register, which the
 * compiler does not do for a pack of 16-bit elements. */
template <typename Number, int V>
struct so_held_pack {
    typedef std::conditional_t<Number::is_half, uint32_t, typename Number::stored> word;
    word words[Number::is_half ? V / 2 : V];

    __device__ __forceinline__ typename Number::accumulator operator[](int at) const {
        if constexpr (std::is_same_v<Number, so_bfloat16>)
            return __uint_as_float(at % 2 ? words[at / 2] & 0xffff0000U : words[at / 2] << 16);
        else if constexpr (Number::is_half)
            return Number::widen(words[at / 2] >> at % 2 * 16);
        else
            return words[at];
    }
};

template <bool PLAIN, so_reuse REUSE = SO_READ_AGAIN, typename Number, int V, int N>
static __device__ __forceinline__ void so_read_packs(so_held_pack<Number, V> (&held)[N],
                                                     const so_head_rows &array, so_pack_place place,
                                                     const uint32_t (&rows)[N]) {
    so_stored<Number, V> packs[N];
    so_read_packs<PLAIN, REUSE>(packs, array, place, rows);
    memcpy(held, packs, sizeof packs);
}

/* Stores a thread's pack of one row. Does nothing for an absent array. */
template <bool PLAIN = false, typename T, int V>
static __device__ __forceinline__ void so_write_pack(const so_head_rows &array, so_pack_place place,
                                                     uint32_t row, so_pack<T, V> pack) {
    if (!array.data || place.count == 0)
        return;
    char *address = PLAIN ? so_row_address<true>(array, place.head, row, place.first)
                          : so_address(array, place.head, row, place.first);
    if (PLAIN || array.is_packed) {
        so_store(address, pack);
    } else {
#pragma unroll
        for (int element = 0; element < V; ++element, address += array.element_stride)
            if (element < place.count)
                *(T *)address = pack.at[element];
    }
}

#endif
