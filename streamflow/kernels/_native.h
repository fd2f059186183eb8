/* What the C kernels share. Their arguments are addresses and sizes that native.py and its callers have checked. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

typedef Py_ssize_t size;
enum { WORTH_THREADS = 16384 };

void gate_row(float *restrict out, const float *x, size width);
PyObject *product(PyObject *module, PyObject *arguments);
PyObject *mix(PyObject *module, PyObject *arguments);
