// The clipping search and error feedback of one stage. A vector holds one column of 8 rows, so no sum crosses lanes,
// and every processor gets the same result.
#pragma GCC diagnostic ignored "-Wpsabi"  // vectors pass only between inlined functions
#include <algorithm>
#include <vector>

#include "quantizing.h"

namespace snugfit {
namespace {

constexpr int kLanes = 8;
constexpr int kWays = 4;  // vectors of rows that are rounded side by side, since each column waits for the last
typedef float Floats __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef int32_t Bits __attribute__((vector_size(4 * kLanes)));

enum class Kind { kZeros, kMins, kEven, kTable };

ALWAYS_INLINE Floats all(float value) { return Floats{} + value; }
ALWAYS_INLINE Floats lesser(const Floats& a, const Floats& b) { return a < b ? a : b; }
ALWAYS_INLINE Floats greater(const Floats& a, const Floats& b) { return a > b ? a : b; }
ALWAYS_INLINE Floats rounded(const Floats& x) { return x + kRounder - kRounder; }
ALWAYS_INLINE Floats clamped(const Floats& x, float low, float high) { return lesser(greater(x, all(low)), all(high)); }

// To a float of so many bits of mantissa, and a multiple of `smallest`.
ALWAYS_INLINE Floats narrowed(const Floats& x, int mantissa, float smallest) {
  const Floats step = greater((Floats)((Bits)x & 0x7f800000) * (1.0f / (1 << mantissa)), all(smallest));
  return rounded(x / step) * step;
}

// As `storable` in quant/scales.py.
ALWAYS_INLINE Floats storable(const Rounding& r, const Floats& exact) {
  const Floats scales = narrowed(clamped(exact, r.least_scale, r.most_scale), r.mantissa, r.smallest_step);
  return scales * scales > 65504.0f * 65504.0f ? all(INFINITY) : scales;
}

struct Range {
  Floats scale, zero;
};

// One group of 8 rows, with a range.
template <Kind K>
struct Rounder {
  Floats step, inverse, least, middle;

  Rounder() = default;
  ALWAYS_INLINE Rounder(const Rounding& r, const Range& range, const Range& unit)
      : step(range.scale * unit.scale),
        inverse(step != 0.0f ? 1.0f / step : Floats{}),
        least(range.zero * unit.zero),
        middle(K == Kind::kZeros ? range.zero : all(K == Kind::kEven ? (r.max_code + 1) / 2 : 0)) {}

  // The nearest code, or for a table the place of the nearest level in `Rounding::levels`.
  ALWAYS_INLINE Floats place(const Rounding& r, const Floats& x) const {
    if (K == Kind::kTable) return clamped(x * (inverse + inverse) + float(kLevelPlaces / 2), 0, kLevelPlaces - 1);
    return rounded(clamped(K == Kind::kMins ? (x + least) * inverse : x * inverse + middle, 0, r.max_code));
  }

  ALWAYS_INLINE Floats steps(const Rounding& r, const Floats& place) const {
    if (K != Kind::kTable) return place - middle;
    const Bits at = __builtin_convertvector(place, Bits);
    const float* t = r.levels;
    return Floats{t[at[0]], t[at[1]], t[at[2]], t[at[3]], t[at[4]], t[at[5]], t[at[6]], t[at[7]]};
  }
};

// As `cover` in quant/rtn.py.
ALWAYS_INLINE Range cover(const Rounding& r, const Floats& low, const Floats& high) {
  const float top = r.max_code, middle = (r.max_code + 1) / 2;
  if (r.symmetry == Symmetry::kNone) {
    const Floats scale = storable(r, (high - low) / top);
    return {scale, rounded(clamped(-low / scale, 0, top))};
  }
  const Floats zero = high > -low ? all(middle - (r.symmetry == Symmetry::kSigned)) : all(middle);
  return {storable(r, greater(-low / zero, high / (top - zero))), zero};
}

template <Kind K>
ALWAYS_INLINE Range candidate(const Rounding& r, const Floats& low, const Floats& high, const Range& unit, float shrink,
                              int variant) {
  if (K == Kind::kZeros) return cover(r, low * shrink, high * shrink);
  const Floats largest = high > -low ? high : low;
  if (K != Kind::kMins) return {storable(r, largest * shrink / r.ends[variant] / unit.scale), Floats{}};
  const Floats bottom = low * r.shrinks[variant];
  return {storable(r, (high * shrink - bottom) / float(r.max_code) / unit.scale), storable(r, -bottom / unit.zero)};
}

// As `search_ranges` in quant/ranges.py. The group's columns are kWays vectors apart.
template <Kind K>
ALWAYS_INLINE Range search(const Rounding& r, const Floats* group, const float* importance, int width,
                           const Range& unit) {
  Floats low{}, high{}, mass{};
  float count = 0;
  for (int c = 0; c < width; ++c) {
    const Floats x = group[c * kWays];
    low = lesser(low, x), high = greater(high, x), mass += x * importance[c], count += importance[c];
  }
  count = std::max(count, 1e-30f);
  Range best{};
  Floats least_error = all(INFINITY);
  const int variants = K == Kind::kZeros ? 1 : K == Kind::kMins ? std::min(r.tries, 3) : 2;
  for (int t = 0; t < r.tries * variants; ++t) {
    Range tried = candidate<K>(r, low, high, unit, r.shrinks[t / variants], t % variants);
    const Rounder<K> rounder(r, tried, unit);
    Floats overlap{}, norm{}, first{}, offset{};
    for (int c = 0; c < width; ++c) {
      const Floats steps = rounder.steps(r, rounder.place(r, group[c * kWays])), weighted = steps * importance[c];
      overlap += weighted * group[c * kWays], norm += weighted * steps;
      if (K == Kind::kMins) first += weighted;
    }
    if (K == Kind::kMins) {
      const Floats spread = norm - first * first / count;
      const Floats slope = spread > 1e-6f * norm ? (overlap - first * mass / count) / spread : rounder.step;
      tried.zero = storable(r, (storable(r, slope / unit.scale) * unit.scale * first - mass) / count / unit.zero);
      const Floats least = tried.zero * unit.zero;
      overlap += least * first, offset = least * (least * count + 2.0f * mass);
    }
    tried.scale = norm > 0.0f ? storable(r, overlap / greater(norm, all(1e-30f)) / unit.scale) : tried.scale;
    const Floats step = tried.scale * unit.scale, error = step * (step * norm - 2.0f * overlap) + offset;
    const auto better = (error < least_error) | (Bits{} - (t == 0));
    best = {better ? tried.scale : best.scale, better ? tried.zero : best.zero};
    least_error = better ? error : least_error;
  }
  return {best.scale + mass * 0.0f, best.zero};  // NaN for a group that is not finite
}

// kWays * kLanes rows. Past the last row of the matrix they repeat it, and are not written.
template <Kind K>
class Band {
 public:
  ALWAYS_INLINE Band(const Rounding& r, int64_t first, Floats* scratch)
      : r_(r), first_(first), count_(std::min<int64_t>(kRows, r.rows - first)), errors_(scratch),
        own_(scratch + r.size * kWays) {
    for (int i = 0; i < kRows; ++i) {
      const float* weights = r.weights + row(i) * r.cols;
      for (int c = 0; c < r.size; ++c) lanes(own_, c)[i] = weights[r.columns[c]];
    }
    for (int c = 0; c < r.size; ++c) {
      const float* shifts = r.shifts + c * r.rows + first;
      for (int i = 0; i < kRows; ++i) lanes(errors_, c)[i] = lanes(own_, c)[i] + (i < count_ ? shifts[i] : 0);
    }
  }

  ALWAYS_INLINE double round() {
    for (int start = 0, stop = 0; start < r_.size; start = stop) {
      const int64_t group = r_.columns[start] / r_.group_cols;
      while (stop < r_.size && r_.columns[stop] / r_.group_cols == group) ++stop;
      Rounder<K> rounders[kWays];
      for (int way = 0; way < kWays; ++way) rounders[way] = choose(group, way, start, stop);
      for (int c = start; c < stop; ++c) round_column(rounders, c);
    }
    double cost = 0;
    for (int i = 0; i < count_; ++i) cost += costs_[i / kLanes][i % kLanes];
    return cost;
  }

 private:
  static constexpr int kRows = kWays * kLanes;

  ALWAYS_INLINE int64_t row(int i) const { return first_ + std::min(i, count_ - 1); }
  static ALWAYS_INLINE float* lanes(Floats* lines, int c) { return reinterpret_cast<float*>(lines + c * kWays); }

  ALWAYS_INLINE Rounder<K> choose(int64_t group, int way, int start, int stop) const {
    constexpr int kKinds = K == Kind::kMins ? 2 : 1;
    Range range, unit{all(1), all(1)};
    for (int i = 0; i < kLanes; ++i) {
      const int64_t own = row(way * kLanes + i);
      range.scale[i] = r_.scales[own * r_.groups + group], range.zero[i] = r_.zeros[own * r_.groups + group];
      if (!r_.block_scales) continue;
      const float* block = r_.block_scales + (own * r_.blocks + group / r_.block_groups) * kKinds;
      unit.scale[i] = block[0], unit.zero[i] = block[kKinds - 1];
    }
    if (r_.searches) range = search<K>(r_, errors_ + start * kWays + way, r_.costs + start, stop - start, unit);
    for (int i = 0; i < std::min(kLanes, count_ - way * kLanes); ++i) {
      const int64_t at = row(way * kLanes + i) * r_.groups + group;
      r_.scales[at] = range.scale[i], r_.zeros[at] = range.zero[i];
    }
    return Rounder<K>(r_, range, unit);
  }

  ALWAYS_INLINE void round_column(const Rounder<K>* rounders, int c) {
    Floats wanted[kWays], left[kWays];
    Bits places[kWays];
    UNROLL for (int way = 0; way < kWays; ++way) wanted[way] = errors_[c * kWays + way];
    for (int earlier = 0; earlier < c; ++earlier)
      UNROLL for (int way = 0; way < kWays; ++way)
        wanted[way] += errors_[earlier * kWays + way] * r_.carry[c * r_.size + earlier];
    UNROLL for (int way = 0; way < kWays; ++way) {
      const Rounder<K>& rounder = rounders[way];
      const Floats place = rounder.place(r_, wanted[way]), scaled = rounder.steps(r_, place) * rounder.step;
      const Floats value = K == Kind::kMins ? scaled - rounder.least : scaled, missed = wanted[way] - value;
      errors_[c * kWays + way] -= value, costs_[way] += missed * missed * r_.costs[c];
      left[way] = own_[c * kWays + way] - value, places[way] = __builtin_convertvector(place, Bits);
    }
    std::memcpy(r_.shifts + c * r_.rows + first_, left, count_ * sizeof(float));
    uint8_t* codes = r_.codes + first_ * r_.cols + r_.columns[c];
    for (int i = 0; i < count_; ++i) {
      const int place = places[i / kLanes][i % kLanes];
      codes[i * r_.cols] = K == Kind::kTable ? r_.level_codes[place] : place;
    }
  }

  const Rounding r_;
  const int64_t first_;
  const int count_;
  Floats* const errors_;  // [size, kWays]: a column's targets, and once it is rounded what they missed by
  Floats* const own_;     // likewise, the weights
  Floats costs_[kWays] = {};
};

template <Kind K>
ALWAYS_INLINE double round_bands(const Rounding& r, Floats* scratch) {
  double cost = 0;
  for (int64_t first = 0; first < r.rows; first += kWays * kLanes) cost += Band<K>(r, first, scratch).round();
  return cost;
}

ALWAYS_INLINE double round_rows(const Rounding& r, Floats* scratch) {
  if (r.levels) return round_bands<Kind::kTable>(r, scratch);
  if (r.ends[0]) return round_bands<Kind::kEven>(r, scratch);
  return r.mins ? round_bands<Kind::kMins>(r, scratch) : round_bands<Kind::kZeros>(r, scratch);
}

#if defined(__x86_64__)
__attribute__((target("avx2"))) double round_rows_avx2(const Rounding& r, Floats* scratch) {
  return round_rows(r, scratch);
}
#endif

}  // namespace

double round_stage(const Rounding& r) {
  std::vector<float> floats(2 * kWays * kLanes * r.size);
  Floats* scratch = reinterpret_cast<Floats*>(floats.data());
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return round_rows_avx2(r, scratch);
#endif
  return round_rows(r, scratch);
}

}  // namespace snugfit
