// AVX2. A vector holds 4 columns of 8 weight rows: half a tile.
#if defined(__x86_64__)
#include <immintrin.h>

#include <algorithm>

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

TARGET ALWAYS_INLINE __m256i load_table(const Weight& w) {
  if (!w.table) return _mm256_setzero_si256();
  return _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(w.table->bytes)));
}

// The codes of one quad, or their bytes of the table, one per byte.
template <class C>
TARGET ALWAYS_INLINE __m256i unpack(const uint8_t* chunk, int quad, __m256i table) {
  constexpr int kLow = low_bits(C::kBits), kHigh = C::kBits - kLow;
  const uint8_t* low = chunk + plane_vector(kLow, quad) * kVectorBytes;
  if constexpr (C::kBits == 8) return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(low));
  __m256i codes = field(low, plane_shift(kLow, quad), kLow, 0);
  if constexpr (C::kTable && kLow == 2) {  // the lookup ignores bits 4 to 6, so two quads share one mask
    codes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(low));
    codes = _mm256_and_si256(quad % 2 ? _mm256_srli_epi16(codes, 2) : codes, _mm256_set1_epi8(0x33));
    if (quad & 2) codes = _mm256_srli_epi16(codes, 4);
  }
  if constexpr (kHigh > 0) {
    const uint8_t* high = chunk + (kLow + plane_vector(kHigh, quad)) * kVectorBytes;
    codes = _mm256_or_si256(codes, field(high, plane_shift(kHigh, quad), kHigh, kLow));
  }
  return C::kTable ? _mm256_shuffle_epi8(table, codes) : codes;
}

// Of each row's four codes, the first and third or the second and fourth, in 16 bits each.
TARGET ALWAYS_INLINE __m256i widen(__m256i codes, int odd) {
  return odd ? _mm256_srli_epi16(codes, 8) : _mm256_and_si256(codes, _mm256_set1_epi16(0xff));
}

using Lanes = __m256;

TARGET ALWAYS_INLINE __m256 load_halves(const uint8_t* base, int64_t at) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(base + 2 * at)));
}
TARGET ALWAYS_INLINE __m256 load_bytes(const uint8_t* at) {
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(at)));
}
TARGET ALWAYS_INLINE __m256 load_signed(const uint8_t* at) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(at)));
}
TARGET ALWAYS_INLINE __m256 load_minifloats(const uint8_t* at, int shift) {
  const __m128i moved = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(at)), shift);
  return _mm256_cvtph_ps(_mm_and_si128(moved, _mm_set1_epi16(minifloat_mask(shift))));
}

}  // namespace
}  // namespace snugfit

#include "grids.h"

namespace snugfit {
namespace {

// A narrow table's products with a whole span are summed in 16 bits. The sums start from Span::offsets, which takes the
// table's centre out of them, and may wrap on the way.
template <class C>
constexpr bool kWraps = C::kTable && C::kBytes == 1;

// One chunk of one or two tiles.
struct Codes {
  const uint8_t* chunk;
  int64_t tile_bytes, ahead;
  __m256i table;

  const uint8_t* half(int h) const { return chunk + h / 2 * tile_bytes + h % 2 * kVectorBytes / 2; }
};

template <class C, int First, int Stop, int Halves, int Rows>
TARGET ALWAYS_INLINE void add_narrow(const Codes& codes, const int8_t* x, int64_t stride,
                                     __m256i (&sums)[Rows][Halves]) {
  // Quads that 16 bits can sum: each adds at most 2 * 127 * the largest code.
  constexpr int kRun = C::kBits == 5 ? 4 : Stop - First;
  UNROLL for (int first = First; first < Stop; first += kRun) {
    __m256i narrow[Rows][Halves];
    UNROLL for (int turn = first; turn < first + kRun; ++turn) {
      const int quad = C::kTable && C::kBits < 4 ? (turn & 4) | (turn & 1) << 1 | (turn & 2) >> 1 : turn;
      UNROLL for (int h = 0; h < Halves; ++h) {
        const __m256i weights = unpack<C>(codes.half(h), quad, codes.table);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const __m256i four = _mm256_broadcastd_epi32(_mm_loadu_si32(x + r * stride + quad * 4));
          const __m256i products = _mm256_maddubs_epi16(weights, four);
          __m256i& sum = kWraps<C> ? sums[r][h] : narrow[r][h];
          sum = quad == first && !kWraps<C> ? products : _mm256_add_epi16(sum, products);
          asm("" : "+x"(sum));  // stops the compiler from regrouping the sums and spilling them
        }
      }
    }
    if constexpr (!kWraps<C>)
      UNROLL for (int r = 0; r < Rows; ++r)
        UNROLL for (int h = 0; h < Halves; ++h)
          sums[r][h] = _mm256_add_epi32(sums[r][h], _mm256_madd_epi16(narrow[r][h], _mm256_set1_epi16(1)));
  }
}

template <class C, int First, int Stop, int Halves, int Rows>
TARGET ALWAYS_INLINE void add_wide(const Codes& codes, const int8_t* x, int64_t stride, __m256i (&sums)[Rows][Halves]) {
  UNROLL for (int quad = First; quad < Stop; ++quad)
    UNROLL for (int h = 0; h < Halves; ++h) {
      const __m256i bytes = unpack<C>(codes.half(h), quad, codes.table);
      UNROLL for (int odd = 0; odd < 2; ++odd)
        UNROLL for (int r = 0; r < Rows; ++r) {
          const __m256i two = _mm256_broadcastd_epi32(_mm_loadu_si32(x + r * stride + quad * 8 + odd * 4));
          sums[r][h] = _mm256_add_epi32(sums[r][h], _mm256_madd_epi16(widen(bytes, odd), two));
          asm("" : "+x"(sums[r][h]));
        }
    }
}

// Those quads of the chunk. After the last it moves on to the next.
template <class C, int First, int Stop, int Halves, int Rows>
TARGET ALWAYS_INLINE void add_chunk(Codes& codes, int64_t& chunk, const Activations& x, __m256i (&sums)[Rows][Halves]) {
  UNROLL for (int h = 0; h < Halves && !First; h += 2)
    UNROLL for (int line = 0; line < C::kBits; ++line)
      __builtin_prefetch(codes.half(h) + line * kVectorBytes + codes.ahead);
  const int8_t* values = x.values + chunk * kChunkCols * C::kBytes;
  if constexpr (C::kBytes == 1) add_narrow<C, First, Stop>(codes, values, x.stride, sums);
  if constexpr (C::kBytes == 2) add_wide<C, First, Stop>(codes, values, x.stride, sums);
  if (Stop == kQuads) codes.chunk += C::kBits * kVectorBytes, ++chunk;
}

template <class C, int Halves, int Rows>
TARGET void block(const Weight& w, int64_t tile, int half, const Activations& x, float* out) {
  const int64_t tile_bytes = w.tile_bytes(), tile_grids = w.groups * kTileRows;
  Codes codes{w.codes + tile * tile_bytes + half * kVectorBytes / 2, tile_bytes, kPrefetchBytes, load_table(w)};
  const uint8_t* turn = codes.chunk + tile_bytes - kPrefetchBytes;  // from here on, the next pair of tiles is due
  const int scale_shift = w.scale_type == Scales::kFloat16, zero_shift = w.zero_type == Zeros::kHalves;
  __m256 totals[Rows][Halves] = {};
  Units units[Halves] = {};
  Cursor cursor;
  for (int64_t chunk = 0, span = 0; span < x.span_count; ++span) {
    if (cursor.enter<C>(w, chunk)) {
      UNROLL for (int h = 0; h < Halves; ++h)
        units[h] = load_units(w, tile + h / 2, cursor.block, (half + h % 2) * kHalfRows);
      if (w.blocks) __builtin_prefetch(w.block_scales + (tile + 2) * w.block_bytes() + cursor.block * kVectorBytes);
    }
    if (Halves == 4 && codes.chunk >= turn) codes.ahead = tile_bytes + kPrefetchBytes;
    __m256i sums[Rows][Halves] = {};
    if constexpr (kWraps<C>)
      UNROLL for (int r = 0; r < Rows; ++r)
        UNROLL for (int h = 0; h < Halves; ++h)
          sums[r][h] = _mm256_broadcastd_epi32(_mm_loadu_si32(x.spans[r * x.span_count + span].offsets));
    if constexpr (C::kHalved) {
      span % 2 ? add_chunk<C, 4, kQuads>(codes, chunk, x, sums) : add_chunk<C, 0, 4>(codes, chunk, x, sums);
    } else {
      const int64_t stop = chunk + x.chunks_per_span < w.chunks ? chunk + x.chunks_per_span : w.chunks;
      do add_chunk<C, 0, kQuads>(codes, chunk, x, sums);
      while (chunk < stop);
    }
    const int64_t later = (tile + 2) * tile_grids + cursor.group * kTileRows * (Halves == 4 ? 2 : 1);
    __builtin_prefetch(w.scales + (later << scale_shift));
    if (w.zero_type != Zeros::kNone) __builtin_prefetch(w.zeros + (later << zero_shift));
    UNROLL for (int h = 0; h < Halves; ++h) {
      const int64_t at = (tile + h / 2) * tile_grids + cursor.group * kTileRows + (half + h % 2) * kHalfRows;
      const Grid grid = load_grid<C::kTable>(w, at, units[h]);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Span& s = x.spans[r * x.span_count + span];
        const __m256 centred = kWraps<C>
                                   ? _mm256_cvtepi32_ps(_mm256_madd_epi16(sums[r][h], _mm256_set1_epi16(1)))
                                   : _mm256_fnmadd_ps(grid.zero, _mm256_set1_ps(s.sum), _mm256_cvtepi32_ps(sums[r][h]));
        totals[r][h] = _mm256_fmadd_ps(centred, _mm256_mul_ps(grid.scale, _mm256_set1_ps(s.scale)), totals[r][h]);
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int h = 0; h < Halves; ++h)
      _mm256_storeu_ps(out + r * kPanelRows + (half + h) * kHalfRows, totals[r][h]);
}

// More rows than these go through an expanded tile.
template <class C, int Rows = kExpandFrom - 1>
void panel(const Weight& w, int64_t tile, int tiles, const Activations& x, int rows, float* out) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return panel<C, Rows - 1>(w, tile, tiles, x, rows, out);
  }
  // For one token, two tiles at once: memory delivers two streams faster than one.
  if (Rows == 1 && tiles == 2) return block<C, 4, 1>(w, tile, 0, x, out);
  constexpr int kHalves = Rows <= 2 ? 2 : 1;  // as many as the 16 registers hold
  for (int t = 0; t < tiles; ++t)
    for (int half = 0; half < 2; half += kHalves) block<C, kHalves, Rows>(w, tile + t, half, x, out + t * kTileRows);
}

void multiply(const Weight& w, int64_t tile, int tiles, const Activations& x, int rows, Strip out) {
  with_codec(w, [&](auto codec) { panel<decltype(codec)>(w, tile, tiles, x, rows, out[0]); });
}

// An expanded tile is [chunks, quads, 64] bytes of codes, and then [groups, 2, 16] floats: scales and zeros.
// For 16-bit activations each quad takes twice that, as `widen` gives it.

// Less kCentre, a span's products with narrow codes sum within 16 bits too. The centre then leaves the zero-point, which
// is exact only for an integer.
bool centred(const Weight& w) {
  return w.bits <= 4 && !w.table && (w.zero_type == Zeros::kBytes || w.zero_type == Zeros::kNone);
}

template <class C>
TARGET void expand_tile(const Weight& w, int64_t tile, uint8_t* expanded) {
  const uint8_t* codes = w.codes + tile * w.tile_bytes();
  const __m256i table = load_table(w);
  __m256i* out = reinterpret_cast<__m256i*>(expanded);
  for (int64_t chunk = w.chunks; chunk; --chunk, codes += C::kBits * kVectorBytes) {
    UNROLL for (int line = 0; line < C::kBits; ++line) __builtin_prefetch(codes + line * kVectorBytes + kPrefetchBytes);
    UNROLL for (int quad = 0; quad < kQuads; ++quad, out += 2 * C::kBytes)
      UNROLL for (int h = 0; h < 2; ++h) {
        const __m256i bytes = unpack<C>(codes + h * kVectorBytes / 2, quad, table);
        if constexpr (C::kBytes == 1) out[h] = bytes;
        if constexpr (C::kBytes == 2) out[h] = widen(bytes, 0), out[2 + h] = widen(bytes, 1);
      }
  }
  const __m256 centre = _mm256_set1_ps(centred(w) ? kCentre : 0);
  __m256* grids = reinterpret_cast<__m256*>(out);
  for (int64_t group = 0, block = 0; group < w.groups; ++block) {
    const Units units[] = {load_units(w, tile, block, 0), load_units(w, tile, block, kHalfRows)};
    for (const int64_t stop = std::min(group + w.groups_per_block, w.groups); group < stop; ++group, grids += 4)
      UNROLL for (int h = 0; h < 2; ++h) {
        const Grid grid = load_grid<C::kTable>(w, (tile * w.groups + group) * kTileRows + h * kHalfRows, units[h]);
        grids[h] = grid.scale, grids[2 + h] = _mm256_sub_ps(grid.zero, centre);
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

// `Run` is how many quads 16 bits can sum, or 0 for a whole span: a centred one, or one of 16-bit activations. A
// step is a chunk, or with 4 `Quads` half of one. Without `Zeros`, the centre is all that there is to take out.
template <int Run, int Bytes, int Quads, bool Zeros, int Rows>
TARGET void strip(const Weight& w, const uint8_t* expanded, const Activations& x, const uint8_t* ahead, float* out) {
  const __m256i* codes = reinterpret_cast<const __m256i*>(expanded);
  const __m256* grids = reinterpret_cast<const __m256*>(codes + w.chunks * Bytes * kQuads * 2);
  const int64_t stride = x.stride, span_count = x.span_count;
  const int8_t* values = x.values;
  UNROLL for (int r = 0; r < Rows; ++r) std::memset(out + r * kPanelRows, 0, kTileRows * sizeof(float));
  const int64_t steps = w.chunks * (kQuads / Quads);
  int64_t step = 0, group_end = w.chunks_per_group;
  for (const Span* span = x.spans; step < steps; ++span) {
    if (step == group_end) grids += 4, group_end += w.chunks_per_group;
    UNROLL for (int line = 0; line < kAheadBytes / kVectorBytes; ++line, ahead += kVectorBytes)
      __builtin_prefetch(ahead, 0, 2);
    __m256i sums[Rows][2] = {};
    const Span* each = opaque(span);
    if constexpr (!Run && Bytes == 1)
      UNROLL for (int r = 0; r < Rows; ++r, each = opaque(each + span_count))
        sums[r][0] = sums[r][1] = _mm256_broadcastd_epi32(_mm_loadu_si32(each->offsets));
    const int64_t stop = step + x.chunks_per_span < steps ? step + x.chunks_per_span : steps;
    do {
      if constexpr (!Run) add_quads<Quads, Bytes>(codes, values, stride, sums);
      for (int first = 0; Run && first < Quads; first += Run) {
        __m256i narrow[Rows][2] = {};
        add_quads<Run, 1>(codes + 2 * first, values + first * 4, stride, narrow);
        const __m256i place = _mm256_set1_epi16(1);
        UNROLL for (int r = 0; r < Rows; ++r)
          UNROLL for (int h = 0; h < 2; ++h)
            sums[r][h] = _mm256_add_epi32(sums[r][h], _mm256_madd_epi16(narrow[r][h], place));
      }
      codes = opaque(codes + Bytes * Quads * 2), values = opaque(values + Bytes * Quads * 4);
    } while (++step < stop);
    each = opaque(span), out = opaque(out);
    UNROLL for (int r = 0; r < Rows; ++r, each = opaque(each + span_count)) {
      const __m256 sum = _mm256_set1_ps(each->sum), scale = _mm256_set1_ps(each->scale);
      UNROLL for (int h = 0; h < 2; ++h) {
        const __m256i wide = Run || Bytes == 2 ? sums[r][h] : _mm256_madd_epi16(sums[r][h], _mm256_set1_epi16(1));
        const __m256 raw = _mm256_cvtepi32_ps(wide), dot = Zeros ? _mm256_fnmadd_ps(grids[2 + h], sum, raw) : raw;
        float* total = out + r * kPanelRows + h * kHalfRows;
        _mm256_store_ps(total, _mm256_fmadd_ps(dot, _mm256_mul_ps(grids[h], scale), _mm256_load_ps(total)));
      }
    }
  }
}

template <int Quads, int Rows>
void strip_of(const Weight& w, const uint8_t* expanded, const Activations& x, const uint8_t* ahead, float* out) {
  if (w.narrow_table()) return strip<0, 1, Quads, false, Rows>(w, expanded, x, ahead, out);
  if (w.value_bytes() == 2) return strip<0, 2, Quads, true, Rows>(w, expanded, x, ahead, out);
  if (centred(w)) return strip<0, 1, Quads, true, Rows>(w, expanded, x, ahead, out);
  if (w.bits == 5) return strip<4, 1, Quads, true, Rows>(w, expanded, x, ahead, out);
  strip<Quads, 1, Quads, true, Rows>(w, expanded, x, ahead, out);
}

void expand(const Weight& w, int64_t tile, uint8_t* expanded) {
  with_codec(w, [&](auto codec) { expand_tile<decltype(codec)>(w, tile, expanded); });
}

void multiply_expanded(const Weight& w, const uint8_t* expanded, const Activations& x, int rows, const uint8_t* ahead,
                       Strip out) {
  const auto whole = rows > 4 ? strip_of<kQuads, 6> : rows > 2 ? strip_of<kQuads, 4> : strip_of<kQuads, 2>;
  const auto halved = rows > 4 ? strip_of<4, 6> : rows > 2 ? strip_of<4, 4> : strip_of<4, 2>;
  (w.halved ? halved : whole)(w, expanded, x, ahead, out[0]);
}

TARGET void quantize(const float* row, const Weight& w, const Activations& out) {
  quantize_row<Order::kEvenThenOdd>(row, w, out);
}

// Every processor with AVX2 and FMA also has F16C.
bool supported() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

}  // namespace

const InstructionSet kAvx2 = {"avx2", supported, kAvx2Floats, quantize, multiply, expand, multiply_expanded};

}  // namespace snugfit
#endif
