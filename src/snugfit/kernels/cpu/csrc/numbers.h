// The number formats that activations and caches come in, and plain conversions between them.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// Compiles a function of plain loops for AVX2 as well. Without contraction, both versions round alike.
#if defined(__x86_64__) && defined(__GLIBC__)
#define CLONED __attribute__((target_clones("avx2", "default")))
#else
#define CLONED
#endif

namespace snugfit {

// A row of kInt8 is its values, and then a float scale for each kScaleCols of them. Only caches use it.
enum class Dtype : int64_t { kFloat32 = 0, kBFloat16 = 1, kFloat16 = 2, kInt8 = 3 };
constexpr int kScaleCols = 32;

constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits

constexpr int64_t ceil_div(int64_t count, int64_t step) { return (count + step - 1) / step; }
constexpr int64_t round_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }
constexpr int item_bytes(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : dtype == Dtype::kInt8 ? 1 : 2; }

template <class To, class From>
ALWAYS_INLINE To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

ALWAYS_INLINE float from_bfloat16(uint16_t value) { return bit_cast<float>(uint32_t{value} << 16); }

ALWAYS_INLINE uint16_t to_bfloat16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // ties to even
}

ALWAYS_INLINE float from_half(uint16_t half) {
  const int rest = half & 0x7fff;
  const float magnitude = rest < 0x400     ? static_cast<float>(rest) * 0x1p-24f
                          : rest >= 0x7c00 ? bit_cast<float>(rest << 13 | 0x7f800000)
                                           : bit_cast<float>((rest << 13) + (112 << 23));
  return half >> 15 ? -magnitude : magnitude;
}

// A float16 with an 8-bit float's sign, and its exponent and mantissa shifted left. It differs by a power of two.
constexpr int minifloat_mask(int shift) { return 0x8000 | 0x7f << shift; }
ALWAYS_INLINE uint16_t from_minifloat(uint8_t byte, int shift) { return (byte & 0x80) << 8 | (byte & 0x7f) << shift; }

ALWAYS_INLINE uint16_t to_half(float value) {
  const uint32_t sign = bit_cast<uint32_t>(value) >> 16 & 0x8000, rest = bit_cast<uint32_t>(value) & 0x7fffffff;
  if (rest >= 0x47800000) return sign | (value != value ? 0x7e00 : 0x7c00);
  // Below 2^-14, adding 0.5 rounds to a multiple of 2^-24 and leaves it in the low bits.
  if (rest < 0x38800000) return sign | (bit_cast<uint32_t>(bit_cast<float>(rest) + 0.5f) - 0x3f000000);
  return sign | (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
}

// To 2e-7, and exactly 0 below -87.
ALWAYS_INLINE float exponential(float x) {
  const float bounded = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
  const float shifted = __builtin_fmaf(bounded, 1.44269504f, kRounder), twos = shifted - kRounder;
  const float r = __builtin_fmaf(twos, 2.12194440e-4f, __builtin_fmaf(twos, -0.693359375f, bounded));
  float series = __builtin_fmaf(r, 1.0f / 720, 1.0f / 120);
  series = __builtin_fmaf(__builtin_fmaf(__builtin_fmaf(series, r, 1.0f / 24), r, 1.0f / 6), r, 0.5f);
  series = __builtin_fmaf(__builtin_fmaf(series, r, 1.0f), r, 1.0f);
  const float result = series * bit_cast<float>((bit_cast<uint32_t>(shifted) + 127) << 23);
  return x < -87.0f ? 0.0f : result;
}

// Magnitudes order like their bit patterns, with NaN on top, so a NaN reaches the result.
ALWAYS_INLINE float largest_magnitude(const float* x, int count) {
  int32_t top = 0;
  for (int i = 0; i < count; ++i) {
    const int32_t magnitude = bit_cast<int32_t>(x[i]) & 0x7fffffff;
    top = magnitude > top ? magnitude : top;
  }
  return bit_cast<float>(top);
}

// `first` counts values. Not for kInt8.
ALWAYS_INLINE void read_floats(Dtype dtype, const void* source, int64_t first, int64_t count, float* __restrict out) {
  const uint16_t* halves = static_cast<const uint16_t*>(source) + first;
  if (dtype == Dtype::kFloat32) std::memcpy(out, static_cast<const float*>(source) + first, count * sizeof(float));
  if (dtype == Dtype::kBFloat16)
    for (int64_t i = 0; i < count; ++i) out[i] = from_bfloat16(halves[i]);
  if (dtype == Dtype::kFloat16)
    for (int64_t i = 0; i < count; ++i) out[i] = from_half(halves[i]);
}

ALWAYS_INLINE void write_floats(Dtype dtype, void* target, int64_t first, int64_t count, const float* __restrict x) {
  uint16_t* halves = static_cast<uint16_t*>(target) + first;
  if (dtype == Dtype::kFloat32) std::memcpy(static_cast<float*>(target) + first, x, count * sizeof(float));
  if (dtype == Dtype::kBFloat16)
    for (int64_t i = 0; i < count; ++i) halves[i] = to_bfloat16(x[i]);
  if (dtype == Dtype::kFloat16)
    for (int64_t i = 0; i < count; ++i) halves[i] = to_half(x[i]);
}

inline void write_int8_row(uint8_t* row, int count, const float* x) {
  for (int start = 0; start < count; start += kScaleCols) {
    const int width = count - start < kScaleCols ? count - start : kScaleCols;
    const float scale = largest_magnitude(x + start, width) / 127.0f, divisor = scale > 1e-30f ? scale : 1e-30f;
    for (int i = start; i < start + width; ++i) row[i] = bit_cast<uint32_t>(x[i] / divisor + kRounder);
    std::memcpy(row + count + start / kScaleCols * sizeof scale, &scale, sizeof scale);
  }
}

}  // namespace snugfit
