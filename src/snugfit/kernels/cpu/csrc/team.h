// The threads of one native call. One leads, and hands out jobs of many small tasks. A thread that runs out of tasks
// takes some of another's, and a job ends when its tasks are done, so nobody waits for a thread that has no core.
//
// They are OpenMP's threads, which torch uses too: two pools would spin against each other.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

namespace snugfit {

// A callable that is borrowed, not copied. It returns 0, or what went wrong.
template <class Argument>
class Callback {
 public:
  template <class Work>
  Callback(const Work& work)
      : work_(&work), call_([](const void* w, Argument a) -> int { return (*static_cast<const Work*>(w))(a); }) {}
  int operator()(Argument argument) const { return call_(work_, argument); }

 private:
  const void* work_;
  int (*call_)(const void*, Argument);
};

// A counter that threads can wait on. They spin briefly and then sleep, which frees the core for one that has work.
class alignas(64) Counter {
 public:
  void add(uint32_t amount);
  uint32_t await_change(uint32_t seen);
  void await(uint32_t wanted);

 private:
  std::atomic<uint32_t> value_ = 0, sleepers_ = 0;
};

class Team {
 public:
  // Calls `lead` on this thread, while up to `threads` - 1 others serve it.
  static int run(int threads, Callback<Team&> lead);

  // Calls `work` for each task from 0 on, in any order. Only the leader may call it. Returns one of the failures.
  int each(int64_t tasks, Callback<int64_t> work);

  int size() const { return shares_.size(); }

 private:
  // A thread's run of tasks: the first in the low half, and the end in the high half.
  struct alignas(64) Share {
    std::atomic<uint64_t> tasks = 0;
    bool take(bool own, int64_t& task);
  };

  explicit Team(int threads) : shares_(threads) {}
  void serve(int index);
  void work(int index);

  std::vector<Share> shares_;
  const Callback<int64_t>* job_ = nullptr;  // read only by a thread that holds one of its tasks
  std::atomic<int> failure_ = 0;
  std::atomic<bool> closed_ = false;
  Counter jobs_, finished_, left_;
  uint32_t issued_ = 0;  // tasks so far, which `finished_` catches up with
};

}  // namespace snugfit
