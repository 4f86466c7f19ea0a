// The float routines of a block, written once over eight lanes so that every instruction set rounds alike.
//
// The including file defines TARGET and, in its unnamed namespace, `Floats` with splat, load, load_bfloat16,
// load_half, load_int8, store, add, mul, fused, larger, largest and sums.
#pragma once

#include <algorithm>
#include <numeric>

#include "kernel.h"

namespace snugfit {
namespace {

constexpr int kLanes = 8;

TARGET ALWAYS_INLINE float total(Floats x) {
  float l[kLanes];
  store(l, x);
  return ((l[0] + l[1]) + (l[2] + l[3])) + ((l[4] + l[5]) + (l[6] + l[7]));
}

TARGET ALWAYS_INLINE float sigmoid(float x) { return 1.0f / (1.0f + exponential(-x)); }

// To 2e-7, by Abramowitz and Stegun's formula 7.1.26.
TARGET ALWAYS_INLINE float gelu(float x) {
  const float z = std::fabs(x) * 0.707106781f, t = 1.0f / (1.0f + 0.3275911f * z);
  const float series =
      t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const float tail = 0.5f * series * exponential(-z * z);
  return x * (x < 0 ? tail : 1.0f - tail);
}

// Eight values from `first` on.
template <Dtype Type>
TARGET ALWAYS_INLINE Floats load_as(const void* values, int64_t first) {
  if constexpr (Type == Dtype::kFloat32) return load(static_cast<const float*>(values) + first);
  if constexpr (Type == Dtype::kBFloat16) return load_bfloat16(static_cast<const uint16_t*>(values) + first);
  return load_half(static_cast<const uint16_t*>(values) + first);
}

TARGET ALWAYS_INLINE Floats load_from(const Vector& vector, int64_t first) {
  if (vector.dtype == Dtype::kFloat32) return load_as<Dtype::kFloat32>(vector.values, first);
  if (vector.dtype == Dtype::kBFloat16) return load_as<Dtype::kBFloat16>(vector.values, first);
  return load_as<Dtype::kFloat16>(vector.values, first);
}

TARGET void normalize(const Norm& given, const float* x, int64_t count, float* out) {
  const Norm norm = given;
  Floats sum = splat(0), squares = splat(0);
  for (int64_t i = 0; norm.centred && i < count; i += kLanes) sum = add(sum, load(x + i));
  const Floats shift = splat(-total(sum) / count), offset = splat(norm.offset);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats centred = add(load(x + i), shift);
    squares = fused(centred, centred, squares);
  }
  const Floats factor = splat(1.0f / std::sqrt(total(squares) / count + float(norm.epsilon)));
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats weight = norm.weight.values ? add(load_from(norm.weight, i), offset) : offset;
    const Floats scaled = mul(weight, mul(add(load(x + i), shift), factor));
    store(out + i, norm.bias.values ? add(scaled, load_from(norm.bias, i)) : scaled);
  }
}

TARGET ALWAYS_INLINE void apply(const Activation& a, float* x, int count) {
  const float linear = a.linear, cubic = a.cubic;
  if (a.function == Activation::kSwish)
    for (int i = 0; i < count; ++i) x[i] /= 1.0f + exponential(-x[i] * (linear + cubic * x[i] * x[i]));
  if (a.function == Activation::kSigmoid)
    for (int i = 0; i < count; ++i) x[i] = sigmoid(x[i]);
  if (a.function == Activation::kGelu)
    for (int i = 0; i < count; ++i) x[i] = gelu(x[i]);
  if (a.function == Activation::kRelu || a.function == Activation::kSquaredRelu)
    for (int i = 0; i < count; ++i) x[i] = x[i] < 0 ? 0 : x[i];
  if (a.function == Activation::kSquaredRelu)
    for (int i = 0; i < count; ++i) x[i] *= x[i];
}

template <int Step>
TARGET ALWAYS_INLINE void activate_by(const Activation& a, const float* gate, const float* up, int64_t count,
                                      float* out) {
  constexpr int kPiece = 256;
  const float limit = a.limit ? a.limit : INFINITY, offset = a.up_offset;
  float x[kPiece];
  for (int64_t first = 0; first < count; first += kPiece) {
    const int size = std::min<int64_t>(kPiece, count - first);
    for (int i = 0; i < size; ++i) x[i] = std::min(gate[(first + i) * Step], limit);
    apply(a, x, size);
    if (up)
      for (int i = 0; i < size; ++i) x[i] *= std::max(std::min(up[(first + i) * Step], limit), -limit) + offset;
    std::copy_n(x, size, out + first);
  }
}

TARGET void activate(const Activation& a, const float* gate, const float* up, int64_t count, float* out) {
  a.step == 1 ? activate_by<1>(a, gate, up, count, out) : activate_by<2>(a, gate, up, count, out);
}

TARGET void soft_cap(float* x, int64_t count, float cap) {
  for (int64_t i = 0; i < count; ++i) x[i] = cap - 2.0f * cap * sigmoid(-2.0f / cap * x[i]);
}

TARGET void softmax(float* x, int64_t count) {
  const float top = *std::max_element(x, x + count);
  for (int64_t i = 0; i < count; ++i) x[i] = exponential(x[i] - top);
  const float factor = 1.0f / std::accumulate(x, x + count, 0.0f);
  for (int64_t i = 0; i < count; ++i) x[i] *= factor;
}

constexpr int kStreams = 4;  // of dense rows that are read together
constexpr int kDenseAheadBytes = 1024;

template <Dtype Type, int Tokens>
TARGET ALWAYS_INLINE void add_columns(const uint8_t* const* rows, const float* const* x, int64_t col,
                                      Floats (&dots)[Tokens][kStreams]) {
  Floats inputs[Tokens];
  UNROLL for (int t = 0; t < Tokens; ++t) inputs[t] = load(x[t] + col);
  UNROLL for (int r = 0; r < kStreams; ++r) {
    const Floats weights = load_as<Type>(rows[r], col);
    UNROLL for (int t = 0; t < Tokens; ++t) dots[t][r] = fused(weights, inputs[t], dots[t][r]);
  }
}

// Rows `first`, `first + gap` and so on. Each sum has eight lanes and one order, however many tokens there are.
template <Dtype Type, int Tokens>
TARGET ALWAYS_INLINE void dot_rows(const Weight& w, int64_t first, int gap, const float* const* x, float* out) {
  constexpr int kLineCols = kVectorBytes / item_bytes(Type);
  const int64_t cols = w.cols, row_bytes = cols * item_bytes(Type);
  const int64_t ahead = std::max<int64_t>(kDenseAheadBytes, gap * row_bytes < 4096 ? kPanelRows * row_bytes : 0);
  const uint8_t* rows[kStreams];
  Floats dots[Tokens][kStreams];
  UNROLL for (int r = 0; r < kStreams; ++r) {
    rows[r] = w.codes + std::min(first + r * gap, w.rows - 1) * row_bytes;
    UNROLL for (int t = 0; t < Tokens; ++t) dots[t][r] = splat(0);
  }
  int64_t col = 0;
  for (; col + kLineCols <= cols; col += kLineCols) {
    UNROLL for (int r = 0; r < kStreams; ++r) __builtin_prefetch(rows[r] + col * item_bytes(Type) + ahead);
    UNROLL for (int lane = 0; lane < kLineCols; lane += kLanes) add_columns<Type>(rows, x, col + lane, dots);
  }
  for (; col + kLanes <= cols; col += kLanes) add_columns<Type>(rows, x, col, dots);
  UNROLL for (int t = 0; t < Tokens; t += 2) {
    Floats eight[kLanes];
    float found[kLanes];
    UNROLL for (int i = 0; i < kLanes; ++i) eight[i] = dots[std::min(t + i / kStreams, Tokens - 1)][i % kStreams];
    store(found, sums(eight));
    UNROLL for (int i = 0; i < kLanes; ++i)
      if (t + i / kStreams < Tokens) out[(t + i / kStreams) * kPanelRows + i % kStreams * gap] = found[i];
  }
  for (int r = 0; col < cols && r < kStreams; ++r) {
    float rest[kLanes];
    read_floats(Type, rows[r], col, cols - col, rest);
    for (int t = 0; t < Tokens; ++t)
      for (int64_t i = col; i < cols; ++i) out[t * kPanelRows + r * gap] += rest[i - col] * x[t][i];
  }
}

// Rows that lie apart make long streams, which memory delivers a quarter faster than neighbouring rows.
template <Dtype Type>
TARGET void dot_panel(const Weight& w, int64_t first, int count, const float* const* x, int tokens, Strip out) {
  const int gap = ceil_div(count, kStreams);
  for (int t = 0; t < tokens; t += 3)
    for (int r = 0; r < gap; ++r) {
      if (tokens - t == 1) dot_rows<Type, 1>(w, first + r, gap, x + t, out[t] + r);
      if (tokens - t == 2) dot_rows<Type, 2>(w, first + r, gap, x + t, out[t] + r);
      if (tokens - t >= 3) dot_rows<Type, 3>(w, first + r, gap, x + t, out[t] + r);
    }
}

void multiply_dense(const Weight& w, int64_t first, int count, const float* const* x, int tokens, Strip out) {
  if (w.dtype == Dtype::kFloat32) return dot_panel<Dtype::kFloat32>(w, first, count, x, tokens, out);
  if (w.dtype == Dtype::kBFloat16) return dot_panel<Dtype::kBFloat16>(w, first, count, x, tokens, out);
  dot_panel<Dtype::kFloat16>(w, first, count, x, tokens, out);
}

// With S the decayed state: S += k (strength (v - S^T k))^T, and out = S^T q. `state` is [key size, Vectors * 8].
template <int Vectors>
TARGET ALWAYS_INLINE void update_block(float* state, int key_size, int col, const DeltaToken& token) {
  Floats recalled[Vectors], read[Vectors], change[Vectors], overlap = splat(0);
  UNROLL for (int v = 0; v < Vectors; ++v) recalled[v] = read[v] = splat(0);
  for (int i = 0; i < key_size; ++i) {
    const Floats key = splat(token.key[i]), query = splat(token.query[i]);
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Floats held = load(state + (i * Vectors + v) * kLanes);
      recalled[v] = fused(key, held, recalled[v]), read[v] = fused(query, held, read[v]);
    }
  }
  for (int i = 0; i < key_size; i += kLanes) overlap = fused(load(token.key + i), load(token.query + i), overlap);
  const Floats decay = splat(token.decay), shared = splat(total(overlap));
  UNROLL for (int v = 0; v < Vectors; ++v) {
    const Floats error = fused(recalled[v], splat(-token.decay), load(token.value + col + v * kLanes));
    change[v] = mul(error, splat(token.strength));
    store(token.out + col + v * kLanes, fused(change[v], shared, mul(read[v], decay)));
  }
  for (int i = 0; i < key_size; ++i) {
    const Floats key = splat(token.key[i]);
    __builtin_prefetch(state + (key_size + i) * Vectors * kLanes, 1);  // the next block
    __builtin_prefetch(state + (key_size + i) * Vectors * kLanes + 16, 1);
    UNROLL for (int v = 0; v < Vectors; ++v) {
      float* held = state + (i * Vectors + v) * kLanes;
      store(held, fused(key, change[v], mul(load(held), decay)));
    }
  }
}

TARGET void delta_rule(float* state, int key_size, int value_size, const DeltaToken* tokens, int count) {
  const int block = delta_block(value_size);
  for (int col = 0; col < value_size; col += block, state += key_size * block)
    for (const DeltaToken* token = tokens; token < tokens + count; ++token)
      block == kLanes ? update_block<1>(state, key_size, col, *token) : update_block<4>(state, key_size, col, *token);
}

}  // namespace
}  // namespace snugfit
