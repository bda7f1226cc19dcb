/* Arithmetic on vectors and on chosen rows of a matrix. kernels.h includes this once for each instruction set. */

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Lanes __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

INLINE Vector NAME(choose)(Lanes condition, Vector if_true, Vector if_false) {
    return (Vector)((condition & (Lanes)if_true) | (~condition & (Lanes)if_false));
}

/* NaN stays NaN. */
INLINE Vector NAME(clamp)(Vector vector, float limit) {
    const Vector highest = (Vector){0} + limit;
    const Vector capped = NAME(choose)(vector > highest, highest, vector);
    return NAME(choose)(capped < -highest, -highest, capped);
}

/* Return a bit for each lane that is not zero. */
INLINE uint64_t NAME(nonzero_bits)(Lanes lanes) {
#if LANES == 16
    return _mm512_test_epi32_mask((__m512i)lanes, (__m512i)lanes);
#elif LANES == 8
    return (unsigned)_mm256_movemask_ps((__m256)(lanes != 0));
#else
    const Lanes bits = (lanes != 0) & (Lanes){1, 2, 4, 8};
    return (unsigned)(bits[0] | bits[1] | bits[2] | bits[3]);
#endif
}

INLINE Vector NAME(from_bytes)(const uint8_t *bytes) {
#if LANES == 16
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i_u *)bytes)));
#elif LANES == 8
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i_u *)bytes)));
#else
    return __builtin_convertvector((Lanes){bytes[0], bytes[1], bytes[2], bytes[3]}, Vector);
#endif
}

INLINE float NAME(sum_of_lanes)(Vector vector) {
#if LANES == 16
    return _mm512_reduce_add_ps(vector);
#elif LANES == 8
    const Quad quad = _mm256_castps256_ps128(vector) + _mm256_extractf128_ps(vector, 1);
    return (quad[0] + quad[2]) + (quad[1] + quad[3]);
#else
    return (vector[0] + vector[2]) + (vector[1] + vector[3]);
#endif
}

/* Append the lanes that `bits` marks to a list, and return its new end. This may write a whole vector. */
INLINE float *NAME(append)(float *end, Vector vector, uint64_t bits) {
#if LANES == 16
    *(Vector *)end = _mm512_maskz_compress_ps((__mmask16)bits, vector);
    return end + __builtin_popcountll(bits);
#else
    /* There is no branch here, because which lanes are marked cannot be predicted. */
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        *end = vector[lane];
        end += bits >> lane & 1;
    }
    return end;
#endif
}

/* The rest works on the rows of a matrix that `chosen` marks. It takes as many columns at a time as the registers hold,
 * and the number of their vectors has to be a constant, hence the macro. */
#define MOST_VECTORS (LANES == 16 ? 16 : 8)
#define FOR_BLOCKS(function, columns, ...)                                                                             \
    for (size_t at = 0; at < (columns);) {                                                                             \
        if ((columns) - at >= MOST_VECTORS * LANES) {                                                                  \
            NAME(function)(MOST_VECTORS, at, columns, __VA_ARGS__);                                                    \
            at += MOST_VECTORS * LANES;                                                                                \
        } else if ((columns) - at >= 8 * LANES) {                                                                      \
            NAME(function)(8, at, columns, __VA_ARGS__);                                                               \
            at += 8 * LANES;                                                                                           \
        } else {                                                                                                       \
            NAME(function)(4, at, columns, __VA_ARGS__);                                                               \
            at += 4 * LANES;                                                                                           \
        }                                                                                                              \
    }

/* Add up the rows, each times its factor, and add that to `total` or else store it there. */
INLINE void NAME(sum_rows)(
    int vectors, size_t at, size_t columns, const float *matrix, uint64_t chosen, const float *factors, float *total,
    bool adds
) {
    Vector *target = (Vector *)(total + at);
    Vector sums[MOST_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) {
        sums[v] = adds ? target[v] : (Vector){0};
    }
    for (; chosen; chosen &= chosen - 1) {
        const Vector *row = (const Vector *)(matrix + lowest_bit(chosen) * columns + at);
        const float factor = *factors++;
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[v] += factor * row[v];
        }
    }
    UNROLLED for (int v = 0; v < vectors; v++) {
        target[v] = sums[v];
    }
}

/* Add to each row its factor times `addend`. */
INLINE void NAME(add_to_rows)(
    int vectors, size_t at, size_t columns, float *matrix, uint64_t chosen, const float *factors, const float *addend
) {
    Vector held[MOST_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) {
        held[v] = ((const Vector *)(addend + at))[v];
    }
    for (; chosen; chosen &= chosen - 1) {
        Vector *row = (Vector *)(matrix + lowest_bit(chosen) * columns + at);
        const float factor = *factors++;
        UNROLLED for (int v = 0; v < vectors; v++) {
            row[v] += factor * held[v];
        }
    }
}

/* List each row's dot product with `other`. */
INLINE void NAME(dot_rows)(
    int vectors, size_t at, size_t columns, const float *matrix, uint64_t chosen, const float *other, float *products
) {
    Vector held[MOST_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) {
        held[v] = ((const Vector *)(other + at))[v];
    }
    for (; chosen; chosen &= chosen - 1, products++) {
        const Vector *row = (const Vector *)(matrix + lowest_bit(chosen) * columns + at);
        Vector even = row[0] * held[0];
        Vector odd = row[1] * held[1];
        UNROLLED for (int v = 2; v < vectors; v += 2) {
            even += row[v] * held[v];
            odd += row[v + 1] * held[v + 1];
        }
        const float product = NAME(sum_of_lanes)(even + odd);
        *products = at == 0 ? product : *products + product;
    }
}
