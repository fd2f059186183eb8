/* amx.c over a software model of the tile instructions, so that it runs on any processor with AVX-512 BF16. */
#include "products.h"

#include <math.h>
#include <stdlib.h>

typedef struct { uint8_t palette, start_row, reserved[14]; uint16_t row_bytes[16]; uint8_t rows[16]; } Configuration;
typedef union { float sums[16]; uint16_t halves[32]; } Row;

static __thread Configuration configuration;
static __thread Row registers[8][16];

int instructions = WITH_AMX;
bool swaps_pairs; /* a fault, for the check at start-up to find */

/* The processor would raise an exception. */
static Row *tile(int number) {
    if (configuration.palette != 1 || !configuration.rows[number]) abort();
    return registers[number];
}

static void configure(const void *given) {
    memcpy(&configuration, given, sizeof configuration);
    memset(registers, 0, sizeof registers);
}

static void load(int number, const void *base, size stride) {
    for (int row = 0; row < configuration.rows[number]; row++)
        memcpy(tile(number) + row, (const char *)base + row * stride, configuration.row_bytes[number]);
}

static void store(int number, void *base, size stride) {
    for (int row = 0; row < configuration.rows[number]; row++)
        memcpy((char *)base + row * stride, tile(number) + row, configuration.row_bytes[number]);
}

/* TDPBF16PS: the even and the odd products are summed apart, and then added. Subnormals are not modelled. */
static void multiply_pairs(int sums, int left, int right) {
    if (configuration.rows[sums] != configuration.rows[left]) abort();
    if (configuration.row_bytes[sums] != configuration.row_bytes[right]) abort();
    if (configuration.row_bytes[left] / 4 != configuration.rows[right]) abort();
    Row *out = tile(sums), *x = tile(left), *weights = tile(right);
    for (int m = 0; m < configuration.rows[sums]; m++)
        for (int n = 0; n < configuration.row_bytes[sums] / 4; n++) {
            float sides[2] = {0};
            for (int k = 0; k < configuration.rows[right]; k++)
                for (int side = 0; side < 2; side++)
                    sides[side] += widened(x[m].halves[2 * k + side]) * widened(weights[k].halves[2 * n + (side ^ swaps_pairs)]);
            out[m].sums[n] += sides[0] + sides[1];
        }
}

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#define _tile_loadconfig configure
#define _tile_release() (configuration = (Configuration){0})
#define _tile_loadd load
#define _tile_stored store
#define _tile_zero(number) memset(tile(number), 0, sizeof registers[0])
#define _tile_dpbf16ps multiply_pairs

#include "amx.c"

/* Full of NaNs, as another kernel may leave it. */
void *thread_scratch(void) {
    static __thread char scratch[SCRATCH_BYTES] __attribute__((aligned(64)));
    return memset(scratch, 0xFF, sizeof scratch);
}

/* The arguments of `product` in products.c. */
void emulated_product(size out, size x, size rows, size stride, size panels, size scales, size bias, size depth, size outputs,
                      size format, size narrow, size channels, size gap) {
    void *targets[rows + 1], *sources[rows + 1];
    for (size row = 0; row < rows; row++) targets[row] = AT(out, row * outputs), sources[row] = AT(x, row * stride);
    Matrix matrix = {(char *)panels, (float *)scales, (float *)bias, depth, outputs, format, narrow, channels, gap};
#pragma omp parallel num_threads(3)
    if (!multiply_on_amx(rows, targets, sources, matrix)) abort();
}
