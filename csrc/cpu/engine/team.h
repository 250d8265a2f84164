// Threads that stay together through many steps, in one parallel region on torch's OpenMP pool.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>
#include <vector>

namespace vitfast {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// One of `count` even parts of some work.
struct Share {
  int64_t index, count;

  Range of(int64_t size) const { return of({0, size}); }
  Range of(Range whole) const {
    return {whole.begin + whole.size() * index / count, whole.begin + whole.size() * (index + 1) / count};
  }
};

class Team {
 public:
  explicit Team(int threads) : barriers_(threads > 1 ? threads + 1 : 0) {}

  // Calls `body(team, share)` on `size` of torch's `threads`, or on as many as OpenMP grants. If one throws,
  // the others leave at their next barrier, and the exception is rethrown on the calling thread.
  template <class Body>
  static void run(int threads, int size, Body&& body) {
    Team team(size);
    if (size == 1) return body(team, Share{0, 1});
    std::exception_ptr failure;
    // The region keeps torch's size: libgomp ends the threads that a smaller one leaves out.
#pragma omp parallel num_threads(threads)
    try {
      const Share thread{omp_get_thread_num(), std::min(size, omp_get_num_threads())};
      if (thread.index < thread.count) body(team, thread);
    } catch (const Abandoned&) {
    } catch (...) {
      if (!team.failed_.exchange(true)) failure = std::current_exception();
    }
    if (failure) std::rethrow_exception(failure);
  }

  // Waits until `count` threads have come to a barrier. There is one barrier more than there are threads.
  void meet(int64_t number, int64_t count) {
    if (count == 1) return;
    Barrier& barrier = barriers_[number];
    const uint32_t round = barrier.round.load(std::memory_order_relaxed);
    if (barrier.arrived.fetch_add(1, std::memory_order_acq_rel) + 1 == count) {
      barrier.arrived.store(0, std::memory_order_relaxed);
      barrier.round.store(round + 1, std::memory_order_release);
      return;
    }
    // A step takes microseconds, which is less than waking a thread does. A longer wait means that the
    // other thread has lost its core, and may need this one.
    for (int64_t spins = 0; barrier.round.load(std::memory_order_acquire) == round; ++spins) {
      if (failed_.load(std::memory_order_relaxed)) throw Abandoned{};
      if (spins > kSpins) std::this_thread::yield();
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
  }

  // The next of a job's tasks that no thread at this barrier has taken, or `count` if none is left. Jobs rise
  // in number, and so the counter never has to be set back.
  int64_t take_task(int64_t number, int64_t job, int64_t count) {
    std::atomic<int64_t>& taken = barriers_[number].taken;
    for (int64_t seen = taken.load(std::memory_order_relaxed);;) {
      const int64_t task = std::max<int64_t>(seen - job * kMostTasks, 0);
      if (task >= count) return count;
      if (taken.compare_exchange_weak(seen, job * kMostTasks + task + 1, std::memory_order_relaxed))
        return task;
    }
  }

 private:
  static constexpr int64_t kMostTasks = int64_t{1} << 32;
  static constexpr int64_t kSpins = 2000;

  struct Abandoned {};
  // On one cache line, each arrival would take the line from all the threads that are watching the round.
  struct Barrier {
    alignas(128) std::atomic<int64_t> arrived = 0;
    alignas(128) std::atomic<uint32_t> round = 0;
    alignas(128) std::atomic<int64_t> taken = 0;
  };

  std::vector<Barrier> barriers_;
  std::atomic<bool> failed_ = false;
};

}  // namespace vitfast
