// AVX-512 VNNI. A vector holds 4 columns of 16 weight rows, so each 32-bit lane accumulates one output
// and no horizontal sum is ever needed.
#if defined(__x86_64__)
#pragma GCC diagnostic ignored "-Wuninitialized"  // GCC 12 flags its own intrinsics
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>

#include "activations.h"

#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512vnni,f16c,fma")))

namespace snugfit {
namespace {

constexpr int kPrefetchBytes = 4096;

// The codes of one quad, one per byte.
template <int Bits>
TARGET ALWAYS_INLINE __m512i unpack(const uint8_t* chunk, int quad) {
  constexpr int kLow = low_bits(Bits), kHigh = Bits - kLow;
  __m512i codes = _mm512_loadu_si512(chunk + plane_vector(kLow, quad) * kVectorBytes);
  if constexpr (kLow < 8) {
    if (plane_shift(kLow, quad)) codes = _mm512_srli_epi16(codes, plane_shift(kLow, quad));
    codes = _mm512_and_si512(codes, _mm512_set1_epi8((1 << kLow) - 1));
  }
  if constexpr (kHigh > 0) {
    __m512i high = _mm512_loadu_si512(chunk + (kLow + plane_vector(kHigh, quad)) * kVectorBytes);
    const int up = kLow - plane_shift(kHigh, quad);
    high = up >= 0 ? _mm512_slli_epi16(high, up) : _mm512_srli_epi16(high, -up);
    const __m512i mask = _mm512_set1_epi8(((1 << kHigh) - 1) << kLow);
    codes = _mm512_ternarylogic_epi32(codes, high, mask, 0xF8);  // codes | (high & mask)
  }
  return codes;
}

// sum += codes . x. GCC 12 copies the accumulator around the intrinsic, which halves the throughput.
TARGET ALWAYS_INLINE void dot4(__m512i& sum, __m512i codes, __m512i x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
}

TARGET ALWAYS_INLINE __m512 load_halves(const void* base, int64_t at) {
  return _mm512_cvtph_ps(_mm256_loadu_epi16(static_cast<const uint16_t*>(base) + at));
}

TARGET ALWAYS_INLINE __m512 load_zeros(const Weight& w, int64_t at) {
  if (w.float_zeros) return load_halves(w.zeros, at);
  return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_epi8(static_cast<const uint8_t*>(w.zeros) + at)));
}

template <int Bits, int Tiles, int Rows>
TARGET ALWAYS_INLINE void add_chunk(const uint8_t* codes, int64_t tile_bytes, const int8_t* x, int64_t stride,
                                    __m512i (&sums)[Rows][Tiles]) {
  UNROLL for (int t = 0; t < Tiles; ++t)
    UNROLL for (int line = 0; line < Bits; ++line)
      __builtin_prefetch(codes + t * tile_bytes + line * kVectorBytes + kPrefetchBytes);
  UNROLL for (int quad = 0; quad < kQuads; ++quad) {
    __m512i weights[Tiles];
    UNROLL for (int t = 0; t < Tiles; ++t) weights[t] = unpack<Bits>(codes + t * tile_bytes, quad);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const __m512i four = _mm512_broadcastd_epi32(_mm_loadu_si32(x + r * stride + quad * 4));
      UNROLL for (int t = 0; t < Tiles; ++t) dot4(sums[r][t], weights[t], four);
    }
  }
}

template <int Bits, int Tiles, int Rows>
TARGET void block(const Weight& w, int64_t tile, const Activations& x, float* out) {
  constexpr int kBytes = value_bytes(Bits);
  const int64_t tile_bytes = w.tile_bytes();
  const uint8_t* codes = w.codes + tile * tile_bytes;
  __m512 totals[Rows][Tiles] = {};
  int64_t group = 0, group_end = w.chunks_per_group;
  for (int64_t chunk = 0, span = 0; span < x.span_count; ++span) {
    if (chunk == group_end) ++group, group_end += w.chunks_per_group;
    __m512i sums[Rows][Tiles] = {};
    const int64_t stop = chunk + x.chunks_per_span < w.chunks ? chunk + x.chunks_per_span : w.chunks;
    UNROLL for (int byte = 0; byte < kBytes; ++byte) {  // the values' high bytes first
      if (byte)
        UNROLL for (int r = 0; r < Rows; ++r)
          UNROLL for (int t = 0; t < Tiles; ++t) sums[r][t] = _mm512_slli_epi32(sums[r][t], 8);
      int64_t at = chunk;
      do {
        add_chunk<Bits, Tiles, Rows>(codes + at * Bits * kVectorBytes, tile_bytes,
                                     x.values + (at * kBytes + byte) * kChunkCols, x.stride, sums);
      } while (++at < stop);
    }
    chunk = stop;
    UNROLL for (int t = 0; t < Tiles; ++t) {
      const int64_t at = ((tile + t) * w.groups + group) * kTileRows;
      const __m512 scale = load_halves(w.scales, at), zero = load_zeros(w, at);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Span& s = x.spans[r * x.span_count + span];
        const __m512 centred = _mm512_fnmadd_ps(zero, _mm512_set1_ps(s.sum), _mm512_cvtepi32_ps(sums[r][t]));
        totals[r][t] = _mm512_fmadd_ps(centred, _mm512_mul_ps(scale, _mm512_set1_ps(s.scale)), totals[r][t]);
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int t = 0; t < Tiles; ++t) _mm512_storeu_ps(out + r * kPanelRows + t * kTileRows, totals[r][t]);
}

template <int Bits, int Rows = kStripRows>
void panel(const Weight& w, int64_t tile, int tiles, const Activations& x, int rows, float* out) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return panel<Bits, Rows - 1>(w, tile, tiles, x, rows, out);
  }
  constexpr int kTiles = 2;  // as many as the 32 registers hold beside a full strip
  int t = 0;
  for (; t + kTiles <= tiles; t += kTiles) block<Bits, kTiles, Rows>(w, tile + t, x, out + t * kTileRows);
  for (; t < tiles; ++t) block<Bits, 1, Rows>(w, tile + t, x, out + t * kTileRows);
}

void multiply(const Weight& w, int64_t tile, int tiles, const Activations& x, int rows, Strip out) {
  with_bits(w.bits, [&](auto bits) { panel<decltype(bits)::value>(w, tile, tiles, x, rows, out[0]); });
}

TARGET void quantize(const float* row, int64_t chunks, int bytes, const Activations& out) {
  quantize_row(row, chunks, bytes, out);
}

bool supported() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}

}  // namespace

const InstructionSet kAvx512Vnni = {"avx512-vnni", supported, kAvx2Floats, quantize, multiply};

}  // namespace snugfit
#endif
