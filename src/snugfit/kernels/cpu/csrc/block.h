// One decoder block of the Llama shape: norm, projections, rotary, attention, norm and gated MLP.
#pragma once

#include "matmul.h"

namespace snugfit {

// The caller can stop after any step, and do a projection or the cache's update itself.
enum Step { kEnter, kProjectIn, kRotate, kAttend, kProjectOut, kRenormalize, kWiden, kGate, kNarrow, kLeave, kSteps };
enum Projection { kQuery, kKey, kValue, kOutput, kGating, kUp, kDown, kProjections };
enum Norm { kInputNorm, kMiddleNorm, kQueryNorm, kKeyNorm, kNorms };

struct Block {
  struct {
    Weight w;  // with no rows if it is left to the caller
    Vector bias;
    int64_t from, to;  // where its input and its output start in a token's row of the workspace
  } projections[kProjections];
  struct {
    Vector weight;
    float epsilon;
  } norms[kNorms];
  int64_t hidden, inner;
  int64_t stride;  // floats in a token's row of the workspace, which starts with the residual
  int heads, kv_heads, head_size;
  float scaling;
};

// [rows, kv heads, tokens, head size], with strides in bytes.
struct Cached {
  uint8_t* base;
  int64_t row_stride, head_stride, token_stride;
};

// One sequence's tokens in a batch.
struct Segment {
  int64_t first, count;  // among the batch's tokens
  int64_t branches;      // how many of those, at the end, are tree candidates for speculative decoding
  int64_t offset;        // of the sequence's first token in the KV cache
  int64_t length;        // of the sequence in the KV cache, these tokens included
};

struct Tokens {
  const void* hidden;  // [rows, tokens, hidden]
  void* out;
  float* workspace;
  const void *cos, *sin;  // [1 or rows, tokens, head size]
  int64_t rotary_stride;  // tokens from one row's angles to the next's
  int64_t rows, tokens;
  Dtype dtype;  // of all those but the workspace
  int threads;

  // [rows, tokens, length], or null for a causal one. As in torch, that starts from the first key if the caller
  // updates the cache and there are several tokens.
  const uint8_t* mask;
  int64_t mask_row_stride, mask_token_stride;
  // With one row, no mask and `append`, the row may hold several sequences. Null makes each row one sequence.
  const Segment* segments;
  int64_t segment_count;
  const int64_t* positions;  // [tokens], with segments. A branch has the position of the token that it would replace.

  Cached keys, values;
  int64_t length;  // of each row's KV cache, these tokens included
  Dtype cache_dtype;
  bool append;  // kRotate writes these tokens at the cache's end
};

// Steps `first` to `stop`. Returns 0, or what went wrong as matmul does.
int run_block(const InstructionSet& isa, const Block& block, const Tokens& call, int first, int stop);

// A block, and its part of the KV cache.
struct Layer {
  Block block;
  Cached keys, values;
};

// Whole blocks in turn. Each reads all of its input before it writes, so all but the first work in place.
int run_stack(const InstructionSet& isa, const Layer* layers, int64_t count, Tokens call);

}  // namespace snugfit
