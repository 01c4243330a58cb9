/* The CPU's steps, and what they share. See common/backend.h for their contracts. */
#ifndef SO_CPU_CPU_H
#define SO_CPU_CPU_H

#include "common/backend.h"
#include "common/types.h"

#define SO_STEP(name, ...) scatterops_status so_cpu_##name(so_call *call, __VA_ARGS__);
SO_STEPS(SO_STEP)
#undef SO_STEP

/* Compiles a function for each instruction set, and lets the loader pick one. There is one version
 * under ThreadSanitizer, as the loader picks before that has started; under AddressSanitizer, which
 * compiles slowly and would run only one; and with clang, which cannot also flatten a function. */
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__) &&      \
    !defined(__clang__)
#define SO_VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define SO_VECTORISED
#endif

/* Starts a task in which everything that it calls is compiled for each instruction set too. */
#define SO_CPU_VECTORISED_TASK SO_VECTORISED static __attribute__((flatten)) void

/* Less work than this is not worth waking a thread for. */
enum { SO_ELEMENTS_PER_TASK = 1 << 15 };

/* Fails at the first id that is out of range, with an error of this `kind`. */
scatterops_status so_cpu_check_ids_as(so_call *call, const so_entries *entries, so_fault_kind kind);

static inline scatterops_status so_cpu_check_ids(so_call *call, const so_entries *entries) {
    return so_cpu_check_ids_as(call, entries, SO_ID_OUT_OF_RANGE);
}

void so_cpu_copy_ids(so_ids to, so_ids from, int64_t length);

/* Runs `task` over `count` items, on the caller's threads if there are more than `grain`. */
scatterops_status so_cpu_for(so_call *call, int64_t count, int64_t grain, scatterops_task task,
                             const void *job);

/* so_cpu_for, where each item is a row of the shape of those in `rows`. */
scatterops_status so_cpu_for_rows(so_call *call, int64_t count, const scatterops_array *rows,
                                  scatterops_task task, const void *job);

/* Defines a task that calls `function(&job, item)`, on a copy of the job that no store can alias.
 */
#define SO_CPU_TASK(name, Job, function)                                                           \
    static __attribute__((flatten)) void name(int64_t first, int64_t last, void *state) {          \
        const Job job = *(const Job *)state;                                                       \
        for (int64_t item = first; item < last; ++item)                                            \
            function(&job, item);                                                                  \
    }

/* Ask for huge pages for memory, or an output, that is about to be written whole. */
void so_cpu_will_write(void *start, int64_t bytes);
void so_cpu_will_fill(const scatterops_array *out);

/* Sets one row to zeros. Does nothing for an absent array. */
void so_cpu_clear_row(const scatterops_array *out, int64_t row);

/* Rows are read in random order, so loops prefetch each one well before they need it. */
enum { SO_CACHE_LINE_BYTES = 64, SO_PREFETCH_BYTES = 1024, SO_CACHE_LINES_AHEAD = 64 };

static inline int64_t so_rows_ahead(int64_t bytes) {
    return SO_CACHE_LINES_AHEAD / so_ceil_div(bytes, SO_CACHE_LINE_BYTES);
}

/* Starts a function that only prefetches. gcc finds no effect in one, and drops each call to it
 * that it has not inlined by then. */
#define SO_PREFETCHER static inline __attribute__((always_inline)) void

SO_PREFETCHER so_prefetch(const char *start, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += SO_CACHE_LINE_BYTES)
        __builtin_prefetch(start + at);
}

static inline char *so_address(const scatterops_array *array, int64_t outer, int64_t row,
                               int64_t inner) {
    const int64_t offset =
        outer * array->outer_stride + row * array->row_stride + inner * array->inner_stride;
    return (char *)array->data + offset * so_element_bytes(array->dtype);
}

#endif
