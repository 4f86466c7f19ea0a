// The Hadamard rotation of quant/rotation.py, in vectors that the compiler maps to each caller's target.
#pragma once
#pragma GCC diagnostic ignored "-Wpsabi"  // vectors pass only between inlined functions

#include "kernel.h"

namespace snugfit {

typedef float Octet __attribute__((vector_size(32), aligned(4)));

// Three of the transform's six rounds, between 8 vectors that are `stride` apart.
ALWAYS_INLINE void mix_vectors(Octet* x, int stride) {
  UNROLL for (int step = 1; step < 8; step *= 2)
    UNROLL for (int i = 0; i < 8; ++i) {
      if (i & step) continue;
      const Octet a = x[i * stride], b = x[(i + step) * stride];
      x[i * stride] = a + b, x[(i + step) * stride] = a - b;
    }
}

ALWAYS_INLINE void rotate_row(float* row, int64_t cols) {
  for (Octet* run = reinterpret_cast<Octet*>(row); cols >= kRotatedCols; cols -= kRotatedCols, run += 8) {
    Octet x[8];
    UNROLL for (int i = 0; i < 8; ++i) {
      Octet v = run[i];
      v = v * Octet{1, -1, 1, -1, 1, -1, 1, -1} + Octet{v[1], v[0], v[3], v[2], v[5], v[4], v[7], v[6]};
      v = v * Octet{1, 1, -1, -1, 1, 1, -1, -1} + Octet{v[2], v[3], v[0], v[1], v[6], v[7], v[4], v[5]};
      x[i] = v * Octet{1, 1, 1, 1, -1, -1, -1, -1} + Octet{v[4], v[5], v[6], v[7], v[0], v[1], v[2], v[3]};
    }
    mix_vectors(x, 1);
    UNROLL for (int i = 0; i < 8; ++i) run[i] = x[i] * 0.125f;
  }
}

// Of a tile's rows at once: [kRotatedCols, 2] vectors. The result is 8 times too large.
ALWAYS_INLINE void rotate_tile(Octet (*cols)[2]) {
  for (int i = 0; i < 16; ++i) mix_vectors(&cols[i / 2 * 8][i % 2], 2);
  for (int i = 0; i < 16; ++i) mix_vectors(&cols[i / 2][i % 2], 16);
}

}  // namespace snugfit
