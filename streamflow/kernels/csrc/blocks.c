/* Large float32 products with AVX-512, which are bound by arithmetic and not by reading the weights.
 *
 * A block of weights is widened once and stays in the second cache, while a tile of rows at a time stays in the first.
 * The sums run in the same order as those of products.c, so the two give the same bits.
 */
#include "products.h"

#if defined(__x86_64__)
#include <omp.h>

/* A strip is two panels. PITCH keeps a tile's rows out of each other's cache sets. */
enum { STRIP = 2 * PANEL, STRIPS = 4, DEEP = 512, HIGH = 12, MAX_TILES = 48, PITCH = DEEP + 16, LINE = 16, AHEAD = 8 };
enum { MIN_ROWS = 192, MIN_WEIGHTS = 1 << 20 };

typedef struct {
    __m512 weights[STRIPS][DEEP][2], sums[MAX_TILES][STRIPS][HIGH][2];
    float x[HIGH][PITCH];
} Scratch;
_Static_assert(sizeof(Scratch) <= SCRATCH_BYTES, "the scratch is too small");

#define EACH_SUM _Pragma("GCC unroll 12") for (int row = 0; row < HIGH; row++) for (int side = 0; side < 2; side++)

AVX512 static void accumulate(__m512 (*sums)[2], float (*x)[PITCH], __m512 (*weights)[2], size depth, bool fresh) {
    __m512 held[HIGH][2];
    EACH_SUM held[row][side] = fresh ? _mm512_setzero_ps() : sums[row][side];
    for (size i = 0; i < depth; i++) {
        for (int side = 0; side < 2; side++) __builtin_prefetch(&weights[i + AHEAD][side]);
        EACH_SUM held[row][side] = _mm512_fmadd_ps(_mm512_set1_ps(x[row][i]), weights[i][side], held[row][side]);
    }
    EACH_SUM sums[row][side] = held[row][side];
}

AVX512 static void widen(__m512 (*out)[2], Matrix matrix, size strip, size start, size depth) {
    const char *panels[2];
    for (int side = 0; side < 2; side++) panels[side] = matrix.panels + min(2 * strip + side, panel_count(matrix) - 1) * panel_bytes(matrix);
    for (size i = 0; i < depth; i++)
        for (int side = 0; side < 2; side++)
            out[i][side] = sixteen_weights(panels[side] + (start + i) * PANEL * weight_bytes(matrix.format), matrix.format);
}

AVX512 static void multiply_block(Scratch *scratch, size rows, void **out, void **x, Matrix matrix, size first, size strips) {
    for (size start = 0; start < matrix.depth; start += DEEP) {
        size depth = min(DEEP, matrix.depth - start);
        for (size strip = 0; strip < strips; strip++) widen(scratch->weights[strip], matrix, first + strip, start, depth);
        for (size top = 0; top < rows; top += HIGH) {
            for (size row = 0; row < HIGH; row++) memcpy(scratch->x[row], (float *)x[min(top + row, rows - 1)] + start, 4 * depth);
            for (size strip = 0; strip < strips; strip++) {
                for (size next = top + HIGH + strip; next < min(top + 2 * HIGH, rows); next += strips)
                    for (size i = 0; i < depth; i += LINE) __builtin_prefetch((float *)x[next] + start + i, 0, 2);
                __m512(*sums)[2] = scratch->sums[top / HIGH][strip];
                accumulate(sums, scratch->x, scratch->weights[strip], depth, !start);
                for (size row = 0; start + depth == matrix.depth && row < min(HIGH, rows - top); row++)
                    for (int side = 0; side < 2; side++) store_sums(out[top + row], sums[row][side], matrix, (first + strip) * STRIP + side * PANEL);
            }
        }
    }
}

bool multiply_in_blocks(size rows, void **out, void **x, Matrix matrix) {
    size threads = omp_get_num_threads(), strips = (matrix.outputs + STRIP - 1) / STRIP;
    bool large = rows >= MIN_ROWS && matrix.depth * matrix.outputs >= MIN_WEIGHTS && strips >= threads * STRIPS / 2;
    if (matrix.narrow || in_integers(matrix) || matrix.gap || !large || instructions < WITH_AVX512) return false;
    size across = ((strips - 1) / (STRIPS * threads) + 1) * threads, down = (rows - 1) / (MAX_TILES * HIGH) + 1;
#pragma omp for nowait schedule(dynamic)
    for (size task = 0; task < down * across; task++) {
        size top = task / across * rows / down, bottom = (task / across + 1) * rows / down;
        size left = task % across * strips / across, right = (task % across + 1) * strips / across;
        multiply_block(thread_scratch(), bottom - top, out + top, x + top, matrix, left, right - left);
    }
    return true;
}
#endif
