/* The layout of a network's arrays, and its kernels for each instruction set. encoder.h explains the method. */

#include "encoder.h"

#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Changed bytes are found by their place in a little-endian word."
#endif

#define CELL_LINE (FIRST_STRIDE * STACK) /* The bytes in one line of one of the first layer's cells. */

typedef float Quad __attribute__((vector_size(16), aligned(4)));

static inline size_t place_of(const Layer *layer, int y, int x) {
    return (size_t)(y * layer->grid + x);
}

/* Return the place, in the grid of the layer below, of one of a cell's inputs. */
static inline size_t input_place(const Layer *layer, Cell cell, int down, int across) {
    const Layer *below = layer - 1;
    const int margin = below->reach - 1;
    return place_of(below, margin + cell.y * layer->stride + down, margin + cell.x * layer->stride + across);
}

static inline size_t first_unit_of_line(const Layer *layer, int y) {
    const int margin = layer->reach - 1;
    return layer->grid_at + place_of(layer, margin + y, margin) * (size_t)layer->channels;
}

/* Return the value or zero, in a way that the compiler cannot turn into a branch. */
static inline float kept_if(float value, bool is_kept) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits &= -(uint32_t)is_kept;
    memcpy(&value, &bits, sizeof bits);
    return value;
}

static inline uint64_t load_word(const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

static inline bool cell_differs(const Network *network, const uint8_t *previous, const uint8_t *image) {
    const size_t line = (size_t)network->image_side * STACK;
    uint64_t differing = 0;
    for (size_t at = 0; at < FIRST_STRIDE * line; at += line) {
        differing |= load_word(previous + at) ^ load_word(image + at);
        differing |= load_word(previous + at + 8) ^ load_word(image + at + 8);
    }
    return differing != 0;
}

/* Set each layer as it would be if all its inputs were zero. */
static void start_from_nothing(const Network *network, Memory memory) {
    memset(memory.outputs, 0, network->unit_count * sizeof(float));
    for (int index = 0; index < network->depth; index++) {
        const Layer *layer = &network->layers[index];
        const size_t channels = (size_t)layer->channels;
        for (size_t place = 0; place < (size_t)(layer->grid * layer->grid); place++) {
            float *sums = memory.sums + layer->grid_at + place * channels;
            memcpy(sums, network->parameters + layer->bias_at, channels * sizeof(float));
        }
    }
}

#if defined(__x86_64__)
#define NAME(name) name##_avx512
#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx2,fma,bmi")))
#include "kernels.h"

#define NAME(name) name##_avx2
#define LANES 8
#define TARGET __attribute__((target("avx2,fma,bmi")))
#include "kernels.h"
#endif

/* Every 64-bit CPU has vectors of four floats: NEON on Arm, and SSE2 on x86. */
#define NAME(name) name##_baseline
#define LANES 4
#define TARGET
#include "kernels.h"

int supported_kernels(const Kernels *found[MAX_KERNELS]) {
    int count = 0;
#if defined(__x86_64__)
    static const Kernels avx512 = {"avx512", advance_avx512, retreat_avx512};
    static const Kernels avx2 = {"avx2", advance_avx2, retreat_avx2};
    static const Kernels baseline = {"sse2", advance_baseline, retreat_baseline};
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi")) {
        if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
            found[count++] = &avx512;
        }
        found[count++] = &avx2;
    }
#elif defined(__aarch64__)
    static const Kernels baseline = {"neon", advance_baseline, retreat_baseline};
#else
    static const Kernels baseline = {"generic", advance_baseline, retreat_baseline};
#endif
    found[count++] = &baseline;
    return count;
}

bool plan_network(Network *network, int image_side, int depth, const int shapes[][3]) {
    if (depth < 1 || depth > MAX_LAYERS || image_side < 1 || image_side > 512 || shapes[0][1] != FIRST_STRIDE) {
        return false;
    }
    *network = (Network){.image_side = image_side, .depth = depth};
    network->image_bytes = (size_t)(image_side * image_side * STACK);

    int side = image_side;
    int input_channels = STACK;
    for (int index = 0; index < depth; index++) {
        const int kernel = shapes[index][0];
        const int stride = shapes[index][1];
        const int channels = shapes[index][2];
        if (stride < 1 || kernel < stride || kernel > side || kernel % stride) {
            return false;
        }
        const int reach = kernel / stride;
        const int64_t rows = (int64_t)stride * stride * input_channels;
        const int64_t columns = (int64_t)reach * reach * channels;
        if (channels < 1 || channels % WIDEST_VECTOR || columns % BLOCK || columns > MAX_COLUMNS || rows > MAX_ROWS) {
            return false;
        }

        Layer *layer = &network->layers[index];
        *layer = (Layer){.stride = stride, .reach = reach, .channels = channels, .input_channels = input_channels};
        layer->side = (side - kernel) / stride + 1;
        layer->cells = layer->side + reach - 1;
        layer->grid = layer->cells + reach - 1;
        layer->rows = (int)rows;
        layer->columns = (int)columns;
        layer->weights_at = network->parameter_count;
        layer->bias_at = layer->weights_at + (size_t)(rows * columns);
        layer->grid_at = network->unit_count;
        layer->marks_at = network->place_count;

        const size_t places = (size_t)(layer->grid * layer->grid);
        network->parameter_count = layer->bias_at + (size_t)channels;
        network->unit_count += places * (size_t)channels;
        network->place_count += places;
        network->feature_count = (size_t)(layer->side * layer->side) * (size_t)channels;
        side = layer->side;
        input_channels = channels;
    }
    return true;
}

/* Return an array with room for `needed` items, or NULL. The old array stays valid if there is no memory. */
static void *grown(void *items, size_t *capacity, size_t needed, size_t item_size) {
    if (needed <= *capacity) {
        return items;
    }
    void *larger = realloc(items, (needed + *capacity) * item_size);
    if (larger) {
        *capacity += needed;
    }
    return larger;
}

bool reserve_image(Tape *tape, const Network *network) {
    /* At worst, every input of every layer changes. */
    const size_t most_changes = tape->change_count + network->image_bytes + network->unit_count;
    Change *changes = grown(tape->changes, &tape->change_capacity, most_changes, sizeof(Change));
    if (!changes) {
        return false;
    }
    tape->changes = changes;

    const size_t most_cells = tape->cell_count + network->place_count + 1;
    Cell *cells = grown(tape->cells, &tape->cell_capacity, most_cells, sizeof(Cell));
    if (!cells) {
        return false;
    }
    tape->cells = cells;
    return true;
}

void free_tape(Tape *tape) {
    free(tape->changes);
    free(tape->cells);
    *tape = (Tape){0};
}

void read_features(const Network *network, Memory memory, bool rectify, float *features) {
    const Layer *last = &network->layers[network->depth - 1];
    const size_t line = (size_t)(last->side * last->channels);
    for (int y = 0; y < last->side; y++) {
        const float *restrict sums = memory.sums + first_unit_of_line(last, y);
        float *restrict out = features + (size_t)y * line;
        for (size_t n = 0; n < line; n++) {
            out[n] = kept_if(sums[n], !rectify | !(sums[n] <= 0));
        }
    }
}

void add_bias_gradients(const Network *network, Gradients gradients) {
    for (int index = 0; index < network->depth; index++) {
        const Layer *layer = &network->layers[index];
        const size_t channels = (size_t)layer->channels;
        float *of_bias = gradients.of_parameters + layer->bias_at;
        for (size_t place = 0; place < (size_t)(layer->grid * layer->grid); place++) {
            for (size_t channel = 0; channel < channels; channel++) {
                of_bias[channel] += gradients.of_sums[layer->grid_at + place * channels + channel];
            }
        }
    }
}
