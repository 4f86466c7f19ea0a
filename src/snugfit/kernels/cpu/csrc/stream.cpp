#include "stream.h"

#include <algorithm>

namespace snugfit {
namespace {

int64_t largest(const std::vector<Range>& ranges) {
  int64_t nbytes = 0;
  for (const Range& range : ranges) nbytes = std::max(nbytes, range.page_bytes());
  return nbytes;
}

}  // namespace

Stream::Stream(std::vector<Range> schedule, int slots)
    : schedule_(std::move(schedule)),
      slots_(slots),
      slot_bytes_(largest(schedule_)),
      buffers_(slots * slot_bytes_),
      queue_(slots) {}

int Stream::fetch(int64_t index, const uint8_t*& bytes) {
  while (first_ < stop_ && slot(first_).index != index) queue_.await(slot(first_++).read);
  if (first_ == stop_) next_ = index;
  for (const int64_t slots = slots_.size(); stop_ - first_ < slots; ++stop_, next_ = (next_ + 1) % schedule_.size()) {
    slot(stop_) = {next_, {schedule_[next_], buffers_.at(stop_ % slots * slot_bytes_)}};
    queue_.submit(&slot(stop_).read, 1);
  }
  Read& read = slot(first_++).read;
  queue_.await(read);
  bytes = read.bytes();
  return read.complete();
}

}  // namespace snugfit
