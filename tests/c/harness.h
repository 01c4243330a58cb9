/* Guarded buffers, and calls with exactly the workspace that they ask for. Built with WITH_CUDA,
 * the tests run on device 0, in managed memory. Built with RELEASE_0_1 or its like, they use only
 * what that release's header declares. */
#ifndef HARNESS_H
#define HARNESS_H

#include <stdbool.h>
#include <string.h>

#include "scatterops.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

#define EXPECT(condition) expect(condition, #condition, __FILE__, __LINE__)
void expect(bool holds, const char *text, const char *file, int line);

extern scatterops_context context;

void begin_tests(void);
void end_tests(void);

/* Memory of arbitrary contents between guard bytes, `shift` bytes past an aligned address. */
void *guarded(int64_t bytes, int shift);

/* Likewise, dense elements of int64 or of any type of 4 bytes. */
scatterops_array guarded_array(int32_t dtype, int64_t outer, int64_t rows, int64_t inner);
void *guarded_vector(int32_t dtype, int64_t length);

/* Checks the guards of every buffer, and frees them all. */
void release_buffers(void);

/* Runs an operation to its end, and gives its status or its fault. */
#define RUN(name, ...)                                                                             \
    (take_workspace(                                                                               \
         scatterops_##name##_workspace(&context, __VA_ARGS__, &context.workspace_bytes)),          \
     finish(scatterops_##name(&context, __VA_ARGS__)))
void take_workspace(scatterops_status of_query);
scatterops_status finish(scatterops_status status);

/* Expects a status of SCATTEROPS_ERROR_`kind`, with `text` in its message. */
#define EXPECT_ERROR(status, kind, text)                                                           \
    EXPECT((status) == SCATTEROPS_ERROR_##kind && strstr(scatterops_last_error(), text))

/* A seeded number from 0 to bound - 1. */
int64_t draw(int64_t bound);

void test_results(void);
void test_refusals(void);
void test_voxels(void);
void test_indexing(void);
void test_histograms(void);
void test_pairs(void);
void test_edges(void);
void test_gradients(void);
void test_attention(void);
void test_neighbors(void);
void test_tables(void);

#endif
