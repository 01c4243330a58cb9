#include "inputs.h"

#include <assert.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "../c/threads.h"
#include "common/types.h"

enum { MAX_BLOCKS = 512, MAX_BYTES = 1 << 20, MAX_WORKSPACE = 64 << 20 };

scatterops_context context;
bool imaginary, damaged, succeeded;

static const uint8_t *input, *input_end;
static uint64_t noise;

/* Those with a `before` hold the elements of arguments. */
static struct block {
    char *memory, *before, *after;
    size_t bytes;
} blocks[MAX_BLOCKS];
static int block_count;

void begin_input(const uint8_t *bytes, size_t count) {
    input = bytes;
    input_end = bytes + count;
    context = (scatterops_context){.struct_size = sizeof context,
                                   .device = SCATTEROPS_CPU,
                                   .parallel_for = on_two_threads,
                                   .threads = 3};
    imaginary = damaged = false;
    noise = (uint64_t)pick(256);
}

void end_input(void) {
    while (block_count > 0) {
        const struct block block = blocks[--block_count];
        free(block.memory);
        free(block.before);
        free(block.after);
    }
}

void *scratch(size_t bytes) {
    assert(block_count < MAX_BLOCKS);
    blocks[block_count] = (struct block){calloc(bytes ? bytes : 1, 1), .bytes = bytes};
    return blocks[block_count++].memory;
}

/* ---- Numbers ---- */

int pick(int bound) {
    return input < input_end ? *input++ % bound : 0;
}

static int64_t extreme(void) {
    const uint64_t power = UINT64_C(1) << pick(64);
    return (int64_t)((pick(4) == 3 ? -power : power) + (uint64_t)pick(3) - 1);
}

int64_t pick_count(void) {
    const int kind = pick(32);
    if (kind == 31)
        return extreme();
    return kind < 20 ? pick(10) : kind < 29 ? pick(256) : pick(256) * 277 + pick(256);
}

double pick_real(void) {
    static const double rare[] = {NAN,     INFINITY, -INFINITY, DBL_MAX, -DBL_MAX, DBL_TRUE_MIN,
                                  FLT_MAX, -FLT_MAX, FLT_MIN,   1e-44,   -0.0,     1e-7};
    const int choice = pick(256);
    return choice >= 256 - COUNT(rare) ? rare[255 - choice] : (choice % 64 - 16) / 4.0;
}

int32_t pick_dtype(void) {
    static const int32_t dtypes[] = {0, 1, 2, 3, 4, 5, 16, 17, 18, 32, 33, 34, 35, 36};
    return (int32_t)mostly(dtypes[pick(COUNT(dtypes))]);
}

int32_t pick_integers(void) {
    return (int32_t)mostly(pick(2) ? SCATTEROPS_INT32 : SCATTEROPS_INT64);
}

int64_t mostly(int64_t value) {
    const int choice = pick(256);
    return choice == 255 ? extreme() : choice == 254 ? pick(40) - 1 : value;
}

static uint64_t draw(void) {
    noise = noise * 6364136223846793005U + 1442695040888963407U;
    return noise >> 33;
}

/* ---- Memory ---- */

static void put(char *to, int32_t dtype, int64_t integer, double real) {
#define NUMBER(NAME, name, T, A, widen, narrow)                                                    \
    if (dtype == SCATTEROPS_##NAME) {                                                              \
        const T element = SO_DTYPE_##A == SCATTEROPS_INT64 ? (T)integer : (T)narrow((A)real);      \
        memcpy(to, &element, sizeof element);                                                      \
        return;                                                                                    \
    }
    SO_SAMPLES(NUMBER)
#undef NUMBER
    memset(to, (int)integer, (size_t)so_element_bytes(dtype));
}

static void *filled(int32_t dtype, int64_t length, int64_t bound) {
    const int bytes = so_element_bytes(dtype);
    char *memory = scratch((size_t)(length * bytes));
    struct block *block = &blocks[block_count - 1];
    block->before = malloc(block->bytes + 1);
    block->after = malloc(block->bytes + 1);
    const int spread = pick(4); /* uniform, with -1, in runs, or skewed */
    for (int64_t at = 0, id = 0; at < length; ++at) {
        if (spread != 2 || draw() % 8 == 0)
            id = bound > 0 ? (int64_t)(draw() % (uint64_t)bound >> (spread == 3 ? draw() % 8 : 0))
                           : -1;
        put(memory + at * bytes, dtype, spread == 1 && draw() % 4 == 0 ? -1 : id,
            (double)(draw() % 128) / 8 - 4);
    }
    for (int odd = length ? pick(8) - 4 : 0; odd > 0; --odd)
        put(memory + pick(256) * (length - 1) / 255 * bytes, dtype, extreme(), pick_real());
    return memory;
}

void *vector(int32_t dtype, int64_t length, int64_t bound) {
    const int bytes = so_element_bytes(dtype);
    const int fault = pick(256);
    if (fault == 255)
        return NULL;
    if (!bytes || length < 0 || length > MAX_BYTES / bytes) {
        imaginary |= length > 0;
        /* NOLINTNEXTLINE(performance-no-int-to-ptr): apart from all others, and never read */
        return (void *)(uintptr_t)(draw() % 4096 << 50 | UINT64_C(1) << 49);
    }
    const struct block *other = &blocks[fault == 254 ? pick(block_count + 1) : block_count];
    if (other != &blocks[block_count] && other->before && other->bytes >= (size_t)(length * bytes))
        return other->memory;
    return fault == 253 ? (char *)filled(dtype, length + 1, bound) + 1
                        : filled(dtype, length, bound);
}

scatterops_array *any_array(int32_t dtype, int64_t outer, int64_t rows, int64_t inner,
                            int64_t bound) {
    const int64_t sizes[] = {mostly(outer), mostly(rows), mostly(inner)};
    const int layout = pick(16);
    int64_t strides[3];
    int64_t step = layout == 15 ? 2 : 1;
    double span = 1;
    for (int turn = 0; turn < 3; ++turn) {
        const int dim = layout == 14 ? turn : 2 - turn;
        strides[dim] = layout == 13 ? pick_count() : step;
        step = (int64_t)((uint64_t)step * (uint64_t)sizes[dim] + (layout == 12 ? 3 : 0));
        span += ((double)sizes[dim] - 1) * (double)strides[dim];
    }
    const bool empty = !sizes[0] || !sizes[1] || !sizes[2];
    /* A stride of 0, or an empty array, has no memory to bound the time. */
    imaginary |= fmax((double)sizes[0], 1) * fmax((double)sizes[1], 1) * fmax((double)sizes[2], 1) >
                 MAX_BYTES;
    dtype = (int32_t)mostly(dtype);
    scatterops_array *array = scratch(sizeof *array);
    *array = (scatterops_array){
        vector(dtype, empty ? 0 : (int64_t)fmax(fmin(span, INT32_MAX), -1), bound),
        dtype,
        sizes[0],
        sizes[1],
        sizes[2],
        strides[0],
        strides[1],
        strides[2]};
    return array;
}

void put_in_order(const scatterops_array *array) {
    const bool integers = array->dtype == SCATTEROPS_INT32 || array->dtype == SCATTEROPS_INT64;
    if (imaginary || !integers || !array->data || array->outer != 1 || array->inner != 1 ||
        array->row_stride < 1 || (uintptr_t)array->data % 8 || pick(16) == 15)
        return;
    const so_ids ids = so_first_column(array);
    for (int64_t gap = array->rows / 2; gap > 0; gap /= 2)
        for (int64_t at = gap; at < array->rows; ++at) {
            const int64_t id = so_get(ids, at);
            int64_t to = at;
            for (; to >= gap && (uint64_t)so_get(ids, to - gap) > (uint64_t)id; to -= gap)
                so_set(ids, to, so_get(ids, to - gap));
            so_set(ids, to, id);
        }
}

/* ---- Runs ---- */

static int runs;
static scatterops_status query_status, first_status;
static void *workspace;

static void *allocate(int32_t device, int64_t bytes, void *allocator) {
    assert(device == SCATTEROPS_CPU && bytes <= context.workspace_bytes && !allocator);
    return workspace;
}

void begin_runs(scatterops_status of_query) {
    query_status = of_query;
    runs = 0;
    succeeded = false;
    if (of_query != SCATTEROPS_OK)
        context.workspace_bytes = 0;
    assert(context.workspace_bytes >= 0);
    imaginary |= context.workspace_bytes > MAX_WORKSPACE;
    workspace = imaginary ? NULL : (char *)scratch((size_t)context.workspace_bytes + 1) + 1;
}

bool next_run(void) {
    if (imaginary || runs == 2)
        return false;
    for (struct block *block = blocks; block < blocks + block_count; ++block)
        if (block->before)
            memcpy(runs ? block->memory : block->before, runs ? block->before : block->memory,
                   block->bytes);
    memset(workspace, runs ? 0xa5 : 0, (size_t)context.workspace_bytes);
    context.parallel_for = runs && !damaged ? on_two_threads : NULL;
    context.threads = runs ? 3 : 1;
    context.workspace = runs ? NULL : workspace;
    context.allocate = runs ? allocate : NULL;
    return true;
}

void end_run(scatterops_status status) {
    /* A query reads neither ids nor a periodic cell, and has no workspace in which to compare the
     * memory of pairs. */
    const char *message = scatterops_last_error();
    const bool is_about_data = status == SCATTEROPS_ERROR_INDEX || strstr(message, "plan_pairs") ||
                               strstr(message, "cell of cloud") ||
                               strstr(message, "cells from the origin");
    assert(status == query_status || (query_status == SCATTEROPS_OK && is_about_data));
    assert(runs == 0 || status == first_status);
    succeeded = status == SCATTEROPS_OK;
    for (struct block *block = blocks; block < blocks + block_count; ++block) {
        if (block->before && runs == 0)
            memcpy(block->after, block->memory, block->bytes);
        if (block->before && !(damaged && succeeded))
            assert(!memcmp(block->memory, succeeded ? block->after : block->before, block->bytes));
    }
    first_status = status;
    ++runs;
}
