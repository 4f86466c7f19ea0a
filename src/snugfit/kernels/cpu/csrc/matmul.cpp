// Quantizes activations to integers, shares runs of weight rows among threads, and writes the results.
// A token's result never depends on the other tokens, the thread count or the instruction set.
#include "matmul.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "rotation.h"
#include "scratch.h"

namespace snugfit {
namespace {

constexpr int64_t kPassBytes = 256 << 10;  // of one product's activations at a time, so that they stay in L2
constexpr int64_t kWaveBytes = 1 << 20;    // of all products' integer activations at a time
constexpr int64_t kReadBytes = 192 << 10;  // of a file at a time, so that it stays in L2 too
constexpr int64_t kTaskBytes = 64 << 10;   // of weights times activation rows in one task, at most
constexpr int64_t kTaskValues = 16 << 10;  // that one task quantizes
constexpr int kTasksEach = 8;              // for each thread at least, so that they end together

int64_t padded(int64_t nbytes) { return round_up(nbytes, kVectorBytes); }
int64_t row_bytes(const Weight& w) { return w.dense() ? 4 * w.cols : w.chunks * kChunkCols * w.value_bytes(); }

int read_part(int file, const void* base, int64_t offset, int64_t nbytes, uint8_t* out) {
  return read_whole(file, reinterpret_cast<intptr_t>(base) + offset, nbytes, out);
}

// Points `run`, a copy of `w`, at those tiles, read to `buffer`, where the product finds them in this core's cache.
int read_run(const Weight& w, int64_t tile, int64_t tiles, uint8_t* buffer, Weight& run) {
  int fault = 0;
  const auto read = [&](const uint8_t*& part, int64_t each) {
    if (!fault) fault = read_part(w.file, part, tile * each, tiles * each, buffer);
    part = std::exchange(buffer, buffer + tiles * each);
  };
  read(run.codes, w.tile_bytes()), run.each_grid(read);
  return fault;
}

CLONED void read_scaled(const Rows& x, int64_t token, const Weight& w, const float* channels, float* __restrict row) {
  if (w.permuted) {
    const auto* order = reinterpret_cast<const uint32_t*>(channels);
    const auto input = [&](int64_t i) { return std::min<int64_t>(order[i], w.cols - 1); };
    if (x.dtype == Dtype::kFloat32)
      for (int64_t i = 0; i < w.cols; ++i) row[i] = x.floats(token)[input(i)];
    else
      for (int64_t i = 0; i < w.cols; ++i) read_floats(x.dtype, x.base, x.at(token) + input(i), 1, row + i);
  } else if (channels && x.dtype == Dtype::kFloat32) {
    const float* values = x.floats(token);
    for (int64_t i = 0; i < w.cols; ++i) row[i] = values[i] * channels[i];
  } else {
    read_floats(x.dtype, x.base, x.at(token), w.cols, row);
    for (int64_t i = 0; channels && i < w.cols; ++i) row[i] *= channels[i];
  }
  if (w.rotated) rotate_row(row, w.cols);
  std::fill(row + w.cols, row + w.chunks * kChunkCols, 0.0f);
}

// Some tokens of one product.
struct Pass {
  const Product* product;
  int64_t first_token, tokens;
  Activations x = {};
  const float* channel_scales = nullptr;
  int64_t step = 0, stop = 0;  // in the current job: tokens or tiles in each task, and the end of its tasks

  const Weight& w() const { return product->w; }
  int chunks_per_span() const { return w().chunks_per_group % 2 == 0 || w().groups == 1 ? 2 : 1; }
  int64_t span_count() const { return w().halved ? w().groups : ceil_div(w().chunks, chunks_per_span()); }
  int64_t stride() const { return row_bytes(w()) + kVectorBytes; }  // keeps rows out of each other's cache sets
  int64_t input_bytes() const { return padded((tokens + 1) * (stride() + span_count() * sizeof(Span))); }
  int64_t nbytes() const { return w().dense() ? 0 : input_bytes() + (w().file < 0 ? 0 : padded(4 * w().cols)); }

  // Lays out its integer activations in `bytes`, and after them a file's channel scales.
  int place(uint8_t* bytes) {
    if (w().dense()) return 0;
    Span* spans = reinterpret_cast<Span*>(bytes + (tokens + 1) * stride());
    x = {reinterpret_cast<int8_t*>(bytes), spans, stride(), span_count(), chunks_per_span()};
    if (tokens >= kExpandFrom)  // stray denormals in the spare row would be slow
      std::fill_n(spans + tokens * x.span_count, x.span_count, Span{});
    channel_scales = w().channel_scales;
    if (w().file < 0 || !channel_scales) return 0;
    channel_scales = reinterpret_cast<const float*>(bytes + input_bytes());
    return read_part(w().file, w().channel_scales, 0, 4 * w().cols, bytes + input_bytes());
  }

  int quantize(const InstructionSet& isa, int64_t first) const {
    auto* row = reinterpret_cast<float*>(own_scratch().take(w().chunks * kChunkCols * sizeof(float)));
    for (int64_t token = first; row && token < std::min(first + step, tokens); ++token) {
      read_scaled(product->x, first_token + token, w(), channel_scales, row);
      isa.quantize(row, w(), x.from_row(token));
    }
    return row ? 0 : ENOMEM;
  }

  // The results of `rows` activation rows from `row` on, for `count` weight rows from `first` on.
  template <class Count>
  ALWAYS_INLINE void write_rows(Strip strip, int64_t row, int rows, int64_t first, Count count) const {
    const Product& p = *product;
    float bias[kPanelRows];
    if (p.bias.values) read_floats(p.bias.dtype, p.bias.values, first, count, bias);
    for (int64_t r = 0, token = first_token + row; r < rows; ++r, ++token) {
      float* __restrict y = strip[r];
      if (p.bias.values)
        for (int i = 0; i < count; ++i) y[i] += bias[i];
      if (p.adds) {
        const float* before = p.y.floats(token) + first;
        for (int i = 0; i < count; ++i) y[i] = before[i] + p.scale * y[i];
      }
      write_floats(p.y.dtype, p.y.base, p.y.at(token) + first, count, y);
    }
  }

  // The usual counts are constants, so that the copies are inlined.
  void write(Strip strip, int64_t row, int rows, int64_t tile, int tiles) const {
    const int64_t first = tile * kTileRows, count = std::min<int64_t>(tiles * kTileRows, w().rows - first);
    if (count == kTileRows) return write_rows(strip, row, rows, first, std::integral_constant<int, kTileRows>());
    if (count == kPanelRows) return write_rows(strip, row, rows, first, std::integral_constant<int, kPanelRows>());
    write_rows(strip, row, rows, first, count);
  }

  // Tiles `first` to `stop` of the product's weight, which are in `w` from tile `first - shift` on.
  void multiply_packed(const InstructionSet& isa, const Weight& w, int64_t first, int64_t stop, int64_t shift,
                       uint8_t* expanded) const {
    const bool expanding = isa.expand && tokens >= kExpandFrom;
    alignas(kVectorBytes) Strip strip;
    for (int64_t tile = first; tile < stop; tile += expanding ? 1 : kPanelTiles) {
      const int tiles = expanding ? 1 : std::min<int64_t>(kPanelTiles, stop - tile);
      if (expanding) isa.expand(w, tile - shift, expanded);
      const uint8_t* next = w.codes + (tile - shift + 1) * w.tile_bytes();
      for (int64_t row = 0, ahead = 0; row < tokens; row += kStripRows, ahead += x.span_count * kAheadBytes) {
        const int rows = std::min<int64_t>(kStripRows, tokens - row);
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

  void multiply_dense(const InstructionSet& isa, int64_t first, int64_t stop) const {
    alignas(kVectorBytes) Strip strip;
    for (int64_t tile = first; tile < stop; tile += kPanelTiles) {
      const int tiles = std::min<int64_t>(kPanelTiles, stop - tile);
      const int count = std::min<int64_t>(tiles * kTileRows, w().rows - tile * kTileRows);
      for (int64_t row = 0; row < tokens; row += kStripRows) {
        const int rows = std::min<int64_t>(kStripRows, tokens - row);
        const float* inputs[kStripRows];
        for (int r = 0; r < rows; ++r) inputs[r] = product->x.floats(first_token + row + r);
        isa.floats.multiply_dense(w(), tile * kTileRows, count, inputs, rows, strip);
        write(strip, row, rows, tile, tiles);
      }
    }
  }

  int multiply(const InstructionSet& isa, int64_t tile) const {
    const int64_t stop = std::min(tile + step, w().tiles());
    if (w().dense()) return multiply_dense(isa, tile, stop), 0;
    const bool filed = w().file >= 0;
    const int64_t each = w().tile_bytes() + w().scale_bytes() + w().zero_bytes() + w().block_bytes();
    const int64_t run_bytes = filed * padded(step * each);
    uint8_t* scratch = own_scratch().take(run_bytes + w().expanded_bytes());
    Weight run = w();
    const int fault = !scratch ? ENOMEM : filed ? read_run(w(), tile, stop - tile, scratch, run) : 0;
    if (!fault) multiply_packed(isa, run, tile, stop, filed * tile, scratch + run_bytes);
    return fault;
  }
};

// Passes that are computed together: one job quantizes for them all, and one multiplies.
class Wave {
 public:
  Wave(Team& team, const InstructionSet& isa) : team_(team), isa_(isa) { passes_.reserve(16); }

  // In passes of equal size and whole strips.
  int add(const Product& p) {
    const int64_t most =
        std::max<int64_t>(kPassBytes / row_bytes(p.w) / kStripRows, 8 / p.w.value_bytes()) * kStripRows;
    const int64_t even = p.tokens ? ceil_div(p.tokens, ceil_div(p.tokens, most)) : 0;
    const int64_t step = std::min(round_up(even, kStripRows), most);
    for (int64_t first = 0; first < p.tokens; first += step) {
      const Pass pass{&p, first, std::min(step, p.tokens - first)};
      if (nbytes_ + pass.nbytes() > kWaveBytes)
        if (const int fault = flush()) return fault;
      passes_.push_back(pass), nbytes_ += pass.nbytes();
    }
    return 0;
  }

  int flush() {
    int fault = quantize();
    if (!fault) fault = multiply();
    passes_.clear(), nbytes_ = 0;
    return fault;
  }

 private:
  int quantize() {
    static thread_local Scratch shared;
    uint8_t* bytes = shared.take(nbytes_);
    if (nbytes_ && !bytes) return ENOMEM;
    int64_t tasks = 0;
    for (Pass& pass : passes_) {
      if (const int fault = pass.place(std::exchange(bytes, bytes + pass.nbytes()))) return fault;
      pass.step = ceil_div(kTaskValues, pass.w().cols);
      pass.stop = tasks += pass.w().dense() ? 0 : ceil_div(pass.tokens, pass.step);
    }
    return run(tasks, &Pass::quantize);
  }

  int multiply() {
    int64_t work = 0, tasks = 0;
    for (const Pass& pass : passes_) work += pass.w().tiles() * pass.w().tile_bytes() * pass.tokens;
    const int64_t each = std::min(work / (kTasksEach * team_.size()), kTaskBytes);
    for (Pass& pass : passes_) {
      const int64_t tiles = (pass.w().file < 0 ? each / pass.tokens : kReadBytes) / pass.w().tile_bytes();
      pass.step = std::max<int64_t>(tiles / kPanelTiles, 1) * kPanelTiles;
      pass.stop = tasks += ceil_div(pass.w().tiles(), pass.step);
    }
    return run(tasks, &Pass::multiply);
  }

  int run(int64_t tasks, int (Pass::*work)(const InstructionSet&, int64_t) const) {
    return team_.each(tasks, [&, &isa = isa_](int64_t task) {
      const auto pass = std::partition_point(passes_.begin(), passes_.end(), [&](auto& p) { return p.stop <= task; });
      return (*pass.*work)(isa, (task - (pass == passes_.begin() ? 0 : pass[-1].stop)) * pass->step);
    });
  }

  Team& team_;
  const InstructionSet& isa_;
  std::vector<Pass> passes_;
  int64_t nbytes_ = 0;
};

int multiply_streamed(Wave& wave, const Product& whole) {
  const Weight& w = whole.w;
  if (const int fault = wave.flush()) return fault;
  const std::lock_guard<std::mutex> held(w.stream->lock());
  for (int64_t tile = 0, index = w.first_slab; tile < w.tiles(); tile += w.slab_tiles, ++index) {
    const int64_t row = tile * kTileRows;
    Product slab = whole;
    slab.w.rows = std::min(w.slab_tiles * kTileRows, w.rows - row);
    slab.w.each_grid([&](const uint8_t*& part, int64_t each) { part += tile * each; });
    slab.y.base = static_cast<uint8_t*>(whole.y.base) + row * item_bytes(whole.y.dtype);
    slab.bias = whole.bias.from(row);
    if (const int fault = w.stream->fetch(index, slab.w.codes)) return fault;
    if (const int fault = wave.add(slab)) return fault;
    if (const int fault = wave.flush()) return fault;
  }
  return 0;
}

}  // namespace

int matmul(Team& team, const InstructionSet& isa, const Product* products, int64_t count) {
  Wave wave(team, isa);
  for (const Product* p = products; p < products + count; ++p)
    if (const int fault = p->w.stream ? multiply_streamed(wave, *p) : wave.add(*p)) return fault;
  return wave.flush();
}

}  // namespace snugfit
