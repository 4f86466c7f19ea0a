// Reads slabs past the page cache, round and round in order of use, into a ring of buffers.
#pragma once

#include <vector>

#include "reads.h"

namespace snugfit {

class Stream {
 public:
  // The files must be open with O_DIRECT.
  Stream(std::vector<Range> schedule, int slots);

  // Waits for that range of the schedule, whose bytes are valid until the next call. Returns 0, or what went wrong.
  // Any other order than the schedule's is slower, never wrong.
  int fetch(int64_t index, const uint8_t*& bytes);

  // Held while the bytes are in use.
  std::mutex& lock() { return queue_.lock; }

 private:
  struct Slot {
    int64_t index;
    Read read;
  };

  Slot& slot(int64_t turn) { return slots_[turn % slots_.size()]; }

  std::vector<Range> schedule_;
  std::vector<Slot> slots_;
  int64_t slot_bytes_;
  Pages buffers_;
  ReadQueue queue_;               // after the buffers, so that its reads end before they are freed
  int64_t first_ = 0, stop_ = 0;  // the turns that have been asked for and not handed out
  int64_t next_ = 0;              // in the schedule
};

}  // namespace snugfit
