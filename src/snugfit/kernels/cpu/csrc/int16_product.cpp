// Dense products in 16-bit integers. Both sides are rounded to 12.5 bits, with a scale for each span of the sum.
// A vector holds two columns of 8 tokens, and weights are broadcast, so only the inputs are ever transposed.
#if defined(__x86_64__)
#include <immintrin.h>

#include <algorithm>

#include "quantizing.h"
#include "scratch.h"

#define TARGET __attribute__((target("avx2,f16c,fma")))

namespace snugfit {
namespace {

constexpr int kSpan = 256;
constexpr float kLargest = 2896;  // kSpan * kLargest^2 < 2^31
constexpr int kTileTokens = 16;
constexpr int kStripOutputs = 6;   // summed in registers
constexpr int kPanelOutputs = 48;  // rounded at a time

// One span of 16 tokens.
struct Tile {
  int32_t pairs[kSpan / 2][kTileTokens];
  float scales[kTileTokens];
};

// One span of the weights of some outputs: [output][pair], or [pair][output] for a reversed product.
struct Panel {
  int32_t pairs[kPanelOutputs * kSpan / 2];
  float scales[kPanelOutputs];
};

TARGET ALWAYS_INLINE void transpose(__m256 (&v)[8]) {
  __m256 a[8], b[8];
  UNROLL for (int i = 0; i < 8; i += 2)
    a[i] = _mm256_unpacklo_ps(v[i], v[i + 1]), a[i + 1] = _mm256_unpackhi_ps(v[i], v[i + 1]);
  UNROLL for (int i = 0; i < 4; ++i) {
    const int from = i / 2 * 4 + i % 2;
    b[2 * i] = _mm256_shuffle_ps(a[from], a[from + 2], 0x44);
    b[2 * i + 1] = _mm256_shuffle_ps(a[from], a[from + 2], 0xee);
  }
  UNROLL for (int i = 0; i < 4; ++i)
    v[i] = _mm256_permute2f128_ps(b[i], b[i + 4], 0x20), v[i + 4] = _mm256_permute2f128_ps(b[i], b[i + 4], 0x31);
}

// `count` values of a row, and zeros up to `size`. A row past the last is all zeros.
TARGET ALWAYS_INLINE void read_padded(const Rows& m, int64_t row, int64_t left, int count, int size, float* out) {
  if (row >= m.count) count = 0;
  const int64_t first = row * m.stride + left;
  int done = 0;
  if (m.dtype == Dtype::kFloat16)
    for (; done + 8 <= count; done += 8)
      _mm256_storeu_ps(out + done, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(
                                       static_cast<const uint16_t*>(m.values) + first + done))));
  if (done < count) read_floats(m.dtype, m.values, first + done, count - done, out + done);
  std::fill(out + count, out + size, 0.0f);
}

TARGET ALWAYS_INLINE float inverse_scale(float largest) { return largest > 1e-30f ? kLargest / largest : 0.0f; }

TARGET ALWAYS_INLINE __m256i rounded(const float* values, __m256 inverse) {
  return _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(values), inverse));
}

// Rounds one span of a row, and returns its scale.
TARGET ALWAYS_INLINE float round_span(const Rows& m, int64_t row, int64_t left, int32_t* pairs) {
  alignas(32) float values[kSpan];
  read_padded(m, row, left, std::min<int64_t>(kSpan, m.cols - left), kSpan, values);
  const float largest = largest_magnitude(values, kSpan);
  const __m256 inverse = _mm256_set1_ps(inverse_scale(largest));
  // Packing shuffles each 16 columns, but alike on both sides.
  for (int c = 0; c < kSpan; c += 16)
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(pairs + c / 2),
                        _mm256_packs_epi32(rounded(values + c, inverse), rounded(values + c + 8, inverse)));
  return largest / kLargest;
}

// The first of the two columns that `round_span` puts in a pair.
constexpr int pair_column(int pair) { return pair / 8 * 16 + (pair & 1) * 2 + (pair & 2) * 4 + (pair & 4); }

// Rounds one span of rows, from `top` on, for the outputs from `left` on.
TARGET void round_reversed(const Rows& w, int64_t top, int64_t left, int count, int pairs, Panel& panel) {
  alignas(32) float values[kSpan][kPanelOutputs], inverses[kPanelOutputs];
  int32_t largest[kPanelOutputs] = {};  // magnitudes order like their bit patterns, with NaN on top
  for (int r = 0; r < 2 * pairs; ++r) {
    if (count == kPanelOutputs)
      read_padded(w, top + r, left, kPanelOutputs, kPanelOutputs, values[r]);
    else
      read_padded(w, top + r, left, count, kPanelOutputs, values[r]);
    for (int o = 0; o < kPanelOutputs; ++o)
      largest[o] = std::max(largest[o], bit_cast<int32_t>(values[r][o]) & 0x7fffffff);
  }
  for (int o = 0; o < kPanelOutputs; ++o)
    inverses[o] = inverse_scale(bit_cast<float>(largest[o])), panel.scales[o] = bit_cast<float>(largest[o]) / kLargest;
  for (int p = 0; p < pairs; ++p)
    for (int o = 0; o < kPanelOutputs; o += 8) {
      const __m256 inverse = _mm256_load_ps(inverses + o);
      const __m256i low = rounded(values[pair_column(p)] + o, inverse);
      const __m256i high = _mm256_slli_epi32(rounded(values[pair_column(p) + 1] + o, inverse), 16);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(panel.pairs + p * kPanelOutputs + o),
                          _mm256_blend_epi16(low, high, 0xaa));
    }
}

// One output's sums for a tile. With one half, it leaves out the last 8 tokens.
template <int Halves>
struct Totals {
  __m256i low = {}, high = {};

  // As assembly, since the compiler would regroup the sums and spill them.
  TARGET ALWAYS_INLINE void add(int32_t weights, __m256i first, __m256i second) {
    __m256i pair = _mm256_set1_epi32(weights), product;
    asm("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+x"(low), "=&x"(product) : "x"(pair), "x"(first));
    if (Halves == 2) asm("vpmaddwd %2, %1, %1\n\tvpaddd %1, %0, %0" : "+x"(high), "+x"(pair) : "x"(second));
  }

  TARGET ALWAYS_INLINE void add_to(float* sums, const float* input_scales, float weight_scale) const {
    UNROLL for (int h = 0; h < Halves; ++h) {
      const __m256 scale = _mm256_mul_ps(_mm256_loadu_ps(input_scales + 8 * h), _mm256_set1_ps(weight_scale));
      const __m256 total = _mm256_cvtepi32_ps(h ? high : low);
      _mm256_store_ps(sums + 8 * h, _mm256_fmadd_ps(total, scale, _mm256_load_ps(sums + 8 * h)));
    }
  }
};

// Adds six outputs, from `first` on, to `sums`, which is [outputs][16 tokens].
template <bool Reversed, int Halves>
TARGET void add_strip(const Tile& x, const Panel& panel, int64_t first, int64_t pairs, float* sums) {
  constexpr int kStep = Reversed ? 1 : kSpan / 2, kPairStep = Reversed ? kPanelOutputs : 1;
  const int32_t* w = panel.pairs + first * kStep;
  Totals<Halves> a, b, c, d, e, f;  // in an array they would not stay in registers
  const __m256i* inputs = reinterpret_cast<const __m256i*>(x.pairs);
  for (const __m256i* end = inputs + 2 * pairs; inputs != end; inputs += 2, w += kPairStep) {
    const __m256i low = _mm256_loadu_si256(inputs), high = _mm256_loadu_si256(inputs + 1);
    a.add(w[0], low, high), b.add(w[kStep], low, high), c.add(w[2 * kStep], low, high);
    d.add(w[3 * kStep], low, high), e.add(w[4 * kStep], low, high), f.add(w[5 * kStep], low, high);
  }
  const float* scales = panel.scales + first;
  sums += first * kTileTokens;
  a.add_to(sums, x.scales, scales[0]), b.add_to(sums + kTileTokens, x.scales, scales[1]);
  c.add_to(sums + 2 * kTileTokens, x.scales, scales[2]), d.add_to(sums + 3 * kTileTokens, x.scales, scales[3]);
  e.add_to(sums + 4 * kTileTokens, x.scales, scales[4]), f.add_to(sums + 5 * kTileTokens, x.scales, scales[5]);
}

// Writes or adds one tile's `sums` to y.
TARGET void put_sums(const float* sums, int64_t token, int64_t left, int count, bool add, const Rows& y) {
  alignas(32) float rows[kTileTokens][kPanelOutputs];
  for (int t = 0; t < kTileTokens; t += 8)
    for (int o = 0; o < kPanelOutputs; o += 8) {
      __m256 v[8];
      UNROLL for (int i = 0; i < 8; ++i) v[i] = _mm256_load_ps(sums + (o + i) * kTileTokens + t);
      transpose(v);
      UNROLL for (int i = 0; i < 8; ++i) _mm256_store_ps(rows[t + i] + o, v[i]);
    }
  for (int t = 0; t < kTileTokens && token + t < y.count; ++t) {
    const int64_t at = (token + t) * y.stride + left;
    if (add)
      for (int o = 0; o < count; ++o) static_cast<float*>(y.values)[at + o] += rows[t][o];
    else
      write_floats(y.dtype, y.values, at, count, rows[t]);
  }
}

template <bool Reversed>
TARGET bool multiply(const Tile* x, const Rows& w, const Rows& y) {
  constexpr int kTileSums = kPanelOutputs * kTileTokens;
  const int64_t tiles = ceil_div(y.count, kTileTokens), depth = Reversed ? w.count : w.cols;
  float* sums = reinterpret_cast<float*>(own_scratch().take(tiles * kTileSums * sizeof(float)));
  if (!sums) return false;
  alignas(64) Panel panel;
  for (int64_t left = 0; left < y.cols; left += kPanelOutputs) {
    const int count = std::min<int64_t>(kPanelOutputs, y.cols - left);
    std::fill(sums, sums + tiles * kTileSums, 0.0f);
    for (int64_t start = 0; start < depth; start += kSpan) {
      const int pairs = ceil_div(std::min<int64_t>(kSpan, depth - start), 16) * 8;
      if (Reversed)
        round_reversed(w, start, left, count, pairs, panel);
      else
        for (int o = 0; o < round_up(count, kStripOutputs); ++o)
          panel.scales[o] = round_span(w, left + o, start, panel.pairs + o * kSpan / 2);
      for (int64_t t = 0; t < tiles; ++t) {
        const auto add = y.count - t * kTileTokens > 8 ? add_strip<Reversed, 2> : add_strip<Reversed, 1>;
        for (int o = 0; o < count; o += kStripOutputs)
          add(x[start / kSpan * tiles + t], panel, o, pairs, sums + t * kTileSums);
      }
    }
    for (int64_t t = 0; t < tiles; ++t) put_sums(sums + t * kTileSums, t * kTileTokens, left, count, Reversed, y);
  }
  return true;
}

TARGET void round_inputs(const Rows& x, Tile* packed) {
  const int64_t tiles = ceil_div(x.count, kTileTokens);
  alignas(32) int32_t rows[8][kSpan / 2];
  for (int64_t token = 0; token < tiles * kTileTokens; token += 8)
    for (int64_t start = 0; start < x.cols; start += kSpan) {
      Tile& tile = packed[start / kSpan * tiles + token / kTileTokens];
      const int lane = token % kTileTokens;
      for (int i = 0; i < 8; ++i) tile.scales[lane + i] = round_span(x, token + i, start, rows[i]);
      for (int p = 0; p < kSpan / 2; p += 8) {
        __m256 v[8];
        UNROLL for (int i = 0; i < 8; ++i) v[i] = _mm256_load_ps(reinterpret_cast<const float*>(rows[i] + p));
        transpose(v);
        UNROLL for (int i = 0; i < 8; ++i) _mm256_storeu_ps(reinterpret_cast<float*>(tile.pairs[p + i] + lane), v[i]);
      }
    }
}

}  // namespace

int64_t int16_input_bytes(int64_t tokens, int64_t cols) {
  return ceil_div(tokens, kTileTokens) * ceil_div(cols, kSpan) * sizeof(Tile);
}

void int16_inputs(const Rows& x, uint8_t* packed) { round_inputs(x, reinterpret_cast<Tile*>(packed)); }

bool int16_product(const uint8_t* packed, const Rows& w, bool reversed, const Rows& y) {
  const Tile* x = reinterpret_cast<const Tile*>(packed);
  return !y.count || (reversed ? multiply<true>(x, w, y) : multiply<false>(x, w, y));
}

}  // namespace snugfit
#endif
