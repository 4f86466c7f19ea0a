// The backward product's inner loops on Arm. Its 16-bit multiply-add is no wider than its float32 one, so SDOT
// multiplies 8-bit weights by the two bytes of 16-bit inputs in turn. That takes half of float32's instructions.
#pragma once
#include <arm_neon.h>

#include "reversed.h"

#if defined(__clang__)
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif

namespace snugfit {
namespace {

constexpr float kLargestWeight = 127, kLargestInput = 127 * 256;
constexpr int kByteWords = kSpanRows / 4;  // of one byte of each of a span's values

bool can_reverse(const Reversed&) { return kNeon.supported(); }

// Eight values, rounded so that `largest` becomes `top`.
ALWAYS_INLINE int16x8_t rounded(const float* values, float largest, float top) {
  const float inverse = largest > 1e-30f ? top / largest : 0.0f;
  const int32x4_t low = vcvtnq_s32_f32(vmulq_n_f32(vld1q_f32(values), inverse));
  return vmovn_high_s32(vmovn_s32(low), vcvtnq_s32_f32(vmulq_n_f32(vld1q_f32(values + 4), inverse)));
}

// The high bytes come first, and then the low ones, which are signed too. Returns the scale.
ALWAYS_INLINE float narrow_inputs(const float* values, int32_t* words) {
  const float largest = largest_magnitude(values, kSpanRows);
  int8_t bytes[2][kSpanRows];
  for (int i = 0; i < kSpanRows; i += 8) {
    const int16x8_t both = rounded(values + i, largest, kLargestInput);
    vst1_s8(bytes[0] + i, vrshrn_n_s16(both, 8)), vst1_s8(bytes[1] + i, vmovn_s16(both));
  }
  std::memcpy(words, bytes, sizeof bytes);
  return largest / kLargestInput;
}

ALWAYS_INLINE float narrow_column(const float* values, int32_t* words) {
  const float largest = largest_magnitude(values, kSpanRows);
  for (int i = 0; i < kSpanRows; i += 8)
    vst1_s8(reinterpret_cast<int8_t*>(words) + i, vmovn_s16(rounded(values + i, largest, kLargestWeight)));
  return largest / kLargestWeight;
}

// One word of each token's inputs, times word `Lane` of each column's `weights`.
template <int Lane>
TARGET ALWAYS_INLINE void add_word(const int32_t* inputs, const int8x16_t (&weights)[kCols],
                                   int32x4_t (&sums)[kCols][kLanes / 4]) {
  UNROLL for (int part = 0; part < kLanes / 4; ++part) {
    const int8x16_t tokens = vreinterpretq_s8_s32(vld1q_s32(inputs + 4 * part));
    // In assembly, since it takes 31 registers and the compiler would spill.
    UNROLL for (int col = 0; col < kCols; ++col)
      asm volatile("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sums[col][part]) : "w"(tokens), "w"(weights[col]), "i"(Lane));
  }
}

TARGET ALWAYS_INLINE void add_span(const Inputs& x, const Column* columns, float (*totals)[kLanes]) {
  int32x4_t sums[kCols][kLanes / 4] = {};
  UNROLL for (int byte = 0; byte < 2; ++byte) {
    UNROLL for (int col = 0; col < kCols * byte; ++col)
      UNROLL for (int part = 0; part < kLanes / 4; ++part) sums[col][part] = vshlq_n_s32(sums[col][part], 8);
#pragma GCC unroll 1
    for (int word = 0; word < kByteWords; word += 4) {
      int8x16_t weights[kCols];
      UNROLL for (int col = 0; col < kCols; ++col)
        weights[col] = vld1q_s8(reinterpret_cast<const int8_t*>(columns[col].words + word));
      const auto* inputs = x.words + byte * kByteWords + word;
      add_word<0>(inputs[0], weights, sums), add_word<1>(inputs[1], weights, sums);
      add_word<2>(inputs[2], weights, sums), add_word<3>(inputs[3], weights, sums);
    }
  }
  UNROLL for (int col = 0; col < kCols; ++col)
    UNROLL for (int part = 0; part < kLanes / 4; ++part) {
      const float32x4_t scale = vmulq_n_f32(vld1q_f32(x.scales + 4 * part), columns[col].scale);
      float* total = totals[col] + 4 * part;
      vst1q_f32(total, vfmaq_f32(vld1q_f32(total), vcvtq_f32_s32(sums[col][part]), scale));
    }
}

// Adds the `count` spans that are packed, for all panels. `x` is at the first of those spans.
TARGET void add_spans(const Inputs* x, int64_t spans, int64_t panels, int count, int cols, bool, Workspace& space) {
  for (int64_t panel = 0; panel < panels; ++panel)
    for (int col = 0; col < cols; col += kCols)
      for (int span = 0; span < count; ++span)
        add_span(x[panel * spans + span], space.columns[col / kCols][span], space.sums[panel] + col);
}

}  // namespace
}  // namespace snugfit
