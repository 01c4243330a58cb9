/* Many pairs, checked by a plain loop over them. */
#include "harness.h"

enum { ELEMENTS = 40000, MAX_PAIRS = 900 };

static int32_t *numbers(void) {
    int32_t *values = guarded_vector(SCATTEROPS_INT32, ELEMENTS);
    for (int at = 0; at < ELEMENTS; ++at)
        values[at] = (int32_t)draw(100);
    return values;
}

static scatterops_pair dense_pair(int32_t *dst, const int32_t *src, int64_t length) {
    return (scatterops_pair){dst, src, SCATTEROPS_INT32, SCATTEROPS_INT32, .length = length};
}

static scatterops_status make_plan(const scatterops_plan **plan, const scatterops_pair *pairs,
                                   int64_t count) {
    const int32_t device = context.device;
    context.device = SCATTEROPS_CPU;
    take_workspace(
        scatterops_plan_pairs_workspace(&context, plan, pairs, count, &context.workspace_bytes));
    const scatterops_status status = scatterops_plan_pairs(&context, plan, pairs, count);
    context.device = device;
    return status;
}

/* Targets follow each other for a copy, and lie anywhere for a sum. */
static void test_run(int count, bool adds, int64_t stride) {
    static scatterops_pair pairs[MAX_PAIRS];
    static int64_t lengths[MAX_PAIRS];
    const int64_t one = 1;
    const int64_t most = ELEMENTS / stride / (count + 1);
    const int32_t *src = numbers();
    int32_t *dst = numbers();
    int32_t *want = memcpy(numbers(), dst, ELEMENTS * sizeof *dst);
    for (int at = 0; at < count; ++at) {
        const int64_t to = adds ? draw(ELEMENTS - most * stride) : at * most * stride;
        const int32_t *from = src + draw(ELEMENTS - most);
        lengths[at] = draw(most);
        pairs[at] = dense_pair(dst + to, from, lengths[at]);
        pairs[at].dims = stride > 1;
        pairs[at].sizes = &lengths[at];
        pairs[at].dst_strides = &stride;
        pairs[at].src_strides = &one;
        for (int64_t element = 0; element < lengths[at]; ++element) {
            int32_t *cell = &want[to + element * stride];
            *cell = adds ? *cell + 3 * from[element] : from[element];
        }
    }
    const scatterops_plan *plan = NULL;
    EXPECT(make_plan(&plan, pairs, count) == SCATTEROPS_OK);
    memset(pairs, 0, sizeof pairs);
    const scatterops_scalar alpha = {.integer = 3};
    EXPECT((adds ? RUN(add_many, plan, &alpha) : RUN(copy_many, plan)) == SCATTEROPS_OK);
    EXPECT(!memcmp(dst, want, ELEMENTS * sizeof *dst));
    release_buffers();
}

static void test_alpha_on_the_device(double given, int64_t wanted) {
    double *value = guarded(sizeof *value, 0);
    int64_t *dst = guarded_vector(SCATTEROPS_INT64, 1);
    int64_t *src = guarded_vector(SCATTEROPS_INT64, 1);
    *value = given;
    *dst = 0;
    *src = 1;
    const scatterops_pair pair = {dst, src, SCATTEROPS_INT64, SCATTEROPS_INT64, .length = 1};
    const scatterops_plan *plan = NULL;
    EXPECT(make_plan(&plan, &pair, 1) == SCATTEROPS_OK);
    const scatterops_scalar alpha = {.data = value};
    EXPECT(RUN(add_many, plan, &alpha) == SCATTEROPS_OK);
    EXPECT(*dst == wanted);
    release_buffers();
}

#define REFUSED(spoil, status, text)                                                               \
    {                                                                                              \
        int32_t *memory = numbers();                                                               \
        scatterops_pair pairs[] = {dense_pair(memory, memory + 10, 5),                             \
                                   dense_pair(memory + 20, memory + 10, 5)};                       \
        const scatterops_plan *plan = NULL;                                                        \
        (void)(spoil);                                                                             \
        EXPECT_ERROR(make_plan(&plan, pairs, COUNT(pairs)), status, text);                         \
        release_buffers();                                                                         \
    }

void test_pairs(void) {
    const int counts[] = {0, 1, 7, MAX_PAIRS};
    for (int at = 0; at < COUNT(counts); ++at)
        for (int options = 0; options < 4; ++options)
            test_run(counts[at], options & 1, options & 2 ? 3 : 1);
    test_alpha_on_the_device(-3, -3);
    test_alpha_on_the_device(0x1p63, INT64_MAX);
    test_alpha_on_the_device(-1e300, INT64_MIN);
    REFUSED(pairs[1].length = -1, VALUE, "pair 1 needs sizes")
    REFUSED(pairs[1].dims = 2, VALUE, "pair 1 needs at most 64 dimensions")
    REFUSED(pairs[1].src = NULL, VALUE, "pair 1 is at")
    REFUSED(pairs[1].dst = (char *)memory + 81, VALUE, "aligned to 4 bytes")
    REFUSED(pairs[1].src_dtype = SCATTEROPS_FLOAT32, TYPE, "pair 1 has a target of int32")
    REFUSED(pairs[1].src = memory + 4, VALUE,
            "target of pair 0 shares memory with the source of pair 1")
    EXPECT_ERROR(RUN(copy_many, NULL), VALUE, "plan is null");
    release_buffers();
}
