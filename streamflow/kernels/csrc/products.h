/* A packed matrix, as products.c describes it. */
#pragma once

#include "native.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,fma,f16c")))
#define AVX512 __attribute__((target("avx512f,fma,f16c")))
#define BF16 __attribute__((target("avx512f,avx512bw,avx512vl,avx512bf16,fma,f16c")))

enum { PANEL = 16, NARROW_PANEL = 32 };
/* Of a weight. Sixteen bits are bfloat16 in a narrow panel, and float16 in a wide one. */
enum { INT8, FP8, SIXTEEN_BITS, FLOAT32, INT4 };

typedef struct {
    const char *panels;
    const float *scales; /* of FP8's outputs, padded to whole panels, or of the integers' inputs */
    const float *bias;   /* NULL, or padded to whole panels */
    size depth, outputs;
    size format;
    bool narrow;
    size channels, gap; /* for a convolution: a row is runs of `channels` values, with `gap` between them */
} Matrix;

/* A panel of integers is a run of one of these two structures, with zeros up to a whole block. */
enum { ROTATION = 64, GROUP = 32 };

typedef struct {
    uint16_t scales[NARROW_PANEL];                /* bfloat16 */
    uint8_t codes[ROTATION / 4][NARROW_PANEL][4]; /* 128 stands for zero */
} Int8Block;

typedef struct {
    struct { uint16_t scale, offset; } lines[NARROW_PANEL]; /* bfloat16 */
    uint8_t codes[GROUP / 8][NARROW_PANEL][4]; /* four in the low halves, then four in the high */
} Int4Group;

/* A block of a row of activations, rotated and rounded. */
typedef struct {
    int8_t codes[ROTATION];
    float scale;
    int32_t correction;           /* takes off what the 128 in an Int8Block's codes adds */
    float sums[ROTATION / GROUP]; /* of each group's values, for an Int4Group's offsets */
} RoundedBlock;

/* Multiplies a few rows by the panel at an index, or by the two from there. */
typedef void TileKernel(size rows, void **out, void **x, Matrix matrix, size panel);

/* integer.h, compiled for each instruction set. `multiply` takes up to `tallest` rounded rows. */
typedef struct {
    void (*round_row)(RoundedBlock *out, const void *x, Matrix matrix);
    TileKernel *multiply;
    size tallest;
} IntegerKernels;
extern const IntegerKernels integers_avx2, integers_avx512, integers_vnni;

INLINE bool in_integers(Matrix matrix) { return matrix.format == INT8 || matrix.format == INT4; }
INLINE size rounded_blocks(Matrix matrix) { return in_integers(matrix) ? divided_up(matrix.depth, ROTATION) : 0; }
INLINE size weight_bytes(int format) { return format == FLOAT32 ? 4 : format == SIXTEEN_BITS ? 2 : 1; }
INLINE size panel_width(Matrix matrix) { return matrix.narrow || in_integers(matrix) ? NARROW_PANEL : PANEL; }
INLINE size panel_count(Matrix matrix) { return divided_up(matrix.outputs, panel_width(matrix)); }

INLINE size panel_bytes(Matrix matrix) {
    if (matrix.format == INT8) return rounded_blocks(matrix) * sizeof(Int8Block);
    if (matrix.format == INT4) return rounded_blocks(matrix) * (ROTATION / GROUP) * sizeof(Int4Group);
    return panel_width(matrix) * matrix.depth * weight_bytes(matrix.format);
}

/* FP8's bits, moved to their places in a float16, are its value over 256. The scales make up for that. */
AVX2 INLINE __m256i halves_of_fp8(__m128i weights) { return _mm256_slli_epi16(_mm256_cvtepi8_epi16(weights), 7) & _mm256_set1_epi16(~0x4000); }

AVX2 INLINE __m256 eight_weights(const char *weights, int format) {
    switch (format) {
    case FP8: return _mm256_cvtph_ps(_mm256_castsi256_si128(halves_of_fp8(_mm_loadl_epi64((void *)weights))));
    case SIXTEEN_BITS: return _mm256_cvtph_ps(_mm_loadu_si128((void *)weights));
    default: return _mm256_loadu_ps((void *)weights);
    }
}

AVX512 INLINE __m512 sixteen_weights(const char *weights, int format) {
    switch (format) {
    case FP8: return _mm512_cvtph_ps(halves_of_fp8(_mm_loadu_si128((void *)weights)));
    case SIXTEEN_BITS: return _mm512_cvtph_ps(_mm256_loadu_si256((void *)weights));
    default: return _mm512_loadu_ps(weights);
    }
}

/* Scales a panel's sums, adds its bias, and writes those that the row has room for. */
AVX512 INLINE void store_sums(float *row, __m512 sums, Matrix matrix, size column) {
    size count = matrix.outputs - column;
    if (count <= 0) return;
    __m512 scales = matrix.scales ? _mm512_loadu_ps(matrix.scales + column) : _mm512_set1_ps(1);
    sums = _mm512_fmadd_ps(sums, scales, matrix.bias ? _mm512_loadu_ps(matrix.bias + column) : _mm512_setzero_ps());
    _mm512_mask_storeu_ps(row + column, count < PANEL ? (1u << count) - 1 : -1u, sums);
}

/* The same for a narrow panel, which has no scales. */
BF16 INLINE void store_narrow_sums(uint16_t *row, __m512 low, __m512 high, Matrix matrix, size column) {
    size count = matrix.outputs - column;
    __m512 sums[2] = {low, high};
    for (int side = 0; matrix.bias && side < 2; side++) sums[side] += _mm512_loadu_ps(matrix.bias + column + 16 * side);
    _mm512_mask_storeu_epi16(row + column, count < NARROW_PANEL ? (1u << count) - 1 : -1u, (__m512i)_mm512_cvtne2ps_pbh(sums[1], sums[0]));
}

/* Every thread of an OpenMP team calls these, and none waits for the others. The first chooses a
 * kernel. The others return false if they leave the product to it. */
void multiply(size rows, void **out, void **x, Matrix matrix);
bool multiply_in_blocks(size rows, void **out, void **x, Matrix matrix);
bool multiply_on_amx(size rows, void **out, void **x, Matrix matrix);
#endif
