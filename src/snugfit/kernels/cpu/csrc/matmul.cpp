// Quantizes activations to int8, shares runs of weight rows among threads, and writes the results.
// A token's result never depends on the other tokens, the thread count or the instruction set.
#include "matmul.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <utility>

#include "scratch.h"

namespace snugfit {
namespace {

constexpr int64_t kPassBytes = 256 << 10;  // of int8 activations at a time, so that they stay in L2
constexpr int64_t kReadBytes = 192 << 10;  // of a file at a time, for the same reason

int64_t padded(int64_t nbytes) { return ceil_div(nbytes, kVectorBytes) * kVectorBytes; }
int64_t scale_bytes(const Weight& w) { return w.groups * kTileRows * 2; }  // of one tile
int64_t zero_bytes(const Weight& w) { return w.groups * kTileRows * (w.float_zeros ? 2 : 1); }

int64_t run_tiles(const Weight& w) {
  return kPanelTiles * (w.file < 0 ? 1 : std::max<int64_t>(kReadBytes / w.tile_bytes() / kPanelTiles, 1));
}

int64_t run_bytes(const Weight& w) {
  return w.file < 0 ? 0 : padded(run_tiles(w) * (w.tile_bytes() + scale_bytes(w) + zero_bytes(w)));
}

int read_part(int file, const void* base, int64_t offset, int64_t nbytes, uint8_t* out) {
  return read_whole(file, reinterpret_cast<intptr_t>(base) + offset, nbytes, out);
}

// Makes `run` those tiles of `w`, copied from its file to `buffer`, where the product finds them in this core's cache.
int read_run(const Weight& w, int64_t tile, int64_t tiles, uint8_t* buffer, Weight& run) {
  uint8_t *scales = buffer + tiles * w.tile_bytes(), *zeros = scales + tiles * scale_bytes(w);
  run.codes = buffer, run.scales = reinterpret_cast<const uint16_t*>(scales), run.zeros = zeros;
  if (int fault = read_part(w.file, w.codes, tile * w.tile_bytes(), tiles * w.tile_bytes(), buffer)) return fault;
  if (int fault = read_part(w.file, w.scales, tile * scale_bytes(w), tiles * scale_bytes(w), scales)) return fault;
  return read_part(w.file, w.zeros, tile * zero_bytes(w), tiles * zero_bytes(w), zeros);
}

// One product, over the tokens whose int8 activations are ready.
struct Pass {
  const InstructionSet& isa;
  const Matmul& call;
  const Product& product;
  const Activations& x;
  int64_t first_token, tokens;

  void quantize(int64_t token, float* row) const {
    const Weight& w = product.w;
    read_floats(call.dtype, call.x, (first_token + token) * call.x_stride, w.cols, row);
    if (w.channel_scales)
      for (int64_t i = 0; i < w.cols; ++i) row[i] *= w.channel_scales[i];
    std::fill(row + w.cols, row + w.chunks * kChunkCols, 0.0f);
    for (int term = 0; term < w.terms(); ++term) isa.quantize(row, w.chunks, x.from_row(token * w.terms() + term));
  }

  // The results of `rows` activation rows from `row` on, with `tiles` tiles from `tile` on.
  void write(Strip strip, int64_t row, int rows, int64_t tile, int tiles) const {
    const int64_t first = tile * kTileRows, count = std::min<int64_t>(tiles * kTileRows, product.w.rows - first);
    const int terms = product.w.terms();
    float bias[kPanelRows];
    if (product.bias.values) read_floats(product.bias.dtype, product.bias.values, first, count, bias);
    for (int64_t r = 0, token = first_token + (row >> (terms - 1)); r < rows; r += terms, ++token) {
      if (terms == 2)
        for (int64_t i = 0; i < count; ++i) strip[r][i] += strip[r + 1][i];
      if (product.bias.values)
        for (int64_t i = 0; i < count; ++i) strip[r][i] += bias[i];
      const int64_t at = token * call.y_stride + first;
      if (count == kTileRows) {
        write_floats(call.dtype, product.y, at, kTileRows, strip[r]);  // a constant, so that the copy is inlined
      } else {
        write_floats(call.dtype, product.y, at, count, strip[r]);
      }
    }
  }

  // Tiles `first` to `stop` of the product's weight, which are in `w` from tile `first - shift` on.
  void multiply(const Weight& w, int64_t first, int64_t stop, int64_t shift, uint8_t* expanded) const {
    const int64_t all_rows = tokens * w.terms();
    const bool expanding = isa.expand && all_rows >= kExpandFrom;
    alignas(kVectorBytes) Strip strip;
    for (int64_t tile = first; tile < stop; tile += expanding ? 1 : kPanelTiles) {
      const int tiles = expanding ? 1 : std::min<int64_t>(kPanelTiles, stop - tile);
      if (expanding) isa.expand(w, tile - shift, expanded);
      const uint8_t* next = w.codes + (tile - shift + 1) * w.tile_bytes();
      for (int64_t row = 0, ahead = 0; row < all_rows; row += kStripRows, ahead += x.span_count * kAheadBytes) {
        const int rows = std::min<int64_t>(kStripRows, all_rows - row);
        if (expanding) {
          const uint8_t* wanted = ahead < w.tile_bytes() ? next + ahead : expanded;
          isa.multiply_expanded(w, expanded, x.from_row(row), rows, wanted, strip);
        } else {
          isa.multiply(w, tile - shift, tiles, x.from_row(row), rows, strip);
        }
        write(strip, row, rows, tile, tiles);
      }
    }
  }

  int multiply_run(int64_t tile, uint8_t* scratch) const {
    const Weight& w = product.w;
    const int64_t stop = std::min(tile + run_tiles(w), w.tiles());
    Weight run = w;
    const int fault = w.file < 0 ? 0 : read_run(w, tile, stop - tile, scratch, run);
    if (!fault) multiply(run, tile, stop, w.file < 0 ? 0 : tile, scratch + run_bytes(w));
    return fault;
  }
};

// Lays out the int8 activations of `tokens` tokens in `shared`, and after them a file's channel scales.
int prepare(Weight& w, int64_t tokens, Scratch& shared, Activations& x) {
  const int chunks_per_span = w.chunks_per_group % 2 == 0 || w.groups == 1 ? 2 : 1;
  const int64_t span_count = ceil_div(w.chunks, chunks_per_span), rows = tokens * w.terms() + 1;
  const int64_t stride = w.chunks * kChunkCols + kVectorBytes;  // keeps a strip's rows out of each other's cache sets
  uint8_t* bytes = shared.take(rows * (stride + span_count * sizeof(Span)) + w.cols * sizeof(float));
  if (!bytes) return ENOMEM;
  Span* spans = reinterpret_cast<Span*>(bytes + rows * stride);
  x = {reinterpret_cast<int8_t*>(bytes), spans, stride, span_count, chunks_per_span};
  std::fill_n(spans + (rows - 1) * span_count, span_count, Span{});  // stray denormals in the spare row would be slow
  if (w.file < 0 || !w.channel_scales) return 0;
  uint8_t* copy = reinterpret_cast<uint8_t*>(spans + rows * span_count);
  const void* offset = std::exchange(w.channel_scales, reinterpret_cast<const float*>(copy));
  return read_part(w.file, offset, 0, w.cols * sizeof(float), copy);
}

int multiply_together(const InstructionSet& isa, const Matmul& call, Product* products, int count) {
  int64_t most_tokens = call.tokens, own_bytes = 0;
  for (const Product* p = products; p < products + count; ++p) {
    const int64_t cols = p->w.chunks * kChunkCols, strips = std::max<int64_t>(kPassBytes / cols / kStripRows, 8);
    most_tokens = std::min(most_tokens, strips * kStripRows / p->w.terms());
    own_bytes = std::max({own_bytes, cols * int64_t{sizeof(float)}, run_bytes(p->w) + p->w.expanded_bytes()});
  }
  if (!most_tokens) return 0;
  // Passes of equal size, in whole strips.
  const int64_t even_tokens = ceil_div(call.tokens, ceil_div(call.tokens, most_tokens));
  const int64_t pass_tokens = std::min(ceil_div(even_tokens, kStripRows) * kStripRows, most_tokens);
  Activations x[kMaxProducts];
  static thread_local Scratch shared[kMaxProducts];
  for (int p = 0; p < count; ++p)
    if (const int fault = prepare(products[p].w, pass_tokens, shared[p], x[p])) return fault;

  std::atomic<int> failure = 0;
#pragma omp parallel num_threads(call.threads)
  {
    uint8_t* scratch = own_scratch().take(own_bytes);
    if (!scratch) failure = ENOMEM;
    for (int64_t first = 0; first < call.tokens; first += pass_tokens) {
      const int64_t tokens = std::min(pass_tokens, call.tokens - first);
      if (first) {
#pragma omp barrier
      }
#pragma omp for collapse(2) schedule(static)
      for (int64_t token = 0; token < tokens; ++token)
        for (int p = 0; p < count; ++p)
          if (scratch)
            Pass{isa, call, products[p], x[p], first, tokens}.quantize(token, reinterpret_cast<float*>(scratch));
      for (int p = 0; p < count; ++p) {
        const Pass pass{isa, call, products[p], x[p], first, tokens};
        const int64_t tiles = products[p].w.tiles(), step = run_tiles(products[p].w);
        // Guided: long runs for the prefetcher, and no waiting on a thread that lost its core to the disk reader.
#pragma omp for schedule(guided) nowait
        for (int64_t tile = 0; tile < tiles; tile += step)
          if (const int fault = failure ? 0 : pass.multiply_run(tile, scratch)) failure = fault;
      }
    }
  }
  return failure;
}

int multiply_streamed(const InstructionSet& isa, const Matmul& call, const Product& whole) {
  const Weight& w = whole.w;
  const std::lock_guard<std::mutex> held(w.stream->lock);
  for (int64_t tile = 0, index = w.first_slab; tile < w.tiles(); tile += w.slab_tiles, ++index) {
    const int64_t row = tile * kTileRows;
    Product slab = whole;
    slab.w.rows = std::min(w.slab_tiles * kTileRows, w.rows - row);
    slab.w.scales += row * w.groups;
    slab.w.zeros = static_cast<const uint8_t*>(w.zeros) + tile * zero_bytes(w);
    slab.y = static_cast<uint8_t*>(whole.y) + row * item_bytes(call.dtype);
    if (whole.bias.values)
      slab.bias.values = static_cast<const uint8_t*>(whole.bias.values) + row * item_bytes(whole.bias.dtype);
    // During a wait the other threads sleep. Left idle they would spin, and take the cores from the disk's driver.
    std::once_flag once;
    int unread = 0;
#pragma omp parallel num_threads(call.threads) if (!w.stream->arrived(index))
    std::call_once(once, [&] { unread = w.stream->fetch(index, slab.w.codes); });
    if (unread) return unread;
    if (const int fault = multiply_together(isa, call, &slab, 1)) return fault;
  }
  return 0;
}

}  // namespace

int matmul(const InstructionSet& isa, const Matmul& call, Product* products, int count) {
  if (std::none_of(products, products + count, [](const Product& p) { return p.w.stream; }))
    return multiply_together(isa, call, products, count);
  for (Product* p = products; p < products + count; ++p)
    if (const int fault = p->w.stream ? multiply_streamed(isa, call, *p) : multiply_together(isa, call, p, 1))
      return fault;
  return 0;
}

}  // namespace snugfit
