// The clipping search. A vector holds one column of 8 rows, so no sum crosses lanes, and every processor gets the same
// result.
#pragma GCC diagnostic ignored "-Wpsabi"  // vectors pass only between inlined functions
#include <algorithm>
#include <vector>

#include "quantizing.h"

namespace snugfit {
namespace {

constexpr int kLanes = 8;
typedef float Floats __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));

ALWAYS_INLINE Floats all(float value) { return Floats{} + value; }
ALWAYS_INLINE Floats lesser(const Floats& a, const Floats& b) { return a < b ? a : b; }
ALWAYS_INLINE Floats greater(const Floats& a, const Floats& b) { return a > b ? a : b; }
ALWAYS_INLINE Floats nearest_code(const Floats& x, const Floats& top) {
  return lesser(greater(x, all(0)), top) + kRounder - kRounder;
}

// Rounded to float16, and at least its smallest subnormal. NaN stays.
ALWAYS_INLINE Floats storable(const Floats& exact) {
  const Floats scales = greater(all(0x1p-24f), exact);
  const Bits bits = (Bits)scales;
  const Floats normal = (Floats)((bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu);
  const Floats rounded = scales >= 0x1p-14f ? normal : scales + 0.5f - 0.5f;
  return rounded > 65504.0f ? all(INFINITY) : rounded;
}

struct Range {
  Floats scales, zeros;
};

ALWAYS_INLINE Range cover(const Floats& low, const Floats& high, const Floats& top) {
  const Floats scales = storable((high - low) / top);
  return {scales, nearest_code(-low / scales, top)};
}

ALWAYS_INLINE Range search(const Rounding& r, const Floats* group, const float* importance, int64_t width) {
  const Floats top = all(r.max_code);
  Floats low{}, high{}, broken{};  // `broken` is NaN for a row that is not finite, and else 0
  for (int64_t c = 0; c < width; ++c)
    low = lesser(low, group[c]), high = greater(high, group[c]), broken += group[c] * 0.0f;
  Range best = cover(low, high, top);
  Floats best_score = all(-INFINITY);
  for (int t = 0; t < r.tries && r.tries > 1; ++t) {
    const Range tried = cover(low * r.shrinks[t], high * r.shrinks[t], top);
    const Floats inverse = 1.0f / tried.scales, least = -tried.zeros, most = top - tried.zeros;
    Floats overlap{}, norm{};
    for (int64_t c = 0; c < width; ++c) {
      const Floats steps = lesser(greater(group[c] * inverse, least), most) + kRounder - kRounder;
      const Floats weighted = steps * importance[c];
      overlap += weighted * group[c], norm += weighted * steps;
    }
    // With the least-squares scale for these codes, the error is a constant minus overlap^2 / norm.
    const Floats fitted = norm > 0.0f ? overlap / greater(norm, all(1e-30f)) : tried.scales, score = overlap * fitted;
    const auto better = score > best_score;
    best = {better ? fitted : best.scales, better ? tried.zeros : best.zeros};
    best_score = better ? score : best_score;
  }
  return {storable(best.scales) + broken, best.zeros};
}

ALWAYS_INLINE void snap(float* __restrict weights, uint8_t* __restrict codes, int64_t width, float scale, float zero,
                        float top) {
  const float inverse = 1.0f / scale;
  for (int64_t c = 0; c < width; ++c) {
    float code = weights[c] * inverse + zero;
    code = code > 0.0f ? code : 0.0f;
    code = (code < top ? code : top) + kRounder;
    codes[c] = bit_cast<uint32_t>(code);
    weights[c] = (code - kRounder - zero) * scale;
  }
}

ALWAYS_INLINE void round_rows(const Rounding& r, Floats* group) {
  const int64_t groups = ceil_div(r.cols, r.group_cols);
  for (int64_t first = 0; first < r.rows; first += kLanes) {
    const int lanes = std::min<int64_t>(kLanes, r.rows - first);
    const float* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) rows[i] = r.weights + (first + std::min(i, lanes - 1)) * r.cols;
    for (int64_t g = 0; g < groups; ++g) {
      const int64_t left = g * r.group_cols, width = std::min(r.group_cols, r.cols - left);
      for (int64_t c = left; c < left + width; ++c)
        group[c - left] =
            Floats{rows[0][c], rows[1][c], rows[2][c], rows[3][c], rows[4][c], rows[5][c], rows[6][c], rows[7][c]};
      const Range found = search(r, group, r.importance + left, width);
      for (int i = 0; i < lanes; ++i) {
        const int64_t row = first + i, at = row * r.cols + left;
        r.scales[row * groups + g] = found.scales[i], r.zeros[row * groups + g] = found.zeros[i];
        snap(r.weights + at, r.codes + at, width, found.scales[i], found.zeros[i], r.max_code);
      }
    }
  }
}

#if defined(__x86_64__)
__attribute__((target("avx2"))) void round_rows_avx2(const Rounding& r, Floats* group) { round_rows(r, group); }
#endif

}  // namespace

void round_groups(const Rounding& r) {
  std::vector<float> scratch(kLanes * r.group_cols);
  Floats* group = reinterpret_cast<Floats*>(scratch.data());
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return round_rows_avx2(r, group);
#endif
  round_rows(r, group);
}

}  // namespace snugfit
