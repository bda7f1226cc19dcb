#include "screen.h"

#include <string.h>

static inline int smaller(int a, int b) {
    return a < b ? a : b;
}

static inline int larger(int a, int b) {
    return a > b ? a : b;
}

bool screen_to_grey(const uint8_t *screen, int height, const int16_t palette[256], uint8_t *previous, uint8_t *grey) {
    for (int start = 0; start < height * SCREEN_WIDTH; start += SCREEN_WIDTH) {
        if (memcmp(screen + start, previous + start, SCREEN_WIDTH) == 0) {
            continue;
        }
        int all_bits = 0;
        for (int at = start; at < start + SCREEN_WIDTH; at++) {
            const int level = palette[screen[at]];
            all_bits |= level;
            grey[at] = (uint8_t)level;
        }
        if (all_bits < 0) {
            return false;
        }
        memcpy(previous + start, screen + start, SCREEN_WIDTH);
    }
    return true;
}

/* Update one line of the pooled screen, and say whether it changed. */
static bool pool_line(const uint8_t *first, const uint8_t *second, uint8_t *pooled) {
    uint8_t differing = 0;
    for (int x = 0; x < SCREEN_WIDTH; x++) {
        const uint8_t brighter = first[x] > second[x] ? first[x] : second[x];
        differing |= brighter ^ pooled[x];
        pooled[x] = brighter;
    }
    return differing != 0;
}

/* Lengths are whole numbers here: an old pixel is `side` units long, and a new one as many as there are old pixels. */
static void shrink_line(const uint8_t *pooled, int height, int side, int line, uint8_t *out) {
    const int top = line * height;
    uint16_t columns[SCREEN_WIDTH + 1] = {0};
    for (int y = top / side; y * side < top + height; y++) {
        const uint16_t overlap = (uint16_t)(smaller((y + 1) * side, top + height) - larger(y * side, top));
        for (int x = 0; x < SCREEN_WIDTH; x++) {
            columns[x] = (uint16_t)(columns[x] + overlap * pooled[y * SCREEN_WIDTH + x]);
        }
    }

    /* A new pixel is the difference between the integrals of the line up to its two edges. */
    int32_t before[SCREEN_WIDTH + 1] = {0};
    for (int x = 0; x < SCREEN_WIDTH; x++) {
        before[x + 1] = before[x] + columns[x];
    }
    const float per_area = 1.0f / (float)(height * SCREEN_WIDTH);
    const int whole_step = SCREEN_WIDTH / side;
    const int part_step = SCREEN_WIDTH % side;
    int32_t left_integral = 0;
    int whole = 0;
    int part = 0;
    for (int x = 0; x < side; x++) {
        part += part_step;
        const bool carries = part >= side;
        part -= carries ? side : 0;
        whole += whole_step + carries;
        const int32_t right_integral = before[whole] * side + columns[whole] * part;
        out[x] = (uint8_t)((float)(right_integral - left_integral) * per_area + 0.5f);
        left_integral = right_integral;
    }
}

void shrink_screen(const uint8_t *first, const uint8_t *second, int height, uint8_t *pooled, uint8_t *frame, int side) {
    bool is_stale[SCREEN_WIDTH] = {0};
    for (int y = 0; y < height; y++) {
        const int at = y * SCREEN_WIDTH;
        if (pool_line(first + at, second + at, pooled + at)) {
            for (int line = y * side / height; line * height < (y + 1) * side; line++) {
                is_stale[line] = true;
            }
        }
    }
    for (int line = 0; line < side; line++) {
        if (is_stale[line]) {
            shrink_line(pooled, height, side, line, frame + line * side);
        }
    }
}
