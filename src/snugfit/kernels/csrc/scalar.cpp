// The plain twin of the vector routines. They must match it bit for bit.
#include <algorithm>
#include <cmath>

#include "activations.h"

namespace snugfit {
namespace {

float half_to_float(uint16_t half) {
  const int exponent = half >> 10 & 31, fraction = half & 1023;
  const float magnitude = exponent == 0    ? std::ldexp(static_cast<float>(fraction), -24)
                          : exponent == 31 ? (fraction ? NAN : INFINITY)
                                           : std::ldexp(static_cast<float>(fraction + 1024), exponent - 25);
  return half >> 15 ? -magnitude : magnitude;
}

int field(const uint8_t* plane, int width, int quad, int byte) {
  return plane[plane_vector(width, quad) * kVectorBytes + byte] >> plane_shift(width, quad) & ((1 << width) - 1);
}

int code_at(const Weight& w, int64_t tile, int lane, int64_t col) {
  const uint8_t* chunk = w.codes + tile * w.tile_bytes() + col / kChunkCols * w.bits * kVectorBytes;
  const int quad = col % kChunkCols / 4, byte = lane * 4 + col % 4, low = low_bits(w.bits);
  const int high = w.bits > low ? field(chunk + low * kVectorBytes, w.bits - low, quad, byte) : 0;
  return field(chunk, low, quad, byte) | high << low;
}

float dot(const Weight& w, int64_t tile, int lane, const Activations& x) {
  float total = 0;
  for (int64_t span = 0; span < x.span_count; ++span) {
    const int64_t chunk = span * x.chunks_per_span;
    const int64_t stop = std::min(chunk + x.chunks_per_span, w.chunks) * kChunkCols;
    int32_t sum = 0;
    for (int64_t col = chunk * kChunkCols; col < stop; ++col) sum += code_at(w, tile, lane, col) * x.values[col];

    const int64_t at = (tile * w.groups + chunk / w.chunks_per_group) * kTileRows + lane;
    const float zero = w.float_zeros ? half_to_float(static_cast<const uint16_t*>(w.zeros)[at])
                                     : static_cast<const uint8_t*>(w.zeros)[at];
    const float centred = std::fma(-zero, x.spans[span].sum, static_cast<float>(sum));
    total = std::fma(centred, half_to_float(w.scales[at]) * x.spans[span].scale, total);
  }
  return total;
}

void multiply(const Weight& w, int64_t tile, int tiles, const Activations& x, int rows, Strip out) {
  for (int r = 0; r < rows; ++r)
    for (int i = 0; i < tiles * kTileRows; ++i)
      out[r][i] = dot(w, tile + i / kTileRows, i % kTileRows, x.from_row(r));
}

void quantize(float* row, int64_t chunks, const Activations& out) { quantize_row(row, chunks, out); }

}  // namespace

const InstructionSet kScalar = {"scalar", [] { return true; }, quantize, multiply};

}  // namespace snugfit
