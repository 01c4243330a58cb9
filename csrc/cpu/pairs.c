/* Copies or adds many pairs, as common/pairs.h describes. */
#define SO_VECTOR_LOOPS
#include "cpu/cpu.h"

enum { BLOCKS_PER_TASK = SO_ELEMENTS_PER_TASK * 4 / SO_CHUNK_BYTES };

/* Elements of a pair that lie at even steps. */
typedef struct run {
    so_ends ends;
    so_dim dim;
} run;

#define EACH(D, T, result)                                                                         \
    for (int64_t at = 0; dense && at < part.dim.size; ++at) {                                      \
        void *const to = (D *)part.ends.to + at;                                                   \
        const T from = ((const T *)part.ends.from)[at];                                            \
        *(D *)to = (D)(result);                                                                    \
    }                                                                                              \
    for (int64_t at = 0; !dense && at < part.dim.size; ++at) {                                     \
        void *const to = (D *)(part.ends.to + at * part.dim.dst_stride);                           \
        const T from = *(const T *)(part.ends.from + at * part.dim.src_stride);                    \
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

static void transfer_run(const so_pair_work *work, const so_pair *pair, run part) {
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
        memcpy(part.ends.to, part.ends.from, (size_t)(part.dim.size * pair->dst_bytes));
        return;
    }
#define WIDTH(bytes)                                                                               \
    for (int64_t at = 0; pair->dst_bytes == (bytes) && at < part.dim.size; ++at)                   \
        memcpy(part.ends.to + at * part.dim.dst_stride, part.ends.from + at * part.dim.src_stride, \
               bytes);
    SO_WIDTHS(WIDTH)
#undef WIDTH
}

static void transfer_piece(const so_pair_table *table, const so_pair *pair, so_piece piece) {
    const so_dim whole = {pair->length, pair->dst_bytes, pair->src_bytes};
    const so_dim inner = pair->dims ? table->slots[pair->first_dim].dim : whole;
    while (piece.count > 0) {
        run part = {so_ends_of(pair, table->slots, piece.first), inner};
        part.dim.size = so_min(piece.count, inner.size - piece.first % inner.size);
        transfer_run(&table->work, pair, part);
        piece.first += part.dim.size;
        piece.count -= part.dim.size;
    }
}

/* Takes a pair's pieces in all of its blocks at once. */
static void transfer_task(int64_t first, int64_t last, void *state) {
    const so_pair_table *table = state;
    uint32_t bundle_start = 0;
    for (int at = so_first_pair(&table->work, table->slots, (uint32_t)first), opening = at;
         at < table->work.pairs; ++at) {
        const so_pair *pair = &table->slots[at].pair;
        if (at > opening && table->slots[at - 1].pair.end_block != pair->end_block)
            bundle_start = table->slots[at - 1].pair.end_block;
        if (bundle_start >= last)
            break;
        const int64_t start = so_piece_of(pair, (uint32_t)first).first;
        const int64_t end = so_min(so_piece_of(pair, (uint32_t)last).first, pair->length);
        transfer_piece(table, pair, (so_piece){start, end - start});
    }
}

scatterops_status so_cpu_transfer(so_call *call, const so_pair_table *table) {
    return so_cpu_for(call, table->work.blocks, BLOCKS_PER_TASK, transfer_task, table);
}
