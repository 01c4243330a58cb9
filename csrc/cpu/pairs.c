/* Copies or adds many pairs, as common/pairs.h describes. */
#define SO_VECTOR_LOOPS
#include "cpu/cpu.h"

enum { BLOCKS_PER_TASK = SO_ELEMENTS_PER_TASK * 4 / SO_CHUNK_BYTES };

/* Elements of a pair that have one stride in the target, and one in the source. */
typedef struct run {
    so_addresses addresses;
    so_dim dim;
} run;

#define EACH(D, T, result)                                                                         \
    for (int64_t at = 0; dense && at < part.dim.size; ++at) {                                      \
        void *const to = (D *)part.addresses.to + at;                                              \
        const T from = ((const T *)part.addresses.from)[at];                                       \
        *(D *)to = (D)(result);                                                                    \
    }                                                                                              \
    for (int64_t at = 0; !dense && at < part.dim.size; ++at) {                                     \
        void *const to = (D *)(part.addresses.to + at * part.dim.dst_stride);                      \
        const T from = *(const T *)(part.addresses.from + at * part.dim.src_stride);               \
        *(D *)to = (D)(result);                                                                    \
    }
#define NUMBER(NAME, name, T, A, widen, narrow)                                                    \
    SO_VECTORISED static void combine_##name(const so_pair_work *work, const so_pair *pair,        \
                                             run part, bool dense) {                               \
        const A alpha = SO_PAIR_ALPHA(A, work->alpha);                                             \
        if (sizeof(T) >= sizeof(float) || pair->dst_bytes == sizeof(T)) {                          \
            EACH(T, T, narrow(widen(*(T *)to) + alpha * widen(from)))                              \
        } else if (work->adds) {                                                                   \
            EACH(A, T, *(A *)to + alpha * widen(from))                                             \
        } else {                                                                                   \
            EACH(A, T, widen(from))                                                                \
        }                                                                                          \
    }
SO_NUMBERS(NUMBER) /* NOLINT(bugprone-macro-parentheses,*-cognitive-complexity) */
#undef NUMBER
#undef EACH

static void process_run(const so_pair_work *work, const so_pair *pair, run part) {
#define NUMBER(NAME, name, ...) [SCATTEROPS_##NAME] = combine_##name,
    static void (*const combine[])(const so_pair_work *, const so_pair *, run,
                                   bool) = {SO_NUMBERS(NUMBER)};
#undef NUMBER
    const bool dense =
        part.dim.dst_stride == pair->dst_bytes && part.dim.src_stride == pair->src_bytes;
    if (work->adds || pair->dst_bytes != pair->src_bytes) {
        combine[pair->dtype](work, pair, part, dense);
        return;
    }
    if (dense) {
        memcpy(part.addresses.to, part.addresses.from, (size_t)(part.dim.size * pair->dst_bytes));
        return;
    }
#define WIDTH(bytes)                                                                               \
    for (int64_t at = 0; pair->dst_bytes == (bytes) && at < part.dim.size; ++at)                   \
        memcpy(part.addresses.to + at * part.dim.dst_stride,                                       \
               part.addresses.from + at * part.dim.src_stride, bytes);
    SO_WIDTHS(WIDTH)
#undef WIDTH
}

static void process_range(const so_pair_table *table, const so_pair *pair, so_element_range range) {
    const so_dim whole = {pair->length, pair->dst_bytes, pair->src_bytes};
    const so_dim inner = pair->dims ? table->slots[pair->first_dim].dim : whole;
    while (range.count > 0) {
        run part = {so_addresses_of(pair, table->slots, range.first), inner};
        part.dim.size = so_min(range.count, inner.size - range.first % inner.size);
        process_run(&table->work, pair, part);
        range.first += part.dim.size;
        range.count -= part.dim.size;
    }
}

/* Processes each pair's elements in all of the task's blocks at once. */
static void pairs_task(int64_t first, int64_t last, void *state) {
    const so_pair_table *table = state;
    uint32_t group_start = 0;
    for (int at = so_first_pair(&table->work, table->slots, (uint32_t)first), opening = at;
         at < table->work.pairs; ++at) {
        const so_pair *pair = &table->slots[at].pair;
        if (at > opening && table->slots[at - 1].pair.end_block != pair->end_block)
            group_start = table->slots[at - 1].pair.end_block;
        if (group_start >= last)
            break;
        const int64_t start = so_block_range(pair, (uint32_t)first).first;
        const int64_t end = so_min(so_block_range(pair, (uint32_t)last).first, pair->length);
        process_range(table, pair, (so_element_range){start, end - start});
    }
}

scatterops_status so_cpu_copy_or_add_pairs(so_call *call, const so_pair_table *table) {
    return so_cpu_for(call, table->work.blocks, BLOCKS_PER_TASK, pairs_task, table);
}
