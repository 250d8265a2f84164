// Sends a call to the device that Python chose: a number of CPU threads, or a CUDA stream.
#pragma once

#include <pybind11/stl.h>

#include <stdexcept>
#include <variant>

#include "isa.h"
#include "stream.h"

namespace vitfast {

using Queue = std::variant<int, cuda::Stream>;

template <class OnCpu, class OnGpu>
void run_on(const Queue& queue, OnCpu on_cpu, OnGpu on_gpu) {
  if (const int* threads = std::get_if<int>(&queue)) {
    return dispatch([&]<Isa isa> { on_cpu.template operator()<isa>(*threads); });
  }
#ifdef VITFAST_CUDA_ARCHITECTURES
  on_gpu(std::get<cuda::Stream>(queue));
#else
  throw std::runtime_error("vitfast was built without CUDA");
#endif
}

}  // namespace vitfast
