/* Embedding bags. A bag is consecutive entries of an index, whose ids name rows of a table. */
#ifndef SO_COMMON_BAGS_H
#define SO_COMMON_BAGS_H

#include "common/fault.h"
#include "common/types.h"

/* Reduces each run of entries into a row of `out`, where each entry reads the row of `src` that
 * `sources` names. It is an SpMM, except that an entry whose source is -1 is skipped. A run that
 * has no other entries gets 0. `out` may be float32 beside a `src` of a half type, except under
 * MAX.
 *
 * In the forward pass, the runs are bags, of which only the offsets are known, and the sources are
 * rows of the table. Empty bags get 0 too. In the backward pass, the runs are sorted ids, and the
 * sources are bags. Rows that have no run are left as they are. */
typedef struct so_bag_job {
    scatterops_array out, src;
    so_entries runs;
    so_ids sources;           /* by entry; the step checks them */
    scatterops_array weights; /* optional: by entry, of the accumulator's type */
    int32_t reduce;           /* SUM, MEAN or MAX */

    /* Optional outputs of the forward pass. */
    int32_t *counts;      /* by run: its entries that were not skipped */
    scatterops_array arg; /* shaped as `out`: the winning entries of MAX, or -1 */

    /* Optional inputs of the backward pass. */
    so_group_sizes divisors;  /* each row of `src` is divided by its size here */
    scatterops_array winners; /* shaped as `src`: an element counts only for the entry it names */
} so_bag_job;

SO_INLINE so_index_error so_check_bag_id(int64_t id, int64_t entry, int64_t rows) {
    return so_error_as(SO_BAG_ID_OUT_OF_RANGE, so_check_id(id, entry, rows));
}

/* Checks and copies the ids that are in some bag, and writes -1 for the others. */
typedef struct so_bag_ids_job {
    int32_t *copy;
    so_entries ids;
    so_offsets offsets;
    int64_t bags;
} so_bag_ids_job;

/* One of the offsets, which may be out of range. */
SO_INLINE int64_t so_bag_offset(const so_bag_ids_job *job, int64_t bag) {
    so_entries bags = job->ids;
    bags.size = job->bags;
    return so_check_offset(job->offsets, bag, &bags).value;
}

SO_INLINE so_index_error so_copy_bag_id(const so_bag_ids_job *job, int64_t entry, int64_t first,
                                        int64_t last) {
    const int64_t given = so_get(job->ids.group, entry);
    const int64_t id = entry >= first && entry < last ? given : -1;
    job->copy[entry] = (int32_t)so_safe_group(id, job->ids.size);
    return so_check_bag_id(id, entry, job->ids.size);
}

/* Numbers the runs of sorted entries from 0. */
typedef struct so_distinct_job {
    so_entries runs;
    scatterops_distinct distinct;
} so_distinct_job;

/* Whether the entry at `place` has another id than the one before it. */
SO_INLINE bool so_changes_id(const so_entries *runs, int64_t place) {
    return place > 0 && so_get(runs->group, place) != so_get(runs->group, place - 1);
}

/* Records the entry at `place`. `number` counts the runs before its own. */
SO_INLINE void so_record_distinct(const so_distinct_job *job, int64_t place, int32_t number) {
    const so_entries *runs = &job->runs;
    const int64_t id = so_get(runs->group, place);
    job->distinct.order[place] = (int32_t)so_get(runs->entry, place);
    job->distinct.numbers[place] = id < 0 ? -1 : number;
    if (id >= 0 && (place == 0 || so_changes_id(runs, place)))
        job->distinct.ids[number] = id;
    if (place + 1 == runs->length) /* the padding, if any, is the last run */
        *job->distinct.count = number + (id >= 0);
}

#endif
