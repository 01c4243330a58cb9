/* Part of the CFFI module. It checks and describes thousands of pairs of PyTorch's tensors, which
 * from Python would take many times as long as copying them. */
#ifndef SCATTEROPS_H
#include "scatterops.h"
#endif

/* ---- Declared to CFFI ---- */

/* A tensor is given as the address of its TensorImpl. */
typedef struct tensor_reader {
    /* Functions of PyTorch's stable C ABI. They take a pointer to a tensor, and return 0. */
    int32_t (*get_data_ptr)(const uintptr_t *, void **);
    int32_t (*get_dim)(const uintptr_t *, int64_t *);
    int32_t (*get_sizes)(const uintptr_t *, const int64_t **);
    int32_t (*get_strides)(const uintptr_t *, const int64_t **);
    int32_t (*get_dtype)(const uintptr_t *, int32_t *);
    int32_t (*get_device_index)(const uintptr_t *, int32_t *);
    /* Where a TensorImpl keeps its dispatch keys. They tell a plain tensor from a sparse, nested,
     * quantized, negated, conjugate or wrapped one, and give the kind of device. */
    uintptr_t keys_offset;
    uintptr_t largest_offset; /* a lower address is that of a storage without memory */
    /* By PyTorch's number for a dtype: its scatterops_dtype, and its bytes, or 0 if it has none. */
    int32_t dtypes[64], itemsizes[64];
} tensor_reader;

static inline int64_t read_pairs(const tensor_reader *reader, const uintptr_t tensors[],
                                 int64_t count, scatterops_pair pairs[]);

/* ---- Not declared to CFFI ---- */

typedef struct tensor_fields {
    void *data;
    const int64_t *sizes, *strides;
    int64_t dims, elements;
    int32_t dtype, device;
    int is_contiguous;
} tensor_fields;

static inline uint64_t keys_of(const tensor_reader *reader, uintptr_t tensor) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    return *(const uint64_t *)(tensor + reader->keys_offset);
}

/* Returns whether the tensor has these keys, a dtype that C knows, and aligned memory. */
static inline int read_tensor(const tensor_reader *reader, const uintptr_t *tensor, uint64_t keys,
                              tensor_fields *fields) {
    if (keys_of(reader, *tensor) != keys || reader->get_data_ptr(tensor, &fields->data) ||
        reader->get_dim(tensor, &fields->dims) || reader->get_sizes(tensor, &fields->sizes) ||
        reader->get_strides(tensor, &fields->strides) ||
        reader->get_dtype(tensor, &fields->dtype) ||
        reader->get_device_index(tensor, &fields->device))
        return 0;
    fields->elements = fields->is_contiguous = 1;
    for (int64_t dim = fields->dims - 1; dim >= 0; --dim) {
        fields->is_contiguous &=
            fields->sizes[dim] == 1 || fields->strides[dim] == fields->elements;
        fields->elements *= fields->sizes[dim];
    }
    const uintptr_t address = (uintptr_t)fields->data;
    if ((uint32_t)fields->dtype >= sizeof reader->dtypes / sizeof *reader->dtypes)
        return 0;
    const uintptr_t itemsize = (uintptr_t)reader->itemsizes[fields->dtype];
    return itemsize && address % itemsize == 0 &&
           (address > reader->largest_offset || fields->elements == 0);
}

static inline int is_half(int32_t dtype) {
    return dtype == SCATTEROPS_FLOAT16 || dtype == SCATTEROPS_BFLOAT16;
}

/* `tensors` has `count` targets and then their sources; the first is known to be plain. Fills
 * `pairs`, which point to the tensors' own sizes and strides. Returns -1 unless all tensors are
 * plain and on one device, and all pairs match. Otherwise it returns the number of the first pair
 * of int32 or int64, or `count`. */
static inline int64_t read_pairs(const tensor_reader *reader, const uintptr_t tensors[],
                                 int64_t count, scatterops_pair pairs[]) {
    const uint64_t keys = keys_of(reader, tensors[0]);
    int64_t first_integer = count;
    int32_t device = 0;
    for (int64_t at = 0; at < count; ++at) {
        tensor_fields dst;
        tensor_fields src;
        if (!read_tensor(reader, &tensors[at], keys, &dst) ||
            !read_tensor(reader, &tensors[count + at], keys, &src))
            return -1;
        device = at ? device : dst.device;
        const int32_t to = reader->dtypes[dst.dtype];
        const int32_t from = reader->dtypes[src.dtype];
        int matches = dst.device == device && src.device == device && dst.dims == src.dims &&
                      (dst.dtype == src.dtype || (to == SCATTEROPS_FLOAT32 && is_half(from)));
        for (int64_t dim = 0; matches && dim < dst.dims; ++dim)
            matches = dst.sizes[dim] == src.sizes[dim];
        if (!matches)
            return -1;
        if (at < first_integer && (to == SCATTEROPS_INT32 || to == SCATTEROPS_INT64))
            first_integer = at;
        const int32_t dims = dst.is_contiguous && src.is_contiguous ? 0 : (int32_t)dst.dims;
        /* In the CFFI module these two fields are integers. */
        const scatterops_pair pair = {(__typeof__(pairs->dst))dst.data,
                                      (__typeof__(pairs->src))src.data,
                                      to,
                                      from,
                                      dst.elements,
                                      dims,
                                      dst.sizes,
                                      dst.strides,
                                      src.strides};
        pairs[at] = pair;
    }
    return first_integer;
}
