/* An optimizer's step on the rows of a table that have a gradient. */
#include <inttypes.h>

#include "api/groups.h"

static scatterops_status check_state(so_arguments *arguments,
                                     const scatterops_optimizer_options *options,
                                     so_optimizer_job *job) {
    const scatterops_array *table = &job->table;
    scatterops_array wanted = so_shaped(so_accumulator(table->dtype), 1, table->rows, table->inner);
    if (SO_HAS_MEANS(job->optimizer))
        SO_TRY(
            so_check_exactly(arguments, "means", SO_WRITE, &options->means, wanted, &job->means));
    if (job->optimizer == SCATTEROPS_SGD)
        return SCATTEROPS_OK;
    if (job->optimizer == SCATTEROPS_ROWWISE_ADAGRAD)
        wanted.inner = 1;
    return so_check_exactly(arguments, "squares", SO_WRITE, &options->squares, wanted,
                            &job->squares);
}

static scatterops_status check_constants(so_call *call, const scatterops_optimizer_options *options,
                                         so_step_constants *constants) {
    const double grad_factor = options->grad_factor == 0 ? 1 : options->grad_factor;
    *constants = (so_step_constants){grad_factor, options->lr, options->eps, 1 - options->beta1,
                                     1 - options->beta2};
    if (options->optimizer == SCATTEROPS_SGD)
        return SCATTEROPS_OK;
    SO_REQUIRE(call, options->step >= 1, VALUE, "step is %" PRId64 ", but needs to be 1 or more",
               options->step);
    const double step = (double)options->step;
    if (options->optimizer != SCATTEROPS_SPARSE_ADAM) {
        constants->rate /= 1 + (step - 1) * options->lr_decay;
        return SCATTEROPS_OK;
    }
    SO_REQUIRE(call,
               options->beta1 >= 0 && options->beta1 < 1 && options->beta2 >= 0 &&
                   options->beta2 < 1,
               VALUE, "the betas are %g and %g, but need to be at least 0 and under 1",
               options->beta1, options->beta2);
    constants->rate *= sqrt(1 - pow(options->beta2, step)) / (1 - pow(options->beta1, step));
    return SCATTEROPS_OK;
}

static scatterops_status check_rows(so_arguments *arguments, const scatterops_index *rows,
                                    so_optimizer_job *job) {
    so_call *call = arguments->call;
    const int64_t size = job->table.rows;
    if (!rows) {
        job->rows = (so_entries){.length = size, .size = size};
        return SCATTEROPS_OK;
    }
    SO_TRY(so_check_index(arguments, "rows", SO_READ, &rows));
    SO_REQUIRE(call, !rows->offsets && rows->size == size, VALUE,
               "rows needs to be a plain index whose size is the table's, %" PRId64, size);
    job->rows = so_entries_of(rows);
    return SCATTEROPS_OK;
}

static scatterops_status step_rows(so_call *call, const void *state) {
    const so_optimizer_job *job = state;
    return job->grad.data ? call->backend->optimizer_step(call, job) : SCATTEROPS_OK;
}

static scatterops_status optimizer_step(const scatterops_context *context,
                                        const scatterops_array *table, const scatterops_array *grad,
                                        const scatterops_index *rows,
                                        const scatterops_optimizer_options *options,
                                        so_request request) {
    so_call call;
    so_arguments arguments;
    SO_TRY(so_begin_checks(&arguments, &call, context, "optimizer_step"));
    SO_ACCEPT_STRUCT(&call, "options", options);
    SO_REQUIRE(&call, so_within(options->optimizer, SCATTEROPS_SPARSE_ADAM + 1), VALUE,
               "optimizer is %d, but needs to be a scatterops_optimizer", options->optimizer);
    so_optimizer_job job = {.optimizer = options->optimizer, .seed = options->seed};
    SO_TRY(so_check_array(&arguments, "table", SO_WRITE, table, &job.table));
    SO_REQUIRE(&call, so_is_float(table->dtype), TYPE, "table is %s, but needs a float type",
               so_dtype_name(table->dtype));
    SO_TRY(so_check_shape(&call, "table", table, 1, table->rows, table->inner));
    SO_TRY(check_rows(&arguments, rows, &job));
    SO_TRY(so_check_array(&arguments, "grad", SO_READ, grad, &job.grad));
    SO_REQUIRE(&call, so_output_accepts(grad->dtype, table->dtype), TYPE,
               "grad is %s, but needs the dtype of table, %s", so_dtype_name(grad->dtype),
               so_dtype_name(table->dtype));
    SO_TRY(so_check_shape(&call, "grad", grad, 1, job.rows.length, table->inner));
    SO_TRY(check_state(&arguments, options, &job));
    SO_TRY(check_constants(&call, options, &job.constants));
    if (job.seed)
        SO_TRY(
            so_check_vector(&arguments, "seed", SO_READ, (void *)job.seed, SCATTEROPS_INT64, 1, 1));
    return so_finish(&call, request, step_rows, &job);
}

scatterops_status scatterops_optimizer_step(const scatterops_context *context,
                                            const scatterops_array *table,
                                            const scatterops_array *grad,
                                            const scatterops_index *rows,
                                            const scatterops_optimizer_options *options) {
    return optimizer_step(context, table, grad, rows, options, SO_RUN);
}

scatterops_status scatterops_optimizer_step_workspace(
    const scatterops_context *context, const scatterops_array *table, const scatterops_array *grad,
    const scatterops_index *rows, const scatterops_optimizer_options *options, int64_t *bytes) {
    return optimizer_step(context, table, grad, rows, options, SO_QUERY(bytes));
}
