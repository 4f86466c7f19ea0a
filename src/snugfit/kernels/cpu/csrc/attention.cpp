// Attention over the KV cache: where each sequence's keys lie, and how its queries are shared among threads.
#include <algorithm>
#include <cerrno>

#include "program.h"
#include "scratch.h"

namespace snugfit {
namespace {

Head head_of(const Batch& batch, const Keys& cache, const Segment& s, int64_t head) {
  const int size = cache.head_size;
  if (cache.ring) {
    const int64_t stride = size * item_bytes(batch.dtype), head_bytes = cache.ring * stride;
    uint8_t* keys = s.state[cache.layer] + head * head_bytes;
    return {keys, keys + cache.kv_heads * head_bytes, stride, stride, size, batch.dtype, cache.ring};
  }
  const auto& [keys, values, dtype] = batch.layers[cache.layer];
  const auto start = [&](const Cached& c) {
    return c.base + s.row * c.row_stride + head * c.head_stride + s.offset * c.token_stride;
  };
  return {start(keys), start(values), keys.token_stride, values.token_stride, size, dtype};
}

struct Attention {
  const Context& c;
  const Attend& op;
  const Batch& batch = c.batch;
  const int64_t group = op.heads / op.cache.kv_heads;

  // The keys that a segment's token attends to.
  Query visible(const Segment& s, int64_t index) const {
    if (!batch.mask) {
      const int64_t last = 1 + batch.positions[s.first + index];
      return {nullptr, nullptr, nullptr, op.window ? std::max<int64_t>(last - op.window, 0) : 0, last};
    }
    const uint8_t* mask = batch.mask + s.row * batch.mask_row_stride + index * batch.mask_token_stride;
    const auto* first = static_cast<const uint8_t*>(std::memchr(mask, 1, s.length));
    if (!first) return {};
    const uint8_t* last = static_cast<const uint8_t*>(memrchr(mask, 1, s.length)) + 1;
    return {nullptr, nullptr, std::memchr(first, 0, last - first) ? mask : nullptr, first - mask, last - mask};
  }

  // Queries `first` to `stop` of those that share one head of the cache, counted by token and then by head.
  int attend_tile(const Segment& s, int64_t kv_head, int64_t first, int64_t stop) const {
    auto* scratch = reinterpret_cast<float*>(own_scratch().take(kKeyTile * op.cache.head_size * sizeof(float)));
    if (!scratch) return ENOMEM;
    Query queries[kQueryTile];
    for (int64_t index = first; index < stop; ++index) {
      const int64_t token = s.first + index / group, head = kv_head * group + index % group;
      Query& query = queries[index - first];
      query = index > first && index % group ? queries[index - first - 1] : visible(s, index / group);
      query.values = batch.at(token, op.query) + head * op.cache.head_size;
      query.out = batch.at(token, op.to) + head * op.cache.head_size;
      if (op.sinks.values) read_floats(op.sinks.dtype, op.sinks.values, head, 1, &query.sink);
    }
    c.isa.floats.attend(head_of(batch, op.cache, s, kv_head), op.cap, queries, stop - first, scratch);
    return 0;
  }

  // A branch's key and value are swapped into its position meanwhile, so its sums are those of a token that is there.
  int attend_branches(const Segment& s, int64_t kv_head) const {
    const Head head = head_of(batch, op.cache, s, kv_head);
    int fault = 0;
    for (int64_t index = s.count - s.branches; index < s.count; ++index) {
      const auto exchange = [&](uint8_t* base, int64_t stride) {
        uint8_t* own = base + (s.length - s.count + index) * stride;
        std::swap_ranges(own, own + stride, base + batch.positions[s.first + index] * stride);
      };
      exchange(head.keys, head.key_stride), exchange(head.values, head.value_stride);
      for (int64_t first = index * group, stop = first + group; first < stop; first += kQueryTile)
        fault |= attend_tile(s, kv_head, first, std::min(first + kQueryTile, stop));
      exchange(head.keys, head.key_stride), exchange(head.values, head.value_stride);
    }
    return fault;
  }

  int run() const {
    const auto queries = [&](const Segment& s) { return (s.count - s.branches) * group; };
    int64_t most = 0, branches = 0;
    for (const Segment* s = batch.segments; s < batch.segments + batch.segment_count; ++s)
      most = std::max(most, queries(*s)), branches += s->branches;
    // A head's queries stay together, to share its reads, unless that would leave threads idle.
    const int64_t kv_heads = op.cache.kv_heads, heads = batch.segment_count * kv_heads, threads = c.team.size();
    const int64_t splits = heads % threads ? ceil_div(2 * threads, heads) : 1;
    const int64_t step = std::min<int64_t>(ceil_div(most, splits), kQueryTile), tiles = ceil_div(most, step);
    const int fault = c.team.each(heads * tiles, [&](int64_t task) {
      const Segment& s = batch.segments[task / tiles / kv_heads];
      const int64_t first = task % tiles * step, stop = std::min(first + step, queries(s));
      return first < stop ? attend_tile(s, task / tiles % kv_heads, first, stop) : 0;
    });
    if (fault || !branches) return fault;
    return c.team.each(heads, [&](int64_t i) { return attend_branches(batch.segments[i / kv_heads], i % kv_heads); });
  }
};

CLONED void write_row(Dtype dtype, uint8_t* target, int size, const float* x) {
  if (dtype == Dtype::kInt8) write_int8_row(target, size, x);
  write_floats(dtype, target, 0, size, x);
}

}  // namespace

void append(const Batch& batch, const Append& op, int64_t token) {
  const auto ended = [&](const Segment& s) { return s.first + s.count <= token; };
  const Segment& s = *std::partition_point(batch.segments, batch.segments + batch.segment_count, ended);
  for (int64_t kv_head = 0; kv_head < op.cache.kv_heads; ++kv_head) {
    const Head head = head_of(batch, op.cache, s, kv_head);
    const int64_t place = head.place(s.length - s.count + token - s.first), col = kv_head * head.size;
    write_row(head.dtype, head.keys + place * head.key_stride, head.size, batch.at(token, op.key) + col);
    write_row(head.dtype, head.values + place * head.value_stride, head.size, batch.at(token, op.value) + col);
  }
}

int attend(const Context& c, const Attend& op) { return Attention{c, op}.run(); }

}  // namespace snugfit
