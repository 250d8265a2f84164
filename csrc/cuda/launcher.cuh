// All that the kernels' host code asks of CUDA. Nothing here waits for the device; every failure throws.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "stream.h"

#if CUDART_VERSION < 12010
#error "vitfast needs CUDA 12.1 or later, where a kernel may have 32 KB of arguments"
#endif

namespace vitfast::cuda {

constexpr int kWarp = 32;

template <class T>
__device__ T lesser(T a, T b) {
  return b < a ? b : a;
}

class Launcher {
 public:
  // Python has made the device current for torch, and restores the previous one.
  explicit Launcher(const Stream& stream)
      : stream_(reinterpret_cast<cudaStream_t>(stream.handle)), allocate_(stream.allocate) {
    check(cudaSetDevice(stream.device));
  }

  // Grids have one dimension, the only one that may exceed 65,535.
  template <class... Parameters, class... Arguments>
  void run(void (*kernel)(Parameters...), int64_t blocks, int threads, const Arguments&... arguments) const {
    if (blocks == 0) return;
    if (blocks > INT32_MAX) throw std::length_error("the input needs more blocks than a CUDA grid has");
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>(blocks));
    config.blockDim = dim3(threads);
    config.stream = stream_;
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  template <class T>
  T* allocate(int64_t count) const {
    return reinterpret_cast<T*>(allocate_(count * sizeof(T)));
  }

  template <class T>
  T* fill(T* data, int64_t count, uint8_t byte) const {
    if (count > 0) check(cudaMemsetAsync(data, byte, count * sizeof(T), stream_));
    return data;
  }

  template <class T>
  T* zeros(int64_t count) const {
    return fill(allocate<T>(count), count, 0);
  }

  // The copy has left pageable memory when this returns, so `values` may go. A graph cannot capture it.
  template <class T>
  T* upload(const std::vector<T>& values) const {
    T* data = allocate<T>(values.size());
    check(cudaMemcpyAsync(data, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice, stream_));
    return data;
  }

 private:
  static void check(cudaError_t error) {
    if (error != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
  }

  const cudaStream_t stream_;
  const std::function<uintptr_t(int64_t)>& allocate_;
};

}  // namespace vitfast::cuda
