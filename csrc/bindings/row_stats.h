#pragma once

#include <memory>

#include "view.h"

namespace vitfast {

// The kernels always write two statistics a row. With no backward pass to come, they go here.
inline std::unique_ptr<float[]> stand_in(View& stats, int64_t rows) {
  if (stats) return nullptr;
  std::unique_ptr<float[]> memory(new float[2 * rows]);
  stats = {reinterpret_cast<char*>(memory.get()), Dtype::float32, 2, {rows, 2}, {2, 1}};
  return memory;
}

}  // namespace vitfast
