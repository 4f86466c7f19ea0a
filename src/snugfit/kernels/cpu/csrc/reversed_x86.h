// The backward product's inner loops on x86. Both sides are rounded to 13 bits, which is finer than bfloat16, and
// vpmaddwd or vpdpwssd multiplies those faster than float32. Both give the same sums.
#pragma once
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 flags its own intrinsics
#include <immintrin.h>

#include "reversed.h"

#define TARGET __attribute__((target("avx2,f16c,fma")))
#define WIDE __attribute__((target("avx512f,avx512bw,avx512vl,avx512vnni,f16c,fma")))

namespace snugfit {
namespace {

constexpr float kLargest = 4095;  // kSpanRows products of two such fit in 32 bits
constexpr int kWidePanels = 4;    // tiles of sums that AVX-512's registers hold

bool can_reverse(const Reversed& call) { return (call.wide ? kAvx512Vnni : kAvx2).supported(); }

// Returns the scale.
TARGET ALWAYS_INLINE float narrow_inputs(const float* values, int32_t* words) {
  const float largest = largest_magnitude(values, kSpanRows);
  const __m256 inverse = _mm256_set1_ps(largest > 1e-30f ? kLargest / largest : 0.0f);
  for (int i = 0; i < kSpanRows; i += 16) {
    const __m256i low = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(values + i), inverse));
    const __m256i high = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(values + i + 8), inverse));
    // This shuffles the rows, in the same way on both sides.
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(words + i / 2), _mm256_packs_epi32(low, high));
  }
  return largest / kLargest;
}

TARGET ALWAYS_INLINE float narrow_column(const float* values, int32_t* words) { return narrow_inputs(values, words); }

TARGET ALWAYS_INLINE void add_span(const Inputs& x, const Column* columns, float (*totals)[kLanes]) {
  __m256i sums[kCols][2] = {};
#pragma GCC unroll 4
  for (int word = 0; word < kWords; ++word) {
    const __m256i* lanes = reinterpret_cast<const __m256i*>(x.words[word]);
    const __m256i low = _mm256_loadu_si256(lanes), high = _mm256_loadu_si256(lanes + 1);
    UNROLL for (int col = 0; col < kCols; ++col) {
      __m256i two, product;
      // In assembly, since it takes all 16 registers and the compiler would spill.
      asm("vpbroadcastd %6, %2\n\tvpmaddwd %2, %4, %3\n\tvpmaddwd %2, %5, %2\n\tvpaddd %3, %0, %0\n\tvpaddd %2, %1, %1"
          : "+x"(sums[col][0]), "+x"(sums[col][1]), "=&x"(two), "=&x"(product)
          : "x"(low), "x"(high), "m"(columns[col].words[word]));
    }
  }
  UNROLL for (int col = 0; col < kCols; ++col)
    UNROLL for (int half = 0; half < 2; ++half) {
      const __m256 scale = _mm256_mul_ps(_mm256_loadu_ps(x.scales + 8 * half), _mm256_set1_ps(columns[col].scale));
      float* total = totals[col] + 8 * half;
      _mm256_storeu_ps(total, _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums[col][half]), scale, _mm256_loadu_ps(total)));
    }
}

// As add_span for all of a group's columns, and for several panels at once. Their inputs are `spans` apart.
template <int Panels>
WIDE void add_wide_span(const Inputs* x, int64_t spans, int64_t left, int span, int cols, int64_t panel,
                        Workspace& space) {
  if constexpr (Panels > 1)
    if (left < Panels) return add_wide_span<Panels - 1>(x, spans, left, span, cols, panel, space);
  for (int first = 0; first < cols; first += kCols) {
    const Column* columns = space.columns[first / kCols][span];
    __m512i sums[Panels][kCols] = {};
    for (int word = 0; word < kWords; ++word) {
      __m512i lanes[Panels];
      UNROLL for (int p = 0; p < Panels; ++p) lanes[p] = _mm512_loadu_si512(x[p * spans].words[word]);
      UNROLL for (int col = 0; col < kCols; ++col) {
        const __m512i two = _mm512_set1_epi32(columns[col].words[word]);
        // GCC 12 copies the accumulator around the intrinsic.
        UNROLL for (int p = 0; p < Panels; ++p)
          asm("vpdpwssd %2, %1, %0" : "+v"(sums[p][col]) : "v"(lanes[p]), "v"(two));
      }
    }
    UNROLL for (int p = 0; p < Panels; ++p)
      UNROLL for (int col = 0; col < kCols; ++col) {
        const __m512 scale = _mm512_mul_ps(_mm512_loadu_ps(x[p * spans].scales), _mm512_set1_ps(columns[col].scale));
        float* total = space.sums[panel + p][first + col];
        _mm512_storeu_ps(total, _mm512_fmadd_ps(_mm512_cvtepi32_ps(sums[p][col]), scale, _mm512_loadu_ps(total)));
      }
  }
}

// Adds the `count` spans that are packed, for all panels. `x` is at the first of those spans.
TARGET ALWAYS_INLINE void add_spans(const Inputs* x, int64_t spans, int64_t panels, int count, int cols, bool wide,
                                    Workspace& space) {
  for (int64_t panel = 0; wide && panel < panels; panel += kWidePanels)
    for (int span = 0; span < count; ++span)
      add_wide_span<kWidePanels>(x + panel * spans + span, spans, panels - panel, span, cols, panel, space);
  for (int64_t panel = 0; !wide && panel < panels; ++panel)
    for (int col = 0; col < cols; col += kCols)
      for (int span = 0; span < count; ++span)
        add_span(x[panel * spans + span], space.columns[col / kCols][span], space.sums[panel] + col);
}

}  // namespace
}  // namespace snugfit
