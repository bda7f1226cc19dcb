#include "screen.h"

#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "A pixel's stack is shifted as a little-endian word."
#endif

#define SPANS (SCREEN_WIDTH / SPAN)

typedef uint64_t Span __attribute__((vector_size(SPAN), aligned(1), may_alias));
typedef uint32_t Pixel __attribute__((aligned(1), may_alias));

static inline int smaller(int a, int b) {
    return a < b ? a : b;
}

static inline int larger(int a, int b) {
    return a > b ? a : b;
}

static inline bool spans_differ(const uint8_t *left, const uint8_t *right, int count) {
    Span differing = {0};
    for (int n = 0; n < count; n++) {
        differing |= ((const Span *)left)[n] ^ ((const Span *)right)[n];
    }
    return differing[0] | differing[1];
}

bool screen_to_grey(
    const uint8_t *screen, int height, const int16_t palette[256], uint8_t *previous, uint8_t *grey, Spans *stale
) {
    for (int y = 0; y < height; y++) {
        const int line = y * SCREEN_WIDTH;
        if (!spans_differ(screen + line, previous + line, SPANS)) {
            continue;
        }
        unsigned changed = 0;
        for (int span = 0; span < SPANS; span++) {
            changed |= (unsigned)spans_differ(screen + line + span * SPAN, previous + line + span * SPAN, 1) << span;
        }
        stale[y] |= (Spans)changed;

        int all_bits = 0;
        for (; changed; changed &= changed - 1) {
            const int start = line + __builtin_ctz(changed) * SPAN;
            for (int at = start; at < start + SPAN; at++) {
                const int level = palette[screen[at]];
                all_bits |= level;
                grey[at] = (uint8_t)level;
            }
        }
        if (all_bits < 0) {
            return false;
        }
        memcpy(previous + line, screen + line, SCREEN_WIDTH);
    }
    return true;
}

/* Lengths are whole numbers from here on: an old pixel is `side` units long, and a new one as many as there are old
 * pixels. This sums each column of the brighter screen over one line of the frame. */
static void sum_columns(const uint8_t *first, const uint8_t *second, int height, int side, int line, uint16_t *columns) {
    const int top = line * height;
    for (int y = top / side; y * side < top + height; y++) {
        const uint16_t overlap = (uint16_t)(smaller((y + 1) * side, top + height) - larger(y * side, top));
        const uint8_t *one = first + y * SCREEN_WIDTH;
        const uint8_t *other = second + y * SCREEN_WIDTH;
        for (int x = 0; x < SCREEN_WIDTH; x++) {
            const uint8_t brighter = one[x] > other[x] ? one[x] : other[x];
            columns[x] = (uint16_t)(columns[x] + overlap * brighter);
        }
    }
}

/* Compute the pixels of a frame's line that overlap some columns. Each is the difference between the integrals of the
 * columns up to its two edges. */
static void shrink_columns(const uint16_t *columns, int start, int end, int height, int side, uint8_t *out) {
    const int first_pixel = start * side / SCREEN_WIDTH;
    const int end_pixel = (end * side + SCREEN_WIDTH - 1) / SCREEN_WIDTH;
    int whole = first_pixel * SCREEN_WIDTH / side;
    int part = first_pixel * SCREEN_WIDTH % side;

    int32_t before[SCREEN_WIDTH + 1];
    before[whole] = 0;
    for (int x = whole, last = end_pixel * SCREEN_WIDTH / side; x < last; x++) {
        before[x + 1] = before[x] + columns[x];
    }

    const float per_area = 1.0f / (float)(height * SCREEN_WIDTH);
    const int whole_step = SCREEN_WIDTH / side;
    const int part_step = SCREEN_WIDTH % side;
    int32_t left_integral = columns[whole] * part;
    for (int x = first_pixel; x < end_pixel; x++) {
        part += part_step;
        const bool carries = part >= side;
        part -= carries ? side : 0;
        whole += whole_step + carries;
        const int32_t right_integral = before[whole] * side + columns[whole] * part;
        out[x] = (uint8_t)((float)(right_integral - left_integral) * per_area + 0.5f);
        left_integral = right_integral;
    }
}

void shrink_screen(const uint8_t *first, const uint8_t *second, int height, Spans *stale, uint8_t *frame, int side) {
    for (int line = 0; line < side; line++) {
        unsigned spans = 0;
        for (int y = line * height / side; y * side < (line + 1) * height; y++) {
            spans |= stale[y];
        }
        spans &= (1u << SPANS) - 1;
        if (!spans) {
            continue;
        }
        uint16_t columns[SCREEN_WIDTH + 1] = {0};
        sum_columns(first, second, height, side, line, columns);
        while (spans) { /* Neighbouring spans are done together. */
            const int start = __builtin_ctz(spans);
            const int end = start + __builtin_ctz(~(spans >> start));
            shrink_columns(columns, start * SPAN, end * SPAN, height, side, frame + line * side);
            spans &= ~0u << end;
        }
    }
    memset(stale, 0, (size_t)height * sizeof(Spans));
}

void push_frames(const void *stacks, const uint8_t *frames, const uint8_t *first, size_t envs, size_t pixels, void *out) {
    for (size_t env = 0; env < envs; env++) {
        const uint32_t kept = first[env] ? 0 : UINT32_MAX;
        for (size_t at = env * pixels; at < (env + 1) * pixels; at++) {
            ((Pixel *)out)[at] = (((const Pixel *)stacks)[at] << 8 & kept) | frames[at];
        }
    }
}
