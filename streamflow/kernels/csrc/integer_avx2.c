/* Integer products with AVX2. */
#include "products.h"

#if defined(__x86_64__)
#pragma GCC target("avx2,fma")

#define KERNELS integers_avx2
#define LANES 8
#define TALLEST 2
#define MULTIPLY_ADD _mm256_fmadd_ps
#define WIDEN(x) (Floats)((Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(x))) << 16)
#define ROUND _mm256_cvtps_epi32
#define PAIR_PRODUCTS(a, b) (Shorts)_mm256_maddubs_epi16((__m256i)(a), (__m256i)(b))
#define PAIR_SUMS(a) (Words)_mm256_madd_epi16((__m256i)(a), _mm256_set1_epi16(1))
#define MAGNITUDES(a) _mm256_abs_epi8((__m256i)(a))
#define WITH_SIGNS_OF(a, b) (Words)_mm256_sign_epi8((__m256i)(a), (__m256i)(b))
#include "integer.h"
#endif
