// A program is a list of operations, which kernels/cpu/program.py builds from a model's block specs. They work on a
// workspace with one row of floats for each token, and name its columns. Every field is 8 bytes, as Python packs them.
#pragma once

#include "matmul.h"

namespace snugfit {

class ExpertCache;

constexpr int64_t kNone = -1;    // as a column
constexpr int64_t kLogits = -2;  // as a column: the start of the call's row of logits

// `count` runs of `width` columns, such as heads, that start `pitch` apart.
struct Runs {
  int64_t at, width, count, pitch;
};

// Operations on one token at a time. A result at `to` has no gaps, and may take the place of an input that has none.

struct Load {  // from the call's input
  int64_t to, width;
};

struct Store {  // to the call's output
  int64_t from, width;
};

struct Embed {
  Weight table;
  int64_t to;
};

struct Normalize {  // each run by itself
  Runs from;
  int64_t to;
  Norm norm;
};

struct Scale {  // x * factor, clamped to +-limit, and then cap * tanh(x / cap). A limit or cap of 0 is none.
  Runs from;
  int64_t to;
  double factor, limit, cap;
  double growth;  // the factor grows with the position, by 1 + growth * log(1 + position / period)
  int64_t period;
};

struct Round {  // to the model's dtype
  int64_t at, width;
};

struct Add {  // to += from * factor * sigmoid(gate)
  int64_t from, to, width, gate;
  double factor;
};

struct Activate {  // activation(gate) * up, where `up` has no gaps and may be kNone
  Runs gate;
  int64_t up, to;
  Activation activation;
};

// Pair i is columns i and i + pairs of a head, or 2 i and 2 i + 1. They take angles i * step and i * step + shift.
struct Rotate {
  Runs heads;
  int64_t table, pairs, interleaved, step, shift;
};

// With `ring`, the keys and values are in each sequence's state, [2, kv heads, ring, head size], at position % ring.
struct Keys {
  int64_t layer, kv_heads, head_size, ring;
};

struct Append {
  Keys cache;
  int64_t key, value;
};

// Writes `top_k` experts and then their weights. The router's `count` logits must be followed by as many spare columns.
struct Route {
  int64_t from, count, to, top_k;
  int64_t sigmoid;              // or else softmax
  Vector correction;            // added to the scores, only to choose by
  int64_t groups, kept_groups;  // experts come from the groups whose two best scores have the largest sums
  int64_t normalized;           // the chosen weights are divided by their sum plus epsilon
  double epsilon, factor;
};

struct Combine {  // the weighted sum of what Experts wrote
  int64_t from, choice, top_k, count, to, width;
};

// Operations on all tokens together.

struct Projection {
  Weight w;
  Vector bias;
  int64_t from, to, adds;
  double scale;
};

struct Project {  // followed by its projections
  int64_t count;
};

struct Attend {
  Keys cache;
  int64_t query, heads, to;
  int64_t window;  // 0 for none
  double cap;      // of the scores
  Vector sinks;    // [heads]
};

// Writes each token's `top_k` results side by side. Choices of `count` or more are skipped.
struct Experts {
  int64_t from, choice, top_k, count, to;
  int64_t spare;  // columns for one expert's gate and up
  const Weight *first, *second;  // [count]: gate and up together, and down
  Vector first_bias, second_bias;
  Activation activation;
  ExpertCache* cache;  // or null, if the weights are used where they are
  int64_t cache_layer;
};

// Starts reading experts that a later Experts operation will probably need. `choice` is a guess at its choices.
struct Prefetch {
  int64_t choice, top_k, count;
  const Weight *first, *second;
  ExpertCache* cache;
  int64_t cache_layer;
  int64_t deferred;  // until another layer's Experts, which comes first, has read all that it needs
};

// A causal depthwise convolution, in place. The state starts with the last inputs, as [taps - 1, width] floats.
struct Convolve {
  int64_t layer, at, width, taps;
  Vector weight, bias;  // [width, taps], [width]
  Activation activation;
};

// The gated delta rule (arXiv 2412.06464). From `offset` on, the state is [heads, value size / block, key size, block]
// floats, where `block` is delta_block(value size).
struct DeltaRule {
  int64_t layer, offset;
  int64_t query, key, value, strength, step, to;
  int64_t key_heads, heads, key_size, value_size;
  Vector log_decay, step_bias;  // [heads]
};

// Moves the first columns of the tokens that need logits to the first rows.
struct Select {
  int64_t width;
};

enum Kind : int64_t {
  kLoad, kStore, kEmbed, kNormalize, kScale, kRound, kAdd, kActivate, kRotate, kAppend, kRoute, kCombine,
  kProject, kAttend, kExperts, kPrefetch, kConvolve, kDeltaRule, kSelect, kKinds,
};

struct Operation {  // followed by its fields
  Kind kind;
  int64_t nbytes;    // with those
  int64_t selected;  // it comes after Select, and so works on fewer tokens

  template <class Fields>
  const Fields& as() const { return *reinterpret_cast<const Fields*>(this + 1); }
  const Operation* next() const {
    return reinterpret_cast<const Operation*>(reinterpret_cast<const char*>(this) + nbytes);
  }
};

// [rows, kv heads, tokens, head size], with strides in bytes.
struct Cached {
  uint8_t* base;
  int64_t row_stride, head_stride, token_stride;
};

struct Layer {
  Cached keys, values;
  Dtype dtype;
};

// One sequence's tokens in a batch.
struct Segment {
  int64_t first, count;  // among the batch's tokens
  int64_t branches;      // how many of those, at the end, are tree candidates for speculative decoding
  int64_t row, offset;   // of the sequence's first token in the KV cache
  int64_t length;        // of the sequence in the KV cache, these tokens included
  uint8_t* const* state;  // by layer
};

struct Table {  // [tokens, width]
  const void *cos, *sin;
  int64_t width;
  Dtype dtype;
};

struct Batch {
  float* workspace;
  int64_t stride, rows;  // of the workspace, which may have more rows than there are tokens
  int64_t tokens;
  Dtype dtype;  // the model's

  const void* input;
  void* output;
  const int64_t* ids;
  const int64_t* wanted;  // the tokens that need logits, in order
  int64_t outputs;        // their count
  float* logits;
  int64_t vocabulary;

  const Table* tables;
  const Layer* layers;
  const Segment* segments;
  int64_t segment_count;
  const int64_t* positions;  // A branch has the position of the token that it would replace.
  const uint8_t* mask;       // [rows, tokens, length], or null if each token sees up to its position
  int64_t mask_row_stride, mask_token_stride;

  float* at(int64_t token, int64_t col) const {
    return col == kLogits ? logits + token * vocabulary : workspace + token * stride + col;
  }
  Rows columns(int64_t col) const { return {at(0, col), col == kLogits ? vocabulary : stride}; }
};

// What every operation works with.
struct Context {
  Team& team;
  const InstructionSet& isa;
  const Batch& batch;
  int64_t tokens;
};

// Each returns 0, or what went wrong.
int run_program(Team& team, const InstructionSet& isa, const Batch& batch, const Operation* first,
                const Operation* stop);
int attend(const Context& c, const Attend& op);
int run_experts(const Context& c, const Experts& op);
int prefetch_experts(const Context& c, const Prefetch& op);
int convolve(const Context& c, const Convolve& op);
int apply_delta_rule(const Context& c, const DeltaRule& op);

void append(const Batch& batch, const Append& op, int64_t token);
void route(const Context& c, const Route& op, int64_t token);

// Whether the operation's size is that of its kind.
bool well_formed(const Operation& op);

}  // namespace snugfit
