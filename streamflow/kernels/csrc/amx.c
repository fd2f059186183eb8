/* Products in bfloat16 on Intel's matrix unit. A narrow panel is already in the layout that its tiles load.
 *
 * It rounds unlike the vector instructions, so it takes a matrix for every number of rows or for none.
 * It has run only over the emulation in tests/kernels, so library.py checks it at start-up.
 */
#include "products.h"

#if defined(__x86_64__) && defined(__linux__) && __GNUC__ >= 11
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#define AMX __attribute__((target("avx512f,avx512bw,avx512vl,avx512bf16,fma,f16c,amx-tile,amx-bf16")))
/* GCC does not know that loading a tile reads memory. */
#define FINISH_WRITES() __asm__ volatile("" ::: "memory")

/* A tile is HIGH rows of DEEP values. Tiles 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 weights. */
enum { HIGH = 16, DEEP = 32, TILE_ROW_BYTES = 64, PANEL_ROW_BYTES = 128, MAX_ROWS = 128, AHEAD = 4096 };
typedef struct __attribute__((aligned(64))) { uint16_t rows[HIGH][DEEP]; } Tile;
enum { SCRATCH_TILES = SCRATCH_BYTES / sizeof(Tile) };

static const struct __attribute__((aligned(64))) {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TILE_SHAPES = {.palette = 1, .row_bytes = {[0 ... 7] = TILE_ROW_BYTES}, .rows = {[0 ... 7] = HIGH}};

/* Linux lets a process use the tiles only once it has asked. */
bool request_amx(void) {
    enum { AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned eax, ebx, ecx, edx;
    bool present = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && edx & AMX_BF16 && edx & AMX_TILE;
    return present && syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

/* Copies rows into tiles, [row / HIGH][step]. A tile's spare rows keep what they had, and their sums are dropped. */
AMX static void gather(Tile *tiles, size steps, size rows, void **x, Matrix matrix) {
    size run = matrix.gap ? matrix.channels : matrix.depth;
    for (size row = 0; row < rows; row++) {
        Tile *own = tiles + row / HIGH * steps;
        const uint16_t *source = x[row];
        memset(own[steps - 1].rows[row % HIGH], 0, TILE_ROW_BYTES);
        for (size i = 0, run_end = run; i < matrix.depth;) {
            size count = min(DEEP - i % DEEP, run_end - i);
            __mmask32 wanted = (1ull << count) - 1;
            _mm512_mask_storeu_epi16(&own[i / DEEP].rows[row % HIGH][i % DEEP], wanted, _mm512_maskz_loadu_epi16(wanted, source));
            i += count;
            source += count;
            if (i == run_end) run_end += run, source += matrix.gap;
        }
    }
}

/* Up to two tiles of rows against one panel. */
AMX static void multiply_tiles(const Tile *tiles, size steps, size rows, void **out, Matrix matrix, size panel) {
    const char *weights = matrix.panels + panel * panel_bytes(matrix);
    char last[HIGH * PANEL_ROW_BYTES] __attribute__((aligned(64)));
    size last_bytes = matrix.depth % DEEP / 2 * PANEL_ROW_BYTES;
    if (last_bytes) {
        memset(last, 0, sizeof last);
        memcpy(last, weights + (steps - 1) * sizeof last, last_bytes);
    }
    FINISH_WRITES();
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (size step = 0; step < steps; step++) {
        const char *block = last_bytes && step == steps - 1 ? last : weights + step * sizeof last;
        for (size byte = 0; rows <= HIGH && byte < (size)sizeof last; byte += 64) __builtin_prefetch(block + AHEAD + byte, 0, 2);
        _tile_loadd(4, tiles + step, TILE_ROW_BYTES);
        _tile_loadd(6, block, PANEL_ROW_BYTES);
        _tile_loadd(7, block + TILE_ROW_BYTES, PANEL_ROW_BYTES);
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(1, 4, 7);
        if (rows > HIGH) {
            _tile_loadd(5, tiles + steps + step, TILE_ROW_BYTES);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
    }
    __m512 sums[2 * HIGH][2];
    _tile_stored(0, &sums[0][0], sizeof sums[0]);
    _tile_stored(1, &sums[0][1], sizeof sums[0]);
    _tile_stored(2, &sums[HIGH][0], sizeof sums[0]);
    _tile_stored(3, &sums[HIGH][1], sizeof sums[0]);
    FINISH_WRITES();
    for (size row = 0; row < rows; row++) store_narrow_sums(out[row], sums[row][0], sums[row][1], matrix, panel * NARROW_PANEL);
}

AMX static void multiply_blocks(size rows, void **out, void **x, Matrix matrix, size steps) {
    Tile *tiles = thread_scratch();
    size blocks = divided_up(rows, min(MAX_ROWS, SCRATCH_TILES / steps * HIGH)), panels = panel_count(matrix);
    size height = divided_up(divided_up(rows, blocks), HIGH) * HIGH, gathered = -1;
    _tile_loadconfig(&TILE_SHAPES);
#pragma omp for nowait schedule(static)
    for (size task = 0; task < blocks * panels; task++) {
        size first = task / panels * height, count = min(height, rows - first);
        if (gathered != first) gather(tiles, steps, count, x + first, matrix);
        gathered = first;
        for (size top = 0; top < count; top += 2 * HIGH)
            multiply_tiles(tiles + top / HIGH * steps, steps, min(2 * HIGH, count - top), out + first + top, matrix, task % panels);
    }
    _tile_release();
}

bool multiply_on_amx(size rows, void **out, void **x, Matrix matrix) {
    size steps = divided_up(matrix.depth, DEEP);
    if (instructions < WITH_AMX || !matrix.narrow || matrix.format != SIXTEEN_BITS || steps > SCRATCH_TILES) return false;
    if (rows) multiply_blocks(rows, out, x, matrix, steps);
    return true;
}
#elif defined(__x86_64__)
bool request_amx(void) { return false; }
bool multiply_on_amx(size rows, void **out, void **x, Matrix matrix) { return false; }
#endif
