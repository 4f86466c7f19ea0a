#include "reads.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <new>
#include <set>

namespace snugfit {
namespace {

constexpr int kBatch = 64;  // requests or events in one system call

// Every queue of the process. Never destroyed, since a queue may outlive the other statics.
struct Queues {
  std::mutex lock;
  std::set<ReadQueue*> all;
}& queues = *new Queues;

}  // namespace

int read_whole(int file, int64_t offset, int64_t nbytes, uint8_t* out) {
  while (nbytes) {
    const ssize_t count = pread(file, out, nbytes, offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return count ? errno : kCutShort;
    out += count, offset += count, nbytes -= count;
  }
  return 0;
}

int Read::complete() {
  while (!whole()) {
    result = pread(range.file, pages, range.page_bytes(), range.offset - range.skipped());
    if (result < 0 && errno != EINTR) return errno;
    if (result >= 0 && !whole()) return kCutShort;
  }
  return 0;
}

ReadQueue::ReadQueue(int depth) : depth_(depth) {
  open();
  static std::once_flag once;
  std::call_once(once, [] { pthread_atfork(before_fork, [] { after_fork(false); }, [] { after_fork(true); }); });
  const std::lock_guard<std::mutex> held(queues.lock);
  queues.all.insert(this);
}

ReadQueue::~ReadQueue() {
  {
    const std::lock_guard<std::mutex> held(queues.lock);
    queues.all.erase(this);
  }
  syscall(SYS_io_destroy, context_);  // waits for the reads in flight
}

// Where this is refused so is each request, and Read::complete does the reading.
void ReadQueue::open() {
  context_ = 0;
  syscall(SYS_io_setup, depth_, &context_);
}

// A direct read that is in flight during a fork may land in the wrong process's pages: see open(2).
void ReadQueue::before_fork() {
  queues.lock.lock();
  for (ReadQueue* queue : queues.all) queue->lock.lock(), queue->drain();
}

void ReadQueue::after_fork(bool in_child) {
  for (ReadQueue* queue : queues.all) {
    if (in_child) queue->open();  // a context is not inherited
    queue->lock.unlock();
  }
  queues.lock.unlock();
}

void ReadQueue::submit(Read* reads, int count) {
  for (; count > 0; reads += kBatch, count -= kBatch) {
    iocb requests[kBatch], *pointers[kBatch];
    const long batch = std::min(count, kBatch);
    for (long i = 0; i < batch; ++i) {
      const Range& range = reads[i].range;
      iocb& request = *(pointers[i] = &requests[i]) = {};
      request.aio_data = reinterpret_cast<uintptr_t>(&reads[i]), request.aio_lio_opcode = IOCB_CMD_PREAD;
      request.aio_fildes = range.file, request.aio_buf = reinterpret_cast<uintptr_t>(reads[i].pages);
      request.aio_offset = range.offset - range.skipped(), request.aio_nbytes = range.page_bytes();
    }
    const long taken = syscall(SYS_io_submit, context_, batch, pointers);
    for (long i = 0; i < taken; ++i) reads[i].busy = true, ++in_flight_;
  }
}

void ReadQueue::collect(bool wait) {
  if (!in_flight_) return;
  io_event events[kBatch];
  const long count = syscall(SYS_io_getevents, context_, long{wait}, long{kBatch}, events, nullptr);
  if (count < 0 && errno != EINTR) std::abort();  // the context is lost, and reads may still land in its buffers
  for (long i = 0; i < count; ++i, --in_flight_) {
    Read& read = *reinterpret_cast<Read*>(events[i].data);
    read.result = events[i].res, read.busy = false;
  }
}

void ReadQueue::await(const Read& read) {
  while (read.busy) collect(true);
}

void ReadQueue::drain() {
  while (in_flight_) collect(true);
}

Pages::Pages(int64_t nbytes) : size_(std::max(nbytes, kPageBytes)) {
  void* region = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (region == MAP_FAILED) throw std::bad_alloc();
  madvise(region, size_, MADV_HUGEPAGE);
  bytes_ = static_cast<uint8_t*>(region);
}

Pages::~Pages() { munmap(bytes_, size_); }

}  // namespace snugfit
