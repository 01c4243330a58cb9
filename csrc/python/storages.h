/* Part of the CFFI module. Before each run, a TensorPairs checks that none of thousands of storages
 * has moved, which from Python would take longer than the run itself. */
#include <stdint.h>

/* Whether the word at each of the `fields` still holds its `addresses`. */
static inline int hold_addresses(const uintptr_t fields[], const uintptr_t addresses[],
                                 int64_t count) {
    uintptr_t differences = 0;
    for (int64_t at = 0; at < count; ++at)
        differences |=
            *(const uintptr_t *)fields[at] ^ addresses[at]; /* NOLINT(performance-no-int-to-ptr) */
    return differences == 0;
}
