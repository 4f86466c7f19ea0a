#include "expert_cache.h"

#include <fcntl.h>

#include <algorithm>
#include <utility>

namespace snugfit {
namespace {

// benchmarks/routing.py compares these with other policies.
constexpr float kHalfLife = 16;     // tokens, after which a use counts half
constexpr int64_t kMostTokens = 16; // that a pass counts as, so that a prompt does not flush the cache
constexpr int kGuesses = 1;         // for each token. Further ones are wrong more often, and delay the right reads.
constexpr int kParts = 8;           // of an expert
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
    w->each_grid([&](const uint8_t*& part, int64_t each) { move(part, w->tiles() * each); });
    if (w->channel_scales) move(w->channel_scales, w->cols * sizeof(float));
    move(w->codes, w->tiles() * w->tile_bytes());
    w->file = -1;
  }
  return next - reads;
}

// Asks the page cache for it, so that a layer's misses are on their way together.
void read_ahead(Need need) {
  Read reads[kParts];
  for (int i = 0, count = relocate(need, nullptr, reads); i < count; ++i)
    posix_fadvise(reads[i].range.file, reads[i].range.offset, reads[i].range.nbytes, POSIX_FADV_WILLNEED);
}

int64_t stored_bytes(Need need) {
  Read reads[kParts];
  int64_t nbytes = 0;
  for (int i = 0, count = relocate(need, nullptr, reads); i < count; ++i) nbytes += reads[i].range.nbytes;
  return nbytes;
}

// An expert's heat after a pass of `tokens` tokens, of which `uses` chose it.
float heated(float heat, int64_t uses, int64_t tokens) {
  const float kept = std::exp2(-std::min(tokens, kMostTokens) / kHalfLife);
  return heat * kept + (1 - kept) * uses / tokens;
}

}  // namespace

bool ExpertCache::Fetch::arrived() const {
  return std::none_of(reads, reads + count, [](const Read& read) { return read.busy; });
}

ExpertCache::Slot* ExpertCache::Layer::find(int64_t expert) {
  const auto slot = std::find_if(slots.begin(), slots.end(), [&](Slot& s) { return s.expert == expert; });
  return slot == slots.end() ? nullptr : &*slot;
}

// The free slot with the coldest expert, if that is colder than `heat`. Or else a staging slot, or null.
ExpertCache::Slot* ExpertCache::slot_for(Layer& layer, float heat) {
  Slot* coldest = nullptr;
  for (Slot& slot : layer.slots)
    if (const float own = slot.expert < 0 ? -1 : layer.heat[slot.expert]; !slot.busy && own < heat)
      coldest = &slot, heat = own;
  for (Slot& slot : staging_)
    if (!coldest && !slot.busy) coldest = &slot;
  return coldest;
}

void ExpertCache::fetch(const Need& need, Layer& layer, Slot& slot) {
  Fetch& fetch = fetches_.emplace_back(Fetch{need, &layer, &slot, {}, 0});
  fetch.count = relocate(fetch.need, slot.bytes, fetch.reads);
  slot.expert = -1, slot.busy = true, counts_.read_bytes += stored_bytes(need);
  if (direct()) queue_.submit(fetch.reads, fetch.count);
}

// A slot that was being filled stays empty.
void ExpertCache::abandon() {
  queue_.drain();
  fetches_.clear();
  for (Slot& slot : staging_) slot.busy = false;
  for (Layer& layer : layers_)
    for (Slot& slot : layer.slots) slot.busy = false;
}

// One layer's experts in one forward pass.
class ExpertCache::Turn {
 public:
  Turn(ExpertCache& cache, Layer& layer) : cache_(cache), layer_(layer), fetches_(cache.fetches_) {}
  ~Turn() {
    if (!finished_) cache_.abandon();
  }

  int run(Team& team, const std::vector<Need>& needs, Callback<const std::vector<Need>&> compute) {
    for (const Need& need : needs) sort_out(need);
    // They are taken from the back: the hottest last, when the hits have been computed and may give up their slots.
    std::sort(misses_.begin(), misses_.end(), [&](auto& a, auto& b) { return heat(a) > heat(b); });
    if (!cache_.direct()) std::for_each(misses_.rbegin(), misses_.rend(), read_ahead);
    while (!(ready_.empty() && misses_.empty()) || reading()) {
      while (!misses_.empty() && fetches_.size() < kInFlight && request(misses_.back())) misses_.pop_back();
      if (ready_.empty())
        if (const int fault = receive(team)) return fault;
      // Just as the disk falls idle. Any earlier, a guess would delay the reads that are certain.
      if (misses_.empty() && !reading()) cache_.fetch_guesses();
      if (const int fault = compute(ready_)) return fault;
      for (Slot* slot : used_) slot->busy = false;
      ready_.clear(), used_.clear();
    }
    return finished_ = true, 0;
  }

 private:
  float heat(const Need& need) const { return layer_.heat[need.expert]; }

  template <class Test>
  bool any_own(Test test) {
    return std::any_of(fetches_.begin(), fetches_.end(), [&](Fetch& f) { return f.layer == &layer_ && test(f); });
  }

  bool reading() { return any_own([](Fetch&) { return true; }); }

  void sort_out(Need need) {
    Slot* slot = layer_.find(need.expert);
    ++(slot ? cache_.counts_.hits : cache_.counts_.misses);
    for (Fetch& guess : fetches_)
      if (guess.need.expert == need.expert) return void(guess.need.tokens = need.tokens);
    if (!slot) return misses_.push_back(need);
    Read unused[kParts];
    relocate(need, slot->bytes, unused);
    slot->busy = true, ready_.push_back(need), used_.push_back(slot);
  }

  // False if it must wait for a slot.
  bool request(const Need& need) {
    if (Slot* slot = cache_.slot_for(layer_, heat(need))) return cache_.fetch(need, layer_, *slot), true;
    if (cache_.direct()) return false;
    return cache_.counts_.read_bytes += stored_bytes(need), ready_.push_back(need), true;
  }

  // Waits for one fetch at least, and makes ready all that have arrived.
  int receive(Team& team) {
    cache_.queue_.collect(false);
    const auto due = [&](Fetch& fetch) { return fetch.layer == &layer_ && fetch.arrived(); };
    while (!any_own(due)) cache_.queue_.collect(true);
    std::vector<Read*> unread;
    for (Fetch& fetch : fetches_)
      for (Read* read = fetch.reads; due(fetch) && read < fetch.reads + fetch.count; ++read)
        if (!read->whole()) unread.push_back(read);
    if (const int fault = team.each(unread.size(), [&](int64_t i) { return unread[i]->complete(); })) return fault;
    fetches_.remove_if([&](Fetch& fetch) {
      if (!due(fetch)) return false;
      fetch.slot->expert = fetch.need.expert;
      return ready_.push_back(fetch.need), used_.push_back(fetch.slot), true;
    });
    return 0;
  }

  ExpertCache& cache_;
  Layer& layer_;
  std::list<Fetch>& fetches_;
  std::vector<Need> misses_, ready_;
  std::vector<Slot*> used_;  // by those that are ready
  bool finished_ = false;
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
  for (const Size& size : layers)
    layers_.push_back({carve(size.slots, size.slot_bytes), std::vector<float>(size.experts)});
}

int ExpertCache::supply(Team& team, int64_t index, const std::vector<Need>& needs, int64_t tokens,
                        Callback<const std::vector<Need>&> compute) {
  const std::lock_guard<std::mutex> held(queue_.lock);
  Layer& layer = layers_[index];
  // A pass that was interrupted may have left guesses for other layers.
  if (!fetches_.empty() && fetches_.front().layer != &layer) abandon();
  if (guesses_.layer == &layer) guesses_ = {};
  const float kept = heated(1, 0, tokens);
  for (float& heat : layer.heat) heat = heat < 1e-30f ? 0 : heat * kept;  // denormals are slow
  for (const Need& need : needs) layer.heat[need.expert] += heated(0, need.tokens, tokens);
  return Turn(*this, layer).run(team, needs, compute);
}

void ExpertCache::prefetch(int64_t layer, std::vector<Need> guesses, int64_t tokens, bool deferred) {
  const std::lock_guard<std::mutex> held(queue_.lock);
  guesses_ = {&layers_[layer], std::move(guesses), tokens};
  if (deferred) return;
  if (!fetches_.empty()) abandon();
  fetch_guesses();
}

void ExpertCache::fetch_guesses() {
  if (!guesses_.layer) return;
  const auto [place, guesses, tokens] = std::exchange(guesses_, {});
  Layer& layer = *place;
  std::vector<Slot*> wanted;  // these must not make room
  for (const Need& guess : guesses)
    if (Slot* slot = layer.find(guess.expert)) slot->busy = true, wanted.push_back(slot);
  int64_t left = std::min<int64_t>(kGuesses * tokens, kInFlight);
  for (Need guess : guesses) {
    if (!left || layer.find(guess.expert)) continue;
    --left;
    const float heat = heated(layer.heat[guess.expert], std::exchange(guess.tokens, 0), tokens);
    if (!direct()) read_ahead(guess);
    if (Slot* slot = direct() ? slot_for(layer, heat) : nullptr) fetch(guess, layer, *slot);
  }
  for (Slot* slot : wanted) slot->busy = false;
}

ExpertCache::Counts ExpertCache::counts() {
  const std::lock_guard<std::mutex> held(queue_.lock);
  return counts_;
}

}  // namespace snugfit
