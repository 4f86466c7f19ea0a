// Decodes the scales and zero-points of as many rows as a vector holds. Each instruction set includes this after it has
// defined TARGET, the vector type Lanes, and load_halves, load_bytes, load_signed and load_minifloats. The last puts an
// 8-bit float's sign, exponent and mantissa in those of a float16, shifted left by so many bits.

namespace snugfit {
namespace {

constexpr float kLeastScale = 0x1p-60f;  // stands in for 0, so that a min can be divided by it

// A weight is (code - zero) * scale. With a table, the code is the table's byte.
struct Grid {
  Lanes scale, zero;
};

// What a block's scales count in, and its mins.
struct Units {
  Lanes scale, min;
};

TARGET ALWAYS_INLINE Units load_units(const Weight& w, int64_t tile, int64_t block, int lane) {
  const float step = w.table ? w.table->step : 1;
  if (!w.blocks) return {Lanes{} + step, Lanes{}};
  const uint8_t* halves = w.block_scales + tile * w.block_bytes();
  if (w.zero_type == Zeros::kMins)
    return {load_halves(halves, 2 * block * kTileRows + lane), load_halves(halves, (2 * block + 1) * kTileRows + lane)};
  const float bias = w.scale_type == Scales::kE3M4 ? 0x1p12f : w.scale_type == Scales::kE4M3 ? 0x1p8f : 1;
  return {load_halves(halves, block * kTileRows + lane) * (step * bias), Lanes{}};
}

// `at` counts the groups of single rows: (tile * groups + group) * kTileRows + lane. A weight with a `Table` has no zeros.
template <bool Table = false>
TARGET ALWAYS_INLINE Grid load_grid(const Weight& w, int64_t at, const Units& units) {
  Lanes scale;
  if (w.scale_type == Scales::kE3M4) scale = load_minifloats(w.scales + at, 6);
  else if (w.scale_type == Scales::kFloat16) scale = load_halves(w.scales, at);
  else scale = w.scale_type == Scales::kInt8 ? load_signed(w.scales + at) : load_minifloats(w.scales + at, 7);
  scale *= units.scale;
  if (Table || w.zero_type == Zeros::kNone) return {scale, Lanes{} + w.centre()};
  if (w.zero_type == Zeros::kHalves) return {scale, load_halves(w.zeros, at)};
  if (w.zero_type == Zeros::kBytes) return {scale, load_bytes(w.zeros + at)};
  scale += kLeastScale;  // which any other scale absorbs
  return {scale, load_bytes(w.zeros + at) * units.min / scale};
}

// Follows the groups and blocks of a row, span by span.
struct Cursor {
  int64_t group = -1, block = -1, group_end = 0, block_end = 0;

  // Moves to the span that starts in that chunk. Returns whether a block starts there.
  template <class C>
  ALWAYS_INLINE bool enter(const Weight& w, int64_t chunk) {
    if (C::kHalved || chunk == group_end) ++group, group_end += w.chunks_per_group;
    if (__builtin_expect(group != block_end, true)) return false;
    return ++block, block_end += w.groups_per_block, true;
  }
};

}  // namespace
}  // namespace snugfit
