// Stands in for CUDA's header, so that csrc/cuda compiles as C++ and runs with an OS thread per CUDA thread.
// The sanitizers then see its races and overruns. Blocks run in turn, so races between blocks stay hidden.
#pragma once

#include <pthread.h>

#include <atomic>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <string>
#include <thread>
#include <vector>

#define CUDART_VERSION 12010
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define __syncthreads() host::sync_threads(__FILE__, __LINE__)

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

inline thread_local dim3 threadIdx, blockIdx;

namespace host {

// ThreadSanitizer misses races behind std::barrier that it finds behind pthread's. Two take turns: with one,
// a thread that wakes late seems ordered after all that a fast thread did before it came to the barrier
// again.
class Barrier {
 public:
  explicit Barrier(unsigned threads) : threads_(threads) {
    for (auto& barrier : barriers_) pthread_barrier_init(&barrier, nullptr, threads);
  }
  ~Barrier() {
    for (auto& barrier : barriers_) pthread_barrier_destroy(&barrier);
  }
  void wait() {
    pthread_barrier_wait(&barriers_[arrivals_.fetch_add(1, std::memory_order_relaxed) / threads_ % 2]);
  }

 private:
  const unsigned threads_;
  std::atomic<uint64_t> arrivals_ = 0;
  pthread_barrier_t barriers_[2];
};

struct Warp {
  Barrier barrier{32};
  uint32_t values[32];
};

inline thread_local Barrier* block;
inline thread_local Warp* warp;

// "file.cu:line" of a __syncthreads to leave out, which shows that the checks can fail.
inline std::string skipped_barrier;

inline void sync_threads(const char* file, int line) {
  if (skipped_barrier.empty() || !(file + (":" + std::to_string(line))).ends_with(skipped_barrier)) {
    block->wait();
  }
}

}  // namespace host

inline void __syncwarp() { host::warp->barrier.wait(); }

inline uint32_t __shfl_sync(uint32_t, uint32_t value, int lane) {
  host::warp->values[threadIdx.x % 32] = value;
  __syncwarp();
  value = host::warp->values[lane];
  __syncwarp();
  return value;
}

inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }

// Relaxed, as on a GPU: an atomic orders nothing else.
template <class T>
T atomicAdd(T* to, T value) {
  return std::atomic_ref(*to).fetch_add(value, std::memory_order_relaxed);
}
inline uint32_t atomicOr(uint32_t* to, uint32_t bits) {
  return std::atomic_ref(*to).fetch_or(bits, std::memory_order_relaxed);
}
inline uint32_t atomicAnd(uint32_t* to, uint32_t bits) {
  return std::atomic_ref(*to).fetch_and(bits, std::memory_order_relaxed);
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaMemcpyKind { cudaMemcpyHostToDevice };
using cudaStream_t = struct CUstream*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

inline cudaError_t cudaMemsetAsync(void* to, int byte, size_t size, cudaStream_t) {
  std::memset(to, byte, size);
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t) {
  std::memcpy(to, from, size);
  return cudaSuccess;
}

namespace host {
inline int launches = 0;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 32764, "a kernel's arguments are limited");
  const unsigned blocks = config->gridDim.x, threads = config->blockDim.x;
  if (blocks == 0 || threads == 0 || threads > 1024 || threads % 32) return cudaErrorInvalidConfiguration;
  ++host::launches;

  host::Barrier within(threads), between(threads);
  std::deque<host::Warp> warps(threads / 32);
  std::vector<std::jthread> pool;
  for (unsigned thread = 0; thread < threads; ++thread) {
    pool.emplace_back([&, thread] {
      threadIdx = thread, host::block = &within, host::warp = &warps[thread / 32];
      for (blockIdx = 0; blockIdx.x < blocks; ++blockIdx.x) {
        kernel(arguments...);
        between.wait();
      }
    });
  }
  return cudaSuccess;
}
