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

// With VBMI, one vpermb looks a code up whatever the bits above it are, since the table repeats. So it needs no mask.
template <class C>
struct Permuted : C {};
template <class C>
constexpr bool kPermutes = false;
template <class C>
constexpr bool kPermutes<Permuted<C>> = true;

// The codes of one quad, or their bytes of the table, one per byte.
template <class C>
TARGET ALWAYS_INLINE __m512i unpack(const uint8_t* chunk, int quad, __m512i table) {
  constexpr int kLow = low_bits(C::kBits), kHigh = C::kBits - kLow;
  const __m512i low_mask = _mm512_set1_epi8((1 << kLow) - 1);
  __m512i codes = _mm512_loadu_si512(chunk + plane_vector(kLow, quad) * kVectorBytes);
  if (plane_shift(kLow, quad)) codes = _mm512_srli_epi16(codes, plane_shift(kLow, quad));
  if constexpr (kLow < 8 && !kPermutes<C>) codes = _mm512_and_si512(codes, low_mask);
  if constexpr (kHigh > 0) {
    __m512i high = _mm512_loadu_si512(chunk + (kLow + plane_vector(kHigh, quad)) * kVectorBytes);
    const int up = kLow - plane_shift(kHigh, quad);
    high = up >= 0 ? _mm512_slli_epi16(high, up) : _mm512_srli_epi16(high, -up);
    const __m512i mask = _mm512_set1_epi8(((1 << kHigh) - 1) << kLow);
    codes = kPermutes<C> ? _mm512_ternarylogic_epi32(codes, high, low_mask, 0xE4)  // low_mask ? codes : high
                         : _mm512_ternarylogic_epi32(codes, high, mask, 0xF8);     // codes | (high & mask)
  }
  if constexpr (kPermutes<C>) asm("vpermb %1, %0, %0" : "+v"(codes) : "v"(table));
  return C::kTable && !kPermutes<C> ? _mm512_shuffle_epi8(table, codes) : codes;
}

// sum += codes . x. GCC 12 copies the accumulator around the intrinsic, which halves the throughput.
TARGET ALWAYS_INLINE void dot4(__m512i& sum, __m512i codes, __m512i x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
}

using Lanes = __m512;

TARGET ALWAYS_INLINE __m512 load_halves(const uint8_t* base, int64_t at) {
  return _mm512_cvtph_ps(_mm256_loadu_epi16(base + 2 * at));
}
TARGET ALWAYS_INLINE __m512 load_bytes(const uint8_t* at) {
  return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_epi8(at)));
}
TARGET ALWAYS_INLINE __m512 load_signed(const uint8_t* at) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_epi8(at)));
}
TARGET ALWAYS_INLINE __m512 load_minifloats(const uint8_t* at, int shift) {
  const __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_epi8(at)), shift);
  return _mm512_cvtph_ps(_mm256_and_si256(moved, _mm256_set1_epi16(minifloat_mask(shift))));
}

}  // namespace
}  // namespace snugfit

#include "grids.h"

namespace snugfit {
namespace {

// Those quads of a chunk.
template <class C, int First, int Stop, int Tiles, int Rows>
TARGET ALWAYS_INLINE void add_chunk(const uint8_t* codes, int64_t tile_bytes, __m512i table, const int8_t* x,
                                    int64_t stride, __m512i (&sums)[Rows][Tiles]) {
  UNROLL for (int t = 0; t < Tiles && !First; ++t)
    UNROLL for (int line = 0; line < C::kBits; ++line)
      __builtin_prefetch(codes + t * tile_bytes + line * kVectorBytes + kPrefetchBytes);
  UNROLL for (int quad = First; quad < Stop; ++quad) {
    __m512i weights[Tiles];
    UNROLL for (int t = 0; t < Tiles; ++t) weights[t] = unpack<C>(codes + t * tile_bytes, quad, table);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const __m512i four = _mm512_broadcastd_epi32(_mm_loadu_si32(x + r * stride + quad * 4));
      UNROLL for (int t = 0; t < Tiles; ++t) dot4(sums[r][t], weights[t], four);
    }
  }
}

template <class C, int Tiles, int Rows>
TARGET void block(const Weight& w, int64_t tile, const Activations& x, float* out) {
  const int64_t tile_bytes = w.tile_bytes();
  const __m512i table = C::kTable ? _mm512_broadcast_i32x4(_mm_loadu_epi8(w.table->bytes)) : _mm512_setzero_si512();
  __m512 totals[Rows][Tiles] = {};
  Units units[Tiles] = {};
  Cursor cursor;
  for (int64_t span = 0; span < x.span_count; ++span) {
    const int64_t chunk = C::kHalved ? span / 2 : span * x.chunks_per_span;
    if (cursor.enter<C>(w, chunk))
      UNROLL for (int t = 0; t < Tiles; ++t) units[t] = load_units(w, tile + t, cursor.block, 0);
    __m512i sums[Rows][Tiles] = {};
    const int64_t stop = chunk + x.chunks_per_span < w.chunks ? chunk + x.chunks_per_span : w.chunks;
    UNROLL for (int byte = 0; byte < C::kBytes; ++byte) {  // the values' high bytes first
      if (byte)
        UNROLL for (int r = 0; r < Rows; ++r)
          UNROLL for (int t = 0; t < Tiles; ++t) sums[r][t] = _mm512_slli_epi32(sums[r][t], 8);
      int64_t at = chunk;
      do {
        const uint8_t* codes = w.codes + tile * tile_bytes + at * C::kBits * kVectorBytes;
        const int8_t* values = x.values + (at * C::kBytes + byte) * kChunkCols;
        if (!C::kHalved) add_chunk<C, 0, kQuads>(codes, tile_bytes, table, values, x.stride, sums);
        else if (span % 2) add_chunk<C, 4, kQuads>(codes, tile_bytes, table, values, x.stride, sums);
        else add_chunk<C, 0, 4>(codes, tile_bytes, table, values, x.stride, sums);
      } while (++at < stop);
    }
    UNROLL for (int t = 0; t < Tiles; ++t) {
      const Grid grid = load_grid<C::kTable>(w, ((tile + t) * w.groups + cursor.group) * kTileRows, units[t]);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Span& s = x.spans[r * x.span_count + span];
        const __m512 centred = _mm512_fnmadd_ps(grid.zero, _mm512_set1_ps(s.sum), _mm512_cvtepi32_ps(sums[r][t]));
        totals[r][t] = _mm512_fmadd_ps(centred, _mm512_mul_ps(grid.scale, _mm512_set1_ps(s.scale)), totals[r][t]);
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int t = 0; t < Tiles; ++t) _mm512_storeu_ps(out + r * kPanelRows + t * kTileRows, totals[r][t]);
}

template <class C, int Rows = kStripRows>
void panel(const Weight& w, int64_t tile, int tiles, const Activations& x, int rows, float* out) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return panel<C, Rows - 1>(w, tile, tiles, x, rows, out);
  }
  constexpr int kTiles = 2;  // as many as the 32 registers hold beside a full strip
  int t = 0;
  for (; t + kTiles <= tiles; t += kTiles) block<C, kTiles, Rows>(w, tile + t, x, out + t * kTileRows);
  for (; t < tiles; ++t) block<C, 1, Rows>(w, tile + t, x, out + t * kTileRows);
}

void multiply(const Weight& w, int64_t tile, int tiles, const Activations& x, int rows, Strip out) {
  with_codec(w, [&](auto codec) {
    using C = decltype(codec);
    if constexpr (C::kTable && C::kBytes == 1 && !C::kHalved)
      if (__builtin_cpu_supports("avx512vbmi")) return panel<Permuted<C>>(w, tile, tiles, x, rows, out[0]);
    panel<C>(w, tile, tiles, x, rows, out[0]);
  });
}

TARGET void quantize(const float* row, const Weight& w, const Activations& out) {
  quantize_row(row, w, out);
}

bool supported() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}

}  // namespace

const InstructionSet kAvx512Vnni = {"avx512-vnni", supported, kAvx2Floats, quantize, multiply};

}  // namespace snugfit
#endif
