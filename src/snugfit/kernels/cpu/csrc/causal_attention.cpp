// Shares causal attention's heads among threads. Each sum has one order, however many threads there are.
#include "causal_attention.h"

#include <algorithm>
#include <atomic>
#include <cerrno>

#include "scratch.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__x86_64__) || defined(__aarch64__)
namespace snugfit {
namespace {

constexpr int kTile = 64;  // tokens
constexpr int kRows = 4;   // of a product's accumulators

struct Place {
  int64_t row, head;
};

struct Strided {
  const float* values;
  int64_t row_stride, col_stride;
};

struct alignas(64) Workspace {
  using Tile = float[kTile * kLargestHead];
  Tile queries, keys, values, gradients;         // [kTile, size]
  Tile query_columns, gradient_columns, result;  // [size, kTile]
  float scores[kTile][kTile], for_scores[kTile][kTile];
};

struct Routines {
  void (*forward)(const CausalAttention&, Place, int64_t, Workspace&);
  void (*backward)(const CausalAttention&, Place, int64_t, float*, float*, Workspace&);
  void (*gather)(const CausalAttention&, Place, float*, int64_t, const Heads&);
};

#if defined(__x86_64__)
namespace avx512 {
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,f16c,fma")))
using Floats = __m512;
constexpr int kVectors = 4;
TARGET ALWAYS_INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
TARGET ALWAYS_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
#include "causal_attention_tiles.h"
#undef TARGET
}  // namespace avx512

namespace avx2 {
#define TARGET __attribute__((target("avx2,f16c,fma")))
using Floats = __m256;
constexpr int kVectors = 2;
TARGET ALWAYS_INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
TARGET ALWAYS_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
#include "causal_attention_tiles.h"
}  // namespace avx2

const Routines& routines_for(const CausalAttention& call) { return call.wide ? avx512::kRoutines : avx2::kRoutines; }
#else
#define TARGET
using Floats = float32x4_t;
constexpr int kVectors = 4;
ALWAYS_INLINE Floats splat(float x) { return vdupq_n_f32(x); }
ALWAYS_INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
#include "causal_attention_tiles.h"

const Routines& routines_for(const CausalAttention&) { return kRoutines; }
#endif

}  // namespace

int causal_attention(const CausalAttention& call) {
  const Routines& routines = routines_for(call);
  const int64_t heads = call.batch * call.heads, tiles = ceil_div(call.tokens, kTile);
  const int64_t head_stride = round_up(call.tokens, kRows) * call.size, group = call.heads / call.key_heads;
  const auto sums_of = [&](int kind, int64_t head) { return call.sums + (kind * heads + head) * head_stride; };
  const auto place_of = [&](int64_t head) { return Place{head / call.heads, head % call.heads}; };
  std::atomic<bool> starved = false;
#pragma omp parallel num_threads(call.threads)
  {
    Workspace* space = reinterpret_cast<Workspace*>(own_scratch().take(sizeof(Workspace)));
    if (!space) starved = true;
    if (!call.sums) {
#pragma omp for collapse(2) schedule(dynamic)
      for (int64_t head = 0; head < heads; ++head)
        for (int64_t tile = 0; tile < tiles; ++tile)  // the longest first
          if (space) routines.forward(call, place_of(head), (tiles - 1 - tile) * kTile, *space);
    } else {
#pragma omp for schedule(dynamic)
      for (int64_t head = 0; head < heads; ++head)
        for (int64_t first = 0; space && first < call.tokens; first += kTile)
          routines.backward(call, place_of(head), first, sums_of(0, head), sums_of(1, head), *space);
#pragma omp for collapse(2) schedule(static)
      for (int kind = 0; kind < 2; ++kind)
        for (int64_t head = 0; head < heads / group; ++head)
          routines.gather(call, {head / call.key_heads, head % call.key_heads}, sums_of(kind, head * group),
                          head_stride, kind ? call.for_value : call.for_key);
    }
  }
  return starved ? ENOMEM : 0;
}

}  // namespace snugfit
#else
int snugfit::causal_attention(const CausalAttention&) { return ENOTSUP; }
#endif
