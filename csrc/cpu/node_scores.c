/* GAT's scores by node, from its two vectors, computed in float64. See so_node_score_job. */
#include "cpu/doubles.h"

/* The rows that a chunk of nodes works on. Each has all heads, and at least one column a head. */
enum { VALUE, GRAD, SCORES, SUMS, ROW_COUNT = SUMS + SO_ENDS };

typedef struct pass {
    const so_node_score_job *job;
    int64_t heads, width, row_length;
    int64_t chunk_nodes, chunks;
    double *vectors; /* a row for each end */
    double *rows;    /* ROW_COUNT for each chunk */
} pass;

static double *row_of(const pass *pass, int64_t chunk, int row) {
    return pass->rows + (chunk * ROW_COUNT + row) * pass->row_length;
}

static int64_t first_node_of(const pass *pass, int64_t chunk) {
    return so_min(chunk * pass->chunk_nodes, pass->job->value.rows);
}

SO_CPU_VECTORISED_TASK score_task(int64_t first_chunk, int64_t last_chunk, void *state) {
    const pass *pass = state;
    const int64_t width = pass->width;
    double *value = row_of(pass, first_chunk, VALUE);
    double *scores = row_of(pass, first_chunk, SCORES);
    const int64_t last = first_node_of(pass, last_chunk);
    for (int64_t node = first_node_of(pass, first_chunk); node < last; ++node) {
        so_read_row(value, &pass->job->value, node);
        for (int end = 0; end < SO_ENDS; ++end) {
            const double *vector = pass->vectors + end * pass->row_length;
            for (int64_t head = 0; head < pass->heads; ++head)
                scores[head] = so_dot_product(value + head * width, vector + head * width, width);
            so_write_row(&pass->job->scores[end], node, scores);
        }
    }
}

static void differentiate_node(const pass *pass, int64_t chunk, int64_t node) {
    const so_node_score_job *job = pass->job;
    const int64_t width = pass->width;
    double *value = row_of(pass, chunk, VALUE);
    double *grad = row_of(pass, chunk, GRAD);
    double *to_scores = row_of(pass, chunk, SCORES);
    so_read_row(value, &job->value, node);
    so_read_row(grad, &job->grad_value, node);
    for (int end = 0; end < SO_ENDS; ++end) {
        const double *vector = pass->vectors + end * pass->row_length;
        double *sums = row_of(pass, chunk, SUMS + end);
        so_read_row(to_scores, &job->scores[end], node);
        for (int64_t head = 0; head < pass->heads; ++head) {
            so_add_scaled(grad + head * width, to_scores[head], vector + head * width, width);
            so_add_scaled(sums + head * width, to_scores[head], value + head * width, width);
        }
    }
    so_write_row(&job->grad_value, node, grad);
}

SO_CPU_VECTORISED_TASK gradient_task(int64_t first_chunk, int64_t last_chunk, void *state) {
    const pass *pass = state;
    for (int64_t chunk = first_chunk; chunk < last_chunk; ++chunk) {
        memset(row_of(pass, chunk, 0), 0, (size_t)(ROW_COUNT * pass->row_length) * sizeof(double));
        const int64_t last = first_node_of(pass, chunk + 1);
        for (int64_t node = first_node_of(pass, chunk); node < last; ++node)
            differentiate_node(pass, chunk, node);
    }
}

static scatterops_status run_pass(so_call *call, const so_node_score_job *job, scatterops_task task,
                                  pass *pass) {
    const scatterops_array *value = &job->value;
    *pass = (struct pass){.job = job,
                          .heads = value->outer,
                          .width = value->inner,
                          .row_length = value->outer * so_max(value->inner, 1),
                          .chunk_nodes = so_score_chunk_nodes(value->rows)};
    const int64_t row_bytes = pass->row_length * (int64_t)sizeof(double);
    pass->chunks = so_ceil_div(value->rows, pass->chunk_nodes);
    pass->vectors = so_take_workspace(call, SO_ENDS * row_bytes);
    pass->rows = so_take_workspace(call, pass->chunks * ROW_COUNT * row_bytes);
    if (call->sizing)
        return SCATTEROPS_OK;
    for (int end = 0; end < SO_ENDS; ++end)
        so_read_row(pass->vectors + end * pass->row_length, &job->vectors[end], 0);
    const int64_t grain = so_ceil_div(SO_ELEMENTS_PER_TASK, pass->chunk_nodes * pass->row_length);
    return so_cpu_for(call, pass->chunks, grain, task, pass);
}

scatterops_status so_cpu_score_nodes(so_call *call, const so_node_score_job *job) {
    pass pass;
    return run_pass(call, job, score_task, &pass);
}

scatterops_status so_cpu_node_score_gradients(so_call *call, const so_node_score_job *job) {
    pass pass;
    SO_TRY(run_pass(call, job, gradient_task, &pass));
    for (int end = 0; !call->sizing && end < SO_ENDS; ++end) {
        double *total = row_of(&pass, 0, SUMS + end);
        for (int64_t chunk = 1; chunk < pass.chunks; ++chunk)
            so_add_scaled(total, 1, row_of(&pass, chunk, SUMS + end), pass.row_length);
        so_write_row(&job->grad_vectors[end], 0, total);
    }
    return SCATTEROPS_OK;
}
