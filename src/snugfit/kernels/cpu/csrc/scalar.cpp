// The plain twin of the vector routines. They must match it bit for bit.
#include <algorithm>
#include <array>

#include "activations.h"
#include "matmul.h"
#include "unpack.h"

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

using Lanes = float;

float load_halves(const uint8_t* base, int64_t at) { return from_half(reinterpret_cast<const uint16_t*>(base)[at]); }
float load_bytes(const uint8_t* at) { return *at; }
float load_signed(const uint8_t* at) { return int8_t(*at); }
float load_minifloats(const uint8_t* at, int shift) { return from_half(from_minifloat(*at, shift)); }

}  // namespace
}  // namespace snugfit

#include "grids.h"

namespace snugfit {
namespace {

int64_t group_cols(const Weight& w) { return w.halved ? kChunkCols / 2 : w.chunks_per_group * kChunkCols; }

int value_at(const Weight& w, const Activations& x, int64_t col) {
  if (w.value_bytes() == 1) return x.values[col];
  const int8_t* high = x.values + col + col / kChunkCols * kChunkCols;
  return 256 * high[0] + high[kChunkCols];
}

float dot(const Weight& w, int64_t tile, int lane, const Activations& x) {
  const int64_t span_cols = w.halved ? kChunkCols / 2 : x.chunks_per_span * kChunkCols;
  float total = 0;
  for (int64_t span = 0; span < x.span_count; ++span) {
    const int64_t first = span * span_cols, group = first / group_cols(w);
    int32_t sum = 0;
    for (int64_t col = first; col < std::min(first + span_cols, w.chunks * kChunkCols); ++col) {
      const int code = code_at(w, tile, lane, col);
      sum += (w.table ? w.table->bytes[code] : code) * value_at(w, x, col);
    }
    const Units units = load_units(w, tile, group / w.groups_per_block, lane);
    const Grid grid = load_grid(w, (tile * w.groups + group) * kTileRows + lane, units);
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

void quantize(const float* row, const Weight& w, const Activations& out) {
  quantize_row(row, w, out);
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
  for (int64_t col = 0, group = 0; col < w.cols; ++group) {
    const ExactGrid grid(w, tile, group);
    for (const int64_t stop = std::min(col + group_cols(w), w.cols); col < stop; ++col) {
      const int code = code_at(w, tile, lane, col);
      out[col] = ((w.table ? w.table->levels[code] : code) - grid.zeros[lane]) * grid.scales[lane] - grid.mins[lane];
    }
  }
  if (w.rotated) rotate_row(out, w.cols);
  for (int64_t col = 0; w.channel_scales && col < w.cols; ++col) out[col] *= w.channel_scale(col);
}

}  // namespace snugfit
