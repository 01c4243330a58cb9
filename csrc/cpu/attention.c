/* Attention, as common/attention.h describes, computed in float64. One thread takes all the edges
 * of a node, so the bits never depend on threads. */
#include <float.h>
#include <math.h>

#include "cpu/doubles.h"
#include "cpu/row_loops.h"

/* One thread's copy of the rows that it works on. Each has all heads, and at least two columns a
 * head. */
typedef struct rows {
    double *value, *key, *query, *vector, *bias, *features;
    double *grad, *grad_weights, *normalizers;
    double *slopes;           /* under GATV2: the score's derivative by each column of the key */
    double *sums, *more_sums; /* over a node's edges */
    double *totals;           /* one such sum for each head */
    double *per_head, *per_column; /* results of one edge */
} rows;

enum { ROW_COUNT = sizeof(rows) / sizeof(double *) };

typedef struct pass {
    const so_attention *attention;
    const so_attention_job *forward; /* one of these two */
    const so_attention_gradient_job *backward;
    const so_adjacency *edges; /* in the order in which the pass visits them */
    int64_t heads, width, key_width;
    int64_t chunks;     /* of the edges: one for each thread */
    int64_t row_length; /* of each of a chunk's `rows` */
    double *memory;     /* for those */
    double *mean_grads; /* [targets, heads] */
} pass;

/* ---- Arithmetic on a head's columns ---- */

static void scale(double *values, double factor, int64_t count) {
    for (int64_t at = 0; at < count; ++at)
        values[at] *= factor;
}

static void clear(double *values, int64_t count) {
    memset(values, 0, (size_t)count * sizeof *values);
}

/* ---- One edge ---- */

static void read_source(const pass *pass, const rows *rows, int64_t source) {
    so_read_row(rows->value, &pass->attention->inputs.value, source);
    so_read_row(rows->key, &pass->attention->inputs.key, source);
}

static void read_target(const pass *pass, const rows *rows, int64_t target) {
    so_read_row(rows->query, &pass->attention->inputs.query, target);
    if (pass->backward) {
        so_read_row(rows->grad, &pass->backward->grad, target);
        so_read_row(rows->normalizers, &pass->attention->normalizers, target);
    }
}

/* Follows the reading of both ends. Afterwards `value` is the edge's message, and `key` is the row
 * that its score multiplies: under GATV2, the argument of the leaky ReLU. */
static void read_edge(const pass *pass, const rows *rows, int64_t edge) {
    const so_attention *attention = pass->attention;
    const int64_t columns = pass->heads * pass->width;
    const bool has_features = attention->inputs.edge_features.data;
    so_read_row(rows->bias, &attention->inputs.bias, edge);
    so_read_row(rows->features, &attention->inputs.edge_features, edge);
    if (pass->backward)
        so_read_row(rows->grad_weights, &pass->backward->grad_weights, edge);
    if (attention->score == SCATTEROPS_GATV2) {
        const double negative_slope = attention->factor;
        for (int64_t at = 0; at < columns; ++at) {
            const double sum = rows->value[at] + rows->query[at] + rows->features[at];
            rows->key[at] = sum;
            rows->slopes[at] = rows->vector[at] * (sum > 0 ? 1 : negative_slope);
        }
    } else if (has_features) {
        so_add_scaled(rows->key, 1, rows->features, columns);
        so_add_scaled(rows->value, 1, rows->features, columns);
    }
}

/* A score, and its derivatives: `slope` times the columns of `key_derivative` or of
 * `query_derivative`, and `bias_derivative`. */
typedef struct score {
    double value, slope, bias_derivative;
    const double *key_derivative, *query_derivative;
} score;

static score score_of(const pass *pass, const rows *rows, int64_t head) {
    static const double one = 1;
    const so_attention *attention = pass->attention;
    const double *key = rows->key + head * pass->key_width;
    const double *query = rows->query + head * pass->key_width;
    score result;
    if (attention->score == SCATTEROPS_GAT) {
        const double sum = *key + *query + rows->bias[head];
        const double slopes[] = {attention->factor, 1}; /* a branch would be mispredicted */
        result = (score){sum * slopes[sum > 0], slopes[sum > 0], slopes[sum > 0], &one, &one};
    } else if (attention->score == SCATTEROPS_GATV2) {
        const double *slopes = rows->slopes + head * pass->width;
        result = (score){so_dot_product(slopes, key, pass->width), 1, 0, slopes, slopes};
    } else {
        result =
            (score){attention->factor * so_dot_product(query, key, pass->width) + rows->bias[head],
                    attention->factor, 1, query, key};
    }
    /* The largest score must be saved exactly, in the accumulator's type. */
    if (attention->normalizers.dtype == SCATTEROPS_FLOAT32)
        result.value = (float)result.value;
    return result;
}

static double dropout_factor(const pass *pass, int64_t edge, int64_t head) {
    const so_dropout *dropout = &pass->attention->dropout;
    if (!dropout->seed)
        return 1;
    return dropout->scale * so_dropout_keeps(dropout, *dropout->seed, edge * pass->heads + head);
}

static double weight_of(const rows *rows, int64_t head, double score) {
    const double *normalizers = rows->normalizers + 2 * head;
    return exp(score - normalizers[0]) * normalizers[1];
}

static double weight_gradient(const pass *pass, const rows *rows, int64_t head, double dropout) {
    const int64_t start = head * pass->width;
    return dropout * so_dot_product(rows->grad + start, rows->value + start, pass->width) +
           rows->grad_weights[head];
}

SO_PREFETCHER prefetch_ahead(const pass *pass, int64_t place) {
    const so_attention *attention = pass->attention;
    place += SO_EDGES_AHEAD;
    if (place >= pass->edges->runs.length)
        return;
    const int64_t neighbour = so_neighbour_at(pass->edges, place);
    const bool is_source = pass->edges == &attention->by_dst;
    so_prefetch_row(is_source ? &attention->inputs.value : &pass->backward->grad, neighbour);
    so_prefetch_row(is_source ? &attention->inputs.key : &attention->inputs.query, neighbour);
    if (!is_source)
        so_prefetch_row(&attention->normalizers, neighbour);
    so_prefetch_row(&attention->inputs.edge_features, so_edge_at(pass->edges, place));
}

/* ---- One node ---- */

/* Turns the scores that are in `weights` into weights, with the target's normalizers. */
static void normalize_weights(const pass *pass, const rows *rows, so_run run) {
    for (int64_t place = run.first; place < run.last; ++place) {
        const int64_t edge = so_edge_at(pass->edges, place);
        so_read_row(rows->per_head, &pass->forward->weights, edge);
        for (int64_t head = 0; head < pass->heads; ++head)
            rows->per_head[head] = weight_of(rows, head, rows->per_head[head]);
        so_write_row(&pass->forward->weights, edge, rows->per_head);
    }
}

static void attend(const pass *pass, const rows *rows, so_run run) {
    const int64_t width = pass->width;
    read_target(pass, rows, run.group);
    for (int64_t head = 0; head < pass->heads; ++head)
        rows->normalizers[2 * head] = -DBL_MAX; /* not -inf, as -inf minus that would be NaN */
    for (int64_t place = run.first; place < run.last; ++place) {
        const int64_t edge = so_edge_at(pass->edges, place);
        prefetch_ahead(pass, place);
        read_source(pass, rows, so_neighbour_at(pass->edges, place));
        read_edge(pass, rows, edge);
        for (int64_t head = 0; head < pass->heads; ++head) {
            const double score = rows->per_head[head] = score_of(pass, rows, head).value;
            double *largest = &rows->normalizers[2 * head];
            if (score > *largest) {
                const double rescale = rows->totals[head] == 0 ? 0 : exp(*largest - score);
                scale(rows->sums + head * width, rescale, width);
                rows->totals[head] *= rescale;
                *largest = score;
            }
            const double power = exp(score - *largest);
            rows->totals[head] += power;
            so_add_scaled(rows->sums + head * width, power * dropout_factor(pass, edge, head),
                          rows->value + head * width, width);
        }
        so_write_row(&pass->forward->weights, edge, rows->per_head);
    }
    for (int64_t head = 0; head < pass->heads; ++head) {
        double *normalizers = rows->normalizers + 2 * head;
        const bool is_masked = rows->totals[head] == 0; /* all scores are -inf */
        normalizers[0] = is_masked ? 0 : normalizers[0];
        normalizers[1] = is_masked ? 0 : 1 / rows->totals[head];
        scale(rows->sums + head * width, normalizers[1], width);
    }
    so_write_row(&pass->forward->out, run.group, rows->sums);
    so_write_row(&pass->attention->normalizers, run.group, rows->normalizers);
    if (pass->forward->weights.data)
        normalize_weights(pass, rows, run);
}

static void differentiate_target(const pass *pass, const rows *rows, so_run run) {
    const int64_t width = pass->key_width;
    read_target(pass, rows, run.group);
    for (int64_t place = run.first; place < run.last; ++place) {
        const int64_t edge = so_edge_at(pass->edges, place);
        prefetch_ahead(pass, place);
        read_source(pass, rows, so_neighbour_at(pass->edges, place));
        read_edge(pass, rows, edge);
        for (int64_t head = 0; head < pass->heads; ++head) {
            const score score = score_of(pass, rows, head);
            const double weight = weight_of(rows, head, score.value);
            const double grad = weight_gradient(pass, rows, head, dropout_factor(pass, edge, head));
            rows->totals[head] += weight * grad;
            so_add_scaled(rows->sums + head * width, weight * score.slope * grad,
                          score.query_derivative, width);
            so_add_scaled(rows->more_sums + head * width, weight * score.slope,
                          score.query_derivative, width);
        }
    }
    for (int64_t head = 0; head < pass->heads; ++head) {
        pass->mean_grads[run.group * pass->heads + head] = rows->totals[head];
        so_add_scaled(rows->sums + head * width, -rows->totals[head],
                      rows->more_sums + head * width, width);
    }
    so_write_row(&pass->backward->grads.query, run.group, rows->sums);
}

/* One head of one edge in the pass by source. `sums` gathers the gradient of the value, and
 * `more_sums` that of the key or, under GATV2, of the vector. */
static void differentiate_edge(const pass *pass, const rows *rows, int64_t edge, int64_t target,
                               int64_t head) {
    const so_attention *attention = pass->attention;
    const int64_t width = pass->width;
    const int64_t start = head * width;
    const score score = score_of(pass, rows, head);
    const double weight = weight_of(rows, head, score.value);
    const double dropout = dropout_factor(pass, edge, head);
    const double to_score = weight * (weight_gradient(pass, rows, head, dropout) -
                                      pass->mean_grads[target * pass->heads + head]);
    const double to_key = to_score * score.slope;
    so_add_scaled(rows->sums + start, weight * dropout, rows->grad + start, width);
    if (attention->score == SCATTEROPS_GATV2) {
        const double negative_slope = attention->factor;
        so_add_scaled(rows->sums + start, to_key, score.key_derivative, width);
        for (int64_t at = start; at < start + width; ++at)
            rows->more_sums[at] +=
                to_score * rows->key[at] * (rows->key[at] > 0 ? 1 : negative_slope);
    } else {
        so_add_scaled(rows->more_sums + head * pass->key_width, to_key, score.key_derivative,
                      pass->key_width);
    }
    rows->per_head[head] = to_score * score.bias_derivative;
    if (pass->backward->grads.edge_features.data) {
        clear(rows->per_column + start, width);
        so_add_scaled(rows->per_column + start, to_key, score.key_derivative, width);
        if (attention->score == SCATTEROPS_DOT)
            so_add_scaled(rows->per_column + start, weight * dropout, rows->grad + start, width);
    }
}

static void differentiate_source(const pass *pass, const rows *rows, so_run run) {
    const scatterops_attention_arrays *grads = &pass->backward->grads;
    for (int64_t place = run.first; place < run.last; ++place) {
        const int64_t edge = so_edge_at(pass->edges, place);
        const int64_t target = so_neighbour_at(pass->edges, place);
        prefetch_ahead(pass, place);
        if (place == run.first || pass->attention->inputs.edge_features.data) /* which change it */
            read_source(pass, rows, run.group);
        read_target(pass, rows, target);
        read_edge(pass, rows, edge);
        for (int64_t head = 0; head < pass->heads; ++head)
            differentiate_edge(pass, rows, edge, target, head);
        so_write_row(&grads->bias, edge, rows->per_head);
        so_write_row(&grads->edge_features, edge, rows->per_column);
    }
    so_write_row(&grads->value, run.group, rows->sums);
    so_write_row(grads->vector.data ? &grads->vector : &grads->key, run.group, rows->more_sums);
}

/* ---- Passes ---- */

/* Absent inputs are never read, and so stay zeros. */
static rows rows_of_chunk(const pass *pass, int64_t chunk) {
    double *starts[ROW_COUNT];
    for (int at = 0; at < ROW_COUNT; ++at)
        starts[at] = pass->memory + (chunk * ROW_COUNT + at) * pass->row_length;
    clear(starts[0], ROW_COUNT * pass->row_length);
    rows result;
    memcpy(&result, starts, sizeof result);
    so_read_row(result.vector, &pass->attention->inputs.vector, 0);
    return result;
}

static void clear_left_out_edge(const pass *pass, int64_t edge) {
    if (pass->forward) {
        so_cpu_clear_row(&pass->forward->weights, edge);
    } else {
        so_cpu_clear_row(&pass->backward->grads.bias, edge);
        so_cpu_clear_row(&pass->backward->grads.edge_features, edge);
    }
}

SO_CPU_VECTORISED_TASK pass_task(int64_t first_chunk, int64_t last_chunk, void *state) {
    const pass *pass = state;
    const so_entries *runs = &pass->edges->runs;
    const bool is_by_target = pass->edges == &pass->attention->by_dst;
    const rows rows = rows_of_chunk(pass, first_chunk);
    const int64_t first = runs->length * first_chunk / pass->chunks;
    const int64_t last = runs->length * last_chunk / pass->chunks;
    for (so_run run = so_before_runs(runs, first, last); so_next_run(runs, &run, last);) {
        clear(rows.sums, pass->row_length);
        clear(rows.more_sums, pass->row_length);
        clear(rows.totals, pass->heads);
        if (pass->forward)
            attend(pass, &rows, run);
        else if (is_by_target)
            differentiate_target(pass, &rows, run);
        else
            differentiate_source(pass, &rows, run);
    }
    for (int64_t place = first; is_by_target && place < last; ++place)
        if (so_node_at(pass->edges, place) < 0)
            clear_left_out_edge(pass, so_edge_at(pass->edges, place));
}

static pass begin_passes(so_call *call, const so_attention *attention) {
    const scatterops_array *value = &attention->inputs.value;
    enum { LINE = SO_CACHE_LINE_BYTES / sizeof(double) };
    pass pass = {.attention = attention,
                 .heads = value->outer,
                 .width = value->inner,
                 .key_width = attention->score == SCATTEROPS_GAT ? 1 : value->inner,
                 .row_length = so_ceil_div(value->outer * so_max(value->inner, 2), LINE) * LINE};
    const int64_t edges_per_task = so_ceil_div(SO_ELEMENTS_PER_TASK, pass.row_length);
    pass.chunks =
        so_max(1, so_min(call->context->threads, attention->by_dst.runs.length / edges_per_task));
    pass.memory = so_take_workspace(call, pass.chunks * ROW_COUNT * pass.row_length *
                                              (int64_t)sizeof(double));
    return pass;
}

/* Runs a pass along `edges`. Its outputs by node get zeros where a node has no edge. */
static scatterops_status run_pass(so_call *call, pass *pass, const so_adjacency *edges,
                                  const scatterops_array *const *outputs, int count) {
    if (call->sizing)
        return SCATTEROPS_OK;
    for (int at = 0; at < count; ++at)
        if (outputs[at]->data)
            SO_TRY(so_cpu_fill_empty_groups(call, &(so_fill_job){*outputs[at], edges->runs, 0}));
    pass->edges = edges;
    return so_cpu_for(call, pass->chunks, 1, pass_task, pass);
}

scatterops_status so_cpu_attention(so_call *call, const so_attention_job *job) {
    pass pass = begin_passes(call, &job->attention);
    pass.forward = job;
    const scatterops_array *outputs[] = {&job->out, &job->attention.normalizers};
    return run_pass(call, &pass, &job->attention.by_dst, outputs, SO_COUNT(outputs));
}

scatterops_status so_cpu_attention_gradients(so_call *call, const so_attention_gradient_job *job) {
    const so_adjacency *by_dst = &job->attention.by_dst;
    pass pass = begin_passes(call, &job->attention);
    pass.backward = job;
    pass.mean_grads =
        so_take_workspace(call, by_dst->runs.size * pass.heads * (int64_t)sizeof(double));
    const scatterops_array *by_target[] = {&job->grads.query};
    const scatterops_array *by_source[] = {&job->grads.value, &job->grads.key, &job->grads.vector};
    if (!call->sizing)
        so_cpu_will_fill(&job->grads.edge_features);
    SO_TRY(run_pass(call, &pass, by_dst, by_target, SO_COUNT(by_target)));
    return run_pass(call, &pass, &job->by_src, by_source, SO_COUNT(by_source));
}
