#include "api/arguments.h"

#include <inttypes.h>

#include "api/overlap.h"
#include "common/types.h"

#define SHAPE "%" PRId64 " x %" PRId64 " x %" PRId64
#define SHAPE_OF(array) (array)->outer, (array)->rows, (array)->inner

/* A compound literal, so that it lives as long as the block that uses it. */
#define LAYOUT_OF(array)                                                                           \
    (&(scatterops_layout){                                                                         \
        (array)->data, so_element_bytes((array)->dtype), 3, (int64_t[]){SHAPE_OF(array)},          \
        (int64_t[]){(array)->outer_stride, (array)->row_stride, (array)->inner_stride}})

const char *so_dtype_name(int32_t dtype) {
#define NUMBER(NAME, name, ...)                                                                    \
    if (dtype == SCATTEROPS_##NAME)                                                                \
        return #name;
    SO_SAMPLES(NUMBER)
#undef NUMBER
    return so_element_bytes(dtype) ? "opaque bytes" : "unknown";
}

scatterops_status so_begin_checks(so_arguments *arguments, so_call *call,
                                  const scatterops_context *context, const char *name) {
    arguments->call = call;
    arguments->count = 0;
    return so_begin(call, context, name);
}

static scatterops_status add_region(so_arguments *arguments, struct so_region region) {
    so_call *call = arguments->call;
    const scatterops_layout *layout = LAYOUT_OF(&region.array);
    SO_REQUIRE(call, !region.written || so_is_dense(&region.array) || !so_overlaps_itself(layout),
               VALUE,
               "%s has elements that share memory with each other, but needs its own for each",
               region.name);
    for (int at = 0; at < arguments->count; ++at) {
        const struct so_region *other = &arguments->regions[at];
        if ((region.written || other->written) && region.start < other->end &&
            other->start < region.end)
            SO_REQUIRE(call, !so_overlap(layout, LAYOUT_OF(&other->array)), VALUE,
                       "%s shares memory with %s, but an output needs its own", other->name,
                       region.name);
    }
    SO_REQUIRE(call, arguments->count < SO_COUNT(arguments->regions), VALUE, "too many arguments");
    arguments->regions[arguments->count++] = region;
    return SCATTEROPS_OK;
}

scatterops_status so_check_array(so_arguments *arguments, const char *name, so_access access,
                                 const scatterops_array *given, scatterops_array *checked) {
    so_call *call = arguments->call;
    SO_REQUIRE(call, given, VALUE, "%s is null", name);
    const int bytes = so_element_bytes(given->dtype);
    SO_REQUIRE(call, bytes > 0, TYPE, "%s has dtype %d, but needs a scatterops_dtype", name,
               given->dtype);
    const int64_t extent = so_extent(LAYOUT_OF(given));
    SO_REQUIRE(call, extent >= 0, VALUE,
               "%s is " SHAPE ", but needs sizes and strides that are not negative and fit memory",
               name, SHAPE_OF(given));
    SO_REQUIRE(call, extent == 0 || (given->data && (uintptr_t)given->data % (unsigned)bytes == 0),
               VALUE, "%s is at %p, but needs an address aligned to %d bytes", name, given->data,
               bytes);
    *checked = *given;
    if (extent == 0)
        checked->data = NULL;
    if (extent == 0 || checked->outer == 1)
        checked->outer_stride = 0;
    if (extent == 0 || checked->rows == 1)
        checked->row_stride = 0;
    if (extent == 0 || checked->inner == 1)
        checked->inner_stride = 1;
    const uintptr_t start = (uintptr_t)checked->data;
    return add_region(arguments, (struct so_region){name, access == SO_WRITE, *checked, start,
                                                    start + (uintptr_t)extent});
}

scatterops_status so_check_shape(so_call *call, const char *name, const scatterops_array *array,
                                 int64_t outer, int64_t rows, int64_t inner) {
    SO_REQUIRE(call, array->outer == outer && array->rows == rows && array->inner == inner, VALUE,
               "%s is " SHAPE ", but needs to be " SHAPE, name, SHAPE_OF(array), outer, rows,
               inner);
    return SCATTEROPS_OK;
}

scatterops_status so_check_count(so_call *call, const char *name, int64_t count, int64_t least) {
    SO_REQUIRE(call, count >= least && count <= SCATTEROPS_MAX_LENGTH, VALUE,
               "%s is %" PRId64 ", but needs to be from %" PRId64 " to %d", name, count, least,
               SCATTEROPS_MAX_LENGTH);
    return SCATTEROPS_OK;
}

scatterops_status so_check_integers(so_arguments *arguments, const char *name, so_access access,
                                    const scatterops_array *given, int64_t rows, int64_t inner,
                                    scatterops_array *checked) {
    so_call *call = arguments->call;
    SO_TRY(so_check_array(arguments, name, access, given, checked));
    SO_REQUIRE(call, checked->dtype == SCATTEROPS_INT32 || checked->dtype == SCATTEROPS_INT64, TYPE,
               "%s is %s, but needs to be int32 or int64", name, so_dtype_name(checked->dtype));
    return so_check_shape(call, name, checked, 1, rows == SO_ANY ? checked->rows : rows,
                          inner == SO_ANY ? checked->inner : inner);
}

scatterops_status so_check_matches(so_call *call, const char *name, const scatterops_array *array,
                                   const scatterops_array *like, int64_t rows) {
    SO_REQUIRE(call, array->dtype == like->dtype, TYPE,
               "%s is %s, but needs to be %s, as the input is", name, so_dtype_name(array->dtype),
               so_dtype_name(like->dtype));
    return so_check_shape(call, name, array, like->outer, rows, like->inner);
}

scatterops_status so_check_like(so_arguments *arguments, const char *name, so_access access,
                                const scatterops_array *given, const scatterops_array *like,
                                int64_t rows, scatterops_array *checked) {
    SO_TRY(so_check_array(arguments, name, access, given, checked));
    return so_check_matches(arguments->call, name, checked, like, rows);
}

scatterops_status so_check_exactly(so_arguments *arguments, const char *name, so_access access,
                                   const scatterops_array *given, scatterops_array wanted,
                                   scatterops_array *checked) {
    SO_TRY(so_check_array(arguments, name, access, given, checked));
    SO_REQUIRE(arguments->call, checked->dtype == wanted.dtype, TYPE,
               "%s is %s, but needs to be %s", name, so_dtype_name(checked->dtype),
               so_dtype_name(wanted.dtype));
    return so_check_shape(arguments->call, name, checked, SHAPE_OF(&wanted));
}

scatterops_status so_check_arg(so_arguments *arguments, so_access access,
                               const scatterops_array *given, const scatterops_array *like,
                               scatterops_array *checked) {
    return so_check_exactly(arguments, "arg", access, given,
                            so_shaped(SCATTEROPS_INT64, SHAPE_OF(like)), checked);
}

scatterops_status so_check_vector(so_arguments *arguments, const char *name, so_access access,
                                  void *data, int32_t dtype, int64_t length, int64_t stride) {
    scatterops_array vector = {data, dtype, 1, length, 1, 0, stride, 1};
    return so_check_array(arguments, name, access, &vector, &vector);
}

static scatterops_status check_grouped(so_arguments *arguments, const char *name, so_access access,
                                       const scatterops_index *index) {
    so_call *call = arguments->call;
    SO_REQUIRE(call, index->size <= SCATTEROPS_MAX_LENGTH, VALUE,
               "%s has %" PRId64 " groups, but the limit is %d", name, index->size,
               SCATTEROPS_MAX_LENGTH);
    SO_REQUIRE(call, !index->ids || (index->dtype == SCATTEROPS_INT32 && index->stride == 1), TYPE,
               "%s is grouped, so its ids need to be int32 with stride 1", name);
    SO_REQUIRE(
        call, index->order ? index->ids && index->sorted_ids : index->ids == index->sorted_ids,
        VALUE, "%s needs ids and sorted_ids beside an order, and the same two without", name);
    const struct {
        void *data;
        int64_t length;
    } parts[] = {{index->order ? index->ids : NULL, index->length},
                 {index->sorted_ids, index->length},
                 {index->order, index->length},
                 {index->offsets, index->size + 1}};
    for (int at = 0; at < SO_COUNT(parts); ++at)
        if (parts[at].data)
            SO_TRY(so_check_vector(arguments, name, access, parts[at].data, SCATTEROPS_INT32,
                                   parts[at].length, 1));
    return SCATTEROPS_OK;
}

scatterops_status so_check_index(so_arguments *arguments, const char *name, so_access access,
                                 const scatterops_index **given) {
    so_call *call = arguments->call;
    SO_ACCEPT_STRUCT(call, name, *given);
    const scatterops_index *index = *given;
    SO_REQUIRE(call, index->length >= 0 && index->length <= SCATTEROPS_MAX_LENGTH, VALUE,
               "%s has %" PRId64 " entries, but needs from 0 to %d", name, index->length,
               SCATTEROPS_MAX_LENGTH);
    SO_REQUIRE(call, index->size >= 0, VALUE, "%s has size %" PRId64 ", but needs 0 or more", name,
               index->size);
    if (index->offsets)
        return check_grouped(arguments, name, access, index);
    SO_REQUIRE(call, access == SO_READ && !index->sorted_ids && !index->order, VALUE,
               "%s has null offsets, but a grouped index needs them", name);
    SO_REQUIRE(call, index->dtype == SCATTEROPS_INT32 || index->dtype == SCATTEROPS_INT64, TYPE,
               "%s is %s, but needs to be int32 or int64", name, so_dtype_name(index->dtype));
    return so_check_vector(arguments, name, access, index->ids, index->dtype, index->length,
                           index->stride);
}

scatterops_status so_check_alpha(so_arguments *arguments, const scatterops_scalar *given,
                                 int32_t dtype, scatterops_scalar *checked) {
    *checked = given ? *given : (scatterops_scalar){.real = 1, .integer = 1};
    SO_REQUIRE(arguments->call, !given || so_accumulator(dtype) >= 0, TYPE,
               "src is %s, but alpha needs a number type", so_dtype_name(dtype));
    if (!checked->data)
        return SCATTEROPS_OK;
    return so_check_vector(arguments, "alpha", SO_READ, (void *)checked->data,
                           so_accumulator(dtype), 1, 1);
}

scatterops_status so_check_rows(so_call *call, const scatterops_array *out,
                                const scatterops_array *src, const scatterops_index *index,
                                bool scatters) {
    SO_REQUIRE(call,
               so_output_accepts(out->dtype, src->dtype) ||
                   (scatters && so_narrows(out->dtype, src->dtype)),
               TYPE, "out is %s, but needs the dtype of src, %s", so_dtype_name(out->dtype),
               so_dtype_name(src->dtype));
    const int64_t src_rows = scatters ? index->length : index->size;
    const int64_t out_rows = scatters ? index->size : index->length;
    SO_REQUIRE(call, src->rows == src_rows, VALUE,
               "src has %" PRId64 " rows, but index needs %" PRId64, src->rows, src_rows);
    return so_check_shape(call, "out", out, src->outer, out_rows, src->inner);
}
