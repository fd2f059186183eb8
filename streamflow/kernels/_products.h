/* A packed matrix, as _products.c describes it. */
#include "_native.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX512 __attribute__((target("avx512f")))
#define BF16 __attribute__((target("avx512f,avx512bw,avx512vl,avx512bf16")))

enum { PANEL = 16, NARROW_PANEL = 32 };

typedef struct {
    const char *panels;
    const float *scales, *bias; /* each NULL, or padded to whole panels */
    size depth, outputs;
    size bytes; /* of one weight */
    bool narrow;
    size channels, gap; /* for a convolution: a row is runs of `channels` values, with `gap` between them */
} Matrix;

INLINE size least(size a, size b) { return a < b ? a : b; }
INLINE size panel_width(Matrix matrix) { return matrix.narrow ? NARROW_PANEL : PANEL; }
INLINE size panel_count(Matrix matrix) { return (matrix.outputs + panel_width(matrix) - 1) / panel_width(matrix); }
INLINE size panel_bytes(Matrix matrix) { return panel_width(matrix) * matrix.depth * matrix.bytes; }

AVX512 INLINE __m512 from_bytes(const char *weights) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((void *)weights))); }
AVX512 INLINE __m512 sixteen_weights(const char *weights, int bytes) {
    return bytes == 1 ? from_bytes(weights) : bytes == 2 ? _mm512_cvtph_ps(_mm256_loadu_si256((void *)weights)) : _mm512_loadu_ps(weights);
}

/* Scales a panel's sums, adds its bias, and writes those that the row has room for. */
AVX512 INLINE void store_sums(float *row, __m512 sums, Matrix matrix, size column) {
    size count = matrix.outputs - column;
    if (count <= 0) return;
    __m512 scales = matrix.scales ? _mm512_loadu_ps(matrix.scales + column) : _mm512_set1_ps(1);
    sums = _mm512_fmadd_ps(sums, scales, matrix.bias ? _mm512_loadu_ps(matrix.bias + column) : _mm512_setzero_ps());
    _mm512_mask_storeu_ps(row + column, count < PANEL ? (1u << count) - 1 : -1u, sums);
}

/* Every thread of a team calls it. False if the product is too small to gain. */
bool multiply_in_blocks(size rows, void **out, void **x, Matrix matrix);
#endif
