#include "stream.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <new>
#include <set>

namespace snugfit {
namespace {

constexpr int64_t kPageBytes = 4096;

int64_t skipped(const Range& range) { return range.offset % kPageBytes; }
int64_t whole_pages(const Range& r) { return (skipped(r) + r.nbytes + kPageBytes - 1) / kPageBytes * kPageBytes; }

// Every stream of the process. Never destroyed, since a stream may outlive the other statics.
struct Streams {
  std::mutex lock;
  std::set<Stream*> all;
}& streams = *new Streams;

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

Stream::Stream(std::vector<Range> schedule, int slots) : schedule_(std::move(schedule)), slots_(slots) {
  for (const Range& range : schedule_) slot_bytes_ = std::max(slot_bytes_, whole_pages(range));
  void* region = mmap(nullptr, slots * slot_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (region == MAP_FAILED) throw std::bad_alloc();
  madvise(region, slots * slot_bytes_, MADV_HUGEPAGE);  // a request is cut up if its pages are scattered
  buffers_ = static_cast<uint8_t*>(region);
  open();
  static std::once_flag once;
  std::call_once(once, [] { pthread_atfork(before_fork, [] { after_fork(false); }, [] { after_fork(true); }); });
  const std::lock_guard<std::mutex> held(streams.lock);
  streams.all.insert(this);
}

// Where this is refused so is each request, and `fetch` does the reading.
void Stream::open() {
  context_ = 0;
  syscall(SYS_io_setup, slots_.size(), &context_);
}

// A direct read that is in flight during a fork may land in the wrong process's pages: see open(2).
void Stream::before_fork() {
  streams.lock.lock();
  for (Stream* stream : streams.all) {
    stream->lock.lock();
    for (Slot& slot : stream->slots_) stream->wait(slot);
  }
}

void Stream::after_fork(bool in_child) {
  for (Stream* stream : streams.all) {
    if (in_child) stream->open();  // a context is not inherited
    stream->lock.unlock();
  }
  streams.lock.unlock();
}

Stream::~Stream() {
  {
    const std::lock_guard<std::mutex> held(streams.lock);
    streams.all.erase(this);
  }
  syscall(SYS_io_destroy, context_);  // waits for the requests in flight
  munmap(buffers_, slots_.size() * slot_bytes_);
}

void Stream::submit() {
  const Range& range = schedule_[next_];
  iocb request{}, *requests[] = {&request};
  request.aio_data = stop_, request.aio_lio_opcode = IOCB_CMD_PREAD, request.aio_fildes = range.file;
  request.aio_buf = reinterpret_cast<uintptr_t>(buffer(stop_));
  request.aio_offset = range.offset - skipped(range), request.aio_nbytes = whole_pages(range);
  slot(stop_++) = {next_, 0, syscall(SYS_io_submit, context_, 1L, requests) == 1};
  next_ = (next_ + 1) % schedule_.size();
}

// Notes the requests that have finished. False if there is no way to.
bool Stream::collect(int least) {
  io_event events[8];
  const long count = syscall(SYS_io_getevents, context_, long{least}, 8L, events, nullptr);
  for (long i = 0; i < count; ++i) slot(events[i].data).result = events[i].res, slot(events[i].data).busy = false;
  return count >= 0 || errno == EINTR;
}

void Stream::wait(Slot& wanted) {
  while (wanted.busy)
    if (!collect(1)) wanted.busy = false;
}

bool Stream::arrived(int64_t index) {
  if (first_ == stop_ || slot(first_).index != index) return false;
  if (slot(first_).busy) collect(0);
  return !slot(first_).busy;
}

int Stream::fetch(int64_t index, const uint8_t*& bytes) {
  while (first_ < stop_ && slot(first_).index != index) wait(slot(first_++));
  if (first_ == stop_) next_ = index;
  while (stop_ - first_ < static_cast<int64_t>(slots_.size())) submit();
  wait(slot(first_));
  const Range& range = schedule_[index];
  uint8_t* pages = buffer(first_);
  int64_t count = slot(first_++).result;
  while (count < skipped(range) + range.nbytes) {  // it was refused, failed or fell short: try once more, plainly
    count = pread(range.file, pages, whole_pages(range), range.offset - skipped(range));
    if (count < 0 && errno != EINTR) return errno;
    if (count >= 0 && count < skipped(range) + range.nbytes) return kCutShort;
  }
  bytes = pages + skipped(range);
  return 0;
}

}  // namespace snugfit
