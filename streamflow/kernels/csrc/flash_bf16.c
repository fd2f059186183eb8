/* Attention with AVX-512 BF16, which multiplies two channels of a score at once. */
#include "attention.h"

#if defined(__x86_64__)
#include <immintrin.h>
#pragma GCC target("avx512f,avx512bw,avx512vl,avx512bf16,fma")

#define KERNEL attend_bf16
#define LANES 16
#define MAX_SUMS 24
#define MULTIPLY_ADD _mm512_fmadd_ps
#define MULTIPLY_ADD_PAIRS(a, b, c) _mm512_dpbf16_ps(c, (__m512bh)(a), (__m512bh)(b))
#define LARGER _mm512_max_ps
#define WIDEN(x) (Vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(x))), 16)
#include "flash.h"
#endif
