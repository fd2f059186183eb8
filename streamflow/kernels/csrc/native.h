/* What the C kernels share. Their arguments are addresses and sizes that native.py and its callers have checked.
 *
 * Activations are float32 or, if `narrow`, bfloat16. Arithmetic is in float32 either way.
 */
#pragma once

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#elif defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

/* A loop over `i` that is compiled once for each value of `narrow`, so that both vectorise. */
#define EACH(i, count, ...) \
    do { \
        if (narrow) for (size i = 0; i < (count); i++) { const bool narrow = true; __VA_ARGS__; } \
        else for (size i = 0; i < (count); i++) { const bool narrow = false; __VA_ARGS__; } \
    } while (0)
#define AT(address, i) ((void *)((char *)(address) + (i) * (narrow ? 2 : 4)))
#define GET(x, i) (narrow ? widened(((const uint16_t *)(x))[i]) : ((const float *)(x))[i])
#define PUT(x, i, value) (narrow ? (void)(((uint16_t *)(x))[i] = narrowed(value)) : (void)(((float *)(x))[i] = (value)))

typedef Py_ssize_t size;
typedef union { float value; uint32_t bits; } Word;
enum { WORTH_THREADS = 16384 };

INLINE size min(size a, size b) { return a < b ? a : b; }
INLINE size max(size a, size b) { return a > b ? a : b; }
INLINE size divided_up(size a, size b) { return (a + b - 1) / b; }

INLINE float widened(uint16_t bits) { return (Word){.bits = (uint32_t)bits << 16}.value; }

INLINE uint16_t narrowed(float value) {
    uint32_t bits = (Word){value}.bits;
    return (value != value ? 0x7FC00000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

/* Unlike libm's, it vectorises. Within 2e-7 relative; NaN stays NaN. */
INLINE float exponential(float x) {
    x = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
    Word rounded = {x * 1.44269504f + 12582912.0f}, power = {.bits = (rounded.bits + 127) << 23};
    float n = rounded.value - 12582912.0f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    return (1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * series)))) * power.value;
}

/* What products and attention may use, as `Instructions` in cpu.py numbers them. Each includes those before it. */
enum { WITH_PLAIN, WITH_AVX2, WITH_AVX512, WITH_VNNI, WITH_BF16, WITH_AMX };
extern int instructions;
bool request_amx(void);

/* Working memory of the calling thread, aligned to a cache line. */
enum { SCRATCH_BYTES = 1152 * 1024 };
void *thread_scratch(void);

void gate_row(void *restrict out, const void *x, size width, bool narrow);

/* `EXPORT(name) { ... }` defines a function of the module, whose tuple is `arguments`. */
typedef struct Export { PyMethodDef methods[2]; struct Export *next; } Export;
extern Export *exports;
#define EXPORT(name) \
    static PyObject *name(PyObject *module, PyObject *arguments); \
    __attribute__((constructor)) static void export_##name(void) { \
        static Export own = {{{#name, name, METH_VARARGS}}}; \
        own.next = exports; \
        exports = &own; \
    } \
    static PyObject *name(PyObject *module, PyObject *arguments)
