// Threading on torch's own OpenMP pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <type_traits>

namespace vitfast {

// Runs tasks 0..count-1. Each thread calls `make_worker()` once, so the worker it returns can own scratch
// memory, and then takes tasks as they come. A worker with a second parameter is also told its next task, or
// -1, so that it can prefetch for it. An exception is rethrown on the calling thread.
template <class MakeWorker>
void parallel_workers(int threads, int64_t count, MakeWorker&& make_worker) {
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    int64_t task = next++;
    if (task >= count) return;
    auto worker = make_worker();
    while (task < count) {
      if constexpr (std::is_invocable_v<decltype(worker), int64_t, int64_t>) {
        // Near the end, a task claimed early would keep another thread idle.
        const int64_t upcoming = next + threads < count ? next++ : count;
        worker(task, upcoming < count ? upcoming : -1);
        task = upcoming < count ? upcoming : next++;
      } else {
        worker(task);
        task = next++;
      }
    }
  };
  if (threads == 1 || count <= 1) return work();  // even a region of one thread takes a microsecond

  std::exception_ptr failure;
  // The team keeps torch's size even for few tasks: libgomp ends the threads that a smaller team leaves out.
#pragma omp parallel num_threads(threads)
  try {
    work();
  } catch (...) {
    next = count;
#pragma omp critical
    failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}

template <class Body>
void parallel_for(int threads, int64_t count, Body&& body) {
  parallel_workers(threads, count, [&] { return [&](int64_t task) { body(task); }; });
}

}  // namespace vitfast
