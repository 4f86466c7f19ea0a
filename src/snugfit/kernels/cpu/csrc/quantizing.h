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

constexpr int kLevelPlaces = 512;  // half steps from -128 to 128

enum class Symmetry : int { kNone, kSigned, kStrict };

// One stage, as `round_stage` in quant/stage.py. All arrays are contiguous.
struct Rounding {
  const float* weights;       // [rows, cols]
  float* shifts;              // [size, rows]; replaced by the errors
  const int64_t* columns;     // [size]
  const float* carry;         // [size, size]
  const float* costs;         // [size]
  uint8_t* codes;             // [rows, cols]
  float *scales, *zeros;      // [rows, groups]
  const float* block_scales;  // [rows, blocks, 1 or 2], or null
  int64_t rows, cols, group_cols, groups, block_groups, blocks;
  int size, searches;

  // The scheme.
  const float* shrinks;  // [tries]
  // Null, or [kLevelPlaces]: of a table of whole numbers, the level nearest to each half step, and its code.
  const float* levels;
  const uint8_t* level_codes;
  int tries, max_code, mins;
  Symmetry symmetry;
  float ends[2];  // the least and the most of its levels, or 0 if it has zeros
  int mantissa;   // of a scale
  float least_scale, most_scale, smallest_step;
};

// Returns the cost.
double round_stage(const Rounding& r);

#if defined(__x86_64__)
// Dense products in 16-bit integers, with AVX2, which multiplies twice as many of them at a time as it does floats.
int64_t int16_input_bytes(int64_t tokens, int64_t cols);
void int16_inputs(const Rows& x, uint8_t* packed);
// y = x @ w.T, or if `reversed`, y += x @ w for a float32 y. Returns false if memory ran out.
bool int16_product(const uint8_t* packed, const Rows& w, bool reversed, const Rows& y);
#endif

}  // namespace snugfit
