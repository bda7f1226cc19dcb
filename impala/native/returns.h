/* The recursion at the heart of V-trace. */
#ifndef IMPALA_RETURNS_H
#define IMPALA_RETURNS_H

#include <stddef.h>

/* Add to each row of `sums` its row of `decay` times the next row's result. Rows are `width` long. */
static inline void sum_backward(float *sums, const float *decay, size_t count, size_t width) {
    for (size_t next = count; next-- > width;) {
        sums[next - width] += decay[next - width] * sums[next];
    }
}

#endif
