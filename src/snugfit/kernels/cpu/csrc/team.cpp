#include "team.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <climits>
#include <new>

#if defined(_OPENMP)
#include <omp.h>
#endif

namespace snugfit {
namespace {

// Longer than a task or the leader's work between two jobs, and far shorter than the scheduler's time slice.
constexpr std::chrono::microseconds kSpin{150};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

int guarded(Callback<Team&> lead, Team& team) try {
  return lead(team);
} catch (const std::bad_alloc&) {
  return ENOMEM;
}

}  // namespace

void Counter::add(uint32_t amount) {
  value_ += amount;
  if (sleepers_) syscall(SYS_futex, &value_, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
}

uint32_t Counter::await_change(uint32_t seen) {
  if (value_ != seen) return value_;
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int spin = 0; spin < 128; ++spin, relax())
      if (value_ != seen) return value_;
    sched_yield();  // the thread that it waits for may be queued on this core
  } while (std::chrono::steady_clock::now() < deadline);
  ++sleepers_;
  while (value_ == seen) syscall(SYS_futex, &value_, FUTEX_WAIT_PRIVATE, seen, nullptr, nullptr, 0);
  --sleepers_;
  return value_;
}

void Counter::await(uint32_t wanted) {
  for (uint32_t seen = value_; seen != wanted;) seen = await_change(seen);
}

// Its owner takes from the front, so that it reads memory in one stream. Others take from the back.
bool Team::Share::take(bool own, int64_t& task) {
  for (uint64_t run = tasks; uint32_t(run) < run >> 32;)
    if (tasks.compare_exchange_weak(run, own ? run + 1 : run - (uint64_t{1} << 32)))
      return task = own ? uint32_t(run) : (run >> 32) - 1, true;
  return false;
}

int Team::run(int threads, Callback<Team&> lead) {
#if defined(_OPENMP)
  if (threads > 1) {
    Team team(threads);
    int fault = 0;
#pragma omp parallel num_threads(threads)
    if (const int index = omp_get_thread_num()) {
      team.serve(index);
    } else {
      fault = guarded(lead, team);
      team.closed_ = true;
      team.jobs_.add(1);
      team.left_.await(omp_get_num_threads() - 1);  // OpenMP's own barrier would spin on a core that they may need
    }
    return fault;
  }
#endif
  Team alone(1);
  return guarded(lead, alone);
}

void Team::serve(int index) {
  for (uint32_t seen = 0; seen = jobs_.await_change(seen), !closed_;) work(index);
  left_.add(1);
}

void Team::work(int index) {
  uint32_t done = 0;
  for (int turn = 0; turn < size(); ++turn)
    for (int64_t task; shares_[(index + turn) % size()].take(turn == 0, task); ++done)
      if (const int fault = (*job_)(task)) failure_ = fault;
  if (done) finished_.add(done);
}

int Team::each(int64_t tasks, Callback<int64_t> job) {
  if (tasks <= 1 || size() == 1) {
    for (int64_t task = 0; task < tasks; ++task)
      if (const int fault = job(task)) return fault;
    return 0;
  }
  job_ = &job, issued_ += tasks;
  const auto edge = [&](int index) -> uint64_t { return (tasks * index + size() - 1) / size(); };
  for (int index = 0; index < size(); ++index)
    shares_[index].tasks.store(edge(index) | edge(index + 1) << 32, std::memory_order_release);
  jobs_.add(1);
  work(0);
  finished_.await(issued_);
  return failure_;
}

}  // namespace snugfit
