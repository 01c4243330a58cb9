#include "api/call.h"

#include <inttypes.h>
#include <string.h>

static _Thread_local int64_t last_workspace;

int64_t scatterops_last_workspace(void) {
    return last_workspace;
}

int32_t scatterops_abi_version(void) {
    return SCATTEROPS_ABI_VERSION;
}

const void *so_whole_struct(so_call *call, const char *name, const void *given, size_t first_size,
                            size_t size) {
    if (!given) {
        so_fail(call->label, SCATTEROPS_ERROR_VALUE, "%s is null", name);
        return NULL;
    }
    const size_t given_size = *(const size_t *)given;
    if (given_size == size)
        return given;
    const int words = (int)so_ceil_div((int64_t)size, sizeof *call->struct_copies);
    if (given_size < first_size || given_size > size || given_size % sizeof(size_t) ||
        call->struct_copy_words + words > SO_STRUCT_COPY_WORDS) {
        so_fail(call->label, SCATTEROPS_ERROR_VALUE,
                "%s has struct_size %zu, but needs the sizeof of its type: %zu in this library, or "
                "that of an earlier release",
                name, given_size, size);
        return NULL;
    }
    void *copy = &call->struct_copies[call->struct_copy_words];
    call->struct_copy_words += words;
    memset(copy, 0, size);
    memcpy(copy, given, given_size);
    memcpy(copy, &size, sizeof size);
    return copy;
}

scatterops_status so_begin(so_call *call, const scatterops_context *context, const char *name) {
    memset(call, 0, offsetof(so_call, struct_copies)); /* which most calls never touch */
    call->label = name;
    SO_ACCEPT_STRUCT(call, "context", context);
    call->context = context;
    if (context->label)
        call->label = context->label;
    SO_REQUIRE(call, context->device >= SCATTEROPS_CPU, VALUE,
               "context has device %d, but needs SCATTEROPS_CPU or a CUDA device number",
               context->device);
    call->backend = context->device == SCATTEROPS_CPU ? &so_cpu_backend : &so_cuda_backend;
    return SCATTEROPS_OK;
}

/* Uses the context's workspace if that is large enough, and otherwise asks its allocator. */
static scatterops_status find_workspace(so_call *call, int64_t needed) {
    const scatterops_context *context = call->context;
    const int64_t given = context->workspace ? context->workspace_bytes : 0;
    char *memory = context->workspace;
    if (given < needed) {
        last_workspace = needed;
        memory = context->allocate ? context->allocate(context->device, needed, context->allocator)
                                   : NULL;
        SO_REQUIRE(call, memory, WORKSPACE, "workspace has %" PRId64 " bytes, but needs %" PRId64,
                   given, needed);
    }
    if (needed > 0)
        call->workspace = memory + -(uintptr_t)memory % SO_WORKSPACE_ALIGNMENT;
    return SCATTEROPS_OK;
}

static scatterops_status size_and_run(so_call *call, so_request request, so_steps *steps,
                                      const void *job) {
    call->sizing = true;
    SO_TRY(steps(call, job));
    const int64_t needed =
        call->workspace_peak ? call->workspace_peak + SO_WORKSPACE_ALIGNMENT - 1 : 0;
    if (request.query) {
        SO_REQUIRE(call, request.bytes, VALUE, "bytes is null");
        *request.bytes = needed;
        return SCATTEROPS_OK;
    }
    SO_REQUIRE(call, !call->context->stops_at_fault || !so_has_fault(call->context->fault),
               PENDING_FAULT, "an earlier kernel has recorded a bad index");
    SO_TRY(find_workspace(call, needed));
    call->sizing = false;
    call->workspace_used = 0;
    return steps(call, job);
}

scatterops_status so_finish(so_call *call, so_request request, so_steps *steps, const void *job) {
    const so_backend *backend = call->backend;
    if (!backend->enter)
        return size_and_run(call, request, steps, job);
    so_previous_device previous = {0};
    SO_TRY(backend->enter(call, &previous));
    const scatterops_status status = size_and_run(call, request, steps, job);
    SO_TRY(backend->leave(call, previous));
    return status;
}
