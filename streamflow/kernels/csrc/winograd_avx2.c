/* Winograd's convolution with AVX2. */
#include "convolution.h"

#if defined(__x86_64__)
#pragma GCC target("avx2,fma")

#define KERNEL winograd_avx2
#define LANES 8
#define HIGH 6
#include "winograd.h"
#endif
