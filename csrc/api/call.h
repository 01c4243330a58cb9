/* What every operation does around its steps: check the context, switch to the device, and size the
 * workspace. */
#ifndef SO_API_CALL_H
#define SO_API_CALL_H

#include "common/backend.h"

#define SO_REQUIRE(call, condition, kind, ...)                                                     \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            so_fail((call)->label, SCATTEROPS_ERROR_##kind, __VA_ARGS__);                          \
            return SCATTEROPS_ERROR_##kind;                                                        \
        }                                                                                          \
    } while (0)

/* The size of a struct that ends with `field`, which has 8 bytes. */
#define SO_SIZE_UP_TO(type, field) (offsetof(type, field) + 8)

/* The size of each struct that can grow, in the release that first had it. */
/* clang-format off */
#define SO_FIRST_SIZE(pointer) _Generic(*(pointer),                                                \
    scatterops_attention_arrays:                                                                   \
        SO_SIZE_UP_TO(scatterops_attention_arrays, edge_features.inner_stride),                    \
    scatterops_attention_options: SO_SIZE_UP_TO(scatterops_attention_options, seed),               \
    scatterops_bag_options: SO_SIZE_UP_TO(scatterops_bag_options, arg.inner_stride),               \
    scatterops_bins: SO_SIZE_UP_TO(scatterops_bins, high),                                         \
    scatterops_cloud: SO_SIZE_UP_TO(scatterops_cloud, offsets),                                    \
    scatterops_context: SO_SIZE_UP_TO(scatterops_context, label),                                  \
    scatterops_distinct: SO_SIZE_UP_TO(scatterops_distinct, numbers),                              \
    scatterops_edges: SO_SIZE_UP_TO(scatterops_edges, groups.offsets),                             \
    scatterops_index: SO_SIZE_UP_TO(scatterops_index, offsets),                                    \
    scatterops_key_options: SO_SIZE_UP_TO(scatterops_key_options, mask),                           \
    scatterops_message_options: SO_SIZE_UP_TO(scatterops_message_options, arg.inner_stride),       \
    scatterops_neighbors: SO_SIZE_UP_TO(scatterops_neighbors, shifts),                             \
    scatterops_optimizer_options: SO_SIZE_UP_TO(scatterops_optimizer_options, seed),               \
    scatterops_search: SO_SIZE_UP_TO(scatterops_search, pbc),                                      \
    scatterops_scatter_options: SO_SIZE_UP_TO(scatterops_scatter_options, arg),                    \
    scatterops_statistic_options: SO_SIZE_UP_TO(scatterops_statistic_options, correction),         \
    scatterops_tuples: SO_SIZE_UP_TO(scatterops_tuples, grid),                                     \
    scatterops_voxels: SO_SIZE_UP_TO(scatterops_voxels, slot))
/* clang-format on */

/* Checks a struct that starts with its size. If it is shorter than this library's, `pointer` is set
 * to a copy whose missing fields are zero, which lasts as long as the call. So read the struct only
 * through `pointer`, and only after this. */
#define SO_ACCEPT_STRUCT(call, name, pointer)                                                      \
    do {                                                                                           \
        (pointer) =                                                                                \
            so_whole_struct(call, name, pointer, SO_FIRST_SIZE(pointer), sizeof *(pointer));       \
        if (!(pointer))                                                                            \
            return SCATTEROPS_ERROR_VALUE;                                                         \
    } while (0)
const void *so_whole_struct(so_call *call, const char *name, const void *given, size_t first_size,
                            size_t size);

/* What the caller asked for: the operation itself, or its workspace size in *bytes. */
typedef struct so_request {
    bool query;
    int64_t *bytes;
} so_request;

#define SO_RUN ((so_request){false, NULL})
#define SO_QUERY(bytes) ((so_request){true, bytes})

/* Checks the context and picks the back end. */
scatterops_status so_begin(so_call *call, const scatterops_context *context, const char *name);

/* Sizes the steps of a checked operation and, unless that was the request, runs them. */
typedef scatterops_status so_steps(so_call *call, const void *job);
scatterops_status so_finish(so_call *call, so_request request, so_steps *steps, const void *job);

/* Whether a kernel has finished writing to the record, which may be null. */
static inline bool so_has_fault(const scatterops_fault *fault) {
    return fault && __atomic_load_n(&fault->ready, __ATOMIC_ACQUIRE);
}

#endif
