// Types shared by the matmul driver and the per-instruction-set routines.
// The weight layout is described in docs/format.md.
#pragma once

#include <cstdint>
#include <cstring>

#define ALWAYS_INLINE inline __attribute__((always_inline))

namespace snugfit {

constexpr int kTileRows = 16;     // output rows interleaved in one vector
constexpr int kChunkCols = 32;    // input columns packed together
constexpr int kQuads = 8;         // groups of 4 columns in a chunk
constexpr int kVectorBytes = 64;  // 16 rows x 4 columns
constexpr int kPanelTiles = 4;    // tiles in one unit of work
constexpr int kPanelRows = kPanelTiles * kTileRows;
constexpr int kStripRows = 6;     // activation rows in one unit of work; even, to keep two terms together

enum class Dtype : int { kFloat32 = 0, kBFloat16 = 1 };

struct Weight {
  const uint8_t* codes;         // [tiles, chunks, bits, 64]
  const uint16_t* scales;       // [tiles, groups, 16] float16
  const void* zeros;            // [tiles, groups, 16] uint8 or float16
  const float* channel_scales;  // [cols] or null
  int64_t rows, cols;
  int64_t chunks, groups, chunks_per_group;
  int bits;
  bool float_zeros;

  int64_t tiles() const { return (rows + kTileRows - 1) / kTileRows; }
  int64_t tile_bytes() const { return chunks * bits * kVectorBytes; }
};

// A span is the run of columns that shares one activation scale. It never crosses a weight group.
struct Span {
  float scale;
  float sum;  // of the int8 values, to take the zero-point out after the dot product
};

struct Activations {
  int8_t* values;  // [rows, stride]
  Span* spans;     // [rows, span_count]
  int64_t stride, span_count;
  int chunks_per_span;  // 1 or 2

  Activations from_row(int64_t row) const {
    return {values + row * stride, spans + row * span_count, stride, span_count, chunks_per_span};
  }
};

using Strip = float[kStripRows][kPanelRows];

struct InstructionSet {
  const char* name;
  bool (*supported)();
  // Quantizes one float row, padded to whole chunks, and leaves the rounding error in its place.
  void (*quantize)(float* row, int64_t chunks, const Activations& out);
  // out[r][16 t + i] = activation row r . weight row 16 (tile + t) + i, for r < rows and t < tiles.
  void (*multiply)(const Weight& w, int64_t tile, int tiles, const Activations& x, int rows, Strip out);
};

extern const InstructionSet kScalar;
#if defined(__x86_64__)
extern const InstructionSet kAvx2;
extern const InstructionSet kAvx512Vnni;
#endif

struct Matmul {
  const void* x;  // [tokens, cols]
  void* y;        // [tokens, rows]
  const float* bias;  // [rows] or null
  int64_t tokens;
  Dtype dtype;
  int terms;  // int8 terms per activation: 1, or 2 for about 15 bits of precision
  int threads;
};

void matmul(const InstructionSet& isa, const Weight& w, const Matmul& call);

// Codes are split into a low and a high bit plane, each 1, 2, 4 or 8 bits wide.
constexpr int low_bits(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }
constexpr int plane_vector(int width, int quad) { return quad * width / 8; }
constexpr int plane_shift(int width, int quad) { return quad * width % 8; }

template <class To, class From>
ALWAYS_INLINE To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Calls visit(Constant<bits>) so that each width gets its own compiled loop.
template <int Value>
struct Constant {
  static constexpr int value = Value;
};

template <class Visit>
ALWAYS_INLINE void with_bits(int bits, Visit visit) {
  switch (bits) {
    case 2: return visit(Constant<2>());
    case 3: return visit(Constant<3>());
    case 4: return visit(Constant<4>());
    case 5: return visit(Constant<5>());
    case 6: return visit(Constant<6>());
    case 8: return visit(Constant<8>());
  }
}

}  // namespace snugfit
