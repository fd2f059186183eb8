/* Attention with AVX2. */
#include "attention.h"

#if defined(__x86_64__)
#include <immintrin.h>
#pragma GCC target("avx2,fma")

#define KERNEL attend_avx2
#define LANES 8
#define MAX_SUMS 12
#define MULTIPLY_ADD _mm256_fmadd_ps
#define LARGER _mm256_max_ps
#define WIDEN(x) (Vector)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(x))), 16)
#include "flash.h"
#endif
