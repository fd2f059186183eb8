/* Winograd's convolution with AVX-512. */
#include "convolution.h"

#if defined(__x86_64__)
#pragma GCC target("avx512f,fma")

#define KERNEL winograd_avx512
#define LANES 16
#define HIGH 12
#include "winograd.h"
#endif
