// Products of activations with packed weights.
#pragma once

#include "kernel.h"
#include "stream.h"

namespace snugfit {

constexpr int kMaxProducts = 3;

struct Vector {
  const void* values;  // null for none
  Dtype dtype;
};

struct Product {
  Weight w;
  Vector bias;
  void* y;  // [tokens, rows]
};

struct Matmul {
  const void* x;  // [tokens, cols]
  int64_t tokens;
  int64_t x_stride, y_stride;  // values from one token to the next
  Dtype dtype;                 // of x and y
  int threads;
};

// y = x W^T + bias for each product. Returns 0, or what went wrong.
int matmul(const InstructionSet& isa, const Matmul& call, Product* products, int count);

// out[i] = W[ids[i]], for a weight in memory.
void look_up(const Weight& w, const int64_t* ids, int64_t count, float* out);

// y += x W, for x of [tokens, rows], float y and a weight in memory. It needs AVX2. Returns 0, or what went wrong.
int add_reversed(const Weight& w, const Matmul& call, float* y);

// out[col * stride + row] = W[row][col], for a weight in memory and its rows up to a whole tile.
void dequantize(const Weight& w, float* out, int64_t stride, int threads);

}  // namespace snugfit
