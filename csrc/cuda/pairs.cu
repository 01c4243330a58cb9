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

/* ---- What is done to a pack ---- */

template <typename Word>
struct copying {
    __device__ Word load(so_ends ends) const {
        return so_load<Word, SO_READ_ONCE>(ends.from);
    }
    __device__ void store(so_ends ends, Word word) const {
        so_store(ends.to, word);
    }
};

/* Adds, or only widens. */
template <typename Number, int V>
struct combining {
    struct terms {
        so_stored<Number, V> src;
        so_values<Number, V> old;
    };
    typename Number::accumulator alpha;
    bool adds, widens;

    __device__ terms load(so_ends ends) const {
        return {so_load<so_stored<Number, V>, SO_READ_ONCE>(ends.from),
                adds ? so_read_out<Number, V>(ends.to, widens) : so_values<Number, V>()};
    }
    __device__ void store(so_ends ends, terms both) const {
        so_values<Number, V> values = so_scale<Number, V>(both.src, alpha);
#pragma unroll
        for (int at = 0; adds && at < V; ++at)
            values.at[at] += both.old.at[at];
        so_write_out<Number, V>(ends.to, values, widens);
    }
};

/* ---- Kernel ---- */

/* The block takes so many packs, with a batch of them in flight. */
template <int BATCH, typename Action, typename Locate>
static __device__ __forceinline__ void stream(int count, Action action, Locate locate) {
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += SO_BLOCK * BATCH) {
        decltype(action.load(so_ends())) loaded[BATCH] = {}; /* if unset, these would spill */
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

/* Takes dense items in packs of V, and those before and after them alone. */
template <int BATCH, int V, typename Packed, typename Single>
static __device__ __forceinline__ void stream_dense(so_ends ends, int count, int head,
                                                    int dst_bytes, int src_bytes, Packed packed,
                                                    Single single) {
    const auto item = [&](int at) {
        return so_ends{ends.to + at * dst_bytes, ends.from + at * src_bytes};
    };
    const int packs = (count - head) / V;
    stream<BATCH>(packs, packed, [&](int at) { return item(head + at * V); });
    if (V > 1)
        stream<1>(count - packs * V, single,
                  [&](int at) { return item(at < head ? at : at + packs * V); });
}

template <typename Action>
static __device__ __forceinline__ void stream_strided(const so_pair &pair, const so_slot *slots,
                                                      so_piece piece, Action action) {
#pragma unroll 1
    for (int at = threadIdx.x; at < piece.count; at += 2 * SO_BLOCK) {
        const bool two = at + SO_BLOCK < piece.count;
        const so_ends first = so_ends_of(&pair, slots, piece.first + at);
        const so_ends second = two ? so_ends_of(&pair, slots, piece.first + at + SO_BLOCK) : first;
        const auto of_first = action.load(first), of_second = action.load(second);
        action.store(first, of_first);
        if (two)
            action.store(second, of_second);
    }
}

template <int WIDTH>
static __device__ __forceinline__ void copy_dense(so_ends ends, int bytes) {
    constexpr int batch = WIDTH == SO_VECTOR_BYTES ? SO_PAIR_BATCH : 2 * SO_PAIR_BATCH;
    stream_dense<batch, WIDTH>(ends, bytes, min((int)(-(uintptr_t)ends.to % WIDTH), bytes), 1, 1,
                               copying<typename so_word<WIDTH>::type>(), copying<uint8_t>());
}

/* Dense bytes go in the widest words that both ends can be aligned to. */
static __device__ __forceinline__ void copy_piece(const so_pair &pair, const so_slot *slots,
                                                  so_piece piece) {
#define WIDTH(width)                                                                               \
    if (pair.dims && pair.dst_bytes == width)                                                      \
        return stream_strided(pair, slots, piece, copying<so_word<width>::type>());
    SO_WIDTHS(WIDTH)
#undef WIDTH
    const so_ends ends = {pair.dst + piece.first * pair.dst_bytes,
                          pair.src + piece.first * pair.dst_bytes};
    const int bytes = (int)piece.count * pair.dst_bytes;
#define WIDTH(width)                                                                               \
    if (((uintptr_t)ends.to ^ (uintptr_t)ends.from) % width == 0)                                  \
        return copy_dense<width>(ends, bytes);
    SO_WIDTHS(WIDTH)
#undef WIDTH
}

template <typename Number>
static __device__ __forceinline__ void combine_piece(const so_pair_work &work, const so_pair &pair,
                                                     const so_slot *slots, so_piece piece) {
    typedef typename Number::accumulator A;
    constexpr int V = Number::vector, BYTES = sizeof(typename Number::stored);
    constexpr int BATCH = SO_PAIR_BATCH * BYTES / sizeof(A);
    const combining<Number, 1> single = {SO_PAIR_ALPHA(A, work.alpha), work.adds,
                                         pair.dst_bytes != BYTES};
    if (pair.dims)
        return stream_strided(pair, slots, piece, single);
    const so_ends ends = {pair.dst + piece.first * pair.dst_bytes, pair.src + piece.first * BYTES};
    const int count = (int)piece.count;
    const int head = min((int)(-(uintptr_t)ends.from % SO_VECTOR_BYTES / BYTES), count);
    if ((uintptr_t)(ends.to + head * pair.dst_bytes) % SO_VECTOR_BYTES)
        return stream_dense<2 * SO_PAIR_BATCH, 1>(ends, count, 0, pair.dst_bytes, BYTES, single,
                                                  single);
    const combining<Number, V> packed = {single.alpha, single.adds, single.widens};
    stream_dense<BATCH, V>(ends, count, head, pair.dst_bytes, BYTES, packed, single);
}

template <int SLOTS>
static __global__ void SO_RESIDENT(SO_BLOCK, SO_PAIR_BLOCKS_PER_SM)
    transfer(const __grid_constant__ pair_table<SLOTS> table) {
    int at = so_first_pair(&table.work, table.slots, blockIdx.x);
    const uint32_t end_block = table.slots[at].pair.end_block;
#pragma unroll 1
    for (; at < table.work.pairs && table.slots[at].pair.end_block == end_block; ++at) {
        const so_pair pair = table.slots[at].pair;
        const so_piece piece = so_piece_of(&pair, blockIdx.x);
        if (piece.count <= 0)
            continue;
        const bool combines = table.work.adds || pair.dst_bytes != pair.src_bytes;
        if (!combines)
            copy_piece(pair, table.slots, piece);
#define NUMBER(NAME, name, ...)                                                                    \
    if (combines && pair.dtype == SCATTEROPS_##NAME)                                               \
        combine_piece<so_##name>(table.work, pair, table.slots, piece);
        SO_NUMBERS(NUMBER)
#undef NUMBER
        __syncthreads();
    }
}

/* ---- Launchers ---- */

/* A launch reads as much of the table as its kernel declares. */
scatterops_status so_cuda_transfer(so_call *call, const so_pair_table *table) {
    const void *kernel = table->work.slots <= SO_PAIR_FEW_SLOTS
                             ? (const void *)transfer<SO_PAIR_FEW_SLOTS>
                             : (const void *)transfer<SO_TABLE_SLOTS>;
    void *parameters[] = {(void *)table};
    return so_cuda_status(call->label, cudaLaunchKernel(kernel, table->work.blocks, SO_BLOCK,
                                                        parameters, 0, so_stream(call)));
}
