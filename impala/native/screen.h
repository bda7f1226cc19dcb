/* Atari's preprocessing, done only where the screen has changed. */
#ifndef IMPALA_SCREEN_H
#define IMPALA_SCREEN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SCREEN_WIDTH 160
#define MAX_SCREEN_HEIGHT 256 /* So that a column's sum fits in 16 bits. */
#define SPAN 16               /* A line is cut into spans of this many pixels. */

typedef uint16_t Spans; /* A bit for each span of one line. */

/* Bring `previous` and `grey` up to date with a screen of colours, and mark what changed in `stale`.
 * Return false on meeting a colour whose grey is negative, which means that it is not known yet. */
bool screen_to_grey(
    const uint8_t *screen, int height, const int16_t palette[256], uint8_t *previous, uint8_t *grey, Spans *stale
);

/* Where they are stale, take the brighter of two screens and average it down to a square frame. Then clear `stale`. */
void shrink_screen(const uint8_t *first, const uint8_t *second, int height, Spans *stale, uint8_t *frame, int side);

/* Put each env's frame in front of its stack, which has four bytes for each pixel. `out` may be `stacks`. */
void push_frames(const void *stacks, const uint8_t *frames, const uint8_t *first, size_t envs, size_t pixels, void *out);

#endif
