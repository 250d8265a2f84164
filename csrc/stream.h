// Where a CUDA kernel runs. The bindings see only this, so they need none of CUDA's headers.
#pragma once

#include <cstdint>
#include <functional>

namespace vitfast::cuda {

struct Stream {
  int device;
  uintptr_t handle;
  // Device memory from torch's allocator. It lasts until the work of this call is done.
  std::function<uintptr_t(int64_t bytes)> allocate;
};

// Why the driver cannot serve this build, or null.
const char* driver_problem();

}  // namespace vitfast::cuda
