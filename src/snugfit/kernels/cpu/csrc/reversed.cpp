// y += x W, for the backward pass. W's groups lie across this product's sums, so its codes cannot be used as they are.
// Both sides are rounded to 13 bits in spans of 128 rows instead, which is finer than bfloat16, and vpmaddwd or
// vpdpwssd multiplies those faster than float32. Both give the same sums.
#include <cerrno>

#include "matmul.h"

#if defined(__x86_64__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 flags its own intrinsics
#include <immintrin.h>

#include <atomic>

#include "scratch.h"
#include "unpack.h"

#define TARGET __attribute__((target("avx2,f16c,fma")))
#define WIDE __attribute__((target("avx512f,avx512bw,avx512vl,avx512vnni,f16c,fma")))

namespace snugfit {
namespace {

constexpr int kSpanRows = 128, kPairs = kSpanRows / 2;
constexpr float kLargest = 4095;  // kSpanRows products of two such fit in 32 bits
constexpr int kLanes = 16;        // tokens in one tile of sums, and
constexpr int kCols = 6;          // its columns
constexpr int kGroupChunks = 3, kGroupCols = kGroupChunks * kChunkCols;  // unpacked together
constexpr int kBlockSpans = 4;    // of x, that stay in L1 while a group's columns pass
constexpr int kPassTokens = 512;
constexpr int kWidePanels = 4;  // tiles of sums that AVX-512's registers hold

struct alignas(64) Inputs {  // one span of kLanes tokens
  int32_t pairs[kPairs][kLanes];
  float scales[kLanes];
};

struct Column {  // one span of it
  int32_t pairs[kPairs];
  float scale;
};

struct Workspace {
  float values[kGroupCols][kSpanRows];
  Column columns[kGroupCols / kCols][kBlockSpans][kCols];
  alignas(64) float sums[kPassTokens / kLanes][kGroupCols][kLanes];
};

// Returns the scale.
TARGET ALWAYS_INLINE float narrow(const float* values, int32_t* pairs) {
  const float largest = largest_magnitude(values, kSpanRows);
  const __m256 inverse = _mm256_set1_ps(largest > 1e-30f ? kLargest / largest : 0.0f);
  for (int i = 0; i < kSpanRows; i += 16) {
    const __m256i low = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(values + i), inverse));
    const __m256i high = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(values + i + 8), inverse));
    // This shuffles the rows, in the same way on both sides.
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(pairs + i / 2), _mm256_packs_epi32(low, high));
  }
  return largest / kLargest;
}

TARGET void pack_inputs(const Reversed& call, int64_t first_token, int64_t first_row, int64_t rows, Inputs& out) {
  const int64_t count = std::min<int64_t>(kSpanRows, rows - first_row);
  for (int lane = 0; lane < kLanes; ++lane) {
    float values[kSpanRows] = {};
    int32_t pairs[kPairs];
    if (first_token + lane < call.tokens)
      read_floats(call.dtype, call.x, (first_token + lane) * call.x_stride + first_row, count, values);
    out.scales[lane] = narrow(values, pairs);
    for (int pair = 0; pair < kPairs; ++pair) out.pairs[pair][lane] = pairs[pair];
  }
}

TARGET void pack_columns(const Weight& w, int64_t chunk, int64_t span, Workspace& space) {
  const int64_t first = span * kSpanRows / kTileRows;
  const int64_t tiles = std::min<int64_t>(kSpanRows / kTileRows, w.tiles() - first);
  if (tiles * kTileRows < kSpanRows || (chunk + kGroupChunks) * kChunkCols > w.cols)
    std::memset(space.values, 0, sizeof space.values);
  const int64_t stop = std::min(chunk + kGroupChunks, w.chunks);
  for (int64_t tile = 0; tile < tiles; ++tile)
    unpack(w, first + tile, chunk, stop, &space.values[0][tile * kTileRows], kSpanRows);
  for (int col = 0; col < kGroupCols; ++col) {
    Column& column = space.columns[col / kCols][span % kBlockSpans][col % kCols];
    column.scale = narrow(space.values[col], column.pairs);
  }
}

TARGET ALWAYS_INLINE void add_span(const Inputs& x, const Column* columns, float (*totals)[kLanes]) {
  __m256i sums[kCols][2] = {};
#pragma GCC unroll 4
  for (int pair = 0; pair < kPairs; ++pair) {
    const __m256i* lanes = reinterpret_cast<const __m256i*>(x.pairs[pair]);
    const __m256i low = _mm256_loadu_si256(lanes), high = _mm256_loadu_si256(lanes + 1);
    UNROLL for (int col = 0; col < kCols; ++col) {
      __m256i two, product;
      // In assembly, since it takes all 16 registers and the compiler would spill.
      asm("vpbroadcastd %6, %2\n\tvpmaddwd %2, %4, %3\n\tvpaddd %3, %0, %0\n\tvpmaddwd %2, %5, %2\n\tvpaddd %2, %1, %1"
          : "+x"(sums[col][0]), "+x"(sums[col][1]), "=&x"(two), "=&x"(product)
          : "x"(low), "x"(high), "m"(columns[col].pairs[pair]));
    }
  }
  UNROLL for (int col = 0; col < kCols; ++col)
    UNROLL for (int half = 0; half < 2; ++half) {
      const __m256 scale = _mm256_mul_ps(_mm256_loadu_ps(x.scales + 8 * half), _mm256_set1_ps(columns[col].scale));
      float* total = totals[col] + 8 * half;
      _mm256_storeu_ps(total, _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums[col][half]), scale, _mm256_loadu_ps(total)));
    }
}

// As add_span for all of a group's columns, and for several panels at once. Their inputs are `spans` apart.
template <int Panels>
WIDE void add_wide_span(const Inputs* x, int64_t spans, int64_t left, int span, int cols, int64_t panel,
                        Workspace& space) {
  if constexpr (Panels > 1)
    if (left < Panels) return add_wide_span<Panels - 1>(x, spans, left, span, cols, panel, space);
  for (int first = 0; first < cols; first += kCols) {
    const Column* columns = space.columns[first / kCols][span];
    __m512i sums[Panels][kCols] = {};
    for (int pair = 0; pair < kPairs; ++pair) {
      __m512i lanes[Panels];
      UNROLL for (int p = 0; p < Panels; ++p) lanes[p] = _mm512_loadu_si512(x[p * spans].pairs[pair]);
      UNROLL for (int col = 0; col < kCols; ++col) {
        const __m512i two = _mm512_set1_epi32(columns[col].pairs[pair]);
        // GCC 12 copies the accumulator around the intrinsic.
        UNROLL for (int p = 0; p < Panels; ++p)
          asm("vpdpwssd %2, %1, %0" : "+v"(sums[p][col]) : "v"(lanes[p]), "v"(two));
      }
    }
    UNROLL for (int p = 0; p < Panels; ++p)
      UNROLL for (int col = 0; col < kCols; ++col) {
        const __m512 scale = _mm512_mul_ps(_mm512_loadu_ps(x[p * spans].scales), _mm512_set1_ps(columns[col].scale));
        float* total = space.sums[panel + p][first + col];
        _mm512_storeu_ps(total, _mm512_fmadd_ps(_mm512_cvtepi32_ps(sums[p][col]), scale, _mm512_loadu_ps(total)));
      }
  }
}

// One group of columns, from `chunk` on, for `tokens` tokens. `x` is [panels, spans], and `y` at the first token.
TARGET void add_group(const Weight& w, int64_t chunk, const Inputs* x, int64_t tokens, float* y, int64_t y_stride,
                      bool wide, Workspace& space) {
  const int64_t spans = ceil_div(w.rows, kSpanRows), panels = ceil_div(tokens, kLanes);
  const int cols = std::min<int64_t>(kGroupCols, w.cols - chunk * kChunkCols);
  std::memset(space.sums, 0, panels * sizeof space.sums[0]);
  for (int64_t first = 0; first < spans; first += kBlockSpans) {
    const int count = std::min<int64_t>(kBlockSpans, spans - first);
    for (int span = 0; span < count; ++span) pack_columns(w, chunk, first + span, space);
    for (int64_t panel = 0; wide && panel < panels; panel += kWidePanels)
      for (int span = 0; span < count; ++span)
        add_wide_span<kWidePanels>(x + panel * spans + first + span, spans, panels - panel, span, cols, panel, space);
    for (int64_t panel = 0; !wide && panel < panels; ++panel)
      for (int col = 0; col < cols; col += kCols)
        for (int span = 0; span < count; ++span)
          add_span(x[panel * spans + first + span], space.columns[col / kCols][span], space.sums[panel] + col);
  }
  for (int64_t token = 0; token < tokens; ++token)
    for (int col = 0; col < cols; ++col)
      y[token * y_stride + chunk * kChunkCols + col] += space.sums[token / kLanes][col][token % kLanes];
}

}  // namespace

int add_reversed(const Weight& w, const Reversed& call, float* y) {
  if (!(call.wide ? kAvx512Vnni : kAvx2).supported()) return ENOTSUP;
  const int64_t spans = ceil_div(w.rows, kSpanRows), groups = ceil_div(w.chunks, kGroupChunks);
  const int64_t all_panels = ceil_div(call.tokens, kLanes);
  if (!all_panels) return 0;
  const int64_t pass_panels = ceil_div(all_panels, ceil_div(call.tokens, kPassTokens));
  static thread_local Scratch shared;
  Inputs* x = reinterpret_cast<Inputs*>(shared.take(pass_panels * spans * sizeof(Inputs)));
  std::atomic<bool> starved = !x;
#pragma omp parallel num_threads(call.threads) if (x)
  for (int64_t first = 0; x && first < all_panels; first += pass_panels) {
    Workspace* space = reinterpret_cast<Workspace*>(own_scratch().take(sizeof(Workspace)));
    if (!space) starved = true;
    // With many threads, the tokens are shared out too.
    const int64_t panels = std::min(pass_panels, all_panels - first);
    const int64_t step = ceil_div(panels, ceil_div(2 * call.threads, groups));
#pragma omp for collapse(2) schedule(static)
    for (int64_t panel = 0; panel < panels; ++panel)
      for (int64_t span = 0; span < spans; ++span)
        pack_inputs(call, (first + panel) * kLanes, span * kSpanRows, w.rows, x[panel * spans + span]);
#pragma omp for collapse(2) schedule(dynamic)
    for (int64_t group = 0; group < groups; ++group)
      for (int64_t panel = 0; panel < panels; panel += step) {
        const int64_t token = (first + panel) * kLanes;
        const int64_t tokens = std::min(std::min(step, panels - panel) * kLanes, call.tokens - token);
        float* out = y + token * call.y_stride;
        if (space) add_group(w, group * kGroupChunks, x + panel * spans, tokens, out, call.y_stride, call.wide, *space);
      }
  }
  return starved ? ENOMEM : 0;
}

}  // namespace snugfit
#else
int snugfit::add_reversed(const Weight&, const Reversed&, float*) { return ENOTSUP; }
#endif
