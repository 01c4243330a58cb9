/* Reduces runs. One thread takes a whole run, in order, so the bits never depend on threads. */
#include "common/reducers.h"
#include "cpu/cpu.h"
#include "cpu/strip.h"

enum { MIN_BLOCK = 64 };

static const scatterops_scalar one = {.real = 1, .integer = 1};

static so_columns sources_of(const so_reduce_job *job, int64_t outer, int64_t inner) {
    const scatterops_array *weights = &job->links.weights;
    so_columns src = so_columns_of(&job->src, outer, inner, &job->alpha);
    src.neighbours = job->links.neighbours;
    src.rows = job->src.rows;
    if (weights->data) {
        src.weights = so_address(weights, 0, 0, inner / so_head_width(&job->links, &job->src));
        src.weight_stride = weights->row_stride * so_element_bytes(weights->dtype);
    }
    return src;
}

static void load_place(const so_reduce_job *job, so_strip *strip, so_columns src, int64_t place) {
    scatterops_scalar weight = {0};
    if (src.weights) {
        weight.data = src.weights + so_row_at(&job->runs, place) * src.weight_stride;
        src.alpha = &weight;
    }
    so_loops[job->src.dtype].load(strip, &src, so_source_at(&src, &job->runs, place));
}

/* A long run is folded in blocks of about the square root of its length, and then their totals
 * are. One running float32 sum would stop growing at 2^24. */
static void fold_in_blocks(const so_reduce_job *job, so_strip *total, const so_columns *src,
                           int64_t first, int64_t last) {
    const so_strip_loops *loops = &so_loops[job->src.dtype];
    int64_t block = MIN_BLOCK;
    while (block * block < last - first)
        block *= 2;
    if (so_chooses(job->reduce))
        block = last - first;
    loops->fold[job->reduce](total, src, &job->runs, first, so_min(first + block, last));
    for (first += block; first < last; first += block) {
        so_strip part;
        part.width = total->width;
        load_place(job, &part, *src, first);
        loops->fold[job->reduce](&part, src, &job->runs, first + 1, so_min(first + block, last));
        const so_columns as_row = {&part.values, 0, 1, .alpha = &one};
        const so_entries single = {.length = 1};
        so_loops[so_accumulator(job->src.dtype)].fold[job->reduce](total, &as_row, &single, 0, 1);
    }
}

SO_VECTORISED static void reduce_strip(const so_reduce_job *job, so_run span, int64_t outer,
                                       int64_t inner, int width) {
    const so_columns src = sources_of(job, outer, inner);
    const so_columns out = so_columns_of(&job->out, outer, inner, &one);
    const so_strip_loops *out_loops = &so_loops[job->out.dtype];
    so_strip strip;
    strip.width = width;

    const int64_t first_row = job->with_old ? -1 : so_row_at(&job->runs, span.first);
    if (job->with_old)
        out_loops->load(&strip, &out, span.group);
    else
        load_place(job, &strip, src, span.first);
    if (so_chooses(job->reduce))
        for (int at = 0; at < strip.width; ++at)
            strip.args[at] = (int32_t)first_row;
    fold_in_blocks(job, &strip, &src, span.first + !job->with_old, span.last);

    if (job->mean)
        out_loops->divide(&strip, span.last - span.first + job->with_old);
    out_loops->store(&out, span.group, &strip);
    if (job->arg.data && so_chooses(job->reduce)) {
        int64_t *args = (int64_t *)so_address(&job->arg, outer, span.group, inner);
        const int64_t stride = job->arg.inner_stride;
        for (int at = 0; at < strip.width; ++at)
            args[at * stride] = strip.args[at];
    }
}

/* A strip stays within one head. */
static void reduce_task(int64_t first, int64_t last, void *state) {
    const so_reduce_job *job = state;
    const int64_t head = so_head_width(&job->links, &job->src);
    for (so_run span = so_before_runs(&job->runs, first, last);
         so_next_run(&job->runs, &span, last);)
        for (int64_t outer = 0; outer < job->src.outer; ++outer)
            for (int64_t inner = 0, end = head; inner < job->src.inner; inner = end, end += head)
                for (; inner < end; inner += SO_STRIP_WIDTH)
                    reduce_strip(job, span, outer, inner, (int)so_min(SO_STRIP_WIDTH, end - inner));
}

scatterops_status so_cpu_reduce(so_call *call, const so_reduce_job *given) {
    so_reduce_job job = *given;
    SO_TRY(so_need_ids(call, &job.runs));
    if (call->sizing)
        return SCATTEROPS_OK;
    return so_cpu_for_rows(call, job.runs.length, &job.src, reduce_task, &job);
}
