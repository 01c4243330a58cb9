/* Bad ids and offsets: their messages, and the host's side of the record that kernels write. */
#include <inttypes.h>

#include "api/call.h"

scatterops_status so_fail_index(const char *label, so_index_error error) {
    static const struct {
        const char *argument, *complaint, *need;
    } texts[] = {
        [SO_ID_OUT_OF_RANGE] = {"index", "out of range for size", "-1 or from 0 to size - 1"},
        [SO_ID_UNSORTED] = {"index", "after", "sorted, with any -1 last"},
        [SO_OFFSET_OUT_OF_RANGE] = {"offsets", "out of range for length", "from 0 to length"},
        [SO_OFFSET_FALLS] = {"offsets", "after", "sorted"},
        [SO_COORD_OUT_OF_RANGE] = {"coords", "out of range for size", "below their size in shape"},
        [SO_TUPLE_OUT_OF_RANGE] = {"indices", "out of range for size", "from -size to size - 1"},
    };
    if (error.kind == SO_EDGE_FALLS)
        return so_fail(label, SCATTEROPS_ERROR_INDEX,
                       "edges falls, or holds NaN, after position %" PRId64
                       ", but needs to be sorted",
                       error.position);
    return so_fail(label, SCATTEROPS_ERROR_INDEX,
                   "%s holds %" PRId64 " at position %" PRId64 ", %s %" PRId64
                   "; values must be %s",
                   texts[error.kind].argument, error.value, error.position,
                   texts[error.kind].complaint, error.bound, texts[error.kind].need);
}

static scatterops_status allocate(so_call *call, const void *job) {
    scatterops_fault **fault = *(scatterops_fault * *const *)job;
    if (call->sizing)
        return SCATTEROPS_OK;
    void *memory = NULL;
    SO_TRY(so_cuda_pin(call, &memory, sizeof **fault));
    *fault = memory;
    **fault = (scatterops_fault){0};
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

scatterops_status scatterops_fault_destroy(scatterops_fault *fault) {
    return fault ? so_cuda_unpin("fault_destroy", fault) : SCATTEROPS_OK;
}

int32_t scatterops_fault_pending(const scatterops_fault *fault) {
    return fault && __atomic_load_n(&fault->ready, __ATOMIC_ACQUIRE);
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
