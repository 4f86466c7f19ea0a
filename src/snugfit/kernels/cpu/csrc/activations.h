// Activation quantization, inlined into each instruction set's file and vectorized there by the compiler.
#pragma once

#include <utility>

#include "kernel.h"

namespace snugfit {

// How the 64 bytes of a chunk of 16-bit values are ordered.
enum class Order {
  kHighThenLow,  // 32 high bytes and 32 low ones, both signed: value = 256 * high + low
  kEvenThenOdd,  // whole values, with each quad as columns 0, 2, 1, 3
};

// With a narrow table, AVX2 sums a span's products in two lanes of 16 bits: each quad's first two, and its last two. So
// the magnitudes of a lane's values must sum to under 2^15 / kNarrowLevel. Rounding may add a half to each of its 32.
constexpr float kLaneMost = (1 << 15) / kNarrowLevel - 1 - 17;

template <int Cols>
ALWAYS_INLINE float step_for_lanes(const float* x) {
  float sums[8] = {};
  for (int first = 0; first < Cols; first += 8)
    for (int i = 0; i < 8; ++i) sums[i] += std::fabs(x[first + i]) * (1 / kLaneMost);
  const float early = (sums[0] + sums[1]) + (sums[4] + sums[5]), late = (sums[2] + sums[3]) + (sums[6] + sums[7]);
  return early > late ? early : late;
}

template <int Cols>
ALWAYS_INLINE Span quantize_span(const float* __restrict x, bool narrow_table, int8_t* __restrict values) {
  float largest = largest_magnitude(x, Cols);
  if (const float needed = narrow_table ? 127.0f * step_for_lanes<Cols>(x) : 0; needed > largest) largest = needed;
  const float inverse = largest > 1e-30f ? 127.0f / largest : 0.0f;
  int32_t sum = 0, late = 0;
  for (int i = 0; i < Cols; ++i) {
    const int32_t value = bit_cast<uint32_t>(x[i] * inverse + kRounder) - bit_cast<uint32_t>(kRounder);
    values[i] = value, sum += value, late += value & -(i >> 1 & 1);
  }
  const int centre = narrow_table ? kNarrowLevel : kCentre;
  const int16_t first = -centre * (sum - late), second = -centre * late;
  return {largest / 127.0f, static_cast<float>(sum), {first, second}};
}

// For the span that starts at that column of the row's `bytes`.
template <int Cols, Order Layout>
ALWAYS_INLINE Span quantize_wide_span(const float* __restrict x, int64_t col, int8_t* __restrict bytes) {
  constexpr float kLargest = 127 * 256 + 127;  // so that both bytes fit
  constexpr int kRun = Cols < kChunkCols ? Cols : kChunkCols;
  const float largest = largest_magnitude(x, Cols);
  const float inverse = largest > 1e-30f ? kLargest / largest : 0.0f;
  int16_t values[Cols];
  int32_t sum = 0;
  for (int i = 0; i < Cols; ++i) sum += values[i] = bit_cast<uint32_t>(x[i] * inverse + kRounder);
  if constexpr (Layout == Order::kEvenThenOdd) {
    for (int i = 0; i < Cols; i += 4) std::swap(values[i + 1], values[i + 2]);
    std::memcpy(bytes + 2 * col, values, sizeof values);
  } else {
    bytes += 2 * col - col % kChunkCols;
    for (int first = 0; first < Cols; first += kChunkCols, bytes += 2 * kChunkCols)
      for (int i = 0; i < kRun; ++i)
        bytes[i] = (values[first + i] + 128) >> 8, bytes[kChunkCols + i] = values[first + i];
  }
  return {largest / kLargest, static_cast<float>(sum), {}};
}

template <int Cols, Order Layout>
ALWAYS_INLINE int64_t quantize_spans(const float* row, int64_t col, const Weight& w, int8_t* values, Span*& span) {
  const bool wide = w.value_bytes() == 2, narrow_table = w.narrow_table();
  for (const int64_t stop = w.chunks * kChunkCols; col + Cols <= stop; col += Cols)
    *span++ = wide ? quantize_wide_span<Cols, Layout>(row + col, col, values)
                   : quantize_span<Cols>(row + col, narrow_table, values + col);
  return col;
}

template <Order Layout = Order::kHighThenLow>
ALWAYS_INLINE void quantize_row(const float* row, const Weight& w, const Activations& out) {
  Span* span = out.spans;
  int64_t col = 0;
  if (w.halved) col = quantize_spans<kChunkCols / 2, Layout>(row, col, w, out.values, span);
  if (out.chunks_per_span == 2) col = quantize_spans<2 * kChunkCols, Layout>(row, col, w, out.values, span);
  quantize_spans<kChunkCols, Layout>(row, col, w, out.values, span);
}

}  // namespace snugfit
