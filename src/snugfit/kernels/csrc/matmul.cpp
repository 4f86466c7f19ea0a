// y = x W^T + bias: quantizes activations to int8, shares panels of W among threads, and writes y.
// A token's result never depends on the other tokens, the thread count or the instruction set.
#include <algorithm>
#include <memory>

#include "kernel.h"

#if defined(_OPENMP)
#include <omp.h>
#endif

namespace snugfit {
namespace {

constexpr int64_t kPassBytes = 384 << 10;  // of int8 activations at a time, so that they stay in L2

int thread_index() {
#if defined(_OPENMP)
  return omp_get_thread_num();
#else
  return 0;
#endif
}

uint16_t to_bfloat16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // ties to even
}

void read_token(const Weight& w, const Matmul& call, int64_t token, float* row) {
  if (call.dtype == Dtype::kFloat32) {
    std::copy_n(static_cast<const float*>(call.x) + token * w.cols, w.cols, row);
  } else {
    const uint16_t* x = static_cast<const uint16_t*>(call.x) + token * w.cols;
    for (int64_t i = 0; i < w.cols; ++i) row[i] = bit_cast<float>(uint32_t{x[i]} << 16);
  }
  if (w.channel_scales)
    for (int64_t i = 0; i < w.cols; ++i) row[i] *= w.channel_scales[i];
  std::fill(row + w.cols, row + w.chunks * kChunkCols, 0.0f);
}

// `values` is [terms, kPanelRows].
void write_token(const Weight& w, const Matmul& call, int64_t token, int64_t first_row, float* values) {
  const int64_t count = std::min<int64_t>(kPanelRows, w.rows - first_row), at = token * w.rows + first_row;
  if (call.terms == 2)
    for (int64_t i = 0; i < count; ++i) values[i] += values[kPanelRows + i];
  if (call.bias)
    for (int64_t i = 0; i < count; ++i) values[i] += call.bias[first_row + i];
  if (call.dtype == Dtype::kFloat32) {
    std::copy_n(values, count, static_cast<float*>(call.y) + at);
  } else {
    uint16_t* y = static_cast<uint16_t*>(call.y) + at;
    for (int64_t i = 0; i < count; ++i) y[i] = to_bfloat16(values[i]);
  }
}

void multiply_panel(const InstructionSet& isa, const Weight& w, const Matmul& call, const Activations& x,
                    int64_t first_token, int64_t tokens, int64_t tile) {
  const int tiles = std::min<int64_t>(kPanelTiles, w.tiles() - tile);
  alignas(kVectorBytes) Strip strip;
  for (int64_t row = 0; row < tokens * call.terms; row += kStripRows) {
    const int rows = std::min<int64_t>(kStripRows, tokens * call.terms - row);
    isa.multiply(w, tile, tiles, x.from_row(row), rows, strip);
    for (int r = 0; r < rows; r += call.terms)
      write_token(w, call, first_token + (row + r) / call.terms, tile * kTileRows, &strip[0][0] + r * kPanelRows);
  }
}

}  // namespace

void matmul(const InstructionSet& isa, const Weight& w, const Matmul& call) {
  const int64_t cols = w.chunks * kChunkCols;
  const int chunks_per_span = w.chunks_per_group % 2 == 0 || w.groups == 1 ? 2 : 1;
  const int64_t span_count = (w.chunks + chunks_per_span - 1) / chunks_per_span;
  const int64_t stride = cols + kVectorBytes;  // keeps the rows of a strip out of each other's cache sets
  const int64_t pass_strips = std::max<int64_t>(kPassBytes / stride / kStripRows, 4);
  const int64_t pass_tokens = std::min(call.tokens, pass_strips * kStripRows / call.terms);

  const std::unique_ptr<int8_t[]> values(new int8_t[pass_tokens * call.terms * stride]);
  const std::unique_ptr<Span[]> spans(new Span[pass_tokens * call.terms * span_count]);
  const std::unique_ptr<float[]> rows(new float[std::min<int64_t>(call.threads, pass_tokens) * cols]);
  const Activations x{values.get(), spans.get(), stride, span_count, chunks_per_span};

#pragma omp parallel num_threads(call.threads)
  for (int64_t first = 0; first < call.tokens; first += pass_tokens) {
    const int64_t tokens = std::min(pass_tokens, call.tokens - first);
    // Round robin, so that only the first `tokens` threads need a float row.
#pragma omp for schedule(static, 1)
    for (int64_t token = 0; token < tokens; ++token) {
      float* row = rows.get() + thread_index() * cols;
      read_token(w, call, first + token, row);
      for (int term = 0; term < call.terms; ++term) isa.quantize(row, w.chunks, x.from_row(token * call.terms + term));
    }
    // Guided: long runs for the prefetcher, and no waiting on a thread that lost its core to the disk reader.
#pragma omp for schedule(guided)
    for (int64_t tile = 0; tile < w.tiles(); tile += kPanelTiles) multiply_panel(isa, w, call, x, first, tokens, tile);
  }
}

}  // namespace snugfit
