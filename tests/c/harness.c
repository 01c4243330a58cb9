#include "harness.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "threads.h"

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

enum { GUARD_BYTES = 256, GUARD_VALUE = 0xa5, MAX_BUFFERS = 64 };

scatterops_context context = {.struct_size = sizeof context, .device = SCATTEROPS_CPU};

static struct buffer {
    unsigned char *memory;
    int64_t start, end;
} buffers[MAX_BUFFERS];
static int buffer_count;
static long checks;
static scatterops_status query_status;

void expect(bool holds, const char *text, const char *file, int line) {
    ++checks;
    if (holds)
        return;
    printf("%s:%d: failed: %s\nlast error: %s\n", file, line, text, scatterops_last_error());
    (void)fflush(stdout);
    abort();
}

void begin_tests(void) {
    context.parallel_for = on_two_threads;
    context.threads = 2;
#ifdef WITH_CUDA
    context.device = 0;
    EXPECT(cudaStreamCreate((cudaStream_t *)&context.stream) == cudaSuccess);
    EXPECT(scatterops_fault_create(0, &context.fault) == SCATTEROPS_OK);
#endif
}

void end_tests(void) {
    EXPECT(scatterops_fault_destroy(context.fault) == SCATTEROPS_OK);
    printf("C ABI on device %d: %ld checks passed\n", context.device, checks);
}

void *guarded(int64_t bytes, int shift) {
    EXPECT(buffer_count < MAX_BUFFERS);
    struct buffer *buffer = &buffers[buffer_count++];
    buffer->start = GUARD_BYTES + shift;
    buffer->end = buffer->start + bytes;
    const size_t total = (size_t)buffer->end + GUARD_BYTES;
#ifdef WITH_CUDA
    EXPECT(cudaMallocManaged((void **)&buffer->memory, total, cudaMemAttachGlobal) == cudaSuccess);
#else
    buffer->memory = malloc(total);
    EXPECT(buffer->memory);
#endif
    memset(buffer->memory, GUARD_VALUE, total);
    return buffer->memory + buffer->start;
}

scatterops_array guarded_array(int32_t dtype, int64_t outer, int64_t rows, int64_t inner) {
    const int bytes = dtype == SCATTEROPS_INT64 ? 8 : 4;
    void *data = guarded(outer * rows * inner * bytes, bytes);
    return (scatterops_array){data, dtype, outer, rows, inner, rows * inner, inner, 1};
}

void *guarded_vector(int32_t dtype, int64_t length) {
    return guarded_array(dtype, 1, length, 1).data;
}

void release_buffers(void) {
    while (buffer_count > 0) {
        const struct buffer buffer = buffers[--buffer_count];
        bool intact = true;
        for (int64_t at = 0; at < buffer.start; ++at)
            intact &= buffer.memory[at] == GUARD_VALUE;
        for (int64_t at = 0; at < GUARD_BYTES; ++at)
            intact &= buffer.memory[buffer.end + at] == GUARD_VALUE;
        EXPECT(intact);
#ifdef WITH_CUDA
        EXPECT(cudaFree(buffer.memory) == cudaSuccess);
#else
        free(buffer.memory);
#endif
    }
}

void take_workspace(scatterops_status of_query) {
    query_status = of_query;
    if (of_query != SCATTEROPS_OK)
        context.workspace_bytes = 0;
    context.workspace = guarded(context.workspace_bytes, 1);
}

scatterops_status finish(scatterops_status status) {
    /* A query refuses what the operation does, except for data, which it does not read. */
    EXPECT(query_status == (status == SCATTEROPS_ERROR_INDEX ? SCATTEROPS_OK : status));
#ifdef WITH_CUDA
    EXPECT(cudaStreamSynchronize(context.stream) == cudaSuccess);
#endif
    return status != SCATTEROPS_OK ? status : scatterops_fault_take(context.fault);
}

int64_t draw(int64_t bound) {
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (int64_t)(state >> 33) % bound;
}

int main(void) {
    begin_tests();
    test_results();
    test_refusals();
    test_voxels();
    test_indexing();
    test_histograms();
    test_pairs();
    test_edges();
#ifndef RELEASE_0_1
    test_gradients();
    test_attention();
    test_neighbors();
    test_tables();
#endif
    end_tests();
    return 0;
}
