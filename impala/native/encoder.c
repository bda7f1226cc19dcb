/* The layout of a network's arrays, and its kernels for each instruction set. encoder.h explains the method. */

#include "encoder.h"

#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define BYTES_AHEAD 4096 /* How far ahead of the comparison an image is fetched from memory. */

typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));

/* For each line of each convolution's grid, a bit for each place whose pre-activations this image has changed. */
typedef uint64_t Marks[MAX_CONVOLUTIONS][MAX_GRID];

/* A matrix that may be the transpose of a contiguous one. */
typedef struct {
    const float *first;
    size_t rows;
    size_t columns;
    size_t row_step;
    size_t column_step;
} Strided;

static inline uint64_t low_bits(int count) {
    return ((uint64_t)1 << count) - 1;
}

static inline size_t lowest_bit(uint64_t bits) {
    return (size_t)__builtin_ctzll(bits);
}

/* Return the first pre-activation of a place in a convolution's grid. */
static inline size_t unit_at(const Layer *layer, int y, int x) {
    return layer->grid_at + (size_t)((y * layer->grid + x) * layer->channels);
}

/* Return a bit for each column of places that has a marked place within one line of a layer's cells. */
static inline uint64_t marked_inputs(const Layer *layer, const uint64_t *marks_below, int y) {
    const int margin = layer[-1].reach - 1;
    uint64_t places = 0;
    for (int down = 0; down < layer->stride; down++) {
        places |= marks_below[margin + y * layer->stride + down];
    }
    return places >> margin & low_bits(layer->cells * layer->stride);
}

/* Return where a group's rows start in the parameters. */
static inline size_t weights_of(const Network *network, Group group) {
    const Layer *layer = &network->layers[group.layer];
    const int cell = group.layer == network->depth ? group.y * layer->cells + group.x : 0;
    return layer->weights_at + (size_t)(cell * layer->rows + group.first_piece * PIECE) * (size_t)layer->columns;
}

static inline int dense_cells(const Network *network) {
    const int side = network->layers[network->depth].cells;
    return side * side;
}

/* Follow a link in the list of a dense cell's groups. They lie far apart, so the one after is fetched ahead. */
static inline const Group *linked_group(const Tape *tape, uint32_t link) {
    if (!link) {
        return NULL;
    }
    const Group *group = &tape->groups[link - 1];
    if (group->earlier) {
        __builtin_prefetch(&tape->groups[group->earlier - 1]);
    }
    return group;
}

static inline const Group *latest_group(const Tape *tape, int cell) {
    return linked_group(tape, tape->latest[cell]);
}

static inline const Group *earlier_group(const Tape *tape, const Group *group) {
    return linked_group(tape, group->earlier);
}

/* Return the value or zero, in a way that the compiler cannot turn into a branch. */
static inline float kept_if(float value, bool is_kept) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits &= -(uint32_t)is_kept;
    memcpy(&value, &bits, sizeof bits);
    return value;
}

/* Set each convolution as it would be if all its inputs were zero. */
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
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx2,fma,bmi,popcnt")))
#include "kernels.h"

#define NAME(name) name##_avx2
#define LANES 8
#define TARGET __attribute__((target("avx2,fma,bmi,popcnt")))
#include "kernels.h"
#endif

/* Every 64-bit CPU has vectors of four floats: NEON on Arm, and SSE2 on x86. */
#define NAME(name) name##_baseline
#define LANES 4
#define TARGET
#include "kernels.h"

#define KERNELS(name, set) \
    {name, advance_##set, apply_dense_##set, retreat_##set, tanh_forward_##set, tanh_backward_##set}

int supported_kernels(const Kernels *found[MAX_KERNELS]) {
    int count = 0;
#if defined(__x86_64__)
    static const Kernels avx512 = KERNELS("avx512", avx512);
    static const Kernels avx2 = KERNELS("avx2", avx2);
    static const Kernels baseline = KERNELS("sse2", baseline);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi")) {
        if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
            found[count++] = &avx512;
        }
        found[count++] = &avx2;
    }
#elif defined(__aarch64__)
    static const Kernels baseline = KERNELS("neon", baseline);
#else
    static const Kernels baseline = KERNELS("generic", baseline);
#endif
    found[count++] = &baseline;
    return count;
}

/* Give a layer its place in the parameters, and say where its inputs are. The dense layer has many `weight_sets`. */
static void place_layer(Network *network, int index, size_t weight_sets) {
    Layer *layer = &network->layers[index];
    layer->bias_at = network->parameter_count;
    layer->weights_at = layer->bias_at + (size_t)layer->channels;
    network->parameter_count = layer->weights_at + weight_sets * (size_t)layer->rows * (size_t)layer->columns;
    network->group_count += (size_t)(layer->cells * layer->cells * ((layer->rows + GROUP - 1) / GROUP));
    if (index == 0) {
        return;
    }
    const Layer *below = layer - 1;
    for (int row = 0; row < layer->rows; row += PIECE) {
        const int down = row / below->channels / layer->stride;
        const int across = row / below->channels % layer->stride;
        const int unit = (down * below->grid + across) * below->channels + row % below->channels;
        layer->pieces[row / PIECE] = (Piece){down, across, unit};
    }
}

static bool plan_convolution(Network *network, int index, int kernel, int stride, int channels) {
    Layer *layer = &network->layers[index];
    const int input_side = index ? layer[-1].side : network->image_side;
    const int input_channels = index ? layer[-1].channels : STACK;
    if (stride < 1 || kernel < stride || kernel > input_side || kernel % stride) {
        return false;
    }
    if (channels < 1 || channels > MAX_COLUMNS || channels % PIECE) {
        return false;
    }
    *layer = (Layer){.stride = stride, .reach = kernel / stride, .channels = channels};
    layer->side = (input_side - kernel) / stride + 1;
    layer->cells = layer->side + layer->reach - 1;
    layer->grid = layer->cells + layer->reach - 1;
    layer->rows = stride * stride * input_channels;
    layer->columns = layer->reach * layer->reach * channels;
    layer->grid_at = network->unit_count;
    if (layer->grid > MAX_GRID || layer->rows > MAX_PIECES * PIECE) {
        return false;
    }
    if (layer->columns % BLOCK || layer->columns > MAX_COLUMNS) {
        return false;
    }
    network->unit_count += (size_t)(layer->grid * layer->grid * channels);
    place_layer(network, index, 1);
    return true;
}

bool plan_network(Network *network, int image_side, int depth, const int shapes[][3], int outputs) {
    if (depth < 1 || depth > MAX_CONVOLUTIONS || shapes[0][1] != FIRST_STRIDE) {
        return false;
    }
    if (image_side < PIECE || image_side > MAX_GRID * FIRST_STRIDE || outputs < 1 || outputs % BLOCK) {
        return false;
    }
    *network = (Network){.image_side = image_side, .depth = depth, .output_count = (size_t)outputs};
    network->image_bytes = (size_t)(image_side * image_side * STACK);
    for (int index = 0; index < depth; index++) {
        if (!plan_convolution(network, index, shapes[index][0], shapes[index][1], shapes[index][2])) {
            return false;
        }
    }

    const Layer *last = &network->layers[depth - 1];
    if (last->channels > GROUP || last->side * last->side > MAX_DENSE_CELLS) {
        return false;
    }
    network->layers[depth] =
        (Layer){.stride = 1, .channels = outputs, .cells = last->side, .rows = last->channels, .columns = outputs};
    place_layer(network, depth, (size_t)dense_cells(network));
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
    const size_t most_deltas = tape->delta_count + network->group_count * GROUP;
    if (most_deltas > UINT32_MAX) {
        return false;
    }
    float *deltas = grown(tape->deltas, &tape->delta_capacity, most_deltas, sizeof(float));
    if (!deltas) {
        return false;
    }
    tape->deltas = deltas;

    Group *groups = grown(tape->groups, &tape->group_capacity, tape->group_count + network->group_count, sizeof(Group));
    if (!groups) {
        return false;
    }
    tape->groups = groups;
    return true;
}

void free_tape(Tape *tape) {
    free(tape->deltas);
    free(tape->groups);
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

static inline void transpose_quads(const float *source, size_t source_stride, float *target, size_t target_stride) {
    const Quad a = *(const Quad *)source;
    const Quad b = *(const Quad *)(source + source_stride);
    const Quad c = *(const Quad *)(source + 2 * source_stride);
    const Quad d = *(const Quad *)(source + 3 * source_stride);
    const Quad ab_left = {a[0], b[0], a[1], b[1]};
    const Quad ab_right = {a[2], b[2], a[3], b[3]};
    const Quad cd_left = {c[0], d[0], c[1], d[1]};
    const Quad cd_right = {c[2], d[2], c[3], d[3]};
    *(Quad *)target = (Quad){ab_left[0], ab_left[1], cd_left[0], cd_left[1]};
    *(Quad *)(target + target_stride) = (Quad){ab_left[2], ab_left[3], cd_left[2], cd_left[3]};
    *(Quad *)(target + 2 * target_stride) = (Quad){ab_right[0], ab_right[1], cd_right[0], cd_right[1]};
    *(Quad *)(target + 3 * target_stride) = (Quad){ab_right[2], ab_right[3], cd_right[2], cd_right[3]};
}

/* It goes in tiles, so that each cache line is read or written whole. */
void transpose_matrix(const float *source, size_t rows, size_t columns, float *target) {
    if (rows % PIECE || columns % PIECE) {
        for (size_t x = 0; x < columns; x++) {
            for (size_t y = 0; y < rows; y++) {
                target[x * rows + y] = source[y * columns + x];
            }
        }
        return;
    }
    for (size_t top = 0; top < rows; top += PIECE) {
        for (size_t x = 0; x < columns; x += 4) {
            for (size_t y = top; y < top + PIECE; y += 4) {
                transpose_quads(source + y * columns + x, columns, target + x * rows + y, rows);
            }
        }
    }
}
