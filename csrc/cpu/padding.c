/* Pads each group's rows to one capacity, or takes their mean. */
#include "cpu/cpu.h"

enum { CHUNK_BYTES = 16, SHORT_ROW_BYTES = 128, ROWS_AHEAD = 32 };

static void copy_row(const scatterops_array *src, char *to, int64_t row, int64_t bytes) {
    const char *from = (const char *)src->data + row * src->row_stride * bytes;
    const int64_t last = src->inner * bytes - CHUNK_BYTES;
    if (src->inner_stride != 1) {
        for (int64_t at = 0; at < src->inner; ++at)
            memcpy(to + at * bytes, from + at * src->inner_stride * bytes, (size_t)bytes);
        /* calling memcpy would take longer than the copy */
    } else if (so_within(last, SHORT_ROW_BYTES)) {
        for (int64_t at = 0; at < last + CHUNK_BYTES; at += CHUNK_BYTES)
            memcpy(to + so_min(at, last), from + so_min(at, last), CHUNK_BYTES);
    } else {
        memcpy(to, from, (size_t)(src->inner * bytes));
    }
}

/* Prefetches the start and end of the row at a later place, which is likely to be kept too. */
SO_PREFETCHER prefetch_ahead(const so_pad_job *job, so_span span, int64_t slot, int64_t bytes) {
    if (span.start + slot + ROWS_AHEAD >= job->lists.length)
        return;
    const char *row = (const char *)job->src.data +
                      so_listed_entry(job, span, slot + ROWS_AHEAD) * job->src.row_stride * bytes;
    __builtin_prefetch(row);
    __builtin_prefetch(row + (job->src.inner - 1) * job->src.inner_stride * bytes);
}

/* Zeros are written beforehand, for many groups at once. */
static bool pads_with_zeros(const so_pad_job *job) {
    return !job->mean && job->out.data && !job->pattern[0] && !job->pattern[1];
}

static void write_padding(const so_pad_job *job, char *to, size_t bytes) {
    if (pads_with_zeros(job))
        return;
    for (; bytes >= sizeof job->pattern; bytes -= sizeof job->pattern, to += sizeof job->pattern)
        memcpy(to, job->pattern, sizeof job->pattern);
    memcpy(to, job->pattern, bytes);
}

static void pad_group(const so_pad_job *job, int64_t group, so_span span) {
    const int64_t bytes = so_element_bytes(job->src.dtype);
    const int64_t row_bytes = job->src.inner * bytes;
    char *to = (char *)job->out.data + group * job->capacity * row_bytes;
    for (int64_t slot = 0; slot < span.count; ++slot, to += row_bytes) {
        prefetch_ahead(job, span, slot, bytes);
        copy_row(&job->src, to, so_listed_entry(job, span, slot), bytes);
    }
    write_padding(job, to, (size_t)((job->capacity - span.count) * row_bytes));
}

/* Sums in float64, as a group may be long. */
#define NUMBER(NAME, name, T, A, widen, narrow)                                                    \
    static void average_##name(const so_pad_job *job, int64_t group, so_span span) {               \
        const scatterops_array *src = &job->src;                                                   \
        for (int64_t slot = 0; slot < span.count; ++slot)                                          \
            prefetch_ahead(job, span, slot, sizeof(T));                                            \
        for (int64_t column = 0; column < src->inner; ++column) {                                  \
            double sum = 0;                                                                        \
            for (int64_t slot = 0; slot < span.count; ++slot)                                      \
                sum += (double)widen(                                                              \
                    ((const T *)src->data)[so_listed_entry(job, span, slot) * src->row_stride +    \
                                           column * src->inner_stride]);                           \
            ((T *)job->out.data)[group * src->inner + column] =                                    \
                (T)narrow((A)(sum / (double)so_max(span.count, 1)));                               \
        }                                                                                          \
    }
SO_NUMBERS(NUMBER)
#undef NUMBER

static inline void finish_group(const so_pad_job *job, int64_t group) {
#define NUMBER(NAME, name, ...) [SCATTEROPS_##NAME] = average_##name,
    static void (*const averages[])(const so_pad_job *, int64_t, so_span) = {SO_NUMBERS(NUMBER)};
#undef NUMBER
    so_write_count_and_coords(job, group);
    if (job->mean)
        averages[job->src.dtype](job, group, so_span_of(job, group));
    else if (job->out.data)
        pad_group(job, group, so_span_of(job, group));
}

typedef struct round_robin {
    so_pad_job job;
    int64_t tasks, groups; /* `groups` is the number in one batch */
} round_robin;

/* Tasks take batches of groups in turn. Voxels that appear early have the most points, so
 * consecutive ranges would be unbalanced. */
static inline void pad_batches(const round_robin *split, int64_t task) {
    const int64_t size = split->job.lists.size;
    const int64_t bytes = split->job.capacity * so_row_bytes(&split->job.out);
    for (int64_t first = task * split->groups; first < size;
         first += split->tasks * split->groups) {
        const int64_t last = so_min(first + split->groups, size);
        if (pads_with_zeros(&split->job))
            memset((char *)split->job.out.data + first * bytes, 0,
                   (size_t)((last - first) * bytes));
        for (int64_t group = first; group < last; ++group)
            finish_group(&split->job, group);
    }
}

SO_CPU_TASK(pad_task, round_robin, pad_batches)

scatterops_status so_cpu_pad(so_call *call, const so_pad_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    so_cpu_will_fill(&job->out);
    const int64_t elements = so_max(1, job->out.rows * job->out.inner);
    const int64_t groups = so_ceil_div(SO_ELEMENTS_PER_TASK, elements);
    const int64_t tasks = so_min(call->context->threads, job->lists.size / groups);
    const round_robin split = {*job, so_max(tasks, 1), groups};
    return so_cpu_for(call, split.tasks, 1, pad_task, &split);
}

SO_CPU_TASK(place_task, so_ranks_to_rows_job, so_rank_to_row)

scatterops_status so_cpu_ranks_to_rows(so_call *call, const so_ranks_to_rows_job *job) {
    if (call->sizing)
        return SCATTEROPS_OK;
    return so_cpu_for(call, job->entries.length, SO_ELEMENTS_PER_TASK, place_task, job);
}
