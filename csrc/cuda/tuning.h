/* Tuning constants, chosen on an H100. Those of the tile kernel also fix the order of float sums,
 * so they must not depend on the device.
 *
 * A _BATCH constant is the number of loads that a thread has in flight. A _BLOCKS_PER_SM constant
 * caps a kernel's registers, so that this many blocks fit on an SM. */
#ifndef SO_CUDA_TUNING_H
#define SO_CUDA_TUNING_H

#include <stdbool.h>

enum {
    SO_BLOCK = 256,            /* threads in a block, unless a kernel has its own number below */
    SO_CACHE_BYTES = 24 << 20, /* how much data stays in the L2 cache */

    /* copy_rows.cu */
    SO_COPY_BATCH = 2,
    SO_COPY_BLOCKS_PER_SM = 8,
    SO_COPY_ROWS = 512,        /* the most rows in a block */
    SO_COPY_MAX_BATCHES = 2,   /* the most batches that a thread copies */
    SO_COPY_MIN_BLOCKS = 4000, /* blocks get fewer rows until there are this many blocks */
    SO_COPY_SLAB_BYTES = 1024, /* wider rows are copied in slabs of columns of this size */
    /* A mean's gradient divides the groups in a launch of its own if there are this many entries,
     * and the average group has this many. */
    SO_DIVIDE_FIRST_ENTRIES = 1 << 20,
    SO_DIVIDE_FIRST_GROUP_SIZE = 4,

    /* fill.cu */
    SO_FILL_FEW = 32768,       /* up to this many groups are always tested one by one */
    SO_FILL_SPARSE = 8,        /* with this many groups for each entry, all rows are cleared */
    SO_FILL_NARROW_BYTES = 64, /* clearing a row this narrow costs less than testing its group */
    SO_FILL_COLUMNS = 128,     /* wider rows are split among several blocks */

    /* groups.cu */
    SO_EXPAND_ITEMS = 8,      /* the places whose group a thread finds */
    SO_OFFSET_THREADS = 1024, /* of the one block that copies a few offsets */
    SO_OFFSET_ITEMS = 9,      /* for each of those threads; odd, to avoid bank conflicts */

    /* sort.cu and rank.cu */
    SO_SORT_BATCH = 4,
    SO_SORT_SHORT_IDS = 65536, /* with up to this many ids, a short index is sorted in one launch */
    /* Buckets beat the radix sort from this many entries on, if it would take more than two passes,
     * and the average group has this many entries. */
    SO_SORT_BUCKET_LENGTH = 3 << 19,
    SO_SORT_BUCKET_IDS = 1 << 16,
    SO_SORT_BUCKET_GROUP_SIZE = 4,
    /* A merge sort beats the many passes of a radix sort for up to this many ids of over this many
     * bits. */
    SO_MERGE_SORT_LENGTH = 512 << 10,
    SO_MERGE_SORT_BITS = 48,
    SO_DIGIT_BATCH = 16,
    SO_RANK_THREADS = 256,
    SO_RANK_BLOCKS_PER_SM = 3,
    /* More ranks than this do not stay in the cache, so they are partly sorted before they are
     * written. */
    SO_RANK_DIRECT_LENGTH = 3 << 20,

    /* cooperative.cuh */
    SO_COOPERATIVE_THREADS = 512, /* large blocks, as a barrier among fewer blocks is faster */
    SO_COOPERATIVE_BLOCKS_PER_SM = 4,

    /* keys.cu */
    SO_KEY_CACHED_SLOTS = 3 << 20, /* the part of a large hash table that keys try first */
    SO_KEY_CACHED_TRIES = 8,

    /* entry_lists.cu */
    SO_LIST_BATCH = 4,
    SO_LIST_BLOCKS_PER_SM = 8,
    SO_LIST_SHORT = 64,   /* the most records that one thread reads; a block takes a longer list */
    SO_LIST_WINDOW = 12,  /* counters for each thread of such a block */
    SO_LIST_BLOCKS = 264, /* the most blocks that work on long lists */

    /* padding.cu */
    SO_PAD_BATCH = 4,
    SO_PAD_BLOCKS_PER_SM = 6,
    SO_PAD_VECTORS = 4, /* the vectors that a thread writes */
    SO_PAD_WORDS = 16,  /* or fewer, so that it loads at most this many words */
    SO_MEAN_ROWS = 16,  /* a voxel's mean gets one thread for each this many slots */

    /* tuples.cu */
    SO_TUPLE_BATCH = 4,
    SO_TUPLE_BLOCKS_PER_SM = 6,

    /* axis_scatter.cu */
    SO_AXIS_THREADS = 512,
    SO_AXIS_BATCH = 4,
    SO_AXIS_BLOCKS_PER_SM = 3,
    SO_AXIS_ITEMS = 4096, /* a block takes slices until it has this many cells or entries */

    /* histogram.cu */
    SO_BIN_THREADS = 1024, /* of the one block on each SM */
    SO_BIN_BATCH = 4,
    SO_BIN_FEW = 8192,   /* up to this many bins are always counted in shared memory */
    SO_BIN_SAMPLES = 64, /* more bins are, if there are this many samples for each */
    /* More bins than this, about as many as fit in shared memory, are counted by buckets, if there
     * are this many samples in all and this many for each bin. */
    SO_BIN_SHARED_BINS = 56 << 10,
    SO_BIN_BUCKET_LENGTH = 8 << 20,
    SO_BIN_BUCKET_SAMPLES = 8,
    SO_BIN_SPLIT_BLOCKS_PER_SM = 3,
    SO_BIN_BUCKETS = 64,      /* or more, if a bucket would have too many bins */
    SO_BIN_PART_SAMPLES = 16, /* a part has this many samples for each of its bins */

    /* pairs.cu */
    SO_PAIR_BATCH = 4, /* of vectors; narrower words have twice as many */
    SO_PAIR_BLOCKS_PER_SM = 4,
    SO_PAIR_FEW_SLOTS = 96, /* a table this short has its own kernel, which launches faster */

    /* atomic_sums.cu */
    SO_SUM_THREADS = 512,
    SO_SUM_BATCH = 4,
    SO_SUM_BLOCKS_PER_SM = 2,   /* also the size of the grid, whose blocks loop over all rows */
    SO_SUM_CACHE_BYTES = 36864, /* of a block's cache of sums */
    SO_SUM_ROWS_PER_SLOT = 8,   /* the cache has at most one slot for each this many rows */
    SO_SUM_FEW_ROWS = 2048,     /* up to this many rows are added without the cache */
    SO_SUM_COPIES = 32,         /* the most cache slots for one id */
    /* Rows of at least this many elements are added as aligned vectors, whatever their width. */
    SO_SUM_SHIFTED = 8,
    /* From this many rows on, rows of 3 or more elements are added as aligned vectors. */
    SO_SUM_MANY_ROWS = 4 << 20,
    /* From this many entries for each group, it can pay to add half of the groups at a time. */
    SO_SUM_HALVES = 4,
    /* Reaching a row at random costs as much as streaming this many bytes. */
    SO_SUM_ENTRY_BYTES = 256,
    SO_SUM_CLEARS = 4,            /* the most packs that a thread clears in a cooperative launch */
    SO_SUM_SMALL_BYTES = 2 << 20, /* a buffer this small is cleared whole, however few entries */

    /* repeats.cuh */
    /* A warp merges adjacent entries if at least this many of its threads repeat the previous id.
     */
    SO_MERGE_MIN_FOLLOWERS = 12,
    SO_MERGE_MIN_REPEATS = 6, /* the same, where a merge takes one instruction */

    /* select.cu */
    SO_SELECT_BATCH = 4,
    SO_SELECT_BLOCKS_PER_SM = 2,

    /* buckets.cuh */
    SO_BUCKET_BITS = 9,
    SO_MAX_BUCKETS = 1 << SO_BUCKET_BITS,
    SO_BUCKET_SHARED_BYTES = 64 << 10, /* what a block can have on every supported GPU */
    SO_SPLIT_THREADS = 512,
    SO_SPLIT_ITEMS = 16, /* the entries that a thread splits */
    SO_SPLIT_BLOCKS_PER_SM = 2,
    SO_BUCKET_THREADS = 512, /* of a block that finishes a part */
    SO_BUCKET_BATCH = 8,
    SO_BUCKET_BLOCKS_PER_SM = 3,
    SO_COUNT_BLOCKS_PER_SM = 3, /* of a block that only counts */

    /* bucket_sums.cu. These fix the parts, and so the last bits of a sum. */
    SO_FIXED_POINT_BUCKETS = 256, /* there are more only if a bucket would have too many cells */
    SO_FIXED_POINT_CELLS = SO_BUCKET_SHARED_BYTES / 16,
    SO_FIXED_POINT_MIN_CELLS = 256, /* with fewer, a warp's atomics would contend */
    SO_FIXED_POINT_PART_LENGTH = 48 << 10,

    /* bucket_ranks.cu */
    SO_RANKED_THREADS = 1024,
    SO_RANKED_ITEMS = 18, /* the entries that a thread keeps in registers */
    SO_RANKED_PART_LENGTH = SO_RANKED_THREADS * SO_RANKED_ITEMS,
    SO_RANKED_CELL_BITS = 12,
    /* A block's shared memory: for its scan, for each cell, and for a part that it sorts. */
    SO_RANKED_STATIC_BYTES = 1024,
    SO_RANKED_CELL_BYTES = 6 + 2 * SO_RANKED_THREADS / 32,
    SO_RANKED_SORTED_BYTES = 6 * SO_RANKED_PART_LENGTH,

    /* neighbors.cu */
    SO_SEARCH_THREADS = 256,
    SO_SEARCH_BLOCKS_PER_SM = 6,
    SO_WIDE_SEARCH_BLOCKS_PER_SM = 4, /* for periodic cells and for float64 */
    SO_SEARCH_PADDING = 16 << 10,     /* the most unused pairs that a block fills with -1 */
    SO_FEATURE_QUERIES = 4,           /* that a warp takes, in more than three dimensions */
    SO_FEATURE_LEAVES = 4,            /* in a tile of points */
    SO_FEATURE_BLOCKS_PER_SM = 3,

    /* leaf_search.cu */
    SO_LEAF_SEARCH_THREADS = 128,
    SO_LEAF_SEARCH_BLOCKS_PER_SM = 8, /* fewer for periodic cells and for float64 */

    /* farthest.cu */
    SO_SAMPLE_THREADS = 1024,   /* the most in a block; half as many for float64 */
    SO_SAMPLE_POINTS = 8,       /* of a small cloud, that a thread keeps in registers */
    SO_SAMPLE_CHUNKS = 4,       /* the same, of a large cloud */
    SO_SAMPLE_FEW_CLOUDS = 128, /* up to this many get the largest block */

    /* bags.cu */
    SO_BAG_SLAB_BYTES = 256, /* the narrowest slab; narrower writes to DRAM are slower */

    /* edges.cu */
    SO_SDDMM_BATCH = 2,

    /* messages.cu */
    SO_MESSAGE_BLOCKS_PER_SM = 3,
    SO_MESSAGE_SLAB_BYTES = 256, /* the narrowest slab: the rows of edges come from DRAM in these */
    /* A ReLU's mask has one byte for each pack. A slab covers this many of them: a whole sector. */
    SO_MASK_SLAB_BYTES = 32,
    SO_MASK_CACHE_MIN_BYTES = 4 << 20, /* a smaller mask gains less than a launch costs */
    /* The gradients of edges are faster in the pass by source if their rows are wider than this, or
     * if all rows by node take more than this. */
    SO_EDGE_ORDER_ROW_BYTES = 64,
    SO_EDGE_ORDER_NODE_BYTES = 2 * SO_CACHE_BYTES,

    /* attention.cuh */
    SO_ATTENTION_ENTRIES = 2048,    /* the most edges in a tile */
    SO_ATTENTION_BLOCKS_PER_SM = 3, /* one fewer for most backward passes */

    /* Slabs */
    SO_SLAB_BYTES = 128,          /* the narrowest slab of a row: one cache line */
    SO_SLAB_MIN_DEGREE = 4,       /* slabs pay only if the average source row is read this often */
    SO_SLAB_MAX_BYTES = 96 << 20, /* and if enough of the narrowest slab stays in the cache */

    /* tiles.cuh */
    SO_TILE_BATCH = 4,
    SO_TILE_BLOCKS_PER_SM = 4,  /* one fewer if the partial results need more registers */
    SO_TILE_FEW_TEAMS = 16,     /* up to this many teams merge their carries one by one */
    SO_TILE_LANES = 64,         /* the most threads across one row */
    SO_TILE_ENTRIES = 1024,     /* the most entries in a tile */
    SO_TILE_MIN_ENTRIES = 128,  /* the fewest, which keeps the carries under a tenth of src */
    SO_TILE_MIN_BLOCKS = 2000,  /* tiles shrink until there are this many blocks */
    SO_TILE_TAPER = 2,          /* the last tiles are smaller by this factor */
    SO_TILE_TAPER_BLOCKS = 400, /* about this many blocks' work goes into those smaller tiles */
    SO_TILE_FILL_GROUPS = 4,    /* the groups that a team tests, if it also fills the empty ones */
    SO_TILE_SHORT_CROSSING = 8, /* a run over more tiles is merged by a whole block */
};

/* The most groups that buckets can rank or sort, if a block can have `shared_bytes`. It is -1 if
 * that is too little. One more key is for the entries in no group. */
static inline int so_most_ranked_ids(int shared_bytes, bool sorts) {
    const int bytes = shared_bytes - SO_RANKED_STATIC_BYTES;
    int cells = bytes / SO_RANKED_CELL_BYTES;
    if (cells > 1 << SO_RANKED_CELL_BITS)
        cells = 1 << SO_RANKED_CELL_BITS;
    return sorts && bytes < SO_RANKED_SORTED_BYTES + 6 * cells ? -1
                                                               : cells / 2 * 2 * SO_MAX_BUCKETS - 1;
}

#endif
