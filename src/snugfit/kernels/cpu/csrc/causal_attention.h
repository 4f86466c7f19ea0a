// Causal attention for training, in both passes: FlashAttention-2 (arXiv 2307.08691) in float32.
#pragma once

#include "numbers.h"

namespace snugfit {

constexpr int kLargestHead = 256;

struct Heads {  // [batch, heads, tokens, size], whose last stride is 1
  void* values;
  int64_t strides[3];

  int64_t at(int64_t row, int64_t head, int64_t token) const {
    return row * strides[0] + head * strides[1] + token * strides[2];
  }
};

struct CausalAttention {
  int64_t batch, heads, key_heads, tokens;
  int size;  // a multiple of 16, up to kLargestHead
  float scale;
  Dtype dtype;
  int threads, wide;  // on x86, `wide` is AVX-512, and not AVX2
  Heads query, key, value, out;
  float* log_sums;  // [batch, heads, tokens]: the logarithm of each softmax's denominator
  // Only in the backward pass.
  Heads for_out, for_query, for_key, for_value;
  float* sums;  // [2, batch, heads, tokens rounded up to 4, size]: room for each head's part of the last two
};

// The backward pass if there are `sums`, and otherwise the forward one. Returns 0, or what went wrong.
int causal_attention(const CausalAttention& call);

}  // namespace snugfit
