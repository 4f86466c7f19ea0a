// Experts on disk. Each layer keeps its busiest in slots of memory, and the others are read when a token needs them.
#pragma once

#include <list>
#include <vector>

#include "matmul.h"

namespace snugfit {

struct Need {
  int64_t expert, tokens;
  Weight first, second;  // gate and up together, and down
};

class ExpertCache {
 public:
  struct Size {
    int64_t experts, slots, slot_bytes;
  };

  struct Counts {
    int64_t hits, misses, read_bytes;  // a right guess counts as a miss, since it was read
  };

  // With `staging` slots, the files are open with O_DIRECT, and an expert that is not kept passes through one of those.
  // With none, such an expert is multiplied from the page cache.
  ExpertCache(const std::vector<Size>& layers, int64_t staging);

  // Calls `compute` until it has had every need, with the weights where they can be used: first those that are kept,
  // while the others are read, and then those as they arrive. Returns 0, or what went wrong.
  int supply(Team& team, int64_t layer, const std::vector<Need>& needs, int64_t tokens,
             Callback<const std::vector<Need>&> compute);

  // Starts reading the first few of `guesses` that are not kept, for that layer's next `supply`. If they are
  // `deferred`, it starts within the next `supply`, once that one's own reads have arrived.
  void prefetch(int64_t layer, std::vector<Need> guesses, int64_t tokens, bool deferred);

  Counts counts();

 private:
  struct Slot {
    uint8_t* bytes;
    int64_t expert = -1;
    bool busy = false;  // it is being filled, or is yet to be computed
  };

  struct Layer {
    std::vector<Slot> slots;
    std::vector<float> heat;  // of each expert: its recent share of the tokens

    Slot* find(int64_t expert);
  };

  struct Fetch {
    Need need;  // with no tokens while it is only a guess
    Layer* layer;
    Slot* slot;
    Read reads[8];  // codes, scales, zero-points and channel scales of two matrices
    int count;

    bool arrived() const;
  };

  struct Guesses {
    Layer* layer = nullptr;
    std::vector<Need> needs;
    int64_t tokens = 0;
  };

  class Turn;

  bool direct() const { return !staging_.empty(); }
  Slot* slot_for(Layer& layer, float heat);
  void fetch(const Need& need, Layer& layer, Slot& slot);
  void fetch_guesses();
  void abandon();

  std::vector<Layer> layers_;
  std::vector<Slot> staging_;
  Counts counts_ = {};
  std::list<Fetch> fetches_;
  Guesses guesses_;
  Pages pages_;
  ReadQueue queue_;
};

}  // namespace snugfit
