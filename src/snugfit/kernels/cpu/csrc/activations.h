// Activation quantization, inlined into each instruction set's file and vectorized there by the compiler.
#pragma once

#include "kernel.h"

namespace snugfit {

template <int Cols>
ALWAYS_INLINE Span quantize_span(float* __restrict x, int8_t* __restrict values) {
  const float largest = largest_magnitude(x, Cols);
  const float scale = largest / 127.0f;
  const float inverse = largest > 1e-30f ? 127.0f / largest : 0.0f;
  int32_t sum = 0, late = 0;
  for (int i = 0; i < Cols; ++i) {
    const float shifted = x[i] * inverse + kRounder;
    values[i] = static_cast<int8_t>(bit_cast<int32_t>(shifted));
    sum += values[i];
    late += values[i] & -(i >> 1 & 1);
    x[i] -= (shifted - kRounder) * scale;
  }
  const int16_t first = -kCentre * (sum - late), second = -kCentre * late;
  return {scale, static_cast<float>(sum), {first, second}};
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
