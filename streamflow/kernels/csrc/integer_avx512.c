/* Integer products with AVX-512, on processors that lack VNNI. */
#include "products.h"

#if defined(__x86_64__)
#pragma GCC target("avx512f,avx512bw,avx512vl,fma")

INLINE __m512i with_signs_of(__m512i values, __m512i signs) {
    return _mm512_mask_sub_epi8(values, _mm512_movepi8_mask(signs), _mm512_setzero_si512(), values);
}

#define KERNELS integers_avx512
#define LANES 16
#define TALLEST 6
#define MULTIPLY_ADD _mm512_fmadd_ps
#define WIDEN(x) (Floats)((Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(x))) << 16)
#define ROUND _mm512_cvtps_epi32
#define PAIR_PRODUCTS(a, b) (Shorts)_mm512_maddubs_epi16((__m512i)(a), (__m512i)(b))
#define PAIR_SUMS(a) (Words)_mm512_madd_epi16((__m512i)(a), _mm512_set1_epi16(1))
#define MAGNITUDES(a) _mm512_abs_epi8((__m512i)(a))
#define WITH_SIGNS_OF(a, b) (Words)with_signs_of((__m512i)(a), (__m512i)(b))
#include "integer.h"
#endif
