/* The thread's last error message. */
#include <stdarg.h>
#include <stdio.h>

#include "common/backend.h"

static _Thread_local char message[512];

const char *scatterops_last_error(void) {
    return message;
}

scatterops_status so_fail(const char *label, scatterops_status status, const char *format, ...) {
    const size_t start = (size_t)snprintf(message, sizeof message, "%.100s: ", label);
    va_list values;
    va_start(values, format);
    (void)vsnprintf(message + start, sizeof message - start, format, values);
    va_end(values);
    return status;
}
