/* Runs a plan: fills a table with as many pairs as one kernel launch can take, and repeats. */
#include <inttypes.h>

#include "api/plan.h"

static const so_planned *planned_at(const scatterops_plan *plan, int64_t place) {
    return &plan->pairs[so_get(plan->order, place)];
}

/* How many pairs from `first` on fit in one table and belong to the same wave. */
static int32_t count_fitting(const scatterops_plan *plan, int64_t first) {
    int32_t count = 0;
    for (int slots = 0; first + count < plan->count; ++count) {
        const so_planned *planned = planned_at(plan, first + count);
        slots += 1 + planned->pair.dims;
        if (slots > SO_TABLE_SLOTS || planned->wave != planned_at(plan, first)->wave)
            break;
    }
    return count;
}

static void assign_blocks(so_pair_work *work, so_slot *overlap_group, int count) {
    int64_t low = INT64_MAX;
    int64_t high = 0;
    for (int at = 0; at < count; ++at) {
        const so_pair *pair = &overlap_group[at].pair;
        low = so_min(low, (intptr_t)pair->dst / SO_CHUNK_BYTES);
        high = so_max(high, so_ceil_div((intptr_t)pair->dst + pair->length * pair->dst_bytes,
                                        SO_CHUNK_BYTES));
    }
    for (int at = 0; at < count; ++at) {
        so_pair *pair = &overlap_group[at].pair;
        pair->first_block = (uint32_t)(work->blocks + (intptr_t)pair->dst / SO_CHUNK_BYTES - low);
        pair->end_block = (uint32_t)(work->blocks + high - low);
    }
    work->blocks += (uint32_t)(high - low);
}

static void fill_table(so_pair_table *table, const scatterops_plan *plan, int64_t first) {
    so_pair_work *work = &table->work;
    work->pairs = work->slots = count_fitting(plan, first);
    work->blocks = 0;
    for (int at = 0, overlap_group = 0; at < work->pairs; ++at) {
        const so_planned *planned = planned_at(plan, first + at);
        table->slots[at].pair = planned->pair;
        table->slots[at].pair.first_dim = (uint16_t)work->slots;
        for (int dim = 0; dim < planned->pair.dims; ++dim)
            table->slots[work->slots++].dim = planned->dims[dim];
        if (at + 1 == work->pairs ||
            planned_at(plan, first + at + 1)->overlap_group != planned->overlap_group) {
            assign_blocks(work, &table->slots[overlap_group], at + 1 - overlap_group);
            overlap_group = at + 1;
        }
    }
}

typedef struct pair_job {
    const scatterops_plan *plan;
    so_pair_work work;
} pair_job;

static scatterops_status pair_steps(so_call *call, const void *state) {
    const pair_job *job = state;
    so_pair_table table;
    table.work = job->work;
    for (int64_t first = 0; !call->sizing && first < job->plan->count; first += table.work.pairs) {
        fill_table(&table, job->plan, first);
        SO_TRY(call->backend->copy_or_add_pairs(call, &table));
    }
    return SCATTEROPS_OK;
}

static scatterops_status transfer(const scatterops_context *context, const scatterops_plan *plan,
                                  bool adds, const scatterops_scalar *alpha, so_request request) {
    so_call call;
    SO_TRY(so_begin(&call, context, adds ? "add_many" : "copy_many"));
    SO_REQUIRE(&call, plan, VALUE, "plan is null");
    SO_REQUIRE(&call, adds || plan->sharing[0] < 0, VALUE,
               "the targets of pairs %" PRId64 " and %" PRId64
               " share memory, but a copy needs its own for each",
               plan->sharing[0], plan->sharing[1]);
    SO_REQUIRE(&call, !adds || plan->opaque < 0, TYPE,
               "pair %" PRId64 " can only be copied, as a sum needs a number type", plan->opaque);
    const scatterops_scalar one = {.real = 1, .integer = 1};
    const pair_job job = {plan, {.adds = adds, .alpha = alpha ? *alpha : one}};
    return so_finish(&call, request, pair_steps, &job);
}

scatterops_status scatterops_copy_many(const scatterops_context *context,
                                       const scatterops_plan *plan) {
    return transfer(context, plan, false, NULL, SO_RUN);
}

scatterops_status scatterops_copy_many_workspace(const scatterops_context *context,
                                                 const scatterops_plan *plan, int64_t *bytes) {
    return transfer(context, plan, false, NULL, SO_QUERY(bytes));
}

scatterops_status scatterops_add_many(const scatterops_context *context,
                                      const scatterops_plan *plan, const scatterops_scalar *alpha) {
    return transfer(context, plan, true, alpha, SO_RUN);
}

scatterops_status scatterops_add_many_workspace(const scatterops_context *context,
                                                const scatterops_plan *plan,
                                                const scatterops_scalar *alpha, int64_t *bytes) {
    return transfer(context, plan, true, alpha, SO_QUERY(bytes));
}
