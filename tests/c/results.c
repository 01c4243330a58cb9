/* Every type, reduction, mode and form of index, against plain loops. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "harness.h"

typedef struct shape {
    int64_t outer, length, size, inner;
    int64_t gap; /* between rows; also shifts the data off alignment */
} shape;

static const shape shapes[] = {
    {1, 0, 3, 8, 0},      {1, 1, 1, 1, 0},     {2, 300, 7, 3, 1},   {1, 40, 3000, 1, 0},
    {1, 17000, 20, 1, 0}, {1, 700, 50, 64, 0}, {1, 150, 2, 264, 1},
};

typedef enum index_form { PLAIN, GROUPED, SORTED, OFFSETS, FORM_COUNT } index_form;

static int64_t bytes_of(int32_t dtype) {
    if (dtype == SCATTEROPS_FLOAT16 || dtype == SCATTEROPS_BFLOAT16)
        return 2;
    return dtype == SCATTEROPS_FLOAT32 || dtype == SCATTEROPS_INT32 ? 4 : 8;
}

typedef struct spot {
    int64_t outer, inner;
} spot;

static void *element(const scatterops_array *array, spot column, int64_t row) {
    const int64_t offset = column.outer * array->outer_stride + row * array->row_stride +
                           column.inner * array->inner_stride;
    return (char *)array->data + offset * bytes_of(array->dtype);
}

/* Half types are decoded by their definition, for finite values. */
static double decode(uint16_t bits, int mantissa_bits, int bias) {
    const int exponent = (bits & 0x7fff) >> mantissa_bits;
    const int mantissa = (bits & ((1 << mantissa_bits) - 1)) + (exponent ? 1 << mantissa_bits : 0);
    return ldexp(bits >> 15 ? -mantissa : mantissa,
                 (exponent ? exponent : 1) - bias - mantissa_bits);
}

static double get(const scatterops_array *array, spot column, int64_t row) {
    const void *at = element(array, column, row);
    switch (array->dtype) {
    case SCATTEROPS_FLOAT32:
        return *(const float *)at;
    case SCATTEROPS_FLOAT64:
        return *(const double *)at;
    case SCATTEROPS_FLOAT16:
        return decode(*(const uint16_t *)at, 10, 15);
    case SCATTEROPS_BFLOAT16:
        return decode(*(const uint16_t *)at, 7, 127);
    case SCATTEROPS_INT32:
        return *(const int32_t *)at;
    default:
        return (double)*(const int64_t *)at;
    }
}

/* An array of random 1 and -1, whose sums and products every type holds. */
static scatterops_array signs(shape of, int64_t rows, int32_t dtype) {
    static const struct {
        float float32;
        double float64;
        uint16_t float16, bfloat16;
        int32_t int32;
        int64_t int64;
    } both[] = {{1, 1, 0x3c00, 0x3f80, 1, 1}, {-1, -1, 0xbc00, 0xbf80, -1, -1}};
    const int64_t bytes = bytes_of(dtype);
    const int64_t stride = of.inner + of.gap;
    const int64_t count = of.outer * rows * stride;
    char *data = guarded(count * bytes, (int)(of.gap * bytes));
    for (int64_t at = 0; at < count; ++at) {
        const int64_t sign = draw(2);
        const void *by_dtype[] = {&both[sign].float32,  &both[sign].float64, &both[sign].float16,
                                  &both[sign].bfloat16, &both[sign].int32,   &both[sign].int64};
        memcpy(data + at * bytes, by_dtype[dtype], (size_t)bytes);
    }
    return (scatterops_array){data, dtype, of.outer, rows, of.inner, rows * stride, stride, 1};
}

/* Draws `ids`, and makes an index of them. */
static scatterops_index make_index(shape of, index_form form, int64_t *ids) {
    for (int64_t at = 0; at < of.length; ++at)
        ids[at] = form < SORTED ? draw(of.size + 1) - 1 : at * (of.size + 1) / of.length;
    for (int64_t at = 0; at < of.length; ++at)
        ids[at] = ids[at] == of.size ? -1 : ids[at];
    const scatterops_index plain = {.struct_size = sizeof plain,
                                    .length = of.length,
                                    .size = of.size,
                                    .ids = ids,
                                    .dtype = SCATTEROPS_INT64,
                                    .stride = 1};
    if (form == PLAIN)
        return plain;

    scatterops_index groups = plain;
    groups.dtype = SCATTEROPS_INT32;
    groups.offsets = guarded((of.size + 1) * 4, 4);
    groups.ids = groups.sorted_ids = form == OFFSETS ? NULL : guarded(of.length * 4, 4);
    if (form == GROUPED) {
        groups.ids = guarded(of.length * 4, 4);
        groups.order = guarded(of.length * 4, 4);
        EXPECT(RUN(group, &groups, &plain) == SCATTEROPS_OK);
    } else if (form == SORTED) {
        EXPECT(RUN(group_sorted, &groups, &plain) == SCATTEROPS_OK);
    } else {
        int64_t *starts = guarded((of.size + 1) * 8, 0);
        for (int64_t group = 0; group <= of.size; ++group)
            starts[group] = (group * of.length + of.size) / (of.size + 1);
        const scatterops_array offsets = {starts, SCATTEROPS_INT64, 1, of.size + 1, 1, 0, 1, 1};
        EXPECT(RUN(group_offsets, &groups, &offsets) == SCATTEROPS_OK);
    }
    return groups;
}

typedef struct tally {
    double value;
    int64_t count, arg;
} tally;

static void take(tally *run, int32_t reduce, double value, int64_t entry) {
    if (run->count++ == 0 || reduce == SCATTEROPS_ASSIGN ||
        (reduce == SCATTEROPS_MIN && value < run->value) ||
        (reduce == SCATTEROPS_MAX && value > run->value))
        *run = (tally){value, run->count, entry};
    else if (reduce == SCATTEROPS_PROD)
        run->value *= value;
    else if (reduce == SCATTEROPS_SUM || reduce == SCATTEROPS_MEAN)
        run->value += value;
}

typedef struct scatter_call {
    scatterops_array out, old, src, arg;
    scatterops_scatter_options options;
    const int64_t *ids;
} scatter_call;

static void check_scattered(const scatter_call *call, spot column, int64_t group) {
    const int32_t reduce = call->options.reduce;
    const double old = get(&call->old, column, group);
    tally run = {reduce == SCATTEROPS_PROD, 0, -1};
    bool named = false;
    for (int64_t entry = 0; entry < call->src.rows; ++entry) {
        if (call->ids[entry] != group)
            continue;
        if (!named && call->options.mode == SCATTEROPS_UPDATE)
            take(&run, reduce, old, -1);
        named = true;
        take(&run, reduce, -get(&call->src, column, entry), entry);
    }
    const double got = get(&call->out, column, group);
    if (!named && call->options.mode != SCATTEROPS_FILL) {
        EXPECT(got == old);
    } else if (named && reduce == SCATTEROPS_MEAN) {
        const double mean = run.value / (double)run.count;
        EXPECT(call->out.dtype >= SCATTEROPS_INT32 ? got == floor(mean)
                                                   : fabs(got - mean) <= fabs(mean) / 128);
    } else {
        EXPECT(got == run.value);
        EXPECT(!call->options.arg || get(&call->arg, column, group) == (double)run.arg);
    }
}

static const scatterops_scalar minus_one = {.real = -1, .integer = -1};

static void test_scatter(shape of, int32_t dtype, int32_t reduce) {
    int64_t *ids = guarded(of.length * 8, 0);
    const scatterops_index index = make_index(of, (index_form)draw(FORM_COUNT), ids);
    scatter_call call = {signs(of, of.size, dtype), signs(of, of.size, dtype),
                         signs(of, of.length, dtype), signs(of, of.size, SCATTEROPS_INT64),
                         .ids = ids};
    memcpy(call.old.data, call.out.data,
           (size_t)(of.outer * call.out.outer_stride * bytes_of(dtype)));
    const bool chooses = reduce == SCATTEROPS_MIN || reduce == SCATTEROPS_MAX;
    call.options = (scatterops_scatter_options){.struct_size = sizeof call.options,
                                                .reduce = reduce,
                                                .alpha = &minus_one,
                                                .arg = chooses ? &call.arg : NULL};
    call.options.mode = (int32_t)draw(3);
    call.options.deterministic = (int32_t)draw(2);
    EXPECT(RUN(scatter, &call.out, &call.src, &index, &call.options) == SCATTEROPS_OK);
    for (spot column = {0, 0}; column.outer < of.outer; ++column.outer)
        for (column.inner = 0; column.inner < of.inner; ++column.inner)
            for (int64_t group = 0; group < of.size; ++group)
                check_scattered(&call, column, group);
    release_buffers();
}

static void test_gather(shape of, int32_t dtype, index_form form) {
    int64_t *ids = guarded(of.length * 8, 0);
    const scatterops_index index = make_index(of, form, ids);
    const scatterops_array src = signs(of, of.size, dtype);
    const scatterops_array arg = signs(of, of.size, SCATTEROPS_INT64); /* entry 1 wins, or none */
    const scatterops_array copied = signs(of, of.length, dtype);
    const scatterops_array scaled = signs(of, of.length, dtype);
    const scatterops_array picked = signs(of, of.length, dtype);
    EXPECT(RUN(gather, &copied, &src, &index, NULL) == SCATTEROPS_OK);
    EXPECT(RUN(gather, &scaled, &src, &index, &minus_one) == SCATTEROPS_OK);
    EXPECT(RUN(gather_winners, &picked, &src, &index, &arg) == SCATTEROPS_OK);
    for (spot column = {0, 0}; column.outer < of.outer; ++column.outer)
        for (column.inner = 0; column.inner < of.inner; ++column.inner)
            for (int64_t entry = 0; entry < of.length; ++entry) {
                const double want = ids[entry] < 0 ? 0 : get(&src, column, ids[entry]);
                const bool won = ids[entry] >= 0 && get(&arg, column, ids[entry]) == (double)entry;
                EXPECT(get(&copied, column, entry) == want);
                EXPECT(get(&scaled, column, entry) == -want);
                EXPECT(get(&picked, column, entry) == (won ? want : 0));
            }
    release_buffers();
}

static void test_rank(shape of, index_form form) {
    int64_t *ids = guarded(of.length * 8, 0);
    const scatterops_index index = make_index(of, form, ids);
    const scatterops_array out =
        signs((shape){.outer = 1, .inner = 1, .gap = of.gap}, of.length, SCATTEROPS_INT64);
    int64_t *seen = memset(guarded(of.size * 8, 0), 0, (size_t)of.size * 8);
    EXPECT(RUN(group_rank, &out, &index) == SCATTEROPS_OK);
    for (int64_t entry = 0; entry < of.length; ++entry)
        EXPECT(get(&out, (spot){0, 0}, entry) ==
               (double)(ids[entry] < 0 ? -1 : seen[ids[entry]]++));
    release_buffers();
}

void test_results(void) {
    for (int at = 0; at < COUNT(shapes); ++at)
        for (index_form form = PLAIN; form < FORM_COUNT; ++form)
            test_rank(shapes[at], form);
    for (int at = 0; at < COUNT(shapes); ++at)
        for (int32_t dtype = SCATTEROPS_FLOAT32; dtype <= SCATTEROPS_INT64; ++dtype) {
            for (index_form form = PLAIN; form < FORM_COUNT; ++form)
                test_gather(shapes[at], dtype, form);
            for (int32_t reduce = SCATTEROPS_SUM; reduce <= SCATTEROPS_ASSIGN; ++reduce)
                for (int round = 0; round < 3; ++round)
                    test_scatter(shapes[at], dtype, reduce);
        }
}
