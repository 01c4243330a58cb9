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
    /* Each operand's range of addresses, until fold_ranges shortens it. Operands whose ranges are
     * apart share no memory. An empty one starts at -1. */
    int64_t *starts, *ends;
    /* During a sweep by address: the targets, and the sources, that have started and not ended. */
    int32_t *open[2];
} planner;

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
 * apart, and every two would have to be compared. But each repeats with the period of a row. This
 * folds the ranges at places `first` to `end` onto their first period, where columns lie side by
 * side. It returns false, and does nothing, if all are dense or a run crosses the end of a period.
 */
static bool fold_cluster(const planner *state, so_ids operands, int64_t first, int64_t end) {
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
        state->starts[operand] = origin + (state->starts[operand] - origin) % period;
        state->ends[operand] = state->starts[operand] + repetition_of(state, operand).run_bytes;
        state->pairs[operand / 2].is_folded |= operand % 2 == 0;
    }
    return true;
}

/* Folds each cluster of operands whose ranges overlap, and returns whether any has changed. */
static bool fold_ranges(const planner *state, so_ids operands) {
    bool changed = false;
    const int64_t count = 2 * state->plan->count;
    for (int64_t first = 0, end = 0; first < count; first = end) {
        int64_t reach = state->ends[so_get(operands, first)];
        for (end = first + 1; end < count && state->starts[so_get(operands, end)] < reach; ++end)
            reach = so_max(reach, state->ends[so_get(operands, end)]);
        if (end - first > 1)
            changed |= fold_cluster(state, operands, first, end);
    }
    return changed;
}

/* Refuses a source that overlaps a target. A sweep by address tests each source only against the
 * targets whose range it starts in, and each target against such sources. */
static scatterops_status check_sources(so_call *call, const planner *state, so_ids operands) {
    int64_t counts[2] = {0, 0};
    for (int64_t place = 0; place < 2 * state->plan->count; ++place) {
        const int64_t operand = so_get(operands, place);
        const int64_t kind = operand % 2;
        int32_t *others = state->open[!kind];
        int64_t kept = 0;
        for (int64_t at = 0; at < counts[!kind]; ++at) {
            const int32_t other = others[at];
            if (state->ends[other] <= state->starts[operand])
                continue;
            others[kept++] = other;
            SO_REQUIRE(call, !share(state, operand, other), VALUE,
                       "the target of " PAIR " shares memory with the source of " PAIR
                       ", but needs its own",
                       (kind ? other : operand) / 2, (kind ? operand : other) / 2);
        }
        counts[!kind] = kept;
        state->open[kind][counts[kind]++] = (int32_t)operand;
    }
    return SCATTEROPS_OK;
}

static void note_sharing(scatterops_plan *plan, int64_t a, int64_t b) {
    if (plan->sharing[0] < 0) {
        plan->sharing[0] = so_min(a, b);
        plan->sharing[1] = so_max(a, b);
    }
}

/* Finds clusters of targets whose address ranges overlap, and stores the number of each cluster's
 * first pair in `overlap_group`. Sets `has_gaps` at that number if a target in the cluster is
 * strided, or folded. */
static void find_clusters(const planner *state, so_ids operands, int32_t *has_gaps) {
    int64_t first_pair = -1;
    int64_t end = 0;
    for (int64_t place = 0; place < 2 * state->plan->count; ++place) {
        const int64_t operand = so_get(operands, place);
        if (operand % 2)
            continue;
        so_planned *planned = &state->pairs[operand / 2];
        if (state->starts[operand] >= end) {
            first_pair = operand / 2;
            has_gaps[first_pair] = false;
        }
        end = so_max(end, state->ends[operand]);
        planned->overlap_group = first_pair;
        has_gaps[first_pair] |=
            planned->is_folded || state->ends[operand] - state->starts[operand] !=
                                      planned->pair.length * planned->pair.dst_bytes;
    }
}

/* A cluster of dense targets stays one overlap group. Otherwise each pair becomes its own group, in
 * a later wave than the earlier pairs that it overlaps. `members` are in the caller's order. */
static void order_cluster(const planner *state, const int32_t *members, int64_t count,
                          bool has_gaps) {
    const int64_t first_pair = state->pairs[members[0]].overlap_group;
    for (int64_t at = 0; at < count; ++at) {
        so_planned *planned = &state->pairs[members[at]];
        if (!has_gaps) {
            if (members[at] != first_pair &&
                state->starts[2 * (int64_t)members[at]] < state->ends[2 * first_pair])
                note_sharing(state->plan, first_pair, members[at]);
            continue;
        }
        planned->overlap_group = members[at];
        for (int64_t before = at - 1; before >= 0; --before) {
            const int64_t wave = state->pairs[members[before]].wave;
            if (wave >= planned->wave &&
                share(state, 2 * (int64_t)members[at], 2 * (int64_t)members[before])) {
                planned->wave = wave + 1;
                note_sharing(state->plan, members[before], members[at]);
            }
        }
    }
}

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

static void order_clusters(const planner *state, const int32_t *pairs, const int32_t *has_gaps) {
    for (int64_t first = 0, end = 0; first < state->plan->count; first = end) {
        const int64_t first_pair = state->pairs[pairs[first]].overlap_group;
        while (end < state->plan->count && state->pairs[pairs[end]].overlap_group == first_pair)
            ++end;
        order_cluster(state, pairs + first, end - first, has_gaps[first_pair]);
    }
}

static scatterops_status plan_steps(so_call *call, const void *job) {
    planner state = *(const planner *)job;
    state.plan = so_take_workspace(call, sizeof *state.plan);
    state.pairs = so_take_workspace(call, state.count * (int64_t)sizeof *state.pairs);
    state.starts = so_take_ids(call, 2 * state.count, true).data;
    state.ends = so_take_ids(call, 2 * state.count, true).data;
    for (int kind = 0; kind < 2; ++kind)
        state.open[kind] = so_take_ids(call, state.count, false).data;
    int32_t *has_gaps = so_take_ids(call, state.count, false).data;
    so_dim *dims = so_take_workspace(call, state.dims * (int64_t)sizeof *dims);
    so_ids order;
    if (!call->sizing) {
        *state.plan = (scatterops_plan){.pairs = state.pairs, .opaque = -1, .sharing = {-1, -1}};
        take_pairs(&state, dims);
    }
    SO_TRY(order_by(call, state.starts, 2 * state.count, INT64_MAX, &order));
    if (call->sizing || fold_ranges(&state, order))
        SO_TRY(order_by(call, state.starts, 2 * state.count, INT64_MAX, &order));
    if (!call->sizing) {
        SO_TRY(check_sources(call, &state, order));
        find_clusters(&state, order, has_gaps);
    }
    SO_TRY(order_pairs(call, &state, &order));
    if (!call->sizing)
        order_clusters(&state, order.data, has_gaps);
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
