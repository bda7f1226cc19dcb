/* The hot loops. encoder.c includes this once for each instruction set, with these defined:
 *   NAME(x)  x with that set's suffix
 *   LANES    the floats in one of its vectors
 *   TARGET   the attribute that lets the compiler use it
 */

typedef float NAME(Vector) __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define Vector NAME(Vector)
#define INLINE TARGET static inline __attribute__((always_inline))

/* Add a cell's changes to the outputs that it reaches, and mark those. */
INLINE void NAME(apply)(const Network *network, Memory memory, uint8_t *marks, Cell cell, const Change *changes) {
    const Layer *layer = &network->layers[cell.layer];
    const float *weights = network->parameters + layer->weights_at;
    const size_t columns = (size_t)layer->columns;
    _Alignas(64) float total[MAX_COLUMNS];

    for (size_t column = 0; column < columns; column += BLOCK) {
        Vector sums[BLOCK / LANES] = {0};
        for (int n = 0; n < cell.count; n++) {
            const Vector *row = (const Vector *)(weights + changes[n].row * columns + column);
#pragma GCC unroll 16
            for (int v = 0; v < BLOCK / LANES; v++) {
                sums[v] += changes[n].delta * row[v];
            }
        }
#pragma GCC unroll 16
        for (int v = 0; v < BLOCK / LANES; v++) {
            ((Vector *)(total + column))[v] = sums[v];
        }
    }

    const int vectors_across = layer->reach * layer->channels / LANES;
    for (int down = 0; down < layer->reach; down++) {
        const size_t place = place_of(layer, cell.y + down, cell.x);
        Vector *sums = (Vector *)(memory.sums + layer->grid_at + place * (size_t)layer->channels);
        for (int v = 0; v < vectors_across; v++) {
            sums[v] += ((const Vector *)total)[down * vectors_across + v];
        }
        for (int across = 0; across < layer->reach; across++) {
            marks[layer->marks_at + place + (size_t)across] = 1;
        }
    }
}

INLINE void NAME(record)(const Network *network, Memory memory, uint8_t *marks, Cell cell, Tape *tape) {
    if (cell.count == 0) {
        return;
    }
    NAME(apply)(network, memory, marks, cell, tape->changes + tape->change_count);
    tape->change_count += cell.count;
    tape->cells[tape->cell_count++] = cell;
}

INLINE float NAME(normalize)(const Network *network, const uint8_t *image, size_t at) {
    const float value = ((float)image[at] - network->mean[at]) * network->scale[at];
    const float capped = value < network->limit ? value : network->limit;
    return capped > -network->limit ? capped : -network->limit;
}

/* List the bytes of one of the first layer's cells that differ between two images, comparing eight at a time. */
INLINE int NAME(changed_bytes)(
    const Network *network, const uint8_t *previous, const uint8_t *image, size_t corner, Change *changes
) {
    const size_t line = (size_t)network->image_side * STACK;
    int count = 0;
    for (int word = 0; word < FIRST_STRIDE * CELL_LINE / 8; word++) {
        const size_t start = corner + (size_t)(word * 8 / CELL_LINE) * line + (size_t)(word * 8 % CELL_LINE);
        uint64_t differing = previous ? load_word(previous + start) ^ load_word(image + start) : UINT64_MAX;
        while (differing) {
            const int byte = __builtin_ctzll(differing) / 8;
            differing &= ~((uint64_t)0xff << (8 * byte));
            const size_t at = start + (size_t)byte;
            const float before = previous ? NAME(normalize)(network, previous, at) : 0;
            changes[count].delta = NAME(normalize)(network, image, at) - before;
            changes[count].row = (uint16_t)(word * 8 + byte);
            count++;
        }
    }
    return count;
}

/* Apply the ReLU at the marked places within one cell of a later layer, and list the activations that changed. */
INLINE int NAME(changed_activations)(
    const Network *network, Memory memory, const uint8_t *marks, Cell cell, Change *changes
) {
    const Layer *layer = &network->layers[cell.layer];
    const Layer *below = layer - 1;
    int count = 0;
    for (int down = 0; down < layer->stride; down++) {
        for (int across = 0; across < layer->stride; across++) {
            const size_t place = input_place(layer, cell, down, across);
            if (!marks[below->marks_at + place]) {
                continue;
            }
            const size_t unit = below->grid_at + place * (size_t)below->channels;
            const float *restrict sums = memory.sums + unit;
            float *restrict outputs = memory.outputs + unit;
            const int first_row = (down * layer->stride + across) * below->channels;
            for (int channel = 0; channel < below->channels; channel++) {
                /* There is no branch here, because whether a unit is active cannot be predicted. NaN counts as active,
                 * so that diverged weights show in the features. */
                const bool is_active = !(sums[channel] <= 0);
                const float output = kept_if(sums[channel], is_active);
                const float before = outputs[channel];
                outputs[channel] = output;
                changes[count] = (Change){output - before, (uint16_t)(first_row + channel), is_active};
                count += is_active | (before != 0);
            }
        }
    }
    return count;
}

TARGET static void NAME(advance)(
    const Network *network, Memory memory, uint8_t *marks, const uint8_t *previous, const uint8_t *image, Tape *tape
) {
    if (!previous) {
        start_from_nothing(network, memory);
    }
    memset(marks, previous == NULL, network->place_count);
    tape->cells[tape->cell_count++] = (Cell){0};

    const size_t band = (size_t)network->image_side * STACK * FIRST_STRIDE;
    for (int y = 0; y < network->layers[0].cells; y++) {
        if (previous && memcmp(previous + (size_t)y * band, image + (size_t)y * band, band) == 0) {
            continue;
        }
        for (int x = 0; x < network->layers[0].cells; x++) {
            const size_t corner = (size_t)y * band + (size_t)x * CELL_LINE;
            if (previous && !cell_differs(network, previous + corner, image + corner)) {
                continue;
            }
            const int count = NAME(changed_bytes)(network, previous, image, corner, tape->changes + tape->change_count);
            NAME(record)(network, memory, marks, (Cell){0, (uint8_t)y, (uint8_t)x, (uint16_t)count}, tape);
        }
    }

    for (int index = 1; index < network->depth; index++) {
        for (int y = 0; y < network->layers[index].cells; y++) {
            for (int x = 0; x < network->layers[index].cells; x++) {
                Cell cell = {(uint8_t)index, (uint8_t)y, (uint8_t)x, 0};
                Change *changes = tape->changes + tape->change_count;
                cell.count = (uint16_t)NAME(changed_activations)(network, memory, marks, cell, changes);
                NAME(record)(network, memory, marks, cell, tape);
            }
        }
    }
}

/* A change stays in the pre-activations of every later image, so its weights' gradient is the change times the running
 * sum of the gradients of the outputs that it reached. */
INLINE void NAME(add_weight_gradients)(
    const Layer *layer, Gradients gradients, Cell cell, const Change *changes, const float *of_reached
) {
    float *of_weights = gradients.of_parameters + layer->weights_at;
    const size_t columns = (size_t)layer->columns;
    for (size_t column = 0; column < columns; column += BLOCK) {
        Vector reached[BLOCK / LANES];
#pragma GCC unroll 16
        for (int v = 0; v < BLOCK / LANES; v++) {
            reached[v] = ((const Vector *)(of_reached + column))[v];
        }
        for (int n = 0; n < cell.count; n++) {
            Vector *row = (Vector *)(of_weights + changes[n].row * columns + column);
            const float delta = changes[n].delta;
#pragma GCC unroll 16
            for (int v = 0; v < BLOCK / LANES; v++) {
                row[v] += delta * reached[v];
            }
        }
    }
}

INLINE float NAME(dot)(const float *left, const float *right, int columns) {
    Vector even = {0};
    Vector odd = {0};
    for (int v = 0; v < columns / LANES; v += 2) {
        even += ((const Vector *)left)[v] * ((const Vector *)right)[v];
        odd += ((const Vector *)left)[v + 1] * ((const Vector *)right)[v + 1];
    }
    const union {
        Vector whole;
        Quad quads[LANES / 4];
    } sum = {even + odd};
    Quad quad = sum.quads[0];
#pragma GCC unroll 4
    for (int n = 1; n < LANES / 4; n++) {
        quad += sum.quads[n];
    }
    return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

/* An activation holds from one of its changes until the next. So over that time, its gradient is the gradient of the
 * one change less that of the next. */
INLINE void NAME(add_input_gradients)(
    const Network *network, Gradients gradients, Cell cell, const Change *changes, const float *of_reached
) {
    const Layer *layer = &network->layers[cell.layer];
    const Layer *below = layer - 1;
    const float *weights = network->parameters + layer->weights_at;
    const int rows_across = layer->stride * below->channels;
    int down = 0;
    for (int n = 0; n < cell.count; n++) {
        const Change change = changes[n];
        while (change.row >= (down + 1) * rows_across) { /* The rows of a cell's changes only rise. */
            down++;
        }
        const size_t first = below->grid_at + input_place(layer, cell, down, 0) * (size_t)below->channels;
        const size_t unit = first + (size_t)(change.row - down * rows_across);
        const float of_change = NAME(dot)(weights + change.row * (size_t)layer->columns, of_reached, layer->columns);
        gradients.of_sums[unit] += kept_if(of_change - gradients.of_changes[unit], change.is_active);
        gradients.of_changes[unit] = of_change;
    }
}

TARGET static void NAME(retreat)(
    const Network *network, Gradients gradients, const float *features, const float *of_features, Tape *tape
) {
    const Layer *last = &network->layers[network->depth - 1];
    const size_t line = (size_t)(last->side * last->channels);
    for (int y = 0; y < last->side; y++) {
        float *restrict of_sums = gradients.of_sums + first_unit_of_line(last, y);
        for (size_t n = 0, at = (size_t)y * line; n < line; n++, at++) {
            of_sums[n] += kept_if(of_features[at], features[at] != 0);
        }
    }

    _Alignas(64) float of_reached[MAX_COLUMNS];
    for (Cell cell = tape->cells[--tape->cell_count]; cell.count; cell = tape->cells[--tape->cell_count]) {
        const Layer *layer = &network->layers[cell.layer];
        const int vectors_across = layer->reach * layer->channels / LANES;
        for (int down = 0; down < layer->reach; down++) {
            const size_t unit = layer->grid_at + place_of(layer, cell.y + down, cell.x) * (size_t)layer->channels;
            for (int v = 0; v < vectors_across; v++) {
                ((Vector *)of_reached)[down * vectors_across + v] = ((const Vector *)(gradients.of_sums + unit))[v];
            }
        }
        tape->change_count -= cell.count;
        const Change *changes = tape->changes + tape->change_count;
        NAME(add_weight_gradients)(layer, gradients, cell, changes, of_reached);
        if (cell.layer > 0) {
            NAME(add_input_gradients)(network, gradients, cell, changes, of_reached);
        }
    }
}

#undef INLINE
#undef Vector
#undef NAME
#undef LANES
#undef TARGET
