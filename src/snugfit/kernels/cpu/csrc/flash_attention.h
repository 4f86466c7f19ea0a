// One head's attention, over the eight lanes of floats.h.
#pragma once

#include "floats.h"

namespace snugfit {
namespace {

constexpr int kConvertFrom = 4;  // queries, for which it pays to convert a tile to float first

// Keys or values, from the first token of a tile on.
template <Dtype Type>
struct Tile {
  const uint8_t* base;
  int64_t stride;
  int size;

  TARGET ALWAYS_INLINE Floats at(int64_t token, int col) const {
    const uint8_t* row = base + token * stride;
    if constexpr (Type != Dtype::kInt8) return load_as<Type>(row, col);
    return mul(load_int8(row + col), splat(reinterpret_cast<const float*>(row + size)[unsigned(col) / kScaleCols]));
  }

  // The same place in the next tile, while decoding. float32 is mostly a tile that was just converted.
  TARGET ALWAYS_INLINE void prefetch(int64_t token, int col, int cols) const {
    if constexpr (Type != Dtype::kFloat32)
      for (int byte = 0; byte < cols * item_bytes(Type); byte += kVectorBytes)
        __builtin_prefetch(base + (token + kKeyTile) * stride + col * item_bytes(Type) + byte);
  }

  TARGET Tile<Dtype::kFloat32> converted(int count, float* scratch) const {
    for (int token = 0; token < count; ++token) {
      prefetch(token, 0, size);
      for (int col = 0; col < size; col += kLanes) store(scratch + token * size + col, at(token, col));
    }
    return {reinterpret_cast<const uint8_t*>(scratch), size * int64_t{sizeof(float)}, size};
  }
};

// One query's softmax so far, as in FlashAttention (arXiv 2205.14135).
struct Softmax {
  alignas(32) float weights[kKeyTile];  // of the current tile
  Floats sum;
  float top, decay;
  int count;  // keys of the current tile up to the last visible one
};

template <Dtype Type>
TARGET ALWAYS_INLINE void score(const Tile<Type> keys, const float* query, int count, float* scores) {
  for (int first = 0; first < count; first += kLanes) {
    Floats dots[kLanes];
    int64_t tokens[kLanes];
    UNROLL for (int k = 0; k < kLanes; ++k) {
      dots[k] = splat(0), tokens[k] = std::min(first + k, count - 1);
      keys.prefetch(first + k, 0, keys.size);
    }
    for (int col = 0; col < keys.size; col += kLanes) {
      const Floats q = load(query + col);
      UNROLL for (int k = 0; k < kLanes; ++k) dots[k] = fused(q, keys.at(tokens[k], col), dots[k]);
    }
    store(scores + first, sums(dots));
  }
}

template <Dtype Type>
TARGET void weigh(const Tile<Type> keys, float cap, const Query& query, int64_t start, Softmax& s) {
  s.count = query.first < start + kKeyTile ? std::clamp<int64_t>(query.last - start, 0, kKeyTile) : 0;
  if (!s.count) return;
  score(keys, query.values, s.count, s.weights);
  if (cap) soft_cap(s.weights, s.count, cap);
  for (int64_t k = 0; k < query.first - start; ++k) s.weights[k] = -INFINITY;
  for (int k = s.count; k < kKeyTile; ++k) s.weights[k] = -INFINITY;
  if (query.mask)
    for (int k = 0; k < s.count; ++k) s.weights[k] = query.mask[start + k] ? s.weights[k] : -INFINITY;
  Floats tops = splat(s.top);
  UNROLL for (int k = 0; k < kKeyTile; k += kLanes) tops = larger(tops, load(s.weights + k));
  const float top = largest(tops);
  for (int k = 0; k < kKeyTile; ++k) s.weights[k] = exponential(s.weights[k] - top);
  s.decay = top == s.top ? 1.0f : exponential(s.top - top), s.top = top;
  s.sum = mul(s.sum, splat(s.decay));
  UNROLL for (int k = 0; k < kKeyTile; k += kLanes) s.sum = add(s.sum, load(s.weights + k));
}

// out = decay * out + weights . values, from `col` on, as many vectors at a time as are left.
template <int Vectors, Dtype Type>
TARGET void mix(const Tile<Type> values, const Softmax& s, int col, float* out) {
  for (; col + Vectors * kLanes <= values.size; col += Vectors * kLanes) {
    Floats mixed[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) mixed[v] = mul(load(out + col + v * kLanes), splat(s.decay));
    for (int k = 0; k < s.count; ++k) {
      const Floats weight = splat(s.weights[k]);
      values.prefetch(k, col, Vectors * kLanes);
      UNROLL for (int v = 0; v < Vectors; ++v) mixed[v] = fused(weight, values.at(k, col + v * kLanes), mixed[v]);
    }
    UNROLL for (int v = 0; v < Vectors; ++v) store(out + col + v * kLanes, mixed[v]);
  }
  if constexpr (Vectors > 1)
    if (col < values.size) mix<Vectors / 2>(values, s, col, out);
}

template <Dtype Type>
TARGET void attend_to(const Head& head, float cap, const Query* queries, int count, float* scratch) {
  Softmax states[kQueryTile];
  int64_t first = INT64_MAX, last = 0;
  for (int q = 0; q < count; ++q) {
    states[q].sum = splat(0), states[q].top = -3e38f;
    std::fill_n(queries[q].out, head.size, 0.0f);
    if (queries[q].first < queries[q].last)
      first = std::min(first, queries[q].first), last = std::max(last, queries[q].last);
  }
  // Tiles start at the first visible key, so padding changes no sum's order. In a ring they start at fixed places.
  if (head.ring) first -= first % kKeyTile;
  for (int64_t start = first; start < last; start += kKeyTile) {
    const Tile<Type> keys{head.keys + head.place(start) * head.key_stride, head.key_stride, head.size};
    const Tile<Type> values{head.values + head.place(start) * head.value_stride, head.value_stride, head.size};
    if (count < kConvertFrom) {
      for (int q = 0; q < count; ++q) weigh(keys, cap, queries[q], start, states[q]);
      for (int q = 0; q < count; ++q)
        if (states[q].count) mix<8>(values, states[q], 0, queries[q].out);
      continue;
    }
    const int tokens = std::min<int64_t>(kKeyTile, last - start);
    const auto wide_keys = keys.converted(tokens, scratch);
    for (int q = 0; q < count; ++q) weigh(wide_keys, cap, queries[q], start, states[q]);
    const auto wide_values = values.converted(tokens, scratch);
    for (int q = 0; q < count; ++q)
      if (states[q].count) mix<8>(wide_values, states[q], 0, queries[q].out);
  }
  for (int q = 0; q < count; ++q) {
    const float sum = total(states[q].sum) + exponential(queries[q].sink - states[q].top);
    const float factor = sum == 0 ? 0.0f : 1.0f / sum;  // padding sees nothing
    for (int col = 0; col < head.size; ++col) queries[q].out[col] *= factor;
  }
}

void attend(const Head& head, float cap, const Query* queries, int count, float* scratch) {
  switch (head.dtype) {
    case Dtype::kFloat32: return attend_to<Dtype::kFloat32>(head, cap, queries, count, scratch);
    case Dtype::kBFloat16: return attend_to<Dtype::kBFloat16>(head, cap, queries, count, scratch);
    case Dtype::kFloat16: return attend_to<Dtype::kFloat16>(head, cap, queries, count, scratch);
    case Dtype::kInt8: return attend_to<Dtype::kInt8>(head, cap, queries, count, scratch);
  }
}

constexpr FloatRoutines kFloats = {normalize, activate, soft_cap, softmax, attend, multiply_dense, delta_rule};

}  // namespace
}  // namespace snugfit
