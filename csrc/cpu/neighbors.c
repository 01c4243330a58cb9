/* Neighbor search. A thread takes one query at a time down the tree. With more than three
 * dimensions, it takes 32 queries past all the leaves of their clouds. */
#include "cpu/distances.h"

enum {
    QUERIES_PER_TASK = 128,
    QUERIES_AHEAD = 4, /* A query's row is prefetched this many queries before its turn. */
    /* A selection keeps this many pairs at a time. For more, it searches again beyond the last. */
    ROUND = 64,
    WAITING = 128,          /* A list is written once this many pairs wait. */
    PREFETCHED_PAIRS = 128, /* The hardware prefetcher follows a longer list by itself. */
};

/* ---- What becomes of the pairs that are found ---- */

typedef enum purpose { COUNT, LIST, SELECT } purpose;

/* Ordered by its fields in turn. `square` is 0 if the lowest numbers are kept. */
typedef struct candidate {
    double square;
    int32_t number, image;
} candidate;

typedef struct collector {
    so_query query;
    so_pair_range pairs; /* a count goes from 0 to the cap */
    so_image image;
    int32_t image_number;
    /* Only for a list: the places of the pairs that wait to be written. */
    int waiting;
    int32_t places[WAITING + SO_FANOUT];
    /* Only for a selection: the round's best so far, which are all beyond `floor`. */
    int size, wanted;
    candidate floor, worst, best[ROUND];
} collector;

static inline bool precedes(candidate a, candidate b) {
    if (a.square != b.square)
        return a.square < b.square;
    return a.number != b.number ? a.number < b.number : a.image < b.image;
}

/* The row of the query that is taken as `item`, or of the last one. */
static inline int64_t query_number(const so_point_tree *tree, int64_t item) {
    item = so_min(item, tree->queries.rows.rows - 1);
    return tree->has_queries ? item : so_number_at(tree, item);
}

/* Queries come in the tree's order, so their rows and their pairs lie at random places. This brings
 * those of the queries after `item` into the cache while it searches. */
SO_PREFETCHER prefetch_queries(const so_search_job *job, int64_t item, purpose why) {
    const int64_t soon = query_number(&job->tree, item + QUERIES_AHEAD);
    __builtin_prefetch(job->offsets + soon);
    if (job->tree.queries.rows.data)
        __builtin_prefetch(so_address(&job->tree.queries.rows, 0, soon, 0));
    if (why == COUNT)
        return;
    const so_pair_range pairs = so_pairs_of(job, query_number(&job->tree, item + 1));
    const int64_t count = so_min(pairs.end - pairs.next, PREFETCHED_PAIRS);
    if (count <= 0)
        return;
    so_prefetch((const char *)(job->src + pairs.next), count * (int64_t)sizeof *job->src);
    so_prefetch((const char *)(job->dst + pairs.next), count * (int64_t)sizeof *job->dst);
    if (job->shifts)
        so_prefetch((const char *)(job->shifts + pairs.next), count * (int64_t)sizeof *job->shifts);
}

static __attribute__((noinline)) void begin(collector *own, const so_search_job *job, int64_t item,
                                            purpose why) {
    prefetch_queries(job, item, why);
    own->query = so_query_at(job, item, job->tree.wraps != NULL);
    own->pairs =
        why == COUNT ? (so_pair_range){0, job->max_neighbors} : so_pairs_of(job, own->query.number);
    own->waiting = 0;
    own->floor = (candidate){-1, 0, 0};
}

static inline bool wants_more(const collector *own) {
    return own->pairs.next < own->pairs.end && own->query.range.start < own->query.range.end;
}

static inline void begin_round(collector *own) {
    own->size = 0;
    own->wanted = (int)so_min(own->pairs.end - own->pairs.next, ROUND);
    own->worst = (candidate){INFINITY, INT32_MAX, 0};
}

static inline void enter_image(collector *own, int32_t number) {
    own->image_number = number;
    own->image = so_image_at(own->query.lattice, &own->query.images, number);
}

static inline void insert(collector *own, candidate new) {
    if (!precedes(new, own->worst) || !precedes(own->floor, new))
        return;
    int at = own->size < own->wanted ? own->size++ : own->size - 1;
    for (; at > 0 && precedes(new, own->best[at - 1]); --at)
        own->best[at] = own->best[at - 1];
    own->best[at] = new;
    if (own->size == own->wanted)
        own->worst = own->best[own->size - 1];
}

static inline void write_waiting(collector *own, const so_search_job *job) {
    const int64_t first = own->pairs.next;
    const int64_t count = so_min(own->waiting, own->pairs.end - first);
    for (int64_t at = 0; at < count; ++at)
        so_write_neighbor(job, &own->query, first + at, so_number_at(&job->tree, own->places[at]),
                          &own->image);
    own->pairs.next += count;
    own->waiting = 0;
}

/* It takes eight bits at a time, set or not, as the branch of a loop over single ones would often
 * be mispredicted. */
static inline void add_waiting(collector *own, int64_t leaf, uint32_t found) {
    int32_t *next = own->places + own->waiting;
    own->waiting += __builtin_popcount(found);
    do {
        for (int at = 0; at < 8; ++at, found &= found - 1)
            *next++ = (int32_t)(leaf * SO_FANOUT + __builtin_ctz(found | 1U << 31));
    } while (found);
}

/* Takes the points of a leaf that have a bit in `found`. */
static inline void take(collector *own, const so_search_job *job, purpose why, int64_t leaf,
                        uint32_t found, const double *squares) {
    const int64_t own_lane = own->query.place - leaf * SO_FANOUT;
    const bool has_self = job->skips_self & own->image.is_own & so_within(own_lane, SO_FANOUT);
    found &= ~((uint32_t)has_self << (own_lane & (SO_FANOUT - 1)));
    if (why == COUNT)
        own->pairs.next = so_min(own->pairs.next + __builtin_popcount(found), own->pairs.end);
    if (why == LIST)
        add_waiting(own, leaf, found);
    if (why == LIST && own->waiting >= WAITING)
        write_waiting(own, job);
    for (; why == SELECT && found; found &= found - 1) {
        const int lane = __builtin_ctz(found);
        insert(own, (candidate){job->keeps_lowest ? 0 : squares[lane],
                                so_leaf_numbers(&job->tree, leaf)[lane], own->image_number});
    }
}

/* Unless a selection has filled its round, the query is done. */
static inline void end_round(collector *own, const so_search_job *job, purpose why) {
    for (int at = 0; why == SELECT && at < own->size; ++at)
        so_write_selected(job, &own->query, own->pairs.next++, own->best[at].number,
                          own->best[at].image);
    own->floor = own->worst;
    if (why != SELECT || own->size < own->wanted)
        own->pairs.end = own->pairs.next;
}

/* ---- Up to three dimensions ---- */

/* A node on the way down, and its children that have yet to be visited. */
typedef struct branch {
    int64_t node;
    uint32_t pending;
    double squares[SO_FANOUT]; /* only for a selection */
} branch;

/* The child whose box could hold the best pair, or -1 if none can improve the selection. */
static inline int most_promising(branch *from, const collector *own, const so_search_job *job,
                                 int height) {
    const void *level = job->tree.levels[height];
    const int32_t *lowest = so_is_double(&job->tree)
                                ? ((const so_node_double *)level)[from->node].lowest
                                : ((const so_node_float *)level)[from->node].lowest;
    candidate best = own->worst;
    int chosen = -1;
    for (uint32_t left = from->pending; left; left &= left - 1) {
        const int child = __builtin_ctz(left);
        const candidate bound = {job->keeps_lowest ? 0 : from->squares[child], lowest[child], -1};
        if (precedes(bound, best)) {
            best = bound;
            chosen = child;
        } else if (!precedes(bound, own->worst)) {
            from->pending &= ~(1U << child);
        }
    }
    return chosen;
}

/* Boxes overlap, so a query often lies in several. Until a selection has a bound, it goes to the
 * box that holds the query itself, or else to a near and small one. */
static inline int likeliest(const branch *from, const collector *own, const so_search_job *job,
                            int height) {
    const int64_t own_child =
        (own->query.place >> SO_FANOUT_BITS * height) - from->node * SO_FANOUT;
    if (own->query.place >= 0 && so_within(own_child, SO_FANOUT) && from->pending >> own_child & 1)
        return (int)own_child;
    double least = INFINITY;
    int chosen = __builtin_ctz(from->pending);
    for (uint32_t left = from->pending; left; left &= left - 1) {
        const int child = __builtin_ctz(left);
        const double cost =
            from->squares[child] +
            SO_BOX_SIZE_WEIGHT * so_box_diagonal(&job->tree, height, from->node, child);
        chosen = cost < least ? child : chosen;
        least = cost < least ? cost : least;
    }
    return chosen;
}

/* Takes a child from those that are pending, or gives -1. */
static inline int next_child(branch *from, const collector *own, const so_search_job *job,
                             purpose why, int height) {
    if (!from->pending || own->pairs.next >= own->pairs.end)
        return -1;
    int child = __builtin_ctz(from->pending);
    if (why == SELECT)
        child = own->size == 0 && !job->keeps_lowest ? likeliest(from, own, job, height)
                                                     : most_promising(from, own, job, height);
    from->pending &= child < 0 ? 0 : ~(1U << child);
    return child;
}

static inline uint32_t measure_in_cloud(const collector *own, const so_search_job *job, purpose why,
                                        int height, branch *of, const so_probe *probe) {
    return so_children_in(own->query.range, height, of->node) &
           so_measure(&job->tree, height, of->node, probe, why == SELECT ? of->squares : NULL);
}

static inline void search_image(collector *own, const so_search_job *job, purpose why) {
    const so_range range = own->query.range;
    so_probe probe = {.limit = job->limit};
    memcpy(probe.at, own->query.point.at, sizeof probe.at);
    memcpy(probe.offset, own->image.offset, sizeof probe.offset);
    branch path[SO_MAX_HEIGHT + 1];
    const int top = (int)so_max(so_common_height(range), 1);
    int height = top;
    path[top].node = (int64_t)range.start >> SO_FANOUT_BITS * (top + 1);
    for (bool has_descended = true; height <= top && wants_more(own);) {
        branch *here = &path[height];
        if (has_descended)
            here->pending = measure_in_cloud(own, job, why, height, here, &probe);
        int child = next_child(here, own, job, why, height);
        for (; height == 1 && child >= 0; child = next_child(here, own, job, why, height)) {
            path->node = here->node * SO_FANOUT + child;
            take(own, job, why, path->node, measure_in_cloud(own, job, why, 0, path, &probe),
                 path->squares);
            if (why == SELECT && !job->keeps_lowest && own->worst.square < probe.limit)
                probe.limit = own->worst.square;
        }
        has_descended = child >= 0;
        height += has_descended ? -1 : 1;
        if (has_descended)
            path[height].node = here->node * SO_FANOUT + child;
    }
}

static inline void search_space(collector *own, const so_search_job *job, purpose why) {
    while (wants_more(own)) {
        begin_round(own);
        for (int32_t image = 0; image < own->query.images.count; ++image) {
            enter_image(own, image);
            search_image(own, job, why);
            write_waiting(own, job);
        }
        end_round(own, job, why);
    }
}

/* ---- More dimensions. The points are not sorted, so a place is a number. ---- */

static inline void search_leaf(collector *all, const so_search_job *job, purpose why, int count,
                               int64_t leaf) {
    double squares[SO_FANOUT][SO_FANOUT];
    bool has_measured = false;
    const int32_t *numbers = so_leaf_numbers(&job->tree, leaf);
    for (int at = 0; at < count; ++at) {
        const so_range range = all[at].query.range;
        if (!wants_more(&all[at]) || leaf < range.start / SO_FANOUT ||
            leaf > (range.end - 1) / SO_FANOUT)
            continue;
        if (!has_measured)
            so_measure_features(&job->tree, leaf, &job->tree.queries.rows, all->query.number, count,
                                squares);
        has_measured = true;
        uint32_t found = 0;
        for (uint32_t lane = 0; lane < SO_FANOUT; ++lane)
            found |= (uint32_t)((squares[at][lane] <= job->limit) & (numbers[lane] >= 0)) << lane;
        take(&all[at], job, why, leaf, found & so_children_in(range, 0, leaf), squares[at]);
    }
}

static inline void search_features(collector *all, const so_search_job *job, purpose why,
                                   int count) {
    for (;;) {
        int64_t start = INT32_MAX;
        int64_t end = 0;
        for (collector *own = all; own < all + count; ++own) {
            begin_round(own);
            enter_image(own, 0);
            start = wants_more(own) ? so_min(start, own->query.range.start) : start;
            end = wants_more(own) ? so_max(end, own->query.range.end) : end;
        }
        if (start >= end)
            return;
        for (int64_t leaf = start / SO_FANOUT; leaf * SO_FANOUT < end; ++leaf)
            search_leaf(all, job, why, count, leaf);
        for (int at = 0; at < count; ++at) {
            write_waiting(&all[at], job);
            end_round(&all[at], job, why);
        }
    }
}

/* ---- Steps ---- */

static inline void search(int64_t first, int64_t last, const so_search_job *job, purpose why) {
    collector all[SO_FANOUT];
    int64_t *crowded_sum = job->tree.crowded_sum;
    while (first < last) {
        const int count = so_is_spatial(&job->tree) ? 1 : (int)so_min(last - first, SO_FANOUT);
        for (int at = 0; at < count; ++at)
            begin(&all[at], job, first++, why);
        if (why != COUNT ||
            __atomic_load_n(crowded_sum, __ATOMIC_RELAXED) <= SCATTEROPS_MAX_LENGTH) {
            if (so_is_spatial(&job->tree))
                search_space(all, job, why);
            else
                search_features(all, job, why, count);
        }
        for (int at = 0; why == COUNT && at < count; ++at) {
            job->offsets[all[at].query.number + 1] = all[at].pairs.next;
            if (all[at].pairs.next >= SO_CROWDED_QUERY)
                __atomic_fetch_add(crowded_sum, all[at].pairs.next, __ATOMIC_RELAXED);
        }
    }
}

#define TASK(name, why)                                                                            \
    SO_CPU_VECTORISED_TASK name(int64_t first, int64_t last, void *state) {                        \
        const so_search_job job = *(const so_search_job *)state;                                   \
        search(first, last, &job, why);                                                            \
    }
TASK(count_task, COUNT)
TASK(list_task, LIST)
TASK(select_task, SELECT)
#undef TASK

scatterops_status so_cpu_count_neighbors(so_call *call, const so_search_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    const int64_t queries = job->tree.queries.rows.rows;
    *job->tree.crowded_sum = 0;
    SO_TRY(so_cpu_for(call, queries, QUERIES_PER_TASK, count_task, job));
    job->offsets[0] = 0;
    for (int64_t query = 0; query < queries; ++query)
        job->offsets[query + 1] += job->offsets[query];
    return SCATTEROPS_OK;
}

scatterops_status so_cpu_list_neighbors(so_call *call, const so_search_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    if (so_check_capacity(job).kind)
        return so_fail_index(call->label, so_check_capacity(job));
    so_cpu_will_write(job->src, job->capacity * (int64_t)sizeof *job->src);
    so_cpu_will_write(job->dst, job->capacity * (int64_t)sizeof *job->dst);
    so_cpu_will_write(job->shifts, job->shifts ? job->capacity * (int64_t)sizeof *job->shifts : 0);
    for (int64_t pair = so_pair_count(job); pair < job->capacity; ++pair)
        so_write_padding(job, pair);
    return so_cpu_for(call, job->tree.queries.rows.rows, QUERIES_PER_TASK,
                      job->max_neighbors == SO_NO_CAP ? list_task : select_task, job);
}
