#include "api/call.h"

#include <inttypes.h>

enum { ALIGNMENT = 256 };

static _Thread_local int64_t last_workspace;

int64_t scatterops_last_workspace(void) {
    return last_workspace;
}

int32_t scatterops_abi_version(void) {
    return SCATTEROPS_ABI_VERSION;
}

scatterops_status so_begin(so_call *call, const scatterops_context *context, const char *name) {
    *call = (so_call){.label = name, .context = context};
    SO_REQUIRE_STRUCT(call, "context", context);
    if (context->label)
        call->label = context->label;
    SO_REQUIRE(call, context->device >= SCATTEROPS_CPU, VALUE,
               "context has device %d, but needs SCATTEROPS_CPU or a CUDA device number",
               context->device);
    call->backend = context->device == SCATTEROPS_CPU ? &so_cpu_backend : &so_cuda_backend;
    return SCATTEROPS_OK;
}

void *so_take_workspace(so_call *call, int64_t bytes) {
    static char nowhere;
    const int64_t start = call->workspace_used;
    call->workspace_used += so_ceil_div(bytes, ALIGNMENT) * ALIGNMENT;
    call->workspace_peak = so_max(call->workspace_peak, call->workspace_used);
    if (call->sizing || bytes == 0)
        return &nowhere;
    char *base = call->context->workspace;
    return base + (-(uintptr_t)base % ALIGNMENT) + start;
}

static scatterops_status size_and_run(so_call *call, so_request request, so_steps *steps,
                                      const void *job) {
    call->sizing = true;
    SO_TRY(steps(call, job));
    const int64_t needed = call->workspace_peak ? call->workspace_peak + ALIGNMENT - 1 : 0;
    if (request.query) {
        SO_REQUIRE(call, request.bytes, VALUE, "bytes is null");
        *request.bytes = needed;
        return SCATTEROPS_OK;
    }
    const int64_t given = call->context->workspace ? call->context->workspace_bytes : 0;
    if (given < needed)
        last_workspace = needed;
    SO_REQUIRE(call, given >= needed, WORKSPACE,
               "workspace has %" PRId64 " bytes, but needs %" PRId64, given, needed);
    call->sizing = false;
    call->workspace_used = 0;
    return steps(call, job);
}

scatterops_status so_finish(so_call *call, so_request request, so_steps *steps, const void *job) {
    const so_backend *backend = call->backend;
    if (!backend->enter)
        return size_and_run(call, request, steps, job);
    int previous = 0;
    SO_TRY(backend->enter(call, &previous));
    const scatterops_status status = size_and_run(call, request, steps, job);
    SO_TRY(backend->leave(call, previous));
    return status;
}
