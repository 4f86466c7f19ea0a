// Mixers with a state of fixed size: the short convolution and the gated delta rule.
#include <algorithm>

#include "program.h"

namespace snugfit {
namespace {

constexpr int kChannels = 256;  // in one task of a convolution
constexpr int kDeltaTokens = 64;  // that pass over one block of the state while it is in L1

CLONED void convolve_channels(const Context& c, const Convolve& op, const Segment& s, int64_t first) {
  const int count = std::min<int64_t>(kChannels, op.width - first), taps = op.taps;
  float stored[kChannels * kMaxTaps], weights[kMaxTaps][kChannels], bias[kChannels] = {}, sums[kChannels];
  read_floats(op.weight.dtype, op.weight.values, first * taps, count * taps, stored);
  if (op.bias.values) read_floats(op.bias.dtype, op.bias.values, first, count, bias);
  for (int tap = 0; tap < taps; ++tap)
    for (int i = 0; i < count; ++i) weights[tap][i] = stored[i * taps + tap];
  float* state = reinterpret_cast<float*>(s.state[op.layer]) + first;
  for (int64_t token = s.first; token < s.first + s.count; ++token) {
    float* x = c.batch.at(token, op.at) + first;
    for (int i = 0; i < count; ++i) sums[i] = bias[i] + weights[taps - 1][i] * x[i];
    for (int tap = 0; tap < taps - 1; ++tap) {
      float* __restrict past = state + tap * op.width;
      const float* later = tap < taps - 2 ? past + op.width : x;
      for (int i = 0; i < count; ++i) sums[i] += weights[tap][i] * past[i], past[i] = later[i];
    }
    c.isa.floats.activate(op.activation, sums, nullptr, count, x);
  }
}

void update_head(const Context& c, const DeltaRule& op, const Segment& s, int64_t head) {
  float log_decay, step_bias;
  read_floats(op.log_decay.dtype, op.log_decay.values, head, 1, &log_decay);
  read_floats(op.step_bias.dtype, op.step_bias.values, head, 1, &step_bias);
  const float rate = std::exp(log_decay);
  const int64_t key_col = head / (op.heads / op.key_heads) * op.key_size, value_col = head * op.value_size;
  float* state = reinterpret_cast<float*>(s.state[op.layer] + op.offset) + value_col * op.key_size;
  for (int64_t first = 0; first < s.count; first += kDeltaTokens) {
    DeltaToken tokens[kDeltaTokens];
    const int count = std::min<int64_t>(kDeltaTokens, s.count - first);
    for (int i = 0; i < count; ++i) {
      float* row = c.batch.at(s.first + first + i, 0);
      const float step = row[op.step + head] + step_bias, softplus = step > 20 ? step : std::log1p(std::exp(step));
      tokens[i] = {row + op.query + key_col, row + op.key + key_col,     row + op.value + value_col,
                   row + op.to + value_col,  std::exp(-rate * softplus), 1 / (1 + std::exp(-row[op.strength + head]))};
    }
    c.isa.floats.delta_rule(state, op.key_size, op.value_size, tokens, count);
  }
}

}  // namespace

int convolve(const Context& c, const Convolve& op) {
  const int64_t runs = ceil_div(op.width, kChannels);
  return c.team.each(c.batch.segment_count * runs, [&](int64_t task) {
    return convolve_channels(c, op, c.batch.segments[task / runs], task % runs * kChannels), 0;
  });
}

int apply_delta_rule(const Context& c, const DeltaRule& op) {
  return c.team.each(c.batch.segment_count * op.heads, [&](int64_t task) {
    return update_head(c, op, c.batch.segments[task / op.heads], task % op.heads), 0;
  });
}

}  // namespace snugfit
