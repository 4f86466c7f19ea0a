// Products of activations with weights, packed or dense.
#pragma once

#include "kernel.h"
#include "stream.h"
#include "team.h"

namespace snugfit {

// One row of values for each token.
struct Rows {
  void* base;
  int64_t stride;                    // values from one token to the next
  const int64_t* offsets = nullptr;  // if set, where each token's row starts
  Dtype dtype = Dtype::kFloat32;

  int64_t at(int64_t token) const { return offsets ? offsets[token] : token * stride; }
  float* floats(int64_t token) const { return static_cast<float*>(base) + at(token); }
};

// y = x W^T + bias. A dense weight needs x in float32.
struct Product {
  Weight w;
  Vector bias;
  Rows x, y;
  int64_t tokens;
  bool adds = false;  // y += scale * (x W^T + bias), for y in float32
  float scale = 1;
};

// No product may read what another writes. Returns 0, or what went wrong.
int matmul(Team& team, const InstructionSet& isa, const Product* products, int64_t count);

// out = W[id], for a weight in memory.
void look_up(const Weight& w, int64_t id, float* out);

struct Reversed {
  const void* x;  // [tokens, rows]
  int64_t tokens;
  int64_t x_stride, y_stride;  // values from one token to the next
  Dtype dtype;                 // of x
  int threads;
  int wide;  // on x86: AVX-512, and not AVX2
};

// y += x W, for float y and a packed weight in memory. It needs AVX2, or NEON with dot products.
// Returns 0, or what went wrong.
int add_reversed(const Weight& w, const Reversed& call, float* y);

// out[col * stride + row] = W[row][col], for a packed weight in memory and its rows up to a whole tile.
void dequantize(const Weight& w, float* out, int64_t stride, int threads);

}  // namespace snugfit
