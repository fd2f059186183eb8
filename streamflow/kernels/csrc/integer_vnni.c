/* Integer products with AVX-512 VNNI. */
#include "products.h"

#if defined(__x86_64__)
#pragma GCC target("avx512f,avx512bw,avx512vl,avx512vnni,fma")

#define KERNELS integers_vnni
#define LANES 16
#define TALLEST 6
#define MULTIPLY_ADD _mm512_fmadd_ps
#define WIDEN(x) (Floats)((Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(x))) << 16)
#define ROUND _mm512_cvtps_epi32
/* With the intrinsic, GCC copies every sum to another register and back. */
#define DOT(sums, weights, x) __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x))
#include "integer.h"
#endif
