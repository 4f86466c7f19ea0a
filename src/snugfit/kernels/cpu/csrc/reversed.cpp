// y += x W, for the backward pass. W's groups lie across this product's sums, so its codes cannot be used as they are.
// Both sides are rounded to integers in spans of 128 rows instead.
#include <atomic>
#include <cerrno>

#include "matmul.h"
#include "scratch.h"
#include "unpack.h"

#if defined(__x86_64__)
#include "reversed_x86.h"
#elif defined(__aarch64__)
#include "reversed_neon.h"
#endif

#if defined(TARGET)
namespace snugfit {
namespace {

constexpr int kAheadTokens = 8;  // whose results are prefetched, since each is on another page

TARGET void pack_inputs(const Reversed& call, int64_t first_token, int64_t first_row, int64_t rows, Inputs& out) {
  const int64_t count = std::min<int64_t>(kSpanRows, rows - first_row);
  for (int lane = 0; lane < kLanes; ++lane) {
    float values[kSpanRows] = {};
    int32_t words[kWords];
    if (first_token + lane < call.tokens)
      read_floats(call.dtype, call.x, (first_token + lane) * call.x_stride + first_row, count, values);
    out.scales[lane] = narrow_inputs(values, words);
    for (int word = 0; word < kWords; ++word) out.words[word][lane] = words[word];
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
    column.scale = narrow_column(space.values[col], column.words);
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
    add_spans(x + first, spans, panels, count, cols, wide, space);
  }
  for (int64_t token = 0; token < tokens; ++token) {
    float* __restrict row = y + token * y_stride + chunk * kChunkCols;
    for (int col = 0; col < cols && token + kAheadTokens < tokens; col += 16)
      __builtin_prefetch(row + kAheadTokens * y_stride + col, 1);
    for (int col = 0; col < cols; ++col) row[col] += space.sums[token / kLanes][col][token % kLanes];
  }
}

}  // namespace

int add_reversed(const Weight& w, const Reversed& call, float* y) {
  if (!can_reverse(call)) return ENOTSUP;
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
