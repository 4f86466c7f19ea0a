// NEON with the dot-product extension. A vector holds 4 columns of 4 weight rows: a quarter of a tile.
#if defined(__aarch64__)
#include <arm_neon.h>
#include <sys/auxv.h>

#include "activations.h"

#if defined(__clang__)
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif

namespace snugfit {
namespace {

constexpr int kPartRows = 4, kParts = kTileRows / kPartRows;
constexpr int kPrefetchBytes = 2048;

// One bit plane's field of one quad, moved to start at bit `at` of each byte.
TARGET ALWAYS_INLINE uint8x16_t field(const uint8_t* vector, int shift, int width, int at) {
  const uint8x16_t bytes = vld1q_u8(vector);
  const uint8x16_t moved = shift >= at ? bytes >> (shift - at) : bytes << (at - shift);
  return at == 0 && shift + width == 8 ? moved : vandq_u8(moved, vdupq_n_u8(((1 << width) - 1) << at));
}

// SDOT takes signed bytes, so codes or a table's bytes that need all 8 bits come less 128.
template <class C>
constexpr bool kShifted = C::kBits == 8 || (C::kTable && C::kBytes == 2);

// The codes of one quad, or their bytes of the table, one per byte.
template <class C>
TARGET ALWAYS_INLINE int8x16_t unpack(const uint8_t* chunk, int quad, uint8x16_t table) {
  constexpr int kLow = low_bits(C::kBits), kHigh = C::kBits - kLow;
  uint8x16_t codes = field(chunk + plane_vector(kLow, quad) * kVectorBytes, plane_shift(kLow, quad), kLow, 0);
  if constexpr (kHigh > 0) {
    const uint8_t* high = chunk + (kLow + plane_vector(kHigh, quad)) * kVectorBytes;
    codes = vorrq_u8(codes, field(high, plane_shift(kHigh, quad), kHigh, kLow));
  }
  if constexpr (C::kTable) codes = vqtbl1q_u8(table, codes);
  return vreinterpretq_s8_u8(kShifted<C> ? veorq_u8(codes, vdupq_n_u8(128)) : codes);
}

using Lanes = float32x4_t;

TARGET ALWAYS_INLINE uint8x8_t load_four(const uint8_t* at) {
  uint32_t four;
  std::memcpy(&four, at, sizeof four);
  return vcreate_u8(four);
}
TARGET ALWAYS_INLINE int16x4_t load_four_signed(const uint8_t* at) {
  return vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load_four(at))));
}
TARGET ALWAYS_INLINE float32x4_t load_halves(const uint8_t* base, int64_t at) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(base + 2 * at)));
}
TARGET ALWAYS_INLINE float32x4_t load_bytes(const uint8_t* at) {
  return vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(load_four(at)))));
}
TARGET ALWAYS_INLINE float32x4_t load_signed(const uint8_t* at) {
  return vcvtq_f32_s32(vmovl_s16(load_four_signed(at)));
}
TARGET ALWAYS_INLINE float32x4_t load_minifloats(const uint8_t* at, int shift) {
  const uint16x4_t moved = vreinterpret_u16_s16(load_four_signed(at)) << shift;
  return vcvt_f32_f16(vreinterpret_f16_u16(vand_u16(moved, vdup_n_u16(minifloat_mask(shift)))));
}

}  // namespace
}  // namespace snugfit

#include "grids.h"

namespace snugfit {
namespace {

// Those quads of a chunk.
template <class C, int First, int Stop, int Parts, int Rows>
TARGET ALWAYS_INLINE void add_chunk(const uint8_t* codes, uint8x16_t table, const int8_t* x, int64_t stride,
                                    int32x4_t (&sums)[Rows][Parts]) {
  UNROLL for (int line = 0; line < C::kBits && !First; ++line)
    __builtin_prefetch(codes + line * kVectorBytes + kPrefetchBytes);
  UNROLL for (int first = First; first < Stop; first += 4) {
    int8x16_t values[Rows];  // four quads of each row
    UNROLL for (int r = 0; r < Rows; ++r) values[r] = vld1q_s8(x + r * stride + first * 4);
    UNROLL for (int p = 0; p < Parts; ++p) {
      int8x16_t weights[4];
      UNROLL for (int q = 0; q < 4; ++q) weights[q] = unpack<C>(codes + p * kVectorBytes / kParts, first + q, table);
      UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r][p] = vdotq_laneq_s32(sums[r][p], weights[0], values[r], 0);
        sums[r][p] = vdotq_laneq_s32(sums[r][p], weights[1], values[r], 1);
        sums[r][p] = vdotq_laneq_s32(sums[r][p], weights[2], values[r], 2);
        sums[r][p] = vdotq_laneq_s32(sums[r][p], weights[3], values[r], 3);
      }
    }
  }
}

template <class C, int Parts, int Rows>
TARGET void block(const Weight& w, int64_t tile, int part, const Activations& x, float* out) {
  const uint8_t* codes = w.codes + tile * w.tile_bytes() + part * kVectorBytes / kParts;
  const uint8x16_t table = C::kTable ? vld1q_u8(w.table->bytes) : vdupq_n_u8(0);
  float32x4_t totals[Rows][Parts] = {};
  Units units[Parts] = {};
  Cursor cursor;
  for (int64_t span = 0; span < x.span_count; ++span) {
    const int64_t chunk = C::kHalved ? span / 2 : span * x.chunks_per_span;
    if (cursor.enter<C>(w, chunk))
      UNROLL for (int p = 0; p < Parts; ++p) units[p] = load_units(w, tile, cursor.block, (part + p) * kPartRows);
    int32x4_t sums[Rows][Parts] = {};
    const int64_t stop = chunk + x.chunks_per_span < w.chunks ? chunk + x.chunks_per_span : w.chunks;
    UNROLL for (int byte = 0; byte < C::kBytes; ++byte) {  // the values' high bytes first
      if (byte)
        UNROLL for (int r = 0; r < Rows; ++r) {
          const int32_t centre = kShifted<C> ? 128 * static_cast<int32_t>(x.spans[r * x.span_count + span].sum) : 0;
          UNROLL for (int p = 0; p < Parts; ++p)
            sums[r][p] = vaddq_s32(vshlq_n_s32(sums[r][p], 8), vdupq_n_s32(centre));
        }
      int64_t at = chunk;
      do {
        const uint8_t* own = codes + at * C::kBits * kVectorBytes;
        const int8_t* values = x.values + (at * C::kBytes + byte) * kChunkCols;
        if (!C::kHalved) add_chunk<C, 0, kQuads>(own, table, values, x.stride, sums);
        else if (span % 2) add_chunk<C, 4, kQuads>(own, table, values, x.stride, sums);
        else add_chunk<C, 0, 4>(own, table, values, x.stride, sums);
      } while (++at < stop);
    }
    UNROLL for (int p = 0; p < Parts; ++p) {
      const int64_t at = (tile * w.groups + cursor.group) * kTileRows + (part + p) * kPartRows;
      const Grid grid = load_grid<C::kTable>(w, at, units[p]);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Span& s = x.spans[r * x.span_count + span];
        const float32x4_t centred = vfmsq_f32(vcvtq_f32_s32(sums[r][p]), grid.zero, vdupq_n_f32(s.sum));
        totals[r][p] = vfmaq_f32(totals[r][p], centred, vmulq_n_f32(grid.scale, s.scale));
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int p = 0; p < Parts; ++p) vst1q_f32(out + r * kPanelRows + (part + p) * kPartRows, totals[r][p]);
}

template <class C, int Rows = kStripRows>
void panel(const Weight& w, int64_t tile, int tiles, const Activations& x, int rows, float* out) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return panel<C, Rows - 1>(w, tile, tiles, x, rows, out);
  }
  constexpr int kAtOnce = Rows <= 3 ? 4 : 2;  // as many as the 32 registers hold
  for (int t = 0; t < tiles; ++t)
    for (int part = 0; part < kParts; part += kAtOnce)
      block<C, kAtOnce, Rows>(w, tile + t, part, x, out + t * kTileRows);
}

void multiply(const Weight& w, int64_t tile, int tiles, const Activations& x, int rows, Strip out) {
  with_codec(w, [&](auto codec) { panel<decltype(codec)>(w, tile, tiles, x, rows, out[0]); });
}

void quantize(const float* row, const Weight& w, const Activations& out) {
  quantize_row(row, w, out);
}

bool supported() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }

// The float routines need nothing beyond the base architecture.
#undef TARGET
#define TARGET

struct Floats {
  float32x4_t low, high;
};

ALWAYS_INLINE Floats splat(float x) { return {vdupq_n_f32(x), vdupq_n_f32(x)}; }
ALWAYS_INLINE Floats load(const float* at) { return {vld1q_f32(at), vld1q_f32(at + 4)}; }
ALWAYS_INLINE Floats load_half(const uint16_t* at) {
  const float16x8_t x = vreinterpretq_f16_u16(vld1q_u16(at));
  return {vcvt_f32_f16(vget_low_f16(x)), vcvt_high_f32_f16(x)};
}
ALWAYS_INLINE Floats load_bfloat16(const uint16_t* at) {
  const uint16x8_t x = vld1q_u16(at);
  return {vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(x), 16)), vreinterpretq_f32_u32(vshll_high_n_u16(x, 16))};
}
ALWAYS_INLINE Floats load_int8(const uint8_t* at) {
  const int16x8_t x = vmovl_s8(vreinterpret_s8_u8(vld1_u8(at)));
  return {vcvtq_f32_s32(vmovl_s16(vget_low_s16(x))), vcvtq_f32_s32(vmovl_high_s16(x))};
}
ALWAYS_INLINE void store(float* at, Floats x) { vst1q_f32(at, x.low), vst1q_f32(at + 4, x.high); }
ALWAYS_INLINE Floats add(Floats a, Floats b) { return {vaddq_f32(a.low, b.low), vaddq_f32(a.high, b.high)}; }
ALWAYS_INLINE Floats mul(Floats a, Floats b) { return {vmulq_f32(a.low, b.low), vmulq_f32(a.high, b.high)}; }
ALWAYS_INLINE Floats fused(Floats a, Floats b, Floats c) {
  return {vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high)};
}
ALWAYS_INLINE Floats larger(Floats a, Floats b) { return {vmaxq_f32(a.low, b.low), vmaxq_f32(a.high, b.high)}; }
ALWAYS_INLINE float largest(Floats x) { return vmaxvq_f32(vmaxq_f32(x.low, x.high)); }

ALWAYS_INLINE float32x4_t four_sums(const Floats* x) {
  float32x4_t pairs[4];
  UNROLL for (int i = 0; i < 4; ++i) pairs[i] = vpaddq_f32(x[i].low, x[i].high);
  return vpaddq_f32(vpaddq_f32(pairs[0], pairs[1]), vpaddq_f32(pairs[2], pairs[3]));
}

ALWAYS_INLINE Floats sums(const Floats (&x)[8]) { return {four_sums(x), four_sums(x + 4)}; }

}  // namespace
}  // namespace snugfit

#include "flash_attention.h"

namespace snugfit {

const InstructionSet kNeon = {"neon-dotprod", supported, kFloats, quantize, multiply};

}  // namespace snugfit
#endif
