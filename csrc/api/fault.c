/* The host's side of the record in which CUDA kernels report bad ids and offsets. */
#include "api/call.h"

static scatterops_status allocate(so_call *call, const void *job) {
    scatterops_fault **fault = *(scatterops_fault * *const *)job;
    if (call->sizing)
        return SCATTEROPS_OK;
    void *memory = NULL;
    SO_TRY(so_cuda_pin(call, &memory, sizeof **fault));
    *fault = memory;
    **fault = (scatterops_fault){.device = call->context->device};
    return SCATTEROPS_OK;
}

scatterops_status scatterops_fault_create(int32_t device, scatterops_fault **fault) {
    const scatterops_context context = {.struct_size = sizeof context, .device = device};
    so_call call;
    SO_TRY(so_begin(&call, &context, "fault_create"));
    SO_REQUIRE(&call, fault, VALUE, "fault is null");
    SO_REQUIRE(&call, device >= 0, VALUE, "device is the CPU, but needs to be a CUDA device");
    return so_finish(&call, SO_RUN, allocate, &fault);
}

static scatterops_status release(so_call *call, const void *job) {
    return call->sizing ? SCATTEROPS_OK
                        : so_cuda_unpin(call->label, *(scatterops_fault *const *)job);
}

scatterops_status scatterops_fault_destroy(scatterops_fault *fault) {
    if (!fault)
        return SCATTEROPS_OK;
    const scatterops_context context = {.struct_size = sizeof context, .device = fault->device};
    so_call call;
    SO_TRY(so_begin(&call, &context, "fault_destroy"));
    return so_finish(&call, SO_RUN, release, &fault);
}

int32_t scatterops_fault_pending(const scatterops_fault *fault) {
    return so_has_fault(fault);
}

scatterops_status scatterops_fault_take(scatterops_fault *fault) {
    /* The exchange gives the fault to exactly one of the threads that ask. */
    if (!scatterops_fault_pending(fault) ||
        !__atomic_exchange_n(&fault->ready, 0, __ATOMIC_ACQ_REL))
        return SCATTEROPS_OK;
    const scatterops_status status = so_fail_index(fault->label, fault->error);
    __atomic_store_n(&fault->claimed, 0, __ATOMIC_RELEASE);
    return status;
}
