// A whole weight as floats, for torch to multiply by its transpose.
#include "matmul.h"
#include "unpack.h"

namespace snugfit {
namespace {

CLONED void unpack_tile(const Weight& w, int64_t tile, float* out, int64_t stride) {
  unpack(w, tile, 0, w.chunks, out, stride);
}

}  // namespace

void dequantize(const Weight& w, float* out, int64_t stride, int threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t tile = 0; tile < w.tiles(); ++tile) unpack_tile(w, tile, out + tile * kTileRows, stride);
}

}  // namespace snugfit
