/* Bad arguments get a status and a message, and change nothing. */
#include <string.h>

#include "harness.h"

/* A good call, for a test to spoil: the sum of 1, 2, 4 by 0, 1, 0. */
typedef struct call {
    scatterops_array out, src;
    scatterops_index index;
    scatterops_scatter_options options;
} call;

static void *guarded_copy(const void *values, size_t bytes) {
    return memcpy(guarded((int64_t)bytes, 0), values, bytes);
}

static call good_call(void) {
    const float out[] = {7, 7};
    const float src[] = {1, 2, 4};
    const int32_t ids[] = {0, 1, 0};
    return (call){{guarded_copy(out, sizeof out), SCATTEROPS_FLOAT32, 1, 2, 1, 0, 1, 1},
                  {guarded_copy(src, sizeof src), SCATTEROPS_FLOAT32, 1, 3, 1, 0, 1, 1},
                  {.struct_size = sizeof(scatterops_index),
                   .length = 3,
                   .size = 2,
                   .ids = guarded_copy(ids, sizeof ids),
                   .dtype = SCATTEROPS_INT32,
                   .stride = 1},
                  {.struct_size = sizeof(scatterops_scatter_options)}};
}

static bool says(const char *text) {
    return strstr(scatterops_last_error(), text) != NULL;
}

static void expect_refusal(const call *bad, const float *out, scatterops_status status,
                           const char *text) {
    expect(RUN(scatter, &bad->out, &bad->src, &bad->index, &bad->options) == status && says(text),
           text, __FILE__, __LINE__);
    EXPECT(out[0] == 7 && out[1] == 7);
    release_buffers();
}

#define REFUSED(spoil, status, text)                                                               \
    {                                                                                              \
        call bad = good_call();                                                                    \
        const float *out = bad.out.data;                                                           \
        (void)(spoil);                                                                             \
        expect_refusal(&bad, out, SCATTEROPS_ERROR_##status, text);                                \
    }

static void test_arguments(void) {
    REFUSED(bad.src.data = NULL, VALUE, "scatter: src is at")
    REFUSED(bad.src.data = (char *)bad.src.data + 1, VALUE, "aligned to 4 bytes")
    REFUSED(bad.src.dtype = 99, TYPE, "src has dtype 99")
    REFUSED(bad.src.dtype = SCATTEROPS_INT32, TYPE, "out is float32")
    REFUSED(bad.src.dtype = bad.out.dtype = SCATTEROPS_BYTES4, TYPE, "src is opaque")
    REFUSED(bad.src.rows = 2, VALUE, "src has 2 rows")
    REFUSED(bad.src.row_stride = -1, VALUE, "not negative")
    REFUSED(bad.src.row_stride = INT64_MAX, VALUE, "fit memory")
    REFUSED(bad.out.rows = 1, VALUE, "out is 1 x 1 x 1")
    REFUSED(bad.out.row_stride = 0, VALUE, "out has elements that share memory")
    REFUSED(bad.out.data = bad.src.data, VALUE, "out shares memory with src")
    REFUSED(bad.out.data = bad.index.ids, VALUE, "index shares memory with out")
    REFUSED(bad.index.struct_size = 8, VALUE, "index has struct_size 8")
    REFUSED(bad.options.struct_size += 64, VALUE, "options has struct_size")
    REFUSED(bad.index.length = INT64_C(1) << 31, VALUE, "index has 2147483648 entries")
    REFUSED(bad.index.size = -1, VALUE, "index has size -1")
    REFUSED(bad.index.dtype = SCATTEROPS_FLOAT32, TYPE, "index is float32")
    REFUSED(bad.index.order = bad.index.ids, VALUE, "index has null offsets")
    REFUSED(bad.options.reduce = 6, VALUE, "reduce is 6")
    REFUSED(bad.options.mode = -1, VALUE, "mode is -1")
    REFUSED(bad.options.arg = &bad.src, VALUE, "arg is set")
}

static void test_null_pointers(void) {
    const call good = good_call();
    EXPECT(scatterops_gather(NULL, &good.src, &good.out, &good.index, NULL) &&
           says("context is null"));
    EXPECT(RUN(gather, NULL, &good.out, &good.index, NULL) && says("gather: out is null"));
    EXPECT(RUN(gather, &good.src, &good.out, NULL, NULL) && says("index is null"));
    EXPECT(RUN(scatter, &good.out, &good.src, &good.index, NULL) && says("options is null"));
    EXPECT(RUN(group_rank, &good.src, &good.index) && says("group_rank: out is float32"));
    EXPECT(RUN(group_rank, NULL, &good.index) && says("group_rank: out is null"));
    EXPECT(RUN(group, NULL, &good.index) && says("groups is null"));
    EXPECT(scatterops_gather_workspace(&context, &good.src, &good.out, &good.index, NULL, NULL) &&
           says("bytes is null"));
    release_buffers();
}

static void test_workspace_and_bad_id(void) {
    call good = good_call();
    good.options.deterministic = 1; /* which needs workspace */
    const float *out = good.out.data;
    EXPECT(RUN(scatter, &good.out, &good.src, &good.index, &good.options) == SCATTEROPS_OK);
    EXPECT(out[0] == 5 && out[1] == 2);
    --context.workspace_bytes;
    EXPECT(scatterops_scatter(&context, &good.out, &good.src, &good.index, &good.options) ==
           SCATTEROPS_ERROR_WORKSPACE);
    EXPECT(scatterops_last_workspace() == context.workspace_bytes + 1);

    ((int32_t *)good.index.ids)[2] = 5;
    context.label = "mine";
    EXPECT(RUN(scatter, &good.out, &good.src, &good.index, &good.options) ==
           SCATTEROPS_ERROR_INDEX);
    context.label = NULL;
    EXPECT(says("mine: index holds 5 at position 2, out of range for size 2"));
    EXPECT(out[0] == (context.device == SCATTEROPS_CPU ? 5 : 1));
    EXPECT(!scatterops_fault_pending(context.fault));
    release_buffers();
}

#ifndef RELEASE_0_1
static void *allocate(int32_t device, int64_t bytes, void *calls_left) {
    EXPECT(device == context.device);
    return (*(int *)calls_left)-- > 0 ? guarded(bytes, 1) : NULL;
}

static void test_allocator(void) {
    call good = good_call();
    good.options.deterministic = 1; /* which needs workspace */
    const float *out = good.out.data;
    int calls_left = 0;
    scatterops_context own = context;
    own.workspace = NULL;
    own.allocate = allocate;
    own.allocator = &calls_left;
    EXPECT_ERROR(scatterops_scatter(&own, &good.out, &good.src, &good.index, &good.options),
                 WORKSPACE, "but needs");
    EXPECT(out[0] == 7 && out[1] == 7);
    calls_left = 1;
    take_workspace(SCATTEROPS_OK);
    EXPECT(finish(scatterops_scatter(&own, &good.out, &good.src, &good.index, &good.options)) ==
           SCATTEROPS_OK);
    EXPECT(out[0] == 5 && out[1] == 2 && calls_left == 0);
    release_buffers();
}
#endif

static void test_missing_device(void) {
    const call good = good_call();
    scatterops_context elsewhere = context;
    elsewhere.device = 9999;
    EXPECT(scatterops_gather(&elsewhere, &good.src, &good.out, &good.index, NULL) ==
           SCATTEROPS_ERROR_CUDA);
    EXPECT(says(strcmp(scatterops_build_info(), "CPU only") == 0 ? "nvcc" : "CUDA failed"));
    release_buffers();
}

void test_refusals(void) {
    EXPECT(scatterops_abi_version() == SCATTEROPS_ABI_VERSION);
    test_missing_device();
    test_arguments();
    test_null_pointers();
    test_workspace_and_bad_id();
#ifndef RELEASE_0_1
    test_allocator();
#endif
}
