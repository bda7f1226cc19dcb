/* A small linear layer with a tanh, which torch would spend more time calling than computing. kernels.h includes this
 * once for each instruction set. */

#define TILE_ROWS 4
#define TILE_VECTORS (LANES == 16 ? 4 : 2)

/* Fill `product` with left × right, where the last two are contiguous and have a multiple of BLOCK columns. */
TARGET static void NAME(multiply)(Strided left, const float *right, size_t columns, float *product) {
    for (size_t top = 0; top < left.rows; top += TILE_ROWS) {
        size_t rows[TILE_ROWS]; /* The last tile repeats the last row if it has too few. */
        for (size_t r = 0; r < TILE_ROWS; r++) {
            rows[r] = top + r < left.rows ? top + r : left.rows - 1;
        }
        for (size_t at = 0; at < columns; at += TILE_VECTORS * LANES) {
            Vector sums[TILE_ROWS][TILE_VECTORS] = {0};
            for (size_t k = 0; k < left.columns; k++) {
                const Vector *line = (const Vector *)(right + k * columns + at);
                UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
                    const float factor = left.first[rows[r] * left.row_step + k * left.column_step];
                    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                        sums[r][v] += factor * line[v];
                    }
                }
            }
            UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                    ((Vector *)(product + rows[r] * columns + at))[v] = sums[r][v];
                }
            }
        }
    }
}

/* This is 1 - 2 / (exp(2x) + 1). The exponential is a power of two, times a short series for what is left over. */
INLINE Vector NAME(tanh)(Vector x) {
    const float log_of_two = 0.69314718f;
    const Vector exponent = NAME(clamp)(x, 10) * (2 / log_of_two);
    const Vector rounder = (Vector){0} + 0x1.8p23f; /* Adding it leaves the nearest whole number in the lowest bits. */
    const Lanes whole = (Lanes)(exponent + rounder) - (Lanes)rounder;
    const Vector rest = (exponent - __builtin_convertvector(whole, Vector)) * log_of_two;
    Vector series = (Vector){0} + 1;
    UNROLLED for (int term = 6; term > 0; term--) {
        series = 1 + series * rest * (1 / (float)term);
    }
    const Vector power = (Vector)(((whole + 127) & 0xff) << 23);
    return 1 - 2 / (series * power + 1);
}

TARGET static void NAME(tanh_forward)(TanhLayer layer, const float *transposed_weights, const float *bias, float *y) {
    NAME(multiply)((Strided){layer.x, layer.rows, layer.inputs, layer.inputs, 1}, transposed_weights, layer.units, y);
    for (size_t row = 0; row < layer.rows; row++) {
        Vector *sums = (Vector *)(y + row * layer.units);
        for (size_t v = 0; v < layer.units / LANES; v++) {
            sums[v] = NAME(tanh)(sums[v] + ((const Vector *)bias)[v]);
        }
    }
}

TARGET static void NAME(tanh_backward)(TanhLayer layer, const float *y, const float *of_y, TanhGradients gradients) {
    memset(gradients.of_bias, 0, layer.units * sizeof(float));
    for (size_t row = 0; row < layer.rows; row++) {
        for (size_t unit = 0, at = row * layer.units; unit < layer.units; unit += LANES, at += LANES) {
            const Vector output = *(const Vector *)(y + at);
            const Vector of_sum = *(const Vector *)(of_y + at) * (1 - output * output);
            *(Vector *)(gradients.of_sums + at) = of_sum;
            *(Vector *)(gradients.of_bias + unit) += of_sum;
        }
    }
    const Strided transposed_x = {layer.x, layer.inputs, layer.rows, 1, layer.inputs};
    NAME(multiply)(transposed_x, gradients.of_sums, layer.units, gradients.of_transposed_weights);
    if (gradients.of_x) {
        const Strided of_sums = {gradients.of_sums, layer.rows, layer.units, layer.units, 1};
        NAME(multiply)(of_sums, layer.weights, layer.inputs, gradients.of_x);
    }
}

#undef TILE_VECTORS
#undef TILE_ROWS
