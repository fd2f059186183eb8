/* A float32 convolution by Winograd's method, in about half of the multiplications. Each
 * winograd_*.c compiles it for one instruction set, and defines KERNEL, LANES and HIGH.
 *
 * A tile is eight inputs, a dilation apart. It is transformed to its values at the points 0, 1, -1,
 * 2, -2, 1/2, -1/2 and infinity, each of which takes one matrix product. The results transform back
 * to 9 - taps outputs. A kernel of over five taps is summed from pieces that start four taps apart.
 *
 * Tiles start at fixed steps of the input, so no result depends on the batch or the thread count.
 * The weights are [outputs / STRIP][POINTS][pieces][channels][STRIP], transformed by winograd.py.
 */
#include <omp.h>

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Bits __attribute__((vector_size(4 * LANES)));

/* A line is as many channels as fill a cache line. HIGH tiles are multiplied at once. */
enum { POINTS = 8, MAX_TAPS = 5, LINE = 16, STRIP = 32, MAX_TILES = 96, BLOCK_BYTES = 320 * 1024 };
typedef float Line[LINE];

#define UNROLLED _Pragma("GCC unroll 16")

typedef struct {
    const Convolution *convolution;
    const float *weights, *bias;
    size pieces, yield; /* the yield is how many outputs a tile gives */
    size lines, pitch;  /* of `inputs` */
    Line *inputs;       /* [POINTS][lines][pitch tiles] */
    size item, first, count; /* the tiles in hand */
} Block;

/* The spare row keeps the points out of each other's cache sets. */
typedef Vector Sums[POINTS][MAX_TILES + 1][2];

INLINE Vector splat(float value) { return value - (Vector){0}; }

/* A tile's first step. The tiles that interleave, one for each step of the dilation, are adjacent. */
INLINE size start_of(const Block *block, size tile) {
    uint32_t dilation = block->convolution->dilation, index = block->first + tile;
    return (size)(index / dilation) * block->yield * dilation + index % dilation;
}

/* Gives the values at `point` and at its negative. */
INLINE void transform_pair(Vector *out, const Vector *in, float point, float low, float middle) {
    Vector even = in[6] + middle * in[4] + low * in[2];
    Vector odd = in[5] + middle * in[3] + low * in[1];
    out[0] = even + point * odd;
    out[1] = even - point * odd;
}

static void transform_tile(const Block *block, size tile) {
    const Convolution *convolution = block->convolution;
    size start = start_of(block, tile), length = convolution->steps + span_of(convolution);
    const float *rows[POINTS];
    float masks[POINTS];
    UNROLLED for (int i = 0; i < POINTS; i++) {
        size wanted = start + i * convolution->dilation, step = min(wanted, length - 1);
        rows[i] = step_of(convolution->x, block->item, step, false);
        masks[i] = wanted < length;
        if (convolution->mask.first) masks[i] *= *(float *)step_of(convolution->mask, block->item, step, false);
    }

    const size channels = convolution->channels, pitch = block->pitch, plane = block->lines * pitch;
    const float slope = convolution->slope;
    Line *lines = block->inputs + tile;
    for (size channel = 0; channel < channels; channel += LANES) {
        Vector in[POINTS], out[POINTS];
        UNROLLED for (int i = 0; i < POINTS; i++) {
            Vector x = *(const Vector *)(rows[i] + channel);
            Bits positive = x > 0;
            in[i] = (Vector)((positive & (Bits)x) | (~positive & (Bits)(x * slope))) * masks[i];
        }
        out[0] = (in[6] - in[0]) + 5.25f * (in[2] - in[4]);
        transform_pair(out + 1, in, 1, 1, -4.25f);
        transform_pair(out + 3, in, 2, 0.25f, -1.25f);
        transform_pair(out + 5, in, 0.5f, 4, -5);
        out[7] = (in[7] - in[1]) + 5.25f * (in[3] - in[5]);
        UNROLLED for (int point = 0; point < POINTS; point++)
            *(Vector *)&lines[point * plane + channel / LINE * pitch][channel % LINE] = out[point];
    }
}

/* HIGH tiles against two vectors of outputs, at one point. The next point's weights are fetched. */
INLINE void multiply_tiles(Vector (*out)[2], const Block *block, const Line *inputs, const float *weights) {
    Vector sums[HIGH][2];
    UNROLLED for (int row = 0; row < HIGH; row++) sums[row][0] = sums[row][1] = splat(0);
    size ahead = block->pieces * block->lines * LINE * STRIP;
    for (size piece = 0; piece < block->pieces; piece++) {
        for (size line = 0; line < block->lines; line++) {
            const Line *x = inputs + line * block->pitch + piece * block->convolution->dilation;
#pragma GCC unroll 2
            for (int i = 0; i < LINE; i++, weights += STRIP) {
                for (int first = 0; first < 2 * LANES; first += LINE) __builtin_prefetch(weights + ahead + first, 0, 2);
                Vector left = ((const Vector *)weights)[0], right = ((const Vector *)weights)[1];
                UNROLLED for (int row = 0; row < HIGH; row++) {
                    sums[row][0] += x[row][i] * left;
                    sums[row][1] += x[row][i] * right;
                }
            }
        }
    }
    UNROLLED for (int row = 0; row < HIGH; row++) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
}

/* Transforms a tile's sums back, adds the bias and the residuals, and writes the steps that exist. */
INLINE void finish_tile(const int yield, const Block *block, Sums sums, size tile, size column) {
    const Convolution own = *block->convolution;
    Vector results[POINTS - 1][2];
    UNROLLED for (int side = 0; side < 2; side++) {
        Vector pairs[3][2]; /* the sum and the difference of a point's value and its negative's */
        UNROLLED for (int pair = 0; pair < 3; pair++) {
            pairs[pair][0] = sums[2 * pair + 1][tile][side] + sums[2 * pair + 2][tile][side];
            pairs[pair][1] = sums[2 * pair + 1][tile][side] - sums[2 * pair + 2][tile][side];
        }
        UNROLLED for (int i = 0; i < yield; i++) {
            const float power = 1 << i;
            Vector result = pairs[0][i % 2] + power * pairs[1][i % 2] + (1 / power) * pairs[2][i % 2];
            if (i == 0) result += sums[0][tile][side];
            if (i == yield - 1) result += sums[POINTS - 1][tile][side];
            results[i][side] = result + ((const Vector *)(block->bias + column))[side];
        }
    }

    size step = start_of(block, tile);
    UNROLLED for (int i = 0; i < yield; i++, step += own.dilation) {
        if (step >= own.steps) return;
        UNROLLED for (int side = 0; side < 2; side++) {
            size place = column / LANES + side;
            UNROLLED for (int n = 0; n < 2; n++) {
                if (own.residuals[n].first)
                    results[i][side] += ((Vector *)step_of(own.residuals[n], block->item, step, false))[place];
            }
            ((Vector *)step_of(own.out, block->item, step, false))[place] = results[i][side] * own.gain;
        }
    }
}

INLINE void prefetch_step(Signal signal, size item, size step, size left, size right) {
    const float *values = step_of(signal, item, step, false);
    for (size i = left; signal.first && i < right; i += LINE) __builtin_prefetch(values + i, 0, 2);
}

/* Narrow layers would otherwise spend a third of their time waiting for memory. So each product
 * fetches some of the steps that this block will finish, and of those that the next will read. */
INLINE void prefetch_steps(const Block *block, size first, size count, size length, size column) {
    const Convolution *own = block->convolution;
    size right = column + 2 * LANES;
    for (size step = first; step < first + count; step++) {
        prefetch_step(own->out, block->item, step, column, right);
        prefetch_step(own->residuals[0], block->item, step, column, right);
        prefetch_step(own->residuals[1], block->item, step, column, right);
        prefetch_step(own->x, block->item, step + length + span_of(own), column, min(right, own->channels));
    }
}

/* Makes the outputs from `left` and before `right`, for the tiles in hand. */
static void convolve_block(const Block *block, size left, size right) {
    size padded = divided_up(block->count, HIGH) * HIGH;
    size depth = block->pieces * block->lines * LINE;
    for (size tile = 0; tile < padded + (block->pieces - 1) * block->convolution->dilation; tile++)
        transform_tile(block, tile);

    size length = padded * block->yield, steps_each = divided_up(HIGH * block->yield, POINTS);
    Sums sums __attribute__((aligned(64)));
    for (size column = left; column < right; column += 2 * LANES) {
        size step = start_of(block, 0);
        for (size point = 0; point < POINTS; point++) {
            const float *weights = block->weights + (column / STRIP * POINTS + point) * depth * STRIP + column % STRIP;
            const Line *inputs = block->inputs + point * block->lines * block->pitch;
            for (size top = 0; top < padded; top += HIGH, step += steps_each) {
                prefetch_steps(block, step, steps_each, length, column);
                multiply_tiles(sums[point] + top, block, inputs + top, weights);
            }
        }
        for (size tile = 0; tile < block->count; tile++) {
            if (block->yield == 4) finish_tile(4, block, sums, tile, column);
            if (block->yield == 6) finish_tile(6, block, sums, tile, column);
            if (block->yield == 7) finish_tile(7, block, sums, tile, column);
        }
    }
}

/* It takes two, three, or five and more taps, whole lines of channels and whole strips of outputs. */
bool KERNEL(const Convolution *convolution, const float *weights, const float *bias) {
    Block block = {convolution, weights, bias};
    block.yield = POINTS + 1 - min(convolution->taps, MAX_TAPS);
    block.pieces = divided_up(convolution->taps - 1, MAX_TAPS - 1);
    block.lines = convolution->channels / LINE;

    size dilation = convolution->dilation, strips = convolution->outputs / STRIP;
    size tiles = divided_up(convolution->steps, block.yield * dilation) * dilation;
    size tile_bytes = POINTS * block.lines * sizeof(Line);
    size most = min(max(BLOCK_BYTES / tile_bytes, MAX_TILES / 2), MAX_TILES) / HIGH;
    size groups = divided_up(tiles, HIGH), blocks = divided_up(groups, most);
    /* With few blocks, the threads share out each block's outputs too. */
    size threads = omp_get_max_threads();
    size slices = convolution->batch * blocks < 4 * threads ? min(strips, threads) : 1;
    block.pitch = (most * HIGH + (block.pieces - 1) * dilation) | 1;

    bool out_of_memory = false;
#pragma omp parallel firstprivate(block)
    {
        block.inputs = aligned_alloc(sizeof(Line), block.pitch * tile_bytes);
        if (!block.inputs) out_of_memory = true;
#pragma omp for schedule(static) collapse(3) nowait
        for (size slice = 0; slice < slices; slice++) {
            for (size item = 0; item < convolution->batch; item++) {
                for (size index = 0; index < blocks; index++) {
                    block.item = item;
                    block.first = index * groups / blocks * HIGH;
                    block.count = min((index + 1) * groups / blocks * HIGH, tiles) - block.first;
                    size left = slice * strips / slices, right = (slice + 1) * strips / slices;
                    if (block.inputs) convolve_block(&block, left * STRIP, right * STRIP);
                }
            }
        }
        free(block.inputs);
    }
    return !out_of_memory;
}
