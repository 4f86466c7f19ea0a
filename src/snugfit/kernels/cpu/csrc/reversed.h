// The operands of the backward product, as each instruction set's routines take them.
#pragma once

#include "matmul.h"

namespace snugfit {
namespace {

constexpr int kSpanRows = 128, kWords = kSpanRows / 2;  // the 32-bit words of one span's 16-bit values
constexpr int kLanes = 16;        // tokens in one tile of sums, and
constexpr int kCols = 6;          // its columns
constexpr int kGroupChunks = 3, kGroupCols = kGroupChunks * kChunkCols;  // unpacked together
constexpr int kBlockSpans = 4;    // of x, that stay in L1 while a group's columns pass
constexpr int kPassTokens = 512;

struct alignas(64) Inputs {  // one span of kLanes tokens
  int32_t words[kWords][kLanes];
  float scales[kLanes];
};

struct Column {  // one span of it
  int32_t words[kWords];
  float scale;
};

struct Workspace {
  float values[kGroupCols][kSpanRows];
  Column columns[kGroupCols / kCols][kBlockSpans][kCols];
  alignas(64) float sums[kPassTokens / kLanes][kGroupCols][kLanes];
};

}  // namespace
}  // namespace snugfit
