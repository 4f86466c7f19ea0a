// Reads a buffer and does next to nothing with it: the ceiling for decoding.
#include <stdint.h>

typedef uint64_t Words __attribute__((vector_size(32)));

// Each thread walks `streams` regions in step, and prefetches `ahead` bytes on.
uint64_t read_memory(const char* memory, long nbytes, int streams, int ahead, int threads) {
  const long region = nbytes / threads / streams / 4096 * 4096 - 4096;
  uint64_t result = 0;
#pragma omp parallel for num_threads(threads) reduction(^ : result)
  for (int thread = 0; thread < threads; ++thread) {
    Words seen = {0};
    for (long at = 0; at < region; at += 256)
      for (int stream = 0; stream < streams; ++stream) {
        const char* lines = memory + (thread * streams + stream) * region + at;
        for (int byte = 0; ahead && byte < 256; byte += 64) __builtin_prefetch(lines + ahead + byte);
        for (int i = 0; i < 8; ++i) seen ^= ((const Words*)lines)[i];
      }
    result ^= seen[0] ^ seen[1] ^ seen[2] ^ seen[3];
  }
  return result;
}
