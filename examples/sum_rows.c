/* Sums rows by id on the GPU, from plain C, and hears of a bad id. See the Makefile beside it. */
#include <stdio.h>
#include <stdlib.h>

#include <cuda_runtime_api.h>

#include "scatterops.h"

enum { ROWS = 4, WIDTH = 2, GROUPS = 3 };

static void fail(const char *message) {
    (void)fprintf(stderr, "%s\n", message);
    exit(EXIT_FAILURE);
}

static void check(scatterops_status status) {
    if (status != SCATTEROPS_OK)
        fail(scatterops_last_error());
}

static void check_cuda(cudaError_t error) {
    if (error != cudaSuccess)
        fail(cudaGetErrorString(error));
}

/* Device memory, with a copy of `values` unless that is null. */
static void *on_device(const void *values, size_t bytes, cudaStream_t stream) {
    void *memory = NULL;
    check_cuda(cudaMalloc(&memory, bytes));
    if (values)
        check_cuda(cudaMemcpyAsync(memory, values, bytes, cudaMemcpyHostToDevice, stream));
    return memory;
}

static scatterops_array rows_at(void *data, int64_t rows) {
    return (scatterops_array){data, SCATTEROPS_FLOAT32, 1, rows, WIDTH, 0, WIDTH, 1};
}

int main(void) {
    const float values[ROWS][WIDTH] = {{1, 10}, {2, 20}, {4, 40}, {8, 80}};
    const int32_t ids[ROWS] = {0, 2, 0, 7}; /* there is no group 7 */
    float sums[GROUPS][WIDTH];

    cudaStream_t stream = NULL;
    scatterops_context context = {.struct_size = sizeof context, .device = 0};
    check(scatterops_fault_create(context.device, &context.fault));
    check_cuda(cudaStreamCreate(&stream));
    context.stream = stream;

    const scatterops_array src = rows_at(on_device(values, sizeof values, stream), ROWS);
    const scatterops_array out = rows_at(on_device(NULL, sizeof sums, stream), GROUPS);
    const scatterops_index index = {sizeof index,     ROWS,
                                    GROUPS,           on_device(ids, sizeof ids, stream),
                                    SCATTEROPS_INT32, .stride = 1};
    const scatterops_scatter_options options = {sizeof options, SCATTEROPS_SUM, SCATTEROPS_FILL,
                                                .deterministic = 1};

    check(scatterops_scatter_workspace(&context, &out, &src, &index, &options,
                                       &context.workspace_bytes));
    context.workspace = on_device(NULL, (size_t)context.workspace_bytes, stream);
    check(scatterops_scatter(&context, &out, &src, &index, &options));
    check_cuda(cudaMemcpyAsync(sums, out.data, sizeof sums, cudaMemcpyDeviceToHost, stream));
    check_cuda(cudaStreamSynchronize(stream));

    for (int group = 0; group < GROUPS; ++group)
        printf("%g %g\n", sums[group][0], sums[group][1]);
    if (scatterops_fault_take(context.fault) != SCATTEROPS_OK)
        printf("skipped: %s\n", scatterops_last_error());

    void *const buffers[] = {src.data, out.data, index.ids, context.workspace};
    for (size_t at = 0; at < sizeof buffers / sizeof *buffers; ++at)
        check_cuda(cudaFree(buffers[at]));
    check_cuda(cudaStreamDestroy(stream));
    check(scatterops_fault_destroy(context.fault));
    return EXIT_SUCCESS;
}
