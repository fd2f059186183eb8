/* The direct form of convolution.h, and the entry points of both forms.
 *
 * It works through a stretch of steps at a time, which stays in the cache between the three parts.
 * The sums are those of products.c, so a step's result does not depend on where a stretch starts.
 */
#include "convolution.h"
#include "products.h"

#if defined(__x86_64__)
#include <omp.h>

enum { STRETCH_BYTES_EACH = 192 * 1024, MIN_STEPS_EACH = 192 };

/* Some steps of one item of the batch. */
typedef struct { size item, first, count; } Stretch;

/* tanh(signal) * sigmoid(gate) */
INLINE float gated_tanh(float signal, float gate) {
    float decay = exponential(-2 * (signal < -15 ? -15 : signal));
    return (1 - decay) / ((1 + decay) * (1 + exponential(gate < -50 ? 50 : -gate)));
}

VECTORISED static void activate(void *restrict out, Convolution own, Stretch part, bool narrow) {
    size channels = own.channels;
    for (size step = part.first; step < part.first + part.count; step++, out = AT(out, channels)) {
        const void *x = step_of(own.x, part.item, step, narrow);
        float above = own.mask.first ? GET(step_of(own.mask, part.item, step, narrow), 0) : 1;
        float below = above * own.slope;
        if (own.gated) EACH(i, channels, PUT(out, i, gated_tanh(GET(x, i), GET(x, channels + i)) * above));
        else EACH(i, channels, PUT(out, i, GET(x, i) * (GET(x, i) > 0 ? above : below)));
    }
}

VECTORISED static void add_residuals(Convolution own, Stretch part, bool narrow) {
    for (size step = part.first; step < part.first + part.count; step++) {
        void *restrict out = step_of(own.out, part.item, step, narrow);
        const void *one = step_of(own.residuals[0], part.item, step, narrow);
        const void *other = step_of(own.residuals[1], part.item, step, narrow);
        if (own.residuals[1].first)
            EACH(i, own.outputs, PUT(out, i, (GET(out, i) + GET(one, i) + GET(other, i)) * own.gain));
        else if (own.residuals[0].first) EACH(i, own.outputs, PUT(out, i, (GET(out, i) + GET(one, i)) * own.gain));
        else if (own.gain != 1) EACH(i, own.outputs, PUT(out, i, GET(out, i) * own.gain));
    }
}

static Stretch own_share(Stretch whole) {
    size thread = omp_get_thread_num(), threads = omp_get_num_threads();
    size start = whole.count * thread / threads, end = whole.count * (thread + 1) / threads;
    return (Stretch){whole.item, whole.first + start, end - start};
}

/* Every thread of a team calls this. `windows` has each step's inputs, which lie in one buffer. */
static void convolve_stretch(const Convolution *own, Matrix matrix, Stretch stretch, void **targets, void **windows) {
    const bool narrow = matrix.narrow;
    Stretch read = own_share((Stretch){stretch.item, stretch.first, stretch.count + span_of(own)});
    activate(AT(windows[0], (read.first - stretch.first) * own->channels), *own, read, narrow);

    Stretch written = own_share(stretch);
    for (size step = written.first; step < written.first + written.count; step++)
        targets[step - stretch.first] = step_of(own->out, stretch.item, step, narrow);
#pragma omp barrier
    multiply(stretch.count, targets, windows, matrix);
#pragma omp barrier
    add_residuals(*own, written, narrow);
}

static bool convolve_directly(const Convolution *own, Matrix matrix) {
    const bool narrow = matrix.narrow;
    size step_bytes = (size)AT(0, own->channels + own->outputs);
    size longest = max(STRETCH_BYTES_EACH / step_bytes, MIN_STEPS_EACH) * omp_get_max_threads();
    size length = divided_up(own->steps, divided_up(own->steps, longest));

    size table_bytes = divided_up(2 * length * sizeof(void *), 64) * 64;
    size buffer_bytes = divided_up((size)AT(0, (length + span_of(own)) * own->channels), 64) * 64;
    void **targets = aligned_alloc(64, table_bytes + buffer_bytes);
    if (!targets) return false;
    void **windows = targets + length;
    for (size step = 0; step < length; step++) windows[step] = AT((char *)targets + table_bytes, step * own->channels);

#pragma omp parallel if (own->steps * matrix.depth * matrix.outputs > 2 * WORTH_THREADS)
    for (size item = 0; item < own->batch; item++) {
        for (size first = 0; first < own->steps; first += length)
            convolve_stretch(own, matrix, (Stretch){item, first, min(length, own->steps - first)}, targets, windows);
    }
    free(targets);
    return true;
}

#define SIGNAL(signal) &(signal).first, &(signal).item, &(signal).step

/* A converter for PyArg_ParseTuple. It takes the five signals, and then the other fields in order. */
static int parse_convolution(PyObject *fields, void *address) {
    Convolution *own = address;
    return PyArg_ParseTuple(fields, "(nnn)(nnn)(nnn)(nnn)(nnn)nnnnnnffp", SIGNAL(own->out), SIGNAL(own->x),
                            SIGNAL(own->mask), SIGNAL(own->residuals[0]), SIGNAL(own->residuals[1]),
                            &own->batch, &own->steps, &own->channels, &own->outputs, &own->taps,
                            &own->dilation, &own->slope, &own->gain, &own->gated);
}

EXPORT(convolve) {
    Convolution own;
    Matrix matrix;
    int narrow;
    if (!PyArg_ParseTuple(arguments, "O&nnnnnnp", parse_convolution, &own, &matrix.panels, &matrix.scales,
                          &matrix.bias, &matrix.depth, &matrix.outputs, &matrix.format, &narrow))
        return NULL;
    matrix.narrow = narrow;
    matrix.channels = own.channels;
    matrix.gap = (own.dilation - 1) * own.channels;
    if (!convolve_directly(&own, matrix)) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

EXPORT(convolve_by_winograd) {
    Convolution own;
    const float *weights, *bias;
    if (!PyArg_ParseTuple(arguments, "O&nn", parse_convolution, &own, &weights, &bias)) return NULL;
    bool done = (instructions >= WITH_AVX512 ? winograd_avx512 : winograd_avx2)(&own, weights, bias);
    if (!done) return PyErr_NoMemory();
    Py_RETURN_NONE;
}
#endif
