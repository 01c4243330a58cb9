/* Two layouts share a byte if some choice of coordinates gives both the same address. That is a
 * bounded linear Diophantine equation: can a sum of stride * x, with each x from 0 to a bound,
 * equal a target? It is hard in general, but the strides of real tensors nest, which leaves a
 * search few candidates. */
#include "api/overlap.h"

#include "api/call.h"

enum { MAX_TERMS = 2 * SCATTEROPS_MAX_DIMS + 1, MAX_STEPS = 1000000 };

/* More than any address space holds, and small enough that sums of a few cannot overflow. */
static const int64_t too_large = INT64_C(1) << 60;

typedef struct term {
    int64_t stride, bound;
    int64_t below; /* the most that the terms before this one can add up to */
} term;

typedef struct equation {
    term terms[MAX_TERMS]; /* by rising stride */
    int count;
    int64_t steps;
} equation;

static void add_term(equation *sum, int64_t stride, int64_t bound) {
    if (stride == 0 || bound == 0)
        return;
    int at = sum->count++;
    for (; at > 0 && sum->terms[at - 1].stride > stride; --at)
        sum->terms[at] = sum->terms[at - 1];
    sum->terms[at] = (term){stride, bound, 0};
}

/* Merges adjacent terms that together reach every multiple of the smaller stride, and sets
 * `below`. */
static void simplify(equation *sum) {
    int kept = 0;
    for (int at = 1; at < sum->count; ++at) {
        term *last = &sum->terms[kept];
        const term next = sum->terms[at];
        if (next.stride % last->stride == 0 && next.stride / last->stride <= last->bound + 1)
            last->bound += next.bound * (next.stride / last->stride);
        else
            sum->terms[++kept] =
                (term){next.stride, next.bound, last->below + last->stride * last->bound};
    }
    if (sum->count > 0)
        sum->count = kept + 1;
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is at most MAX_TERMS */
static bool search(equation *sum, int count, int64_t target) {
    if (count == 0)
        return target == 0;
    const term top = sum->terms[count - 1];
    const int64_t least = so_ceil_div(so_max(target - top.below, 0), top.stride);
    for (int64_t x = so_min(top.bound, target / top.stride); x >= least; --x)
        if (++sum->steps > MAX_STEPS || search(sum, count - 1, target - x * top.stride))
            return true;
    return false;
}

static bool reaches(equation *sum, int64_t target) {
    if (target < 0)
        return false;
    simplify(sum);
    /* The larger terms move in multiples of their gcd, so the smaller must make up the rest. This
     * settles interleaved slices at once. */
    int64_t step = 0;
    for (int at = sum->count - 1; at >= 0; --at) {
        step = so_gcd(sum->terms[at].stride, step);
        if (target % step > sum->terms[at].below)
            return false;
    }
    sum->steps = 0;
    return search(sum, sum->count, target);
}

int64_t so_extent(const scatterops_layout *layout) {
    bool empty = false;
    for (int dim = 0; dim < layout->dims; ++dim) {
        if (layout->sizes[dim] < 0 || layout->strides[dim] < 0)
            return -1;
        empty |= layout->sizes[dim] == 0;
    }
    if (empty)
        return 0;
    int64_t span = 1;
    int64_t elements = 1;
    for (int dim = 0; dim < layout->dims; ++dim) {
        int64_t reach = 0;
        if (__builtin_mul_overflow(layout->sizes[dim] - 1, layout->strides[dim], &reach) ||
            __builtin_add_overflow(span, reach, &span) ||
            __builtin_mul_overflow(elements, layout->sizes[dim], &elements))
            return -1;
    }
    return so_max(span, elements) < too_large / layout->element_bytes ? span * layout->element_bytes
                                                                      : -1;
}

static void add_bytes(equation *sum, const scatterops_layout *layout) {
    for (int dim = 0; dim < layout->dims; ++dim)
        if (layout->sizes[dim] > 1)
            add_term(sum, layout->strides[dim] * layout->element_bytes, layout->sizes[dim] - 1);
}

bool so_overlap(const scatterops_layout *a, const scatterops_layout *b) {
    const uintptr_t a_start = (uintptr_t)a->data;
    const uintptr_t b_start = (uintptr_t)b->data;
    const uintptr_t a_end = a_start + (uintptr_t)so_extent(a);
    const uintptr_t b_end = b_start + (uintptr_t)so_extent(b);
    if (a_start >= a_end || b_start >= b_end || a_end <= b_start || b_end <= a_start)
        return false;
    /* Walk forward from the first byte of a and backward from the last byte of b, to meet. */
    equation sum;
    sum.count = 0;
    add_term(&sum, 1, (int64_t)a->element_bytes + b->element_bytes - 2);
    add_bytes(&sum, a);
    add_bytes(&sum, b);
    return reaches(&sum, (int64_t)(b_end - 1 - a_start));
}

bool so_overlaps_itself(const scatterops_layout *a) {
    if (so_extent(a) == 0)
        return false;
    /* Two elements first differ in some dimension, by 1 or more; in the later ones, by anything. */
    for (int first = 0; first < a->dims; ++first) {
        if (a->sizes[first] == 1)
            continue;
        equation sum;
        sum.count = 0;
        int64_t target = -a->strides[first];
        add_term(&sum, a->strides[first], a->sizes[first] - 2);
        for (int dim = first + 1; dim < a->dims; ++dim) {
            add_term(&sum, a->strides[dim], 2 * (a->sizes[dim] - 1));
            target += a->strides[dim] * (a->sizes[dim] - 1);
        }
        if (reaches(&sum, target))
            return true;
    }
    return false;
}

static bool is_layout(const scatterops_layout *layout) {
    return layout && layout->element_bytes > 0 && layout->dims >= 0 &&
           layout->dims <= SCATTEROPS_MAX_DIMS &&
           (layout->dims == 0 || (layout->sizes && layout->strides)) && so_extent(layout) >= 0;
}

scatterops_status scatterops_overlap(const scatterops_layout *a, const scatterops_layout *b,
                                     int32_t *shared) {
    const so_call call = {.label = "overlap"};
    SO_REQUIRE(&call, shared, VALUE, "shared is null");
    SO_REQUIRE(&call, is_layout(a) && (!b || is_layout(b)), VALUE,
               "%s needs an element size, at most %d dimensions, and no negative size or stride",
               is_layout(a) ? "b" : "a", SCATTEROPS_MAX_DIMS);
    *shared = b ? so_overlap(a, b) : so_overlaps_itself(a);
    return SCATTEROPS_OK;
}
