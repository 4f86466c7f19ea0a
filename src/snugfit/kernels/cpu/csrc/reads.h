// Reads of files. Direct ones are asynchronous, so no thread competes with the ones that compute.
#pragma once

#include <linux/aio_abi.h>

#include <cstdint>
#include <mutex>

namespace snugfit {

constexpr int kCutShort = -1;  // a file ended early. Other failures are errno values.
constexpr int64_t kPageBytes = 4096;

struct Range {
  int file;
  int64_t offset, nbytes;

  int64_t skipped() const { return offset % kPageBytes; }
  int64_t page_bytes() const { return (skipped() + nbytes + kPageBytes - 1) / kPageBytes * kPageBytes; }
};

// The whole pages around a range, as O_DIRECT requires.
struct Read {
  Range range;
  uint8_t* pages;
  int64_t result = 0;
  bool busy = false;

  const uint8_t* bytes() const { return pages + range.skipped(); }
  bool whole() const { return result >= range.skipped() + range.nbytes; }

  // Reads it now, if it was never submitted, was refused, failed or fell short. Returns 0, or what went wrong.
  int complete();
};

// Hold `lock` while using it. A fork takes that too, and waits for the reads in flight.
class ReadQueue {
 public:
  explicit ReadQueue(int depth);
  ~ReadQueue();

  // They must stay where they are until they are no longer busy.
  void submit(Read* reads, int count);
  // Notes the reads that have finished. With `wait`, it waits for one unless none is in flight.
  void collect(bool wait);
  void await(const Read& read);
  void drain();

  std::mutex lock;

 private:
  static void before_fork();
  static void after_fork(bool in_child);
  void open();

  int depth_, in_flight_ = 0;
  aio_context_t context_ = 0;
};

// Anonymous memory that is taken as it is written. It asks for huge pages: a read into scattered ones is cut up.
class Pages {
 public:
  explicit Pages(int64_t nbytes);
  Pages(const Pages&) = delete;
  ~Pages();
  uint8_t* at(int64_t offset) const { return bytes_ + offset; }

 private:
  uint8_t* bytes_;
  int64_t size_;
};

// Returns 0, or what went wrong.
int read_whole(int file, int64_t offset, int64_t nbytes, uint8_t* out);

}  // namespace snugfit
