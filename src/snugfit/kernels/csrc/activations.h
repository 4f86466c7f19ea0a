// Activation quantization, inlined into each instruction set's file and vectorized there by the compiler.
#pragma once

#include "kernel.h"

namespace snugfit {

template <int Cols>
ALWAYS_INLINE Span quantize_span(float* __restrict x, int8_t* __restrict values) {
  // Magnitudes order like their bit patterns, with NaN on top, so a NaN reaches the output.
  int32_t top = 0;
  for (int i = 0; i < Cols; ++i) {
    const int32_t magnitude = bit_cast<int32_t>(x[i]) & 0x7fffffff;
    top = magnitude > top ? magnitude : top;
  }
  const float largest = bit_cast<float>(top);
  const float scale = largest / 127.0f;
  const float inverse = largest > 1e-30f ? 127.0f / largest : 0.0f;
  constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  int32_t sum = 0;
  for (int i = 0; i < Cols; ++i) {
    const float shifted = x[i] * inverse + kRounder;
    values[i] = static_cast<int8_t>(bit_cast<int32_t>(shifted));
    sum += values[i];
    x[i] -= (shifted - kRounder) * scale;
  }
  return {scale, static_cast<float>(sum)};
}

ALWAYS_INLINE void quantize_row(float* row, int64_t chunks, const Activations& out) {
  for (int64_t chunk = 0, span = 0; chunk < chunks; chunk += out.chunks_per_span, ++span) {
    const int64_t col = chunk * kChunkCols;
    const bool wide = out.chunks_per_span == 2 && chunk + 1 < chunks;
    out.spans[span] = wide ? quantize_span<2 * kChunkCols>(row + col, out.values + col)
                           : quantize_span<kChunkCols>(row + col, out.values + col);
  }
}

}  // namespace snugfit
