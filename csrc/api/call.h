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

/* For an argument whose struct starts with its size. */
#define SO_REQUIRE_STRUCT(call, name, pointer)                                                     \
    do {                                                                                           \
        SO_REQUIRE(call, pointer, VALUE, "%s is null", name);                                      \
        SO_REQUIRE(call, (pointer)->struct_size == sizeof *(pointer), VALUE,                       \
                   "%s has struct_size %zu, but this library needs %zu", name,                     \
                   (pointer)->struct_size, sizeof *(pointer));                                     \
    } while (0)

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

#endif
