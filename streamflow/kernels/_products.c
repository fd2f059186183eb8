/* Float32 products against float16 weights, for CPUs with AVX2: one matrix, or a mixture of experts.
 *
 * A matrix is stored as panels of 16 outputs, [outputs / 16][depth][16], so a product reads it once and in order.
 * Each output is summed in order of depth, so results do not depend on the batch or the thread count.
 */
#include "_native.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,fma,f16c")))

enum { PANEL = 16, TILE = 6, BLOCK = 8 * TILE };

typedef struct {
    const uint16_t *panels;
    const float *bias; /* NULL, or padded to whole panels */
    size depth, outputs;
} Matrix;

static size panels_for(size outputs) { return (outputs + PANEL - 1) / PANEL; }

/* Inlined for each constant number of rows, so that the sums stay in registers. */
AVX2 INLINE void multiply_tile(const int rows, float **out, const float **x, Matrix matrix, size panel) {
    const uint16_t *weights = matrix.panels + panel * matrix.depth * PANEL;
    size column = panel * PANEL, count = matrix.outputs - column;
    __m256 low[TILE], high[TILE];
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) {
        low[row] = matrix.bias ? _mm256_loadu_ps(matrix.bias + column) : _mm256_setzero_ps();
        high[row] = matrix.bias ? _mm256_loadu_ps(matrix.bias + column + 8) : _mm256_setzero_ps();
    }
    for (size i = 0; i < matrix.depth; i++, weights += PANEL) {
        __builtin_prefetch(weights + 128 * PANEL);
        __m256 first = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)weights));
        __m256 second = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)weights + 1));
#pragma GCC unroll 6
        for (int row = 0; row < rows; row++) {
            __m256 value = _mm256_set1_ps(x[row][i]);
            low[row] = _mm256_fmadd_ps(value, first, low[row]);
            high[row] = _mm256_fmadd_ps(value, second, high[row]);
        }
    }
    float spare[TILE][PANEL];
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) {
        float *target = count < PANEL ? spare[row] : out[row] + column;
        _mm256_storeu_ps(target, low[row]);
        _mm256_storeu_ps(target + 8, high[row]);
    }
    for (int row = 0; count < PANEL && row < rows; row++) memcpy(out[row] + column, spare[row], count * sizeof(float));
}

AVX2 static void multiply_panel(size rows, float **out, const float **x, Matrix matrix, size panel) {
    for (size tiles = (rows + TILE - 1) / TILE, taken; tiles; tiles--, rows -= taken, out += taken, x += taken)
        switch (taken = rows / tiles) {
            case 1: multiply_tile(1, out, x, matrix, panel); break;
            case 2: multiply_tile(2, out, x, matrix, panel); break;
            case 3: multiply_tile(3, out, x, matrix, panel); break;
            case 4: multiply_tile(4, out, x, matrix, panel); break;
            case 5: multiply_tile(5, out, x, matrix, panel); break;
            default: multiply_tile(6, out, x, matrix, panel);
        }
}

/* Every thread of a team calls this, and none waits for the others. Rows go in blocks that stay in the cache. */
static void multiply(size rows, float **out, const float **x, Matrix matrix) {
    for (size first = 0; first < rows; first += BLOCK) {
#pragma omp for nowait
        for (size panel = 0; panel < panels_for(matrix.outputs); panel++)
            multiply_panel(rows - first < BLOCK ? rows - first : BLOCK, out + first, x + first, matrix, panel);
    }
}

PyObject *product(PyObject *module, PyObject *arguments) {
    size out, x, panels, bias, rows, depth, outputs;
    if (!PyArg_ParseTuple(arguments, "nnnnnnn", &out, &x, &panels, &bias, &rows, &depth, &outputs)) return NULL;
    float **targets = PyMem_Malloc(2 * rows * sizeof(float *));
    if (!targets) return PyErr_NoMemory();
    const float **sources = (const float **)targets + rows;
    for (size row = 0; row < rows; row++) {
        targets[row] = (float *)out + row * outputs;
        sources[row] = (float *)x + row * depth;
    }
#pragma omp parallel if (rows * depth * outputs > 2 * WORTH_THREADS)
    multiply(rows, targets, sources, (Matrix){(uint16_t *)panels, (float *)bias, depth, outputs});
    PyMem_Free(targets);
    Py_RETURN_NONE;
}

/* Each expert's matrix against its run of rows, which ends where `ends` says. */
static void multiply_runs(size experts, const size *ends, float **out, const float **x, Matrix matrix) {
    for (size expert = 0, first = 0; expert < experts; first = ends[expert++]) {
        multiply(ends[expert] - first, out + first, x + first, matrix);
        matrix.panels += panels_for(matrix.outputs) * PANEL * matrix.depth;
    }
#pragma omp barrier
}

/* A pair is a row and one of its choices. `scratch` has 3 * inner + width values for each. */
PyObject *mix(PyObject *module, PyObject *arguments) {
    size out, x, chosen, shares, scratch, gate_up, down, rows, each, experts, width, inner;
    if (!PyArg_ParseTuple(arguments, "nnnnnnnnnnnn", &out, &x, &chosen, &shares, &scratch, &gate_up, &down, &rows, &each,
                          &experts, &width, &inner))
        return NULL;
    size pairs = rows * each, stride = 3 * inner + width;
    size *ends = PyMem_Calloc(experts + 1 + 4 * pairs, sizeof(size));
    if (!ends) return PyErr_NoMemory();
    float **inputs = (float **)ends + experts + 1, **raised = inputs + pairs, **gated = raised + pairs;
    float **lowered = gated + pairs;
    for (size pair = 0; pair < pairs; pair++) ends[((int64_t *)chosen)[pair] + 1]++;
    for (size expert = 0; expert < experts; expert++) ends[expert + 1] += ends[expert];
    for (size pair = 0; pair < pairs; pair++) { /* this moves each run's start on to its end */
        size place = ends[((int64_t *)chosen)[pair]]++;
        inputs[place] = (float *)x + pair / each * width;
        lowered[place] = (float *)scratch + pair * stride;
        gated[place] = lowered[place] + width;
        raised[place] = gated[place] + inner;
    }
#pragma omp parallel
    {
        multiply_runs(experts, ends, raised, (const float **)inputs, (Matrix){(uint16_t *)gate_up, NULL, width, 2 * inner});
#pragma omp for
        for (size place = 0; place < pairs; place++) gate_row(gated[place], raised[place], inner);
        multiply_runs(experts, ends, lowered, (const float **)gated, (Matrix){(uint16_t *)down, NULL, inner, width});
#pragma omp for
        for (size row = 0; row < rows; row++) {
            float *restrict sum = memset((float *)out + row * width, 0, width * sizeof(float));
            for (size pair = row * each; pair < (row + 1) * each; pair++)
                for (size i = 0; i < width; i++) sum[i] += ((float *)shares)[pair] * ((float *)scratch)[pair * stride + i];
        }
    }
    PyMem_Free(ends);
    Py_RETURN_NONE;
}
#endif
