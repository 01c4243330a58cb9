/* Embedding bags. A bag is consecutive entries of an index, whose ids name rows of a table. */
#ifndef SO_COMMON_BAGS_H
#define SO_COMMON_BAGS_H

#include "common/fault.h"
#include "common/types.h"

/* Reduces each run of entries into a row of `out`, where each entry reads the row of `src` that
 * `sources` names. It is an SpMM, except that an entry whose source is -1 is skipped. Every element
 * of the outputs is written, with 0 for a run that has no other entries.
 *
 * In the forward pass, the runs are bags, of which only the offsets are known, and the sources are
 * rows of the table. In the backward pass, the runs are sorted ids, and the sources are bags. */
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
    so_entries bags; /* has offsets */
} so_bag_ids_job;

SO_INLINE so_index_error so_copy_bag_id(const so_bag_ids_job *job, int64_t entry) {
    const int32_t *offsets = job->bags.offsets;
    const bool in_a_bag = entry >= offsets[0] && entry < offsets[job->bags.size];
    const int64_t id = in_a_bag ? so_get(job->ids.group, entry) : -1;
    job->copy[entry] = (int32_t)so_safe_group(id, job->ids.size);
    return so_check_bag_id(id, entry, job->ids.size);
}

/* Numbers the runs of sorted entries from 0, and fills a grouped index whose ids are those numbers.
 * The groups that remain are empty. */
typedef struct so_distinct_job {
    so_entries runs;
    so_entries groups; /* receives the sorted numbers, the order and the offsets */
    int32_t *numbers;  /* receives each entry's number, or -1 */
    int64_t *distinct; /* [groups.size] receives each run's id, and then -1 */
    int64_t *count;    /* receives the number of runs */
} so_distinct_job;

/* Whether the entry at `place` has another id than the one before it. */
SO_INLINE bool so_follows_a_run(const so_entries *runs, int64_t place) {
    return place > 0 && so_get(runs->group, place) != so_get(runs->group, place - 1);
}

/* Records the entry at `place`, whose run has this number if it is in a group. */
SO_INLINE void so_record_distinct(const so_distinct_job *job, int64_t place, int32_t number) {
    const int64_t id = so_get(job->runs.group, place);
    const int64_t entry = so_get(job->runs.entry, place);
    so_set(job->groups.entry, place, entry);
    job->numbers[entry] = id < 0 ? -1 : number;
    if (id >= 0 && (place == 0 || so_follows_a_run(&job->runs, place))) {
        job->distinct[number] = id;
        job->groups.offsets[number] = (int32_t)place;
    }
}

/* Records a group after the last run, which ends at place `end`. The last offset is one too. */
SO_INLINE void so_record_unused(const so_distinct_job *job, int64_t group, int64_t end) {
    job->groups.offsets[group] = (int32_t)end;
    if (group < job->groups.size)
        job->distinct[group] = -1;
}

#endif
