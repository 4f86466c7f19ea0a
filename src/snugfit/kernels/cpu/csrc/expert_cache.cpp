#include "expert_cache.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <list>

namespace snugfit {
namespace {

// benchmarks/routing.py compares these with other policies.
constexpr float kHalfLife = 16;     // tokens, after which a use counts half
constexpr int64_t kMostTokens = 8;  // that a pass counts as, so that a prompt does not flush the cache
constexpr int kParts = 8;           // codes, scales, zero-points and channel scales of two matrices
constexpr int kInFlight = 16;       // experts

int64_t staging_bytes(const std::vector<ExpertCache::Size>& layers) {
  int64_t largest = 0;
  for (const auto& layer : layers) largest = std::max(largest, layer.slot_bytes);
  return largest;
}

int64_t total_bytes(const std::vector<ExpertCache::Size>& layers, int64_t staging) {
  int64_t total = staging * staging_bytes(layers);
  for (const auto& layer : layers) total += layer.slots * layer.slot_bytes;
  return total;
}

// Points the need's weights into `bytes`, and lists the reads that put them there. Returns their count.
int relocate(Need& need, uint8_t* bytes, Read* reads) {
  Read* next = reads;
  for (Weight* w : {&need.first, &need.second}) {
    const auto move = [&](auto*& part, int64_t nbytes) {
      *next = {{w->file, reinterpret_cast<intptr_t>(part), nbytes}, bytes};
      part = reinterpret_cast<std::remove_reference_t<decltype(part)>>(next->bytes());
      bytes += next++->range.page_bytes();
    };
    move(w->scales, w->tiles() * w->scale_bytes()), move(w->zeros, w->tiles() * w->zero_bytes());
    if (w->channel_scales) move(w->channel_scales, w->cols * sizeof(float));
    move(w->codes, w->tiles() * w->tile_bytes());
    w->file = -1;
  }
  return next - reads;
}

}  // namespace

struct ExpertCache::Fetch {
  Need need;
  Slot* slot;
  Read reads[kParts];
  int count;

  bool arrived() const { return std::none_of(reads, reads + count, [](const Read& read) { return read.busy; }); }
};

// One layer's experts in one forward pass.
class ExpertCache::Turn {
 public:
  Turn(ExpertCache& cache, Layer& layer) : cache_(cache), layer_(layer), direct_(!cache.staging_.empty()) {}

  // After a failure, a slot that was being filled stays empty.
  ~Turn() {
    cache_.queue_.drain();
    for (auto* slots : {&layer_.slots, &cache_.staging_})
      for (Slot& slot : *slots) slot.busy = false;
  }

  int run(Team& team, const std::vector<Need>& needs, Callback<const std::vector<Need>&> compute) {
    for (const Need& need : needs) sort_out(need);
    // The hottest last, when the hits have been computed and may give up their slots.
    std::sort(misses_.begin(), misses_.end(), [&](auto& a, auto& b) { return heat(a.expert) > heat(b.expert); });
    if (!direct_) std::for_each(misses_.rbegin(), misses_.rend(), read_ahead);
    while (!(ready_.empty() && fetches_.empty() && misses_.empty())) {
      while (!misses_.empty() && fetches_.size() < kInFlight && request(misses_.back())) misses_.pop_back();
      if (ready_.empty())
        if (const int fault = receive(team)) return fault;
      if (const int fault = compute(ready_)) return fault;
      for (Slot* slot : used_) slot->busy = false;
      ready_.clear(), used_.clear();
    }
    return 0;
  }

 private:
  float heat(int64_t expert) const { return expert < 0 ? -1 : layer_.heat[expert]; }

  // Asks the page cache for it, so that a layer's misses are on their way together.
  static void read_ahead(Need need) {
    Read reads[kParts];
    for (int i = 0, count = relocate(need, nullptr, reads); i < count; ++i)
      posix_fadvise(reads[i].range.file, reads[i].range.offset, reads[i].range.nbytes, POSIX_FADV_WILLNEED);
  }

  void sort_out(Need need) {
    const auto slot = std::find_if(layer_.slots.begin(), layer_.slots.end(), [&](Slot& s) { return s.expert == need.expert; });
    if (slot == layer_.slots.end()) return ++cache_.counts_.misses, misses_.push_back(need);
    Read unused[kParts];
    relocate(need, slot->bytes, unused);
    ++cache_.counts_.hits, slot->busy = true;
    ready_.push_back(need), used_.push_back(&*slot);
  }

  // The free slot with the coldest expert, if that is colder than this one. Or else a staging slot, or null.
  Slot* slot_for(int64_t expert) {
    Slot* coldest = nullptr;
    for (Slot& slot : layer_.slots)
      if (!slot.busy && heat(slot.expert) < heat(coldest ? coldest->expert : expert)) coldest = &slot;
    for (Slot& slot : cache_.staging_)
      if (!coldest && !slot.busy) coldest = &slot;
    return coldest;
  }

  // False if it must wait for a slot.
  bool request(const Need& need) {
    Slot* slot = slot_for(need.expert);
    if (!slot && direct_) return false;
    Fetch fetch{need, slot, {}, 0};
    fetch.count = relocate(fetch.need, slot ? slot->bytes : nullptr, fetch.reads);
    for (int i = 0; i < fetch.count; ++i) cache_.counts_.read_bytes += fetch.reads[i].range.nbytes;
    if (!slot) return ready_.push_back(need), true;
    slot->expert = -1, slot->busy = true;
    fetches_.push_back(fetch);
    if (direct_) cache_.queue_.submit(fetches_.back().reads, fetch.count);
    return true;
  }

  // Waits for one fetch at least, and makes ready all that have arrived.
  int receive(Team& team) {
    cache_.queue_.collect(false);
    while (std::none_of(fetches_.begin(), fetches_.end(), [](Fetch& f) { return f.arrived(); })) cache_.queue_.collect(true);
    std::vector<Read*> unread;
    for (Fetch& fetch : fetches_)
      for (Read* read = fetch.reads; fetch.arrived() && read < fetch.reads + fetch.count; ++read)
        if (!read->whole()) unread.push_back(read);
    if (const int fault = team.each(unread.size(), [&](int64_t i) { return unread[i]->complete(); })) return fault;
    fetches_.remove_if([&](Fetch& fetch) {
      if (!fetch.arrived()) return false;
      fetch.slot->expert = fetch.need.expert;
      return ready_.push_back(fetch.need), used_.push_back(fetch.slot), true;
    });
    return 0;
  }

  ExpertCache& cache_;
  Layer& layer_;
  const bool direct_;
  std::vector<Need> misses_, ready_;
  std::vector<Slot*> used_;  // by those that are ready
  std::list<Fetch> fetches_;
};

ExpertCache::ExpertCache(const std::vector<Size>& layers, int64_t staging)
    : pages_(total_bytes(layers, staging)), queue_(kInFlight * kParts) {
  int64_t used = 0;
  const auto carve = [&](int64_t count, int64_t nbytes) {
    std::vector<Slot> slots;
    for (; count; --count, used += nbytes) slots.push_back({pages_.at(used)});
    return slots;
  };
  staging_ = carve(staging, staging_bytes(layers));
  for (const Size& size : layers) layers_.push_back({carve(size.slots, size.slot_bytes), std::vector<float>(size.experts)});
}

int ExpertCache::supply(Team& team, int64_t index, const std::vector<Need>& needs, int64_t tokens,
                        Callback<const std::vector<Need>&> compute) {
  const std::lock_guard<std::mutex> held(queue_.lock);
  Layer& layer = layers_[index];
  const float kept = std::exp2(-std::min(tokens, kMostTokens) / kHalfLife);
  for (float& heat : layer.heat) heat = heat < 1e-30f ? 0 : heat * kept;
  for (const Need& need : needs) layer.heat[need.expert] += (1 - kept) * need.tokens / tokens;
  return Turn(*this, layer).run(team, needs, compute);
}

ExpertCache::Counts ExpertCache::counts() {
  const std::lock_guard<std::mutex> held(queue_.lock);
  return counts_;
}

}  // namespace snugfit
