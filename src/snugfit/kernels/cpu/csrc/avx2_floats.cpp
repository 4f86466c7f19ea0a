// The float routines in AVX2. Processors with AVX-512 use them too: attention waits for memory, not for arithmetic.
#if defined(__x86_64__)
#include <immintrin.h>

#include "kernel.h"

#define TARGET __attribute__((target("avx2,f16c,fma")))

namespace snugfit {
namespace {

using Floats = __m256;

TARGET ALWAYS_INLINE __m128i load_bytes(const void* at) { return _mm_loadu_si128(static_cast<const __m128i*>(at)); }

TARGET ALWAYS_INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
TARGET ALWAYS_INLINE Floats load(const float* at) { return _mm256_loadu_ps(at); }
TARGET ALWAYS_INLINE Floats load_half(const uint16_t* at) { return _mm256_cvtph_ps(load_bytes(at)); }
TARGET ALWAYS_INLINE Floats load_bfloat16(const uint16_t* at) {
  // Both halves of the vector get all eight values, and one shuffle spreads four of them in each.
  const __m256i spread = _mm256_setr_epi32(0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,  //
                                           0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff);
  return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_bytes(at)), spread));
}
TARGET ALWAYS_INLINE Floats load_int8(const uint8_t* at) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(at)));
}
TARGET ALWAYS_INLINE void store(float* at, Floats x) { _mm256_storeu_ps(at, x); }
TARGET ALWAYS_INLINE Floats add(Floats a, Floats b) { return _mm256_add_ps(a, b); }
TARGET ALWAYS_INLINE Floats mul(Floats a, Floats b) { return _mm256_mul_ps(a, b); }
TARGET ALWAYS_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
TARGET ALWAYS_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }

TARGET ALWAYS_INLINE float largest(Floats x) {
  x = larger(x, _mm256_permute2f128_ps(x, x, 1));
  x = larger(x, _mm256_shuffle_ps(x, x, 0x4e));
  return _mm256_cvtss_f32(larger(x, _mm256_shuffle_ps(x, x, 0xb1)));
}

TARGET ALWAYS_INLINE Floats add_pairs(Floats a, Floats b) {
  return add(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd));
}

TARGET ALWAYS_INLINE Floats sums(const Floats (&x)[8]) {
  const Floats low = add_pairs(add_pairs(x[0], x[1]), add_pairs(x[2], x[3]));
  const Floats high = add_pairs(add_pairs(x[4], x[5]), add_pairs(x[6], x[7]));
  return add(_mm256_blend_ps(low, high, 0xf0), _mm256_permute2f128_ps(low, high, 0x21));
}

}  // namespace
}  // namespace snugfit

#include "flash_attention.h"

const snugfit::FloatRoutines snugfit::kAvx2Floats = kFloats;
#endif
