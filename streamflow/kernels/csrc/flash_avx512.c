/* Attention with AVX-512. */
#include "attention.h"

#if defined(__x86_64__)
#include <immintrin.h>
#pragma GCC target("avx512f,fma")

#define KERNEL attend_avx512
#define LANES 16
#define MAX_SUMS 24
#define MULTIPLY_ADD _mm512_fmadd_ps
#define LARGER _mm512_max_ps
#define WIDEN(x) (Vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(x))), 16)
#include "flash.h"
#endif
