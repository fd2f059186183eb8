/* Products in integers, of weights in eight or four bits and activations rounded to eight. Each
 * integer_*.c compiles this for one instruction set, and they all give the same bits.
 *
 * A row is multiplied by the matrix's input scales, and each block of it is rotated and rounded
 * with a scale of its own. rotated.py has done the matching things to the weights. A group's sum is
 * exact, and groups are added in order of depth, so a row's result does not depend on the others.
 *
 * The including file defines KERNELS, LANES, TALLEST (the rows of a tile), MULTIPLY_ADD, WIDEN and
 * ROUND (to the nearest integers). It also defines either DOT (the VNNI instruction), or
 * PAIR_PRODUCTS, PAIR_SUMS, MAGNITUDES and WITH_SIGNS_OF, which stand in for it.
 */
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Unsigned __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

enum { ACROSS = NARROW_PANEL / LANES, BLOCK_VECTORS = ROTATION / LANES, AHEAD = 4096 };

#define UNROLLED _Pragma("GCC unroll 16")
#define EACH_VECTOR(v) UNROLLED for (int v = 0; v < ACROSS; v++)
#define EACH_ROW(row) UNROLLED for (int row = 0; row < rows; row++)

INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Words larger(Words a, Words b) { return ((a > b) & a) | ((a <= b) & b); }

INLINE Words lane_numbers(void) {
    Words lanes;
    UNROLLED for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    return lanes;
}

/* The Walsh-Hadamard transform, which spreads an outlier over its whole block. */
INLINE void rotate_block(Floats *block) {
    UNROLLED for (int apart = 1; apart < LANES; apart *= 2) {
        Words upper = (lane_numbers() & apart) != 0;
        UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
            Floats partner = __builtin_shuffle(block[v], lane_numbers() ^ apart);
            block[v] = partner + (Floats)((Words)block[v] ^ (upper & INT32_MIN));
        }
    }
    UNROLLED for (int apart = 1; apart < BLOCK_VECTORS; apart *= 2) {
        UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
            if (v & apart) continue;
            Floats sum = block[v] + block[v + apart];
            block[v + apart] = block[v] - block[v + apart];
            block[v] = sum;
        }
    }
}

/* It compares bits, so that a NaN wins and reaches the result. */
INLINE float largest_magnitude(const Floats *block) {
    Words peaks = {0};
    UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) peaks = larger(peaks, (Words)block[v] & INT32_MAX);
    UNROLLED for (int apart = LANES / 2; apart; apart /= 2)
        peaks = larger(peaks, __builtin_shuffle(peaks, lane_numbers() ^ apart));
    return ((Floats)peaks)[0];
}

INLINE int32_t sum_of_lanes(Words words) {
    UNROLLED for (int apart = LANES / 2; apart; apart /= 2)
        words += __builtin_shuffle(words, lane_numbers() ^ apart);
    return words[0];
}

INLINE void round_block(RoundedBlock *out, Floats *block) {
    float peak = largest_magnitude(block);
    float gain = peak > 1e-30f ? 127 / peak : 0;
    Words codes[BLOCK_VECTORS], sums[2] = {0};
    UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
        codes[v] = (Words)ROUND(block[v] * gain);
        sums[v * LANES / GROUP] += codes[v];
    }
    for (int i = 0; i < ROTATION; i++) out->codes[i] = ((int32_t *)codes)[i];

    int32_t first_sum = sum_of_lanes(sums[0]), second_sum = sum_of_lanes(sums[1]);
    out->scale = peak * (1.0f / 127);
    out->correction = -128 * (uint32_t)(first_sum + second_sum);
    out->sums[0] = first_sum * out->scale;
    out->sums[1] = second_sum * out->scale;
}

static void round_row(RoundedBlock *out, const void *x, Matrix matrix) {
    const bool narrow = matrix.narrow;
    /* Scaling apart from the rotation keeps the compiler from fusing their roundings. */
    enum { STRETCH = 8 * ROTATION };
    Floats scaled[STRETCH / LANES];
    float *restrict values = (float *)scaled;
    for (size first = 0; first < matrix.depth; first += STRETCH) {
        size count = min(STRETCH, matrix.depth - first);
        EACH(i, count, values[i] = GET(x, first + i) * matrix.scales[first + i]);
        for (size i = count; i % ROTATION; i++) values[i] = 0;
        for (size start = 0; start < count; start += ROTATION) {
            Floats block[BLOCK_VECTORS];
            UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) block[v] = scaled[start / LANES + v];
            rotate_block(block);
            round_block(out++, block);
        }
    }
}

/* Four activations, in every lane. */
INLINE Words four_codes(const int8_t *codes) {
    int32_t four;
    memcpy(&four, codes, sizeof four);
    return four + (Words){0};
}

INLINE void prefetch(const void *weights, size bytes) {
    UNROLLED for (size byte = 0; byte < bytes; byte += 64)
        __builtin_prefetch((const char *)weights + AHEAD + byte);
}

INLINE void add_int8_block(const int rows, Floats totals[][ACROSS], void **x, size index,
                           const Int8Block *weights) {
    Words sums[TALLEST][ACROSS];
    const RoundedBlock *blocks[TALLEST];
    EACH_ROW(row) blocks[row] = (const RoundedBlock *)x[row] + index;
#ifdef DOT
    EACH_ROW(row) EACH_VECTOR(v) sums[row][v] = blocks[row]->correction + (Words){0};
#else
    EACH_ROW(row) EACH_VECTOR(v) sums[row][v] = (Words){0};
#endif
    prefetch(weights->scales, sizeof weights->scales);
#pragma GCC unroll 2
    for (int step = 0; step < ROTATION / 4; step++) {
        const Words *lines = (const Words *)weights->codes[step];
        prefetch(lines, sizeof weights->codes[step]);
#ifdef DOT
        EACH_ROW(row) {
            Words four = four_codes(blocks[row]->codes + 4 * step);
            EACH_VECTOR(v) DOT(sums[row][v], lines[v], four);
        }
#else
        /* Without their offset of 128, two products fit in sixteen bits. */
        EACH_VECTOR(v) {
            Words line = lines[v] ^ (int32_t)0x80808080;
            EACH_ROW(row) {
                Words four = WITH_SIGNS_OF(four_codes(blocks[row]->codes + 4 * step), line);
                sums[row][v] += PAIR_SUMS(PAIR_PRODUCTS(MAGNITUDES(line), four));
            }
        }
#endif
    }
    EACH_VECTOR(v) {
        Floats scales = WIDEN(weights->scales + v * LANES);
        EACH_ROW(row) {
            Floats sum = __builtin_convertvector(sums[row][v], Floats);
            totals[row][v] = MULTIPLY_ADD(sum, scales * blocks[row]->scale, totals[row][v]);
        }
    }
}

#ifdef DOT
typedef Words Int4Sums;
#define ADD_INT4(sums, line, four) DOT(sums, line, four)
#define FINISH_INT4(sums) (sums)
#else
/* A whole group's products fit in sixteen bits. */
typedef Shorts Int4Sums;
#define ADD_INT4(sums, line, four) ((sums) += PAIR_PRODUCTS(line, four))
#define FINISH_INT4(sums) PAIR_SUMS(sums)
#endif

INLINE void add_int4_group(const int rows, Floats totals[][ACROSS], void **x, size index,
                           const int half, const Int4Group *weights) {
    Int4Sums sums[TALLEST][ACROSS];
    const RoundedBlock *blocks[TALLEST];
    EACH_ROW(row) blocks[row] = (const RoundedBlock *)x[row] + index;
    EACH_ROW(row) EACH_VECTOR(v) sums[row][v] = (Int4Sums){0};
    prefetch(weights->lines, sizeof weights->lines);
#pragma GCC unroll 1
    for (int step = 0; step < GROUP / 8; step++) {
        const Unsigned *packed = (const Unsigned *)weights->codes[step];
        prefetch(packed, sizeof weights->codes[step]);
        UNROLLED for (int side = 0; side < 2; side++) {
            EACH_ROW(row) {
                Words four = four_codes(blocks[row]->codes + half * GROUP + 8 * step + 4 * side);
                EACH_VECTOR(v) ADD_INT4(sums[row][v], (Words)(packed[v] >> 4 * side & 0x0F0F0F0F), four);
            }
        }
    }
    EACH_VECTOR(v) {
        Unsigned line = ((const Unsigned *)weights->lines)[v];
        Floats scales = (Floats)(line << 16), offsets = (Floats)(line & 0xFFFF0000);
        EACH_ROW(row) {
            Floats sum = __builtin_convertvector(FINISH_INT4(sums[row][v]), Floats);
            totals[row][v] = MULTIPLY_ADD(offsets, splat(blocks[row]->sums[half]), totals[row][v]);
            totals[row][v] = MULTIPLY_ADD(sum, scales * blocks[row]->scale, totals[row][v]);
        }
    }
}

static void store_totals(size rows, void **out, Floats totals[][ACROSS], Matrix matrix, size column) {
    const bool narrow = matrix.narrow;
    size count = min(NARROW_PANEL, matrix.outputs - column);
    for (size row = 0; row < rows; row++) {
        const float *own = (const float *)totals[row];
        void *restrict target = AT(out[row], column);
        if (count == NARROW_PANEL) EACH(i, NARROW_PANEL, PUT(target, i, own[i]));
        else EACH(i, count, PUT(target, i, own[i]));
    }
}

/* Inlined for each constant number of rows, so that the sums stay in registers. */
INLINE void multiply_tile(const int rows, void **out, void **x, Matrix matrix, size panel) {
    const char *weights = matrix.panels + panel * panel_bytes(matrix);
    size column = panel * NARROW_PANEL, blocks = rounded_blocks(matrix);
    Floats totals[TALLEST][ACROSS], finished[TALLEST][ACROSS];
    EACH_ROW(row) EACH_VECTOR(v)
        totals[row][v] = matrix.bias ? ((const Floats *)(matrix.bias + column))[v] : splat(0);
    if (matrix.format == INT8) {
        for (size block = 0; block < blocks; block++)
            add_int8_block(rows, totals, x, block, (const Int8Block *)weights + block);
    } else {
        for (size block = 0; block < blocks; block++) {
            UNROLLED for (int half = 0; half < 2; half++)
                add_int4_group(rows, totals, x, block, half, (const Int4Group *)weights + 2 * block + half);
        }
    }
    EACH_ROW(row) EACH_VECTOR(v) finished[row][v] = totals[row][v];
    store_totals(rows, out, finished, matrix, column);
}

static void multiply_rows(size rows, void **out, void **x, Matrix matrix, size panel) {
    if (rows == 1) multiply_tile(1, out, x, matrix, panel);
    if (rows == 2) multiply_tile(2, out, x, matrix, panel);
#if TALLEST == 6
    if (rows == 3) multiply_tile(3, out, x, matrix, panel);
    if (rows == 4) multiply_tile(4, out, x, matrix, panel);
    if (rows == 5) multiply_tile(5, out, x, matrix, panel);
    if (rows == 6) multiply_tile(6, out, x, matrix, panel);
#endif
}

const IntegerKernels KERNELS = {round_row, multiply_rows, TALLEST};
