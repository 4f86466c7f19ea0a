// Working memory for each thread, kept between calls so that its pages are touched once.
#pragma once

#include <cstdint>
#include <cstdlib>

namespace snugfit {

class Scratch {
 public:
  ~Scratch() { std::free(bytes_); }

  // Aligned to a cache line, or null if memory ran out. What it held before is lost.
  uint8_t* take(int64_t nbytes) {
    if (nbytes > size_) {
      std::free(bytes_);
      bytes_ = static_cast<uint8_t*>(std::aligned_alloc(64, (nbytes + 63) / 64 * 64));
      size_ = bytes_ ? nbytes : 0;
    }
    return bytes_;
  }

 private:
  uint8_t* bytes_ = nullptr;
  int64_t size_ = 0;
};

inline Scratch& own_scratch() {
  static thread_local Scratch scratch;
  return scratch;
}

}  // namespace snugfit
