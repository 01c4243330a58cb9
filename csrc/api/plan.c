/* Checks pairs of arrays, and orders those whose targets overlap. */
#include "api/plan.h"

#include <inttypes.h>

#include "api/arguments.h"
#include "api/groups.h"
#include "api/overlap.h"

/* Operand 2n is the target of pair n, and operand 2n + 1 is its source. */
typedef struct planner {
    const scatterops_plan **result;
    const scatterops_pair *given;
    int64_t count, dims; /* the number of pairs, and of dimensions in all of them */

    scatterops_plan *plan;
    so_planned *pairs;
    int64_t *starts, *ends; /* each operand's range of addresses; an empty one starts at -1 */
    int32_t *bands;         /* by operand. Operands in different bands share no memory. */
    /* During a sweep by address, each band has a linked list of the targets that have started, and
     * one of the sources. `open` holds the heads of both, and `next` the links by operand. */
    int32_t *open, *next;
    int32_t *clusters; /* a cluster_kind, at the number of the cluster's first pair */
} planner;

/* A cluster is some targets whose address ranges overlap. It is DENSE if all of them are. */
typedef enum cluster_kind { DENSE, STRIDED, STRIDED_AND_SHARED } cluster_kind;

typedef struct ranges {
    int64_t *starts, *ends;
} ranges;

static scatterops_layout layout_of(const scatterops_pair *pairs, int64_t operand) {
    static const int64_t one = 1;
    const scatterops_pair *pair = &pairs[operand / 2];
    const int64_t *strides = operand % 2 ? pair->src_strides : pair->dst_strides;
    return (scatterops_layout){operand % 2 ? pair->src : pair->dst,
                               so_element_bytes(operand % 2 ? pair->src_dtype : pair->dst_dtype),
                               pair->dims ? pair->dims : 1,
                               pair->dims ? pair->sizes : &pair->length,
                               pair->dims ? strides : &one};
}

static bool share(const planner *state, int64_t a, int64_t b) {
    const scatterops_layout layouts[] = {layout_of(state->given, a), layout_of(state->given, b)};
    return so_overlap(&layouts[0], &layouts[1]);
}

/* ---- One pair ---- */

#define PAIR "pair %" PRId64

static scatterops_status check_pair(so_call *call, const scatterops_pair *pairs, int64_t number) {
    const scatterops_pair *pair = &pairs[number];
    SO_REQUIRE(call,
               so_element_bytes(pair->src_dtype) &&
                   so_output_accepts(pair->dst_dtype, pair->src_dtype),
               TYPE, PAIR " has a target of %s and a source of %s, but needs one dtype", number,
               so_dtype_name(pair->dst_dtype), so_dtype_name(pair->src_dtype));
    SO_REQUIRE(call,
               so_within(pair->dims, SCATTEROPS_MAX_DIMS + 1) &&
                   (!pair->dims || (pair->sizes && pair->dst_strides && pair->src_strides)),
               VALUE, PAIR " needs at most %d dimensions, with sizes and strides", number,
               SCATTEROPS_MAX_DIMS);
    for (int operand = 0; operand < 2; ++operand) {
        const scatterops_layout layout = layout_of(pair, operand);
        const int64_t extent = so_extent(&layout);
        SO_REQUIRE(call, extent >= 0, VALUE,
                   PAIR " needs sizes and strides that are not negative and fit memory", number);
        SO_REQUIRE(call,
                   !extent ||
                       ((intptr_t)layout.data > 0 &&
                        (uintptr_t)layout.data % (unsigned)so_max(layout.element_bytes, 1) == 0),
                   VALUE, PAIR " is at %p, but needs an address aligned to %d bytes", number,
                   layout.data, layout.element_bytes);
        SO_REQUIRE(
            call, operand || !pair->dims || !so_overlaps_itself(&layout), VALUE,
            PAIR
            " has a target whose elements share memory with each other, but needs its own for each",
            number);
    }
    return SCATTEROPS_OK;
}

/* Sorts the dimensions by the target's strides, and merges those that are contiguous in both
 * arrays. */
static so_planned simplify(const scatterops_pair *given, so_dim *dims) {
    so_pair pair = {given->dst,
                    given->src,
                    given->dims ? 1 : given->length,
                    .dtype = (uint8_t)given->src_dtype,
                    .dst_bytes = (uint8_t)so_element_bytes(given->dst_dtype),
                    .src_bytes = (uint8_t)so_element_bytes(given->src_dtype)};
    int count = 0;
    for (int from = 0; from < given->dims; ++from) {
        const so_dim dim = {given->sizes[from], given->dst_strides[from] * pair.dst_bytes,
                            given->src_strides[from] * pair.src_bytes};
        pair.length *= dim.size;
        if (dim.size == 1)
            continue;
        int at = count++;
        for (; at > 0 && dims[at - 1].dst_stride > dim.dst_stride; --at)
            dims[at] = dims[at - 1];
        dims[at] = dim;
    }
    for (int at = 0; at < count; ++at) {
        so_dim *last = &dims[pair.dims ? pair.dims - 1 : 0];
        if (pair.dims && dims[at].dst_stride == last->size * last->dst_stride &&
            dims[at].src_stride == last->size * last->src_stride)
            last->size *= dims[at].size;
        else
            dims[pair.dims++] = dims[at];
    }
    if (pair.dims == 1 && dims->dst_stride == pair.dst_bytes && dims->src_stride == pair.src_bytes)
        pair.dims = 0;
    return (so_planned){.pair = pair, .dims = dims};
}

static void take_pairs(const planner *state, so_dim *dims) {
    for (int64_t number = 0; number < state->count; ++number) {
        const so_planned *planned = &state->pairs[number];
        state->pairs[number] = simplify(&state->given[number], dims);
        dims += planned->pair.dims;
        state->plan->count += planned->pair.length > 0;
        if (state->plan->opaque < 0 && so_accumulator(planned->pair.dtype) < 0)
            state->plan->opaque = number;
        for (int64_t operand = 2 * number; operand < 2 * number + 2; ++operand) {
            const scatterops_layout layout = layout_of(state->given, operand);
            state->starts[operand] = planned->pair.length ? (intptr_t)layout.data : -1;
            state->ends[operand] = state->starts[operand] + so_extent(&layout);
        }
    }
}

/* ---- All pairs, in order of address ---- */

/* Sorts stably, with -1 last. */
static scatterops_status order_by(so_call *call, int64_t *keys, int64_t length, int64_t bound,
                                  so_ids *order) {
    const scatterops_index index = {
        .length = length, .size = bound, .ids = keys, .dtype = SCATTEROPS_INT64, .stride = 1};
    so_entries runs;
    SO_TRY(so_runs_of(call, &index, &runs, NULL));
    *order = runs.entry;
    return SCATTEROPS_OK;
}

/* An operand as equal runs of `run_bytes`, which start at multiples of `period` bytes from its
 * first byte. The period of a dense operand is 0. */
typedef struct repetition {
    int64_t run_bytes, period;
} repetition;

static repetition repetition_of(const planner *state, int64_t operand) {
    const scatterops_layout layout = layout_of(state->given, operand);
    repetition runs = {layout.element_bytes, 0};
    for (int dim = 0; dim < layout.dims; ++dim) {
        if (layout.sizes[dim] == 1)
            continue;
        if (layout.strides[dim] == 1)
            runs.run_bytes += (layout.sizes[dim] - 1) * layout.element_bytes;
        else
            runs.period = so_gcd(layout.strides[dim] * layout.element_bytes, runs.period);
    }
    return runs;
}

/* The columns of a matrix all span nearly the same addresses, so their ranges cannot tell them
 * apart. But each repeats with the period of a row. For the operands at places `first` to `end`,
 * this moves the `folded` starts into their first period, where columns lie side by side. It
 * returns false, and does nothing, if all are dense or a run crosses the end of a period. */
static bool fold(const planner *state, so_ids operands, int64_t first, int64_t end, ranges folded) {
    const int64_t origin = state->starts[so_get(operands, first)];
    int64_t period = 0;
    for (int64_t place = first; place < end; ++place)
        period = so_gcd(repetition_of(state, so_get(operands, place)).period, period);
    if (period == 0)
        return false;
    for (int64_t place = first; place < end; ++place) {
        const int64_t operand = so_get(operands, place);
        if ((state->starts[operand] - origin) % period + repetition_of(state, operand).run_bytes >
            period)
            return false;
    }
    for (int64_t place = first; place < end; ++place) {
        const int64_t operand = so_get(operands, place);
        folded.starts[operand] = origin + (state->starts[operand] - origin) % period;
        folded.ends[operand] = folded.starts[operand] + repetition_of(state, operand).run_bytes;
    }
    return true;
}

/* The place after the last operand whose range is linked by overlaps to that at `first`. */
static int64_t end_of_chain(const planner *state, so_ids operands, int64_t first, ranges of) {
    int64_t reach = of.ends[so_get(operands, first)];
    int64_t end = first + 1;
    for (; end < 2 * state->plan->count && of.starts[so_get(operands, end)] < reach; ++end)
        reach = so_max(reach, of.ends[so_get(operands, end)]);
    return end;
}

/* Sorts the operands into bands: those whose folded ranges overlap. */
static scatterops_status find_bands(so_call *call, const planner *state, so_ids operands) {
    const int64_t count = call->sizing ? 0 : 2 * state->plan->count;
    const ranges folded = {so_take_ids(call, 2 * state->count, true).data,
                           so_take_ids(call, 2 * state->count, true).data};
    for (int64_t operand = 0; !call->sizing && operand < 2 * state->count; ++operand) {
        folded.starts[operand] = state->starts[operand];
        folded.ends[operand] = state->ends[operand];
    }
    bool changed = false;
    for (int64_t first = 0, end = 0; first < count; first = end) {
        end = end_of_chain(state, operands, first, (ranges){state->starts, state->ends});
        changed |= end - first > 1 && fold(state, operands, first, end, folded);
    }
    if (changed || call->sizing)
        SO_TRY(order_by(call, folded.starts, 2 * state->count, INT64_MAX, &operands));
    for (int64_t first = 0, end = 0; first < count; first = end) {
        end = end_of_chain(state, operands, first, folded);
        for (int64_t place = first; place < end; ++place)
            state->bands[so_get(operands, place)] = (int32_t)first;
        state->open[2 * first] = state->open[2 * first + 1] = -1;
    }
    return SCATTEROPS_OK;
}

/* An operand in the list at `link` that shares memory with `operand`, or -1. Those that end before
 * it starts are dropped from the list. */
static int64_t find_sharer(const planner *state, int32_t *link, int64_t operand) {
    while (*link >= 0) {
        if (state->ends[*link] <= state->starts[operand])
            *link = state->next[*link];
        else if (share(state, operand, *link))
            return *link;
        else
            link = &state->next[*link];
    }
    return -1;
}

/* Refuses a source that overlaps a target, and finds the clusters whose strided targets overlap. A
 * sweep by address tests each operand only against those of its band whose range it starts in. */
static scatterops_status check_overlaps(so_call *call, const planner *state, so_ids operands) {
    for (int64_t place = 0; place < 2 * state->plan->count; ++place) {
        const int64_t operand = so_get(operands, place);
        const int64_t is_source = operand % 2;
        int32_t *open = &state->open[2 * (int64_t)state->bands[operand]];
        const int64_t other = find_sharer(state, &open[!is_source], operand);
        SO_REQUIRE(call, other < 0, VALUE,
                   "the target of " PAIR " shares memory with the source of " PAIR
                   ", but needs its own",
                   (is_source ? other : operand) / 2, (is_source ? operand : other) / 2);
        int32_t *kind = &state->clusters[state->pairs[operand / 2].overlap_group];
        if (!is_source && *kind == STRIDED && find_sharer(state, open, operand) >= 0)
            *kind = STRIDED_AND_SHARED;
        state->next[operand] = open[is_source];
        open[is_source] = (int32_t)operand;
    }
    return SCATTEROPS_OK;
}

static void note_sharing(scatterops_plan *plan, int64_t a, int64_t b) {
    if (plan->sharing[0] < 0) {
        plan->sharing[0] = so_min(a, b);
        plan->sharing[1] = so_max(a, b);
    }
}

/* Stores the number of each cluster's first pair in `overlap_group`, and notes whether the cluster
 * is DENSE. */
static void find_clusters(const planner *state, so_ids operands) {
    int64_t first_pair = -1;
    int64_t end = 0;
    for (int64_t place = 0; place < 2 * state->plan->count; ++place) {
        const int64_t operand = so_get(operands, place);
        if (operand % 2)
            continue;
        so_planned *planned = &state->pairs[operand / 2];
        if (state->starts[operand] >= end) {
            first_pair = operand / 2;
            state->clusters[first_pair] = DENSE;
        }
        end = so_max(end, state->ends[operand]);
        planned->overlap_group = first_pair;
        if (state->ends[operand] - state->starts[operand] !=
            planned->pair.length * planned->pair.dst_bytes)
            state->clusters[first_pair] = STRIDED;
    }
}

/* A cluster of dense targets stays one overlap group. Otherwise each pair becomes its own group, in
 * a later wave than the earlier pairs that it overlaps. `members` are in the caller's order. */
static void order_cluster(const planner *state, const int32_t *members, int64_t count) {
    const int64_t first_pair = state->pairs[members[0]].overlap_group;
    const int32_t kind = state->clusters[first_pair];
    for (int64_t at = 0; at < count; ++at) {
        so_planned *planned = &state->pairs[members[at]];
        if (kind == DENSE) {
            if (members[at] != first_pair &&
                state->starts[2 * (int64_t)members[at]] < state->ends[2 * first_pair])
                note_sharing(state->plan, first_pair, members[at]);
            continue;
        }
        planned->overlap_group = members[at];
        for (int64_t before = at - 1; kind == STRIDED_AND_SHARED && before >= 0; --before) {
            if (state->bands[2 * (int64_t)members[before]] !=
                state->bands[2 * (int64_t)members[at]])
                continue;
            const int64_t wave = state->pairs[members[before]].wave;
            if (wave >= planned->wave &&
                share(state, 2 * (int64_t)members[at], 2 * (int64_t)members[before])) {
                planned->wave = wave + 1;
                note_sharing(state->plan, members[before], members[at]);
            }
        }
    }
}

/* Sorts the pairs that are not empty by wave, and then by overlap group. */
static scatterops_status order_pairs(so_call *call, const planner *state, so_ids *order) {
    int64_t *keys = so_take_ids(call, state->count, true).data;
    for (int64_t at = 0; !call->sizing && at < state->count; ++at) {
        const so_planned *planned = &state->pairs[at];
        keys[at] =
            planned->pair.length ? planned->wave * state->count + planned->overlap_group : -1;
    }
    return order_by(call, keys, state->count, state->count * state->count, order);
}

static void order_clusters(const planner *state, const int32_t *pairs) {
    for (int64_t first = 0, end = 0; first < state->plan->count; first = end) {
        const int64_t first_pair = state->pairs[pairs[first]].overlap_group;
        while (end < state->plan->count && state->pairs[pairs[end]].overlap_group == first_pair)
            ++end;
        order_cluster(state, pairs + first, end - first);
    }
}

static scatterops_status plan_steps(so_call *call, const void *job) {
    planner state = *(const planner *)job;
    state.plan = so_take_workspace(call, sizeof *state.plan);
    state.pairs = so_take_workspace(call, state.count * (int64_t)sizeof *state.pairs);
    state.starts = so_take_ids(call, 2 * state.count, true).data;
    state.ends = so_take_ids(call, 2 * state.count, true).data;
    state.bands = so_take_ids(call, 2 * state.count, false).data;
    state.open = so_take_ids(call, 4 * state.count, false).data;
    state.next = so_take_ids(call, 2 * state.count, false).data;
    state.clusters = so_take_ids(call, state.count, false).data;
    so_dim *dims = so_take_workspace(call, state.dims * (int64_t)sizeof *dims);
    so_ids order;
    if (!call->sizing) {
        *state.plan = (scatterops_plan){.pairs = state.pairs, .opaque = -1, .sharing = {-1, -1}};
        take_pairs(&state, dims);
    }
    SO_TRY(order_by(call, state.starts, 2 * state.count, INT64_MAX, &order));
    SO_TRY(find_bands(call, &state, order));
    if (!call->sizing) {
        find_clusters(&state, order);
        SO_TRY(check_overlaps(call, &state, order));
    }
    SO_TRY(order_pairs(call, &state, &order));
    if (!call->sizing)
        order_clusters(&state, order.data);
    SO_TRY(order_pairs(call, &state, &order));
    if (!call->sizing) {
        state.plan->order = order;
        *state.result = state.plan;
    }
    return SCATTEROPS_OK;
}

static scatterops_status plan_pairs(const scatterops_context *context, const scatterops_plan **plan,
                                    const scatterops_pair *pairs, int64_t count,
                                    so_request request) {
    so_call call;
    planner state = {.result = plan, .given = pairs, .count = count};
    SO_TRY(so_begin(&call, context, "plan_pairs"));
    SO_REQUIRE(&call, context->device == SCATTEROPS_CPU, VALUE,
               "context has device %d, but a plan is made on the CPU", context->device);
    SO_REQUIRE(&call, so_within(count, SCATTEROPS_MAX_LENGTH / 2 + 1), VALUE,
               "there are %" PRId64 " pairs, but the limit is %d", count,
               SCATTEROPS_MAX_LENGTH / 2);
    SO_REQUIRE(&call, plan && (pairs || count == 0), VALUE, "plan or pairs is null");
    for (int64_t number = 0; number < count; ++number) {
        SO_TRY(check_pair(&call, pairs, number));
        state.dims += pairs[number].dims;
    }
    return so_finish(&call, request, plan_steps, &state);
}

scatterops_status scatterops_plan_pairs(const scatterops_context *context,
                                        const scatterops_plan **plan, const scatterops_pair *pairs,
                                        int64_t count) {
    return plan_pairs(context, plan, pairs, count, SO_RUN);
}

scatterops_status scatterops_plan_pairs_workspace(const scatterops_context *context,
                                                  const scatterops_plan **plan,
                                                  const scatterops_pair *pairs, int64_t count,
                                                  int64_t *bytes) {
    return plan_pairs(context, plan, pairs, count, SO_QUERY(bytes));
}
