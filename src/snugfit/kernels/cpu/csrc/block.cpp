// Everything between a block's input and its output stays in float32, in one row of the workspace for each token.
#include "block.h"

#include <algorithm>
#include <atomic>
#include <cerrno>

#include "scratch.h"

namespace snugfit {
namespace {

struct Run {
  const InstructionSet& isa;
  const Block& b;
  const Tokens& call;

  int64_t count() const { return call.rows * call.tokens; }
  int64_t sequences() const { return call.segments ? call.segment_count : call.rows; }
  Segment segment(int64_t i) const {
    return call.segments ? call.segments[i] : Segment{i * call.tokens, call.tokens, 0, 0, call.length};
  }
  int64_t sequence_of(int64_t token) const {
    if (!call.segments) return token / call.tokens;
    const auto ended = [&](const Segment& s) { return s.first + s.count <= token; };
    return std::partition_point(call.segments, call.segments + call.segment_count, ended) - call.segments;
  }
  // Where one head of a sequence starts in the KV cache.
  uint8_t* cached(const Cached& c, int64_t sequence, int head) const {
    const int64_t start = call.segments ? call.segments[sequence].offset * c.token_stride : sequence * c.row_stride;
    return c.base + start + head * c.head_stride;
  }
  float* residual(int64_t token) const { return call.workspace + token * b.stride; }
  float* input(int64_t token, Projection p) const { return residual(token) + b.projections[p].from; }
  float* output(int64_t token, Projection p) const { return residual(token) + b.projections[p].to; }

  template <class Work>
  void each_token(Work work) const {
    if (count() == 1) return work(0);
#pragma omp parallel for num_threads(call.threads) schedule(static)
    for (int64_t token = 0; token < count(); ++token) work(token);
  }

  int project(Projection first, Projection last) const {
    Product products[kMaxProducts];
    int found = 0;
    for (int p = first; p <= last; ++p)
      if (const auto& each = b.projections[p]; each.w.rows)
        products[found++] = {each.w, each.bias, residual(0) + each.to};
    const Matmul product{input(0, first), count(), b.stride, b.stride, Dtype::kFloat32, call.threads};
    return found ? matmul(isa, product, products, found) : 0;
  }

  // The result takes the place of the weights, so that they need no room of their own.
  void normalize(int64_t token, Norm norm, Projection next) const {
    float* out = input(token, next);
    read_floats(b.norms[norm].weight.dtype, b.norms[norm].weight.values, 0, b.hidden, out);
    isa.floats.normalize(residual(token), out, b.hidden, b.norms[norm].epsilon, out);
  }

  void add_to_residual(int64_t token, Projection p) const {
    float* __restrict sum = residual(token);
    const float* change = output(token, p);
    for (int64_t i = 0; i < b.hidden; ++i) sum[i] += change[i];
  }

  void rotate_heads(float* x, int heads, Norm norm, const float* cos, const float* sin, float scaling) const {
    const int half = b.head_size / 2;
    const Vector& stored = b.norms[norm].weight;
    float weight[kMaxHeadSize];
    if (stored.values) read_floats(stored.dtype, stored.values, 0, b.head_size, weight);
    for (int head = 0; head < heads; ++head, x += b.head_size) {
      if (stored.values) isa.floats.normalize(x, weight, b.head_size, b.norms[norm].epsilon, x);
      for (int i = 0; i < half; ++i) {
        const float low = x[i], high = x[half + i];
        x[i] = (low * cos[i] - high * sin[i]) * scaling;
        x[half + i] = (high * cos[half + i] + low * sin[half + i]) * scaling;
      }
    }
  }

  void append(const Cached& cache, int64_t sequence, int64_t place, const float* x) const {
    for (int head = 0; head < b.kv_heads; ++head, x += b.head_size) {
      uint8_t* target = cached(cache, sequence, head) + place * cache.token_stride;
      if (call.cache_dtype == Dtype::kInt8) write_int8_row(target, b.head_size, x);
      write_floats(call.cache_dtype, target, 0, b.head_size, x);
    }
  }

  void rotate(int64_t token) const {
    const int64_t row = token / call.tokens, place = token % call.tokens;
    float cos[kMaxHeadSize], sin[kMaxHeadSize];
    read_floats(call.dtype, call.cos, (row * call.rotary_stride + place) * b.head_size, b.head_size, cos);
    read_floats(call.dtype, call.sin, (row * call.rotary_stride + place) * b.head_size, b.head_size, sin);
    rotate_heads(output(token, kQuery), b.heads, kQueryNorm, cos, sin, b.scaling);
    rotate_heads(output(token, kKey), b.kv_heads, kKeyNorm, cos, sin, 1.0f);
    if (!call.append) return;
    const int64_t sequence = sequence_of(token);
    const Segment s = segment(sequence);
    append(call.keys, sequence, s.length - s.count + token - s.first, output(token, kKey));
    append(call.values, sequence, s.length - s.count + token - s.first, output(token, kValue));
  }

  // The keys that a token attends to.
  Query visible(int64_t token) const {
    if (call.segments) return {nullptr, nullptr, nullptr, 0, 1 + call.positions[token]};
    const int64_t row = token / call.tokens, place = token % call.tokens;
    const int64_t past = call.append || call.tokens == 1 ? call.length - call.tokens : 0;
    if (!call.mask) return {nullptr, nullptr, nullptr, 0, 1 + past + place};
    const uint8_t* mask = call.mask + row * call.mask_row_stride + place * call.mask_token_stride;
    const auto* first = static_cast<const uint8_t*>(std::memchr(mask, 1, call.length));
    if (!first) return {};
    const uint8_t* last = static_cast<const uint8_t*>(memrchr(mask, 1, call.length)) + 1;
    return {nullptr, nullptr, std::memchr(first, 0, last - first) ? mask : nullptr, first - mask, last - mask};
  }

  // Queries `first` to `stop` of those that share one head of the cache, counted by token and then by head.
  void attend_tile(int64_t sequence, int kv_head, int64_t first, int64_t stop, float* scratch) const {
    const int group = b.heads / b.kv_heads;
    Query queries[kQueryTile];
    for (int64_t index = first; index < stop; ++index) {
      const int64_t token = segment(sequence).first + index / group, col = (kv_head * group + index % group) * b.head_size;
      Query& query = queries[index - first];
      query = index > first && index % group ? queries[index - first - 1] : visible(token);
      query.values = output(token, kQuery) + col, query.out = input(token, kOutput) + col;
    }
    const Head head{cached(call.keys, sequence, kv_head),
                    cached(call.values, sequence, kv_head),
                    call.keys.token_stride,
                    call.values.token_stride,
                    b.head_size,
                    call.cache_dtype};
    isa.floats.attend(head, queries, stop - first, scratch);
  }

  // A branch's key and value are swapped into its position meanwhile, so its sums are those of a token that is there.
  void attend_branches(int64_t sequence, int kv_head, float* scratch) const {
    const int group = b.heads / b.kv_heads;
    const Segment s = segment(sequence);
    for (int64_t index = s.count - s.branches; index < s.count; ++index) {
      const auto exchange = [&] {
        for (const Cached& c : {call.keys, call.values}) {
          uint8_t *head = cached(c, sequence, kv_head), *own = head + (s.length - s.count + index) * c.token_stride;
          std::swap_ranges(own, own + c.token_stride, head + call.positions[s.first + index] * c.token_stride);
        }
      };
      const int64_t stop = (index + 1) * group;
      exchange();
      for (int64_t first = stop - group; first < stop; first += kQueryTile)
        attend_tile(sequence, kv_head, first, std::min(first + kQueryTile, stop), scratch);
      exchange();
    }
  }

  int attend() const {
    const auto queries = [&](int64_t i) { return (segment(i).count - segment(i).branches) * (b.heads / b.kv_heads); };
    int64_t most = 0, branches = 0;
    for (int64_t i = 0; i < sequences(); ++i) most = std::max(most, queries(i)), branches += segment(i).branches;
    // A head's queries stay together, to share its reads, unless that would leave threads idle.
    const int64_t heads = sequences() * b.kv_heads;
    const int64_t splits = heads % call.threads ? ceil_div(2 * call.threads, heads) : 1;
    const int64_t step = std::min<int64_t>(ceil_div(most, splits), kQueryTile), tiles = ceil_div(most, step);
    std::atomic<int> failure = 0;
#pragma omp parallel num_threads(call.threads)
    {
      auto* scratch = reinterpret_cast<float*>(own_scratch().take(kKeyTile * b.head_size * sizeof(float)));
      if (!scratch) failure = ENOMEM;
#pragma omp for schedule(dynamic) nowait
      for (int64_t unit = 0; unit < heads * tiles; ++unit) {
        const int64_t head = unit / tiles, sequence = head / b.kv_heads, first = unit % tiles * step;
        const int64_t stop = std::min(first + step, queries(sequence));
        if (scratch && first < stop) attend_tile(sequence, head % b.kv_heads, first, stop, scratch);
      }
      if (branches) {
#pragma omp barrier
#pragma omp for schedule(dynamic) nowait
        for (int64_t head = 0; head < heads; ++head)
          if (scratch) attend_branches(head / b.kv_heads, head % b.kv_heads, scratch);
      }
    }
    return failure;
  }

  int step(Step which) const {
    switch (which) {
      case kProjectIn: return project(kQuery, kValue);
      case kAttend: return attend();
      case kProjectOut: return project(kOutput, kOutput);
      case kWiden: return project(kGating, kUp);
      case kNarrow: return project(kDown, kDown);
      default: each_token([&](int64_t token) { step_token(which, token); }); return 0;
    }
  }

  void step_token(Step which, int64_t token) const {
    if (which == kEnter) {
      read_floats(call.dtype, call.hidden, token * b.hidden, b.hidden, residual(token));
      normalize(token, kInputNorm, kQuery);
    } else if (which == kRotate) {
      rotate(token);
    } else if (which == kRenormalize) {
      add_to_residual(token, kOutput);
      normalize(token, kMiddleNorm, kGating);
    } else if (which == kGate) {
      isa.floats.gate(output(token, kGating), output(token, kUp), b.inner);
    } else {
      add_to_residual(token, kDown);
      write_floats(call.dtype, call.out, token * b.hidden, b.hidden, residual(token));
    }
  }
};

}  // namespace

int run_block(const InstructionSet& isa, const Block& block, const Tokens& call, int first, int stop) {
  for (int step = first; step < stop; ++step)
    if (const int fault = Run{isa, block, call}.step(Step(step))) return fault;
  return 0;
}

int run_stack(const InstructionSet& isa, const Layer* layers, int64_t count, Tokens call) {
  for (const Layer* layer = layers; layer < layers + count; ++layer, call.hidden = call.out) {
    call.keys = layer->keys, call.values = layer->values;
    if (const int fault = run_block(isa, layer->block, call, 0, kSteps)) return fault;
  }
  return 0;
}

}  // namespace snugfit
