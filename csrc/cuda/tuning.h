/* Tuning constants, chosen on an H100. Those of the tile kernel also fix the order of float sums,
 * so they must not depend on the device. */
#ifndef SO_CUDA_TUNING_H
#define SO_CUDA_TUNING_H

enum {
    SO_BLOCK = 256,            /* threads in a block, unless a kernel has its own number below */
    SO_CACHE_BYTES = 24 << 20, /* what stays in the L2 cache */

    SO_MOVE_BATCH = 2,         /* rows that a thread has in flight */
    SO_MOVE_ROWS = 512,        /* the most rows in a block */
    SO_MOVE_MAX_BATCHES = 2,   /* that a thread takes in turn */
    SO_MOVE_MIN_BLOCKS = 4000, /* blocks shrink until there are so many */
    SO_MOVE_BLOCKS_PER_SM = 8, /* caps the registers */
    SO_MOVE_SLAB_BYTES = 1024, /* rows of several slabs are moved a slab at a time */

    SO_FILL_FEW = 32768,       /* so few groups are always tested one by one */
    SO_FILL_SPARSE = 8,        /* with so many groups an entry, all rows are cleared */
    SO_FILL_NARROW_BYTES = 64, /* clearing such a row costs less than finding it empty */
    SO_FILL_COLUMNS = 128,     /* columns that a warp fills before another takes over */

    SO_SORT_BATCH = 4,         /* ids that a thread checks and copies for the sort */
    SO_SORT_SHORT_IDS = 65536, /* a short index among so many ids is sorted in one launch */

    SO_DIGIT_BATCH = 16, /* ids that a thread ranks */
    SO_RANK_THREADS = 256,
    SO_RANK_BLOCKS_PER_SM = 3, /* caps the registers */

    SO_RANK_DIRECT_LENGTH = 3 << 20, /* more ranks than stay in the cache are regrouped first */

    SO_TOGETHER_THREADS = 512,     /* fewer blocks wait for each other sooner */
    SO_TOGETHER_BLOCKS_PER_SM = 4, /* caps the registers */

    SO_LIST_SHORT = 64,   /* the most records that one thread reads; a block takes a longer list */
    SO_LIST_BATCH = 4,    /* records that a thread has in flight */
    SO_LIST_WINDOW = 12,  /* counters for each thread of such a block */
    SO_LIST_BLOCKS = 264, /* the most blocks that take long lists, each in turn */
    SO_LIST_BLOCKS_PER_SM = 8, /* caps the registers */

    SO_PAD_VECTORS = 4,       /* that a thread has in flight */
    SO_PAD_WORDS = 16,        /* the most words in them */
    SO_PAD_BATCH = 4,         /* rows whose entries a thread looks for at once */
    SO_PAD_BLOCKS_PER_SM = 6, /* caps the registers */
    SO_MEAN_ROWS = 16,        /* of a group's capacity for each thread that shares its mean */

    SO_TUPLE_BATCH = 4,         /* coordinates that a thread has in flight */
    SO_TUPLE_BLOCKS_PER_SM = 6, /* caps the registers */

    SO_LINE_THREADS = 512,
    SO_LINE_BATCH = 4,         /* elements that a thread has in flight */
    SO_LINE_ITEMS = 4096,      /* a block takes lines until it has so many cells or entries */
    SO_LINE_BLOCKS_PER_SM = 3, /* caps the registers */

    SO_BIN_THREADS = 1024, /* of the one block on each processor */
    SO_BIN_BATCH = 4,      /* vectors that a thread has in flight */
    SO_BIN_FEW = 8192,     /* so many bins are private however few the samples */
    SO_BIN_SAMPLES = 64,   /* and more, where there are so many samples for each */

    SO_PAIR_BATCH = 4, /* vectors that a thread has in flight; twice as many narrower words */
    SO_PAIR_BLOCKS_PER_SM = 4, /* caps the registers */
    SO_PAIR_FEW_SLOTS = 96,    /* a shorter table is quicker to launch */

    SO_SUM_THREADS = 512,
    SO_SUM_BLOCKS_PER_SM = 2,   /* all that there are; each goes on until the rows run out */
    SO_SUM_BATCH = 4,           /* rows that a thread has in flight */
    SO_SUM_CACHE_BYTES = 36864, /* of a block's hot sums */
    SO_SUM_ROWS_PER_SLOT = 8,   /* a block with few rows has a smaller cache */
    SO_SUM_FEW_ROWS = 2048,     /* so few do without the cache */
    SO_SUM_SHIFTED = 8,         /* the narrowest ragged rows that are worth shifting into vectors */
    SO_SUM_MANY_ROWS = 4 << 20, /* of so many, any but scalars and pairs are */
    SO_SUM_HALVES = 4, /* entries a group, from which it pays to add half the groups at a time */
    SO_SUM_ENTRY_BYTES = 256,     /* as dear to move as a row is to reach at random */
    SO_SUM_CLEARS = 4,            /* the most packs that a thread clears, in a call of one launch */
    SO_SUM_SMALL_BYTES = 2 << 20, /* so few sums are cleared whole, however few are named */
    SO_SUM_COPIES = 32,           /* the most slots for one id */
    SO_SUM_MIN_FOLLOWERS = 12,    /* threads of a warp that repeat an id, before it merges them */

    SO_DOT_BATCH = 2, /* packs of each row that a thread has in flight */

    SO_TILE_BATCH = 4,          /* rows that a thread has in flight */
    SO_TILE_FEW_TEAMS = 16,     /* the heads of so few are joined in turn */
    SO_TILE_LANES = 64,         /* the most threads across one row */
    SO_TILE_ENTRIES = 1024,     /* the most entries in a tile */
    SO_TILE_MIN_ENTRIES = 128,  /* keeps the partial results under a tenth of the source */
    SO_TILE_MIN_BLOCKS = 2000,  /* tiles shrink until there are so many blocks */
    SO_TILE_TAPER = 2,          /* the last tiles are split in so many */
    SO_TILE_TAPER_BLOCKS = 400, /* how many blocks are split */
    SO_TILE_BLOCKS_PER_SM = 4,  /* caps the registers; one fewer where results are bulky */
    SO_TILE_SHORT_CROSSING = 8, /* a run over more tiles is joined by a whole block */
};

#endif
