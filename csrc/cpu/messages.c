/* Messages with a weight or a bias for each feature, computed in float64. One thread takes all the
 * edges of a node, so the bits never depend on threads. */
#include "cpu/doubles.h"
#include "cpu/row_loops.h"

enum { BLOCK = 256 }; /* the columns that are worked on at a time; a multiple of SO_MASK_COLUMNS */

static so_segment block_at(const scatterops_array *x, int64_t head, int64_t first) {
    return (so_segment){head, first, so_min(BLOCK, x->inner - first)};
}

static uint8_t *first_mask_byte(const so_message_job *job, int64_t edge, so_segment segment) {
    const scatterops_array *mask = &job->mask;
    return (uint8_t *)mask->data + segment.head * mask->outer_stride + edge * mask->row_stride +
           segment.first / SO_MASK_COLUMNS * mask->inner_stride;
}

static void write_mask(const so_message_job *job, int64_t edge, so_segment segment,
                       const double *values) {
    uint8_t passes[BLOCK + SO_MASK_COLUMNS];
    for (int64_t at = 0; at < segment.count; ++at)
        passes[at] = !(values[at] <= 0); /* a NaN passes */
    memset(passes + segment.count, 0, SO_MASK_COLUMNS);
    uint8_t *byte = first_mask_byte(job, edge, segment);
    const int64_t stride = job->mask.inner_stride;
    for (int64_t at = 0; at < segment.count; at += SO_MASK_COLUMNS, byte += stride)
        *byte =
            (uint8_t)(passes[at] | passes[at + 1] << 1 | passes[at + 2] << 2 | passes[at + 3] << 3);
}

/* `values` has room for a whole number of bytes' columns. */
static void apply_mask(const so_message_job *job, int64_t edge, so_segment segment,
                       double *values) {
#define KEEP(bits, at) ((bits) >> (at)&1 ? UINT64_MAX : 0)
#define ONE(bits)                                                                                  \
    { KEEP(bits, 0), KEEP(bits, 1), KEEP(bits, 2), KEEP(bits, 3) }
#define FOUR(bits) ONE(bits), ONE((bits) + 1), ONE((bits) + 2), ONE((bits) + 3)
    /* A branch on each bit would be mispredicted half of the time. */
    static const uint64_t keeps[16][SO_MASK_COLUMNS] = {FOUR(0), FOUR(4), FOUR(8), FOUR(12)};
#undef FOUR
#undef ONE
#undef KEEP
    const uint8_t *byte = first_mask_byte(job, edge, segment);
    for (int64_t at = 0; at < segment.count;
         at += SO_MASK_COLUMNS, byte += job->mask.inner_stride) {
        uint64_t words[SO_MASK_COLUMNS];
        memcpy(words, values + at, sizeof words);
        for (int column = 0; column < SO_MASK_COLUMNS; ++column)
            words[column] &= keeps[*byte % SO_COUNT(keeps)][column];
        memcpy(values + at, words, sizeof words);
    }
}

/* A segment of the message of the edge at `place`. */
static void compute_message(const so_message_job *job, int64_t place, so_segment segment,
                            double *restrict values) {
    const int64_t edge = so_edge_at(&job->edges, place);
    const int64_t neighbour = so_neighbour_at(&job->edges, place);
    double operand[BLOCK];
    so_read_segment(values, &job->x, neighbour, segment);
    if (job->weight.data) {
        so_read_segment(operand, &job->weight, edge, segment);
        for (int64_t at = 0; at < segment.count; ++at)
            values[at] *= operand[at];
    }
    if (job->bias.data) {
        so_read_segment(operand, &job->bias, edge, segment);
        for (int64_t at = 0; at < segment.count; ++at)
            values[at] += operand[at];
    }
    if (job->mask.data)
        job->relu ? write_mask(job, edge, segment, values) : apply_mask(job, edge, segment, values);
    if (job->relu)
        for (int64_t at = 0; at < segment.count; ++at)
            values[at] = values[at] <= 0 ? 0 : values[at];
    if (so_has_sizes(job->divisors)) {
        const double reciprocal = 1 / (double)so_mean_divisor(job->divisors, neighbour);
        for (int64_t at = 0; at < segment.count; ++at)
            values[at] *= reciprocal;
    }
}

SO_PREFETCHER prefetch_ahead(const so_message_job *job, int64_t place) {
    place += SO_EDGES_AHEAD;
    if (place >= job->edges.runs.length)
        return;
    const int64_t edge = so_edge_at(&job->edges, place);
    so_prefetch_row(&job->x, so_neighbour_at(&job->edges, place));
    so_prefetch_row(&job->weight, edge);
    so_prefetch_row(&job->bias, edge);
    so_prefetch_row(&job->mask, edge);
}

/* ---- The reduction ---- */

/* Takes the messages that beat `best`. They are first rounded as the accumulator would hold them,
 * so that both back ends see the same ties. */
static void select_winners(const so_message_job *job, int64_t count, const double *values,
                           int64_t edge, double *restrict best, int64_t *restrict winners) {
    const bool rounds = job->x.dtype != SCATTEROPS_FLOAT64;
    const double sign = job->reduce == SCATTEROPS_MAX ? 1 : -1;
    for (int64_t at = 0; at < count; ++at) {
        const double value = rounds ? (float)values[at] : values[at];
        const bool wins = (winners[at] < 0) | SO_LATER_WINS(sign * best[at], >=, sign * value);
        best[at] = wins ? value : best[at];
        winners[at] = wins ? edge : winners[at];
    }
}

static void reduce_segment(const so_message_job *job, so_run run, so_segment segment,
                           double *values) {
    const bool selects = so_is_selecting(job->reduce);
    double results[BLOCK];
    int64_t winners[BLOCK];
    memset(results, 0, (size_t)segment.count * sizeof *results);
    memset(winners, -1, selects ? (size_t)segment.count * sizeof *winners : 0);
    for (int64_t place = run.first; place < run.last; ++place) {
        if (segment.head == 0 && segment.first == 0)
            prefetch_ahead(job, place);
        compute_message(job, place, segment, values);
        if (selects)
            select_winners(job, segment.count, values, so_edge_at(&job->edges, place), results,
                           winners);
        else
            for (int64_t at = 0; at < segment.count; ++at)
                results[at] += values[at];
    }
    for (int64_t at = 0; job->reduce == SCATTEROPS_MEAN && at < segment.count; ++at)
        results[at] /= (double)(run.last - run.first);
    so_write_segment(&job->out, run.group, segment, results);
    for (int64_t at = 0; selects && job->arg.data && at < segment.count; ++at)
        *(int64_t *)so_address(&job->arg, segment.head, run.group, segment.first + at) =
            winners[at];
}

SO_CPU_VECTORISED_TASK reduce_task(int64_t first, int64_t last, void *state) {
    const so_message_job *job = state;
    const so_entries *runs = &job->edges.runs;
    const scatterops_array *x = &job->x;
    double values[BLOCK] = {0};
    for (so_run run = so_before_runs(runs, first, last); so_next_run(runs, &run, last);)
        for (int64_t head = 0; head < x->outer; ++head)
            for (int64_t column = 0; column < x->inner; column += BLOCK)
                reduce_segment(job, run, block_at(x, head, column), values);
    for (int64_t place = first; job->relu && job->mask.data && place < last; ++place)
        if (so_node_at(&job->edges, place) < 0)
            so_cpu_clear_row(&job->mask, so_edge_at(&job->edges, place));
}

scatterops_status so_cpu_reduce_messages(so_call *call, const so_message_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    const so_fill_job zeros = {job->out, job->edges.runs, 0};
    const so_fill_job no_winners = {job->arg, job->edges.runs, UINT64_MAX};
    SO_TRY(so_cpu_fill_empty_groups(call, &zeros));
    if (job->arg.data)
        SO_TRY(so_cpu_fill_empty_groups(call, &no_winners));
    return so_cpu_for_rows(call, job->edges.runs.length, &job->x, reduce_task, job);
}

/* ---- Gradients by edge ---- */

typedef struct edge_gradient_job {
    so_message_job masked; /* whose messages are the masked gradients */
    scatterops_array out;
    scatterops_array x; /* optional: a factor, read at the edge's source */
} edge_gradient_job;

/* A segment of the gradient of the edge at `place`, summed over heads if `out` has only one. */
static void sum_heads(const edge_gradient_job *job, int64_t place, so_segment segment,
                      double *values, double *restrict sums) {
    const int64_t source = so_node_at(&job->masked.edges, place);
    const int64_t end = job->out.outer == 1 ? job->masked.x.outer : segment.head + 1;
    double factors[BLOCK];
    memset(sums, 0, (size_t)segment.count * sizeof *sums);
    for (; source >= 0 && segment.head < end; ++segment.head) {
        compute_message(&job->masked, place, segment, values);
        if (job->x.data)
            so_read_segment(factors, &job->x, source, segment);
        for (int64_t at = 0; at < segment.count; ++at)
            sums[at] += job->x.data ? values[at] * factors[at] : values[at];
    }
}

SO_CPU_VECTORISED_TASK edge_gradient_task(int64_t first, int64_t last, void *state) {
    const edge_gradient_job *job = state;
    const scatterops_array *grad = &job->masked.x;
    const bool sums_columns = job->out.inner != grad->inner;
    double values[BLOCK] = {0};
    double sums[BLOCK];
    for (int64_t place = first; place < last; ++place) {
        const int64_t edge = so_edge_at(&job->masked.edges, place);
        prefetch_ahead(&job->masked, place);
        for (int64_t head = 0; head < job->out.outer; ++head) {
            double total = 0;
            for (int64_t column = 0; column < grad->inner; column += BLOCK) {
                const so_segment segment = block_at(grad, head, column);
                sum_heads(job, place, segment, values, sums);
                if (!sums_columns)
                    so_write_segment(&job->out, edge, segment, sums);
                for (int64_t at = 0; sums_columns && at < segment.count; ++at)
                    total += sums[at];
            }
            if (sums_columns)
                so_write_segment(&job->out, edge, (so_segment){head, 0, 1}, &total);
        }
    }
}

scatterops_status so_cpu_message_gradients(so_call *call, const so_message_gradient_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    if (job->to_x.out.data)
        SO_TRY(so_cpu_reduce_messages(call, &job->to_x));
    edge_gradient_job jobs[] = {{job->to_x, job->grad_weight, job->x},
                                {.masked = job->to_x, .out = job->grad_bias}};
    for (int at = 0; at < SO_COUNT(jobs); ++at) {
        if (!jobs[at].out.data)
            continue;
        jobs[at].masked.weight.data = NULL;
        so_cpu_will_fill(&jobs[at].out);
        SO_TRY(so_cpu_for_rows(call, job->to_x.edges.runs.length, &job->to_x.x, edge_gradient_task,
                               &jobs[at]));
    }
    return SCATTEROPS_OK;
}
