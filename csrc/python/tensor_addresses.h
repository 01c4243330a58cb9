/* Part of the CFFI module. A TensorPairs reads the addresses of thousands of tensors before each
 * run, which from Python would take longer than the run itself. */
#include <stdint.h>

/* PyTorch's aoti_torch_get_data_ptr. It takes the address of a pointer to a TensorImpl. */
typedef int32_t get_data_ptr(uintptr_t *tensor, uintptr_t *address);

/* Updates `addresses` to those of the tensors' data, and returns whether any has changed. */
static inline int update_addresses(void *function, uintptr_t tensors[], uintptr_t addresses[],
                                   int64_t count) {
    int changed = 0;
    for (int64_t at = 0; at < count; ++at) {
        uintptr_t address = 0;
        ((get_data_ptr *)function)(&tensors[at], &address);
        changed |= address != addresses[at];
        addresses[at] = address;
    }
    return changed;
}
