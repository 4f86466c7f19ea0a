// Unpacks tiles to floats, in plain loops that are inlined into each caller and vectorized for its target.
#pragma once

#include <algorithm>

#include "rotation.h"

namespace snugfit {

typedef uint32_t Words __attribute__((vector_size(32), aligned(4)));
typedef int32_t Integers __attribute__((vector_size(32)));

// One group of a tile's rows, in which a weight is exactly (level - zero) * scale - min.
struct ExactGrid {
  float scales[kTileRows], zeros[kTileRows] = {}, mins[kTileRows] = {};

  ALWAYS_INLINE ExactGrid(const Weight& w, int64_t tile, int64_t group) {
    const int64_t at = (tile * w.groups + group) * kTileRows;
    if (w.zero_type == Zeros::kHalves) read_floats(Dtype::kFloat16, w.zeros, at, kTileRows, zeros);
    if (w.zero_type == Zeros::kBytes) std::copy_n(w.zeros + at, kTileRows, zeros);
    if (w.zero_type == Zeros::kNone && !w.table) std::fill_n(zeros, kTileRows, w.centre());
    if (!w.blocks) {
      read_floats(Dtype::kFloat16, w.scales, at, kTileRows, scales);
      return;
    }
    const int kinds = w.zero_type == Zeros::kMins ? 2 : 1, mantissa = w.scale_type == Scales::kE3M4 ? 4 : 3;
    const float bias = mantissa == 4 ? 0x1p12f : 0x1p8f;
    float units[2 * kTileRows];
    const int64_t block = tile * w.blocks + group / w.groups_per_block;
    read_floats(Dtype::kFloat16, w.block_scales, block * kinds * kTileRows, kinds * kTileRows, units);
    for (int row = 0; row < kTileRows; ++row) {
      const uint8_t byte = w.scales[at + row];
      const float minifloat = from_half(from_minifloat(byte, 10 - mantissa)) * bias;
      scales[row] = (w.scale_type == Scales::kInt8 ? int8_t(byte) : minifloat) * units[row];
    }
    for (int row = 0; kinds == 2 && row < kTileRows; ++row) mins[row] = w.zeros[at + row] * units[kTileRows + row];
  }
};

ALWAYS_INLINE Octet octet(const float* at) { return *reinterpret_cast<const Octet*>(at); }

ALWAYS_INLINE Octet levels_of(const LevelTable& table, const Words& codes) {
#if defined(__clang__)
  Octet levels;
  for (int i = 0; i < 8; ++i) levels[i] = table.levels[codes[i]];
  return levels;
#else
  return __builtin_shuffle(octet(table.levels), octet(table.levels + 8), codes);
#endif
}

// One chunk of one tile, before its rotation and its channel scales.
template <int Bits>
ALWAYS_INLINE void unpack_chunk(const Weight& w, int64_t tile, int64_t chunk, ExactGrid& grid, Octet (*out)[2]) {
  constexpr int kLow = low_bits(Bits), kHigh = Bits - kLow, kLowMask = (1 << kLow) - 1, kHighMask = (1 << kHigh) - 1;
  Words words[Bits][2];  // each holds four columns of one row
  std::memcpy(words, w.codes + tile * w.tile_bytes() + chunk * sizeof words, sizeof words);
  for (int col = 0; col < kChunkCols; ++col) {
    if (w.halved && col % (kChunkCols / 2) == 0) grid = ExactGrid(w, tile, 2 * chunk + (col > 0));
    const int quad = col / 4, byte = col % 4 * 8;
    UNROLL for (int h = 0; h < 2; ++h) {
      Words codes = words[plane_vector(kLow, quad)][h] >> (byte + plane_shift(kLow, quad)) & kLowMask;
      if constexpr (kHigh > 0)
        codes |= (words[kLow + plane_vector(kHigh, quad)][h] >> (byte + plane_shift(kHigh, quad)) & kHighMask) << kLow;
      const Octet levels = w.table ? levels_of(*w.table, codes) : __builtin_convertvector((Integers)codes, Octet);
      out[col][h] = (levels - octet(grid.zeros + 8 * h)) * octet(grid.scales + 8 * h) - octet(grid.mins + 8 * h);
    }
  }
}

// Chunks `first` to `stop` of one tile, to out[col][16 rows], with `stride` floats between columns.
template <int Bits>
ALWAYS_INLINE void unpack_chunks(const Weight& w, int64_t tile, int64_t first, int64_t stop, float* __restrict out,
                                 int64_t stride) {
  const int64_t start = w.rotated ? first / 2 * 2 : first, end = std::min(stop * kChunkCols, w.cols);
  ExactGrid grid(w, tile, start / w.chunks_per_group);
  for (int64_t chunk = start; chunk < stop;) {
    const int64_t left = chunk * kChunkCols;
    const bool rotates = w.rotated && chunk % 2 == 0 && left + kRotatedCols <= w.cols;
    Octet values[kRotatedCols][2];
    for (int done = 0; done <= rotates; ++done, ++chunk) {
      if (chunk > start && chunk % w.chunks_per_group == 0) grid = ExactGrid(w, tile, chunk / w.chunks_per_group);
      unpack_chunk<Bits>(w, tile, chunk, grid, values + done * kChunkCols);
    }
    if (rotates) rotate_tile(values);
    for (int64_t col = std::max(left, first * kChunkCols); col < std::min(chunk * kChunkCols, end); ++col) {
      const float factor = w.channel_scale(col) * (rotates ? 0.125f : 1);
      Octet* own = reinterpret_cast<Octet*>(out + (col - first * kChunkCols) * stride);
      own[0] = values[col - left][0] * factor, own[1] = values[col - left][1] * factor;
    }
  }
}

ALWAYS_INLINE void unpack(const Weight& w, int64_t tile, int64_t first, int64_t stop, float* out, int64_t stride) {
  switch (w.bits) {
    case 2: return unpack_chunks<2>(w, tile, first, stop, out, stride);
    case 3: return unpack_chunks<3>(w, tile, first, stop, out, stride);
    case 4: return unpack_chunks<4>(w, tile, first, stop, out, stride);
    case 5: return unpack_chunks<5>(w, tile, first, stop, out, stride);
    case 6: return unpack_chunks<6>(w, tile, first, stop, out, stride);
    case 8: return unpack_chunks<8>(w, tile, first, stop, out, stride);
  }
}

}  // namespace snugfit
