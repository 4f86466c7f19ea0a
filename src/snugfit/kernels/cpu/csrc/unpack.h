// Unpacks tiles to floats, in plain loops that are inlined into each caller and vectorized for its target.
#pragma once

#include <algorithm>

#include "kernel.h"

namespace snugfit {

// Chunks `first` to `stop` of one tile, to out[col][16 rows], with `stride` floats between columns.
template <int Bits>
ALWAYS_INLINE void unpack_chunks(const Weight& w, int64_t tile, int64_t first, int64_t stop, float* __restrict out,
                                 int64_t stride) {
  constexpr int kLow = low_bits(Bits), kHigh = Bits - kLow, kLowMask = (1 << kLow) - 1, kHighMask = (1 << kHigh) - 1;
  float scales[kTileRows], zeros[kTileRows];
  for (int64_t chunk = first; chunk < stop; ++chunk) {
    if (chunk == first || chunk % w.chunks_per_group == 0) {
      const int64_t at = (tile * w.groups + chunk / w.chunks_per_group) * kTileRows;
      read_floats(Dtype::kFloat16, w.scales, at, kTileRows, scales);
      if (w.float_zeros) read_floats(Dtype::kFloat16, w.zeros, at, kTileRows, zeros);
      if (!w.float_zeros) std::copy_n(static_cast<const uint8_t*>(w.zeros) + at, kTileRows, zeros);
    }
    uint32_t words[Bits][kTileRows];  // each holds four columns of one row
    std::memcpy(words, w.codes + tile * w.tile_bytes() + chunk * sizeof words, sizeof words);
    const int count = std::min<int64_t>(kChunkCols, w.cols - chunk * kChunkCols);
    for (int col = 0; col < count; ++col, out += stride) {
      const int quad = col / 4, byte = col % 4 * 8;
      const uint32_t* low = words[plane_vector(kLow, quad)];
      const uint32_t* high = kHigh ? words[kLow + plane_vector(kHigh, quad)] : low;
      const int low_shift = byte + plane_shift(kLow, quad), high_shift = byte + plane_shift(kHigh, quad);
      const float channel = w.channel_scales ? w.channel_scales[chunk * kChunkCols + col] : 1;
#pragma omp simd
      for (int row = 0; row < kTileRows; ++row) {
        const int code = (low[row] >> low_shift & kLowMask) | (high[row] >> high_shift & kHighMask) << kLow;
        out[row] = (static_cast<float>(code) - zeros[row]) * scales[row] * channel;
      }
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
