// Unpacks whole tiles to floats, for the products that take a weight's transpose.
#include <algorithm>

#include "matmul.h"

// Plain loops, which the compiler vectorizes for each target.
#if defined(__x86_64__)
#define CLONED __attribute__((target_clones("avx2", "default")))
#else
#define CLONED
#endif

namespace snugfit {
namespace {

// One tile, to out[col][16 rows] with `stride` floats from one column to the next.
template <int Bits>
ALWAYS_INLINE void unpack_tile(const Weight& w, int64_t tile, float* __restrict out, int64_t stride) {
  constexpr int kLow = low_bits(Bits), kHigh = Bits - kLow;
  float scales[kTileRows], zeros[kTileRows];
  for (int64_t chunk = 0; chunk < w.chunks; ++chunk) {
    if (chunk % w.chunks_per_group == 0) {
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
      const uint32_t *low = words[plane_vector(kLow, quad)], *high = kHigh ? words[kLow + plane_vector(kHigh, quad)] : low;
      const int low_shift = byte + plane_shift(kLow, quad), high_shift = byte + plane_shift(kHigh, quad);
      const float channel = w.channel_scales ? w.channel_scales[chunk * kChunkCols + col] : 1;
#pragma omp simd
      for (int row = 0; row < kTileRows; ++row) {
        const int code = (low[row] >> low_shift & ((1 << kLow) - 1)) | (high[row] >> high_shift & ((1 << kHigh) - 1)) << kLow;
        out[row] = (static_cast<float>(code) - zeros[row]) * scales[row] * channel;
      }
    }
  }
}

CLONED void unpack(const Weight& w, int64_t tile, float* out, int64_t stride) {
  switch (w.bits) {
    case 2: return unpack_tile<2>(w, tile, out, stride);
    case 3: return unpack_tile<3>(w, tile, out, stride);
    case 4: return unpack_tile<4>(w, tile, out, stride);
    case 5: return unpack_tile<5>(w, tile, out, stride);
    case 6: return unpack_tile<6>(w, tile, out, stride);
    case 8: return unpack_tile<8>(w, tile, out, stride);
  }
}

}  // namespace

void dequantize(const Weight& w, float* out, int64_t stride, int threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t tile = 0; tile < w.tiles(); ++tile) unpack(w, tile, out + tile * kTileRows, stride);
}

}  // namespace snugfit
