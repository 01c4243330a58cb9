/* The state of one call, as both the API layer and the back ends use it: workspace and errors. */
#ifndef SO_COMMON_CALL_H
#define SO_COMMON_CALL_H

#include "common/fault.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    SO_WORKSPACE_ALIGNMENT = 256,
    SO_STRUCT_COPY_WORDS = 256 /* room for a copy of every struct that one call takes */
};

typedef struct so_call {
    const char *label; /* the operation's name in messages */
    const scatterops_context *context;
    const struct so_backend *backend;

    bool sizing; /* steps only reserve their workspace, and do not run */
    char *workspace;
    int64_t workspace_used, workspace_peak; /* in bytes */

    /* Zero-extended copies of the structs that a program built for an older release passed. */
    int struct_copy_words;
    uint64_t struct_copies[SO_STRUCT_COPY_WORDS]; /* stays last */
} so_call;

/* Reserves aligned workspace. While sizing, the result is not null, but must not be used. */
static inline void *so_take_workspace(so_call *call, int64_t bytes) {
    static char nowhere;
    const int64_t start = call->workspace_used;
    call->workspace_used += so_ceil_div(bytes, SO_WORKSPACE_ALIGNMENT) * SO_WORKSPACE_ALIGNMENT;
    call->workspace_peak = so_max(call->workspace_peak, call->workspace_used);
    return call->sizing || bytes == 0 ? &nowhere : call->workspace + start;
}

/* Lets later steps reuse what has been reserved since `call->workspace_used` had this value. */
static inline void so_release_workspace(so_call *call, int64_t workspace_used) {
    call->workspace_used = workspace_used;
}

static inline so_ids so_take_ids(so_call *call, int64_t length, bool is_int64) {
    return so_ids_at(so_take_workspace(call, length * (is_int64 ? 8 : 4)), is_int64);
}

/* These set the thread's error message, and return the status. */
scatterops_status so_fail(const char *label, scatterops_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
scatterops_status so_fail_index(const char *label, so_index_error error);

#ifdef __cplusplus
}
#endif

#endif
