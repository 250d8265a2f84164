// What a kernel is told of its dropout.
#pragma once

#include <algorithm>
#include <cmath>

#include "view.h"

namespace vitfast {

struct Dropout {
  View seed;  // two int32 words; absent when nothing is dropped
  int32_t threshold;
  float keep_scale;
};

// As `threshold` and `keep_scale` in vitfast/ops/_dropout.py.
inline Dropout dropout_of(View seed, double p) {
  const int64_t dropped = std::min<int64_t>(std::llrint(p * 0x1p32), UINT32_MAX);
  return {seed, static_cast<int32_t>(dropped + INT32_MIN), p < 1 ? static_cast<float>(1 / (1 - p)) : 0};
}

}  // namespace vitfast
