// AVX2. A vector holds 4 columns of 8 weight rows: half a tile.
#if defined(__x86_64__)
#include <immintrin.h>

#include "activations.h"

#define TARGET __attribute__((target("avx2,f16c,fma")))

namespace snugfit {
namespace {

constexpr int kHalfRows = kTileRows / 2;
constexpr int kPrefetchBytes = 1024;

// One bit plane's field of one quad, moved to start at bit `at` of each byte.
TARGET ALWAYS_INLINE __m256i field(const uint8_t* vector, int shift, int width, int at) {
  __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(vector));
  if (shift != at) bytes = shift > at ? _mm256_srli_epi16(bytes, shift - at) : _mm256_slli_epi16(bytes, at - shift);
  return _mm256_and_si256(bytes, _mm256_set1_epi8(((1 << width) - 1) << at));
}

// The codes of one quad, one per byte.
template <int Bits>
TARGET ALWAYS_INLINE __m256i unpack(const uint8_t* chunk, int quad) {
  constexpr int kLow = low_bits(Bits), kHigh = Bits - kLow;
  const uint8_t* low = chunk + plane_vector(kLow, quad) * kVectorBytes;
  if constexpr (Bits == 8) return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(low));
  const __m256i codes = field(low, plane_shift(kLow, quad), kLow, 0);
  if constexpr (kHigh == 0) return codes;
  const uint8_t* high = chunk + (kLow + plane_vector(kHigh, quad)) * kVectorBytes;
  return _mm256_or_si256(codes, field(high, plane_shift(kHigh, quad), kHigh, kLow));
}

// Of each row's four codes, the first and third or the second and fourth, in 16 bits each.
TARGET ALWAYS_INLINE __m256i widen(__m256i codes, int odd) {
  return odd ? _mm256_srli_epi16(codes, 8) : _mm256_and_si256(codes, _mm256_set1_epi16(0xff));
}

TARGET ALWAYS_INLINE __m256 load_halves(const void* base, int64_t at) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(static_cast<const uint16_t*>(base) + at)));
}

TARGET ALWAYS_INLINE __m256 load_zeros(const Weight& w, int64_t at) {
  if (w.float_zeros) return load_halves(w.zeros, at);
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(static_cast<const uint8_t*>(w.zeros) + at)));
}

// One chunk of one or two tiles.
struct Codes {
  const uint8_t* chunk;
  int64_t tile_bytes, ahead;

  const uint8_t* half(int h) const { return chunk + h / 2 * tile_bytes + h % 2 * kVectorBytes / 2; }
};

template <int Bits, int Halves, int Rows>
TARGET ALWAYS_INLINE void add_narrow(const Codes& codes, const int8_t* x, int64_t stride,
                                     __m256i (&sums)[Rows][Halves]) {
  // Quads that 16 bits can sum: each adds at most 2 * 127 * the largest code.
  constexpr int kRun = Bits == 5 ? 4 : 8;
  UNROLL for (int first = 0; first < kQuads; first += kRun) {
    __m256i narrow[Rows][Halves];
    UNROLL for (int quad = first; quad < first + kRun; ++quad) {
      UNROLL for (int h = 0; h < Halves; ++h) {
        const __m256i weights = unpack<Bits>(codes.half(h), quad);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const __m256i four = _mm256_broadcastd_epi32(_mm_loadu_si32(x + r * stride + quad * 4));
          const __m256i products = _mm256_maddubs_epi16(weights, four);
          narrow[r][h] = quad == first ? products : _mm256_add_epi16(narrow[r][h], products);
          asm("" : "+x"(narrow[r][h]));  // stops the compiler from regrouping the sums and spilling them
        }
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int h = 0; h < Halves; ++h)
        sums[r][h] = _mm256_add_epi32(sums[r][h], _mm256_madd_epi16(narrow[r][h], _mm256_set1_epi16(1)));
  }
}

template <int Bits, int Halves, int Rows>
TARGET ALWAYS_INLINE void add_wide(const Codes& codes, const int8_t* x, int64_t stride, __m256i (&sums)[Rows][Halves]) {
  UNROLL for (int quad = 0; quad < kQuads; ++quad)
    UNROLL for (int h = 0; h < Halves; ++h) {
      const __m256i bytes = unpack<Bits>(codes.half(h), quad);
      UNROLL for (int odd = 0; odd < 2; ++odd)
        UNROLL for (int r = 0; r < Rows; ++r) {
          const __m256i two = _mm256_broadcastd_epi32(_mm_loadu_si32(x + r * stride + quad * 8 + odd * 4));
          sums[r][h] = _mm256_add_epi32(sums[r][h], _mm256_madd_epi16(widen(bytes, odd), two));
          asm("" : "+x"(sums[r][h]));
        }
    }
}

template <int Bits, int Halves, int Rows>
TARGET ALWAYS_INLINE void add_chunk(const Codes& codes, const int8_t* x, int64_t stride,
                                    __m256i (&sums)[Rows][Halves]) {
  UNROLL for (int h = 0; h < Halves; h += 2)
    UNROLL for (int line = 0; line < Bits; ++line)
      __builtin_prefetch(codes.half(h) + line * kVectorBytes + codes.ahead);
  if constexpr (value_bytes(Bits) == 1) add_narrow<Bits>(codes, x, stride, sums);
  if constexpr (value_bytes(Bits) == 2) add_wide<Bits>(codes, x, stride, sums);
}

template <int Bits, int Halves, int Rows>
TARGET void block(const Weight& w, int64_t tile, int half, const Activations& x, float* out) {
  const int64_t tile_bytes = w.tile_bytes(), tile_grids = w.groups * kTileRows;
  Codes codes{w.codes + tile * tile_bytes + half * kVectorBytes / 2, tile_bytes, kPrefetchBytes};
  const uint8_t* turn = codes.chunk + tile_bytes - kPrefetchBytes;  // from here on, the next pair of tiles is due
  __m256 totals[Rows][Halves] = {};
  int64_t group = 0, group_end = w.chunks_per_group;
  for (int64_t chunk = 0, span = 0; span < x.span_count; ++span) {
    if (chunk == group_end) ++group, group_end += w.chunks_per_group;
    if (Halves == 4 && codes.chunk >= turn) codes.ahead = tile_bytes + kPrefetchBytes;
    __m256i sums[Rows][Halves] = {};
    const int64_t stop = chunk + x.chunks_per_span < w.chunks ? chunk + x.chunks_per_span : w.chunks;
    do {
      add_chunk<Bits, Halves, Rows>(codes, x.values + chunk * kChunkCols * value_bytes(Bits), x.stride, sums);
      codes.chunk += Bits * kVectorBytes;
    } while (++chunk < stop);
    const int64_t later = (tile + 2) * tile_grids + group * kTileRows * (Halves == 4 ? 2 : 1);
    __builtin_prefetch(w.scales + later);
    __builtin_prefetch(static_cast<const uint8_t*>(w.zeros) + (later << w.float_zeros));
    UNROLL for (int h = 0; h < Halves; ++h) {
      const int64_t at = (tile + h / 2) * tile_grids + group * kTileRows + (half + h % 2) * kHalfRows;
      const __m256 scale = load_halves(w.scales, at), zero = load_zeros(w, at);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Span& s = x.spans[r * x.span_count + span];
        const __m256 centred = _mm256_fnmadd_ps(zero, _mm256_set1_ps(s.sum), _mm256_cvtepi32_ps(sums[r][h]));
        totals[r][h] = _mm256_fmadd_ps(centred, _mm256_mul_ps(scale, _mm256_set1_ps(s.scale)), totals[r][h]);
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int h = 0; h < Halves; ++h)
      _mm256_storeu_ps(out + r * kPanelRows + (half + h) * kHalfRows, totals[r][h]);
}

// More rows than these go through an expanded tile.
template <int Bits, int Rows = kExpandFrom - 1>
void panel(const Weight& w, int64_t tile, int tiles, const Activations& x, int rows, float* out) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return panel<Bits, Rows - 1>(w, tile, tiles, x, rows, out);
  }
  // For one token, two tiles at once: memory delivers two streams faster than one.
  if (Rows == 1 && tiles == 2) return block<Bits, 4, 1>(w, tile, 0, x, out);
  constexpr int kHalves = Rows <= 2 ? 2 : 1;  // as many as the 16 registers hold
  for (int t = 0; t < tiles; ++t)
    for (int half = 0; half < 2; half += kHalves) block<Bits, kHalves, Rows>(w, tile + t, half, x, out + t * kTileRows);
}

void multiply(const Weight& w, int64_t tile, int tiles, const Activations& x, int rows, Strip out) {
  with_bits(w.bits, [&](auto bits) { panel<decltype(bits)::value>(w, tile, tiles, x, rows, out[0]); });
}

// An expanded tile is [chunks, quads, 64] bytes of codes, and then [groups, 2, 16] floats: scales and zeros.
// For 16-bit activations each quad takes twice that, as `widen` gives it.

// Less kCentre, a span's products with narrow codes sum within 16 bits. The sums start from Span::offsets, and may
// wrap on the way. The centre leaves the zero-point too, which is exact only for an integer.
bool centred(const Weight& w) { return w.bits <= 4 && !w.float_zeros; }

template <int Bits>
TARGET void expand_tile(const Weight& w, int64_t tile, uint8_t* expanded) {
  const uint8_t* codes = w.codes + tile * w.tile_bytes();
  __m256i* out = reinterpret_cast<__m256i*>(expanded);
  for (int64_t chunk = w.chunks; chunk; --chunk, codes += Bits * kVectorBytes) {
    UNROLL for (int line = 0; line < Bits; ++line) __builtin_prefetch(codes + line * kVectorBytes + kPrefetchBytes);
    UNROLL for (int quad = 0; quad < kQuads; ++quad, out += 2 * value_bytes(Bits))
      UNROLL for (int h = 0; h < 2; ++h) {
        const __m256i bytes = unpack<Bits>(codes + h * kVectorBytes / 2, quad);
        if constexpr (value_bytes(Bits) == 1) out[h] = bytes;
        if constexpr (value_bytes(Bits) == 2) out[h] = widen(bytes, 0), out[2 + h] = widen(bytes, 1);
      }
  }
  const __m256 centre = _mm256_set1_ps(centred(w) ? kCentre : 0);
  __m256* grids = reinterpret_cast<__m256*>(out);
  for (int64_t at = tile * w.groups * kTileRows; at < (tile + 1) * w.groups * kTileRows; at += kTileRows, grids += 4) {
    UNROLL for (int h = 0; h < 2; ++h) {
      grids[h] = load_halves(w.scales, at + h * kHalfRows);
      grids[2 + h] = _mm256_sub_ps(load_zeros(w, at + h * kHalfRows), centre);
    }
  }
}

// Hides a pointer's origin. The compiler would work out every address ahead of the loop, and keep them on the stack.
template <class T>
ALWAYS_INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// In assembly, since it takes all 16 registers and the compiler would spill.
template <int Quads, int Bytes, int Rows>
TARGET ALWAYS_INLINE void add_quads(const __m256i* codes, const int8_t* x, int64_t stride, __m256i (&narrow)[Rows][2]) {
  const int8_t* rows[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) rows[r] = x = opaque(r ? x + stride : x);
  UNROLL for (int quad = 0; quad < Quads * Bytes; ++quad) {
    const __m256i low = codes[2 * quad], high = codes[2 * quad + 1];
    UNROLL for (int r = 0; r < Rows; ++r) {
      __m256i four, product;
#define ADD_PRODUCTS(multiply, add)                                                                              \
  asm volatile("vpbroadcastd %6, %2\n\t" multiply " %2, %4, %3\n\t" add " %3, %0, %0\n\t" multiply " %2, %5, %2\n\t" \
               add " %2, %1, %1"                                                                                 \
               : "+x"(narrow[r][0]), "+x"(narrow[r][1]), "=&x"(four), "=&x"(product)                             \
               : "x"(low), "x"(high), "m"(*reinterpret_cast<const int8_t (*)[4]>(rows[r] + quad * 4)))
      if constexpr (Bytes == 1) ADD_PRODUCTS("vpmaddubsw", "vpaddw");
      if constexpr (Bytes == 2) ADD_PRODUCTS("vpmaddwd", "vpaddd");
    }
  }
}

// `Run` is how many quads 16 bits can sum, or 0 for a whole span: a centred one, or one of 16-bit activations.
template <int Run, int Bytes, int Rows>
TARGET void strip(const Weight& w, const uint8_t* expanded, const Activations& x, const uint8_t* ahead, float* out) {
  const __m256i* codes = reinterpret_cast<const __m256i*>(expanded);
  const __m256* grids = reinterpret_cast<const __m256*>(codes + w.chunks * Bytes * kQuads * 2);
  const int64_t stride = x.stride, span_count = x.span_count;
  const int8_t* values = x.values;
  UNROLL for (int r = 0; r < Rows; ++r) std::memset(out + r * kPanelRows, 0, kTileRows * sizeof(float));
  int64_t chunk = 0, group_end = w.chunks_per_group;
  for (const Span* span = x.spans; chunk < w.chunks; ++span) {
    if (chunk == group_end) grids += 4, group_end += w.chunks_per_group;
    UNROLL for (int line = 0; line < kAheadBytes / kVectorBytes; ++line, ahead += kVectorBytes)
      __builtin_prefetch(ahead, 0, 2);
    __m256i sums[Rows][2] = {};
    const Span* each = opaque(span);
    if constexpr (!Run && Bytes == 1)
      UNROLL for (int r = 0; r < Rows; ++r, each = opaque(each + span_count))
        sums[r][0] = sums[r][1] = _mm256_broadcastd_epi32(_mm_loadu_si32(each->offsets));
    const int64_t stop = chunk + x.chunks_per_span < w.chunks ? chunk + x.chunks_per_span : w.chunks;
    do {
      if constexpr (!Run) add_quads<kQuads, Bytes>(codes, values, stride, sums);
      for (int first = 0; Run && first < kQuads; first += Run) {
        __m256i narrow[Rows][2] = {};
        add_quads<Run, 1>(codes + 2 * first, values + first * 4, stride, narrow);
        const __m256i place = _mm256_set1_epi16(1);
        UNROLL for (int r = 0; r < Rows; ++r)
          UNROLL for (int h = 0; h < 2; ++h)
            sums[r][h] = _mm256_add_epi32(sums[r][h], _mm256_madd_epi16(narrow[r][h], place));
      }
      codes = opaque(codes + Bytes * kQuads * 2), values = opaque(values + Bytes * kChunkCols);
    } while (++chunk < stop);
    each = opaque(span), out = opaque(out);
    UNROLL for (int r = 0; r < Rows; ++r, each = opaque(each + span_count)) {
      const __m256 sum = _mm256_set1_ps(each->sum), scale = _mm256_set1_ps(each->scale);
      UNROLL for (int h = 0; h < 2; ++h) {
        const __m256i wide = Run || Bytes == 2 ? sums[r][h] : _mm256_madd_epi16(sums[r][h], _mm256_set1_epi16(1));
        const __m256 dot = _mm256_fnmadd_ps(grids[2 + h], sum, _mm256_cvtepi32_ps(wide));
        float* total = out + r * kPanelRows + h * kHalfRows;
        _mm256_store_ps(total, _mm256_fmadd_ps(dot, _mm256_mul_ps(grids[h], scale), _mm256_load_ps(total)));
      }
    }
  }
}

template <int Rows>
void strip_of(const Weight& w, const uint8_t* expanded, const Activations& x, const uint8_t* ahead, float* out) {
  if (centred(w)) return strip<0, 1, Rows>(w, expanded, x, ahead, out);
  if (w.bits <= 4) return strip<8, 1, Rows>(w, expanded, x, ahead, out);
  if (w.bits == 5) return strip<4, 1, Rows>(w, expanded, x, ahead, out);
  strip<0, 2, Rows>(w, expanded, x, ahead, out);
}

void expand(const Weight& w, int64_t tile, uint8_t* expanded) {
  with_bits(w.bits, [&](auto bits) { expand_tile<decltype(bits)::value>(w, tile, expanded); });
}

void multiply_expanded(const Weight& w, const uint8_t* expanded, const Activations& x, int rows, const uint8_t* ahead,
                       Strip out) {
  (rows > 4 ? strip_of<6> : rows > 2 ? strip_of<4> : strip_of<2>)(w, expanded, x, ahead, out[0]);
}

TARGET void quantize(const float* row, int64_t chunks, int bytes, const Activations& out) {
  quantize_row<Order::kEvenThenOdd>(row, chunks, bytes, out);
}

// Every processor with AVX2 and FMA also has F16C.
bool supported() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

}  // namespace

const InstructionSet kAvx2 = {"avx2", supported, kAvx2Floats, quantize, multiply, expand, multiply_expanded};

}  // namespace snugfit
#endif
