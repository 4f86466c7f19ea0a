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

template <int Cols>
ALWAYS_INLINE Span quantize_span(const float* __restrict x, int8_t* __restrict values) {
  const float largest = largest_magnitude(x, Cols);
  const float inverse = largest > 1e-30f ? 127.0f / largest : 0.0f;
  int32_t sum = 0, late = 0;
  for (int i = 0; i < Cols; ++i) {
    const int32_t value = bit_cast<uint32_t>(x[i] * inverse + kRounder) - bit_cast<uint32_t>(kRounder);
    values[i] = value, sum += value, late += value & -(i >> 1 & 1);
  }
  const int16_t first = -kCentre * (sum - late), second = -kCentre * late;
  return {largest / 127.0f, static_cast<float>(sum), {first, second}};
}

template <int Cols, Order Layout>
ALWAYS_INLINE Span quantize_wide_span(const float* __restrict x, int8_t* __restrict bytes) {
  constexpr float kLargest = 127 * 256 + 127;  // so that both bytes fit
  const float largest = largest_magnitude(x, Cols);
  const float inverse = largest > 1e-30f ? kLargest / largest : 0.0f;
  int16_t values[Cols];
  int32_t sum = 0;
  for (int i = 0; i < Cols; ++i) sum += values[i] = bit_cast<uint32_t>(x[i] * inverse + kRounder);
  if constexpr (Layout == Order::kEvenThenOdd) {
    for (int i = 0; i < Cols; i += 4) std::swap(values[i + 1], values[i + 2]);
    std::memcpy(bytes, values, sizeof values);
  } else {
    for (int first = 0; first < Cols; first += kChunkCols, bytes += 2 * kChunkCols)
      for (int i = 0; i < kChunkCols; ++i)
        bytes[i] = (values[first + i] + 128) >> 8, bytes[kChunkCols + i] = values[first + i];
  }
  return {largest / kLargest, static_cast<float>(sum), {}};
}

template <Order Layout = Order::kHighThenLow>
ALWAYS_INLINE void quantize_row(const float* row, int64_t chunks, int bytes, const Activations& out) {
  for (int64_t chunk = 0, span = 0; chunk < chunks; chunk += out.chunks_per_span, ++span) {
    const float* x = row + chunk * kChunkCols;
    int8_t* values = out.values + chunk * kChunkCols * bytes;
    if (out.chunks_per_span == 2 && chunk + 1 < chunks) {
      out.spans[span] = bytes == 1 ? quantize_span<2 * kChunkCols>(x, values)
                                   : quantize_wide_span<2 * kChunkCols, Layout>(x, values);
    } else {
      out.spans[span] = bytes == 1 ? quantize_span<kChunkCols>(x, values)
                                   : quantize_wide_span<kChunkCols, Layout>(x, values);
    }
  }
}

}  // namespace snugfit
