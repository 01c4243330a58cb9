/* Copies or adds many pairs, as common/pairs.h describes. The table is a parameter of the kernel,
 * so it needs no copy of its own, and a CUDA graph keeps it. */
#include "cuda/rows.cuh"

template <int SLOTS>
struct pair_table {
    so_pair_work work;
    so_slot slots[SLOTS];
};
static_assert(sizeof(pair_table<SO_TABLE_SLOTS>) == sizeof(so_pair_table),
              "one is read as the other");

/* ---- Policies: how a pack is loaded and stored ---- */

template <typename Word>
struct copying {
    __device__ Word load(so_addresses addresses) const {
        return so_load<Word, SO_READ_ONCE>(addresses.from);
    }
    __device__ void store(so_addresses addresses, Word word) const {
        so_store(addresses.to, word);
    }
};

/* Adds the source to the target, or converts a half type to float32. */
template <typename Number, int V>
struct combining {
    struct terms {
        so_stored<Number, V> src;
        so_values<Number, V> old;
    };
    typename Number::accumulator alpha;
    bool adds, widens;

    __device__ terms load(so_addresses addresses) const {
        return {so_load<so_stored<Number, V>, SO_READ_ONCE>(addresses.from),
                adds ? so_read_out<Number, V>(addresses.to, widens) : so_values<Number, V>()};
    }
    __device__ void store(so_addresses addresses, terms both) const {
        so_values<Number, V> values = so_scale<Number, V>(both.src, alpha);
#pragma unroll
        for (int at = 0; adds && at < V; ++at)
            values.at[at] += both.old.at[at];
        so_write_out<Number, V>(addresses.to, values, widens);
    }
};

/* ---- Kernel ---- */

/* The block processes `count` packs, and each thread has a batch of them in flight. */
template <int BATCH, typename Action, typename Locate>
static __device__ __forceinline__ void stream(int count, Action action, Locate locate) {
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += SO_BLOCK * BATCH) {
        decltype(action.load(so_addresses())) loaded[BATCH] = {}; /* if unset, these would spill */
#pragma unroll
        for (int at = 0; at < BATCH; ++at)
            if (first + at * SO_BLOCK < count)
                loaded[at] = action.load(locate(first + at * SO_BLOCK));
#pragma unroll
        for (int at = 0; at < BATCH; ++at)
            if (first + at * SO_BLOCK < count)
                action.store(locate(first + at * SO_BLOCK), loaded[at]);
    }
}

/* Processes dense items in aligned packs of V, and the `head` before and the rest after one by
 * one. */
template <int BATCH, int V, typename Packed, typename Single>
static __device__ __forceinline__ void stream_dense(so_addresses addresses, int count, int head,
                                                    int dst_bytes, int src_bytes, Packed packed,
                                                    Single single) {
    const auto item = [&](int at) {
        return so_addresses{addresses.to + at * dst_bytes, addresses.from + at * src_bytes};
    };
    const int packs = (count - head) / V;
    stream<BATCH>(packs, packed, [&](int at) { return item(head + at * V); });
    if (V > 1)
        stream<1>(count - packs * V, single,
                  [&](int at) { return item(at < head ? at : at + packs * V); });
}

template <typename Action>
static __device__ __forceinline__ void stream_strided(const so_pair &pair, const so_slot *slots,
                                                      so_element_range range, Action action) {
#pragma unroll 1
    for (int at = threadIdx.x; at < range.count; at += 2 * SO_BLOCK) {
        const bool two = at + SO_BLOCK < range.count;
        const so_addresses first = so_addresses_of(&pair, slots, range.first + at);
        const so_addresses second =
            two ? so_addresses_of(&pair, slots, range.first + at + SO_BLOCK) : first;
        const auto of_first = action.load(first), of_second = action.load(second);
        action.store(first, of_first);
        if (two)
            action.store(second, of_second);
    }
}

template <int WIDTH>
static __device__ __forceinline__ void copy_dense(so_addresses addresses, int bytes) {
    constexpr int batch = WIDTH == SO_VECTOR_BYTES ? SO_PAIR_BATCH : 2 * SO_PAIR_BATCH;
    stream_dense<batch, WIDTH>(addresses, bytes,
                               min((int)(-(uintptr_t)addresses.to % WIDTH), bytes), 1, 1,
                               copying<typename so_word<WIDTH>::type>(), copying<uint8_t>());
}

/* Dense arrays are copied in the widest words to which both source and target can be aligned. */
static __device__ __forceinline__ void copy_range(const so_pair &pair, const so_slot *slots,
                                                  so_element_range range) {
#define WIDTH(width)                                                                               \
    if (pair.dims && pair.dst_bytes == width)                                                      \
        return stream_strided(pair, slots, range, copying<so_word<width>::type>());
    SO_WIDTHS(WIDTH)
#undef WIDTH
    const so_addresses addresses = {pair.dst + range.first * pair.dst_bytes,
                                    pair.src + range.first * pair.dst_bytes};
    const int bytes = (int)range.count * pair.dst_bytes;
#define WIDTH(width)                                                                               \
    if (((uintptr_t)addresses.to ^ (uintptr_t)addresses.from) % width == 0)                        \
        return copy_dense<width>(addresses, bytes);
    SO_WIDTHS(WIDTH)
#undef WIDTH
}

template <typename Number>
static __device__ __forceinline__ void add_range(const so_pair_work &work, const so_pair &pair,
                                                 const so_slot *slots, so_element_range range) {
    typedef typename Number::accumulator A;
    constexpr int V = Number::vector, BYTES = sizeof(typename Number::stored);
    constexpr int BATCH = SO_PAIR_BATCH * BYTES / sizeof(A);
    const combining<Number, 1> single = {SO_PAIR_ALPHA(A, work.alpha), work.adds,
                                         pair.dst_bytes != BYTES};
    if (pair.dims)
        return stream_strided(pair, slots, range, single);
    const so_addresses addresses = {pair.dst + range.first * pair.dst_bytes,
                                    pair.src + range.first * BYTES};
    const int count = (int)range.count;
    const int head = min((int)(-(uintptr_t)addresses.from % SO_VECTOR_BYTES / BYTES), count);
    if ((uintptr_t)(addresses.to + head * pair.dst_bytes) % SO_VECTOR_BYTES)
        return stream_dense<2 * SO_PAIR_BATCH, 1>(addresses, count, 0, pair.dst_bytes, BYTES,
                                                  single, single);
    const combining<Number, V> packed = {single.alpha, single.adds, single.widens};
    stream_dense<BATCH, V>(addresses, count, head, pair.dst_bytes, BYTES, packed, single);
}

template <int SLOTS>
static __global__ void SO_LAUNCH_BOUNDS(SO_BLOCK, SO_PAIR_BLOCKS_PER_SM)
    copy_or_add_pairs(const __grid_constant__ pair_table<SLOTS> table) {
    int at = so_first_pair(&table.work, table.slots, blockIdx.x);
    const uint32_t end_block = table.slots[at].pair.end_block;
#pragma unroll 1
    for (; at < table.work.pairs && table.slots[at].pair.end_block == end_block; ++at) {
        const so_pair pair = table.slots[at].pair;
        const so_element_range range = so_block_range(&pair, blockIdx.x);
        if (range.count <= 0)
            continue;
        const bool combines = table.work.adds || pair.dst_bytes != pair.src_bytes;
        if (!combines)
            copy_range(pair, table.slots, range);
#define NUMBER(NAME, name, ...)                                                                    \
    if (combines && pair.dtype == SCATTEROPS_##NAME)                                               \
        add_range<so_##name>(table.work, pair, table.slots, range);
        SO_NUMBERS(NUMBER)
#undef NUMBER
        __syncthreads();
    }
}

/* ---- Launchers ---- */

/* A launch reads as much of the table as its kernel declares. */
scatterops_status so_cuda_copy_or_add_pairs(so_call *call, const so_pair_table *table) {
    const void *kernel = table->work.slots <= SO_PAIR_FEW_SLOTS
                             ? (const void *)copy_or_add_pairs<SO_PAIR_FEW_SLOTS>
                             : (const void *)copy_or_add_pairs<SO_TABLE_SLOTS>;
    void *parameters[] = {(void *)table};
    return so_cuda_status(call->label, cudaLaunchKernel(kernel, table->work.blocks, SO_BLOCK,
                                                        parameters, 0, so_stream(call)));
}
