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
constexpr int kNarrowLevel = 32;
constexpr int kRotatedCols = 64;
constexpr int kKeyTile = 64;   // keys that attention scores at a time
constexpr int kQueryTile = 48;
constexpr int kMaxHeadSize = 512;
constexpr int kMaxTaps = 8;     // of a convolution
constexpr int kMaxGroups = 64;  // of experts, in a router

class Stream;

struct Vector {
  const void* values;  // null for none
  Dtype dtype;

  Vector from(int64_t first) const {
    return {values ? static_cast<const uint8_t*>(values) + first * item_bytes(dtype) : nullptr, dtype};
  }
};

enum class Scales : int { kFloat16, kInt8, kE3M4, kE4M3 };
enum class Zeros : int { kBytes, kHalves, kMins, kNone };

// What each code stands for. Products use (bytes[code] - centre()) * step, which is exact for whole numbers.
struct LevelTable {
  uint8_t bytes[16];  // repeated, if there are fewer levels
  float levels[16];
  float step;
  bool narrow;  // whole numbers within kNarrowLevel

  LevelTable(const float* given, int count) : step(1), narrow(true) {
    float largest = 0;
    bool whole = true;
    for (int i = 0; i < 16; ++i) {
      levels[i] = given[i % count], whole &= levels[i] == std::rint(levels[i]);
      largest = std::fmax(largest, std::fabs(levels[i]));
    }
    narrow = whole && largest <= kNarrowLevel, step = whole && largest <= 127 ? 1 : largest / 127;
    for (int i = 0; i < 16; ++i) bytes[i] = std::lrint(levels[i] / step) + centre();
  }

  int centre() const { return narrow ? kNarrowLevel : 128; }
};

// With no bits it is dense: `codes` is [rows, cols] of `dtype`, in memory.
struct Weight {
  // With a file, these five are byte offsets into it.
  const uint8_t* codes;         // [tiles, chunks, bits, 64]
  const uint8_t* scales;        // [tiles, groups, 16]
  const uint8_t* zeros;         // [tiles, groups, 16], unless there are none
  const uint8_t* block_scales;  // [tiles, blocks, 1 or with mins 2, 16] float16, if scales are one byte
  const float* channel_scales;  // [cols] or null. If `permuted`, int32: the input that each column takes.
  const LevelTable* table;      // null if the levels are evenly spaced
  int64_t rows, cols;
  int64_t chunks, groups, chunks_per_group, blocks, groups_per_block;
  Dtype dtype;
  int bits;
  Scales scale_type;
  Zeros zero_type;
  bool halved;  // a group is half a chunk, and `chunks_per_group` is 1
  bool rotated, permuted;
  int file = -1;  // a descriptor
  // With a stream, the codes come from it in slabs of `slab_tiles` tiles, from `first_slab` of its schedule on.
  Stream* stream = nullptr;
  int64_t first_slab = 0, slab_tiles = 0;

  // Follows from the columns and the scale type.
  void divide(int64_t group_cols, int64_t block_cols) {
    chunks = ceil_div(cols, kChunkCols), groups = ceil_div(chunks * kChunkCols, group_cols);
    chunks_per_group = ceil_div(group_cols, kChunkCols), halved = group_cols < kChunkCols;
    groups_per_block = scale_type == Scales::kFloat16 ? groups : block_cols / group_cols;
    blocks = scale_type == Scales::kFloat16 ? 0 : ceil_div(groups, groups_per_block);
  }

  // Of a column, in memory. Unpacking leaves permuted columns as they are stored.
  float channel_scale(int64_t col) const { return channel_scales && !permuted ? channel_scales[col] : 1; }
  int64_t tiles() const { return ceil_div(rows, kTileRows); }
  bool dense() const { return !bits; }
  bool narrow_table() const { return table && table->narrow; }
  // Of each activation. The rounding error of one byte would rival that of wide weights.
  int value_bytes() const { return bits > 5 || (table && !table->narrow) ? 2 : 1; }
  float centre() const { return table ? table->centre() : 1 << (bits - 1); }  // the zero-point, if it has no zeros

  // Of one tile.
  int64_t tile_bytes() const { return bits ? chunks * bits * kVectorBytes : kTileRows * cols * item_bytes(dtype); }
  int64_t scale_bytes() const { return groups * kTileRows * (scale_type == Scales::kFloat16 ? 2 : 1); }
  int64_t zero_bytes() const {
    return zero_type == Zeros::kNone ? 0 : groups * kTileRows * (zero_type == Zeros::kHalves ? 2 : 1);
  }
  int64_t block_bytes() const { return blocks * kTileRows * (zero_type == Zeros::kMins ? 4 : 2); }
  int64_t expanded_bytes() const { return (chunks * kQuads * value_bytes() + groups * 2) * kVectorBytes; }

  // Calls visit(part, bytes of one tile) for each part that it has, other than the codes and the channel scales.
  template <class Visit>
  void each_grid(Visit visit) {
    visit(scales, scale_bytes());
    if (zero_bytes()) visit(zeros, zero_bytes());
    if (block_bytes()) visit(block_scales, block_bytes());
  }
};

// A span is the run of columns that shares one activation scale. It never crosses a weight group.
struct Span {
  float scale;
  float sum;           // of the integer values, to take the zero-point out after the dot product
  int16_t offsets[2];  // minus the centre times the sum of each quad's first two values, and of its last two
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
  // Quantizes one float row, padded to whole chunks, for products with that weight.
  void (*quantize)(const float* row, const Weight& w, const Activations& out);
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

// What an inner loop needs to know of a weight.
template <int Bits, bool Table = false, int Bytes = (Bits <= 5 ? 1 : 2), bool Halved = false>
struct Codec {
  static constexpr int kBits = Bits, kBytes = Bytes;  // of a code, and of an activation
  static constexpr bool kTable = Table, kHalved = Halved;
};

// Calls visit(Codec), so that each kind of weight that spec/scheme.py allows gets its own compiled loop.
template <class Visit>
ALWAYS_INLINE void with_codec(const Weight& w, Visit visit) {
  if (w.halved) {
    if (w.table) return visit(Codec<4, true, 1, true>());
    if (w.bits == 6) return visit(Codec<6, false, 2, true>());
    return w.bits == 2 ? visit(Codec<2, false, 1, true>()) : visit(Codec<3, false, 1, true>());
  }
  if (w.table && !w.table->narrow) return visit(Codec<4, true, 2>());
  switch (w.bits) {
    case 2: return w.table ? visit(Codec<2, true>()) : visit(Codec<2>());
    case 3: return w.table ? visit(Codec<3, true>()) : visit(Codec<3>());
    case 4: return w.table ? visit(Codec<4, true>()) : visit(Codec<4>());
    case 5: return visit(Codec<5>());
    case 6: return visit(Codec<6>());
    case 8: return visit(Codec<8>());
  }
}

}  // namespace snugfit
