// Types shared by the drivers and the routines of each instruction set.
// The weight layout is described in docs/format.md.
#pragma once

#include "numbers.h"

namespace snugfit {

constexpr int kTileRows = 16;     // output rows interleaved in one vector
constexpr int kChunkCols = 32;    // input columns packed together
constexpr int kQuads = 8;         // groups of 4 columns in a chunk
constexpr int kVectorBytes = 64;  // 16 rows x 4 columns
constexpr int kPanelTiles = 2;    // tiles in one unit of work
constexpr int kPanelRows = kPanelTiles * kTileRows;
constexpr int kStripRows = 6;  // activation rows in one unit of work
constexpr int kCentre = 8;     // of 4-bit codes
constexpr int kKeyTile = 64;   // keys that attention scores at a time
constexpr int kQueryTile = 48;
constexpr int kMaxHeadSize = 512;
constexpr int kMaxTaps = 8;     // of a convolution
constexpr int kMaxGroups = 64;  // of experts, in a router

// Of each activation. The rounding error of one byte would rival that of wide weights.
constexpr int value_bytes(int bits) { return bits <= 5 ? 1 : 2; }

class Stream;

struct Vector {
  const void* values;  // null for none
  Dtype dtype;

  Vector from(int64_t first) const {
    return {values ? static_cast<const uint8_t*>(values) + first * item_bytes(dtype) : nullptr, dtype};
  }
};

// With no bits it is dense: `codes` is [rows, cols] of `dtype`, in memory.
struct Weight {
  // With a file, these four are byte offsets into it.
  const uint8_t* codes;         // [tiles, chunks, bits, 64]
  const uint16_t* scales;       // [tiles, groups, 16] float16
  const void* zeros;            // [tiles, groups, 16] uint8 or float16
  const float* channel_scales;  // [cols] or null
  int64_t rows, cols;
  int64_t chunks, groups, chunks_per_group;
  Dtype dtype;
  int bits;
  bool float_zeros;
  int file = -1;  // a descriptor
  // With a stream, the codes come from it in slabs of `slab_tiles` tiles, from `first_slab` of its schedule on.
  Stream* stream = nullptr;
  int64_t first_slab = 0, slab_tiles = 0;

  int64_t tiles() const { return ceil_div(rows, kTileRows); }
  bool dense() const { return !bits; }
  int64_t tile_bytes() const { return bits ? chunks * bits * kVectorBytes : kTileRows * cols * item_bytes(dtype); }
  int64_t scale_bytes() const { return groups * kTileRows * 2; }  // of one tile
  int64_t zero_bytes() const { return groups * kTileRows * (float_zeros ? 2 : 1); }
  int64_t expanded_bytes() const { return (chunks * kQuads * value_bytes(bits) + groups * 2) * kVectorBytes; }
};

// A span is the run of columns that shares one activation scale. It never crosses a weight group.
struct Span {
  float scale;
  float sum;           // of the integer values, to take the zero-point out after the dot product
  int16_t offsets[2];  // -kCentre times the sum of each quad's first two values, and of its last two
};

struct Activations {
  int8_t* values;  // [rows, stride]. The order of 16-bit values' bytes within a chunk is the instruction set's own.
  Span* spans;     // [rows, span_count]
  int64_t stride, span_count;
  int chunks_per_span;  // 1 or 2

  Activations from_row(int64_t row) const {
    return {values + row * stride, spans + row * span_count, stride, span_count, chunks_per_span};
  }
};

using Strip = float[kStripRows][kPanelRows];

struct Query {
  const float* values;  // [head size], scaled already
  float* out;
  const uint8_t* mask;  // for each key, or null if all from `first` to `last` are visible
  int64_t first, last;
  float sink = -INFINITY;  // the score of a key that has no value
};

// The keys and values of one head of one sequence.
struct Head {
  uint8_t *keys, *values;
  int64_t key_stride, value_stride;  // bytes from one token to the next
  int size;
  Dtype dtype;
  int64_t ring = 0;  // tokens after which it wraps round, a multiple of kKeyTile; or 0

  int64_t place(int64_t position) const { return ring ? position % ring : position; }
};

// (x - mean) / sqrt(mean square + epsilon) * (offset + weight) + bias. The mean is taken out only if it is `centred`.
struct Norm {
  Vector weight, bias;
  double epsilon, offset;
  int64_t centred;
};

// f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset). A limit of 0 is none.
struct Activation {
  // kSwish is x * sigmoid(linear * x + cubic * x^3), which covers SiLU and GELU's approximations.
  enum Function : int64_t { kIdentity, kSwish, kSigmoid, kGelu, kRelu, kSquaredRelu } function;
  double linear = 0, cubic = 0, limit = 0, up_offset = 0;
  int64_t step = 1;  // 2 if gates and ups alternate
};

struct DeltaToken {
  const float *query, *key, *value;
  float* out;
  float decay, strength;
};

// Columns of a delta rule's state that are stored together.
constexpr int delta_block(int value_size) { return value_size % 32 ? 8 : 32; }

// A result may take the place of an input.
struct FloatRoutines {
  // `count` is a multiple of 8.
  void (*normalize)(const Norm& norm, const float* x, int64_t count, float* out);
  // `up` may be null.
  void (*activate)(const Activation& activation, const float* gate, const float* up, int64_t count, float* out);
  // x = cap * tanh(x / cap)
  void (*soft_cap)(float* x, int64_t count, float cap);
  void (*softmax)(float* x, int64_t count);
  // At most kQueryTile queries. `scratch` holds kKeyTile * head.size floats. A `cap` of the scores of 0 is none.
  void (*attend)(const Head& head, float cap, const Query* queries, int count, float* scratch);
  // out[t][i] = x[t] . weight row first + i, for t < tokens and i < count.
  void (*multiply_dense)(const Weight& w, int64_t first, int count, const float* const* x, int tokens, Strip out);
  // One head's tokens in turn. Both sizes are multiples of 8.
  void (*delta_rule)(float* state, int key_size, int value_size, const DeltaToken* tokens, int count);
};

struct InstructionSet {
  const char* name;
  bool (*supported)();
  const FloatRoutines& floats;
  // Quantizes one float row, padded to whole chunks, to values of that many bytes.
  void (*quantize)(const float* row, int64_t chunks, int bytes, const Activations& out);
  // out[r][16 t + i] = activation row r . weight row 16 (tile + t) + i, for r < rows and t < tiles.
  void (*multiply)(const Weight& w, int64_t tile, int tiles, const Activations& x, int rows, Strip out);
  // Null, unless it pays to unpack a tile once for many strips, into expanded_bytes().
  void (*expand)(const Weight& w, int64_t tile, uint8_t* expanded) = nullptr;
  // As multiply, for that tile. It may read one activation row more, and prefetches from `ahead` meanwhile.
  void (*multiply_expanded)(const Weight& w, const uint8_t* expanded, const Activations& x, int rows,
                            const uint8_t* ahead, Strip out) = nullptr;
};

constexpr int kExpandFrom = 5;    // activation rows
constexpr int kAheadBytes = 256;  // that multiply_expanded prefetches in each span

extern const InstructionSet kScalar;
#if defined(__x86_64__)
extern const FloatRoutines kAvx2Floats;
extern const InstructionSet kAvx2;
extern const InstructionSet kAvx512Vnni;
#elif defined(__aarch64__)
extern const InstructionSet kNeon;
#endif

// Codes are split into a low and a high bit plane, each 1, 2, 4 or 8 bits wide.
constexpr int low_bits(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }
constexpr int plane_vector(int width, int quad) { return quad * width / 8; }
constexpr int plane_shift(int width, int quad) { return quad * width % 8; }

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
