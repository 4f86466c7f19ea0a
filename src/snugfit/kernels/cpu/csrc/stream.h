// Reads slabs past the page cache, round and round in order of use, into a ring of buffers.
// The requests are asynchronous, so no thread competes with the ones that compute.
#pragma once

#include <linux/aio_abi.h>

#include <cstdint>
#include <mutex>
#include <vector>

namespace snugfit {

constexpr int kCutShort = -1;  // a file ended early. Other failures are errno values.

struct Range {
  int file;  // opened with O_DIRECT
  int64_t offset, nbytes;
};

class Stream {
 public:
  Stream(std::vector<Range> schedule, int slots);
  ~Stream();

  // Waits for that range of the schedule, whose bytes are valid until the next call. Returns 0, or what went wrong.
  // Any other order than the schedule's is slower, never wrong.
  int fetch(int64_t index, const uint8_t*& bytes);

  // Whether `fetch` would not have to wait.
  bool arrived(int64_t index);

  std::mutex lock;  // held while the bytes are in use

 private:
  struct Slot {
    int64_t index, result;
    bool busy;
  };

  uint8_t* buffer(int64_t turn) const { return buffers_ + turn % slots_.size() * slot_bytes_; }
  Slot& slot(int64_t turn) { return slots_[turn % slots_.size()]; }
  static void before_fork();
  static void after_fork(bool in_child);
  void open();
  void submit();
  bool collect(int least);
  void wait(Slot& slot);

  std::vector<Range> schedule_;
  std::vector<Slot> slots_;
  int64_t slot_bytes_ = 0;
  uint8_t* buffers_;
  aio_context_t context_ = 0;
  int64_t first_ = 0, stop_ = 0;  // the turns that have been asked for and not handed out
  int64_t next_ = 0;              // in the schedule
};

// Returns 0, or what went wrong.
int read_whole(int file, int64_t offset, int64_t nbytes, uint8_t* out);

}  // namespace snugfit
