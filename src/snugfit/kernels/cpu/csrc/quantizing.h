// Routines for quantizing a model. Each call runs on its caller's thread alone.
#pragma once

#include "numbers.h"

namespace snugfit {

// Rows of numbers. `stride` counts values.
struct Rows {
  void* values;
  int64_t count, cols, stride;
  Dtype dtype;
};

// A clipping search and rounding, as `round_groups` in quant/ranges.py. All arrays are contiguous.
struct Rounding {
  float* weights;           // [rows, cols]; replaced by their rounded values
  const float* importance;  // [cols]
  const float* shrinks;     // [tries]; one try means no search
  uint8_t* codes;           // [rows, cols]
  float *scales, *zeros;    // [rows, groups]
  int64_t rows, cols, group_cols;
  int tries, max_code;
};

void round_groups(const Rounding& r);

#if defined(__x86_64__)
// Dense products in 16-bit integers, with AVX2, which multiplies twice as many of them at a time as it does floats.
int64_t int16_input_bytes(int64_t tokens, int64_t cols);
void int16_inputs(const Rows& x, uint8_t* packed);
// y = x @ w.T, or if `reversed`, y += x @ w for a float32 y. Returns false if memory ran out.
bool int16_product(const uint8_t* packed, const Rows& w, bool reversed, const Rows& y);
#endif

}  // namespace snugfit
