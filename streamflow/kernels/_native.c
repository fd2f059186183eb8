/* Float32 CPU kernels for the small operations between a decoder's matrix products.
 *
 * In torch each is several operators, whose dispatch costs a small model as much as reading its weights.
 * Each row is computed alone, so results do not depend on the batch or the thread count.
 */
#include "_native.h"

#include <math.h>

#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12
#define VECTORISED __attribute__((target_clones("arch=x86-64-v3", "default")))
#elif defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

enum { LARGEST_PAGE = 64 };
typedef float Lanes __attribute__((vector_size(32), aligned(4), may_alias));

/* Unlike libm's, it vectorises. Within 2e-7 relative; NaN stays NaN. */
INLINE float exponential(float x) {
    x = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
    union { float value; uint32_t bits; } rounded = {x * 1.44269504f + 12582912.0f}, power;
    float n = rounded.value - 12582912.0f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    power.bits = (rounded.bits + 127) << 23;
    return (1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * series)))) * power.value;
}

/* Within 4e-7 up to 10,000 radians. Its period is pi, which is taken off in three parts so that little is rounded. */
INLINE float sine_squared(float x) {
    float n = x * 0.318309886f + 12582912.0f - 12582912.0f;
    float r = x - n * 3.140625f - n * 9.67502594e-4f - n * 1.50995799e-7f;
    r = r < -2 ? -2 : r > 2 ? 2 : r; /* only where x is too large to have a phase */
    float square = r * r, series = -1.0f / 5040 + square * (1.0f / 362880 - square * (1.0f / 39916800));
    float sine = r + r * square * (-1.0f / 6 + square * (1.0f / 120 + square * series));
    return sine * sine;
}

INLINE float dot(const float *a, const float *b, size count) {
    Lanes sums = {0};
    size i = 0;
    for (; i + 8 <= count; i += 8) sums += *(const Lanes *)(a + i) * *(const Lanes *)(b + i);
    typedef float Half __attribute__((vector_size(16)));
    Half folded = (Half){sums[0], sums[1], sums[2], sums[3]} + (Half){sums[4], sums[5], sums[6], sums[7]};
    folded += (Half){folded[2], folded[3], folded[2], folded[3]};
    float sum = folded[0] + folded[1];
    for (; i < count; i++) sum += a[i] * b[i];
    return sum;
}

VECTORISED static void normalise_row(float *restrict out, const float *x, const float *weight, size width, float eps) {
    float scale = 1 / sqrtf(dot(x, x, width) / width + eps);
    for (size i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}

VECTORISED void gate_row(float *restrict out, const float *x, size width) {
    for (size i = 0; i < width; i++) out[i] = x[i] / (1 + exponential(-x[i])) * x[width + i];
}

VECTORISED static void gelu_row(float *restrict out, const float *x, size width) {
    for (size i = 0; i < width; i++) out[i] = x[i] / (1 + exponential(-x[i] * (1.59576912f + 0.0713548163f * x[i] * x[i])));
}

VECTORISED static void snake_row(float *restrict out, const float *x, const float *frequency, const float *gain, size width) {
    for (size i = 0; i < width; i++) out[i] = x[i] + sine_squared(x[i] * frequency[i]) * gain[i];
}

VECTORISED static void rotate_head(float *restrict out, const float *x, const float *cos, const float *sin, size half) {
    for (size i = 0; i < half; i++) {
        out[i] = x[i] * cos[i] + x[half + i] * sin[i];
        out[half + i] = x[half + i] * cos[half + i] + x[i] * sin[half + i];
    }
}

/* By insertion, which for a small count few of the values need. */
static void largest_of_row(float *restrict kept, int64_t *restrict indices, const float *x, size width, size count) {
    for (size i = 0; i < width; i++) {
        if (i >= count && !(x[i] > kept[count - 1])) continue;
        size place = i < count ? i : count - 1;
        for (; place && kept[place - 1] < x[i]; place--) kept[place] = kept[place - 1], indices[place] = indices[place - 1];
        kept[place] = x[i], indices[place] = i;
    }
}

/* One query head against entries first to length, a page at a time, with a running softmax. */
VECTORISED static void attend_head(float *restrict out, const float *query, const float *keys, const int64_t *pages,
                                   size first, size length, size page_size, size kv_width, size head_size, float scale) {
    float largest = -INFINITY, total = 0, shares[LARGEST_PAGE];
    memset(out, 0, head_size * sizeof(float));
    for (size entry = first, count; entry < length; entry += count) {
        count = page_size - entry % page_size;
        count = count < length - entry ? count : length - entry;
        const float *key = keys + (pages[entry / page_size] * page_size + entry % page_size) * 2 * kv_width;
        float before = largest;
        for (size n = 0; n < count; n++) {
            shares[n] = dot(query, key + n * 2 * kv_width, head_size) * scale;
            largest = shares[n] > largest ? shares[n] : largest;
        }
        for (size n = 0; n < count; n++) shares[n] = exponential(shares[n] - largest);
        float decay = exponential(before - largest);
        total *= decay;
        for (size n = 0; n < count; n++) total += shares[n];
        const float *value = key + kv_width;
        size i = 0;
        for (; i + 32 <= head_size; i += 32) { /* four vectors of sums stay in registers over the page */
            Lanes sums[4], *kept = (Lanes *)(out + i);
            for (int v = 0; v < 4; v++) sums[v] = kept[v] * decay;
            for (size n = 0; n < count; n++)
                for (int v = 0; v < 4; v++) sums[v] += shares[n] * ((const Lanes *)(value + n * 2 * kv_width + i))[v];
            for (int v = 0; v < 4; v++) kept[v] = sums[v];
        }
        for (; i < head_size; i++) {
            out[i] *= decay;
            for (size n = 0; n < count; n++) out[i] += shares[n] * value[n * 2 * kv_width + i];
        }
    }
    for (size i = 0; i < head_size; i++) out[i] /= total;
}

static PyObject *rms_norm(PyObject *module, PyObject *arguments) {
    size out, x, weight, rows, width;
    float eps;
    if (!PyArg_ParseTuple(arguments, "nnnnnf", &out, &x, &weight, &rows, &width, &eps)) return NULL;
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (size row = 0; row < rows; row++)
        normalise_row((float *)out + row * width, (float *)x + row * width, (float *)weight, width, eps);
    Py_RETURN_NONE;
}

static PyObject *gated_silu(PyObject *module, PyObject *arguments) {
    size out, x, rows, width;
    if (!PyArg_ParseTuple(arguments, "nnnn", &out, &x, &rows, &width)) return NULL;
#pragma omp parallel for if (rows * width > WORTH_THREADS / 4)
    for (size row = 0; row < rows; row++) gate_row((float *)out + row * width, (float *)x + row * 2 * width, width);
    Py_RETURN_NONE;
}

static PyObject *tanh_gelu(PyObject *module, PyObject *arguments) {
    size out, x, stride, rows, width;
    if (!PyArg_ParseTuple(arguments, "nnnnn", &out, &x, &stride, &rows, &width)) return NULL;
#pragma omp parallel for if (rows * width > WORTH_THREADS / 4)
    for (size row = 0; row < rows; row++) gelu_row((float *)out + row * width, (float *)x + row * stride, width);
    Py_RETURN_NONE;
}

static PyObject *snake(PyObject *module, PyObject *arguments) {
    size out, x, frequency, gain, rows, width;
    if (!PyArg_ParseTuple(arguments, "nnnnnn", &out, &x, &frequency, &gain, &rows, &width)) return NULL;
#pragma omp parallel for if (rows * width > WORTH_THREADS / 4)
    for (size row = 0; row < rows; row++)
        snake_row((float *)out + row * width, (float *)x + row * width, (float *)frequency, (float *)gain, width);
    Py_RETURN_NONE;
}

static PyObject *top_k(PyObject *module, PyObject *arguments) {
    size kept, indices, x, rows, width, count;
    if (!PyArg_ParseTuple(arguments, "nnnnnn", &kept, &indices, &x, &rows, &width, &count)) return NULL;
#pragma omp parallel for if (rows > 1 && rows * width > WORTH_THREADS / 4)
    for (size row = 0; row < rows; row++)
        largest_of_row((float *)kept + row * count, (int64_t *)indices + row * count, (float *)x + row * width, width, count);
    Py_RETURN_NONE;
}

static PyObject *rotate(PyObject *module, PyObject *arguments) {
    size out, x, stride, cos, sin, rows, heads, head_size;
    if (!PyArg_ParseTuple(arguments, "nnnnnnnn", &out, &x, &stride, &cos, &sin, &rows, &heads, &head_size)) return NULL;
#pragma omp parallel for if (rows * heads * head_size > WORTH_THREADS)
    for (size row = 0; row < rows; row++)
        for (size head = 0; head < heads; head++)
            rotate_head((float *)out + (row * heads + head) * head_size, (float *)x + row * stride + head * head_size,
                        (float *)cos + row * head_size, (float *)sin + row * head_size, head_size / 2);
    Py_RETURN_NONE;
}

static PyObject *store(PyObject *module, PyObject *arguments) {
    size stored, slots, key, key_stride, value, value_stride, rows, width;
    if (!PyArg_ParseTuple(arguments, "nnnnnnnn", &stored, &slots, &key, &key_stride, &value, &value_stride, &rows, &width))
        return NULL;
    for (size row = 0; row < rows; row++) {
        float *entry = (float *)stored + ((int64_t *)slots)[row] * 2 * width;
        memcpy(entry, (float *)key + row * key_stride, width * sizeof(float));
        memcpy(entry + width, (float *)value + row * value_stride, width * sizeof(float));
    }
    Py_RETURN_NONE;
}

static PyObject *attend(PyObject *module, PyObject *arguments) {
    size out, query, stride, stored, pages, pages_each, lengths, rows, heads, head_size, kv_heads, page_size, window;
    float scale;
    if (!PyArg_ParseTuple(arguments, "nnnnnnnnnnnnnf", &out, &query, &stride, &stored, &pages, &pages_each, &lengths,
                          &rows, &heads, &head_size, &kv_heads, &page_size, &window, &scale))
        return NULL;
    if (page_size > LARGEST_PAGE || heads % kv_heads)
        return PyErr_Format(PyExc_ValueError, "cannot attend with pages of %zd and %zd/%zd heads", page_size, heads, kv_heads);
#pragma omp parallel for
    for (size index = 0; index < rows * heads; index++) {
        size row = index / heads, head = index % heads, length = ((int64_t *)lengths)[row];
        attend_head((float *)out + index * head_size, (float *)query + row * stride + head * head_size,
                    (float *)stored + head / (heads / kv_heads) * head_size, (int64_t *)pages + row * pages_each,
                    window && length > window ? length - window : 0, length, page_size, kv_heads * head_size, head_size,
                    scale);
    }
    Py_RETURN_NONE;
}

#define EXPORT(function) {#function, function, METH_VARARGS}
static PyMethodDef functions[] = {
    EXPORT(rms_norm), EXPORT(gated_silu), EXPORT(tanh_gelu), EXPORT(snake), EXPORT(top_k), EXPORT(rotate),
    EXPORT(store), EXPORT(attend),
#if defined(__x86_64__)
    EXPORT(product), EXPORT(mix),
#endif
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, functions};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&definition); }
