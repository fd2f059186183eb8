/* Attention of one row for each sequence, straight from its pages. */
#include "_native.h"

#include <math.h>

enum { LARGEST_PAGE = 64, LARGEST_HEAD = 512 };
typedef float Lanes __attribute__((vector_size(32), aligned(4), may_alias));
typedef uint32_t Pairs __attribute__((vector_size(32), aligned(2), may_alias));

/* Sixteen channels, as two vectors. Narrow ones come as the even and the odd, which takes no shuffle. */
#define LOW(x) (narrow ? (Lanes)(*(const Pairs *)(x) << 16) : *(const Lanes *)(x))
#define HIGH(x) (narrow ? (Lanes)(*(const Pairs *)(x) & 0xFFFF0000) : ((const Lanes *)(x))[1])

typedef struct {
    const void *keys;
    const int64_t *pages;
    size first, length, page_size, kv_width, head_size;
    float scale;
    bool reads_first; /* of the heads that share its keys */
} Context;

/* Where a channel is in that order. */
INLINE size place_of(size i, size head_size, const bool narrow) {
    return narrow && i < (head_size & -16) ? (i & -16) + i % 2 * 8 + i % 16 / 2 : i;
}

INLINE float dot(const float *query, const void *key, size count, const bool narrow) {
    Lanes low = {0}, high = {0};
    size i = 0;
    for (; i + 16 <= count; i += 16) {
        low += *(const Lanes *)(query + i) * LOW(AT(key, i));
        high += *(const Lanes *)(query + i + 8) * HIGH(AT(key, i));
    }
    low += high;
    typedef float Half __attribute__((vector_size(16)));
    Half folded = (Half){low[0], low[1], low[2], low[3]} + (Half){low[4], low[5], low[6], low[7]};
    folded += (Half){folded[2], folded[3], folded[2], folded[3]};
    float sum = folded[0] + folded[1];
    for (; i < count; i++) sum += query[i] * GET(key, i);
    return sum;
}

/* Adds `16 * blocks` channels of a page's values. The sums stay in registers over the page. */
INLINE void weigh(float *sums, const void *value, const float *shares, size count, size stride, float decay,
                  const int blocks, const bool narrow) {
    Lanes kept[8];
    for (int v = 0; v < 2 * blocks; v++) kept[v] = ((Lanes *)sums)[v] * decay;
    for (size n = 0; n < count; n++)
        for (int v = 0; v < blocks; v++) {
            kept[2 * v] += shares[n] * LOW(AT(value, n * stride + 16 * v));
            kept[2 * v + 1] += shares[n] * HIGH(AT(value, n * stride + 16 * v));
        }
    for (int v = 0; v < 2 * blocks; v++) ((Lanes *)sums)[v] = kept[v];
}

/* A page at a time, with a running softmax. */
INLINE void attend_pages(void *out, const void *given, Context context, const size head_size, const bool narrow) {
    float largest = -INFINITY, total = 0, shares[LARGEST_PAGE], query[LARGEST_HEAD], sums[LARGEST_HEAD];
    size stride = 2 * context.kv_width, page_size = context.page_size;
    for (size i = 0; i < head_size; i++) query[place_of(i, head_size, narrow)] = GET(given, i), sums[i] = 0;
    for (size entry = context.first, count; entry < context.length; entry += count) {
        size page = entry / page_size, offset = entry % page_size;
        count = page_size - offset < context.length - entry ? page_size - offset : context.length - entry;
        const void *key = AT(context.keys, (context.pages[page] * page_size + offset) * stride);
        const void *value = AT(key, context.kv_width);
        /* The processor cannot guess where the next page is. */
        const char *next = entry + count < context.length ? AT(context.keys, context.pages[page + 1] * page_size * stride) : key;
        float before = largest;
        for (size n = 0; n < count; n++) {
            for (size byte = 0; context.reads_first && byte < (size)AT(0, head_size); byte += 64) {
                __builtin_prefetch(AT(next + byte, n * stride), 0, 2);
                __builtin_prefetch(AT(next + byte, n * stride + context.kv_width), 0, 2);
            }
            shares[n] = dot(query, AT(key, n * stride), head_size, narrow) * context.scale;
            largest = shares[n] > largest ? shares[n] : largest;
        }
        for (size n = 0; n < count; n++) shares[n] = exponential(shares[n] - largest);
        float decay = exponential(before - largest);
        total *= decay;
        for (size n = 0; n < count; n++) total += shares[n];
        size i = 0;
        for (; i + 64 <= head_size; i += 64) weigh(sums + i, AT(value, i), shares, count, stride, decay, 4, narrow);
        for (; i + 16 <= head_size; i += 16) weigh(sums + i, AT(value, i), shares, count, stride, decay, 1, narrow);
        for (; i < head_size; i++) {
            sums[i] *= decay;
            for (size n = 0; n < count; n++) sums[i] += shares[n] * GET(value, n * stride + i);
        }
    }
    for (size i = 0; i < head_size; i++) PUT(out, i, sums[place_of(i, head_size, narrow)] / total);
}

/* The commonest sizes are compiled on their own, with their loops unrolled. */
VECTORISED static void attend_head(void *out, const void *query, Context context, bool narrow) {
    if (context.head_size == 64) narrow ? attend_pages(out, query, context, 64, true) : attend_pages(out, query, context, 64, false);
    else if (context.head_size == 128) narrow ? attend_pages(out, query, context, 128, true) : attend_pages(out, query, context, 128, false);
    else if (narrow) attend_pages(out, query, context, context.head_size, true);
    else attend_pages(out, query, context, context.head_size, false);
}

PyObject *attend(PyObject *module, PyObject *arguments) {
    size out, query, stride, stored, pages, pages_each, lengths, rows, heads, head_size, kv_heads, page_size, window;
    float scale;
    int narrow;
    if (!PyArg_ParseTuple(arguments, "nnnnnnnnnnnnnfp", &out, &query, &stride, &stored, &pages, &pages_each, &lengths,
                          &rows, &heads, &head_size, &kv_heads, &page_size, &window, &scale, &narrow))
        return NULL;
    if (page_size > LARGEST_PAGE || head_size > LARGEST_HEAD || heads % kv_heads)
        return PyErr_Format(PyExc_ValueError, "cannot attend with pages of %zd and %zd/%zd heads of %zd", page_size, heads,
                            kv_heads, head_size);
#pragma omp parallel for
    for (size index = 0; index < rows * heads; index++) {
        size row = index / heads, head = index % heads, length = ((int64_t *)lengths)[row];
        Context context = {AT(stored, head / (heads / kv_heads) * head_size), (int64_t *)pages + row * pages_each,
                           window && length > window ? length - window : 0, length, page_size, kv_heads * head_size,
                           head_size, scale, head % (heads / kv_heads) == 0};
        attend_head(AT(out, index * head_size), AT(query, row * stride + head * head_size), context, narrow);
    }
    Py_RETURN_NONE;
}
