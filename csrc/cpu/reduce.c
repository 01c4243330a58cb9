/* Reduces runs. One thread takes a whole run, in order, so the bits never depend on threads. */
#include "common/reducers.h"
#include "cpu/cpu.h"
#include "cpu/row_loops.h"

enum { MIN_BLOCK = 64 };

static so_columns sources_of(const so_reduce_job *job, int64_t outer, int64_t inner) {
    const scatterops_array *weights = &job->spmm.weights;
    so_columns src = so_columns_of(&job->src, outer, inner, &job->alpha);
    src.neighbours = job->spmm.neighbours;
    src.rows = job->src.rows;
    src.divisors = job->spmm.divisors;
    if (weights->data) {
        src.weights = so_address(weights, 0, 0, inner / so_head_width(&job->spmm, &job->src));
        src.weight_stride = weights->row_stride * so_element_bytes(weights->dtype);
    }
    return src;
}

/* Starts the accumulators from the row at `place`. A whole so_columns is not copied here, as a wide
 * load of fields that were just stored stalls the processor. */
static void load_place(const so_reduce_job *job, so_accumulators *accumulators,
                       const so_columns *src, int64_t place) {
    scatterops_scalar weight = {0};
    const scatterops_scalar *alpha = src->alpha;
    if (src->weights) {
        weight.data = src->weights + so_row_at(&job->runs, place) * src->weight_stride;
        alpha = &weight;
    }
    const int64_t row = so_source_at(src, &job->runs, place);
    if (so_has_sizes(src->divisors)) {
        const double factor = job->src.dtype == SCATTEROPS_FLOAT64 ? SO_SCALAR(double, *alpha)
                                                                   : SO_SCALAR(float, *alpha);
        weight = (scatterops_scalar){.real = factor / (double)so_mean_divisor(src->divisors, row)};
        alpha = &weight;
    }
    const so_columns scaled = {src->data, src->row_stride, src->inner_stride, .alpha = alpha};
    so_loops[job->src.dtype].load(accumulators, &scaled, row);
}

/* A long run is reduced in blocks of about the square root of its length, and then their totals
 * are. One running float32 sum of ones would stop growing at 2^24. */
static void reduce_in_blocks(const so_reduce_job *job, so_accumulators *total,
                             const so_columns *src, int64_t first, int64_t last) {
    const so_row_loops *loops = &so_loops[job->src.dtype];
    int64_t block = MIN_BLOCK;
    while (block * block < last - first)
        block *= 2;
    if (so_is_selecting(job->reduce))
        block = last - first;
    loops->reduce[job->reduce](total, src, &job->runs, first, so_min(first + block, last));
    for (first += block; first < last; first += block) {
        so_accumulators part;
        part.width = total->width;
        load_place(job, &part, src, first);
        loops->reduce[job->reduce](&part, src, &job->runs, first + 1, so_min(first + block, last));
        const so_columns as_row = {&part.values, 0, 1, .alpha = &so_one};
        const so_entries single = {.length = 1};
        so_loops[so_accumulator(job->src.dtype)].reduce[job->reduce](total, &as_row, &single, 0, 1);
    }
}

SO_VECTORISED static void reduce_columns(const so_reduce_job *job, so_run span, int64_t outer,
                                         int64_t inner, int width) {
    const so_columns src = sources_of(job, outer, inner);
    const so_columns out = so_columns_of(&job->out, outer, inner, &so_one);
    const so_row_loops *out_loops = &so_loops[job->out.dtype];
    so_accumulators accumulators;
    accumulators.width = width;

    const int64_t first_row = job->with_old ? -1 : so_row_at(&job->runs, span.first);
    if (job->with_old)
        out_loops->load(&accumulators, &out, span.group);
    else
        load_place(job, &accumulators, &src, span.first);
    if (so_is_selecting(job->reduce))
        for (int at = 0; at < accumulators.width; ++at)
            accumulators.args[at] = (int32_t)first_row;
    reduce_in_blocks(job, &accumulators, &src, span.first + !job->with_old, span.last);

    if (job->mean)
        out_loops->divide(&accumulators, span.last - span.first + job->with_old);
    out_loops->store(&out, span.group, &accumulators);
    if (job->arg.data && so_is_selecting(job->reduce)) {
        int64_t *args = (int64_t *)so_address(&job->arg, outer, span.group, inner);
        const int64_t stride = job->arg.inner_stride;
        for (int at = 0; at < accumulators.width; ++at)
            args[at * stride] = accumulators.args[at];
    }
}

/* Columns are taken within one head at a time, as each head has its own weight. */
static void reduce_task(int64_t first, int64_t last, void *state) {
    const so_reduce_job *job = state;
    const int64_t head = so_head_width(&job->spmm, &job->src);
    for (so_run span = so_before_runs(&job->runs, first, last);
         so_next_run(&job->runs, &span, last);)
        for (int64_t outer = 0; outer < job->src.outer; ++outer)
            for (int64_t inner = 0, end = head; inner < job->src.inner; inner = end, end += head)
                for (; inner < end; inner += SO_MAX_ACCUMULATORS)
                    reduce_columns(job, span, outer, inner,
                                   (int)so_min(SO_MAX_ACCUMULATORS, end - inner));
}

scatterops_status so_cpu_reduce_runs(so_call *call, const so_reduce_job *given) {
    so_reduce_job job = *given;
    SO_TRY(so_ensure_ids(call, &job.runs));
    if (call->sizing)
        return SCATTEROPS_OK;
    return so_cpu_for_rows(call, job.runs.length, &job.src, reduce_task, &job);
}
