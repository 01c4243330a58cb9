/* Arguments made from a fuzzer's bytes. Most fit the call, and some do not; but an array always has
 * just the memory that it claims, so a sanitizer sees any step outside. */
#ifndef INPUTS_H
#define INPUTS_H

#include <stdbool.h>

#include "scatterops.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

extern scatterops_context context;

/* Set where an argument is too large to allocate. Then only queries are called. */
extern bool imaginary;

/* Set where groups hold arbitrary numbers. Results may then be anything, within their memory. */
extern bool damaged;

void begin_input(const uint8_t *bytes, size_t count);
void end_input(void);

/* From 0 to bound - 1, for a bound of up to 256. An input that has run out gives 0. */
int pick(int bound);
int64_t pick_count(void);
double pick_real(void);
int32_t pick_dtype(void);
int32_t pick_integers(void);

/* Mostly the value itself, and now and then a wrong one. */
int64_t mostly(int64_t value);

/* Random numbers, of which integers are mostly from 0 to bound - 1. */
scatterops_array *any_array(int32_t dtype, int64_t outer, int64_t rows, int64_t inner,
                            int64_t bound);
void *vector(int32_t dtype, int64_t length, int64_t bound);

/* Sorts the first column of an array of int32 or int64, mostly. */
void put_in_order(const scatterops_array *array);

/* Zeros, which last as long as the input does. */
void *scratch(size_t bytes);

/* Calls the query, and then the operation twice: on one thread, and on two with other
 * contents in its workspace, which then comes from the allocator. Both must end alike, and a
 * refusal must change nothing. */
#define RUN(name, ...)                                                                             \
    do {                                                                                           \
        begin_runs(                                                                                \
            scatterops_##name##_workspace(&context, __VA_ARGS__, &context.workspace_bytes));       \
        while (next_run())                                                                         \
            end_run(scatterops_##name(&context, __VA_ARGS__));                                     \
    } while (0)
void begin_runs(scatterops_status of_query);
bool next_run(void);
void end_run(scatterops_status status);

/* Whether the last operation ran, and succeeded. */
extern bool succeeded;

#endif
