/* Atari's preprocessing: the brighter of two grey screens, shrunk to a square by averaging over areas. */
#ifndef IMPALA_SCREEN_H
#define IMPALA_SCREEN_H

#include <stdbool.h>
#include <stdint.h>

#define SCREEN_WIDTH 160
#define MAX_SCREEN_HEIGHT 256

/* Bring `previous` and its `grey` up to date with a screen of colour indexes, converting only the lines that differ.
 * Return false, leaving both unfinished, at a colour whose grey in the palette is negative. */
bool screen_to_grey(const uint8_t *screen, int height, const int16_t palette[256], uint8_t *previous, uint8_t *grey);

/* `pooled` and `frame` hold the results of the previous call, so only lines that have changed since are resized.
 * At first, both must be zero. The side is at most SCREEN_WIDTH. */
void shrink_screen(const uint8_t *first, const uint8_t *second, int height, uint8_t *pooled, uint8_t *frame, int side);

#endif
