/* The hot loops. encoder.c includes this once for each instruction set, with these defined:
 *   NAME(x)  x with that set's suffix
 *   LANES    the floats in one of its vectors
 *   TARGET   the attribute that lets the compiler use it
 */

#define Vector NAME(Vector)
#define Lanes NAME(Lanes)
#define INLINE TARGET static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#include "vectors.h"

#include "tanh_layer.h"

/* Add a group's changes to the outputs of a convolution that it reaches, and mark those. */
INLINE void NAME(convolve)(const Network *network, Memory memory, Marks marks, Group group, const float *deltas) {
    const Layer *layer = &network->layers[group.layer];
    const size_t columns = (size_t)layer->columns;
    const float *weights = network->parameters + weights_of(network, group);
    _Alignas(64) float total[MAX_COLUMNS];
    FOR_BLOCKS(sum_rows, columns, weights, group.changed, deltas, total, false)

    const int vectors_across = layer->reach * layer->channels / LANES;
    for (int down = 0; down < layer->reach; down++) {
        Vector *sums = (Vector *)(memory.sums + unit_at(layer, group.y + down, group.x));
        for (int v = 0; v < vectors_across; v++) {
            sums[v] += ((const Vector *)total)[down * vectors_across + v];
        }
        marks[group.layer][group.y + down] |= low_bits(layer->reach) << group.x;
    }
}

/* Put a group on the tape, where its deltas are already, and apply it unless it is the dense layer's. */
INLINE void NAME(record)(const Network *network, Memory memory, Marks marks, Group group, Tape *tape) {
    if (!group.changed) {
        return;
    }
    group.first_delta = (uint32_t)tape->delta_count;
    if (group.layer < network->depth) {
        NAME(convolve)(network, memory, marks, group, tape->deltas + group.first_delta);
    } else {
        uint32_t *latest = &tape->latest[group.y * network->layers[group.layer].cells + group.x];
        group.earlier = *latest;
        *latest = (uint32_t)tape->group_count + 1;
    }
    tape->delta_count += (size_t)__builtin_popcountll(group.changed);
    tape->groups[tape->group_count++] = group;
}

INLINE Vector NAME(normalize)(const Network *network, const uint8_t *image, size_t at) {
    const Vector centred = NAME(from_bytes)(image + at) - *(const Vector *)(network->mean + at);
    return NAME(clamp)(centred * *(const Vector *)(network->scale + at), network->limit);
}

/* Return a bit for each of the first layer's cells that differs, in the line of cells that starts at these pixels. */
INLINE uint64_t NAME(differing_cells)(const Network *network, const uint8_t *previous, const uint8_t *image) {
    const int pixels = network->layers[0].cells * FIRST_STRIDE;
    uint64_t cells = 0;
    for (int next = 0; next < pixels; next += LANES) {
        const int x = next + LANES <= pixels ? next : pixels - LANES;
        Lanes differing = {0}; /* A pixel's four bytes fill one lane. */
        UNROLLED for (int down = 0; down < FIRST_STRIDE; down++) {
            const size_t at = (size_t)(down * network->image_side + x) * STACK;
            __builtin_prefetch((const void *)((uintptr_t)image + at + BYTES_AHEAD));
            differing |= *(const Lanes *)(previous + at) ^ *(const Lanes *)(image + at);
        }
        const uint64_t bits = NAME(nonzero_bits)(differing);
        UNROLLED for (int cell = 0; cell < LANES / FIRST_STRIDE; cell++) {
            const uint64_t differs = (bits >> (cell * FIRST_STRIDE) & low_bits(FIRST_STRIDE)) != 0;
            cells |= differs << (x / FIRST_STRIDE + cell);
        }
    }
    return cells;
}

/* Mark the inputs that have changed in one of the first layer's cells, and list their deltas. */
INLINE void NAME(find_changed_bytes)(
    const Network *network, const uint8_t *previous, const uint8_t *image, Group *group, float *deltas
) {
    const size_t line = (size_t)network->image_side * STACK;
    const size_t corner = group->y * line * FIRST_STRIDE + group->x * (size_t)PIECE;
    UNROLLED for (size_t row = 0; row < GROUP; row += LANES) {
        const size_t at = corner + row / PIECE * line + row % PIECE;
        const Vector before = previous ? NAME(normalize)(network, previous, at) : (Vector){0};
        const Vector now = NAME(normalize)(network, image, at);
        const uint64_t changed = NAME(nonzero_bits)(now != before);
        deltas = NAME(append)(deltas, now - before, changed);
        group->changed |= changed << row;
    }
}

/* Apply the ReLU at the marked places of a later layer's group, mark the inputs that change, and list their deltas. */
INLINE void NAME(find_changed_activations)(
    const Network *network, Memory memory, Marks marks, Group *group, float *deltas
) {
    const Layer *layer = &network->layers[group->layer];
    const Layer *below = layer - 1;
    const int top = below->reach - 1 + group->y * layer->stride;
    const int left = below->reach - 1 + group->x * layer->stride;
    const size_t corner = unit_at(below, top, left);
    const int rows = layer->rows - group->first_piece * PIECE;
    for (int row = 0; row < rows && row < GROUP; row += LANES) {
        const Piece piece = layer->pieces[group->first_piece + row / PIECE];
        const uint64_t is_marked = marks[group->layer - 1][top + piece.down] >> (left + piece.across) & 1;
        const size_t unit = corner + (size_t)(piece.unit + row % PIECE);
        const Vector sums = *(const Vector *)(memory.sums + unit);
        const Vector before = *(const Vector *)(memory.outputs + unit);
        const Lanes is_active = ~(sums <= 0); /* NaN counts as active, so that diverged weights show in the outputs. */
        const Vector now = (Vector)((Lanes)sums & is_active);
        *(Vector *)(memory.outputs + unit) = now;

        const uint64_t changed = NAME(nonzero_bits)((Lanes)now | (Lanes)before) & -is_marked;
        deltas = NAME(append)(deltas, now - before, changed);
        group->changed |= changed << row;
        group->active |= NAME(nonzero_bits)(is_active) << row;
    }
}

TARGET static void NAME(advance)(
    const Network *network, Memory memory, const uint8_t *previous, const uint8_t *image, uint32_t index, Tape *tape
) {
    if (!previous) {
        start_from_nothing(network, memory);
    }
    Marks marks;
    memset(marks, previous ? 0 : 0xff, sizeof marks);

    const int side = network->layers[0].cells;
    for (int y = 0; y < side; y++) {
        const size_t band = (size_t)(y * network->image_side) * FIRST_STRIDE * STACK;
        uint64_t cells = previous ? NAME(differing_cells)(network, previous + band, image + band) : low_bits(side);
        for (; cells; cells &= cells - 1) {
            Group group = {.image = index, .y = (uint8_t)y, .x = (uint8_t)lowest_bit(cells)};
            NAME(find_changed_bytes)(network, previous, image, &group, tape->deltas + tape->delta_count);
            NAME(record)(network, memory, marks, group, tape);
        }
    }

    for (uint8_t depth = 1; depth <= network->depth; depth++) {
        const Layer *layer = &network->layers[depth];
        for (uint8_t y = 0; y < layer->cells; y++) {
            for (uint64_t places = marked_inputs(layer, marks[depth - 1], y); places;) {
                const uint8_t x = (uint8_t)((unsigned)lowest_bit(places) / (unsigned)layer->stride);
                places &= ~low_bits((x + 1) * layer->stride);
                for (uint8_t piece = 0; piece < layer->rows / PIECE; piece += GROUP / PIECE) {
                    Group group = {.image = index, .layer = depth, .y = y, .x = x, .first_piece = piece};
                    NAME(find_changed_activations)(network, memory, marks, &group, tape->deltas + tape->delta_count);
                    NAME(record)(network, memory, marks, group, tape);
                }
            }
        }
    }
}

TARGET static void NAME(apply_dense)(const Network *network, const Tape *tape, float *outputs) {
    const size_t columns = network->output_count;
    for (int cell = 0; cell < dense_cells(network); cell++) {
        for (const Group *group = latest_group(tape, cell); group; group = earlier_group(tape, group)) {
            const float *weights = network->parameters + weights_of(network, *group);
            const float *deltas = tape->deltas + group->first_delta;
            FOR_BLOCKS(sum_rows, columns, weights, group->changed, deltas, outputs + group->image * columns, true)
        }
    }
}

/* A change stays in the pre-activations of every later image. So its weights' gradient is its delta times the running
 * sum of the gradients of the outputs that it reached, and its own gradient is its weights times that sum. */
INLINE void NAME(retreat_dense)(const Network *network, const Tape *tape, Gradients gradients) {
    const size_t columns = network->output_count;
    for (int cell = 0; cell < dense_cells(network); cell++) {
        /* These are two loops because the fastest cache holds a cell's weights or their gradients, but not both. */
        for (const Group *group = latest_group(tape, cell); group; group = earlier_group(tape, group)) {
            float *of_weights = gradients.of_parameters + weights_of(network, *group);
            const float *of_reached = gradients.of_outputs + group->image * columns;
            FOR_BLOCKS(add_to_rows, columns, of_weights, group->changed, tape->deltas + group->first_delta, of_reached)
        }
        for (const Group *group = latest_group(tape, cell); group; group = earlier_group(tape, group)) {
            const float *weights = network->parameters + weights_of(network, *group);
            const float *of_reached = gradients.of_outputs + group->image * columns;
            FOR_BLOCKS(dot_rows, columns, weights, group->changed, of_reached, gradients.of_deltas + group->first_delta)
        }
    }
}

/* Do the same for one group of a convolution. The first layer's deltas need no gradient. */
INLINE void NAME(retreat_convolution)(
    const Network *network, Gradients gradients, Group group, const float *deltas, float *of_deltas
) {
    const Layer *layer = &network->layers[group.layer];
    const int vectors_across = layer->reach * layer->channels / LANES;
    _Alignas(64) float of_reached[MAX_COLUMNS];
    for (int down = 0; down < layer->reach; down++) {
        const Vector *of_sums = (const Vector *)(gradients.of_sums + unit_at(layer, group.y + down, group.x));
        for (int v = 0; v < vectors_across; v++) {
            ((Vector *)of_reached)[down * vectors_across + v] = of_sums[v];
        }
    }

    const size_t columns = (size_t)layer->columns;
    const size_t weights_at = weights_of(network, group);
    FOR_BLOCKS(add_to_rows, columns, gradients.of_parameters + weights_at, group.changed, deltas, of_reached)
    if (group.layer > 0) {
        FOR_BLOCKS(dot_rows, columns, network->parameters + weights_at, group.changed, of_reached, of_deltas)
    }
}

/* An activation holds from one of its changes until the next. So over that time, its gradient is the gradient of the
 * one change less that of the next. */
INLINE void NAME(pass_down)(const Network *network, Gradients gradients, Group group, const float *of_deltas) {
    const Layer *layer = &network->layers[group.layer];
    const Layer *below = layer - 1;
    const int margin = below->reach - 1;
    const size_t corner = unit_at(below, margin + group.y * layer->stride, margin + group.x * layer->stride);
    for (uint64_t changed = group.changed; changed; changed &= changed - 1) {
        const size_t row = lowest_bit(changed);
        const size_t unit = corner + (size_t)layer->pieces[group.first_piece + row / PIECE].unit + row % PIECE;
        const float of_change = *of_deltas++;
        gradients.of_sums[unit] += kept_if(of_change - gradients.of_changes[unit], group.active >> row & 1);
        gradients.of_changes[unit] = of_change;
    }
}

TARGET static void NAME(retreat)(const Network *network, const Tape *tape, Gradients gradients) {
    NAME(retreat_dense)(network, tape, gradients);
    for (size_t index = tape->group_count; index-- > 0;) {
        const Group group = tape->groups[index];
        if (group.layer == network->depth) {
            NAME(pass_down)(network, gradients, group, gradients.of_deltas + group.first_delta);
            continue;
        }
        float of_deltas[GROUP];
        NAME(retreat_convolution)(network, gradients, group, tape->deltas + group.first_delta, of_deltas);
        if (group.layer > 0) {
            NAME(pass_down)(network, gradients, group, of_deltas);
        }
    }
}

#undef FOR_BLOCKS
#undef MOST_VECTORS
#undef UNROLLED
#undef INLINE
#undef Lanes
#undef Vector
#undef NAME
#undef LANES
#undef TARGET
