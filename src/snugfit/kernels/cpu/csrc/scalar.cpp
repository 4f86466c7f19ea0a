// The plain twin of the vector routines. They must match it bit for bit.
#include <algorithm>
#include <array>

#include "activations.h"
#include "matmul.h"

#define TARGET

namespace snugfit {
namespace {

int field(const uint8_t* plane, int width, int quad, int byte) {
  return plane[plane_vector(width, quad) * kVectorBytes + byte] >> plane_shift(width, quad) & ((1 << width) - 1);
}

int code_at(const Weight& w, int64_t tile, int lane, uint64_t col) {
  const uint8_t* chunk = w.codes + tile * w.tile_bytes() + col / kChunkCols * w.bits * kVectorBytes;
  const int quad = col % kChunkCols / 4, byte = lane * 4 + col % 4, low = low_bits(w.bits);
  const int high = w.bits > low ? field(chunk + low * kVectorBytes, w.bits - low, quad, byte) : 0;
  return field(chunk, low, quad, byte) | high << low;
}

struct Grid {
  float scale, zero;
};

Grid grid_at(const Weight& w, int64_t tile, int lane, int64_t chunk) {
  const int64_t at = (tile * w.groups + chunk / w.chunks_per_group) * kTileRows + lane;
  return {from_half(w.scales[at]), w.float_zeros ? from_half(static_cast<const uint16_t*>(w.zeros)[at])
                                                 : static_cast<const uint8_t*>(w.zeros)[at]};
}

int value_at(const Weight& w, const Activations& x, int64_t col) {
  if (value_bytes(w.bits) == 1) return x.values[col];
  const int8_t* high = x.values + col + col / kChunkCols * kChunkCols;
  return 256 * high[0] + high[kChunkCols];
}

float dot(const Weight& w, int64_t tile, int lane, const Activations& x) {
  float total = 0;
  for (int64_t span = 0; span < x.span_count; ++span) {
    const int64_t chunk = span * x.chunks_per_span;
    const int64_t stop = std::min(chunk + x.chunks_per_span, w.chunks) * kChunkCols;
    int32_t sum = 0;
    for (int64_t col = chunk * kChunkCols; col < stop; ++col) sum += code_at(w, tile, lane, col) * value_at(w, x, col);

    const Grid grid = grid_at(w, tile, lane, chunk);
    const float centred = std::fma(-grid.zero, x.spans[span].sum, static_cast<float>(sum));
    total = std::fma(centred, grid.scale * x.spans[span].scale, total);
  }
  return total;
}

void multiply(const Weight& w, int64_t tile, int tiles, const Activations& x, int rows, Strip out) {
  for (int r = 0; r < rows; ++r)
    for (int i = 0; i < tiles * kTileRows; ++i)
      out[r][i] = dot(w, tile + i / kTileRows, i % kTileRows, x.from_row(r));
}

void quantize(const float* row, int64_t chunks, int bytes, const Activations& out) {
  quantize_row(row, chunks, bytes, out);
}

using Floats = std::array<float, 8>;

template <class Lane>
Floats lanes(Lane lane) {
  return {lane(0), lane(1), lane(2), lane(3), lane(4), lane(5), lane(6), lane(7)};
}

Floats splat(float x) { return lanes([&](int) { return x; }); }
Floats load(const float* at) { return lanes([&](int i) { return at[i]; }); }
Floats load_half(const uint16_t* at) { return lanes([&](int i) { return from_half(at[i]); }); }
Floats load_bfloat16(const uint16_t* at) { return lanes([&](int i) { return from_bfloat16(at[i]); }); }
Floats load_int8(const uint8_t* at) { return lanes([&](int i) { return float(int8_t(at[i])); }); }
void store(float* at, Floats x) { std::copy(x.begin(), x.end(), at); }
Floats add(Floats a, Floats b) { return lanes([&](int i) { return a[i] + b[i]; }); }
Floats mul(Floats a, Floats b) { return lanes([&](int i) { return a[i] * b[i]; }); }
Floats fused(Floats a, Floats b, Floats c) { return lanes([&](int i) { return std::fma(a[i], b[i], c[i]); }); }
Floats larger(Floats a, Floats b) { return lanes([&](int i) { return std::max(a[i], b[i]); }); }
float largest(Floats x) { return *std::max_element(x.begin(), x.end()); }

// Lane i is the sum of x[i]'s lanes.
Floats sums(const Floats (&x)[8]) {
  return lanes([&](int i) {
    const Floats& l = x[i];
    return ((l[0] + l[1]) + (l[2] + l[3])) + ((l[4] + l[5]) + (l[6] + l[7]));
  });
}

}  // namespace
}  // namespace snugfit

#include "flash_attention.h"

namespace snugfit {

const InstructionSet kScalar = {"scalar", [] { return true; }, kFloats, quantize, multiply};

void look_up(const Weight& w, int64_t id, float* out) {
  if (w.dense()) return read_floats(w.dtype, w.codes, id * w.cols, w.cols, out);
  const int64_t tile = id / kTileRows, lane = id % kTileRows;
  for (int64_t chunk = 0; chunk < w.chunks; ++chunk) {
    const Grid grid = grid_at(w, tile, lane, chunk);
    for (int64_t col = chunk * kChunkCols; col < std::min((chunk + 1) * kChunkCols, w.cols); ++col)
      out[col] =
          (code_at(w, tile, lane, col) - grid.zero) * grid.scale * (w.channel_scales ? w.channel_scales[col] : 1);
  }
}

}  // namespace snugfit
